"""Tells the kinds of values that can be scattered or gathered."""

from enum import Enum
from typing import Any

from ...runtime.imports import loaded


class Kind(Enum):
    """Each has the "module.Class" of its values."""

    LIST = ("builtins.list",)
    TUPLE = ("builtins.tuple", "builtins.range")
    DICT = ("builtins.dict",)
    SET = ("builtins.set",)
    TEXT = ("builtins.str", "builtins.bytes")
    ARRAY = ("numpy.ndarray",)
    TENSOR = ("torch.Tensor",)
    PANDAS = ("pandas.DataFrame", "pandas.Series")
    POLARS = ("polars.DataFrame", "polars.Series")
    HUB_DATASET = ("datasets.Dataset",)
    TORCH_DATASET = ("torch.utils.data.Dataset",)


def kind_of(value: Any) -> Kind | None:
    """Give None for what is no run of items. A named tuple is a record, and an array without axes a number."""
    kind = next((kind for kind in Kind if issubclass(type(value), tuple(map(loaded, kind.value)))), None)
    if kind is Kind.TUPLE and type(value) not in (tuple, range):
        return None
    return None if kind in (Kind.ARRAY, Kind.TENSOR) and not value.ndim else kind


def type_name(value: Any) -> str:
    name = type(value).__name__
    return f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name}{' without axes' * (getattr(value, 'ndim', 1) == 0)}"


def refill(container: Any, content: Any) -> Any:
    """Give a list, set or dict those items in place of its own, and return it."""
    if isinstance(container, list):
        container[:] = content
        return container
    container.clear()
    if isinstance(container, set):
        container.update(content)
    else:
        for key, value in content.items():  # A `Counter` has an `update` of its own.
            container[key] = value
    return container
