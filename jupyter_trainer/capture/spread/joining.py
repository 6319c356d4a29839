"""Joins the ranks' values into the one that a single process would have made, or says why that cannot be known."""

import copy
import reprlib
import sys
from collections import Counter, defaultdict
from itertools import chain
from typing import Any

from ...runtime.imports import loaded
from .kinds import Kind, kind_of, refill, type_name


class JoinError(Exception):
    """The message says why, and what to do."""


def join(pieces: list[Any], *, adds_up: bool = True, may_repeat: bool = False, has_own_labels: bool = False) -> Any:
    """Join values in their order. Empty ones have no say in the result's type and shape.

    Of dicts, a key that several have is refused. But if it `adds_up`, a `Counter` or a `defaultdict` of lists or sets
    has the sum; and if keys `may_repeat`, equal values pass. The index of frames that have their `own_labels` is kept
    unchecked.
    """
    for piece in pieces:
        if kind_of(piece) is None:
            raise JoinError(
                f"it is {type_name(piece)}, which has no items to join. "
                "Gather it in a list, as in `totals = [total]`, and combine that in the next cell"
            )
    full = [piece for piece in pieces if len(piece)] or pieces[:1]
    first, kind = full[0], kind_of(full[0])
    for piece in full:
        if kind_of(piece) is not kind or (kind in (Kind.PANDAS, Kind.POLARS) and type(piece) is not type(first)):
            raise JoinError(f"it is {type_name(first)} in one rank and {type_name(piece)} in another. Make it alike")
    try:
        if kind is Kind.DICT:
            return _join_dicts(full, adds_up, may_repeat)
        if kind is Kind.PANDAS:
            return _join_pandas(full, has_own_labels)
        return _concatenate(full)
    except JoinError:
        raise
    except Exception as error:
        raise JoinError(f"the ranks' values do not fit together ({error}). Gather a list of its items") from None


def _concatenate(pieces: list[Any]) -> Any:
    first = pieces[0]
    match kind_of(first):
        case Kind.LIST | Kind.SET:
            return refill(copy.copy(first), chain.from_iterable(pieces))
        case Kind.TUPLE:
            return tuple(chain.from_iterable(pieces))
        case Kind.TEXT:
            return first[:0].join(pieces)
        case Kind.ARRAY:
            numpy = sys.modules["numpy"]
            return (numpy.ma if isinstance(first, loaded("numpy.ma.MaskedArray")) else numpy).concatenate(pieces)
        case Kind.TENSOR:
            return _join_tensors(pieces)
        case Kind.POLARS:
            is_series = isinstance(first, loaded("polars.Series"))
            frames = [piece.to_frame() for piece in pieces] if is_series else pieces
            joined = sys.modules["polars"].concat(frames, how="vertical_relaxed")
            return joined.to_series() if is_series else joined
        case Kind.HUB_DATASET:
            _require_same_columns([piece.column_names for piece in pieces])
            return sys.modules["datasets"].concatenate_datasets(pieces, split=first.split)
    return _join_torch_datasets(pieces)


def _join_tensors(pieces: list[Any]) -> Any:
    from ...runtime.libraries.pytorch import displaced

    first = pieces[0]
    joined = sys.modules["torch"].cat([piece.detach().to(first.device) for piece in pieces])
    if home := displaced.home_of(first):
        displaced.mark(joined, home)
    joined.grad = gradient_of(pieces)
    return joined.requires_grad_(first.requires_grad)


def gradient_of(tensors: list[Any]) -> Any:
    """Join the tensors' gradients, with zeros for those that have none. Returns None if none has one."""
    grads = [each.grad if each.is_leaf else None for each in tensors]
    if all(grad is None for grad in grads):
        return None
    zeros_like = sys.modules["torch"].zeros_like
    return join([zeros_like(each) if grad is None else grad for each, grad in zip(tensors, grads, strict=True)])


def _join_torch_datasets(pieces: list[Any]) -> Any:
    data, first = sys.modules["torch.utils.data"], pieces[0]
    if all(type(piece) is data.TensorDataset for piece in pieces):
        return data.TensorDataset(*map(join, map(list, zip(*(piece.tensors for piece in pieces), strict=True))))
    if all(type(piece) is data.Subset and piece.dataset is first.dataset for piece in pieces):
        indices = [index for piece in pieces for index in piece.indices]
        is_whole = type(first.indices) is range and indices == list(range(len(first.dataset)))
        return first.dataset if is_whole else data.Subset(first.dataset, indices)
    return data.ConcatDataset(pieces) if pieces[1:] else first


def _join_dicts(pieces: list[Any], adds_up: bool, may_repeat: bool) -> Any:
    joined = copy.copy(pieces[0])
    for key, value in chain.from_iterable(piece.items() for piece in pieces[1:]):
        if key not in joined:
            joined[key] = value
        elif adds_up and _accumulates(joined):
            joined[key] = joined[key] + value if isinstance(joined, Counter) else join([joined[key], value])
        elif not (may_repeat and is_equal(joined[key], value)):
            raise JoinError(
                f"several ranks have the key {reprlib.repr(key)}. Use keys that no two items share, "
                "a Counter or a defaultdict(list), or gather a list"
            )
    return joined


