"""Takes FSDP off a model at the end of a job: both `fully_shard`, and the older `FullyShardedDataParallel`."""

import pickle
from typing import Any

from ...variables.reducing import Outbound

MODULE = "torch.distributed.fsdp.FSDPModule"
HANDLE = "torch.distributed.fsdp._flat_param.FlatParamHandle"

_MARKS = ("_is_fsdp_managed_module", "_fsdp_use_orig_params", "__composable_api_state_key")
_FLATTENED = "_fsdp_flattened"

_once_flat: dict[int, Any] = {}
"""The parameters whose optimizers have only this rank's part of their state, by id."""


def undo_fully_shard(modules: list[Any]) -> None:
    """Leave modules of their original classes, whose parameters are `DTensor`s."""
    for module in modules:
        module.reshard()
    for module in modules:
        module.__class__ = type(module).__bases__[-1]
        for inner in module.modules():
            _remove_traces(inner)


def _remove_traces(module: Any) -> None:
    attributes = vars(module)
    for name, value in list(attributes.items()):
        if name.startswith(_MARKS) or _is_fsdps(value):
            del attributes[name]
    tables = [value for name, value in attributes.items() if "_hooks" in name and isinstance(value, dict)]
    numbers = {number for table in tables for number, hook in table.items() if _is_fsdps(hook)}
    for table in tables:
        for number in numbers:
            table.pop(number, None)


def _is_fsdps(hook: Any) -> bool:
    """Tell whether the hook is a function of FSDP's, however it is wrapped."""
    function = getattr(hook, "hook", None) if type(hook).__name__ == "_WrappedHook" else hook
    while callable(function) and not hasattr(function, "_modules"):
        function = getattr(function, "__func__", function)
        if getattr(function, "__globals__", {}).get("__name__", "").startswith("torch.distributed.fsdp"):
            return True
        function = getattr(function, "__wrapped__", None)
    return False


def shard_of(handle: Any) -> tuple[Any, tuple[int], Any, tuple[int]]:
    """Return a flat parameter's first module, its shape, and this rank's shard with its offset."""
    flat = handle.flat_param
    local = flat._local_shard.detach()
    rank, ranks = (handle.rank, handle.world_size) if handle.uses_sharded_strategy else (0, 1)
    _once_flat.update({id(each): each for each in (flat, *(flat._params or ()))})
    return flat._param_infos[0].module, (len(local) * ranks,), local, (len(local) * rank,)


def unflatten(handle: Any, whole: Any) -> None:
    """Give the modules their parameters back, from the whole of a flat one."""
    import torch

    flat = handle.flat_param
    parts = handle._get_unflat_views(whole[: flat._unpadded_unsharded_size.numel()])
    for index, ((name, module, _), part) in enumerate(zip(flat._param_infos, parts, strict=True)):
        if flat._params:
            parameter = flat._params[index]
            parameter.grad, parameter.data = None, part.clone()
            vars(parameter).pop(_FLATTENED, None)
        else:
            parameter = torch.nn.Parameter(part.clone(), flat.requires_grad)
        _put(module, name, parameter)
    for name, module, _, first_name, first_module, _ in flat._shared_param_infos:
        _put(module, name, first_module._parameters[first_name])
    for module in handle._fully_sharded_module.modules():
        if module._parameters.get("_flat_param") is flat:
            del module._parameters["_flat_param"]
        _remove_traces(module)
    flat.__class__ = torch.Tensor  # It is no longer a model's weights, so to lose it is no error.


def _put(module: Any, name: str, parameter: Any) -> None:
    vars(module).pop(name, None)
    module._parameters[name] = parameter


def refuse_flattened(tensor: Any, out: Outbound) -> None:
    """Refuse one rank's shard of a flat parameter, which would arrive as a model with the wrong shapes."""
    if vars(tensor).get(_FLATTENED) or vars(tensor).get("_is_flat_param"):
        raise pickle.PicklingError("it is one rank's shard of a FullyShardedDataParallel model")


def refuse_optimizer(optimizer: Any) -> None:
    """Refuse an optimizer whose state is only this rank's part."""
    groups = vars(optimizer).get("param_groups", ()) if _once_flat else ()
    if any(id(parameter) in _once_flat for group in groups for parameter in group["params"]):
        raise pickle.PicklingError("FullyShardedDataParallel has sharded its state. With fully_shard it comes back")


def forget_flat() -> None:
    """Forget the unflattened parameters, once they are flat again."""
    _once_flat.clear()
