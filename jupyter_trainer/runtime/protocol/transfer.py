"""Syncs a job's payload and its results. They are written once, and their chunks are named by their contents."""

import hashlib
import io
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..folder.cache import Cache
from ..folder.layout import write_atomically
from . import sync
from .sync import Progress, unreported
from .wire import Channel, Message

_RESULTS, _SMALL_BYTES = ("error", "returned.zip", "results"), 256 << 10
_DIGEST = "[0-9a-f]{64}"
_NAME = re.compile(rf"(plan|listing)\.json|cell\.py|inputs|results|error|sent\.zip|returned\.zip|data/{_DIGEST}")


def is_chunk(name: str) -> bool:
    return name.startswith("data/") and bool(_NAME.fullmatch(name))


def listing(folder: Path) -> dict[str, int]:
    """List the size of each file that may travel. All of them are written once, whole."""
    paths = {path.relative_to(folder).as_posix(): path for path in (*folder.glob("*"), *folder.glob("data/*"))}
    # Results come last, so that they are never there without their chunks.
    names = sorted(filter(_NAME.fullmatch, paths), key=lambda name: name == "results")
    return {name: paths[name].stat().st_size for name in names}


def send(channel: Channel, folder: Path, progress: Progress = unreported, *, is_cached: bool = False) -> int:
    """Offer the folder's files to a `receive` on the other side. Returns the bytes sent, once they are stored.

    If that side `is_cached`, it may know the files of the working folder from an earlier job, as it does chunks.
    """
    offered = _in_order_of_loading(folder, listing(folder))
    digests = {"sent.zip": _digest_of(folder / "sent.zip")} if is_cached and "sent.zip" in offered else {}
    size = sync.send(channel, folder, {name: [size] for name, size in offered.items()}, progress, digests=digests)
    channel.receive()
    return size


def _in_order_of_loading(folder: Path, sizes: dict[str, int]) -> dict[str, int]:
    """Put the chunks after the inputs, in the order that those name them, so a rank can load each as it comes."""
    if "results" in sizes or "inputs" not in sizes:
        return sizes
    named = (f"data/{name}" for name in re.findall(_DIGEST, (folder / "inputs").read_text("latin-1")))
    others = (name for name in sizes if not is_chunk(name))
    return {name: sizes[name] for name in (*others, *named, *sizes) if name in sizes}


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
        while piece := file.read(1 << 20):
            checksum.update(piece)
    return checksum.hexdigest()


def receive(
    channel: Channel,
    folder: Path,
    cache: Cache,
    progress: Progress = unreported,
    on_lacking_only_chunks: Callable[[], None] = lambda: None,
) -> None:
    """Take those of the offered files that neither the folder nor the cache has."""
    offer, _ = receive_past_chunks(channel, folder, cache, progress)
    if not _take_offer(channel, folder, offer, cache, progress, on_lacking_only_chunks):
        raise ConnectionError("the other side broke off its transfer")
    with suppress(OSError):  # All is here, whether or not the other side lives to hear it.
        channel.send({})


def receive_past_chunks(
    channel: Channel, folder: Path, cache: Cache, progress: Progress = unreported
) -> tuple[Message, bytes]:
    """Store any chunks that are sent ahead, and return the next message."""
    while (received := channel.receive())[0].get("is_ahead"):
        _take_offer(channel, folder, received[0], cache, progress)
    return received


def _take_offer(
    channel: Channel,
    folder: Path,
    offer: Message,
    cache: Cache,
    progress: Progress,
    on_lacking_only_chunks: Callable[[], None] = lambda: None,
) -> bool:
    """Returns False if the other side has ended the offer early."""
    offered: sync.Files = offer["files"]
    digests = {name: name[5:] for name in offered if is_chunk(name)} | offer["digests"]
    if not all(map(_NAME.fullmatch, offered)) or not all(re.fullmatch(_DIGEST, each) for each in digests.values()):
        raise ConnectionError("the other side offered a file that is no part of a job")
    if digests:
        (folder / "data").mkdir(exist_ok=True)
    partials = {
        name: folder / f"{name}.arriving"
        for name, (size,) in offered.items()
        if not (folder / name).exists() and not (name in digests and cache.lend(digests[name], size, folder / name))
    }
    chunks = set(filter(is_chunk, partials))
    others = partials.keys() - chunks
    if chunks and not others:
        on_lacking_only_chunks()
    for name, due in zip(sync.receive(channel, offered, partials, progress), partials, strict=False):
        if name != due:  # Results must never be there without their chunks.
            raise ConnectionError(f"the other side no longer has {due}")
        partials[name].replace(folder / name)
        if name in digests:
            cache.keep(digests[name], folder / name)
        if others == {name} and chunks:
            on_lacking_only_chunks()
        others.discard(name)
        chunks.discard(name)
    return not (others or chunks)
