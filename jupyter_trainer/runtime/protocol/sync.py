"""The one way in which files cross a channel: an offer, an answer that says what is lacking, and those bytes.

The receiver keeps what has arrived of each file, so a sync that is cut goes on from there. What is offered and where it
goes is for `transfer.py`, `checkpoints.py` and `event_files.py` to say.
"""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .compression import PieceSender, receive_piece
from .wire import Channel

Files = dict[str, list[int]]
"""Each file's size, by its name; and its time too, if it may be rewritten while it is sent."""
Progress = Callable[[int, int], None]
"""Called with the bytes done and the total."""

_PIECE_BYTES = 1 << 18
"""A piece is copied several times on its way, and for larger copies the allocator asks the system each time."""


def unreported(done: int, total: int) -> None:
    """The `Progress` of a sync that nobody watches."""


def send(
    channel: Channel,
    root: Path,
    files: Files,
    progress: Progress = unreported,
    goes_on: Callable[[], bool] = lambda: True,
    **about: Any,
) -> int:
    """Offer files, with more `about` them, and send what is wanted for as long as it `goes_on`. Returns those bytes."""
    channel.send({"files": files, **about})
    wanted: dict[str, int] = channel.receive()[0]["from"]
    if not all(files.get(name) for name in wanted):
        raise ConnectionError("the other side asked for a file that was not offered")
    total, sent, sender = sum(files[name][0] - start for name, start in wanted.items()), 0, PieceSender(channel)
    if total:
        progress(0, total)
    for name, start in wanted.items():
        for piece in _pieces(root / name, start, files[name]):
            if not goes_on():
                channel.send({"stops": True})
                return sent
            sender.send(piece)
            sent += len(piece)
            progress(sent, total)
    return sent


def _pieces(path: Path, start: int, facts: list[int]) -> Iterator[bytes]:
    """Read a file up to the size that was offered. An empty piece says that it is no longer as it was then."""
    left = facts[0] - start
    try:
        with path.open("rb", buffering=0) as file:
            file.seek(start)
            while left > 0 and (piece := file.read(min(left, _PIECE_BYTES))):
                if facts[1:] and [(now := os.fstat(file.fileno())).st_size, now.st_mtime_ns] != facts:
                    break
                left -= len(piece)
                yield piece
    except (FileNotFoundError, PermissionError):
        pass
    if left > 0:
        yield b""


def receive(channel: Channel, files: Files, places: dict[str, Path], progress: Progress = unreported) -> Iterator[str]:
    """Answer an offer of `files`, and write those that have `places`, which may hold their starts already.

    Yields each name when that file is whole. The sender may pass over a file, or stop early.
    """
    starts = {name: min(path.stat().st_size, files[name][0]) if path.exists() else 0 for name, path in places.items()}
    channel.send({"from": starts})
    total, done = sum(files[name][0] for name in places), sum(starts.values())
    for name, path in places.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        # By position, so that a connection that has been given up can only write the same bytes again.
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o666), "wb") as file:
            left = files[name][0] - file.seek(starts[name])
            while left > 0:
                header, piece = receive_piece(channel)
                if header.get("stops"):
                    return
                if not piece:
                    break
                left, done = left - file.write(piece), done + len(piece)
                progress(done, total)
        if left <= 0:
            yield name
