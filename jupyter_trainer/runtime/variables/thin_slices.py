"""Chooses the layout in which a thin slice of a large array travels, such as one column of a matrix.

It goes as a small copy. That keeps a gap wherever the slice has one, so whatever gives a view of the slice gives a
view of the copy, and whatever copies the slice copies that too. A view of the copy comes back as a view of the slice.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from .memory import Block, Span


class Strided(NamedTuple):
    """Where the elements of an array lie, in bytes from the start of its span."""

    start: int
    shape: Sequence[int]
    strides: Sequence[int]


def compact(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[tuple[int, ...], int]:
    """Give the strides of a slice's copy, and the size of its memory."""
    new, step, without_gap = [itemsize] * len(shape), itemsize, itemsize
    for axis in sorted(range(len(shape)), key=lambda axis: abs(strides[axis])):
        if shape[axis] > 1 and not strides[axis]:
            new[axis] = 0
        elif shape[axis] > 1:
            new[axis] = step + (0 if strides[axis] == without_gap else itemsize)
            step, without_gap = new[axis] * shape[axis], strides[axis] * shape[axis]
    return tuple(new), itemsize + sum(stride * (length - 1) for stride, length in zip(new, shape, strict=True))


def memory_of(original: Span) -> Any:
    """Give the host's memory under a slice, as a buffer that keeps it alive."""
    buffer: Any = (ctypes.c_char * original.size).from_address(original.address)
    buffer.owner = original.owner()
    return buffer


def view_in(block: Block, view: Strided) -> Strided:
    """Turn the layout of a view of the copy in `block` into that of the same view in the slice's own memory."""
    assert block.copy_of
    original, copy = (span.layout() for span in block.copy_of)
    return moved(view, copy, original)


def moved(view: Strided, copy: Strided, original: Strided) -> Strided:
    """Turn the layout of a view of `copy` into that of the same view of `original`. They may be laid out alike."""
    if tuple(copy.strides) == tuple(original.strides):
        return view._replace(start=view.start - copy.start + original.start)
    axes = zip(copy.strides, original.strides, original.shape, strict=True)
    widest_first = sorted(((step, stride) for step, stride, length in axes if step and length > 1), reverse=True)

    def place_of(offset: int) -> int:
        place = original.start
        for step, stride in widest_first:
            index, offset = divmod(offset, step)
            place += index * stride
        return place + offset

    start = place_of(view.start)
    steps = zip(view.strides, view.shape, strict=True)
    return Strided(start, view.shape, [place_of(view.start + step) - start if n > 1 else step for step, n in steps])
