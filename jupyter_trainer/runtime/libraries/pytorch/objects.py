"""Optimizers, modules and loaders that torch would pickle only in part, or not at all."""

from typing import Any

from ...variables.reducing import Outbound, Reduction, rebuild_same
from . import displaced, fsdp


def reduce_optimizer(optimizer: Any, out: Outbound) -> Reduction | None:
    """torch's own state leaves out a subclass's attributes, the hooks, and what a scheduler has added."""
    import torch

    fsdp.refuse_optimizer(optimizer)
    if type(optimizer).__getstate__ is not torch.optim.Optimizer.__getstate__:
        return None
    _displace_state(optimizer)
    return object.__new__, (type(optimizer),), dict(vars(optimizer))


def _displace_state(optimizer: Any) -> None:
    """State that a step or a `load_state_dict` has made here for a displaced parameter belongs on its device too."""
    import torch

    for group in vars(optimizer).get("param_groups", ()):
        counts_on_device = group.get("fused") or group.get("capturable")
        for parameter in group["params"]:
            if not (home := displaced.home_of(parameter)):
                continue
            for name, value in optimizer.state.get(parameter, {}).items():
                is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
                is_dense = is_dense and "is_paged" not in vars(value)  # bitsandbytes keeps that on the host anyway.
                if is_dense and value.is_cpu and (name != "step" or counts_on_device):
                    displaced.mark(value, home)


def reduce_module(module: Any, out: Outbound) -> Reduction | None:
    """torch would leave out the effect of `module.compile()`, and refuses a module with `weight_norm` or the like."""
    import torch

    cls = type(module)
    is_parametrized = cls.__module__ == "torch.nn.utils.parametrize" and cls.__name__.startswith("Parametrized")
    is_compiled = "_compiled_call_impl" in vars(module) and cls.__getstate__ is torch.nn.Module.__getstate__
    return (object.__new__, (cls,), dict(vars(module))) if is_parametrized or is_compiled else None


def reduce_loader(loader: Any, out: Outbound) -> Reduction:
    """Persistent workers stay behind, and the next epoch starts new ones."""
    return object.__new__, (type(loader),), vars(loader) | {"_iterator": None}


def reduce_writer(writer: Any, out: Outbound) -> Reduction:
    """A `SummaryWriter` travels as a closed one, and so begins a new file in its folder when it is next used."""
    writer.flush()
    closed = {"file_writer": None, "all_writers": None, "purge_step": None}
    return object.__new__, (type(writer),), vars(writer) | closed


def reduce_wrapper(wrapper: Any, out: Outbound) -> Reduction | None:
    """A wrapper is tied to the job's process group, so the model inside it comes back instead."""
    if not out.is_reply:
        return None
    out.notes.append(f"the model came back without its {type(wrapper).__name__} wrapper")
    return rebuild_same, (wrapper.module,)
