"""Pickles NumPy's arrays as a description, with their memory beside the pickle."""

from __future__ import annotations

import os
import pickle
from dataclasses import replace
from itertools import accumulate
from operator import mul
from typing import TYPE_CHECKING, Any

from . import paths, thin_slices
from .memory import Span
from .reducing import THE_UNPACKER, Outbound, Reduction

if TYPE_CHECKING:
    from .unpacking import Unpacker


class _ArraySpan(Span):
    def dense(self) -> Span:
        import numpy as np

        array = self.holder
        strides, size = thin_slices.compact(array.shape, array.strides, array.itemsize)
        copy = np.ndarray(array.shape, array.dtype, np.zeros(size, np.uint8), 0, strides)
        copy[...] = array
        return replace(_span(copy), strides=strides)

    def assign(self, dense: Span) -> None:
        self.holder[...] = dense.holder

    def owner(self) -> Any:
        return (self.holder,)


def reach_of(array: Any) -> tuple[int, int]:
    """Return how many bytes before its first element an array's memory begins, and that memory's size."""
    steps = [stride * (length - 1) for stride, length in zip(array.strides, array.shape, strict=True)]
    return -sum(step for step in steps if step < 0), sum(map(abs, steps)) + array.itemsize


def _span(array: Any) -> Span:
    before, size = reach_of(array)
    return _ArraySpan(array, array.ctypes.data - before, size, array.nbytes, array.flags.writeable)


def reduce_array(array: Any, out: Outbound) -> Reduction | None:
    """Reduce an array, unless it is to pickle itself: an empty one, a whole one of objects, or a masked one."""
    import numpy as np

    cls = type(array)
    if not array.nbytes or cls.__reduce__ is not np.ndarray.__reduce__:
        return None
    if array.dtype.hasobject:
        return _reduce_object_view(array)
    state = getattr(array, "__dict__", None) or None
    if cls is np.memmap:
        if mapped := _reduce_mapped(array, out):
            return mapped
        cls, state = np.ndarray, None
    span = _span(array)
    layout = (array.dtype, array.shape, array.strides, array.ctypes.data - span.address)
    arguments = (THE_UNPACKER, span, cls, *layout, array.flags.writeable)
    return rebuild_array, arguments, state, None, None, restore_array


def rebuild_array(
    unpacker: Unpacker,
    claim: int,
    cls: type,
    dtype: Any,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    start: int,
    writable: bool,
) -> Any:
    import numpy as np

    block, place = unpacker.place(claim)
    if place.dense:
        start, strides = 0, place.strides
    order = _order(shape, strides, dtype.itemsize) if strides or not shape else "C"
    if block.copy_of and block.copy_of[1].strides:
        view = thin_slices.view_in(block, thin_slices.Strided(place.offset + start, shape, strides))
        array = np.ndarray.__new__(cls, shape, dtype, thin_slices.memory_of(block.copy_of[0]), view.start, view.strides)
    elif order and place.alone and block.owner is None and not block.map():
        # An array that owns its memory can do more, such as resize.
        array = np.ndarray.__new__(cls, shape, dtype, order=order)
        block.fill(array, array.ctypes.data)
    else:
        array = np.ndarray.__new__(cls, shape, dtype, block.buffer(), place.offset + start, strides or None)
    array.flags.writeable = writable
    block.users.append(array)
    return array


def _order(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> str | None:
    """Return the order, C or F, if the elements lie in one without gaps."""
    axes = [(length, stride) for length, stride in zip(shape, strides, strict=True) if length > 1]
    for order, fastest_first in (("C", axes[::-1]), ("F", axes)):
        expected = accumulate((length for length, _ in fastest_first), mul, initial=itemsize)
        if all(stride == step for (_, stride), step in zip(fastest_first, expected, strict=False)):
            return order
    return None


def restore_array(array: Any, state: dict[str, Any]) -> None:
    vars(array).update(state)


def same_view(view: Any, old: Any, new: Any) -> Any:
    """If `view` lies in the array `old`, give the same view of `new`, which takes its place. Otherwise None."""
    import numpy as np

    if not (view.nbytes and old.nbytes) or view.dtype.hasobject or old.dtype != new.dtype:
        return None
    part, before, after = _span(view), _span(old), _span(new)
    is_inside = before.address <= part.address and part.address + part.size <= before.address + before.size
    if not is_inside or before.address == after.address:
        return None
    layout = thin_slices.Strided(view.ctypes.data - before.address, view.shape, view.strides)
    start, shape, strides = thin_slices.moved(layout, before.layout(), after.layout())
    moved = np.ndarray(shape, view.dtype, thin_slices.memory_of(after), start, strides)
    moved.flags.writeable = view.flags.writeable
    return moved


def whole_of(array: Any) -> Any:
    """Find the array that owns the memory of which this one may be a view."""
    import numpy as np

    whole, base = array, array.base
    while base is not None:
        whole, base = base if isinstance(base, np.ndarray) else whole, getattr(base, "base", None)
    return whole


def _reduce_object_view(array: Any) -> Reduction | None:
    """Objects have no bytes that could travel as a block, so such a view takes its whole array along."""
    import numpy as np

    whole = whole_of(array)
    is_plain = type(array) is type(whole) is np.ndarray and array.dtype == whole.dtype and whole.flags.forc
    if whole is array or not is_plain:
        return None
    first = (array.ctypes.data - whole.ctypes.data) // array.itemsize
    return rebuild_object_view, (whole, whole.size, first, array.shape, array.strides, array.flags.writeable)


def rebuild_object_view(whole: Any, size: int, first: int, shape: Any, strides: Any, writable: bool) -> Any:
    from numpy.lib.stride_tricks import as_strided

    if whole.size != size:
        raise pickle.UnpicklingError("an array of objects holds a view of itself")
    return as_strided(whole.ravel("K")[first:], shape, strides, writeable=writable)


def _reduce_mapped(array: Any, out: Outbound) -> Reduction | None:
    """A memory-mapped file is mapped again, not copied: it may be larger than memory."""
    whole = array
    while type(whole.base) is type(array):
        whole = whole.base
    if not whole.filename or whole.mode == "c" or not os.path.exists(whole.filename):
        return None
    paths.stands_on(out, os.fspath(whole.filename), is_writable=whole.mode != "r")
    file = (os.fspath(whole.filename), "r" if whole.mode == "r" else "r+", whole.offset, whole.nbytes)
    return rebuild_mapped, (*file, array.dtype, array.shape, array.ctypes.data - whole.ctypes.data, array.strides)


def rebuild_mapped(
    path: str, mode: str, offset: int, size: int, dtype: Any, shape: Any, start: int, strides: Any
) -> Any:
    import numpy as np

    whole = np.memmap(path, np.uint8, mode, offset, (size,))
    array = np.ndarray.__new__(np.memmap, shape, dtype, whole, start, strides)
    array.__array_finalize__(whole)
    return array
