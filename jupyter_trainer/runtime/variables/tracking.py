"""Finds which of the objects that a job received have changed."""

from __future__ import annotations

import gc
import io
import os
import weakref
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from copy import copy
from enum import Enum
from functools import lru_cache
from itertools import chain, islice
from operator import is_
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any

from ..imports import loaded
from .bulk import CONTAINERS, RUN, without_collecting
from .functions import FUNCTION_FIELDS
from .ledger import Batch, Ledger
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
"""Takes the place of an object that the cell has dropped, and that has been freed."""
_UNPICKLABLE = "unpicklable"


class _CannotPatchError(Exception):
    """The object has changed in a way that cannot be made in place."""


class _Fingerprints(Outbound):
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


class _Snapshot(ABC):
    """What one object held before the cell ran, one level deep."""

    __slots__ = ("before", "target")

    def __init__(self, target: Any, prints: _Fingerprints) -> None:
        self.target = target
        self.before = self.read(prints)

    @abstractmethod
    def read(self, prints: _Fingerprints) -> Any: ...

    @abstractmethod
    def patch(self, prints: _Fingerprints, replaced: set[int]) -> Patch | None:
        """None if nothing has changed. Holding an object whose id is in `replaced` counts as a change."""

    def let_go(self, dead: set[int]) -> None:  # noqa: B027
        """Stop holding the former members that have those ids."""


class _Members(_Snapshot):
    """A list, set, dict, tuple or frozenset."""

    __slots__ = ()

    def read(self, prints: _Fingerprints) -> list[Any]:
        target = self.target
        return [*target, *target.values()] if type(target) is dict else list(target)

    def patch(self, prints: _Fingerprints, replaced: set[int]) -> Patch | None:
        now = self.read(prints)
        if _are_same(now, self.before, replaced):
            return None
        if type(self.target) in (tuple, frozenset):
            raise _CannotPatchError
        if type(self.target) is dict:
            return Patch(self.target, pairs=list(self.target.items()))
        return Patch(self.target, items=now)

    def let_go(self, dead: set[int]) -> None:
        self.before = _without(dead, self.before)


class _Ordered(_Snapshot):
    """An `OrderedDict`, of which each of torch's modules has a dozen."""

    __slots__ = ()

    def read(self, prints: _Fingerprints) -> tuple[list[Any], list[str] | None]:
        named = vars(self.target)
        try:
            return [*chain.from_iterable(self.target.items()), *named.values()], list(named)
        except Exception:  # Iterating hashes its keys, and one has changed.
            return [], None

    def patch(self, prints: _Fingerprints, replaced: set[int]) -> Patch | None:
        (old, old_names), (now, names) = self.before, self.read(prints)
        if names is None:
            raise _CannotPatchError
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


class _Many:
    """Many built-in containers, read and compared in one go. Only if any has changed does each get a snapshot."""

    def __init__(self, targets: list[Any], previous: _Many | None = None) -> None:
        self.targets = targets
        self._dicts = targets if set(map(type, targets)) == {dict} else [t for t in targets if type(t) is dict]
        self._lengths: list[int] = list(map(len, targets))
        members, values = self._read()
        self._members: tuple[Any, ...] = tuple(members)
        self._values = tuple(values)
        # Records mostly have the same keys, and one copy of those then serves all their runs.
        if previous and previous._lengths == self._lengths and all(map(is_, previous._members, self._members)):
            self._lengths, self._members = previous._lengths, previous._members

    def _read(self) -> tuple[Iterator[Any], Iterator[Any]]:
        return chain.from_iterable(self.targets), chain.from_iterable(map(dict.values, self._dicts))

    def is_unchanged(self) -> bool:
        members, values = self._read()
        is_as_long = self._lengths == list(map(len, self.targets))
        return is_as_long and all(map(is_, members, self._members)) and all(map(is_, values, self._values))

    def has_any(self, keys: set[int]) -> bool:
        return not keys.isdisjoint(map(id, chain(self.targets, self._members, self._values)))

    def snapshots(self) -> Iterator[_Members]:
        members, values = iter(self._members), iter(self._values)
        for target, length in zip(self.targets, self._lengths, strict=True):
            snapshot = _Members.__new__(_Members)
            snapshot.target = target
            snapshot.before = [*islice(members, length), *islice(values, length if type(target) is dict else 0)]
            yield snapshot


class RunOfBatch(_Many):
    """Those of a batch, which are let go of all together or not at all."""

    batch: Batch


