"""Gives the CPU build of PyTorch the GPUs of cuda.cpp, when it is imported.

`torch.cuda` stays PyTorch's own Python. Only the compiled functions under it, which that build lacks, are supplied.
"""

import ctypes
import functools
import importlib.machinery
import os
import signal
import sys
import threading
import types
from pathlib import Path


class Finder:
    def find_spec(self, name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "torch" else None
        if spec:
            spec.loader.exec_module = functools.partial(load, spec.loader.exec_module)
        return spec


def load(execute, torch):
    # PyTorch looks for the device's hooks only once, as it is imported.
    ctypes.CDLL(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so")
    gpus = ctypes.CDLL(Path(__file__).with_name("cuda.so"))
    for function in (gpus.used_bytes, gpus.peak_bytes, gpus.total_bytes):
        function.restype = ctypes.c_int64
    execute(torch)
    add_devices(torch, gpus)
    add_memory(torch, gpus)
    add_streams(torch)
    add_nccl(torch, gpus)
    if os.environ.get("SIMULATED_GPU_QUEUE"):
        add_queue(torch)
    # Inductor would write Triton, so a graph that Dynamo has captured runs as it is.
    torch._TorchCompileInductorWrapper.__call__ = lambda self, graph, inputs, **options: graph.forward


def add_devices(torch, gpus):
    def start():
        if not gpus.count():
            raise RuntimeError("No CUDA GPUs are available")
        torch.cuda.default_generators = tuple(torch.Generator(f"cuda:{index}") for index in range(gpus.count()))
        for generator in torch.cuda.default_generators:
            gpus.make_default(ctypes.c_void_p(generator._cdata))

    def exchange(index):
        if index < 0:
            return -1
        torch.cuda._lazy_init()
        return gpus.exchange_device(index)

    def synchronize():
        if not gpus.is_healthy():
            raise RuntimeError("CUDA error: device-side assert triggered")

    # Dynamo keeps these in a set, for which those of ctypes would not do.
    vars(torch._C).update(
        _cuda_init=start,
        _cuda_getDeviceCount=lambda: gpus.count(),
        _cuda_getDevice=lambda: gpus.get_device(),
        _cuda_setDevice=exchange,
        _cuda_synchronize=synchronize,
        _cuda_hasPrimaryContext=lambda index: bool(gpus.has_context(index)),
        _cuda_isCurrentStreamCapturing=lambda: False,
    )
    vars(torch.cuda).update(
        _exchange_device=exchange,
        _maybe_exchange_device=lambda index: exchange(index),
        _device_count_nvml=lambda: -1,
        _queued_calls=[],
        _get_device_properties=lambda index: types.SimpleNamespace(
            name="Simulated", major=9, minor=0, total_memory=gpus.total_bytes(), multi_processor_count=1
        ),
        is_current_stream_capturing=lambda: False,
    )
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = lambda: False


def add_memory(torch, gpus):
    def statistics(index):
        amounts = {"all": {"current": gpus.used_bytes(index), "peak": gpus.peak_bytes(index)}}
        return {"allocated_bytes": amounts, "reserved_bytes": amounts}

    def resize(storage, size):
        if storage.device.type != "cuda":
            return torch._C.StorageBase.resize_(storage, size)
        gpus.resize(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
        return storage

    def clone(storage):
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()

    torch.UntypedStorage.resize_, torch.UntypedStorage.clone = resize, clone
    vars(torch._C).update(_cuda_emptyCache=lambda: None, _cuda_memoryStats=statistics)
    vars(torch._C).update(
        _set_storage_access_error_msg=lambda tensor, text: gpus.forbid_tensor(
            ctypes.c_void_p(tensor._cdata), text.encode()
        ),
        _set_storage_data_ptr_access_error_msg=lambda storage, text: gpus.forbid_storage(
            ctypes.c_void_p(storage), text.encode()
        ),
    )
    torch.cuda._cudart = types.SimpleNamespace(
        cudaMemGetInfo=lambda index: (gpus.total_bytes() - gpus.used_bytes(index), gpus.total_bytes())
    )


def add_streams(torch):
    class Stream(torch.Stream):
        def __new__(cls, device=None, priority=0, **identity):
            return super().__new__(cls, **identity) if identity else super().__new__(cls, "cuda")

    class Event(torch.Event):
        def __new__(cls, enable_timing=False, **options):
            return super().__new__(cls, "cuda", enable_timing=enable_timing)

        def elapsed_time(self, end):
            return 0.0

    for cls in (Stream, Event):
        cls.__module__, cls.__qualname__ = "torch.cuda.streams", cls.__name__
        for module in (torch.cuda, torch.cuda.streams):
            setattr(module, cls.__name__, cls)
    vars(torch._C).update(
        _cuda_getCurrentStream=lambda index: (0, index, 1),
        _cuda_getDefaultStream=lambda index: (0, index, 1),
        _cuda_getCurrentRawStream=lambda index: 0,
        _cuda_setStream=lambda **identity: None,
    )


def add_nccl(torch, gpus):
    gpus.take_over_collectives()
    join = torch.distributed.init_process_group

    @functools.wraps(join)
    def init_process_group(backend=None, *arguments, device_id=None, **options):
        return join("gloo", *arguments, **options)

    torch.distributed.init_process_group = init_process_group


def add_queue(torch):
    """As with NCCL, `all_reduce` and `SGD.step` return at once, and a collective that nobody matches blocks the queue.

    Waiting for the queue ignores signals. An abort lets the rest of it run.
    """
    from concurrent.futures import ThreadPoolExecutor

    queue, is_aborted = ThreadPoolExecutor(1), threading.Event()
    reduce, step = torch.distributed.all_reduce, torch.optim.SGD.step

    def reduce_in_turn(tensor):
        work = reduce(tensor, async_op=True)
        while not work.is_completed():
            if is_aborted.wait(0.01):
                return
        try:
            work.wait()
        except RuntimeError:
            is_aborted.wait()

    def synchronize():
        signals = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        lock = ctypes.create_string_buffer(64)
        libc = ctypes.CDLL(None)
        libc.sem_init(lock, 0, 0)
        queue.submit(libc.sem_post, lock)
        libc.sem_wait(lock)
        signal.pthread_sigmask(signal.SIG_SETMASK, signals)

    def abort(group):
        is_aborted.set()
        queue.submit(is_aborted.clear)

    torch.distributed.all_reduce = lambda tensor: queue.submit(reduce_in_turn, tensor)
    torch.optim.SGD.step = lambda self: queue.submit(step, self)
    torch.distributed.ProcessGroup.abort = abort
    torch._C._cuda_synchronize = synchronize


sys.meta_path.insert(0, Finder())
