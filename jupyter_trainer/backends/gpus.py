"""This machine's NVIDIA GPUs, from NVML."""

import os
from dataclasses import dataclass

from ..errors import TrainerError


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    model: str
    processes: frozenset[int]


class NoDriverError(TrainerError):
    pass


def visible_gpus() -> list[Gpu]:
    """Those that `CUDA_VISIBLE_DEVICES` leaves to this process, numbered in PCI order."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise NoDriverError(f"no NVIDIA driver answers ({error})") from None
    try:
        gpus = [_describe(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError as error:
        raise NoDriverError(f"the NVIDIA driver cannot list its GPUs ({error})") from None
    finally:
        pynvml.nvmlShutdown()
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return gpus
    allowed = [name.strip() for name in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if name.strip()]
    return [gpu for gpu in gpus if any(name == str(gpu.index) or gpu.uuid.startswith(name) for name in allowed)]


def _describe(index: int) -> Gpu:
    import pynvml

    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    try:
        processes = frozenset(each.pid for each in pynvml.nvmlDeviceGetComputeRunningProcesses(handle))
    except pynvml.NVMLError:  # Not every driver tells, WSL's for one.
        processes = frozenset()
    return Gpu(index, pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle), processes)


def pick(count: int, claimed: dict[int, str]) -> list[int]:
    """Indices of free GPUs. `claimed` maps those of other jobs to the job's name.

    A GPU that only this kernel uses counts as free, and is taken last.
    """
    advice = "or add --no-gpu-check to run without them."
    try:
        gpus = visible_gpus()
    except NoDriverError as error:
        raise TrainerError(f"The job needs {_some(count)}, but {error}. Choose another --backend, {advice}") from None
    users = {gpu.index: [f"process {pid}" for pid in sorted(gpu.processes - {os.getpid()})] for gpu in gpus}
    users |= {index: [f"job {name}"] for index, name in claimed.items() if index in users}
    free = sorted((gpu for gpu in gpus if not users[gpu.index]), key=lambda gpu: bool(gpu.processes))
    if len(free) < count:
        busy = "".join(f"; GPU {index} is used by {', '.join(who)}" for index, who in users.items() if who)
        raise TrainerError(
            f"The job needs {_some(count)}, but {len(free)} of {len(gpus)} here are free{busy}. "
            f"Ask for fewer, wait, {advice}"
        )
    return sorted(gpu.index for gpu in free[:count])


def _some(count: int) -> str:
    return f"{count} GPU{'s' * (count != 1)}"
