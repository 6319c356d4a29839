"""Pickles torch's tensors as a description, with their memory beside the pickle."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..libraries.pytorch import devices, displaced, functional, memory
from . import placement, thin_slices
from .devices import DeviceBlock, displaced_space
from .memory import Block, Place, Span
from .reducers import restore_attributes
from .reducing import THE_UNPACKER, Outbound, Reduction
from .references import attributes, is_leaf

if TYPE_CHECKING:
    from .unpacking import Unpacker

_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


class _HostSpan(Span):
    is_storage = True

    def dense(self) -> Span:
        import torch

        tensor, device = self.holder.detach(), self.device or "cpu"
        if not tensor.is_cpu and functional.is_functional(tensor):
            return _span(tensor.clone(memory_format=torch.contiguous_format), device)
        strides, size = thin_slices.compact(tensor.shape, tensor.stride(), 1)
        flat = torch.zeros(size, dtype=tensor.dtype, device=tensor.device)
        return replace(_span(flat.as_strided(tensor.shape, strides).copy_(tensor), device), strides=strides)

    def assign(self, dense: Span) -> None:
        self.holder.data.copy_(dense.holder)

    def owner(self) -> Any:
        return self.holder.untyped_storage()

    def layout(self) -> thin_slices.Strided:
        tensor, size = self.holder, self.holder.element_size()
        return thin_slices.Strided(
            tensor.storage_offset() * size, tensor.shape, [each * size for each in tensor.stride()]
        )

    def block(self, address: int, size: int, writable: bool, is_storage: bool) -> Block:
        kind = DeviceBlock if self.device else Block
        return kind(size, writable, is_storage, address=address, device=self.device)


class _DeviceSpan(_HostSpan):
    def block(self, address: int, size: int, writable: bool, is_storage: bool) -> Block:
        behind = memory.behind(self.holder, address, size)
        return DeviceBlock(size, writable, is_storage, address=address, device=self.device, memory=behind)

    def synchronize(self) -> None:
        devices.synchronize(self.device)


def _span(tensor: Any, device: str) -> Span:
    space, address, size = memory.extent(tensor)
    kind = _HostSpan if tensor.is_cpu else _DeviceSpan
    if tensor.is_cpu and device != "cpu":
        space = displaced_space(device)
    # An expanded tensor repeats elements, so a dense copy of it could not be written back.
    used = size if 0 in tensor.stride() else tensor.numel() * tensor.element_size()
    return kind(tensor, address, size, used, True, space, "" if device == "cpu" else device)


def is_ordinary(tensor: Any) -> bool:
    """Tell it from the tensors that pickle themselves: sparse, quantized, meta, and subclasses with their own way."""
    import torch

    cls: type = type(tensor)
    return (
        displaced.has_own_data(cls)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_meta or tensor.is_nested)
    )


def _is_overwritten(tensor: Any) -> bool:
    """Tell whether it is an output of a CUDA graph that has run again since. torch raises for any use of that."""
    try:
        if tensor is not None and tensor.is_cuda and is_ordinary(tensor):
            tensor.untyped_storage().data_ptr()
    except RuntimeError as error:
        return "overwritten" in str(error)
    return False


def device_of(tensor: Any) -> str:
    """Return the device that it is on, or that it belongs on if it is displaced."""
    return displaced.home_of(tensor) or str(tensor.device)


def reduce_tensor(tensor: Any, out: Outbound) -> Reduction | None:
    """Unlike torch's own reducer, this keeps `.grad`, hooks and shared memory, and cuts the autograd graph."""
    import torch

    with torch._C.DisableTorchFunctionSubclass():
        if _is_overwritten(tensor):
            out.notes.append("a tensor that a later run of its CUDA graph has overwritten has no data")
            return rebuild_without_data, (tuple(tensor.shape), tensor.dtype)
        if is_ordinary(tensor):
            return _reduce_ordinary(tensor)
        cls: type = type(tensor)
        if cls is not torch.nn.Parameter and issubclass(cls, torch.nn.Parameter) and displaced.has_own_data(cls):
            state: Any = (tensor.requires_grad, None, attributes(tensor), {})
            return rebuild_subclass, (cls, tensor.data), state, None, None, restore_tensor
    return None


