"""The memory behind arrays and tensors.

Arrays are grouped by address, not by library, so views of one buffer stay views of one buffer on the
other side, also between NumPy and torch.
"""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from mmap import mmap
from typing import Any, ClassVar, NamedTuple

from .mapping import address_of
from .store import CHUNK_BYTES, Blob, Store

_SPARSE_BYTES = 1 << 20


@dataclass(eq=False)
class Span(ABC):
    """The range of addresses that one array or tensor, its holder, may touch."""

    holder: Any
    address: int
    size: int
    used: int
    writable: bool
    is_storage: ClassVar[bool] = False

    @property
    def sparse(self) -> bool:
        """Whether this is a thin slice of something large, such as one column of a matrix."""
        return self.size > max(_SPARSE_BYTES, 2 * self.used)

    @abstractmethod
    def dense(self) -> Span:
        """The span of a copy that has the holder's elements in C order."""

    @abstractmethod
    def assign(self, dense: Span) -> None:
        """Copy the elements of `dense()` back into the holder."""

    @abstractmethod
    def owner(self) -> Any:
        """What keeps the memory alive."""


class Place(NamedTuple):
    """Where a span's bytes are."""

    block: int
    offset: int
    dense: bool = False
    alone: bool = False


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

    def fill(self, owner: Any, address: int) -> None:
        """Load the stored bytes into the fresh memory of `owner`."""
        self.store.read_into(self.blob, view(address, self.size))
        self.owner, self.address = owner, address

    def map(self) -> bool:
        """In place of `fill`, where the store can."""
        if mapped := self.store.map(self.blob, self.size):
            self.owner, self.address = mapped, address_of(mapped)
        return bool(mapped)

    def buffer(self) -> Any:
        """The block as a writable buffer that keeps the memory alive."""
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
        """False once the owner has moved its memory, as a resize does. `address` then dangles."""
        if self.is_storage and self.owner is not None:
            return bool(self.owner.data_ptr() == self.address and self.owner.nbytes() >= self.size)
        if hasattr(self.owner, "ctypes"):
            return bool(self.owner.ctypes.data == self.address and self.owner.nbytes == self.size)
        return self.owner is not None

    def changes(self) -> Iterator[tuple[int, memoryview]]:
        """The chunks that differ from what was loaded, with their offsets."""
        memory = view(self.address, self.size)
        if isinstance(self.blob, bytes):
            if memory.tobytes() != self.blob:
                yield 0, memory
            return
        yield from self.store.differences(self.blob, memory, is_mapped=isinstance(self.owner, mmap))

    def write(self, store: Store, pieces: list[tuple[int, Blob]]) -> None:
        """Take over the other side's `changes`."""
        for offset, blob in pieces:
            store.read_into(blob, view(self.address, self.size)[offset : offset + CHUNK_BYTES])
        if self.copy_of:
            original, dense = self.copy_of
            original.assign(dense)


def view(address: int, size: int) -> memoryview:
    """Raw memory. The caller keeps its owner alive."""
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


class Atlas:
    """Finds the block, among those that both sides have, in which a span lies."""

    def __init__(self, blocks: dict[int, Block]) -> None:
        self._ranges = sorted((b.address, b.size, number) for number, b in blocks.items() if b.intact)

    def find(self, span: Span) -> Place | None:
        index = bisect_right(self._ranges, span.address, key=lambda entry: entry[0])
        if index:
            address, size, number = self._ranges[index - 1]
            if span.address + span.size <= address + size:
                return Place(number, span.address - address)
        return None


def overlapping(spans: list[Span]) -> list[list[Span]]:
    """Group spans that touch the same bytes. Each group is in order of address."""
    groups: list[list[Span]] = []
    end = 0
    for span in sorted(spans, key=lambda span: span.address):
        if span.address >= end:
            groups.append([])
        groups[-1].append(span)
        end = max(end, span.address + span.size)
    return groups


def block_of(group: list[Span]) -> Block:
    """The block that covers a group of overlapping spans."""
    first = group[0]
    if len(group) == 1 and first.sparse:
        dense = first.dense()
        block = Block(dense.size, first.writable, dense.is_storage, address=dense.address)
        block.copy_of = (first, dense)
        return block
    size = max(span.address + span.size for span in group) - first.address
    one_storage = all(span.is_storage and span.size == size for span in group)
    return Block(size, any(span.writable for span in group), one_storage, address=first.address)
