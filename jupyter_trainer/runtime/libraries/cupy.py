"""CuPy. Its arrays travel as ranges of a GPU's memory, so views stay views, also of torch's tensors."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..variables import placement, thin_slices
from ..variables.arrays import reach_of
from ..variables.devices import DeviceBlock, DeviceMemory, Result
from ..variables.mapping import address_of
from ..variables.memory import Block, Span
from ..variables.reducing import THE_UNPACKER, Outbound, Reduction
from ..variables.store import on_all_cores
from . import Library

if TYPE_CHECKING:
    from ..variables.unpacking import Unpacker


def _index_of(device: str) -> int:
    return int(device.partition(":")[2])


def _gpu(device: str) -> Any:
    """Return a context in which that GPU is the current one."""
    return sys.modules["cupy"].cuda.Device(_index_of(device))


def _pointer(memory: DeviceMemory, offset: int) -> Any:
    cuda = sys.modules["cupy"].cuda
    whole = cuda.UnownedMemory(memory.address, memory.size, memory.owner, _index_of(memory.device))
    return cuda.MemoryPointer(whole, offset)


class _Memory(DeviceMemory):
    def read(self, chunks: Sequence[int], take: Callable[[memoryview], Result]) -> list[Result]:
        def read_one(chunk: int) -> Result:
            pointer, buffer = self._locate(chunk)
            with _gpu(self.device):
                pointer.copy_to_host(address_of(buffer), len(buffer))
            return take(buffer)

        _gpu(self.device).synchronize()
        return on_all_cores(read_one, chunks)

    def write(self, chunks: Sequence[int], fill: Callable[[int, memoryview], None]) -> None:
        def write_one(chunk: int) -> None:
            pointer, buffer = self._locate(chunk)
            fill(chunk, buffer)
            with _gpu(self.device):
                pointer.copy_from_host(address_of(buffer), len(buffer))

        _gpu(self.device).synchronize()
        on_all_cores(write_one, chunks)
        _gpu(self.device).synchronize()  # A copy from memory that is not pinned may return before it has arrived.

    def _locate(self, chunk: int) -> tuple[Any, memoryview]:
        """Return a pointer to where a chunk begins, and a buffer of its size."""
        bounds = self.bounds(chunk)
        return _pointer(self, bounds.start), memoryview(bytearray(bounds.stop - bounds.start))


class _Span(Span):
    def dense(self) -> Span:
        cupy, array = sys.modules["cupy"], self.holder
        strides, size = thin_slices.compact(array.shape, array.strides, array.itemsize)
        with _gpu(self.device):
            copy = cupy.ndarray(array.shape, array.dtype, cupy.zeros(size, "uint8").data, strides)
            copy[...] = array
        return replace(_span(copy), strides=strides)

    def assign(self, dense: Span) -> None:
        with _gpu(self.device):
            self.holder[...] = dense.holder

    def owner(self) -> Any:
        return self.holder.data.mem

    def block(self, address: int, size: int, writable: bool, is_storage: bool) -> Block:
        memory = _Memory(self.device, self.space, address, size, self.owner())
        return DeviceBlock(size, writable, is_storage, address=address, device=self.device, memory=memory)

    def synchronize(self) -> None:
        _gpu(self.device).synchronize()


def _span(array: Any) -> Span:
    before, size = reach_of(array)
    device = f"cuda:{array.device.id}"
    return _Span(array, array.data.ptr - before, size, array.nbytes, True, space=device, device=device)


def _reduce_array(array: Any, out: Outbound) -> Reduction | None:
    if type(array) is not sys.modules["cupy"].ndarray or not array.nbytes:
        return None
    span = _span(array)
    layout = (array.dtype, array.shape, array.strides, array.data.ptr - span.address)
    return rebuild_array, (THE_UNPACKER, span, placement.in_notebook(span.device), *layout)


def rebuild_array(
    unpacker: Unpacker, claim: int, label: str, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...], start: int
) -> Any:
    cupy = import_module("cupy")
    block, place = unpacker.place(claim)
    assert isinstance(block, DeviceBlock)
    if block.owner is None and (device := unpacker.device_for(label, _count(cupy), lambda device: math.inf)):
        with _gpu(device):
            fresh = cupy.cuda.alloc(block.size)
        block.load_into(_Memory(device, device, fresh.ptr, block.size, fresh.mem))
    if block.memory is None:
        raise LookupError(f"a CuPy array needs {label}, which is not here. Make it a NumPy array with .get()")
    with _gpu(block.memory.device):
        if place.dense:
            array = cupy.ndarray(shape, dtype, _pointer(block.memory, 0), place.strides or None)
        elif block.copy_of and block.copy_of[1].strides:
            original = block.copy_of[0]
            view = thin_slices.view_in(block, thin_slices.Strided(place.offset + start, shape, strides))
            memory = _Memory(original.device, original.space, original.address, original.size, original.owner())
            array = cupy.ndarray(shape, dtype, _pointer(memory, view.start), view.strides)
        else:
            array = cupy.ndarray(shape, dtype, _pointer(block.memory, place.offset + start), strides)
    block.users.append(array)
    return array


def _count(cupy: Any) -> int:
    try:
        return int(cupy.cuda.runtime.getDeviceCount())
    except cupy.cuda.runtime.CUDARuntimeError:  # There is no driver, or no GPU.
        return 0


LIBRARY = Library(reducers={"cupy.ndarray": _reduce_array})
