"""What `install`, `quickstart` and `test` share. It runs on any Python, as that may be too old for the project."""

import hashlib
import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
IS_WINDOWS = os.name == "nt"
VENV = ROOT / ".venv"
PROGRAMS = VENV / ("Scripts" if IS_WINDOWS else "bin")
PYTHON = str(PROGRAMS / "python")


def install(extras: str) -> None:
    """Install the project with those extras into .venv, unless that is done."""
    stamp, sources = VENV / f"installed-{extras}", _digest_of_sources()
    if stamp.exists() and stamp.read_text() == sources:
        return
    python = os.environ.get("PYTHON") or sys.executable
    if subprocess.call([python, "-c", "import sys; sys.exit(sys.version_info < (3, 11))"]):
        sys.exit("jupyter-trainer needs Python 3.11 or later. Set PYTHON to one.")
    if not any(PROGRAMS.glob("pip*")):
        _or_exit(python, "-m", "venv", str(VENV))
    print("Installing into .venv; this takes a minute or two.", file=sys.stderr)
    _or_exit(PYTHON, "-m", "pip", "install", "--quiet", "--editable", f".[{extras}]")
    for extra in (extras, *extras.split(",")):
        (VENV / f"installed-{extra}").write_text(sources)


def _digest_of_sources() -> str:
    """The Python is used in place, and the TypeScript is built at each install."""
    built = [path for name in ("src", "style") for path in (ROOT / "labextension" / name).rglob("*") if path.is_file()]
    paths = [ROOT / "pyproject.toml", ROOT / "labextension/package-lock.json", *sorted(built)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _or_exit(*command: str) -> None:
    if code := subprocess.call(command, cwd=ROOT):
        sys.exit(code)


def run(module: str, *arguments: str) -> None:
    """Have that module of .venv take this process's place."""
    os.chdir(ROOT)
    os.environ["PATH"] = f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"
    command = [PYTHON, "-m", module, *arguments]
    if not IS_WINDOWS:
        os.execv(PYTHON, command)
    signal.signal(signal.SIGINT, lambda *details: None)  # The child gets it too, and decides.
    sys.exit(subprocess.call(command))
