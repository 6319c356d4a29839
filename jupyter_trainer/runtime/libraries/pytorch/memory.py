"""Reads, writes and fingerprints the bytes of tensors that are on a device.

CUDA and XPU have addresses, and are copied in chunks through pinned buffers. Other devices are copied a whole tensor at
a time.
"""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from ...variables.devices import DeviceMemory, Result
from ...variables.memory import view
from ...variables.store import CHUNK_BYTES, on_all_cores
from . import devices, functional

_ADDRESSED = ("cuda", "xpu")
_ROW_BYTES = 16 << 10
_BATCH_BYTES = 8 * CHUNK_BYTES
"""The bytes to hash in one step, which takes twice as much of the device's memory for a moment."""


@dataclass(eq=False)
class _TorchMemory(DeviceMemory):
    tensor: Any
    """A contiguous tensor over exactly these bytes."""

    def _bytes(self) -> Any:
        import torch

        return self.tensor.reshape(-1).view(torch.uint8)

    def fingerprints(self) -> list[bytes] | None:
        try:
            devices.synchronize(self.device)
            rows = _hash_rows(self._bytes()).cpu()
        except (RuntimeError, TypeError):  # It is full, or has no 64-bit integers. The chunks are copied instead.
            return None
        hashes, step = view(rows.data_ptr(), rows.numel() * 8), CHUNK_BYTES // _ROW_BYTES * 8
        sizes = (bounds.stop - bounds.start for bounds in map(self.bounds, self.chunks))
        return [
            hashlib.blake2b(hashes[chunk * step : (chunk + 1) * step], digest_size=16, salt=b"%d" % size).digest()
            for chunk, size in zip(self.chunks, sizes, strict=True)
        ]


@cache
def _keys() -> Any:
    import torch

    return torch.frombuffer(bytearray(os.urandom(_ROW_BYTES * 2)), dtype=torch.int64)


def _hash_rows(data: Any) -> Any:
    """Hash each row of 32-bit words to the sum of each word times the random key of its position, modulo 2**64.

    Two rows that differ get the same sum with a chance of at most 2**-33, and of about 2**-64 unless they differ only
    in their words' highest bits. Words of 64 bits would not do, as two changes of sign would always cancel.
    """
    import torch

    keys, sums = _keys().to(data.device), []
    for start in range(0, len(data), _BATCH_BYTES):
        batch = data[start : start + _BATCH_BYTES]
        lacking = -len(batch) % _ROW_BYTES
        if lacking or (data.device.type in _ADDRESSED and batch.data_ptr() % 4):
            batch = torch.cat([batch, torch.zeros(lacking, dtype=torch.uint8, device=data.device)])
        sums.append((batch.view(torch.int32).view(-1, len(keys)) * keys).sum(1))
    return torch.cat(sums)


class _AddressedMemory(_TorchMemory):
    @property
    def intact(self) -> bool:
        return bool(self.owner.data_ptr() == self.address and self.owner.nbytes() >= self.size)

    def read(self, chunks: Sequence[int], take: Callable[[memoryview], Result]) -> list[Result]:
        def read_one(part: Any, buffer: Any, chunk: int) -> Result:
            buffer.copy_(part)
            return take(_view(buffer))

        return self._stage(chunks, read_one)

    def write(self, chunks: Sequence[int], fill: Callable[[int, memoryview], None]) -> None:
        def write_one(part: Any, buffer: Any, chunk: int) -> None:
            fill(chunk, _view(buffer))
            part.copy_(buffer)

        self._stage(chunks, write_one)

    def _stage(self, chunks: Sequence[int], move: Callable[[Any, Any, int], Result]) -> list[Result]:
        """Call `move` with each chunk's bytes on the device and a pinned buffer, which torch keeps for the next."""
        import torch

        def stage_one(chunk: int) -> Result:
            # In inference mode, which lets a tensor be written in whatever mode it was made.
            with devices.selected(self.device), torch.inference_mode():
                part = self.tensor[self.bounds(chunk)]
                return move(part, torch.empty(len(part), dtype=torch.uint8, device="cpu", pin_memory=True), chunk)

        devices.synchronize(self.device)
        return on_all_cores(stage_one, chunks)


