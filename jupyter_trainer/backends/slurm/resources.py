"""Chooses the cores and memory of a job without `--cpu` or `--memory`, from what the site gives by default."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from ...errors import TrainerError
from ...options.spec import JobSpec

_LARGE_BYTES = 32 << 20
_LEAST_MIB = 4096
_CHOOSES_PARTITION = re.compile(r"--(partition|cluster)|(^|\s)-[pM]")
_BEARS_ON_MEMORY = re.compile(r"--(mem|exclusive|cpus)|(^|\s)-c")


class Site:
    """The settings that hold for one job. `run` asks Slurm, and only when one of them is needed."""

    def __init__(self, spec: JobSpec, run: Callable[[list[str]], str]) -> None:
        self._spec, self._run = spec, run

    @cached_property
    def settings(self) -> list[str]:
        """Those of the job's partition, and then those of the cluster. It is empty if they are not known."""
        extra = self._spec.extra
        if any(map(_CHOOSES_PARTITION.search, extra.get("sbatch", ()))):
            return []
        try:
            cluster = self._run(["scontrol", "show", "config"])
            lines = self._run(["scontrol", "--all", "--oneliner", "show", "partition"]).splitlines()
        except TrainerError:
            return []
        mark = f"PartitionName={extra['partition']} " if extra.get("partition") else " Default=YES "
        return next(([line, cluster] for line in lines if mark in line), [])


def cores(spec: JobSpec, site: Site | None) -> int:
    """Count the cores to ask for on each node: one for each rank and GPU, or the site's share of a GPU if that is more.

    Slurm's `--mincpus` would leave that to the site, but 22.05 ignores it in a job with GPUs.
    """
    if spec.cpu:
        return math.ceil(spec.cpu)
    found = re.search(r"DefCpuPerGPU *= *(\d+)", " ".join(site.settings)) if site and spec.gpus else None
    return max(spec.processes_per_node, (spec.gpus or 0) * (int(found[1]) if found else 1))


def with_enough_memory(spec: JobSpec, bytes_sent: int, site: Site) -> JobSpec:
    """Ask for 4 GiB on each node if the inputs are large and the site is known to give less.

    A site's default is often a gigabyte or two for each core, in which torch and even a small model do not fit.
    """
    if spec.memory or bytes_sent < _LARGE_BYTES or any(map(_BEARS_ON_MEMORY.search, spec.extra.get("sbatch", ()))):
        return spec
    if spec.gpus and "DefMemPerGPU" in " ".join(site.settings):
        return spec
    default, most = (_mib(name, site.settings, cores(spec, site)) for name in ("DefMem", "MaxMem"))
    wanted = min(_LEAST_MIB, most or _LEAST_MIB)
    return replace(spec, memory=wanted << 20) if 0 < default < wanted else spec


def _mib(name: str, settings: list[str], core_count: int) -> int:
    """Read a setting that is given for each core or for each node, as what it comes to on a node. 0 if it is unset."""
    found = re.search(rf"\b{name}Per(CPU|Node) *= *([1-9]\d*)", " ".join(settings))
    return int(found[2]) * (core_count if found[1] == "CPU" else 1) if found else 0
