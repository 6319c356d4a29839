"""Records what one object holds, one level deep, and later makes the `Patch` for what has changed in it."""

from __future__ import annotations

import io
import os
import weakref
from abc import ABC, abstractmethod
from collections import OrderedDict
from enum import Enum
from functools import lru_cache
from itertools import chain
from operator import is_
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any

from ..imports import loaded
from .bulk import CONTAINERS
from .functions import FUNCTION_FIELDS
from .ledger import Ledger
from .left_out import restore_whole
from .memory import Atlas, Span, block_of
from .own_modules import is_users_class
from .patches import Patch, can_refill, can_set_state, is_written_in_python
from .reducers import Pickler, flatten_state, is_only_attributes, pickles_itself, restore_attributes
from .reducing import Outbound, Reduction, rebuild_same
from .references import attributes
from .store import digest

_VALUES = (str, bytes, int, float, Enum)
_CONSTANT = (CodeType, ModuleType, BuiltinFunctionType, weakref.ref)
_CACHES = {"__slotnames__", "_abc_impl", "__annotations__", "__annotations_cache__", "_inverted_"}
_ABSENT = object()
GONE = object()
"""This takes the place of an object that the cell has dropped, and that has been freed."""
_UNPICKLABLE = "unpicklable"


class CannotPatchError(Exception):
    """The object has changed in a way that cannot be made in place."""


class Fingerprints(Outbound):
    """Hashes state as it would be pickled, with the objects that both sides have as their numbers."""

    def __init__(self, namespace: dict[str, Any], ledger: Ledger, is_reply: bool) -> None:
        super().__init__(namespace, is_reply=is_reply)
        self._atlas = Atlas(ledger.blocks)
        self._copied = {id(user): n for n, each in ledger.blocks.items() if each.copy_of for user in each.users}
        self.ledger = ledger

    def reduction(self, obj: Any) -> Reduction | None:
        """A pickler that was kept here would close a cycle, in which the ledger would keep deleted arrays alive."""
        return _TextHashingPickler(io.BytesIO(), self, self.ledger).reduction(obj)

    def claim(self, span: Span) -> Any:
        if place := self._atlas.find(span):
            return place.block, place.offset
        if id(span.holder) in self._copied:
            return self._copied[id(span.holder)], span.address
        return block_of([span]).digest()

    def of(self, value: Any) -> str:
        file = io.BytesIO()
        try:
            _TextHashingPickler(file, self, self.ledger).dump(value)
        except Exception:
            # Differs from every other hash; the attempt to send it will name the cause.
            return os.urandom(16).hex()
        return digest(file.getbuffer())


class _TextHashingPickler(Pickler):
    def persistent_id(self, obj: Any) -> Any:
        # Equal strings pickle differently by whether they are one object. A text alone has the hash of its bytes.
        return hash((type(obj), obj)) if type(obj) in (str, bytes) else super().persistent_id(obj)


class Snapshot(ABC):
    """What one object held before the cell ran, one level deep."""

    __slots__ = ("before", "target")

    def __init__(self, target: Any, prints: Fingerprints) -> None:
        self.target = target
        self.before = self.read(prints)

    @abstractmethod
    def read(self, prints: Fingerprints) -> Any: ...

    @abstractmethod
    def patch(self, prints: Fingerprints, replaced: set[int]) -> Patch | None:
        """Return the change, or None. Holding an object whose id is in `replaced` counts as a change."""

    def let_go(self, dead: set[int]) -> None:  # noqa: B027
        """Stop holding the former members that have those ids."""


class Members(Snapshot):
    """A list, set, dict, tuple or frozenset."""

    __slots__ = ()

    def read(self, prints: Fingerprints) -> list[Any]:
        target = self.target
        return [*target, *target.values()] if type(target) is dict else list(target)

    def patch(self, prints: Fingerprints, replaced: set[int]) -> Patch | None:
        now = self.read(prints)
        if _are_same(now, self.before, replaced):
            return None
        if type(self.target) in (tuple, frozenset):
            raise CannotPatchError
        if type(self.target) is dict:
            return Patch(self.target, pairs=list(self.target.items()))
        return Patch(self.target, items=now)

    def let_go(self, dead: set[int]) -> None:
        self.before = _without(dead, self.before)


class _Ordered(Snapshot):
    """An `OrderedDict`, of which each of torch's modules has a dozen."""

    __slots__ = ()

    def read(self, prints: Fingerprints) -> tuple[list[Any], list[str] | None]:
        named = vars(self.target)
        try:
            return [*chain.from_iterable(self.target.items()), *named.values()], list(named)
        except Exception:  # Iterating hashes its keys, and one has changed.
            return [], None

    def patch(self, prints: Fingerprints, replaced: set[int]) -> Patch | None:
        (old, old_names), (now, names) = self.before, self.read(prints)
        if names is None:
            raise CannotPatchError
        if names == old_names and _are_same(now, old, replaced):
            return None
        target, removed = self.target, [name for name in old_names or () if name not in names]
        return Patch(target, pairs=list(target.items()), attributes=dict(vars(target)), removed=removed)

    def let_go(self, dead: set[int]) -> None:
        self.before = _without(dead, self.before[0]), self.before[1]


def _without(dead: set[int], members: list[Any]) -> list[Any]:
    return members if dead.isdisjoint(map(id, members)) else [GONE if id(each) in dead else each for each in members]


