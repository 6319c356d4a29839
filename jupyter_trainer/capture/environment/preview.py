"""Tells what a job would install on a machine, from where, and its size, without downloading it."""

import tomllib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from humanize import naturalsize

from ...errors import TrainerError
from ...runtime.folder.plan import Plan
from ...runtime.worker.packages import builds
from ...runtime.worker.packages.builds import Build
from ...runtime.worker.packages.machines import Machine
from .resolving import Resolver

NOTEBOOK = "the notebook"


@dataclass(frozen=True, order=True)
class Package:
    name: str
    version: str
    source: str
    """Where the notebook would get it, if the job's own index cannot give it."""
    size: int | None
    """That of the installed files or of the wheel, if an index tells it."""


def of(plan: Plan, machine: Machine, present: dict[str, list[str]] | None = None) -> list[Package]:
    """Raises `TrainerError` if the notebook could not get them."""
    own = next((each["version"] for each in plan.distributions if each["name"] == "torch"), "")
    problem = TrainerError("No build of torch suits its GPUs' driver.")
    with TemporaryDirectory() as scratch:
        resolver = Resolver(plan, machine, Path.cwd(), Path(scratch), present or {})
        for build in builds.choices(builds.releases_in(plan), machine, own, None):
            try:
                copies, new = resolver.preview(build)
            except TrainerError as error:
                if "torch" not in str(problem := error):
                    break
            else:
                here = [Package(each.name, each.described.version, NOTEBOOK, each.described.size) for each in copies]
                return sorted(here + _located(new, resolver, build))
    raise problem


def text(found: list[Package], way: str) -> str:
    """Count and list them. `way` says how they get to the job."""
    from tabulate import tabulate

    rows = [(each.name, each.version, each.size and naturalsize(each.size), each.source) for each in found]
    total = naturalsize(sum(each.size or 0 for each in found))
    listing = tabulate(rows, ["PACKAGE", "VERSION", "SIZE", "FROM"], "plain", disable_numparse=True, missingval="?")
    return f"{len(found)} package{'s' * (len(found) != 1)} of {total}, {way}:\n{listing}" if found else "nothing"


def _located(versions: dict[str, str], resolver: Resolver, build: Build) -> list[Package]:
    settings = [line for line in resolver.lines(build) if line.startswith(("--", "-f", "-i"))]
    pins, found = [f"{name}==={version}" for name, version in versions.items() if version], {}
    with suppress(TrainerError):  # One is from a path or a URL.
        lock = pins and resolver.uv(["pip", "compile", "-", "--no-deps", "--format", "pylock.toml"], settings + pins)
        found = {each["name"]: each for each in tomllib.loads(lock or "").get("packages", ())}
    return [Package(name, version, *_file_of(found.get(name, {}))) for name, version in versions.items()]


def _file_of(package: dict[str, Any]) -> tuple[str, int | None]:
    file = next(iter(package.get("wheels", ())), package.get("sdist", {}))
    url = urlsplit(file.get("url", ""))
    if url.scheme == "file":
        return str((path := Path(url2pathname(url.path))).parent), path.stat().st_size
    return url.hostname or "where it is named", file.get("size")
