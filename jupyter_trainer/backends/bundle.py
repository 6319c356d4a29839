"""The code that travels with every job: this package without its front ends, and cloudpickle."""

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


@cache
def files() -> dict[str, bytes]:
    """Read once, so that an upgrade under a running kernel cannot pair it with another runtime."""
    packages = (Path(__file__).parents[1], Path(cloudpickle.__file__).parent)
    return {
        path.relative_to(package.parent).as_posix(): path.read_bytes()
        for package in packages
        for path in sorted(package.rglob("*.py"))
        if path.relative_to(package).parts[0] not in ("frontend", "pipelines", "server")
    }


@cache
def zipped() -> bytes:
    """Those files as an archive that Python can import from."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, source in files().items():
            archive.writestr(name, source)
    return data.getvalue()


@cache
def key() -> str:
    return hashlib.sha256(b"\0".join(name.encode() + data for name, data in files().items())).hexdigest()[:16]


def unpacked() -> Path:
    """A folder with those files, shared by all jobs of this release so that they are compiled once."""
    folder = private_folder("runtimes") / key()
    if not folder.exists():
        partial = Path(tempfile.mkdtemp(dir=folder.parent))
        for name, data in files().items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            (partial / name).write_bytes(data)
        # Now, as PYTHONDONTWRITEBYTECODE would have every job compile them again.
        for name in ("cloudpickle", "jupyter_trainer/runtime"):
            compileall.compile_dir(partial / name, ddir=folder / name, quiet=2)
        try:
            partial.rename(folder)
        except OSError:  # Another kernel was first.
            shutil.rmtree(partial)
    folder.touch()
    return folder
