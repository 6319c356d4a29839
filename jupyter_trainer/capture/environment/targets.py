"""Tells which installed distributions would work on a job's machine, and names that machine as uv does."""

from collections.abc import Iterator
from functools import lru_cache

from packaging import tags
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from ...runtime.worker.packages.machines import Machine
from .installed import Installed

_GLIBCS_OF_UV = (17, 28, *range(31, 41))
_OLD_NAMES = {5: "manylinux1", 12: "manylinux2010", 17: "manylinux2014"}
_OLDEST_MACOS = (13, 0)


def would_work(distribution: Installed, machine: Machine) -> bool:
    taken = _tags(machine.minor, tuple(_platform_tags(machine)))
    return takes_python(distribution, machine.python) and not taken.isdisjoint(distribution.described.tags)


def takes_python(distribution: Installed, release: str) -> bool:
    try:
        return release in SpecifierSet(distribution.needs_python)
    except InvalidSpecifier:  # Installers pass over it too.
        return True


@lru_cache(8)
def _tags(minor: int, platforms: tuple[str, ...]) -> set[str]:
    python, name = (3, minor), f"cp3{minor}"
    return set(
        map(str, [*tags.cpython_tags(python, [name], platforms), *tags.compatible_tags(python, name, platforms)])
    )


def _platform_tags(machine: Machine) -> Iterator[str]:
    yield "any"
    if machine.system == "darwin":
        yield from tags.mac_platforms(_OLDEST_MACOS, machine.architecture)
    for glibc in range(machine.glibc, 4, -1):
        yield f"manylinux_2_{glibc}_{machine.architecture}"
        if glibc in _OLD_NAMES:
            yield f"{_OLD_NAMES[glibc]}_{machine.architecture}"


def flags_for_uv(machine: Machine) -> list[str]:
    glibc = max((each for each in _GLIBCS_OF_UV if each <= machine.glibc), default=None)
    linux = f"manylinux_2_{glibc}" if glibc else "unknown-linux-musl"
    system, architecture = "apple-darwin" if machine.system == "darwin" else linux, machine.architecture
    return [
        "--python-version",
        machine.python,
        "--python-platform",
        f"{architecture.replace('arm64', 'aarch64')}-{system}",
    ]
