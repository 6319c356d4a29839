"""Moves the memory behind arrays and tensors.

Arrays are grouped by address, not by library, so views of one buffer stay views of one buffer on the
other side, also between NumPy and torch.
"""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from mmap import mmap
from typing import Any, ClassVar, NamedTuple

from .mapping import address_of
from .store import CHUNK_BYTES, INLINE_BYTES, Blob, Result, Store, digest, on_all_cores
from .thin_slices import Strided

_SPARSE_BYTES = 1 << 20

Piece = tuple[int, Blob]
"""One changed chunk of a block, with its offset."""


@dataclass(eq=False)
class Span(ABC):
    """The range of addresses that one array or tensor, its holder, may touch."""

    holder: Any
    address: int
    size: int
    used: int
    writable: bool
    space: Hashable = None
    """Addresses compare only within one space. None is the host's."""
    device: str = ""
    """The device that the holder belongs on, as this process calls it. Empty for the host."""
    strides: tuple[int, ...] = ()
    """The holder's strides as its library counts them, if it is the copy of a thin slice and not in C order."""
    is_storage: ClassVar[bool] = False

    @property
    def sparse(self) -> bool:
        """Whether this is a thin slice of something large, such as one column of a matrix."""
        return self.size > max(_SPARSE_BYTES, 2 * self.used)

    @abstractmethod
    def dense(self) -> Span:
        """Return the span of a small copy of the holder. `thin_slices` has its layout."""

    @abstractmethod
    def assign(self, dense: Span) -> None:
        """Copy the elements of `dense()` back into the holder."""

    @abstractmethod
    def owner(self) -> Any:
        """Return what keeps the memory alive."""

    def layout(self) -> Strided:
        """Say where the holder's elements lie. This default serves holders that are made like NumPy's arrays."""
        shape, strides = self.holder.shape, self.holder.strides
        return Strided(-sum(min(0, step * (n - 1)) for step, n in zip(strides, shape, strict=True)), shape, strides)

    def block(self, address: int, size: int, writable: bool, is_storage: bool) -> Block:
        """Return a block of this span's kind of memory, over a range that includes it."""
        return Block(size, writable, is_storage, address=address)

    def synchronize(self) -> None:  # noqa: B027
        """Wait until its device has done all work. Raises if the device has failed."""


class Place(NamedTuple):
    """Where a span's bytes are."""

    block: int
    offset: int
    dense: bool = False
    alone: bool = False
    strides: tuple[int, ...] = ()
    """The strides of a `dense` copy, unless it is in C order."""


