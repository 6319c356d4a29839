"""Makes a job's environment: a cached folder of packages that lies over the job's own Python.

It uses pip, which every image with Python has, and which unlike uv counts the image's own packages as installed. Where
pip cannot get the notebook's distributions, as without an index, they are copied from the notebook if they would work.
"""

import hashlib
import os
import re
import shutil
import site
import sys
from collections.abc import Callable
from pathlib import Path

from ...errors import TrainerError
from ..folder.plan import Distribution, Plan, normal_name
from ..processes import hold_lock
from . import copies, package_sources, seeding
from .files.sources import Source
from .pip_runs import Pip

_NOT_FOUND = re.compile(r"No matching distribution found for ([\w.-]+)")
LASTING_ROOM_BYTES = 10 * 10**9
"""A volume with less free space is left to the user's data and the job's results."""


def environment(cache: Path, plan: Plan, log: Callable[[str], None], notebook: Source) -> Path:
    """The folder of a virtual environment that has the plan's requirements, and sees this Python's packages.

    pip counts those as installed and never removes them, so the Python underneath stays as it is.
    """
    contents = _contents(plan)
    folder = cache / hashlib.sha256(ascii(contents).encode()).hexdigest()[:16]
    cache.mkdir(parents=True, exist_ok=True)
    with hold_lock(folder.with_suffix(".lock")):
        if not (folder / "ready").exists():
            try:
                _create(folder)
                seeding.from_earlier(folder, contents)
                _fill(folder, plan, log, notebook)
                seeding.note(folder, contents)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            (folder / "ready").touch()
        folder.touch()  # For `clean`, which goes by the last use.
    return folder


def lasting_cache(prefix: str) -> str | None:
    """A folder for the environments of all instances like this one, or None if that volume cannot hold any.

    An image's name may stand for other contents tomorrow, so the folder also goes by what lies underneath.
    """
    import platform
    import tempfile

    underneath = [sorted(os.listdir(path)) for path in _site_folders() if os.path.isdir(path)]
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


def _site_folders() -> list[str]:
    return [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages()


def _contents(plan: Plan) -> seeding.Contents:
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
    return seeding.Contents(
        hashlib.sha256(ascii(base).encode()).hexdigest(),
        sorted(hashlib.sha256(each.encode()).hexdigest()[:16] for each in parts),
    )


def _create(folder: Path) -> None:
    import venv

    venv.create(folder, clear=True, symlinks=True)
    layer = "".join(f"import site; site.addsitedir({path!a})\n" for path in _site_folders())
    (seeding.site_of(folder) / "underneath.pth").write_text(layer)


def _fill(folder: Path, plan: Plan, log: Callable[[str], None], notebook: Source) -> None:
    wanted, pip = [Distribution(**fields) for fields in plan.distributions], Pip(folder, plan, log)
    own = [each for each in wanted if each.source is not None]
    copied = [each for each in own if copies.would_work(each)]
    if lacking := next((each for each in own if each not in copied and not each.source), None):
        raise TrainerError(
            f"The job needs {lacking.name}, which the notebook has from a local file, and that build does not work "
            "here. Give --packages with its source, or with a wheel for the job's machine."
        )
    copies.unpack(folder, copied, notebook, log)
    requirements = plan.requirements + "".join(f"{each.name if each in copied else each.source}\n" for each in own)
    pins = [each.requirement for each in wanted if each.source is None]
    unfit, has_more = copies.why_not_all(wanted, plan), _has_more(plan.requirements, wanted)
    # A job that can do without an index should not wait long to find that it has none.
    problem = pip.install(requirements, pins, is_patient=bool(unfit))
    if problem and pins and (unfit or has_more) and not pip.install(requirements, is_patient=bool(unfit)):
        log("The dependencies are not all at the notebook's versions, as those cannot be had here or do not fit.\n")
        problem = ""
    is_ours = set(map(normal_name, _NOT_FOUND.findall(problem))) <= {each.name for each in wanted}
    if problem and wanted and is_ours and not unfit:
        copies.unpack(folder, wanted, notebook, log)
        problem = pip.install(requirements) if has_more else ""
    elif problem and wanted and is_ours:
        problem += f"The notebook's own cannot be copied, as {unfit}. "
    if problem:
        raise TrainerError(f"pip could not install the job's packages:\n{problem}Check --packages and -r.")
    pip.compile_new()


def _has_more(requirements: str, wanted: list[Distribution]) -> bool:
    """Tell whether the user has asked for packages too."""
    lines = {
        line.partition(" #")[0].strip() for line in requirements.splitlines() if line[:2] not in ("--", "-i", "-f")
    }
    return bool(lines - {"", *(each.requirement for each in wanted)})
