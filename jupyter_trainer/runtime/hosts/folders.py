"""Our folder on a host, in the user's home or `--host-dir`. Nothing outside it is ever written or removed.

`jobs/ID/` has `lead/` or a folder for each node, `left/` has the files of `--leave`, `power/` has the orders of
`--power-off`, and the rest are caches.
"""

import errno
import io
import os
import re
import shutil
import tempfile
import time
import zipfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from ...errors import PermanentError
from ..folder import disk
from ..folder.cache import Cache
from ..folder.layout import Layout
from ..protocol import transfer
from ..protocol.wire import Channel
from ..system import hold_lock, is_locked

NAME, LEFT, IMAGES, POWER = ".jupyter-trainer", "left", "images", "power"
_CACHES = ("runtimes", "environments", "data", "data-trees", IMAGES)
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
BASE = Path(os.path.expanduser("~"), NAME)
"""Read it as `folders.BASE`, since `place_in` changes it."""


def place_in(host_dir: str) -> None:
    """Have our folder be in that one. It is not that one itself, where the user may have a `data` or `jobs` too."""
    global BASE
    BASE = Path(os.path.abspath(os.path.expanduser(host_dir)), NAME)


def nearest() -> Path:
    """Return our folder, or if that is not there yet, the nearest one above it."""
    return next(path for path in (BASE, *BASE.parents) if os.path.exists(path))


def check() -> None:
    """Raise `PermanentError` unless jobs can have their files in our folder. It leaves no trace."""
    folder = nearest()
    try:
        with tempfile.NamedTemporaryFile(dir=folder, prefix=NAME) as probe, hold_lock(Path(probe.name)):
            owner = os.fstat(probe.fileno()).st_uid  # A network's file system may not go by this process's.
            is_anothers = folder == BASE and folder.stat().st_uid != owner
    except FileNotFoundError:  # `tidy` has just removed it.
        return
    except OSError as error:
        if error.errno in _NO_LOCKS:
            raise PermanentError(
                f"The file system of {folder} has no file locks ({error.strerror}), which jobs need. "
                "Give --host-dir with a folder on another one."
            ) from None
        if disk.is_full(error):
            raise
        raise PermanentError(
            f"Cannot write in {folder}: {error.strerror}. Give --host-dir with a folder of your own."
        ) from None
    if is_anothers:
        raise PermanentError(f"{folder} belongs to another user. Give --host-dir with a folder of your own.")


def job_folder(job_id: str) -> Path:
    if not re.fullmatch("[0-9a-f]+", job_id):
        raise ValueError(f"{job_id!r} is no job's id")
    return BASE / "jobs" / job_id


def changing() -> IO[str]:
    """Held while a job is added, GPUs are picked or the caches are removed, by any of the user's helpers."""
    while True:
        BASE.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileNotFoundError), ExitStack() as held:  # Another has just removed the folder.
            lock = held.enter_context(hold_lock(BASE / "lock"))
            if os.path.samestat(os.fstat(lock.fileno()), (BASE / "lock").stat()):
                held.pop_all()
                return lock


def create(job_id: str, mark: str, key: str, runtime: bytes, nodes: list[int], boot: dict[str, bytes]) -> None:
    """Make a job's folder, with the boot files for each of those nodes. `mark` tells whose job it is."""
    check()
    with changing():
        job_folder(job_id).mkdir(parents=True, exist_ok=True)
        (job_folder(job_id) / "mark").write_text(mark)
    unpack(runtime, key)
    for node in nodes:
        (folder := job_folder(job_id) / str(node) / "boot").mkdir(parents=True, exist_ok=True)
        for name, data in boot.items():
            (folder / name).write_bytes(data)


def unpack(runtime: bytes, key: str) -> None:
    """Store the runtime as files, so that Python compiles them once."""
    if not (folder := BASE / "runtimes" / key).exists():
        import compileall

        folder.parent.mkdir(exist_ok=True)
        with zipfile.ZipFile(io.BytesIO(runtime)) as archive:
            archive.extractall(partial := Path(tempfile.mkdtemp(dir=folder.parent)))
        compileall.compile_dir(partial, ddir=folder, quiet=2)
        try:
            partial.rename(folder)
        except OSError:  # Another helper was first.
            shutil.rmtree(partial)
    folder.touch()


def receive_payload(channel: Channel, folder: str, most_bytes: int) -> None:
    """Fill the lead's folder, so that the job can start when the notebook has gone."""
    layout, cache = Layout(Path(folder)), Cache(BASE / "data")
    layout.path.mkdir(parents=True, exist_ok=True)
    transfer.receive(channel, layout.path, cache)
    layout.delivered.touch()
    cache.trim(most_bytes)


def marked(mark: str) -> list[str]:
    """The ids of the jobs that were created with that mark."""
    found = []
    for path in BASE.glob("jobs/*/mark"):
        with suppress(OSError):  # It has just been removed.
            found += [path.parent.name] if path.read_text() == mark else []
    return found


def tidy(older_than_s: float) -> bool:
    """Unless there are jobs, remove the caches that have been unused for that long. Returns whether any is left."""
    if not BASE.exists():
        return False
    with changing() as lock:
        for path in BASE.glob("jobs/*"):
            if not (path / "mark").exists():  # On NFS, a job's folder outlasts its removal if a file is open.
                _remove_empty_folders(path)
        if any(BASE.glob("jobs/*")):
            return True
        limit = os.fstat(lock.fileno()).st_mtime - older_than_s if older_than_s else time.time() + 10**6
        cached = [path for name in _CACHES for path in BASE.glob(f"{name}/*")]
        old = [path for path in cached if path.stat().st_mtime <= limit]
        for path in old:
            _remove(path)
        if len(old) < len(cached) or any(map(is_locked, BASE.glob(f"{POWER}/*/lock"))):
            return True
        _remove_empty_folders(BASE / LEFT)
        for path in set(BASE.iterdir()) - {BASE / LEFT, BASE / "lock"}:
            _remove(path)
        (BASE / "lock").unlink()
    # Only now, as NFS keeps a file for as long as it is open.
    with suppress(OSError):  # It has left files, or another helper has begun to use it.
        BASE.rmdir()
    return False


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        disk.remove_tree(path)
    elif not disk.is_removed(path.name):
        path.unlink(missing_ok=True)


def _remove_empty_folders(top: Path) -> None:
    for folder, _, _ in os.walk(top, topdown=False):
        with suppress(OSError):  # It is not empty.
            os.rmdir(folder)