def rebuild_without_data(shape: tuple[int, ...], dtype: Any) -> Any:
    import torch

    return torch.empty(shape, dtype=dtype, device="meta")


def rebuild_subclass(cls: type, data: Any) -> Any:
    """Make a tensor of a subclass without its constructor, which may take other arguments or change the data."""
    import torch

    return torch.Tensor._make_subclass(cls, data, False)


def _reduce_ordinary(tensor: Any) -> Reduction:
    device = device_of(tensor)
    span = _span(tensor, device) if tensor.numel() else None
    view = memory.layout_of(tensor)
    layout = (view.dtype, view.storage_offset(), tuple(view.shape), view.stride())
    traits = {"conj": view.is_conj(), "neg": view.is_neg(), "pinned": tensor.is_cpu and tensor.is_pinned()}
    if traits["pinned"]:
        devices.finish_copies()
    grad = tensor.grad if is_leaf(tensor) or tensor.retains_grad else None
    gradient = (is_leaf(tensor) and tensor.requires_grad, None if _is_overwritten(grad) else grad)
    hooks = {
        name: getattr(tensor, name) for name in _HOOKS if is_leaf(tensor) and getattr(tensor, name, None) is not None
    }
    arguments = (
        *(THE_UNPACKER, span if span and span.size else None, type(tensor), placement.in_notebook(device), *layout),
        tuple(name for name, holds in traits.items() if holds),
    )
    return rebuild_tensor, arguments, (*gradient, attributes(tensor), hooks), None, None, restore_tensor


def rebuild_tensor(
    unpacker: Unpacker,
    claim: int | None,
    cls: type,
    device: str,
    dtype: Any,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    traits: tuple[str, ...] = (),
) -> Any:
    import torch

    here = device if device == "cpu" else unpacker.device_for(device, devices.count(device), devices.free_bytes)
    if claim is None:
        tensor, users = torch.empty(shape, dtype=dtype, device=here or "cpu"), []
    else:
        block, place = unpacker.place(claim)
        layout = (0, shape, *filter(None, [place.strides])) if place.dense else (offset, shape, strides)
        tensor, users = _view_of_slice(block, place, dtype, layout), block.users
        if tensor is None:
            tensor = _tensor_in(block, place, here, dtype, layout, "pinned" in traits)
        # A dense copy has the values that the view showed.
        if "conj" in traits and not place.dense:
            tensor = tensor.conj()
        if "neg" in traits and not place.dense:
            tensor = torch._neg_view(tensor)
    if device != "cpu":
        _note_arrival(unpacker, tensor, device)
    if cls is not torch.Tensor:
        tensor = rebuild_subclass(cls, tensor)
    users.append(tensor)
    return tensor


