"""Installs `--packages` into a cached environment that lies over the job's own Python.

It uses pip, which every image with Python has, and which unlike uv counts the image's own packages as installed.
"""

import hashlib
import os
import shutil
import site
import subprocess
import sys
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path

from ...errors import TrainerError, without_secrets
from ..folder.plan import Plan
from ..processes import hold_lock
from . import package_sources

_MOST_COMPILERS = 6
LASTING_ROOM_BYTES = 10 * 10**9
"""A volume with less free space is left to the user's data and the job's results."""


def environment(cache: Path, plan: Plan, log: Callable[[str], None]) -> Path:
    """The folder of a virtual environment that has the plan's requirements, and sees this Python's packages.

    pip counts those as installed and never removes them, so the Python underneath stays as it is.
    """
    folder = _folder(cache, plan.requirements, Path.cwd(), os.environ)
    cache.mkdir(parents=True, exist_ok=True)
    with hold_lock(folder.with_suffix(".lock")):
        if not (folder / "ready").exists():
            try:
                _build(folder, plan, log)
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


def _folder(cache: Path, requirements: str, working_dir: Path, env: Mapping[str, str]) -> Path:
    key = (sys.prefix, sys.version, requirements, package_sources.describe(requirements, working_dir, env))
    return cache / hashlib.sha256(ascii(key).encode()).hexdigest()[:16]


def _build(folder: Path, plan: Plan, log: Callable[[str], None]) -> None:
    import venv

    venv.create(folder, clear=True, symlinks=True, with_pip=find_spec("pip") is None)
    layer = "".join(f"import site; site.addsitedir({path!a})\n" for path in _site_folders())
    site_packages = next(folder.glob("lib/*/site-packages"))
    (site_packages / "underneath.pth").write_text(layer)
    listing = folder / "requirements.txt"
    listing.write_text(plan.requirements, encoding="utf-8-sig")
    command = [str(folder / "bin/python"), "-I", "-m", "pip", "install"]
    command += ["--no-input", "--no-color", "--disable-pip-version-check", "--no-compile"]
    secrets = [os.environ.get(name, "") for name in plan.secret_env]
    lines = []
    with subprocess.Popen(
        [*command, "-r", str(listing)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    ) as pip:
        for line in pip.stdout or ():
            lines.append(without_secrets(line, secrets))
            log(lines[-1])
    if pip.returncode:
        errors = [line for line in lines if line.lower().startswith("error")] or lines
        evidence = "".join(line[:300].rstrip() + "\n" for line in errors[-4:])
        raise TrainerError(f"pip could not install the job's packages:\n{evidence}Check --packages and -r.")
    # pip would spend four fifths of its time on this, with one core. Like pip, it passes over files that are invalid.
    workers = str(min(os.cpu_count() or 1, _MOST_COMPILERS))
    compiling = [str(folder / "bin/python"), "-I", "-m", "compileall", "-qq", "-j", workers, str(site_packages)]
    subprocess.run(compiling, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=False)
