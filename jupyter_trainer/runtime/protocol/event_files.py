"""Copies TensorBoard's event files while they grow: from each node to the lead, and from there to the notebook.

They are only ever appended to, so a copy's size says what it lacks.

They travel beside the journal, as they may be far larger than a log. A rank tells its worker where each `SummaryWriter`
writes, since pointing the writer elsewhere would change what the cell does.
"""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from ..imports import when_imported
from . import sync
from .wire import Channel, Message

_PIECE_BYTES = 1 << 20


def is_event_file(name: str) -> bool:
    """Tell by TensorBoard's own rule whether that is one."""
    return "tfevents" in PurePosixPath(name).name


def on_new_writer(tell: Callable[[str], None]) -> None:
    """Have `tell` called with the folder of each `SummaryWriter`, before that writes there."""

    def adjust(module: Any) -> None:
        begin = module.EventFileWriter.__init__

        @functools.wraps(begin)
        def tell_and_begin(self: Any, logdir: Any, *arguments: Any, **options: Any) -> None:
            if "://" not in str(logdir):
                tell(os.path.abspath(logdir))
            begin(self, logdir, *arguments, **options)

        module.EventFileWriter.__init__ = tell_and_begin

    for name in ("tensorboard.summary.writer.event_file_writer", "tensorboardX.event_file_writer"):
        when_imported(name, adjust)


def sizes(root: Path) -> dict[str, int]:
    found = {}
    for folder, _, names in os.walk(root):
        for path in (Path(folder, name) for name in names if is_event_file(name)):
            with suppress(OSError):  # The job has just removed it.
                found[path.relative_to(root).as_posix()] = path.stat().st_size
    return found


def send(channel: Channel, root: Path) -> None:
    sync.send(channel, root, {name: [size] for name, size in sizes(root).items()})


def receive(channel: Channel, root: Path, progress: sync.Progress) -> None:
    """Make the copies in `root` as long as the files that `send` offers."""
    files, have = channel.receive()[0]["files"], sizes(root)
    places = {name: root / name for name in files if files[name][0] > have.get(name, 0) and _is_allowed(root, name)}
    list(sync.receive(channel, files, places, progress))


def _is_allowed(root: Path, name: str) -> bool:
    with suppress(OSError, ValueError):  # The name cannot be a file's.
        return is_event_file(name) and (root / name).resolve().is_relative_to(root.resolve())
    return False


def pieces(root: Path, have: dict[str, int]) -> Iterator[tuple[Message, bytes]]:
    """Yield what a node has yet to send, as records with a `name` and an `offset`. `have` follows along."""
    for name, size in sizes(root).items():
        while (offset := have.get(name, 0)) < size and (data := _read(root / name, offset)):
            have[name] = offset + len(data)
            yield {"kind": "piece", "name": name, "offset": offset}, data


def _read(path: Path, offset: int) -> bytes:
    with suppress(OSError), path.open("rb") as file:  # The job has removed it.
        file.seek(offset)
        return file.read(_PIECE_BYTES)
    return b""


def write(root: Path, piece: Message, data: bytes) -> None:
    """Store a piece at its position, as nodes that share a volume all send the same file."""
    with suppress(OSError):  # The disk is full.
        if _is_allowed(root, piece["name"]):
            path = root / piece["name"]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            with path.open("r+b") as file:
                if piece["offset"] <= file.seek(0, os.SEEK_END):
                    file.seek(piece["offset"])
                    file.write(data)
