"""Whether a lasting rank can still use its GPUs."""

import sys


def failed_gpu() -> str:
    """Wait for the GPUs that torch has memory on. Returns which has failed and why, or nothing."""
    if not (cuda := sys.modules.get("torch.cuda")) or not cuda.is_initialized():
        return ""
    for index in range(cuda.device_count()):
        try:
            if cuda.memory_reserved(index):  # Waiting for another would open it.
                cuda.synchronize(index)
        except RuntimeError as error:
            return f"cuda:{index} has failed ({str(error).splitlines()[0]})"
    return ""
