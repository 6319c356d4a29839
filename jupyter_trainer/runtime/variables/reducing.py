"""Defines what a reducer is given and what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from .. import libraries
from .memory import Span

Reduction = tuple[Any, ...]
"""What `__reduce__` returns: (maker, arguments, state, items, pairs, state setter)."""

PICKLING_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")
THE_UNPACKER = object()
"""An argument that arrives as the `Unpacker` that is loading it."""


def rebuild_same(value: Any) -> Any:
    """Return the value. An object that is to arrive as another value is reduced to this call."""
    return value


class Outbound(ABC):
    """The side that is taking objects apart, and what it has met on the way."""

    def __init__(self, namespace: dict[str, Any], *, is_reply: bool, is_portable: bool = False) -> None:
        self.namespace = namespace
        self.is_reply = is_reply
        self.is_portable = is_portable
        """Whether the other side may have another Python."""
        self.libraries = libraries.imported()
        self.without_source: list[str] = []
        self.functions: list[Any] = []
        self.classes: list[type] = []
        self.definitions: list[Any] = []
        """The functions and classes that have been met, once their globals have been added."""
        self.sources: dict[str, str] = {}
        self.notes: list[str] = []
        self.files: dict[str, bool] = {}
        """The files that the objects stand on, each with whether it may be written to."""
        self.loose_globals: dict[int, dict[str, Any]] = {}

    @abstractmethod
    def claim(self, span: Span) -> Any:
        """Take charge of an array's memory, and return what stands for it in the pickle."""


Reducer = Callable[[Any, Outbound], "Reduction | None"]
"""A reducer takes one kind of object apart. None leaves that object to the next reducer, and in the end to pickle."""
