"""Chooses the memory of a job that has a model or a data set to load, and no `--memory`.

A site's default is often a gigabyte or two for each core, in which torch and even a small model do not fit.
"""

import re
from collections.abc import Callable
from dataclasses import replace

from ...errors import TrainerError
from ...options.spec import JobSpec
from . import script

_LARGE_BYTES = 32 << 20
_LEAST_MIB = 4096
_BEARS_ON_MEMORY = re.compile(r"--(mem|exclusive|partition|cluster|cpus)|(^|\s)-[pMc]")


def with_enough(spec: JobSpec, bytes_sent: int, run: Callable[[list[str]], str]) -> JobSpec:
    """Ask for 4 GiB on each node if the inputs are large and the site is known to give less. `run` asks Slurm."""
    if spec.memory or bytes_sent < _LARGE_BYTES or any(map(_BEARS_ON_MEMORY.search, spec.extra.get("sbatch", ()))):
        return spec
    try:
        site, lines = run(["scontrol", "show", "config"]), run(["scontrol", "--oneliner", "show", "partition"])
    except TrainerError:  # The site's default then holds.
        return spec
    mark = f"PartitionName={spec.extra['partition']} " if spec.extra.get("partition") else " Default=YES "
    partition = next((line for line in lines.splitlines() if mark in line), "")
    if not partition or (spec.gpus and "DefMemPerGPU" in partition + site):
        return spec
    default, most = (_mib(name, partition, spec) or _mib(name, site, spec) for name in ("DefMem", "MaxMem"))
    wanted = min(_LEAST_MIB, most or _LEAST_MIB)
    return replace(spec, memory=wanted << 20) if 0 < default < wanted else spec


def _mib(name: str, settings: str, spec: JobSpec) -> int:
    """Read a setting that is given for each core or for each node, as what it comes to on a node. 0 if it is unset."""
    found = re.search(rf"\b{name}Per(CPU|Node) *= *(\d+)", settings)
    return int(found[2]) * (script.cpus(spec) if found[1] == "CPU" else 1) if found else 0
