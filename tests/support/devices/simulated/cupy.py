"""As much of CuPy as the tests and the package use, over the simulated GPUs' memory and with NumPy's arithmetic."""

import ctypes
import types

import numpy
import torch

_DEVICE_BIT = 1 << 60


class Device:
    def __init__(self, id):
        self.id, self._context = id, torch.cuda.device(id)

    def __enter__(self):
        self._context.__enter__()

    def __exit__(self, *details):
        self._context.__exit__(*details)

    def synchronize(self):
        torch.cuda.synchronize(self.id)


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id):
        self.ptr, self.size, self._owner, self.device_id = ptr, size, owner, device_id


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset

    def copy_to_host(self, mem, size):
        ctypes.memmove(mem, self.ptr ^ _DEVICE_BIT, size)

    def copy_from_host(self, mem, size):
        ctypes.memmove(self.ptr ^ _DEVICE_BIT, mem, size)


def _pointer_to(tensor):
    storage = tensor.untyped_storage()
    memory = UnownedMemory(storage.data_ptr(), storage.nbytes(), storage, tensor.device.index)
    return MemoryPointer(memory, tensor.data_ptr() - memory.ptr)


def alloc(size):
    return _pointer_to(torch.empty(size, dtype=torch.uint8, device="cuda"))


class ndarray:
    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        self.data = memptr or alloc(numpy.empty(shape, dtype).nbytes)
        memory = self.data.mem
        host = (ctypes.c_char * memory.size).from_address(memory.ptr ^ _DEVICE_BIT)
        self._host = numpy.ndarray(shape, dtype, host, self.data.ptr - memory.ptr, strides)
        self.device = Device(memory.device_id)
        for name in ("shape", "dtype", "strides", "itemsize", "nbytes"):
            setattr(self, name, getattr(self._host, name))

    def __getitem__(self, index):
        part = self._host[index]
        offset = (part.ctypes.data ^ _DEVICE_BIT) - self.data.mem.ptr
        return ndarray(part.shape, part.dtype, MemoryPointer(self.data.mem, offset), part.strides)

    def __setitem__(self, index, value):
        self._host[index] = getattr(value, "_host", value)

    def __iadd__(self, value):
        self._host += value
        return self

    def __str__(self):
        return str(self._host)

    def __reduce__(self):
        return asarray, (self.get(),)

    def get(self):
        return self._host.copy()

    def copy(self, order="C"):
        return asarray(self._host)


def asarray(value):
    if isinstance(value, torch.Tensor):
        dtype = value.cpu().numpy().dtype
        return ndarray(value.shape, dtype, _pointer_to(value), [step * dtype.itemsize for step in value.stride()])
    array = ndarray(value.shape, value.dtype)
    array[...] = value
    return array


def zeros(shape):
    return asarray(numpy.zeros(shape))


cuda = types.SimpleNamespace(
    Device=Device,
    UnownedMemory=UnownedMemory,
    MemoryPointer=MemoryPointer,
    alloc=alloc,
    runtime=types.SimpleNamespace(getDeviceCount=torch.cuda.device_count, CUDARuntimeError=RuntimeError),
)
