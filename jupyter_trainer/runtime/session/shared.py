"""Tracks the objects that a notebook and a session both have. Each side keeps one `Shared`, and sends its changes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import filterfalse
from types import FunctionType
from typing import Any, TypeVar

from ..variables.bulk import of_classes
from ..variables.definitions import is_importable
from ..variables.ledger import Ledger
from ..variables.memory import Piece, Span
from ..variables.packing import Packer, UnsendableError
from ..variables.patches import Patch
from ..variables.references import Walker
from ..variables.store import Store
from ..variables.tracking import Tracker
from . import garbage

FIRST_OF_THE_SESSION = 1 << 30
"""The session numbers its parts and blocks from here, and the notebook from 0."""
OUT_OF_STEP = "The notebook and the session were out of step, and now begin anew. Run the cell again."
SomePacker = TypeVar("SomePacker", bound=Packer)


@dataclass
class Changes:
    """What one side has done to the shared objects."""

    ledger: Ledger
    """A copy, without the objects that travel anew or have parted."""
    patches: list[Patch]
    replaced: set[int]
    """The ids of the objects that travel anew."""
    stuck: list[Any]
    """Those of them that have changed, and cannot be changed in place."""
    obstacles: list[tuple[Any, UnsendableError]] = field(default_factory=list)
    """The objects whose change cannot travel."""
    parted: dict[int, int] = field(default_factory=dict)
    """By id, the numbers of those and of all that hold them. From now on, the two sides have different objects."""


@dataclass
class Shared:
    namespace: dict[str, Any]
    is_session: bool
    ledger: Ledger = field(default_factory=Ledger)
    bound: dict[str, Any] = field(default_factory=dict)
    """What each name meant here when the other side last heard of it."""
    tracker: Tracker | None = None
    forgotten: list[int] = field(default_factory=list)
    """The numbers of the objects that have left the ledger, and that the other side has yet to hear of."""
    forgotten_blocks: list[int] = field(default_factory=list)
    suspects: list[Any] = field(default_factory=list)
    """Objects that have lost a name."""

    def __post_init__(self) -> None:
        if self.is_session:
            self.ledger.next_part = self.ledger.next_block = FIRST_OF_THE_SESSION

    def copy(self) -> Shared:
        lists = {name: list(getattr(self, name)) for name in ("forgotten", "forgotten_blocks", "suspects")}
        return replace(self, ledger=self.ledger.copy(), bound=dict(self.bound), **lists)  # type: ignore[arg-type]

    def bind(self, values: dict[str, Any], deleted: Sequence[str] = ()) -> None:
        for name in (*values, *deleted):
            if id(old := self.bound.pop(name, None)) in self.ledger.numbers:
                self.suspects.append(old)
        self.bound.update(values)

    # Sending.

    def pack(
        self, new_packer: Callable[[Ledger], SomePacker], fill: Callable[[SomePacker, Changes], None]
    ) -> tuple[SomePacker, Changes]:
        """Find the changes, and have `fill` pack them. Nothing here changes before `note_sent`.

        An array that both sides have travels anew if it turns out to be a view of one that is sent now.
        """
        outgrown: list[int] = []
        while True:
            changes = self._changes(outgrown, new_packer)
            fill(packer := new_packer(changes.ledger), changes)
            if not (more := packer.overlapped_blocks()):
                return packer, changes
            outgrown += more

    def _changes(self, outgrown: list[int], new_packer: Callable[[Ledger], Packer]) -> Changes:
        ledger = self.ledger.copy()
        views = [user for number in outgrown for user in ledger.blocks[number].users]
        patches, stuck, replaced = self.tracker.on(ledger).changes(views) if self.tracker else ([], [], set())
        ledger.blocks |= {number: replace(ledger.blocks[number], is_superseded=True) for number in outgrown}
        changes, packer = Changes(ledger, patches, replaced, stuck), new_packer(ledger)
        if (patches or stuck) and packer.objection([patches, stuck]):
            candidates = [*((patch.target, patch) for patch in patches), *((obj, obj) for obj in stuck)]
            changes.obstacles = [(obj, error) for obj, sent in candidates if (error := packer.objection(sent))]
            self._part(changes)
        return changes

    def _part(self, changes: Changes) -> None:
        walker, blocked = Walker(self.namespace, into_classes=True), {id(obj) for obj, _ in changes.obstacles}
        numbers = walker.reaching(self.ledger.objects.items(), blocked)
        changes.parted = {id(self.ledger.objects[number]): number for number in numbers}
        changes.ledger.forget(numbers)
        changes.patches = [patch for patch in changes.patches if id(patch.target) not in changes.parted]
        changes.stuck = [obj for obj in changes.stuck if id(obj) not in changes.parted]

    def refresh_copies(self, *, may_use_devices: bool = True) -> None:
        """Bring the dense copies of thin slices up to date, so that their changes show."""
        for block in self.ledger.blocks.values():
            if block.copy_of and (may_use_devices or not block.device):
                original, dense = block.copy_of
                dense.assign(original)

    def dropped_by(self, changes: Changes) -> dict[str, list[int]]:
        """List the objects and blocks that the other side is to forget, once it has made the changes."""
        gone = self.ledger.objects.keys() - changes.ledger.objects.keys()
        return {"objects": [*self.forgotten, *gone], "blocks": list(self.forgotten_blocks)}

    def note_sent(self, packer: Packer, writes: dict[int, list[Piece]]) -> None:
        """Call it when the packer has finished. There are no snapshots then, until `settle`."""
        # A span is pickled as a mere number, so the other side has no object for it.
        ledger = packer.ledger
        ledger.forget(
            [number for number in ledger.since(self.ledger) if issubclass(type(ledger.objects[number]), Span)]
        )
        new = packer.ledger.blocks.keys() - self.ledger.blocks.keys()
        self._take_over(packer.ledger, {number: [] for number in new} | writes)
        self.ledger.next_part, self.ledger.next_block = packer.ledger.next_part, packer.ledger.next_block
        self.tracker, self.forgotten, self.forgotten_blocks = None, [], []

    # Receiving.

    def unsent(self) -> Tracker | None:
        """Call it before receiving, and give the result to `settle`: the changes that this side has yet to send."""
        outdated, self.tracker = self.tracker.outdated() if self.tracker else None, None
        return outdated

    def note_received(self, ledger: Ledger, writes: dict[int, list[Piece]], dropped: dict[str, list[int]]) -> None:
        """`ledger` is that of the unpacker, whose changes have been made."""
        self._take_over(ledger, writes)
        self.forget(dropped["objects"], dropped["blocks"])

    def _take_over(self, ledger: Ledger, writes: dict[int, list[Piece]]) -> None:
        """The tables are shared, so that no earlier ledger keeps objects alive."""
        own = self.ledger
        own.objects, own.numbers, own.blocks = ledger.objects, ledger.numbers, ledger.blocks
        own.blocks.update({number: own.blocks[number].after(writes[number]) for number in writes.keys() & own.blocks})

    def forget(self, objects: Sequence[int], blocks: Sequence[int] = ()) -> None:
        self.ledger.forget(objects)
        for number in blocks:
            self.ledger.blocks.pop(number, None)

    def substitute(self, old: Any, new: Any) -> None:
        """Let `new` be this side's object for the number under which `old` has arrived."""
        if old is not new and id(old) in self.ledger.numbers:
            number = self.ledger.numbers.pop(id(old))
            self.ledger.objects[number] = new
            self.ledger.numbers.setdefault(id(new), number)

    def collect(self, has_unsent_writes: Callable[[list[int]], bool] | None = None) -> None:
        """Let go of what nothing else here holds. Only while no package is on its way to this side."""
        ledger = self.ledger
        dead = garbage.unreferenced(ledger, self.suspects, self.namespace)
        objects = [number for number, obj in ledger.objects.items() if id(obj) in dead] if dead else []
        dying = [number for number, block in ledger.blocks.items() if dead.issuperset(map(id, block.users))]
        if has_unsent_writes and dying and has_unsent_writes(dying):
            return
        for block in ledger.blocks.values() if dead else ():
            block.users[:] = [user for user in block.users if id(user) not in dead]
        blocks = [number for number, block in ledger.blocks.items() if not (block.users and block.intact)]
        self.forget(objects, blocks)
        self.forgotten += objects
        self.forgotten_blocks += blocks

    def settle(self, unsent: Tracker | None = None) -> None:
        """Take the snapshots from which the next changes are found."""
        objects = list(map(self.ledger.objects.__getitem__, self.ledger.numbers.values()))
        code = of_classes(objects, lambda cls: issubclass(cls, (FunctionType, type)))
        definitions = list(filterfalse(is_importable, code))
        self.tracker = Tracker(self.namespace, self.ledger, definitions, is_reply=self.is_session)
        if unsent:
            self.tracker.go_back_to(unsent)


def changed_memory(ledger: Ledger, store: Store) -> dict[int, list[Piece]]:
    """Store the chunks that differ from what the other side has, and return them by block."""
    writes = {number: block.save_changes(store) for number, block in ledger.blocks.items() if block.intact}
    return {number: pieces for number, pieces in writes.items() if pieces}
