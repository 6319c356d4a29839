"""Who holds a tensor or its storage inside torch, where Python's reference counts do not show it.

The private names here have been checked with torch 2.13.
"""

import functools
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from ...imports import loaded, when_imported
from . import functional

_DROPPING_TENSORS = (
    ("torch.nn.modules.module", "Module", "_apply"),
    ("torch.nn.modules.module", "Module", "zero_grad"),
    ("torch.optim.optimizer", "Optimizer", "zero_grad"),
    ("torch.distributed.fsdp._fully_shard._fsdp_param_group", "FSDPParamGroup", "__init__"),
    ("torch.distributed.fsdp._fully_shard._fsdp_state", "FSDPState", "_lazy_init"),
)
"""After these methods, old weights or gradients may have no holder left. `_apply` is behind `to` and `half`."""


def is_counted(cls: type) -> bool:
    return issubclass(cls, (loaded("torch.Tensor"), loaded("torch.UntypedStorage")))


def unseen_holders(obj: Any) -> int:
    """Give what must be added to the reference count of a tensor or storage, for it to count torch's own holders."""
    import torch

    with torch._C.DisableTorchFunctionSubclass():
        is_tensor = issubclass(type(obj), torch.Tensor)
        others: int = (obj._use_count() if is_tensor else torch._C._storage_Use_Count(obj._cdata)) - 1
    return others - _references_for_all(is_tensor) if others else 0


@cache
def _references_for_all(of_tensors: bool) -> int:
    """Later releases hold one reference to the Python object while they have any holder of their own."""
    import torch

    with torch.inference_mode(False):
        tensor = torch.empty(1, device="cpu")
        held = tensor if of_tensors else torch.UntypedStorage(4, device="cpu")
        before = sys.getrefcount(held)
        holder = tensor.view(1) if of_tensors else tensor.set_(held)
        added = sys.getrefcount(held) - before
        del holder
    return added


def own_holders(memory: Any) -> int | None:
    """Count the holders of its owner that a block's `DeviceMemory` is. None if views of that cannot be counted."""
    tensor = getattr(memory, "tensor", None)
    return 1 if tensor is None else None if functional.is_functional(tensor) else 2


def after_dropping_tensors(new_action: Callable[[], Callable[[], None]]) -> None:
    """Have each of those methods followed by an action of its own."""
    for module, cls, method in _DROPPING_TENSORS:
        when_imported(module, partial(_follow, cls, method, new_action()))


def _follow(cls: str, name: str, action: Callable[[], None], module: Any) -> None:
    if not (method := getattr(getattr(module, cls, None), name, None)):
        return  # In this release, the memory is freed at the end of the statement.
    depth = 0

    @functools.wraps(method)
    def call_and_follow(*arguments: Any, **options: Any) -> Any:
        nonlocal depth
        if sys.modules["torch"].compiler.is_compiling():
            return method(*arguments, **options)
        depth += 1
        try:
            return method(*arguments, **options)
        finally:
            depth -= 1
            if not depth:
                action()

    setattr(getattr(module, cls), name, call_and_follow)
