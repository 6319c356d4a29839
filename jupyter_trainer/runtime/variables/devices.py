"""Moves blocks that are in the memory of a device, such as a GPU.

A block whose device is absent is *displaced*: it lives in the host's memory, marked with its device. Changes are found
by fingerprint, since torch's `_version` misses writes through `.data`.

Copying from a device costs far more than reading on it. So the device fingerprints each chunk, and a chunk is copied
only if this process has not met its fingerprint before.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from .memory import Block, Piece
from .store import CHUNK_BYTES, Blob, Store, digest

Result = TypeVar("Result")

_MOST_KNOWN = 200_000
_known: dict[bytes, Path] = {}
"""The path at which each chunk that has been on a device was last stored, by its fingerprint."""


@dataclass(eq=False)
class DeviceMemory(ABC):
    """A range of a device's bytes, as one library reaches it. Chunks are numbered from its start."""

    device: str
    space: Hashable
    address: int
    size: int
    owner: Any
    """What keeps it alive."""

    @property
    def chunks(self) -> range:
        return range(-(-self.size // CHUNK_BYTES))

    def bounds(self, chunk: int) -> slice:
        return slice(chunk * CHUNK_BYTES, min((chunk + 1) * CHUNK_BYTES, self.size))

    @property
    def intact(self) -> bool:
        """Whether the memory is still there, and has not been moved or freed by its owner."""
        return True

    def fingerprints(self) -> list[bytes] | None:
        """Hash each chunk on the device, or return None if that cannot be done now."""
        return None

    @abstractmethod
    def read(self, chunks: Sequence[int], take: Callable[[memoryview], Result]) -> list[Result]:
        """Return what `take` makes of each chunk. It may be called on any thread, and must not keep the bytes."""

    @abstractmethod
    def write(self, chunks: Sequence[int], fill: Callable[[int, memoryview], None]) -> None:
        """Set each of those chunks to what `fill` puts into a buffer of its size, on any thread."""


@dataclass(eq=False)
class DeviceBlock(Block):
    """A block that belongs on a device. Without a `memory` it is displaced, and works as a block of the host."""

    memory: DeviceMemory | None = None
    loaded: list[bytes] | None = None
    """The fingerprints of what was loaded."""

    def __post_init__(self) -> None:
        self.space = self.memory.space if self.memory else displaced_space(self.device)

    @property
    def is_displaced(self) -> bool:
        return self.memory is None and self.owner is not None

    @property
    def intact(self) -> bool:
        return self.memory.intact if self.memory else super().intact

    def load_into(self, memory: DeviceMemory) -> None:
        """Load the stored bytes into fresh memory of a device, as `fill` does on the host."""
        blob, store = self.blob, self.store
        if isinstance(blob, bytes):
            memory.write(memory.chunks, lambda chunk, buffer: store.read_into(blob[memory.bounds(chunk)], buffer))
        else:
            memory.write(memory.chunks, lambda chunk, buffer: store.read_chunk(blob[chunk], buffer))
            self.loaded = memory.fingerprints()
            _remember(self.loaded, dict(enumerate(blob)), store)
        self.memory, self.space, self.address, self.owner = memory, memory.space, memory.address, memory.owner

    def save(self, store: Store) -> Blob:
        if not self.memory:
            return super().save(store)
        if store.is_inline(self.size):
            return _download(self.memory)
        return list(_save(self.memory, self.memory.chunks, self.memory.fingerprints(), store).values())

    def digest(self) -> str:
        if not self.memory:
            return super().digest()
        return repr(self.memory.fingerprints() or self.memory.read(self.memory.chunks, digest))

    def save_changes(self, store: Store) -> list[Piece]:
        if not self.memory:
            return super().save_changes(store)
        if isinstance(self.blob, bytes):
            data = _download(self.memory)
            return [] if data == self.blob else [(0, store.put(data))]
        before, now = self.loaded, self.memory.fingerprints()
        suspects = [chunk for chunk in self.memory.chunks if not (before and now) or before[chunk] != now[chunk]]
        names = _save(self.memory, suspects, now, store)
        return [(chunk * CHUNK_BYTES, [name]) for chunk, name in names.items() if name != self.blob[chunk]]

    def after(self, pieces: list[Piece]) -> Block:
        changed = super().after(pieces)
        if isinstance(changed, DeviceBlock) and self.memory and isinstance(self.blob, list):
            changed.loaded = self.memory.fingerprints()
        return changed

    def _write(self, store: Store, pieces: list[Piece]) -> None:
        if not self.memory:
            super()._write(store, pieces)
            return
        blobs = {offset // CHUNK_BYTES: blob for offset, blob in pieces}
        self.memory.write(list(blobs), lambda chunk, buffer: store.read_into(blobs[chunk], buffer))
        if names := {chunk: blob[0] for chunk, blob in blobs.items() if isinstance(blob, list)}:
            _remember(self.memory.fingerprints(), names, store)


def displaced_space(device: str) -> Hashable:
    """Return the address space of host memory that stands in for that device's."""
    return "displaced", device


def _download(memory: DeviceMemory) -> bytes:
    return b"".join(memory.read(memory.chunks, bytes))


def _save(memory: DeviceMemory, chunks: Sequence[int], prints: list[bytes] | None, store: Store) -> dict[int, str]:
    """Have those chunks in the store, and return their names in order."""
    names = {}
    for chunk in chunks:
        path = _known.get(prints[chunk]) if prints else None
        bounds = memory.bounds(chunk)
        if path and store.adopt(path, bounds.stop - bounds.start):
            names[chunk] = path.name
    if new := [chunk for chunk in chunks if chunk not in names]:
        names.update(zip(new, memory.read(new, store.put_chunk), strict=True))
    _remember(prints, names, store)
    return dict(sorted(names.items()))


def _remember(prints: list[bytes] | None, names: dict[int, str], store: Store) -> None:
    if len(_known) > _MOST_KNOWN:
        _known.clear()
    if prints:
        _known.update({prints[chunk]: store.path_of(name) for chunk, name in names.items()})
