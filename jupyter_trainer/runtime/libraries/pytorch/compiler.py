"""Pickles what `torch.compile` returns as the original and the options. It is compiled again when it is called."""

import inspect
import sys
from typing import Any

from ...variables.definitions import is_importable
from ...variables.reducers import restore_attributes
from ...variables.reducing import Outbound, Reduction

_EVAL_FRAME = "torch._dynamo.eval_frame"


def reduce_function(function: Any, out: Outbound) -> Reduction | None:
    if function.__globals__.get("__name__") != _EVAL_FRAME or is_importable(function):
        return None
    original = vars(function).get("_torchdynamo_orig_callable")
    context = inspect.getclosurevars(function).nonlocals.get("self")
    if original is None or context is None:
        return None
    if getattr(original, "__globals__", {}).get("__name__") == "torch._dynamo.external_utils":
        original = inspect.getclosurevars(original).nonlocals.get("fn", original)
    return _reduce(original, context)


def reduce_module(module: Any, out: Outbound) -> Reduction | None:
    reduction = _reduce(module._orig_mod, module.dynamo_ctx)
    hooks = {name: value for name, value in vars(module).items() if "_hooks" in name}
    return reduction and (*reduction, hooks, None, None, restore_attributes)


def _reduce(original: Any, context: Any) -> Reduction | None:
    if isinstance(context, sys.modules[_EVAL_FRAME].DisableContext):
        return rebuild_disabled, (original,)
    options = _options_of(context)
    return None if options is None else (rebuild_compiled, (original, options))


def _options_of(context: Any) -> dict[str, Any] | None:
    """Return the arguments of `torch.compile`, or None if the context was not made by that."""
    import torch

    backend = context.callback
    while not isinstance(backend, (torch._TorchCompileInductorWrapper, torch._TorchCompileWrapper)):
        backend = getattr(backend, "_torchdynamo_orig_backend", getattr(backend, "_torchdynamo_orig_callable", None))
        if backend is None:
            return None
    options = {"dynamic": backend.dynamic, "fullgraph": getattr(context, "fullgraph", False)}
    if isinstance(backend, torch._TorchCompileInductorWrapper):
        return options | {"options": dict(backend.config) or None}
    is_registered = backend.compiler_name in torch.compiler.list_backends(exclude_tags=())
    return options | {"backend": backend.compiler_name if is_registered else backend.compiler_fn, **backend.kwargs}


def rebuild_compiled(original: Any, options: dict[str, Any]) -> Any:
    import torch

    return torch.compile(original, **options)


def rebuild_disabled(original: Any) -> Any:
    import torch

    return torch.compiler.disable(original)


def dismiss_workers() -> None:
    """End the compiler's idle processes. Its exit handler would wait for them, even to finish importing torch."""
    for pool in getattr(sys.modules.get("torch._inductor.async_compile"), "_pool_set", ()):
        if hasattr(pool, "process") and hasattr(pool, "running"):
            pool.running = False
            pool.process.kill()