def _accumulates(mapping: Any) -> bool:
    return isinstance(mapping, Counter) or (isinstance(mapping, defaultdict) and mapping.default_factory in (list, set))


def _join_pandas(pieces: list[Any], has_own_labels: bool) -> Any:
    pandas, first = sys.modules["pandas"], pieces[0]
    if first.ndim == 2:
        _require_same_columns([list(piece.columns) for piece in pieces])
    indexes = [piece.index for piece in pieces]
    # Each rank has numbered its rows from 0, where one process would have numbered them all.
    is_numbered = all(
        type(index) is pandas.RangeIndex and index.equals(pandas.RangeIndex(len(index))) for index in indexes
    )
    joined = pandas.concat(pieces, ignore_index=is_numbered and first.index.name is None and len(pieces) > 1)
    if not (has_own_labels or joined.index.is_unique) and all(index.is_unique for index in indexes):
        label = reprlib.repr(joined.index[joined.index.duplicated()].tolist()[0])
        raise JoinError(
            f"several ranks have a row labelled {label}. Call reset_index() in the cell, and if the rows are groups, "
            "group them again in the next"
        )
    if first.ndim == 1:
        return _as_one_column(joined, pieces)
    for column in range(first.shape[1]):
        if len({piece.dtypes.iloc[column] for piece in pieces}) > 1:
            joined.isetitem(column, _as_one_column(joined.iloc[:, column], [piece.iloc[:, column] for piece in pieces]))
    return joined


def _as_one_column(joined: Any, pieces: list[Any]) -> Any:
    """Find the type again for a column of which each rank has seen other categories, or only missing values."""
    pandas = sys.modules["pandas"]
    if all(piece.dtype == joined.dtype for piece in pieces):
        return joined
    if all(isinstance(piece.dtype, pandas.CategoricalDtype) for piece in pieces):
        return pandas.Series(pandas.api.types.union_categoricals(pieces, True), joined.index, name=joined.name)
    return pandas.Series(joined.tolist(), joined.index, name=joined.name) if joined.dtype == object else joined


def _require_same_columns(columns: list[list[Any]]) -> None:
    for own in columns:
        if odd := set(own).symmetric_difference(columns[0]):
            raise JoinError(f"only some ranks have the column {min(map(repr, odd))}. Give each the same columns")


def extend(base: Any, versions: list[Any], *, may_repeat: bool = False) -> Any:
    """Join what each rank has added to a value that they all began with."""
    for version in versions:
        if kind_of(version) is not kind_of(base) and (kind_of(base) is None or len(base)):
            raise JoinError(f"the cell makes {type_name(version)} of {type_name(base)}. Give the result another name")
    if kind_of(base) is None or not len(base):
        return join(versions, may_repeat=may_repeat)
    if isinstance(base, dict):
        return _extend_dict(base, versions, may_repeat)
    is_set = isinstance(base, set)
    if not all(base <= each if is_set else _begins_with(each, base) for each in versions):
        raise JoinError(
            "each rank has changed the items that it had before the cell. Scatter it too, or only add to it"
        )
    return join(versions) if is_set else join([versions[0], *(_added_to(base, each) for each in versions[1:])])


def _extend_dict(base: Any, versions: list[Any], may_repeat: bool) -> Any:
    news = []
    for version in versions:
        own = {key: value for key, value in version.items() if key not in base or not is_equal(base[key], value)}
        if isinstance(base, Counter):
            own = {key: count - base[key] for key, count in own.items()}
        news.append(refill(copy.copy(version), own))
    joined = join(news, may_repeat=may_repeat)
    if isinstance(base, Counter):
        return join([base, joined])
    kept = {key: value for key, value in base.items() if all(key in version for version in versions)}
    return refill(copy.copy(versions[0]), kept | dict(joined))


def _begins_with(value: Any, base: Any) -> bool:
    if kind_of(base) is Kind.PANDAS:
        return bool(value.iloc[: len(base)].astype(object).equals(base.astype(object)))
    return is_equal(value[: len(base)], base[:] if kind_of(base) is Kind.HUB_DATASET else base)


def _added_to(base: Any, value: Any) -> Any:
    if kind_of(base) is Kind.HUB_DATASET:
        return value.select(range(len(base), len(value)))
    if kind_of(base) is not Kind.PANDAS:
        return value[len(base) :]
    added = value.iloc[len(base) :]
    return added.reset_index(drop=True) if value.index.equals(sys.modules["pandas"].RangeIndex(len(value))) else added


def is_equal(one: Any, other: Any) -> bool:
    """Compare two values, with the arrays in them. What cannot be compared differs."""
    if one is other:
        return True
    kind = kind_of(one)
    if kind is not kind_of(other):
        return False
    if kind in (Kind.LIST, Kind.TUPLE):
        return len(one) == len(other) and all(map(is_equal, one, other))
    if kind is Kind.DICT:
        return one.keys() == other.keys() and all(is_equal(value, other[key]) for key, value in one.items())
    if kind in (Kind.PANDAS, Kind.POLARS):
        return bool(one.equals(other))
    if kind in (Kind.ARRAY, Kind.TENSOR) and one.shape != other.shape:
        return False
    try:
        alike = (one == other) | ((one != one) & (other != other))
        return bool(alike.all() if hasattr(alike, "all") else alike)
    except Exception:
        return False
