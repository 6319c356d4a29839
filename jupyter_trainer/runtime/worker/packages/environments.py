"""Keeps the environments of a machine's jobs, each under a hash of all that decides what it has."""

import hashlib
import os
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from ...folder.plan import AS_IN_NOTEBOOK, Plan, normal_name
from ...system import hold_lock
from .. import package_sources
from ..files.sources import Source
from . import builds, folders, machines, seeding
from .filling import Filling, unfit_torch
from .machines import Machine
from .pip_runs import Pip

_OTHER_VERSIONS = "other-versions"
LASTING_ROOM_BYTES = 10 * 10**9
"""A volume with less free space is left to the user's data and the job's results."""


def environment(
    cache: Path, plan: Plan, log: Callable[[str], None], notebook: Source, machine: Machine | None = None
) -> Path:
    """Return the folder of a virtual environment that has the plan's requirements, and sees this Python's packages.

    pip counts those as installed and never removes them, so the Python underneath stays as it is. `machine` is where
    the job will run, if not here.
    """
    machine = machine or (machines.with_gpus() if builds.may_depend_on_gpus(plan) else machines.without_gpus())
    contents = _contents(plan, machine.has_gpu)

    def would_do(folder: Path) -> bool:
        return builds.is_chosen_by_user(plan) or not unfit_torch(folder, machine)

    def made(*variant: object) -> Path:
        folder = cache / hashlib.sha256(ascii([contents, *variant]).encode()).hexdigest()[:16]
        with hold_lock(folder.with_suffix(".lock")) as lock:
            if not (folder / "ready").exists():
                try:
                    folders.create(folder)
                    seeding.from_earlier(folder, contents, would_do)
                    Filling(folder, plan, machine, Pip(folder, plan, log, lock), notebook, log).run()
                    seeding.note(folder, contents)
                    _note_other_versions(folder, plan)
                except BaseException:
                    shutil.rmtree(folder, ignore_errors=True)
                    raise
                (folder / "ready").touch()
            folder.touch()  # For `clean`, which goes by the last use.
        return folder

    cache.mkdir(parents=True, exist_ok=True)
    # A login node has had to guess, and hosts that share a home may have different GPUs.
    return common if would_do(common := made()) else made(machine.driver, machine.capabilities)


def _note_other_versions(folder: Path, plan: Plan) -> None:
    """Another build of the same release does not count, and neither does what the user's own lines ask for."""
    present = folders.distributions(folder) if plan.distributions else {}
    asked = {normal_name(word) for word in re.findall(r"^[\w.-]+(?!.*" + AS_IN_NOTEBOOK + ")", plan.requirements, re.M)}
    with (folder / _OTHER_VERSIONS).open("w") as file:
        for name, ours in ((each["name"], each["version"].partition("+")[0]) for each in plan.distributions):
            if name in present and name not in asked and (theirs := present[name].version.partition("+")[0]) != ours:
                print(f"{name} {theirs} for {ours}", file=file)


def other_versions(folder: Path) -> list[str]:
    """List the notebook's packages that an environment has at another version, as in "numpy 2.2.6 for 2.4.1"."""
    return (folder / _OTHER_VERSIONS).read_text().splitlines() if (folder / _OTHER_VERSIONS).exists() else []


def lasting_cache(prefix: str) -> str | None:
    """A folder for the environments of all instances like this one, or None if that volume cannot hold any.

    An image's name may stand for other contents tomorrow, so the folder also goes by what lies underneath.
    """
    import platform
    import tempfile

    underneath = [sorted(os.listdir(path)) for path in folders.underneath() if os.path.isdir(path)]
    key = (os.getuid(), platform.machine(), platform.libc_ver(), underneath)
    cache = Path(f"{prefix}-{hashlib.sha256(ascii(key).encode()).hexdigest()[:8]}")
    try:
        if shutil.disk_usage(cache.parent).free < LASTING_ROOM_BYTES:
            return None
        cache.mkdir(mode=0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as trial, hold_lock(Path(trial, "lock")):
            Path(trial, "link").symlink_to(sys.executable)
            Path(trial, "lock").chmod(0o700)
            return str(cache) if os.access(Path(trial, "lock"), os.X_OK) else None
    except OSError:
        return None


def _contents(plan: Plan, has_gpu: bool) -> seeding.Contents:
    """Say all that decides what an environment has."""
    lines = plan.requirements.splitlines()
    settings, *of_lines = (package_sources.describe(text, Path.cwd(), os.environ) for text in ("", *lines))
    base = [
        sys.prefix,
        sys.version,
        settings,
        [(line, facts) for line, facts in zip(lines, of_lines, strict=True) if line[:1] == "-"],
    ]
    parts = {ascii(each) for each in zip(lines, of_lines, strict=True)} | {each["key"] for each in plan.distributions}
    parts |= {"builds for GPUs"} if has_gpu else set()
    return seeding.Contents(
        hashlib.sha256(ascii(base).encode()).hexdigest(),
        sorted(hashlib.sha256(each.encode()).hexdigest()[:16] for each in parts),
    )