class _Attributes(_Snapshot):
    """An object, class, function or closure cell that is no more than its attributes."""

    __slots__ = ()

    def read(self, prints: _Fingerprints) -> tuple[type, dict[str, Any]]:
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

    def patch(self, prints: _Fingerprints, replaced: set[int]) -> Patch | None:
        (old_class, old), (cls, now) = self.before, self.read(prints)
        changed = {n: v for n, v in now.items() if old.get(n, _ABSENT) is not v or id(v) in replaced}
        removed = [name for name in old if name not in now]
        if not changed and not removed and cls is old_class:
            return None
        if cls is FunctionType and "__closure__" in changed:
            raise _CannotPatchError
        return Patch(self.target, cls=None if cls is old_class else cls, attributes=changed, removed=removed)

    def let_go(self, dead: set[int]) -> None:
        cls, named = self.before
        self.before = cls, {name: GONE if id(value) in dead else value for name, value in named.items()}


class _Pickled(_Snapshot):
    """Any other object, seen as it pickles itself: a recipe that makes it, and content that fills it."""

    __slots__ = ("_data",)

    def read(self, prints: _Fingerprints) -> Any:
        self._data = _plain_data_of(self.target, prints.ledger)
        return self._examine(prints)[1:]

    def unseen(self, prints: _Fingerprints) -> str | None:
        """If it pickles as it did, why it may have changed all the same."""
        if self.before[0] == _UNPICKLABLE:
            return "it cannot be pickled there"
        now = _plain_data_of(self.target, prints.ledger)
        changed = [name for name, look in now.items() if self._data.get(name, look) != look]
        if changed and self._examine(prints)[1:3] == self.before[:2]:
            return f"its class leaves out .{changed[0]} when it is pickled"
        return None

    def _examine(self, prints: _Fingerprints) -> tuple[Any, ...]:
        target = self.target
        try:
            reduction = prints.reduction(target)
        except Exception:
            return None, _UNPICKLABLE, None, type(target), ()
        if reduction is None:
            return None, "named", None, type(target), ()
        recipe = (reduction[:2], getattr(target, "shape", None) if type(target) is loaded("numpy.ndarray") else None)
        return reduction, prints.of(recipe), prints.of(reduction[2:]), type(target), tuple(attributes(target))

    def patch(self, prints: _Fingerprints, replaced: set[int]) -> Patch | None:
        target = self.target
        old_recipe, old_content, old_class, old_names = self.before
        reduction, recipe, content, cls, names = self._examine(prints)
        if (recipe, content) == (old_recipe, old_content):
            return None
        if reduction is None or (cls is not old_class and not is_written_in_python(old_class)):
            raise _CannotPatchError
        if type(target) is loaded("numpy.ndarray") and recipe == old_recipe and can_refill(target):
            return Patch(target, recipe=(rebuild_same, (target.copy(),)))
        make, arguments, state, items, pairs, setter = reduction
        patch = Patch(target, items=items, pairs=pairs, removed=[name for name in old_names if name not in names])
        patch.cls = None if cls is old_class else cls
        if recipe != old_recipe:
            if not can_refill(target) or type(target) is loaded("numpy.ndarray"):
                raise _CannotPatchError
            patch.recipe = (make, arguments)
        if setter is restore_attributes or not (setter or hasattr(cls, "__setstate__")):
            patch.attributes = flatten_state(state)
        elif (setter and setter is not restore_whole) or can_set_state(target):
            patch.state, patch.setter = state, setter
        else:
            raise _CannotPatchError
        return patch


def _plain_data_of(obj: Any, ledger: Ledger) -> dict[str, Any]:
    """The public numbers and texts of an object of the user's own class, and the lengths of untracked containers."""
    if not is_users_class(type(obj)) or not pickles_itself(type(obj)):
        return {}
    public = {name: value for name, value in attributes(obj).items() if not name.startswith("_")}
    numbers = {name: repr(value) for name, value in public.items() if type(value) in (bool, int, float, str)}
    containers = {name: value for name, value in public.items() if type(value) in (list, dict, set)}
    return numbers | {name: len(value) for name, value in containers.items() if ledger.number_of(value) is None}


@lru_cache(maxsize=1024)
def _snapshot_type(cls: type) -> type[_Snapshot] | None:
    if cls in CONTAINERS:
        return _Members
    if cls is OrderedDict:
        return _Ordered
    if cls is CellType or (is_only_attributes(cls) and is_written_in_python(cls)):
        return _Attributes
    if issubclass(cls, _VALUES):  # The value cannot change, but the attributes that a subclass allows can.
        return _Attributes if cls.__dictoffset__ or hasattr(cls, "__slots__") else None
    return None if issubclass(cls, (*_CONSTANT, type, FunctionType)) else _Pickled


