"""Checks that a job's tensors fit on this machine's GPUs, beside the kernel's own copy of them."""

import os
import sys
from collections import Counter

from humanize import naturalsize

from ..errors import TrainerError
from ..options.spec import JobSpec
from ..runtime.libraries.pytorch import devices
from ..runtime.variables.placement import index_for
from . import gpus

_CONTEXT_BYTES = 300 * 10**6
"""The least GPU memory that a process takes before its first tensor."""


def require(sent: dict[str, int], spec: JobSpec, picked: list[int]) -> None:
    """Raise `TrainerError` unless the tensors fit. `sent` has bytes by device, and `picked` the GPUs for `--gpus`."""
    torch = sys.modules.get("torch")
    if not torch or spec.gpus == 0:
        return
    torch.cuda.empty_cache()  # What the kernel only keeps for later is the job's to use.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not sent or spec.no_gpu_check or spec.env.get("CUDA_VISIBLE_DEVICES", visible) != visible:
        return
    for device, needed in _needs(sent, spec, picked).items():
        free = _free_bytes(device, bool(picked), sent)
        if free is not None and needed > free:
            other = "" if picked else "--gpus 1 takes a free GPU if there is one. "
            raise TrainerError(
                f"The job needs {naturalsize(needed)} on {device} for its copy of the inputs, and only "
                f"{naturalsize(free)} is free there, as the kernel keeps its own. {other}Or keep the model on the CPU "
                "here, and move it to the GPU and back inside the cell. --no-gpu-check tries anyway."
            )


def _needs(sent: dict[str, int], spec: JobSpec, picked: list[int]) -> Counter[str]:
    """Count the bytes needed on each device, by the kernel's name for it, or by NVML's number if it is `picked`."""
    needs: Counter[str] = Counter()
    for label, size in sent.items():
        kind = label.partition(":")[0]
        count = (spec.gpus or 0) if picked else devices.count(label)
        for rank in range(spec.world_size if count else 0):
            node, local_rank = divmod(rank, spec.processes_per_node)
            index = index_for(label, sorted(sent), local_rank if spec.world_size > 1 else None) % count
            device = f"GPU {picked[(node * count + index) % len(picked)]}" if picked else f"{kind}:{index}"
            needs[device] += size + _CONTEXT_BYTES
    return needs


def _free_bytes(device: str, is_picked: bool, sent: dict[str, int]) -> float | None:
    """Measure a device's free memory. Returns None if that would open a GPU that the kernel does not use."""
    if device in sent and hasattr(devices.module_of(device), "mem_get_info"):
        return devices.free_bytes(device)
    try:
        visible = gpus.visible_gpus()
    except gpus.NoDriverError:
        return None
    # NVML and CUDA may number several GPUs differently.
    matches = [gpu for gpu in visible if device == f"GPU {gpu.index}"] if is_picked else visible
    if len(matches) != 1 or matches[0].memory_total is None or matches[0].memory_used is None:
        return None
    return matches[0].memory_total - matches[0].memory_used
