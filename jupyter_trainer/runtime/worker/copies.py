"""Gives a job's environment copies of the notebook's distributions, as they are installed there."""

import os
import platform
import re
import sys
from collections.abc import Callable
from glob import glob
from pathlib import Path

from ...errors import TrainerError
from ..folder import disk
from ..folder.plan import Distribution, Plan, normal_name
from ..protocol import messages
from . import seeding
from .files.sources import Source

_GLIBC_OF = {"manylinux1": "manylinux_2_5", "manylinux2010": "manylinux_2_12", "manylinux2014": "manylinux_2_17"}


def would_work(distribution: Distribution) -> bool:
    return any(_suits(*tag.split("-")) for tag in distribution.tags)


def _suits(python: str, interface: str, system: str) -> bool:
    """Tell whether this Python takes a wheel with that tag. It may not have `packaging` to ask."""
    own, minor = f"cp3{sys.version_info[1]}", python[3:]
    is_older = python[:3] in ("py3", "cp3") and (not minor or (minor.isdigit() and int(minor) <= sys.version_info[1]))
    if not (is_older if interface in ("none", "abi3") else interface == own + sys.abiflags):
        return False
    name, separator, machine = system.partition("_")
    linux = re.fullmatch(r"manylinux_(\d+)_(\d+)_(\w+)", _GLIBC_OF.get(name, name) + separator + machine)
    library, version = platform.libc_ver()
    if not linux or library != "glibc" or linux[3] != platform.machine():
        return system == "any"
    return (int(linux[1]), int(linux[2])) <= tuple(map(int, version.split(".")[:2]))


def why_not_all(distributions: list[Distribution], plan: Plan) -> str:
    """Say why they cannot all be copied, if so. With another platform or Python, they would need others too."""
    if plan.notebook_python != sys.platform + sys.implementation.cache_tag:
        return "the notebook has another operating system or release of Python"
    for_cpu = next((each for each in distributions if each.version.endswith("+cpu")), None)
    if for_cpu and plan.wants_gpu_builds and (plan.asks_for_gpus or any(map(_can_open, glob("/dev/nvidia[0-9]*")))):
        return f"its {for_cpu.name} is built for the CPU alone, which a job takes only with --gpus 0"
    unfit = next((each for each in distributions if not would_work(each)), None)
    return f"its build of {unfit.name} {unfit.version} does not suit this job" if unfit else ""


def _can_open(device: str) -> bool:
    """Slurm leaves the files of other jobs' GPUs in sight."""
    try:
        os.close(os.open(device, os.O_RDONLY))
    except OSError:
        return False
    return True


def unpack(environment: Path, distributions: list[Distribution], notebook: Source, log: Callable[[str], None]) -> None:
    """Add those that the environment does not have yet."""
    from importlib import metadata

    site = seeding.site_of(environment)
    present = {normal_name(each.name): each for each in metadata.distributions(path=[str(site)])}
    lacking = [each for each in distributions if each.name not in present or present[each.name].version != each.version]
    if not lacking:
        return
    log(f"Copying from the notebook: {', '.join(each.name for each in lacking)}\n")
    try:
        archives = notebook.archives(messages.GetDistributions([each.key for each in lacking]))
    except TrainerError as error:
        raise TrainerError(f"The job's packages could not be copied from the notebook: {error}.") from None
    for other in (present[each.name] for each in lacking if each.name in present):
        files = [Path(site, file) for file in other.files or ()]
        for file in files:
            file.unlink(missing_ok=True)
        for folder in {each.parent for each in files if each.parent.suffix == ".dist-info"}:
            disk.remove_tree(folder)
    for member in (member for archive in archives for member in archive.members.values()):
        path = os.path.normpath(f"{site}/{member.name}")
        if path.startswith(f"{environment}/"):
            try:
                member.create(path)
            except (FileExistsError, FileNotFoundError):
                member.extract(Path(path))
            if path.startswith(f"{environment}/bin/"):
                seeding.point_script_at(Path(path), environment)
