"""Copies a job's files over a channel, going on from what has already arrived."""

import re
from collections.abc import Callable
from pathlib import Path

from .wire import Channel

Progress = Callable[[int, int], None]
"""Called with the bytes done and the total."""

_PIECE_BYTES = 1 << 20
_NAME = re.compile(r"plan\.json|cell\.py|inputs|results|error|sent\.zip|returned\.zip|data/[0-9a-f]{64}")


def listing(folder: Path) -> dict[str, int]:
    """The size of each file that may travel. All of them are written once, whole."""
    paths = {path.relative_to(folder).as_posix(): path for path in (*folder.glob("*"), *folder.glob("data/*"))}
    return {name: path.stat().st_size for name, path in paths.items() if _NAME.fullmatch(name)}


def send(channel: Channel, folder: Path, progress: Progress | None = None) -> int:
    """Offer the folder's files to a `receive` on the other side. Returns the bytes sent, once they are stored."""
    offered = listing(folder)
    channel.send({"files": offered})
    wanted = channel.receive()[0]["from"]
    total = sum(offered.values())
    lacking = sum(offered[name] - start for name, start in wanted.items())
    done = total - lacking
    for name, start in wanted.items():
        with (folder / name).open("rb") as file:
            file.seek(start)
            while piece := file.read(_PIECE_BYTES):
                channel.send({}, piece)
                done += len(piece)
                if progress:
                    progress(done, total)
    channel.receive()
    return lacking


def receive(channel: Channel, folder: Path, progress: Progress | None = None) -> None:
    """Take those of the offered files that the folder lacks."""
    offered: dict[str, int] = channel.receive()[0]["files"]
    if not all(map(_NAME.fullmatch, offered)):
        raise ConnectionError("the other side offered a file that is no part of a job")
    partials = {name: folder / f"{name}.arriving" for name in offered if not (folder / name).exists()}
    starts = {name: path.stat().st_size if path.exists() else 0 for name, path in partials.items()}
    channel.send({"from": starts})
    total, done = sum(offered[name] for name in partials), sum(starts.values())
    for name, partial in partials.items():
        partial.parent.mkdir(exist_ok=True)
        # By position, so that a connection that has been given up can only write the same bytes again.
        partial.touch()
        with partial.open("r+b") as file:
            file.seek(starts[name])
            while file.tell() < offered[name]:
                done += file.write(channel.receive()[1])
                if progress:
                    progress(done, total)
        partial.replace(folder / name)
    channel.send({})
