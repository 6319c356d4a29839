"""The code that travels with every job: the runtime, and cloudpickle."""

import compileall
import hashlib
import io
import shutil
import tempfile
import zipfile
from functools import cache
from pathlib import Path

import cloudpickle

from ..jobs.home import private_folder

_SHIPPED = ("__init__.py", "earlier_names.py", "errors.py", "version.py", "runtime")
_NOT_FOR_INSTANCES = ("jupyter_trainer/runtime/hosts/", "jupyter_trainer/runtime/system/windows.py")
_FIND_THE_REST = b"""

# This copy has only the runtime. A job that uses the client finds that where the package is installed.
import os.path as _path, sys as _sys
__path__ += filter(_path.isdir, [_path.join(entry, __name__) for entry in _sys.path])
"""


@cache
def files() -> dict[str, bytes]:
    """Return the sources by path. They are read once, so that an upgrade cannot change a running kernel's runtime."""
    ours, theirs = Path(__file__).parents[1], Path(cloudpickle.__file__).parent
    found = {
        path.relative_to(package.parent).as_posix(): path.read_bytes()
        for package in (ours, theirs)
        for path in sorted(package.rglob("*.py"))
        if package == theirs or path.relative_to(package).parts[0] in _SHIPPED
    }
    found[f"{ours.name}/__init__.py"] += _FIND_THE_REST
    return found


@cache
def zipped(*, for_a_host: bool = False) -> bytes:
    """Return the sources as an archive that Python can import from. A Secret has no room for a host's helper."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, source in files().items():
            if for_a_host or not name.startswith(_NOT_FOR_INSTANCES):
                archive.writestr(name, source)
    return data.getvalue()


@cache
def key() -> str:
    return hashlib.sha256(b"\0".join(name.encode() + data for name, data in files().items())).hexdigest()[:16]


def unpacked() -> Path:
    """Return a folder with the sources. All jobs of this release share it, so they are compiled once."""
    folder = private_folder("runtimes") / key()
    if not folder.exists():
        partial = Path(tempfile.mkdtemp(dir=folder.parent))
        for name, data in files().items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            (partial / name).write_bytes(data)
        # Now, as PYTHONDONTWRITEBYTECODE would have every job compile them again.
        compileall.compile_dir(partial, ddir=folder, quiet=2)
        try:
            partial.rename(folder)
        except OSError:  # Another kernel was first.
            shutil.rmtree(partial)
    folder.touch()
    return folder
