"""Describes the numbers and short texts among some variables as JSON, so that runs are compared with no unpickling."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from types import FunctionType, SimpleNamespace
from typing import Any

from ..imports import loaded
from . import passwords

Small = bool | int | float | str | None
_LONGEST_TEXT, _MOST_FIELDS, _MOST_ITEMS, _MOST_VALUES, _DEPTH = 200, 200, 10, 500, 2


def among(variables: Mapping[str, Any]) -> dict[str, Small]:
    """Return the small values by name, and the fields of a dict, dataclass or namespace by their dotted path."""
    found: dict[str, Small] = {}
    for name, value in variables.items():
        if name.isidentifier() and not name.startswith("_") and value is not None and len(found) < _MOST_VALUES:
            with suppress(Exception):  # A lazy object, or a tensor on a failed device, may raise anything.
                found.update(_flattened(name, value, _DEPTH))
    return found


def label(value: Any) -> Small:
    """Return any value as a table shows it."""
    if _is_small(value):
        return value  # type: ignore[no-any-return]
    return value.__name__ if isinstance(value, (type, FunctionType)) else repr(value)[:_LONGEST_TEXT]


def _is_small(value: Any) -> bool:
    if passwords.is_typed(value):
        return False
    is_short = (type(value) is str and len(value) < _LONGEST_TEXT) or (type(value) is int and value.bit_length() < 600)
    return is_short or type(value) in (bool, float, type(None))


def _flattened(path: str, value: Any, depth: int) -> Iterator[tuple[str, Small]]:
    cls = type(value)
    if issubclass(cls, (loaded("numpy.generic"), loaded("numpy.ndarray"), loaded("torch.Tensor"), loaded("jax.Array"))):
        value = value.item() if value.ndim == 0 else ...
    if _is_small(value):
        yield path, value
    elif issubclass(cls, (Enum, PurePath, loaded("torch.device"), loaded("torch.dtype"))):
        yield path, str(value)
    elif cls in (list, tuple) and 0 < len(value) <= _MOST_ITEMS and all(map(_is_small, value)):
        yield path, repr(value)[:_LONGEST_TEXT]
    elif depth and len(fields := _fields(value)) <= _MOST_FIELDS:
        for name, inner in fields.items():
            if type(name) is str and not name.startswith("_"):
                yield from _flattened(f"{path}.{name}", inner, depth - 1)


def _fields(value: Any) -> Mapping[Any, Any]:
    cls = type(value)
    if cls is dict:
        return value  # type: ignore[no-any-return]
    if dataclasses.is_dataclass(cls):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(cls)}
    if issubclass(cls, loaded("transformers.trainer.Trainer")):
        return {"args": value.args}
    if issubclass(cls, loaded("torch.optim.Optimizer")):
        return dict(value.param_groups[0])
    return vars(value) if issubclass(cls, (SimpleNamespace, loaded("argparse.Namespace"))) else {}
