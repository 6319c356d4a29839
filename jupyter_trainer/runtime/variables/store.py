"""Stores bytes on disk, in chunks that are named by their hash, unless they are to be read only once.

The hash is SHA-256. With the processor's instructions for it, that is twice as fast as hashlib's BLAKE2 and MD5.
"""

import hashlib
import io
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from ..folder.cache import Cache
from ..folder.layout import write_atomically
from . import mapping

CHUNK_BYTES = 4 << 20
INLINE_BYTES = 64 << 10
_MOST_THREADS = 16

Blob = bytes | list[str]
"""Small data itself, or the names of the chunks that hold large data."""
Result = TypeVar("Result")


def digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def _chunks(data: memoryview) -> list[memoryview]:
    return [data[offset : offset + CHUNK_BYTES] for offset in range(0, len(data), CHUNK_BYTES)]


def on_all_cores(work: Callable[..., Result], *columns: Sequence[Any]) -> list[Result]:
    """Like `map`. Hashing and reading release the interpreter's lock."""
    rows = list(zip(*columns, strict=True))
    if len(rows) < 3:
        return [work(*row) for row in rows]
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
        return list(threads.map(work, *columns))


class Store:
    """A job's folder of chunks. Without a folder, every blob is the data itself."""

    def __init__(
        self,
        folder: Path | None = None,
        cache: Cache | None = None,
        *,
        name_of: Callable[[memoryview], str] = digest,
        write: Callable[[Path, memoryview], None] = write_atomically,
        maps_from: int | None = None,
    ) -> None:
        """Data of `maps_from` bytes or more is mapped. That needs files which no other machine removes meanwhile."""
        self.folder, self._cache, self._name_of = folder, cache or Cache(), name_of
        self._write, self._maps_from = write, maps_from
        self.borrowed: dict[str, int] = {}
        """The sizes of the chunks that `put` has found in the cache."""
        self.names: list[str] = []
        """The names of the chunks that have been put, each as often as it was."""

    def without_hashing(self) -> "Store":
        """Give a store for data that is read once, on this machine. Its chunks get random names, and are not shared."""
        return Store(self.folder, name_of=lambda chunk: os.urandom(32).hex(), write=self._write)

    def put(self, data: bytes | memoryview) -> Blob:
        if self.is_inline(len(data)):
            return bytes(data)
        return on_all_cores(self.put_chunk, _chunks(memoryview(data)))

    def is_inline(self, size: int) -> bool:
        """Tell whether data of that size is its own blob."""
        return self.folder is None or size <= INLINE_BYTES

    def put_chunk(self, chunk: memoryview) -> str:
        """Store one chunk, and return its name."""
        self.names.append(name := self._name_of(chunk))
        if not self._find(name, len(chunk), self._cache):
            self._write(self.path_of(name), chunk)
            self._cache.keep(name, self.path_of(name))
        return name

    def adopt(self, chunk: Path, size: int) -> bool:
        """Take over a chunk of another job's folder without reading it. False if it is no longer to be had."""
        return self._find(chunk.name, size, self._cache) or self._find(chunk.name, size, Cache(chunk.parent))

    def _find(self, name: str, size: int, cache: Cache) -> bool:
        path = self.path_of(name)
        if path.exists():
            return True
        with suppress(OSError):  # Writing tells what is wrong.
            path.parent.mkdir(exist_ok=True)
        if not cache.lend(name, size, path):
            return False
        self.borrowed[name] = size
        return True

    def get(self, blob: Blob) -> bytes:
        return blob if isinstance(blob, bytes) else b"".join(self.path_of(name).read_bytes() for name in blob)

    def open(self, blob: Blob) -> BinaryIO:
        """Return the data as a file, so that a large pickle is never in memory beside what is made of it."""
        if isinstance(blob, bytes):
            return io.BytesIO(blob)
        self.check(blob)
        return io.BufferedReader(_Joined(map(self.path_of, blob)))

    def read_into(self, blob: Blob, target: memoryview) -> None:
        if isinstance(blob, bytes):
            target[:] = blob
        else:
            on_all_cores(self.read_chunk, blob, _chunks(target))

    def read_chunk(self, name: str, chunk: memoryview) -> None:
        with self.path_of(name).open("rb") as file:
            if file.readinto(chunk) != len(chunk):
                raise OSError(f"{file.name} is cut short")

    def map(self, blob: Blob, size: int) -> mmap.mmap | None:
        """Map large data as memory of the caller's own, or return None if it would have to be read."""
        if self._maps_from is None or isinstance(blob, bytes) or size < self._maps_from:
            return None
        return mapping.map_files([self.path_of(name) for name in blob], size)

    def differences(self, blob: list[str], data: memoryview, *, is_mapped: bool) -> list[tuple[int, memoryview]]:
        """Return the chunks of `data` that are not those of `blob`, with their offsets."""
        chunks = _chunks(data)
        alike = on_all_cores(
            lambda name, chunk: (is_mapped and mapping.is_untouched(chunk)) or self._holds(name, chunk), blob, chunks
        )
        return [(index * CHUNK_BYTES, chunk) for index, chunk in enumerate(chunks) if not alike[index]]

    def _holds(self, name: str, chunk: memoryview) -> bool:
        """Comparing is several times as fast as hashing."""
        try:
            with self.path_of(name).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as stored:
                return len(stored) == len(chunk) and _is_equal(stored, chunk)
        except (OSError, ValueError):
            return self._name_of(chunk) == name

    def check(self, blob: Blob) -> None:
        """Raise `OSError` if a chunk is missing."""
        for name in () if isinstance(blob, bytes) else blob:
            self.path_of(name).stat()

    def path_of(self, name: str) -> Path:
        assert self.folder is not None, "only a store with a folder makes chunks"
        return self.folder / name


class _Joined(io.RawIOBase):
    """Reads files one after the other."""

    def __init__(self, paths: Iterator[Path]) -> None:
        self._paths, self._current = paths, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._current.readinto(buffer)) and (path := next(self._paths, None)):
            self._current = io.BytesIO(path.read_bytes())
        return count


def _is_equal(stored: mmap.mmap, chunk: memoryview) -> bool:
    """Compare in pieces that stay in the processor's cache. Two memoryviews would be compared byte by byte."""
    step = 1 << 18
    return all(stored[at : at + step].startswith(chunk[at : at + step]) for at in range(0, len(chunk), step))