class Tracker:
    """Takes a snapshot of every object in the ledger when it is made."""

    @without_collecting()
    def __init__(
        self, namespace: dict[str, Any], ledger: Ledger, definitions: list[Any], *, is_reply: bool = True
    ) -> None:
        self._namespace, self._ledger, self._is_reply = namespace, ledger, is_reply
        prints = _Fingerprints(namespace, ledger, is_reply)
        self._snapshots: list[_Snapshot | _Many] = [_Attributes(definition, prints) for definition in definitions]
        many = None
        for batch in ledger.batches:
            for start in range(0, len(batch.objects), RUN):
                many = RunOfBatch(batch.objects[start : start + RUN], many)
                many.batch = batch
                self._snapshots.append(many)
        objects = list(map(ledger.objects.__getitem__, ledger.numbers.values()))
        for start in range(0, len(objects), RUN):
            run = objects[start : start + RUN]
            classes: list[type] = list(map(type, run))
            if set(classes).issubset(CONTAINERS):
                self._snapshots.append(_Many(run))
            else:
                kinds = map(_snapshot_type, classes)
                self._snapshots += [kind(obj, prints) for obj, kind in zip(run, kinds, strict=True) if kind]

    def _each(self, *, may_skip_unchanged: bool = False) -> Iterator[_Snapshot]:
        for entry in self._snapshots:
            if not isinstance(entry, _Many):
                yield entry
            elif not (may_skip_unchanged and entry.is_unchanged()):
                yield from entry.snapshots()

    def forget(self, dead: set[int], batches: list[Batch]) -> None:
        """Stop holding the objects with those ids, and those of the batches."""
        kept: list[_Snapshot | _Many] = []
        for entry in self._snapshots:
            if isinstance(entry, RunOfBatch):
                kept += [] if entry.batch in batches else [entry]
            elif isinstance(entry, _Many) and not entry.has_any(dead):
                kept.append(entry)
            else:
                for snapshot in entry.snapshots() if isinstance(entry, _Many) else [entry]:
                    if id(snapshot.target) not in dead:
                        snapshot.let_go(dead)
                        kept.append(snapshot)
        self._snapshots = kept

    def on(self, ledger: Ledger) -> Tracker:
        """Return a tracker with the same snapshots, for a copy of the ledger that `changes` may take objects out of."""
        twin = copy(self)
        twin._ledger = ledger
        return twin

    def outdated(self) -> Tracker:
        """Return a tracker with only the snapshots of the objects that have changed."""
        patches, _, replaced = self.on(self._ledger.copy()).changes()
        twin, changed = self.on(Ledger()), replaced | {id(patch.target) for patch in patches}
        twin._snapshots = [each for each in self._each(may_skip_unchanged=not replaced) if id(each.target) in changed]
        return twin

    @property
    def targets(self) -> list[Any]:
        return [each.target for each in self._each()]

    def go_back_to(self, earlier: Tracker) -> None:
        """Count the changes since its snapshots as not yet sent."""
        old = {id(each.target): each for each in earlier._each()}
        if old:
            self._snapshots = [old.get(id(each.target), each) for each in self._each()]
        # One that has left the ledger was only the state of another object, which must then travel in its place.
        lost = old.keys() - self._ledger.numbers.keys()
        for each in self._snapshots if lost else ():
            if isinstance(each, _Pickled) and not lost.isdisjoint(map(id, gc.get_referents(each.target))):
                each.before = (each.before[0], "", *each.before[2:])

    def unseen(self) -> list[tuple[Any, str]]:
        """Return the objects whose changes cannot be seen, each with the reason."""
        prints = _Fingerprints(self._namespace, self._ledger, self._is_reply)
        pickled = (each for each in self._snapshots if isinstance(each, _Pickled))
        return [(each.target, reason) for each in pickled if (reason := each.unseen(prints))]

    @without_collecting()
    def changes(self, anew: Sequence[Any] = ()) -> tuple[list[Patch], list[Any], set[int]]:
        """Return the patches, the objects that changed but cannot be patched, and the ids of all that are replaced.

        An object that cannot be patched leaves the ledger and so travels as a new one. Whatever held it
        is patched to hold the new one, or is replaced in turn. So is each of `anew`.
        """
        ledger = self._ledger
        prints = _Fingerprints(self._namespace, ledger, self._is_reply)
        replaced = set(map(id, anew))
        ledger.forget([ledger.numbers[key] for key in replaced & ledger.numbers.keys()])
        causes: list[Any] = []
        while True:
            patches, stuck = [], []
            for snapshot in self._each(may_skip_unchanged=not replaced):
                try:
                    if id(snapshot.target) not in replaced and (patch := snapshot.patch(prints, replaced)):
                        patches.append(patch)
                except _CannotPatchError:
                    stuck.append(snapshot.target)
            if not stuck:
                return patches, causes, replaced
            causes = causes or stuck
            replaced.update(map(id, stuck))
            ledger.forget([number for obj in stuck if (number := ledger.number_of(obj)) is not None])
