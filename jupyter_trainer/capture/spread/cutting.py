"""Cuts a value into one contiguous part for each rank, and puts changed parts back."""

import copy
import sys
from itertools import accumulate, islice, pairwise
from typing import Any

from ...runtime.imports import loaded
from ...runtime.libraries import datasets
from . import joining
from .kinds import Kind, kind_of, refill, type_name


def objection(value: Any) -> str | None:
    """Say what the value is, if it cannot be cut."""
    kind = kind_of(value)
    if kind in (None, Kind.SET, Kind.TEXT):
        return type_name(value)
    if kind is Kind.TORCH_DATASET and (
        isinstance(value, loaded("torch.utils.data.IterableDataset")) or not hasattr(value, "__len__")
    ):
        return f"{type_name(value)}, whose items have no numbers"
    return None


def cut(whole: Any, ranks: int) -> list[Any]:
    """Make the parts. The first ranks get one item more than the last, so rank 0 has some if there are any."""
    size, larger = divmod(len(whole), ranks)
    ends = accumulate((size + (rank < larger) for rank in range(ranks)), initial=0)
    return [part_of(whole, start, stop) for start, stop in pairwise(ends)]


def part_of(whole: Any, start: int, stop: int) -> Any:
    """Give some of the items, in a value that takes none of the others along when it travels."""
    match kind_of(whole):
        case Kind.LIST if type(whole) is not list:
            return refill(copy.copy(whole), whole[start:stop])
        case Kind.DICT:
            return refill(copy.copy(whole), dict(islice(whole.items(), start, stop)))
        case Kind.ARRAY:
            part = whole[start:stop]
            if type(part) is sys.modules["numpy"].memmap:
                part = sys.modules["numpy"].asarray(part)
            return part if part.flags.c_contiguous and not part.dtype.hasobject else part.copy("K")
        case Kind.TENSOR:
            return _part_of_tensor(whole, start, stop)
        case Kind.PANDAS:
            # A slice of Arrow's columns would take all of their memory along.
            part = whole.take(range(start, stop)).copy()
            if isinstance(whole.index, (loaded("pandas.RangeIndex"), loaded("pandas.DatetimeIndex"))):
                part.index = whole.index[start:stop].copy(deep=True)
            return part
        case Kind.HUB_DATASET:
            return datasets.rows_in_memory(whole, start, stop)
        case Kind.TORCH_DATASET:
            return _part_of_dataset(whole, start, stop)
    return whole[start:stop]


def _part_of_tensor(whole: Any, start: int, stop: int) -> Any:
    part = whole.detach()[start:stop].clone().requires_grad_(whole.requires_grad)
    if whole.is_leaf and whole.grad is not None:
        part.grad = whole.grad[start:stop].clone()
    return part


def _part_of_dataset(whole: Any, start: int, stop: int) -> Any:
    """Only the class itself knows where most data sets keep their items, so such a one goes whole into a `Subset`."""
    data = sys.modules["torch.utils.data"]
    if type(whole) is data.TensorDataset:
        return data.TensorDataset(*(_part_of_tensor(tensor, start, stop) for tensor in whole.tensors))
    if type(whole) is data.Subset:
        return data.Subset(whole.dataset, whole.indices[start:stop])
    return data.Subset(whole, range(start, stop))


def put_back(whole: Any, parts: list[Any]) -> None:
    """Make to `whole` the changes that have been made to its parts. Raises `JoinError`."""
    match kind_of(whole):
        case Kind.LIST:
            refill(whole, joining.join(parts))
        case Kind.DICT:
            joined = joining.join(parts, adds_up=False)
            refill(whole, {key: joined[key] for key in whole if key in joined} | dict(joined))
        case Kind.ARRAY | Kind.TENSOR:
            _put_rows_back(whole, parts)
        case Kind.PANDAS | Kind.POLARS:
            whole.__setstate__(joining.join(parts, has_own_labels=True).__getstate__())
        case Kind.HUB_DATASET:
            whole.set_format(parts[0].format["type"], parts[0].format["columns"], **parts[0].format["format_kwargs"])
        case Kind.TORCH_DATASET if type(whole) is loaded("torch.utils.data.TensorDataset"):
            for index, tensor in enumerate(whole.tensors):
                _put_rows_back(tensor, [part.tensors[index] for part in parts])


def _put_rows_back(whole: Any, parts: list[Any]) -> None:
    is_tensor = kind_of(whole) is Kind.TENSOR
    outlines = {(each.shape[1:], each.dtype) for each in (whole, *parts) if len(each)}
    if len(outlines) > 1 or sum(map(len, parts)) != len(whole):
        raise joining.JoinError("the cell has changed the shape or the type of its parts in place. Assign it instead")
    target = whole.detach() if is_tensor else whole
    for part, stop in zip(parts, accumulate(map(len, parts)), strict=True):
        # NumPy does nothing for a part that is a view of just these rows.
        target[stop - len(part) : stop] = part.detach() if is_tensor else part
    if is_tensor and whole.is_leaf:
        whole.requires_grad_(parts[0].requires_grad)
        whole.grad = joining.gradient_of(parts)