def _view_of_slice(block: Block, place: Place, dtype: Any, layout: Any) -> Any:
    """If the block is the copy of a thin slice that this side has sent, take the view from the slice itself."""
    import torch

    if not (block.copy_of and block.copy_of[1].strides):
        return None
    original, (offset, shape, strides), size = block.copy_of[0].holder, layout, dtype.itemsize
    view = thin_slices.Strided(place.offset + offset * size, shape, [stride * size for stride in strides])
    start, shape, strides = thin_slices.view_in(block, view)
    if isinstance(original, torch.Tensor):
        storage = original.untyped_storage()
    else:
        storage = torch.frombuffer(thin_slices.memory_of(block.copy_of[0]), dtype=torch.uint8).untyped_storage()
    tensor = torch.empty(0, dtype=dtype, device=storage.device)
    tensor.set_(storage, start // size, shape, [stride // size for stride in strides])
    return tensor.conj() if isinstance(original, torch.Tensor) and original.is_conj() else tensor


def same_view(view: Any, old: Any, new: Any) -> Any:
    """If `view` lies in the tensor `old`, give the same view of `new`, which takes its place. Otherwise None."""
    if not (is_ordinary(view) and is_ordinary(old) and view.numel() and view.dtype == old.dtype == new.dtype):
        return None
    here, before, after = map(memory.extent, (view, old, new))
    if here != before or before == after or view.requires_grad:
        return None
    layouts = (thin_slices.Strided(each.storage_offset(), each.shape, each.stride()) for each in (view, old, new))
    start, shape, strides = thin_slices.moved(*layouts)
    return new.detach().as_strided(shape, strides, start)


def _tensor_in(block: Block, place: Place, device: str | None, dtype: Any, layout: Any, is_pinned: bool) -> Any:
    """Return a tensor in that block, which is loaded onto `device` if this is its first."""
    import torch

    if isinstance(block, DeviceBlock) and block.owner is None and device:
        block.load_into(memory.allocate(device, block.size, dtype, layout))
    if isinstance(block, DeviceBlock) and block.memory:
        return memory.tensor_in(block.memory, place.offset, dtype, layout)
    if block.is_storage and block.owner is None:
        is_pinned = is_pinned and devices.can_pin()
        fresh = torch.empty(block.size, dtype=torch.uint8, device="cpu", pin_memory=is_pinned).untyped_storage()
        block.fill(fresh, fresh.data_ptr())
    if block.is_storage and not place.offset:
        storage = block.owner
    else:
        storage = torch.frombuffer(block.buffer(), dtype=torch.uint8, offset=place.offset).untyped_storage()
    tensor = torch.empty(0, dtype=dtype, device="cpu").set_(storage, *layout)
    # Older jobs have a device's tensors in blocks of the host.
    return tensor if block.device or not device else tensor.to(device)


def _note_arrival(unpacker: Unpacker, tensor: Any, device: str) -> None:
    """Say so if a tensor of that device is not on it."""
    if tensor.is_cpu:
        displaced.mark(tensor, device)
        lack = f"there is no {device}" if not placement.here(device, devices.count(device)) else "it has no room"
        sequel = "" if placement.is_job() else "; a job that has it gets them there again"
        unpacker.notes.append(f"tensors that were on {device} are on the CPU, as {lack} here{sequel}")
    elif str(tensor.device) != device and not placement.is_one_of_several_ranks():
        unpacker.notes.append(f"tensors that were on {device} are on {tensor.device}, as the job has no {device}")


def restore_tensor(tensor: Any, state: tuple[bool, Any, dict[str, Any], dict[str, Any]]) -> None:
    requires_grad, grad, named, hooks = state
    if is_leaf(tensor):
        tensor.requires_grad_(requires_grad)
        # The notebook may have computed the gradient of a displaced tensor.
        tensor.grad = grad if grad is None or grad.device == tensor.device else grad.to(tensor.device)
    restore_attributes(tensor, named)
    for name, functions in hooks.items():
        if getattr(tensor, name) is not functions:
            setattr(tensor, name, functions)


def refill_tensor(tensor: Any, changed: Any) -> None:
    """Give a live tensor the data of another, as `model.to(...)` does."""
    import torch

    if torch._has_compatible_shallow_copy_type(tensor, changed):
        tensor.data = changed.data
    else:
        torch.utils.swap_tensors(tensor, changed)


def reduce_storage(storage: Any, out: Outbound) -> Reduction | None:
    """Reduce the storage of a tensor that pickles itself. torch would load it onto the device that it came from."""
    import torch

    is_typed = isinstance(storage, torch.TypedStorage)
    untyped = storage._untyped_storage if is_typed else storage
    flat = torch.empty(0, dtype=torch.uint8, device=untyped.device).set_(untyped)
    if device_of(flat) in ("cpu", "meta"):
        return None
    return rebuild_storage, (flat, storage.dtype if is_typed else None)


def rebuild_storage(flat: Any, dtype: Any) -> Any:
    import torch

    untyped = flat.untyped_storage()
    return untyped if dtype is None else torch.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


def reduce_device(device: Any, out: Outbound) -> Reduction | None:
    """A `torch.device` goes where its tensors go."""
    if device.type in ("cpu", "meta"):
        return None
    return rebuild_device, (placement.in_notebook(str(device)),)


def rebuild_device(label: str) -> Any:
    import torch

    return torch.device(placement.here(label, devices.count(label)) or label)
