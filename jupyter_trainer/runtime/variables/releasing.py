"""Frees the inputs that a running cell has dropped, which the search for its changes would otherwise keep alive.

An input is *pinned*, and stays, if the notebook also holds it in a way that the job is not sent. A block's changes are
saved before it is freed, as the notebook may have another view of it. Weak references would not do: they cannot hold
lists or dicts, and report a death too late to read anything.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from ..libraries.pytorch import lifetimes
from . import holders
from .bulk import without_collecting
from .holders import Graph, Pins
from .ledger import Ledger
from .memory import Block, Piece
from .snapshots import GONE
from .store import Store
from .tracking import Tracker


@dataclass(eq=False)
class _FreedBlock(Block):
    """Stands for a block whose memory is gone. Its changes still go back, for the notebook's other views of it."""

    changes: list[Piece] = field(default_factory=list)

    @property
    def intact(self) -> bool:
        return True

    def save_changes(self, store: Store) -> list[Piece]:
        return self.changes

    def after(self, pieces: list[Piece]) -> Block:
        return replace(self, changes=[])


@dataclass
class Releaser:
    namespace: dict[str, Any]
    ledger: Ledger
    pins: Pins | None
    """The inputs that must stay. Without this, nothing leaves the ledger."""
    tracker: Tracker | None = None
    bound: dict[str, Any] = field(default_factory=dict)
    """What each variable was before the cell."""
    store: Store | None = None
    """The store for the changes to memory, on a rank that sends them back."""
    weakly_held: list[Any] = field(default_factory=list)
    """What has arrived as the target of a weak reference."""
    forgotten: list[int] = field(default_factory=list)
    forgotten_blocks: list[int] = field(default_factory=list)
    _watched: list[Any] | None = None
    _own: Counter[int] = field(default_factory=Counter)
    """The number of references to each object that are ours, by its id."""

    @without_collecting()
    def release(self, *, with_cycles: bool = False) -> bool:
        """Let go of what only we still hold, and return whether there was any."""
        moved = [n for n, old in self.bound.items() if old is not GONE and self.namespace.get(n, GONE) is not old]
        self.bound.update(dict.fromkeys(moved, GONE))
        if not self.pins:
            return False
        if self.pins.advance(self.namespace):
            self._watched = None
        if dead := self._dead(self.pins, with_cycles):
            self._forget(dead, self.pins)
        unused = [number for number, block in self.ledger.blocks.items() if _is_unused(block)]
        for number in unused:
            self._free(number)
        return bool(dead or unused)

    def _dead(self, pins: Pins, with_cycles: bool) -> set[int]:
        """As in Python's own collector, an object lives if it has more holders than the suspects account for."""
        graph = Graph(self.ledger, self.namespace)
        if self._watched is None:
            self._own = graph.references_from([self.ledger, self.tracker, self.weakly_held])
            self._watched = holders.unpinned(self.ledger, pins)
        own, counts = self._own, holders.reference_counts(self._watched)
        members = [obj for obj, n in zip(self._watched, counts, strict=True) if with_cycles or n <= own[id(obj)]]
        if not members:
            return set()
        watched = set(map(id, self._watched))
        pinned = self.ledger.numbers.keys() - watched
        members = list(graph.reached(members, pinned).values())
        inner = Counter(map(id, graph.children(members)))
        alive = [
            obj
            for obj, count in zip(members, holders.reference_counts(members), strict=True)
            if count > inner[id(obj)] + (own[id(obj)] + 1 if id(obj) in watched else 0)
        ]
        return watched.intersection(map(id, members)).difference(graph.reached(alive, pinned))

    def _forget(self, dead: set[int], pins: Pins) -> None:
        ledger, self._watched = self.ledger, None
        numbers = [number for number, obj in ledger.objects.items() if id(obj) in dead]
        # A batch follows its root. Whatever the cell has kept of it comes back as new objects.
        loose = {first for first, _, is_pinned in pins.batches if not is_pinned} & {number + 1 for number in numbers}
        batches = [batch for batch in ledger.batches if batch.numbers.start in loose]
        if self.tracker:
            self.tracker.forget(dead, batches)
        ledger.batches = [batch for batch in ledger.batches if batch not in batches]
        ledger.forget(numbers)
        self.forgotten += numbers
        for objects in (self.weakly_held, *(block.users for block in ledger.blocks.values())):
            objects[:] = [obj for obj in objects if id(obj) not in dead]

    def _free(self, number: int) -> None:
        block = self.ledger.blocks[number]
        try:
            changes = block.save_changes(self.store) if self.store and block.writable else []
        except (RuntimeError, OSError):  # The device has failed, or the disk is full. Saving the results will say so.
            return
        self.ledger.blocks[number] = _FreedBlock(0, True, False, users=block.users, is_superseded=True, changes=changes)
        self.forgotten_blocks.append(number)


def _is_unused(block: Block) -> bool:
    """Tell whether nothing but the block holds its memory."""
    if block.owner is None or block.copy_of or not block.intact:
        return False
    memory = getattr(block, "memory", None)
    if (extra := lifetimes.own_holders(memory) if memory else 0) is None:
        return False
    owners = _flattened(block.owner)
    own = Counter(map(id, owners))
    owners = list({id(each): each for each in owners}.values())
    return all(n <= own[id(each)] + extra for each, n in zip(owners, holders.reference_counts(owners), strict=True))


def _flattened(owner: Any) -> list[Any]:
    return [inner for each in owner for inner in _flattened(each)] if type(owner) is tuple else [owner]
