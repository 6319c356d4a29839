"""torch's tensors, optimizers and distributed wrappers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .memory import Span
from .reducing import THE_UNPACKER, Outbound, Reduction, rebuild_same

if TYPE_CHECKING:
    from .unpacking import Unpacker

_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


class _TensorSpan(Span):
    is_storage = True

    def dense(self) -> Span:
        import torch

        return _span(self.holder.detach().clone(memory_format=torch.contiguous_format))

    def assign(self, dense: Span) -> None:
        self.holder.data.copy_(dense.holder)

    def owner(self) -> Any:
        return self.holder.untyped_storage()


def _span(tensor: Any) -> Span:
    storage = tensor.untyped_storage()
    used = tensor.numel() * tensor.element_size()
    # An expanded tensor repeats elements, so a dense copy of it could not be written back.
    return _TensorSpan(
        tensor, storage.data_ptr(), storage.nbytes(), storage.nbytes() if 0 in tensor.stride() else used, True
    )


def is_ordinary(tensor: Any) -> bool:
    """False for the tensors that pickle themselves: sparse, quantized, meta, and subclasses."""
    import torch

    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_meta or tensor.is_nested)
    )


def device_of(tensor: Any) -> str:
    return str(tensor.device)


def reduce_tensor(tensor: Any, out: Outbound) -> Reduction | None:
    """Unlike torch's own reducer, this keeps `.grad`, hooks and shared memory, and cuts the autograd graph."""
    if not is_ordinary(tensor):
        return None
    data, device = tensor, device_of(tensor)
    if device != "cpu" or tensor.is_conj() or tensor.is_neg():
        data = tensor.detach().resolve_conj().resolve_neg().cpu()
    span = _span(data) if data.numel() else None
    layout = (data.dtype, data.storage_offset(), tuple(data.shape), data.stride())
    gradient = (tensor.requires_grad, tensor.grad) if tensor.is_leaf else (False, None)
    hooks = {
        name: getattr(tensor, name) for name in _HOOKS if tensor.is_leaf and getattr(tensor, name, None) is not None
    }
    arguments = (THE_UNPACKER, span, type(tensor), device, *layout)
    return rebuild_tensor, arguments, (*gradient, dict(vars(tensor)), hooks), None, None, restore_tensor


def rebuild_tensor(
    unpacker: Unpacker,
    claim: int | None,
    cls: type,
    device: str,
    dtype: Any,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
) -> Any:
    import torch

    if claim is None:
        tensor, users = torch.empty(shape, dtype=dtype, device="cpu"), []
    else:
        block, place = unpacker.place(claim)
        if block.is_storage and block.owner is None:
            fresh = torch.empty(block.size, dtype=torch.uint8, device="cpu").untyped_storage()
            block.fill(fresh, fresh.data_ptr())
        if block.is_storage and not place.offset:
            storage = block.owner
        else:
            storage = torch.frombuffer(block.buffer(), dtype=torch.uint8, offset=place.offset).untyped_storage()
        layout = (0, shape) if place.dense else (offset, shape, strides)
        tensor, users = torch.empty(0, dtype=dtype, device="cpu").set_(storage, *layout), block.users
    if device != "cpu":
        if _exists(device):
            tensor = tensor.to(device)
        else:
            unpacker.notes.append(f"tensors that were on {device} are on the CPU, as there is no {device} here")
    if cls is not torch.Tensor:
        tensor = cls(tensor, requires_grad=False)
    users.append(tensor)
    return tensor


def _exists(device: str) -> bool:
    import torch

    kind, _, index = device.partition(":")
    library = getattr(torch, kind, None)
    return bool(library and library.is_available() and int(index or 0) < library.device_count())


def restore_tensor(tensor: Any, state: tuple[bool, Any, dict[str, Any], dict[str, Any]]) -> None:
    requires_grad, grad, attributes, hooks = state
    if tensor.is_leaf:
        tensor.requires_grad_(requires_grad)
        tensor.grad = grad
    vars(tensor).update(attributes)
    for name, functions in hooks.items():
        if getattr(tensor, name) is not functions:
            setattr(tensor, name, functions)


def refill_tensor(tensor: Any, twin: Any) -> None:
    """Give a live tensor the data of another, as `model.to(...)` does."""
    same_layout = (tensor.device, tensor.dtype, tensor.shape) == (twin.device, twin.dtype, twin.shape)
    if same_layout and tensor.device.type != "cpu":
        tensor.data.copy_(twin.data)
    else:
        tensor.data = twin.data


def reduce_optimizer(optimizer: Any, out: Outbound) -> Reduction | None:
    """torch's own state leaves out a subclass's attributes, the hooks, and what a scheduler has added."""
    import torch

    if type(optimizer).__getstate__ is not torch.optim.Optimizer.__getstate__:
        return None
    return object.__new__, (type(optimizer),), dict(vars(optimizer))


def reduce_parametrized(module: Any, out: Outbound) -> Reduction:
    """torch refuses to pickle a module with `weight_norm` or the like, only because its class is made on the fly."""
    return object.__new__, (type(module),), dict(vars(module))


def reduce_loader(loader: Any, out: Outbound) -> Reduction:
    """Persistent workers stay behind, and the next epoch starts new ones."""
    return object.__new__, (type(loader),), vars(loader) | {"_iterator": None}


def reduce_wrapper(wrapper: Any, out: Outbound) -> Reduction | None:
    """A wrapper is tied to the job's process group, so the model inside it comes back instead."""
    if not out.is_reply:
        return None
    out.notes.append(f"the model came back without its {type(wrapper).__name__} wrapper")
    return rebuild_same, (wrapper.module,)
