"""How a worker with GPUs leaves its results with a holder. Any trouble only means that it keeps them itself."""

import hashlib
import math
import os
import shutil
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ..folder.layout import Layout
from ..folder.state import State
from ..protocol import checkpoints, event_files, messages, network, sync, transfer
from ..protocol.wire import Channel

BOOT_HOLDER = "holder.json"
"""The boot file that has the `HolderLink`, if the job has a holder."""
DISK_LIMIT = "JUPYTER_TRAINER_DISK_LIMIT"
"""The holder's environment variable with the bytes that it may store."""
QUIET_S = 10
"""For how long nobody must have come for a job's results before they are moved, and the pause between tries."""
MOVED = "The results have been moved to"
"""This begins the last words of a worker that has left its results with a holder."""
_LAST_WORDS = Path("/dev/termination-log")
_CONNECT_S, _SILENCE_S = 5, 20
_RESERVE = 0.1
"""The share of a disk that stays free. By default, a kubelet evicts pods when less is left."""


@dataclass
class HolderLink:
    host: str
    port: int
    secret: str
    job: str
    """The id under which this worker's folder is kept there."""
    disk_bytes: int = 0
    """The limit of this worker's own instance, if it has one."""

    @contextmanager
    def _call(self, request: messages.Typed) -> Iterator[Channel]:
        stream = socket.create_connection((self.host, self.port), _CONNECT_S)
        stream.settimeout(_SILENCE_S)
        with network.connection_over(stream, self.secret.encode()) as connection, connection.open() as channel:
            channel.send(request.encode())
            yield channel

    def has_room(self, size: int, own_folders: Sequence[Path]) -> bool:
        """Tell whether that many bytes can be written here, and then be deposited."""
        with suppress(OSError), self._call(messages.GetRoom()) as holder:  # It is not there, or not yet.
            room: int = holder.receive()[0]["bytes"]
            return size <= room and size <= room_in(own_folders, self.disk_bytes or math.inf)
        return False

    def deposit(self, own: Layout, jobs: list[Layout], state: State, version: str, leaves: Callable[[], bool]) -> bool:
        """Copy the worker's `own` folder and those of its `jobs`. Returns whether the holder has taken them over.

        Once all has arrived, `leaves` has the last word. A copy that is cut goes on if it has the same `version`.
        """
        with suppress(OSError):  # The holder is absent, full or lost.
            layouts = {each.path: each for each in (own, *jobs)}.values()
            files = {_name(path, own): [path.stat().st_size] for each in layouts for path in _files_of(each)}
            trees = {_name(path, own): size_of([path]) for each in layouts if (path := each.checkpoints).exists()}
            secret = masked(own.secret.read_bytes(), self.secret.encode(), self.job).hex()
            with self._call(messages.Deposit(self.job, version, secret, state.status, state.reason, trees)) as holder:
                sync.send(holder, own.path, files)
                for name in trees:
                    checkpoints.send(holder, own.path / name)
                holder.receive()
                if not leaves():
                    return False
                holder.send({})
                holder.receive()
            with suppress(OSError):  # They only explain a later loss.
                _LAST_WORDS.write_text(f"{MOVED} {self.host}.")
            return True
        return False

    def dismiss(self) -> None:
        """Tell the holder that nothing will come from this worker."""
        with suppress(OSError), self._call(messages.Dismiss()) as holder:  # It goes when the job is removed.
            holder.receive()


def _files_of(layout: Layout) -> Iterator[Path]:
    """Yield all that a notebook can ask a worker for, but for checkpoints."""
    yield from (layout.path / name for name in transfer.names_in(layout.path))
    yield from (layout.logdir / name for name in event_files.sizes(layout.logdir))
    yield from (path for path in (layout.journal, layout.status, layout.delivered) if path.exists())


def _name(path: Path, root: Layout) -> str:
    return path.relative_to(root.path).as_posix()


def masked(secret: bytes, key: bytes, job: str) -> bytes:
    """Hide a job's secret on its way over the pod network. A second call reveals it."""
    pad = hashlib.shake_256(key + job.encode()).digest(len(secret))
    return bytes(a ^ b for a, b in zip(secret, pad, strict=True))


def size_of(folders: Sequence[Path]) -> int:
    """Count the bytes of the files in those folders, each file once."""
    sizes = {}
    for parent, _, names in (level for folder in folders for level in os.walk(folder)):
        for name in names:
            with suppress(OSError):  # It has just been removed.
                facts = os.stat(os.path.join(parent, name))
                sizes[facts.st_dev, facts.st_ino] = facts.st_size
    return sum(sizes.values())


def room_in(folders: Sequence[Path], limit: float) -> int:
    """Count the bytes that may be added to the first folder. A pod that writes more is not refused, but evicted."""
    usage = shutil.disk_usage(folders[0])
    return int(min(usage.free - usage.total * _RESERVE, limit * (1 - _RESERVE) - size_of(folders)))
