"""Syncs a job's payload and its results. They are written once, and their chunks are named by their contents."""

import io
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from ..folder.cache import Cache
from ..folder.layout import write_atomically
from . import sync
from .sync import Progress, unreported
from .wire import Channel, Message

_RESULTS, _SMALL_BYTES = ("error", "returned.zip", "results"), 256 << 10
_DIGEST = "[0-9a-f]{64}"
_CHUNK = re.compile(f"(data|packs)/{_DIGEST}")
_NAME = re.compile(
    rf"{_CHUNK.pattern}|(plan|listing|notice)\.json|cell\.py|inputs|results|error|(sent|returned(-\d+)?)\.zip"
)


def is_chunk(name: str) -> bool:
    return bool(_CHUNK.fullmatch(name))


def _is_of_a_variable(name: str) -> bool:
    return name.startswith("data/")


def names_in(folder: Path) -> list[str]:
    """Name the files that may travel. All of them are written once, whole."""
    names: list[str] = []
    # Chunks come first, and results last, so that nothing is ever there without its chunks.
    for inner in ("packs/", "data/", ""):
        with suppress(FileNotFoundError):  # It has no such chunks.
            names += filter(_NAME.fullmatch, map(inner.__add__, os.listdir(folder / inner)))
    return sorted(names, key="results".__eq__)


def listing(folder: Path, names: Iterable[str] | None = None) -> dict[str, int]:
    """List the size of each of those files, or of all that may travel."""
    return {name: os.stat(f"{folder}/{name}").st_size for name in (names_in(folder) if names is None else names)}


def send(channel: Channel, folder: Path, progress: Progress = unreported, only: Iterable[str] | None = None) -> int:
    """Offer the folder's files to a `receive` on the other side. Returns the bytes sent, once they are stored."""
    offered = _in_order_of_loading(folder, listing(folder, only))
    size = sync.send(channel, folder, {name: [size] for name, size in offered.items()}, progress)
    channel.receive()
    return size


def _in_order_of_loading(folder: Path, sizes: dict[str, int]) -> dict[str, int]:
    """Put the inputs' chunks last, in the order that those name them, so a rank can load each as it comes."""
    if "results" in sizes or "inputs" not in sizes:
        return sizes
    named = (f"data/{name}" for name in re.findall(_DIGEST, (folder / "inputs").read_text("latin-1")))
    others = (name for name in sizes if not _is_of_a_variable(name))
    return {name: sizes[name] for name in (*others, *named, *sizes) if name in sizes}


def send_results(channel: Channel, folder: Path) -> None:
    """Send the small files that a job has made without being asked, as asking takes two round trips."""
    offered = names_in(folder)
    sizes = listing(folder, (name for name in _RESULTS if name in offered))
    small = {name: size for name, size in sizes.items() if size < _SMALL_BYTES}
    channel.send({"files": offered, "sizes": small}, b"".join((folder / name).read_bytes() for name in small))


def take_results(message: Message, body: bytes, folder: Path) -> bool:
    """Store what `send_results` has sent, if that is all that the folder lacks. Otherwise a transfer must follow."""
    sizes = {name: message["sizes"][name] for name in _RESULTS if name in message["sizes"]}
    if not set(message["files"]) <= sizes.keys() | names_in(folder):
        return False
    contents = io.BytesIO(body)
    for name, size in sizes.items():
        write_atomically(folder / name, contents.read(size))
    return True


def receive(
    channel: Channel,
    folder: Path,
    cache: Cache,
    progress: Progress = unreported,
    on_lacking_only_chunks: Callable[[], None] = lambda: None,
    is_wanted: Callable[[str], bool] = lambda name: True,
) -> None:
    """Take those of the offered files that are wanted, and that neither the folder nor the cache has.

    `on_lacking_only_chunks` is called when all is here but chunks of variables.
    """
    offer, _ = receive_past_chunks(channel, folder, cache, progress)
    offer["files"] = {name: facts for name, facts in offer["files"].items() if is_wanted(name)}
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
    if not all(map(_NAME.fullmatch, offered)):
        raise ConnectionError("the other side offered a file that is no part of a job")
    digests = {name: name.partition("/")[2] for name in offered if "/" in name}
    for inner in {name.partition("/")[0] for name in digests}:
        (folder / inner).mkdir(exist_ok=True)
    present = set(names_in(folder))
    partials = {
        name: folder / f"{name}.arriving"
        for name, (size,) in offered.items()
        if name not in present and not (name in digests and cache.lend(digests[name], size, f"{folder}/{name}"))
    }
    chunks = set(filter(_is_of_a_variable, partials))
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
