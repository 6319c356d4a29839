"""Keeps the numbers under which both sides know the objects and memory that have travelled.

The containers of large data are kept in batches. Without those, a job that reads 500,000 small dicts takes three times
as long, and the kernel needs twice the memory.
"""

import sys
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any

from .bulk import CONTAINERS
from .memory import Block

NAMESPACE, UNPACKER, STDOUT, STDERR, ENVIRON = -1, -2, -3, -4, -5
"""These numbers stand for the objects of which each side has its own."""

SCALARS = {int, float, bool, type(None)}
TEXTS = {str, bytes}
LONG_TEXT = 1024
_EMPTY = ()
_MOST_BATCHES = 4
"""The most batches to keep, as each is searched for every container that is pickled."""


class Batch:
    """Built-in containers under consecutive numbers. Entering each in two dicts would cost more than its pickle."""

    def __init__(self, first: int, objects: list[Any]) -> None:
        self.objects = objects
        self.numbers = range(first, first + len(objects))

    def number_of(self, obj: Any) -> int | None:
        order, objects = self._by_address, self.objects
        at = bisect_left(order, id(obj), key=lambda index: id(objects[index]))
        return self.numbers[order[at]] if at < len(order) and objects[order[at]] is obj else None

    @cached_property
    def _by_address(self) -> Sequence[int]:
        return array("q", sorted(range(len(self.objects)), key=list(map(id, self.objects)).__getitem__))

    @property
    def has_temporaries(self) -> bool:
        """Whether the batch alone holds any of its containers."""
        return min(map(sys.getrefcount, self.objects)) <= min(map(sys.getrefcount, [object()]))


class Ledger:
    """Pickle's memo numbers objects alike when it dumps and when it loads; this keeps those numbers.

    An object's number is that of the part it travelled in, followed by its index in that part's memo.

    One that `keeps_batches` leaves the inner containers of large data out of `objects` and `numbers`. Ask it for
    what may be a container with `number_of` and `object_of`.
    """

    def __init__(self, *, keeps_batches: bool = False) -> None:
        self.keeps_batches = keeps_batches
        self.batches: list[Batch] = []
        self.objects: dict[int, Any] = {}
        self.numbers: dict[int, int] = {}
        self.blocks: dict[int, Block] = {}
        self.next_part = 0
        self.next_block = 0

    def copy(self) -> "Ledger":
        copy = Ledger(keeps_batches=self.keeps_batches)
        copy.batches = self.batches.copy()
        copy.objects, copy.numbers, copy.blocks = self.objects.copy(), self.numbers.copy(), self.blocks.copy()
        copy.next_part, copy.next_block = self.next_part, self.next_block
        return copy

    def number_of(self, obj: Any) -> int | None:
        number = self.numbers.get(id(obj))
        if number is None and type(obj) in CONTAINERS and obj is not _EMPTY:
            for batch in self.batches:
                if (number := batch.number_of(obj)) is not None:
                    break
        return number

    def object_of(self, number: int) -> Any:
        for batch in self.batches:
            if number in batch.numbers:
                return batch.objects[number - batch.numbers.start]
        return self.objects[number]

    def enter(self, memo: Iterable[tuple[int, Any]]) -> list[Any]:
        """Record the next part. Returns its objects."""
        base = self.next_part << 32
        self.next_part += 1
        # Python shares small values, so their identity says nothing about where they came from.
        new = {
            base + index: obj
            for index, obj in memo
            if (len(obj) >= LONG_TEXT if type(obj) in TEXTS else type(obj) not in SCALARS)
        }
        self.objects.update(new)
        keep_first = self.numbers.setdefault
        for number, obj in new.items():
            keep_first(id(obj), number)
        return list(new.values())

    def enter_bundle(self, first: int, containers: list[Any]) -> None:
        """Record containers that have no number yet, under those from `first` on. The first holds the others.

        The ledger takes over that list, which may have millions of items.
        """
        root = containers.pop(0)
        self.objects[first], self.numbers[id(root)] = root, first
        if containers:
            self.batches.append(Batch(first + 1, containers))
        if len(self.batches) > (_MOST_BATCHES if self.keeps_batches else 0):
            self.spell_out([min(self.batches, key=lambda batch: len(batch.objects))])

    def spell_out(self, batches: list[Batch]) -> None:
        """Move their containers into `objects` and `numbers`."""
        self.batches = [batch for batch in self.batches if batch not in batches]
        for batch in batches:
            numbers = list(batch.numbers)
            self.objects.update(zip(numbers, batch.objects, strict=True))
            self.numbers.update(zip(map(id, batch.objects), numbers, strict=True))

    def since(self, earlier: "Ledger") -> list[int]:
        """Return the numbers that this copy of `earlier` has gained."""
        return list(takewhile(lambda number: number not in earlier.objects, reversed(self.objects)))

    def forget(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if self.batches and number not in self.objects:
                self.spell_out([batch for batch in self.batches if number in batch.numbers])
            # An object has a second number if something else has arrived as it, as a model's wrapper does.
            if number in self.objects and self.numbers.get(key := id(self.objects.pop(number))) == number:
                del self.numbers[key]

    def drop_temporaries(self) -> list[int]:
        """Forget the objects that only this ledger keeps alive, and return their numbers.

        They were made for the pickle, say by a `__getstate__` that copies a list. A change to one
        must count as a change to the object that it was copied from.
        """
        dropped = self._drop_unreferenced()
        while any(batch.has_temporaries for batch in self.batches):
            self.spell_out([batch for batch in self.batches if batch.has_temporaries])
            dropped += self._drop_unreferenced()
        return dropped

    def _drop_unreferenced(self) -> list[int]:
        probe = {0: object()}
        unreferenced = sys.getrefcount(probe[0])
        objects, dropped = self.objects, []
        order = list(objects)
        while True:
            kept = []
            for number in order:
                if sys.getrefcount(objects[number]) > unreferenced:
                    kept.append(number)
                else:
                    self.numbers.pop(id(objects.pop(number)), None)
                    dropped.append(number)
            if len(kept) == len(order):
                return dropped
            # A list is numbered before its items and a tuple after them, so sweep both ways.
            order = kept[::-1]
