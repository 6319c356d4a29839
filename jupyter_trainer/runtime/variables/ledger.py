"""The numbers under which both sides know the objects and memory that have travelled."""

import sys
from collections.abc import Iterable
from itertools import takewhile
from typing import Any

from .memory import Block

NAMESPACE, UNPACKER, STDOUT, STDERR, ENVIRON = -1, -2, -3, -4, -5
"""Numbers for what each side has its own of."""

SCALARS = {int, float, bool, type(None)}
TEXTS = {str, bytes}
LONG_TEXT = 1024


class Ledger:
    """Pickle's memo numbers objects alike when it dumps and when it loads; this keeps those numbers.

    An object's number is that of the part it travelled in, followed by its index in that part's memo.
    """

    def __init__(self) -> None:
        self.objects: dict[int, Any] = {}
        self.numbers: dict[int, int] = {}
        self.blocks: dict[int, Block] = {}
        self.next_part = 0
        self.next_block = 0

    def copy(self) -> "Ledger":
        twin = Ledger()
        twin.objects, twin.numbers, twin.blocks = self.objects.copy(), self.numbers.copy(), self.blocks.copy()
        twin.next_part, twin.next_block = self.next_part, self.next_block
        return twin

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

    def enter_run(self, first: int, objects: list[Any]) -> None:
        """Record objects that have no number yet, under those from `first` on."""
        numbers = list(range(first, first + len(objects)))
        self.objects.update(zip(numbers, objects, strict=True))
        self.numbers.update(zip(map(id, objects), numbers, strict=True))

    def since(self, earlier: "Ledger") -> list[int]:
        """The numbers that this copy of `earlier` has gained."""
        return list(takewhile(lambda number: number not in earlier.objects, reversed(self.objects)))

    def forget(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            # An object has a second number if something else has arrived as it, as a model's wrapper does.
            if number in self.objects and self.numbers.get(key := id(self.objects.pop(number))) == number:
                del self.numbers[key]

    def drop_temporaries(self) -> list[int]:
        """Forget the objects that only this ledger keeps alive, and return their numbers.

        They were made for the pickle, say by a `__getstate__` that copies a list. A change to one
        must count as a change to the object that it was copied from.
        """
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
