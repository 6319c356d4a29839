"""Views on the functional devices, XLA and lazy. They have no strides: a view is a recipe, replayed on its base."""

from typing import Any

from ...variables.references import living


def is_functional(tensor: Any) -> bool:
    import torch

    return bool(torch._is_functional_tensor(tensor))


def _recipe_of(tensor: Any) -> list[Any]:
    """Return the steps that make a functional tensor from its base."""
    import torch

    return list(torch._C._functionalization.get_view_meta_sequence(tensor))


def _base_of(tensor: Any) -> Any:
    """Find a tensor with all of this one's storage. Return None if there is none, or torch does not tell."""
    import torch

    def is_base(other: Any) -> bool:
        return (
            type(other) in (torch.Tensor, torch.nn.Parameter)
            and is_functional(other)
            and other.untyped_storage() is tensor.untyped_storage()
            and all(type(step).__name__.startswith(("detach", "alias")) for step in _recipe_of(other))
        )

    if not hasattr(torch._C, "_functionalization"):
        return None
    for near in (tensor, tensor._base):
        if is_base(near):
            return near
    return next(filter(is_base, living(torch.Tensor)), None)  # A detached view does not know its base.


def locate(tensor: Any) -> tuple[Any, Any] | None:
    """Return the tensor's base, and a tensor on `meta` with its strides there, or None if either cannot be had."""
    import torch

    if (base := _base_of(tensor)) is None:
        return None
    whole = torch.empty(base.shape, dtype=base.dtype, device="meta")
    steps = [_as_view(step) for step in _recipe_of(tensor)]
    try:
        return base, torch._C._functionalization.apply_view_meta_sequence(whole, steps)
    except RuntimeError:  # Only without strides can every tensor be reshaped.
        return None


def _as_view(step: Any) -> Any:
    """Return the step with `reapply_views` on, without which it copies. That field precedes the inverse's mode."""
    fields = list(step.as_tuple())
    fields[[type(field).__name__ for field in fields].index("InverseReturnMode") - 1] = True
    return type(step)(tuple(fields))


def view_of(base: Any, dtype: Any, layout: tuple[Any, ...]) -> Any:
    """Return the view of `base` with that layout, which is what `Tensor.set_` takes."""
    import torch

    wanted = torch.empty(0, dtype=dtype, device="meta")
    wanted = wanted.set_(torch.UntypedStorage(base.nbytes, device="meta"), *layout)
    if (wanted.dtype, wanted.shape) == (base.dtype, base.shape) and wanted.is_contiguous():
        return base.data
    flat = base.view(-1) if dtype == base.dtype else base.view(-1).view(dtype)
    # torch refuses to write through a further view of `as_strided`, so that is only the last resort.
    sliced = _sliced(flat, wanted)
    return flat.as_strided(wanted.shape, wanted.stride(), wanted.storage_offset()) if sliced is None else sliced


def _sliced(flat: Any, wanted: Any) -> Any:
    """Slice and reshape `flat` into the layout of `wanted`, from the outermost axis. Return None if that fails."""
    shape, strides, offset = wanted.shape, wanted.stride(), wanted.storage_offset()
    axes = sorted((axis for axis in range(wanted.ndim) if shape[axis] > 1 and strides[axis]), key=lambda a: -strides[a])
    reach = 1 + sum((shape[axis] - 1) * strides[axis] for axis in axes)
    view = flat
    for axis in axes:
        length, stride = shape[axis], strides[axis]
        reach -= (length - 1) * stride
        # Cut what is left into rows that each hold the inner axes, and take every few of them.
        for step in (each for each in range(1, stride // reach + 1) if stride % each == 0):
            rows, width = (length - 1) * step + 1, stride // step
            start = min(offset, view.shape[-1] - rows * width)
            if start >= max(0, offset + reach - width):
                view = view[..., start : start + rows * width].unflatten(-1, (rows, width))[..., ::step, :]
                offset -= start
                break
        else:
            return None
    view = view[..., offset].permute([axes.index(axis) for axis in sorted(axes)])
    return view[tuple(slice(None) if axis in axes else None for axis in range(wanted.ndim))].expand(shape)
