"""This machine's NVIDIA GPUs, from NVML."""

import itertools
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ..errors import TrainerError
from ..runtime import driver
from ..runtime.worker.usage import is_visible
from .capacity import Capacity, Device, Machine


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    model: str
    processes: frozenset[int]
    memory_used: int | None
    memory_total: int | None
    load: int | None
    is_slice: bool = False
    """Whether it is a part of a GPU that MIG has split. A process can use only one of those."""


class NoDriverError(TrainerError):
    pass


def visible_gpus() -> list[Gpu]:
    """List the GPUs that `CUDA_VISIBLE_DEVICES` leaves to this process, in PCI order, and then their MIG slices."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise NoDriverError(f"no NVIDIA driver answers ({error})") from None
    try:
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        numbers, gpus = itertools.count(len(handles)), []
        for index, handle in enumerate(handles):
            whole = _describe(index, handle)
            is_allowed = is_visible(str(index), whole.uuid)
            if (slices := _slices(handle)) is None:
                gpus += [whole] if is_allowed else []
            else:
                parts = [replace(_describe(next(numbers), each), is_slice=True) for each in slices]
                gpus += [part for part in parts if is_allowed or is_visible(part.uuid, part.uuid)]
    except pynvml.NVMLError as error:
        raise NoDriverError(f"the NVIDIA driver cannot list its GPUs ({error})") from None
    finally:
        pynvml.nvmlShutdown()
    return gpus


def _slices(handle: Any) -> list[Any] | None:
    """List a GPU's MIG slices. Returns None if it is not in MIG mode."""
    import pynvml

    try:
        if not pynvml.nvmlDeviceGetMigMode(handle)[0]:
            return None
    except (pynvml.NVMLError, AttributeError):  # The GPU, or an old `pynvml` in place of NVIDIA's, knows no MIG.
        return None
    found = []
    for place in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with suppress(pynvml.NVMLError):  # That place is empty.
            found.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, place))
    return found


def _describe(index: int, handle: Any) -> Gpu:
    import pynvml

    def ask(question: Callable[[Any], Any]) -> Any:
        try:
            return question(handle)
        except pynvml.NVMLError:  # Not every driver tells, WSL's and a partitioned GPU's among them.
            return None

    memory, rates = ask(pynvml.nvmlDeviceGetMemoryInfo), ask(pynvml.nvmlDeviceGetUtilizationRates)
    return Gpu(
        index,
        pynvml.nvmlDeviceGetUUID(handle),
        pynvml.nvmlDeviceGetName(handle),
        frozenset(each.pid for each in ask(pynvml.nvmlDeviceGetComputeRunningProcesses) or ()),
        memory.used if memory else None,
        memory.total if memory else None,
        rates.gpu if rates else None,
    )


def _users(gpu: Gpu, claimed: dict[int, str], but: int = 0) -> list[str]:
    if gpu.index in claimed:
        return [claimed[gpu.index]]
    return [f"process {pid}" for pid in sorted(gpu.processes - {but})]


def capacity(claimed: dict[int, str]) -> Capacity:
    """Count this machine's GPUs. One is allocated if a job has claimed it, or any process computes on it."""
    machine, notes = Machine(socket.gethostname(), "127.0.0.1", "local"), []
    try:
        gpus = visible_gpus()
    except NoDriverError as error:
        gpus, notes = [], [f"No GPU: {error}."]
    devices = [
        Device(gpu.index, gpu.model, gpu.memory_used, gpu.memory_total, gpu.load, _users(gpu, claimed)) for gpu in gpus
    ]
    if devices:
        machine.set_devices(devices)
    return Capacity("This machine", [machine], notes)


def _kernels_id(gpus: list[Gpu]) -> int:
    """Find this process's id as the driver lists it. In a container, older drivers give the host's ids."""
    if any(os.getpid() in gpu.processes for gpu in gpus):
        return os.getpid()
    own = tuple(map(driver.uuid_of, driver.devices_in_use()))
    alone = (gpu.processes for gpu in gpus if gpu.uuid.endswith(own) and len(gpu.processes) == 1)
    return next(itertools.chain.from_iterable(alone), os.getpid())


def pick(nodes: int, per_node: int, claimed: dict[int, str]) -> list[Gpu]:
    """Choose free GPUs. `claimed` maps those of other jobs to their holder, as in "job exp".

    A GPU that only this kernel uses counts as free, and is taken last.
    """
    count, advice = nodes * per_node, "or add --no-gpu-check to run without them."
    try:
        gpus = visible_gpus()
    except NoDriverError as error:
        raise TrainerError(f"The job needs {_some(count)}, but {error}. Choose another --backend, {advice}") from None
    kernel = _kernels_id(gpus)
    users = {gpu.index: _users(gpu, claimed, but=kernel) for gpu in gpus}
    free = sorted((gpu for gpu in gpus if not users[gpu.index]), key=lambda gpu: bool(gpu.processes))
    if len(free) < count:
        busy = "".join(f"; GPU {index} is used by {', '.join(who)}" for index, who in users.items() if who)
        raise TrainerError(
            f"The job needs {_some(count)}, but {len(free)} of {len(gpus)} here are free{busy}. "
            f"Ask for fewer, wait, {advice}"
        )
    if per_node > 1 and len(free := [gpu for gpu in free if not gpu.is_slice]) < count:
        raise TrainerError(f"A process can use only one MIG slice. Ask for --nodes {count} --gpus 1.")
    return sorted(free[:count], key=lambda gpu: gpu.index)


def _some(count: int) -> str:
    return f"{count} GPU{'s' * (count != 1)}"