@dataclass(eq=False)
class Block:
    """One stretch of memory that arrays share. Once loaded, it is allocated by its first user."""

    size: int
    writable: bool
    is_storage: bool
    blob: Blob = b""
    store: Store = field(default_factory=Store)
    owner: Any = None
    address: int = 0
    users: list[Any] = field(default_factory=list)
    copy_of: tuple[Span, Span] | None = None
    space: Hashable = None
    device: str = ""
    is_superseded: bool = False
    """Whether a later block has the same bytes among others, so that arrays belong in that one."""

    @property
    def is_displaced(self) -> bool:
        """Whether it belongs on a device, and is in the host's memory for want of that."""
        return False

    def save(self, store: Store) -> Blob:
        """Put the bytes that it has now in the store."""
        return store.put(view(self.address, self.size))

    def digest(self) -> str:
        """Return a text that is the same, within this process, for the same bytes."""
        return digest(view(self.address, self.size))

    def fill(self, owner: Any, address: int) -> None:
        """Load the stored bytes into the fresh memory of `owner`."""
        self.store.read_into(self.blob, view(address, self.size))
        self.owner, self.address = owner, address

    def map(self) -> bool:
        """Map the stored bytes in place of `fill`, and return whether the store could."""
        if mapped := self.store.map(self.blob, self.size):
            self.owner, self.address = mapped, address_of(mapped)
        return bool(mapped)

    def buffer(self) -> Any:
        """Return the block as a writable buffer that keeps the memory alive."""
        if self.owner is None and (self.is_storage or not self.map()):
            memory = bytearray(self.size)
            self.fill(memory, address_of(memory))
        if self.is_storage:
            import torch

            return torch.empty(0, dtype=torch.uint8, device="cpu").set_(self.owner).numpy()
        buffer: Any = (ctypes.c_char * self.size).from_address(self.address)
        buffer.owner = self.owner
        return buffer

    @property
    def intact(self) -> bool:
        """Whether the memory is still at `address`, which dangles once the owner has moved it, as a resize does."""
        if self.is_storage and self.owner is not None:
            return bool(self.owner.data_ptr() == self.address and self.owner.nbytes() >= self.size)
        if hasattr(self.owner, "ctypes"):
            return bool(self.owner.ctypes.data == self.address and self.owner.nbytes == self.size)
        return self.owner is not None

    def save_changes(self, store: Store) -> list[Piece]:
        """Put the chunks that differ from what was loaded in the store."""
        memory = view(self.address, self.size)
        if isinstance(self.blob, bytes):
            return [] if memory.tobytes() == self.blob else [(0, store.put(memory))]
        # A block that this side has sent was never loaded from a store.
        changed = (self.store if self.store.folder else store).differences(
            self.blob, memory, is_mapped=isinstance(self.owner, mmap)
        )
        blobs = on_all_cores(store.put, [chunk for _, chunk in changed])
        return [(offset, blob) for (offset, _), blob in zip(changed, blobs, strict=True)]

    def after(self, pieces: list[Piece]) -> Block:
        """Return a copy of this block whose stored bytes include those pieces, so that they count as unchanged."""
        if isinstance(self.blob, bytes):
            return replace(self, blob=pieces[0][1] if pieces else self.blob)
        names = list(self.blob)
        for offset, blob in pieces:
            names[offset // CHUNK_BYTES] = digest(blob) if isinstance(blob, bytes) else blob[0]
        return replace(self, blob=names)

    def write(self, store: Store, pieces: list[Piece]) -> None:
        """Take over the changes that the other side has saved."""
        self._write(store, pieces)
        if self.copy_of:
            original, dense = self.copy_of
            original.assign(dense)

    def _write(self, store: Store, pieces: list[Piece]) -> None:
        for offset, blob in pieces:
            store.read_into(blob, view(self.address, self.size)[offset : offset + CHUNK_BYTES])


def for_each(work: Callable[[int], Result], blocks: dict[int, Block]) -> dict[int, Result]:
    """Do the work for each block's number. A large block uses all cores by itself, and smaller ones share them."""
    plain = (number for number, block in blocks.items() if not (block.device or block.copy_of))
    middling = [number for number in plain if INLINE_BYTES < blocks[number].size <= 2 * CHUNK_BYTES]
    done = dict(zip(middling, on_all_cores(work, middling), strict=True))
    return {number: done[number] if number in done else work(number) for number in blocks}


def view(address: int, size: int) -> memoryview:
    """Return a view of raw memory. The caller keeps its owner alive."""
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


class Atlas:
    """Finds the block, among those that both sides have, in which a span lies."""

    def __init__(self, blocks: dict[int, Block]) -> None:
        self._ranges: dict[Hashable, list[tuple[int, int, int]]] = defaultdict(list)
        for number, block in blocks.items():
            if block.intact and not block.is_superseded:
                self._ranges[block.space].append((block.address, block.size, number))
        for ranges in self._ranges.values():
            ranges.sort()

    def find(self, span: Span) -> Place | None:
        ranges = self._ranges[span.space]
        index = bisect_right(ranges, span.address, key=lambda entry: entry[0])
        if index:
            address, size, number = ranges[index - 1]
            if span.address + span.size <= address + size:
                return Place(number, span.address - address)
        return None


def overlapping(spans: list[Span]) -> list[list[Span]]:
    """Group spans that touch the same bytes. Each group is in order of address."""
    spaces: dict[Hashable, list[Span]] = defaultdict(list)
    for span in spans:
        spaces[span.space].append(span)
    groups: list[list[Span]] = []
    for neighbours in spaces.values():
        end = 0
        for span in sorted(neighbours, key=lambda span: span.address):
            if span.address >= end:
                groups.append([])
            groups[-1].append(span)
            end = max(end, span.address + span.size)
    return groups


def size_of(group: list[Span]) -> int:
    """Return the bytes that a group of overlapping spans takes to send."""
    first = group[0]
    if len(group) == 1 and first.sparse:
        return first.used
    return max(span.address + span.size for span in group) - first.address


def block_of(group: list[Span]) -> Block:
    """Return the block that covers a group of overlapping spans."""
    first = group[0]
    if len(group) == 1 and first.sparse:
        dense = first.dense()
        block = dense.block(dense.address, dense.size, first.writable, dense.is_storage)
        block.copy_of = (first, dense)
        return block
    size = size_of(group)
    one_storage = all(span.is_storage and span.size == size for span in group)
    widest = max(group, key=lambda span: span.size)
    return widest.block(first.address, size, any(span.writable for span in group), one_storage)
