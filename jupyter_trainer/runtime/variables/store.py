"""Bytes on disk, in chunks named by their hash."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

CHUNK_BYTES = 4 << 20
INLINE_BYTES = 64 << 10

Blob = bytes | list[str]
"""Small data itself, or the names of the chunks that hold large data."""


def digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def chunks(data: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Each chunk of `data` with its offset."""
    for offset in range(0, len(data), CHUNK_BYTES):
        yield offset, data[offset : offset + CHUNK_BYTES]


class Store:
    """A folder of chunks. Without a folder, every blob is the data itself."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder

    def put(self, data: bytes | memoryview) -> Blob:
        if self.folder is None or len(data) <= INLINE_BYTES:
            return bytes(data)
        self.folder.mkdir(exist_ok=True)
        names = []
        for _, chunk in chunks(memoryview(data)):
            names.append(digest(chunk))
            path = self.folder / names[-1]
            if not path.exists():
                partial = path.with_suffix(".partial")
                partial.write_bytes(chunk)
                partial.replace(path)
        return names

    def get(self, blob: Blob) -> bytes:
        return blob if isinstance(blob, bytes) else b"".join(self._path(name).read_bytes() for name in blob)

    def read_into(self, blob: Blob, target: memoryview) -> None:
        if isinstance(blob, bytes):
            target[:] = blob
            return
        for name, (_, chunk) in zip(blob, chunks(target), strict=True):
            with self._path(name).open("rb") as file:
                if file.readinto(chunk) != len(chunk):
                    raise OSError(f"{file.name} is cut short")

    def check(self, blob: Blob) -> None:
        """Raises `OSError` if a chunk is missing."""
        for name in () if isinstance(blob, bytes) else blob:
            self._path(name).stat()

    def _path(self, name: str) -> Path:
        assert self.folder is not None, "only a store with a folder makes chunks"
        return self.folder / name
