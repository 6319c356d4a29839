"""Questions about torch's devices, for any kind that answers as `torch.cuda` does. A device is text: "cuda:0"."""

import math
import sys
from contextlib import AbstractContextManager, nullcontext, suppress
from importlib import import_module
from typing import Any

from ...variables import placement


def module_of(device: str) -> Any:
    """`torch.cuda` or the like; None if this torch has none for that kind."""
    return getattr(sys.modules["torch"], device.partition(":")[0], None)


def count(device: str) -> int:
    """Count this process's devices of that kind. In a job that has none, CUDA's take their place from then on."""
    kind, module = device.partition(":")[0], module_of(device)
    if module and module.is_available():
        return int(module.device_count())
    if kind == "cuda" or not placement.is_job() or not (gpus := count("cuda")):
        return 0
    placement.stand_in("cuda", kind)
    return gpus


def synchronize(device: str) -> None:
    """Wait for the work on all of its streams. Raises `RuntimeError` if any has failed."""
    module = module_of(device)
    if hasattr(module, "current_stream"):
        module.synchronize(device)
    elif device.startswith("lazy"):
        # Until then a tensor is only a formula, whose random numbers differ each time that it is looked at.
        import_module("torch._lazy").mark_step(device)


def finish_copies() -> None:
    """Wait for the GPUs that this process uses, as a `non_blocking` copy may still be on its way to pinned memory."""
    torch = sys.modules["torch"]
    for index in range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ():
        if torch._C._cuda_hasPrimaryContext(index):
            with suppress(RuntimeError):  # It has failed, and writes no more.
                torch.cuda.synchronize(index)


def selected(device: str) -> AbstractContextManager[Any]:
    """Return a context that selects the device for this thread. A new thread has the first, maybe another rank's."""
    module = module_of(device)
    return module.device(device) if hasattr(module, "current_stream") else nullcontext()


def free_bytes(device: str) -> float:
    """Return the device's free bytes after giving back what torch has cached, or infinity if it does not tell."""
    module = module_of(device)
    if not hasattr(module, "mem_get_info"):
        return math.inf
    module.empty_cache()
    try:
        return int(module.mem_get_info(device)[0])
    except RuntimeError:  # It has failed, or lacks even the room for this process's context.
        return 0


def can_pin() -> bool:
    """Tell whether there is a device for which host memory can be pinned."""
    return bool(count("cuda") or count("xpu"))
