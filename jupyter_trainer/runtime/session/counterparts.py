"""Lets the notebook's changes reach every rank, although it has only rank 0's copy of what a cell has made.

Rank 0 tells by which way each object that it sends is reached. Every other rank takes what it finds at the end of that
way for its counterpart. A rank that has none gets the notebook's value.
"""

import io
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ..imports import loaded
from ..variables.ledger import Ledger
from ..variables.memory import Atlas
from ..variables.packing import Package, Packer, UnsendableError
from ..variables.reducers import Pickler
from ..variables.reducing import Outbound
from ..variables.references import attributes, is_leaf
from ..variables.store import Blob, Store
from ..variables.unpacking import Unpacker
from .shared import FIRST_OF_THE_SESSION

Step = tuple[str, Any]
Way = tuple[int, Step, str, int | None]
"""The index of an earlier way, or -1 for none; a step from its end; and the class and number of what is there."""

CONTENTS = "#contents"
"""The part with the contents of the arrays that rank 0 has made and the notebook has written to."""
_MISSING = object()
_KEYS = (str, int, float, bool, type(None))


def is_of_the_session(number: int) -> bool:
    return number >> 32 >= FIRST_OF_THE_SESSION


def ways_to_new(variables: dict[str, Any], targets: list[Any], before: Ledger, after: Ledger) -> list[Way]:
    """In rank 0, find the ways to what it has just sent, from those variables and from its patches' `targets`."""
    starts: list[tuple[Step, Any]] = [(("variable", name), value) for name, value in variables.items()]
    starts += [(("number", before.numbers[id(target)]), target) for target in targets if id(target) in before.numbers]
    missing = after.numbers.keys() - before.numbers.keys()
    pending, ways, seen = deque((-1, step, obj) for step, obj in starts), list[Way](), set[int]()
    while pending and missing:
        parent, step, obj = pending.popleft()
        is_old = id(obj) in before.numbers and step[0] != "number"
        if id(obj) in seen or is_old or type(obj) in _KEYS:
            continue
        seen.add(id(obj))
        ways.append((parent, step, type(obj).__name__, after.numbers[id(obj)] if id(obj) in missing else None))
        missing.discard(id(obj))
        pending += ((len(ways) - 1, *each) for each in _steps_from(obj))
    return ways


def _steps_from(obj: Any) -> Iterator[tuple[Step, Any]]:
    cls = type(obj)
    if issubclass(cls, dict):
        for index, (key, value) in enumerate(dict.items(obj)):
            yield (("key", key) if type(key) in _KEYS else ("value", index)), value
    elif issubclass(cls, (list, tuple, deque)):
        yield from ((("index", index), item) for index, item in enumerate(obj))
    elif issubclass(cls, loaded("torch.Tensor")) and is_leaf(obj):
        yield ("grad", None), obj.grad
    if issubclass(cls, type):
        members = dict(vars(obj)) if obj.__module__ == "__main__" else {}
    else:
        members = {} if cls.__name__ == "module" else attributes(obj)
    yield from ((("attribute", name), value) for name, value in members.items())
    if cls.__module__ == "__main__":
        yield ("class", None), cls


def enter_own(ways: list[Way], namespace: dict[str, Any], ledger: Ledger) -> None:
    """In another rank, give its own objects rank 0's numbers. Call it before anything has changed there."""
    ends: list[Any] = []
    steps_from: dict[int, dict[Step, Any]] = {}
    for parent, step, cls, number in ways:
        if parent < 0:
            found = (namespace if step[0] == "variable" else ledger.objects).get(step[1], _MISSING)
        else:
            if parent not in steps_from:
                steps_from[parent] = dict(_steps_from(ends[parent]))
            found = steps_from[parent].get(step, _MISSING)
        ends.append(found if type(found).__name__ == cls else _MISSING)
        if number is not None and ends[-1] is not _MISSING:
            ledger.objects[number] = found
            ledger.numbers.setdefault(id(found), number)


