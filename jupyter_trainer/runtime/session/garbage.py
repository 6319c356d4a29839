"""Finds the objects that only a ledger keeps alive, also where they hold one another.

It goes by reference counts, since weak references cannot hold lists or dicts, and `del` must free memory on both sides.
"""

import builtins
import gc
import sys
from collections import Counter
from collections.abc import Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

from ..variables.ledger import SCALARS, Ledger

_NEVER_ENTERED = (type, ModuleType, FrameType)


def unreferenced(ledger: Ledger, suspects: list[Any], namespace: dict[str, Any]) -> set[int]:
    """Return their ids. Cycles are looked for only under `suspects`, which is emptied so that it holds nothing.

    As in Python's own collector, an object lives if it has more references than those objects account for.
    """
    held = Counter(map(id, _references_of(ledger)))
    members = _reached([*suspects, *_only_held(ledger, held)], namespace)
    suspects.clear()
    held.update(id(child) for obj in members.values() for child in _children(obj, namespace))
    probe = {0: object()}
    own = sys.getrefcount(probe[0])
    alive = [members[key] for key in members if sys.getrefcount(members[key]) - own > held[key]]
    return members.keys() - _reached(alive, namespace).keys()


def _references_of(ledger: Ledger) -> Iterator[Any]:
    yield from ledger.objects.values()
    for block in ledger.blocks.values():
        yield from block.users
        yield from _flattened(block.owner)
        yield from (span.holder for span in block.copy_of or ())


def _flattened(owner: Any) -> list[Any]:
    return [inner for each in owner for inner in _flattened(each)] if type(owner) is tuple else [owner]


def _only_held(ledger: Ledger, held: Counter[int]) -> list[Any]:
    objects, probe = ledger.objects, {0: object()}
    own = sys.getrefcount(probe[0]) - 1
    return [objects[n] for key, n in ledger.numbers.items() if sys.getrefcount(objects[n]) - own <= held[key]]


def _children(obj: Any, namespace: dict[str, Any]) -> list[Any]:
    if obj is namespace or issubclass(type(obj), _NEVER_ENTERED):
        return []
    children = [child for child in gc.get_referents(obj) if type(child) not in SCALARS]
    if type(obj) is FunctionType:
        return [child for child in children if child is not obj.__globals__ and child is not vars(builtins)]
    return children


def _reached(pending: list[Any], namespace: dict[str, Any]) -> dict[int, Any]:
    found: dict[int, Any] = {}
    while pending:
        if id(obj := pending.pop()) not in found:
            found[id(obj)] = obj
            pending += _children(obj, namespace)
    return found
