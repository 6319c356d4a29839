"""Our folder in the user's home on a host. Nothing outside it is ever written or removed.

`jobs/ID/` has `lead/` or a folder for each node, `left/` has the files of `--leave`, and the rest are caches.
"""

import io
import os
import re
import shutil
import tempfile
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import IO

from ..folder import disk
from ..folder.cache import Cache
from ..folder.layout import Layout
from ..processes import hold_lock
from ..protocol import transfer
from ..protocol.wire import Channel

NAME, LEFT = ".jupyter-trainer", "left"
_CACHES = ("runtimes", "environments", "data", "data-trees")
BASE = Path(os.path.expanduser("~"), NAME)


def job_folder(job_id: str) -> Path:
    if not re.fullmatch("[0-9a-f]+", job_id):
        raise ValueError(f"{job_id!r} is no job's id")
    return BASE / "jobs" / job_id


def changing() -> IO[str]:
    """Held while a job is added, GPUs are picked or the caches are removed, by any of the user's helpers."""
    while True:
        BASE.mkdir(mode=0o700, exist_ok=True)
        with suppress(FileNotFoundError):  # Another has just removed the folder.
            if os.fstat((lock := hold_lock(BASE / "lock")).fileno()).st_nlink:
                return lock
            lock.close()


def create(job_id: str, mark: str, key: str, runtime: bytes, nodes: list[int], boot: dict[str, bytes]) -> None:
    """Make a job's folder, with the boot files for each of those nodes. `mark` tells whose job it is."""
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
        if any(BASE.glob("jobs/*")):
            return True
        limit = os.fstat(lock.fileno()).st_mtime - older_than_s if older_than_s else time.time() + 10**6
        cached = [path for name in _CACHES for path in BASE.glob(f"{name}/*")]
        old = [path for path in cached if path.stat().st_mtime <= limit]
        for path in old:
            disk.remove_tree(path) if path.is_dir() else path.unlink()
        if len(old) == len(cached) and not any(names for _, _, names in os.walk(BASE / LEFT)):
            disk.remove_tree(BASE)
        return len(old) < len(cached)