class PackerForRanks(Packer):
    """For a session of several ranks, each of which has its own memory for what the session has made."""

    def __init__(self, namespace: dict[str, Any], ledger: Ledger, *, is_portable: bool) -> None:
        super().__init__(namespace, ledger, is_portable=is_portable)
        self._atlas = Atlas({n: block for n, block in ledger.blocks.items() if n < FIRST_OF_THE_SESSION})
        self._before = ledger
        self._named: set[int] = set()
        self._named_by_latest: set[int] = set()

    def add(self, name: str, value: Any) -> None:
        super().add(name, value)
        self._named |= self._named_by_latest

    def _pickler(self, file: io.BytesIO) -> Pickler:
        pickler = _NotingPickler(file, self, self.ledger)
        self._named_by_latest = pickler.named
        return pickler

    def overlapped_blocks(self) -> list[int]:
        return [number for number in super().overlapped_blocks() if number < FIRST_OF_THE_SESSION]

    def finish(self, store: Store, **extras: Any) -> Package:
        spares, self._before = self._store_spares(store), Ledger()
        return super().finish(store, spares=spares, **extras)

    def _store_spares(self, store: Store) -> Blob | None:
        """Store the values of the session's objects that the parts refer to, for a rank that lacks one.

        No other rank loads it, as loading may change a library's state or a class.
        """
        if not self._named:
            return None
        packer = _SparesPacker(self.namespace, self._before, is_portable=self.is_portable)
        try:
            packer.add("#spares", [self._before.objects[number] for number in sorted(self._named)])
        except UnsendableError:
            return None
        return store.put(packer.finish(store).to_bytes())


class _NotingPickler(Pickler):
    def __init__(self, file: io.BytesIO, out: Outbound, ledger: Ledger) -> None:
        super().__init__(file, out, ledger)
        self.named: set[int] = set()

    def persistent_id(self, obj: Any) -> Any:
        number = super().persistent_id(obj)
        if type(number) is int and is_of_the_session(number):
            self.named.add(number)
        return number


class _SparesPacker(PackerForRanks):
    def _pickler(self, file: io.BytesIO) -> Pickler:
        return _SparesPickler(file, self, self.ledger)


class _SparesPickler(Pickler):
    """Writes the value along with the number of each object that the session has made."""

    def __init__(self, file: io.BytesIO, out: Outbound, ledger: Ledger) -> None:
        super().__init__(file, out, ledger)
        self._spelt_out: Any = _MISSING

    def persistent_id(self, obj: Any) -> Any:
        if obj is self._spelt_out:
            self._spelt_out = _MISSING
            return None
        number = super().persistent_id(obj)
        if type(number) is not int or not is_of_the_session(number):
            return number
        self._spelt_out = obj
        return number, obj


class UnpackerForRanks(Unpacker):
    def resolve(self, number: Any) -> Any:
        if type(number) is int and number >= 0 and number not in self.ledger.objects and self.extras.get("spares"):
            self._load_spares(self.extras.pop("spares"))
        return super().resolve(number)

    def _load_spares(self, blob: Blob) -> None:
        spares = _SparesUnpacker(Package.from_bytes(self.store.get(blob)), self.store, self.namespace, self.ledger)
        list(spares.load())
        self.broken |= spares.broken
        for number, obj in spares.ledger.objects.items():
            if is_of_the_session(number) and number not in self.ledger.objects:
                self.ledger.objects[number] = obj
                self.ledger.numbers.setdefault(id(obj), number)


class _SparesUnpacker(Unpacker):
    def resolve(self, number: Any) -> Any:
        if type(number) is not tuple:
            return super().resolve(number)
        number, value = number
        return self.ledger.objects.setdefault(number, value)


def overwrite(array: Any, value: Any) -> None:
    """Give a rank's own array or tensor the contents that the notebook has given rank 0's."""
    with suppress(ValueError, RuntimeError):  # It has another shape, and so is no counterpart after all.
        if isinstance(array, loaded("torch.Tensor")):
            array.data.copy_(value)
        else:
            array[...] = value