class _WholeMemory(_TorchMemory):
    @property
    def intact(self) -> bool:
        return bool(self.tensor.nbytes == self.size)

    def read(self, chunks: Sequence[int], take: Callable[[memoryview], Result]) -> list[Result]:
        copy = self.tensor.cpu().contiguous()
        return on_all_cores(take, [_view(copy)[self.bounds(chunk)] for chunk in chunks])

    def write(self, chunks: Sequence[int], fill: Callable[[int, memoryview], None]) -> None:
        import torch

        if len(chunks) == len(self.chunks):
            copy = torch.empty(self.tensor.shape, dtype=self.tensor.dtype, device="cpu")
        else:
            copy = self.tensor.cpu().contiguous()
        on_all_cores(fill, chunks, [_view(copy)[self.bounds(chunk)] for chunk in chunks])
        self.tensor.copy_(copy)


def _view(tensor: Any) -> memoryview:
    return view(tensor.data_ptr(), tensor.nbytes)


def extent(tensor: Any) -> tuple[Hashable, int, int]:
    """Return the address space, address and size of all the memory that a tensor is a view of."""
    storage, device = tensor.untyped_storage(), None if tensor.is_cpu else str(tensor.device)
    if tensor.is_cpu or tensor.device.type in _ADDRESSED:
        return device, storage.data_ptr(), storage.nbytes()
    if not functional.is_functional(tensor):
        return (device, storage._cdata), 0, storage.nbytes()
    if located := functional.locate(tensor):
        return (device, storage._cdata), 0, located[0].nbytes
    return (device, id(tensor)), 0, tensor.nbytes


def layout_of(tensor: Any) -> Any:
    """Return a tensor whose offset and strides say where this one lies in its `extent`."""
    import torch

    if tensor.is_cpu or not functional.is_functional(tensor):
        return tensor
    located = functional.locate(tensor)
    return located[1] if located else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def behind(tensor: Any, address: int, size: int) -> DeviceMemory:
    """Return that range of the device's memory, which includes the tensor's `extent`."""
    import torch

    device, space = str(tensor.device), extent(tensor)[0]
    storage = tensor.untyped_storage()
    if functional.is_functional(tensor):
        located = functional.locate(tensor)
        return _WholeMemory(device, space, address, size, storage, (located[0] if located else tensor).data)
    if size != storage.nbytes():
        storage = _borrow(device, address, size, storage)
    flat = torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
    kind = _AddressedMemory if tensor.device.type in _ADDRESSED else _WholeMemory
    return kind(device, space, address, size, storage, flat)


def allocate(device: str, size: int, dtype: Any, layout: tuple[Any, ...]) -> DeviceMemory:
    """Allocate memory. `dtype` and `layout` are those of its first tensor, which a functional device makes its base."""
    import torch

    if not functional.is_functional(torch.empty(0, device=device)):
        tensor = torch.empty(size, dtype=torch.uint8, device=device)
    elif math.prod(layout[1]) * dtype.itemsize == size:
        tensor = torch.empty(layout[1], dtype=dtype, device=device)
    else:
        tensor = torch.empty(size // dtype.itemsize, dtype=dtype, device=device)
    return behind(tensor, *extent(tensor)[1:])


def tensor_in(memory: DeviceMemory, start: int, dtype: Any, layout: tuple[Any, ...]) -> Any:
    """Return a tensor whose storage begins at that byte of the memory. `layout` is what `Tensor.set_` takes."""
    import torch

    if isinstance(memory, _TorchMemory) and functional.is_functional(memory.tensor):
        return functional.view_of(memory.tensor, dtype, layout)
    storage = memory.owner
    if start or not isinstance(memory, _TorchMemory):
        storage = _borrow(memory.device, memory.address + start, memory.size - start, memory.owner)
    return torch.empty(0, dtype=dtype, device=memory.device).set_(storage, *layout)


def _borrow(device: str, address: int, size: int, owner: Any) -> Any:
    """Return a storage over memory that `owner` keeps alive, as after `from_dlpack`."""
    import torch

    storage = torch._C._construct_storage_from_data_pointer(address, torch.device(device), size)
    storage._jupyter_trainer_owner = owner
    return storage
