"""Chooses the builds of torch, JAX and TensorFlow that suit a job's machine, whichever the notebook has.

A *flavour* is the local version of one of torch's builds, such as "cpu" or "cu126". PyPI's builds have none.
"""

import os
import re
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

from ...folder.plan import AS_IN_NOTEBOOK, Distribution, Plan
from .machines import Machine

FOR_CUDA = re.compile(r"nvidia-(?!ml-py).*|cuda-.*|jax-cuda.*|triton")
"""The distributions that come with one build or another. The build decides their versions."""
TORCH = ("torch", "torchvision", "torchaudio")
INDEX_VARIABLE = "JUPYTER_TRAINER_TORCH_INDEX"

_FLAVOURS = ("cu132", "cu130", "cu129", "cu128", "cu126", "cu124", "cu121", "cu118")
_MOST_COMPATIBLE = ("cu126", "cu128", "cu124", "cu121", "cu118", "cu129")
_CUDA_ON_PYPI = {(2, 11): 13.0, (2, 8): 12.8, (2, 7): 12.6, (2, 5): 12.4, (2, 1): 12.1, (0, 0): 11.7}
"""For the torch of each release and later ones. A test holds this against their metadata."""
_OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}
"""A driver runs every minor version of its CUDA."""
_TURING, _BLACKWELL = 7.5, 10.0
"""CUDA 13 has no code for GPUs before the first, and the second needs CUDA 12.8."""
_NAMED = re.compile(r"^(torch|torchvision|torchaudio|jax|tensorflow) *(?:== *([\d.]+))? *(?:#.*)?$", re.MULTILINE)
_CHOSEN_BY_USER = re.compile(r"^(nvidia-(?!ml.py)|torch *(@|=+[\d. ]+\+)|-.*/whl/)[^#\n]*$", re.MULTILINE)


@dataclass(frozen=True)
class Build:
    flavour: str
    lines: list[str]
    """The requirements that choose it."""


def releases_in(plan: Plan) -> dict[str, str]:
    """Find the libraries whose build is ours to choose, and the release of each, unless any will do."""
    if plan.remote is None:
        return {}
    pins = (Distribution(**fields).requirement for fields in plan.distributions)
    named = dict(_NAMED.findall("\n".join([*pins, plan.requirements])))
    return {} if is_chosen_by_user(plan) else named


def may_depend_on_gpus(plan: Plan) -> bool:
    """Tell whether it is worth asking the driver, which can take a second. A package of the user's may bring torch."""
    return plan.wants_gpu_builds and bool(releases_in(plan) or users_lines(plan.requirements))


def users_lines(requirements: str) -> list[str]:
    return [line for line in requirements.splitlines() if AS_IN_NOTEBOOK not in line]


def is_chosen_by_user(plan: Plan) -> bool:
    return bool(_CHOSEN_BY_USER.search(plan.requirements))


def choices(releases: dict[str, str], machine: Machine, notebooks: str, present: str | None) -> list[Build]:
    """List the builds that would do, the best first.

    `notebooks` is the version of the notebook's torch, and `present` the flavour of one that the job has and can keep.
    """
    release, own = releases.get("torch", ""), notebooks.partition("+")[2]
    if machine.system != "linux" or "torch" not in releases:
        return [Build("", _extras(releases, machine, 12))]
    if present is not None:
        return [Build(present, _extras(releases, machine, cuda_of(present, release)))]
    if machine.has_gpu:
        is_modern = machine.driver and min(machine.capabilities, default=_TURING) >= _TURING
        flavours = [own, "", *_FLAVOURS] if is_modern else [*_MOST_COMPATIBLE, own, "", *_FLAVOURS]
        flavours = [each for each in flavours if not why_unfit(cuda_of(each, release, machine), machine)]
    else:  # PyPI's build cannot be imported without its CUDA packages, so it is the last resort.
        flavours = [*([own] if own.startswith(("rocm", "xpu")) else []), "cpu", own, ""]
    return [
        Build(each, _torch(releases, each) + _extras(releases, machine, cuda_of(each, release)))
        for each in dict.fromkeys(flavours)
    ]


def cuda_of(flavour: str, release: str, machine: Machine | None = None) -> float:
    """Tell which CUDA a build of torch is for, or 0 for none."""
    if flavour:
        return int(flavour[2:]) / 10 if re.fullmatch(r"cu\d+", flavour) else 0
    number = tuple(map(int, re.findall(r"\d+", release)[:2])) or max(_CUDA_ON_PYPI)
    cuda = next(cuda for first, cuda in _CUDA_ON_PYPI.items() if number >= first)
    return 0 if machine and machine.architecture != "x86_64" and cuda < 13 else cuda


def why_unfit(cuda: float, machine: Machine) -> str:
    """Say why a build for that CUDA could not use the machine's GPUs, if so."""
    if not cuda:
        return "it is built for the CPU alone"
    oldest = _OLDEST_DRIVER.get(int(cuda), max(_OLDEST_DRIVER.values()))
    if 0 < machine.driver < oldest:
        return f"its CUDA {cuda:g} needs a driver of {oldest} or later, and the job has {machine.driver}"
    unserved = [each for each in machine.capabilities if (each < _TURING if cuda >= 13 else each >= _BLACKWELL)]
    if unserved and not 12.8 <= cuda < 13:
        return f"its CUDA {cuda:g} does not serve a GPU of compute capability {unserved[0]}"
    return ""


def _torch(releases: dict[str, str], flavour: str) -> list[str]:
    pin = f"=={{0}}+{flavour}" if flavour else "=={0},!={0}+cpu"
    return [name + (releases[name] and pin.format(releases[name])) for name in TORCH if name in releases]


def constraints(wanted: list[Distribution]) -> list[str]:
    """Pin the notebook's distributions that are from an index, but for those that belong to its own build."""
    return [each.requirement for each in wanted if each.source is None and not FOR_CUDA.fullmatch(each.name)]


def _extras(releases: dict[str, str], machine: Machine, cuda: float) -> list[str]:
    """JAX takes the same CUDA as torch, as the packages of two would overwrite each other's files."""
    if not machine.has_gpu or machine.system != "linux":
        return []
    if "jax" in releases:
        return [f"jax[cuda{max(int(cuda), 12)}]"]
    return ["tensorflow[and-cuda]"] if releases.keys() == {"tensorflow"} else []


def pages(build: Build) -> list[str]:
    """List the pages of PyTorch's own index that have that build, if this machine can reach them.

    As a whole index, it would also be asked for every other package.
    """
    index = os.environ.get(INDEX_VARIABLE, "https://download.pytorch.org/whl").rstrip("/")
    names = [name for line in build.lines if (name := line.partition("=")[0]) in TORCH]
    if not (build.flavour and names and _answers(f"{index}/cpu/torch/")):
        return []
    return list(filter(_answers, (f"{index}/{build.flavour}/{name}/" for name in names)))


@cache
def _answers(url: str) -> bool:
    from urllib.request import urlopen

    try:
        with urlopen(url, timeout=5):
            return True
    except OSError:
        return False


def cuda_of_installed(torch: metadata.Distribution) -> float:
    """Read which CUDA an installed torch is built for. Its version does not always say."""
    try:
        text = Path(str(torch.locate_file("torch/version.py"))).read_text()
    except OSError:
        return 0
    found = re.search(r"^cuda\b.*= *['\"](\d+\.\d+)", text, re.MULTILINE)
    return float(found[1]) if found else 0
