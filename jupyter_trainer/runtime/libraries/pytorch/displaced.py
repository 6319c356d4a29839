"""Tensors that are on the CPU only because this process lacks their device, and that return to it in the next job.

The mark is on the storage, so views and `.data` share it. torch would answer `.cpu()` with the very same tensor, and
a move could not be told from none. So once a tensor is displaced, the methods that move, cast or copy one act as they
would on its device. For every other tensor they stay torch's own.
"""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

_HOME = "_jupyter_trainer_home"
_STATE_HOOKS = ("__getstate__", "__setstate__")
_KEEP_THE_DEVICE = ("clone", "contiguous", "__deepcopy__", "half", "bfloat16", "float", "double", "int", "long", "bool")


def mark(tensor: Any, device: str) -> None:
    _watch_methods()
    setattr(tensor.untyped_storage(), _HOME, device)


def home_of(tensor: Any) -> str | None:
    """Return the device of a displaced tensor, or None for any other tensor."""
    import torch

    cls: type = type(tensor)
    if not has_own_data(cls):
        return None
    with torch._C.DisableTorchFunctionSubclass():
        has_storage = tensor.is_cpu and torch._C._has_storage(tensor)
        return getattr(tensor.untyped_storage(), _HOME, None) if has_storage else None


@lru_cache(maxsize=256)
def has_own_data(cls: type) -> bool:
    """Tell whether that is a class of tensors that are their memory and their attributes, and leave pickling to torch.

    torch's way for a `Parameter` ignores its subclass altogether, with that one's `__setstate__`.
    """
    import torch

    if not issubclass(cls, torch.Tensor):
        return False
    base = torch.nn.Parameter if issubclass(cls, torch.nn.Parameter) else torch.Tensor
    hooks = ("__torch_dispatch__", "__reduce_ex__", *(() if base is torch.nn.Parameter else _STATE_HOOKS))
    return all(getattr(cls, hook, None) is getattr(base, hook, None) for hook in hooks)


class _Method:
    """Stands for one method of `torch.Tensor`."""

    def __init__(self, original: Any, instead: Callable[..., Any]) -> None:
        self._original, self._instead = original, instead

    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        method = self._original.__get__(tensor, owner)
        return partial(self._instead, tensor, method) if home_of(tensor) and not _is_being_compiled() else method

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """torch's compiler takes what is not callable for a property."""
        return self._original(*arguments, **options)


def _is_being_compiled() -> bool:
    """torch's compiler looks at a tensor's methods, and would break its graph at one of ours."""
    import torch

    return torch._guards.CompileContext.try_get() is not None


def _keep(tensor: Any, method: Any, /, *arguments: Any, **options: Any) -> Any:
    result = method(*arguments, **options)
    if result.is_cpu:
        mark(result, home_of(tensor) or "")
    return result


def _move(tensor: Any, method: Any, /, *arguments: Any, **options: Any) -> Any:
    import torch

    result = method(*arguments, **options)
    return torch.clone(result) if home_of(result) else result


def _to(tensor: Any, method: Any, /, *arguments: Any, **options: Any) -> Any:
    import torch

    target = arguments[0] if arguments else options.get("device", options.get("other"))
    is_cast = target is None or isinstance(target, torch.dtype) or home_of(target)
    return (_keep if is_cast else _move)(tensor, method, *arguments, **options)


@cache
def _watch_methods() -> None:
    import torch

    for name, instead in (dict.fromkeys(_KEEP_THE_DEVICE, _keep) | {"cpu": _move, "to": _to}).items():
        setattr(torch.Tensor, name, _Method(getattr(torch.Tensor, name), instead))