def _are_same(now: list[Any], before: list[Any], replaced: set[int]) -> bool:
    is_same = len(now) == len(before) and all(map(is_, now, before))
    return is_same and (not replaced or replaced.isdisjoint(map(id, now)))


class Attributes(Snapshot):
    """An object, class, function or closure cell that is no more than its attributes."""

    __slots__ = ()

    def read(self, prints: Fingerprints) -> tuple[type, dict[str, Any]]:
        target, cls = self.target, type(self.target)
        if cls is CellType:
            try:
                return cls, {"cell_contents": target.cell_contents}
            except ValueError:
                return cls, {}
        if cls is FunctionType:
            # `%autoreload` replaces the last two.
            fields = (*FUNCTION_FIELDS, "__code__", "__closure__")
            return cls, {name: getattr(target, name) for name in fields} | vars(target)
        if issubclass(cls, (type, Enum)):
            return cls, {name: value for name, value in vars(target).items() if name not in _CACHES}
        return cls, attributes(target)

    def patch(self, prints: Fingerprints, replaced: set[int]) -> Patch | None:
        (old_class, old), (cls, now) = self.before, self.read(prints)
        changed = {n: v for n, v in now.items() if old.get(n, _ABSENT) is not v or id(v) in replaced}
        removed = [name for name in old if name not in now]
        if not changed and not removed and cls is old_class:
            return None
        if cls is FunctionType and "__closure__" in changed:
            raise CannotPatchError
        return Patch(self.target, cls=None if cls is old_class else cls, attributes=changed, removed=removed)

    def let_go(self, dead: set[int]) -> None:
        cls, named = self.before
        self.before = cls, {name: GONE if id(value) in dead else value for name, value in named.items()}


class Pickled(Snapshot):
    """Any other object, seen as it pickles itself: a recipe that makes it, and content that fills it."""

    __slots__ = ("_data",)

    def read(self, prints: Fingerprints) -> Any:
        self._data = _plain_data_of(self.target, prints.ledger)
        return self._examine(prints)[1:]

    def unseen(self, prints: Fingerprints) -> str | None:
        """Say why the object may have changed although it pickles as it did, or return None."""
        if self.before[0] == _UNPICKLABLE:
            return "it cannot be pickled there"
        now = _plain_data_of(self.target, prints.ledger)
        changed = [name for name, look in now.items() if self._data.get(name, look) != look]
        if changed and self._examine(prints)[1:3] == self.before[:2]:
            return f"its class leaves out .{changed[0]} when it is pickled"
        return None

    def _examine(self, prints: Fingerprints) -> tuple[Any, ...]:
        target = self.target
        try:
            reduction = prints.reduction(target)
        except Exception:
            return None, _UNPICKLABLE, None, type(target), ()
        if reduction is None:
            return None, "named", None, type(target), ()
        recipe = (reduction[:2], getattr(target, "shape", None) if type(target) is loaded("numpy.ndarray") else None)
        return reduction, prints.of(recipe), prints.of(reduction[2:]), type(target), tuple(attributes(target))

    def patch(self, prints: Fingerprints, replaced: set[int]) -> Patch | None:
        target = self.target
        old_recipe, old_content, old_class, old_names = self.before
        reduction, recipe, content, cls, names = self._examine(prints)
        if (recipe, content) == (old_recipe, old_content):
            return None
        if reduction is None or (cls is not old_class and not is_written_in_python(old_class)):
            raise CannotPatchError
        if type(target) is loaded("numpy.ndarray") and recipe == old_recipe and can_refill(target):
            return Patch(target, recipe=(rebuild_same, (target.copy(),)))
        make, arguments, state, items, pairs, setter = reduction
        patch = Patch(target, items=items, pairs=pairs, removed=[name for name in old_names if name not in names])
        patch.cls = None if cls is old_class else cls
        if recipe != old_recipe:
            if not can_refill(target) or type(target) is loaded("numpy.ndarray"):
                raise CannotPatchError
            patch.recipe = (make, arguments)
        if setter is restore_attributes or not (setter or hasattr(cls, "__setstate__")):
            patch.attributes = flatten_state(state)
        elif (setter and setter is not restore_whole) or can_set_state(target):
            patch.state, patch.setter = state, setter
        else:
            raise CannotPatchError
        return patch


def _plain_data_of(obj: Any, ledger: Ledger) -> dict[str, Any]:
    """Read the public numbers and texts of an object of the user's class, and its untracked containers' lengths."""
    if not is_users_class(type(obj)) or not pickles_itself(type(obj)):
        return {}
    public = {name: value for name, value in attributes(obj).items() if not name.startswith("_")}
    numbers = {name: repr(value) for name, value in public.items() if type(value) in (bool, int, float, str)}
    containers = {name: value for name, value in public.items() if type(value) in (list, dict, set)}
    return numbers | {name: len(value) for name, value in containers.items() if ledger.number_of(value) is None}


@lru_cache(maxsize=1024)
def snapshot_type(cls: type) -> type[Snapshot] | None:
    if cls in CONTAINERS:
        return Members
    if cls is OrderedDict:
        return _Ordered
    if cls is CellType or (is_only_attributes(cls) and is_written_in_python(cls)):
        return Attributes
    if issubclass(cls, _VALUES):  # The value cannot change, but the attributes that a subclass allows can.
        return Attributes if cls.__dictoffset__ or hasattr(cls, "__slots__") else None
    return None if issubclass(cls, (*_CONSTANT, type, FunctionType)) else Pickled
