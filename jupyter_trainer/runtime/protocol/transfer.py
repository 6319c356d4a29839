"""Copies a job's files over a channel, going on from what has already arrived."""

import hashlib
import io
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..folder.cache import Cache
from ..folder.layout import write_atomically
from .compression import PieceSender, receive_piece
from .wire import Channel, Message

Progress = Callable[[int, int], None]
"""Called with the bytes done and the total."""

PIECE_BYTES = 1 << 20
_STREAMED_BYTES = 1 << 18
"""A piece is copied several times on its way, and for larger copies the allocator asks the system each time."""
_RESULTS, _SMALL_BYTES = ("error", "returned.zip", "results"), 256 << 10
_DIGEST = "[0-9a-f]{64}"
_NAME = re.compile(rf"plan\.json|cell\.py|inputs|results|error|sent\.zip|returned\.zip|data/{_DIGEST}")


def listing(folder: Path) -> dict[str, int]:
    """The size of each file that may travel. All of them are written once, whole."""
    paths = {path.relative_to(folder).as_posix(): path for path in (*folder.glob("*"), *folder.glob("data/*"))}
    # Results come last, so that they are never there without their chunks.
    names = sorted(filter(_NAME.fullmatch, paths), key=lambda name: name == "results")
    return {name: paths[name].stat().st_size for name in names}


def send(channel: Channel, folder: Path, progress: Progress | None = None, *, is_cached: bool = False) -> int:
    """Offer the folder's files to a `receive` on the other side. Returns the bytes sent, once they are stored.

    If that side `is_cached`, it may know the files of the working folder from an earlier job, as it does chunks.
    """
    offered = listing(folder)
    digests = {"sent.zip": _digest_of(folder / "sent.zip")} if is_cached and "sent.zip" in offered else {}
    channel.send({"files": offered, "digests": digests})
    answer = channel.receive()[0]
    wanted, pieces = answer["from"], PieceSender(channel, may_compress=answer.get("decompresses", False))
    if not wanted.keys() <= offered.keys():
        raise ConnectionError("the other side asked for a file that was not offered")
    total = sum(offered.values())
    lacking = sum(offered[name] - start for name, start in wanted.items())
    done = total - lacking
    for name, start in wanted.items():
        with (folder / name).open("rb") as file:
            file.seek(start)
            while piece := file.read(_STREAMED_BYTES):
                pieces.send(piece)
                done += len(piece)
                if progress:
                    progress(done, total)
    channel.receive()
    return lacking


def send_results(channel: Channel, folder: Path) -> None:
    """Send the small files that a job has made without being asked, as asking takes two round trips."""
    offered = listing(folder)
    small = {name: offered[name] for name in _RESULTS if offered.get(name, _SMALL_BYTES) < _SMALL_BYTES}
    channel.send({"files": list(offered), "sizes": small}, b"".join((folder / name).read_bytes() for name in small))


def take_results(message: Message, body: bytes, folder: Path) -> bool:
    """Store what `send_results` has sent, if that is all that the folder lacks. Otherwise a transfer must follow."""
    sizes = {name: message["sizes"][name] for name in _RESULTS if name in message["sizes"]}
    if not set(message["files"]) <= sizes.keys() | listing(folder).keys():
        return False
    contents = io.BytesIO(body)
    for name, size in sizes.items():
        write_atomically(folder / name, contents.read(size))
    return True


def _digest_of(path: Path) -> str:
    checksum = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(PIECE_BYTES):
            checksum.update(piece)
    return checksum.hexdigest()


def receive(channel: Channel, folder: Path, cache: Cache, progress: Progress | None = None) -> None:
    """Take those of the offered files that neither the folder nor the cache has."""
    offer = channel.receive()[0]
    offered: dict[str, int] = offer["files"]
    digests = {name: name[5:] for name in offered if name.startswith("data/")} | offer["digests"]
    if not all(map(_NAME.fullmatch, offered)) or not all(re.fullmatch(_DIGEST, each) for each in digests.values()):
        raise ConnectionError("the other side offered a file that is no part of a job")
    if digests:
        (folder / "data").mkdir(exist_ok=True)
    partials = {
        name: folder / f"{name}.arriving"
        for name, size in offered.items()
        if not (folder / name).exists() and not (name in digests and cache.lend(digests[name], size, folder / name))
    }
    starts = {name: path.stat().st_size if path.exists() else 0 for name, path in partials.items()}
    channel.send({"from": starts, "decompresses": True})
    total, done = sum(offered[name] for name in partials), sum(starts.values())
    for name, partial in partials.items():
        # By position, so that a connection that has been given up can only write the same bytes again.
        partial.touch()
        with partial.open("r+b") as file:
            file.seek(starts[name])
            while file.tell() < offered[name]:
                done += file.write(receive_piece(channel))
                if progress:
                    progress(done, total)
        partial.replace(folder / name)
        if name in digests:
            cache.keep(digests[name], folder / name)
    with suppress(OSError):  # All is here, whether or not the other side lives to hear it.
        channel.send({})
