"""Tells who holds the objects of a ledger, by comparing their reference counts with the references that can be found.

Any doubt makes an object count as held by someone else, which only keeps it alive.
"""

import sys
from collections import Counter
from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass
from types import FrameType, ModuleType
from typing import Any

from ..imports import loaded
from ..libraries.pytorch import lifetimes
from .bulk import CONTAINERS
from .definitions import is_definition
from .ledger import SCALARS, TEXTS, Batch, Ledger
from .plain_data import MANY
from .references import Walker
from .tracking import RunOfBatch

_LEAVES = {*SCALARS, *TEXTS, FrameType, ModuleType, Batch, RunOfBatch}
"""What these hold is not looked at."""
_PLAIN = SCALARS | TEXTS | CONTAINERS

own_tables: list[Any] = []
"""Tables of ours that hold the notebook's values only for as long as their variables do."""


@dataclass
class Pins:
    """The inputs that the notebook also holds in ways that the job is not sent, so that it needs all their changes."""

    numbers: list[int]
    batches: list[tuple[int, int, bool]]
    """The first number and the length of each batch, and whether any container in it is pinned."""
    to_delete: list[str]
    to_assign: list[str]
    """These variables were not sent, and hold inputs. The cell deletes or assigns them."""
    numbers_after: list[int]
    """What is still pinned once it has done so to all of them."""

    def advance(self, namespace: dict[str, Any]) -> bool:
        """In the job, unpin what only the unsent variables held, once the cell has deleted or assigned them all."""
        is_due = namespace.keys().isdisjoint(self.to_delete) and namespace.keys() >= set(self.to_assign)
        if not is_due or self.numbers == self.numbers_after:
            return False
        self.numbers = self.numbers_after
        return True


def reference_counts(objects: list[Any]) -> list[int]:
    """Count each object's holders other than that list, including those inside torch."""
    own = next(map(sys.getrefcount, [object()]))
    counts = [count - own for count in map(sys.getrefcount, objects)]
    counted = set(filter(lifetimes.is_counted, set(map(type, objects))))
    for index, obj in enumerate(objects) if counted else ():
        if type(obj) in counted:
            counts[index] += lifetimes.unseen_holders(obj)
    return counts


class Graph:
    """The references among a ledger's objects and whatever lies between them."""

    def __init__(self, ledger: Ledger, namespace: dict[str, Any]) -> None:
        self._numbered, self._namespace, self._walker = ledger.numbers, namespace, Walker(namespace)

    def children(self, objects: Iterable[Any]) -> list[Any]:
        """List what they hold, with repeats, but for the numbers and texts that have no number."""
        array, found = loaded("numpy.ndarray"), []
        for obj in objects:
            if type(obj) is array and not obj.dtype.hasobject:
                found.append(obj.base)
            elif type(obj) not in _LEAVES and not self._is_bulk(obj):
                found += self._walker.children(obj)
        return [each for each in found if type(each) not in _LEAVES or id(each) in self._numbered]

    def _is_bulk(self, obj: Any) -> bool:
        """Tell whether it looks like a long container of built-in data, which would take long to go through."""
        if type(obj) not in (list, tuple, dict) or len(obj) < MANY:
            return False
        items = obj.values() if type(obj) is dict else obj
        ends = next(iter(items)), next(reversed(items))
        return all(type(each) in _PLAIN and id(each) not in self._numbered for each in ends)

    def references_from(self, roots: list[Any], named: Iterable[str] = ()) -> Counter[int]:
        """Count by id what the roots and the `named` variables hold.

        That includes what they hold through objects of ours, and through any that nothing else holds.
        """
        values = [self._namespace[name] for name in named if name in self._namespace]
        counts, entered, level = Counter[int](map(id, values)), set(map(id, roots)), [*roots, values]
        while level:
            level = self.children(level)
            counts.update(map(id, level))
            new = {id(each): each for each in level if id(each) not in self._numbered and id(each) not in entered}
            level = list(new.values())
            del new
            level = [
                obj
                for obj, count in zip(level, reference_counts(level), strict=True)
                if count <= counts[id(obj)] or str(type(obj).__module__).startswith("jupyter_trainer.")
            ]
            entered.update(map(id, level))
        counts.subtract(map(id, values))  # That list is about to go.
        return counts

    def reaches(self, value: Any, keys: set[int]) -> bool:
        """Tell whether it is or holds one of the objects with those ids, by a way outside the ledger."""
        outside = self.reached([value], skip=self._numbered)
        return not keys.isdisjoint(map(id, [value, *self.children(outside.values())]))

    def reached(self, level: list[Any], skip: Container[int] = ()) -> dict[int, Any]:
        """Give those objects and all that they reach by id, but not through those in `skip`."""
        found: dict[int, Any] = {}
        while new := {id(each): each for each in level if id(each) not in found and id(each) not in skip}:
            found |= new
            level = self.children(new.values())
        return found


def pins_of(
    ledger: Ledger, namespace: dict[str, Any], sender: Any, sent: Collection[str], deleted: set[str], assigned: set[str]
) -> Pins:
    """In the notebook, find the pinned inputs, once `sent` is packed for a cell that deletes and assigns those names.

    What the `sender` holds does not pin anything.
    """
    graph, objects = Graph(ledger, namespace), list(map(ledger.objects.__getitem__, ledger.numbers.values()))

    def pinned_but_by(variables: Iterable[str]) -> dict[int, int]:
        known = graph.references_from([sender, own_tables, *objects], variables)
        counts = zip(ledger.numbers.items(), reference_counts(objects), strict=True)
        return {key: number for (key, number), count in counts if count > known[key]}

    pinned = pinned_but_by(sent)
    data = {id(obj) for obj in objects if id(obj) in pinned and not is_definition(obj)}
    unsent = (name for name in (deleted | assigned).difference(sent) if name in namespace)
    leaving = [name for name in unsent if graph.reaches(namespace[name], data)]
    after = pinned_but_by([*sent, *leaving]) if leaving else pinned
    held_once = next(map(sys.getrefcount, [object()])) + 1
    shared = [max(map(sys.getrefcount, batch.objects)) > held_once for batch in ledger.batches]
    batches = zip(ledger.batches, shared, strict=True)
    return Pins(
        numbers=list(pinned.values()),
        batches=[(batch.numbers.start, len(batch.objects), is_pinned) for batch, is_pinned in batches],
        to_delete=[name for name in leaving if name in deleted],
        to_assign=[name for name in leaving if name not in deleted],
        numbers_after=list(after.values()),
    )


def unpinned(ledger: Ledger, pins: Pins) -> list[Any]:
    """In the job, list the objects that the notebook no longer needs once the job has dropped them."""
    numbers = set(ledger.numbers.values()).difference(pins.numbers)
    for first, length, is_pinned in pins.batches:
        if is_pinned:
            numbers = {number for number in numbers if not first <= number < first + length}
    return [obj for obj in map(ledger.objects.__getitem__, numbers) if not is_definition(obj)]
