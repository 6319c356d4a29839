"""Finds which of the objects that a job received have changed."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence
from copy import copy
from itertools import chain, islice
from operator import is_
from typing import Any

from .bulk import CONTAINERS, RUN, without_collecting
from .ledger import Batch, Ledger
from .patches import Patch
from .snapshots import Attributes, CannotPatchError, Fingerprints, Members, Pickled, Snapshot, snapshot_type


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

    def snapshots(self) -> Iterator[Members]:
        members, values = iter(self._members), iter(self._values)
        for target, length in zip(self.targets, self._lengths, strict=True):
            snapshot = Members.__new__(Members)
            snapshot.target = target
            snapshot.before = [*islice(members, length), *islice(values, length if type(target) is dict else 0)]
            yield snapshot


class RunOfBatch(_Many):
    """A run of one batch's containers, which are let go of all together or not at all."""

    batch: Batch


class Tracker:
    """Takes a snapshot of every object in the ledger when it is made."""

    @without_collecting()
    def __init__(
        self, namespace: dict[str, Any], ledger: Ledger, definitions: list[Any], *, is_reply: bool = True
    ) -> None:
        self._namespace, self._ledger, self._is_reply = namespace, ledger, is_reply
        prints = Fingerprints(namespace, ledger, is_reply)
        self._snapshots: list[Snapshot | _Many] = [Attributes(definition, prints) for definition in definitions]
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
                kinds = map(snapshot_type, classes)
                self._snapshots += [kind(obj, prints) for obj, kind in zip(run, kinds, strict=True) if kind]

    def _each(self, *, may_skip_unchanged: bool = False) -> Iterator[Snapshot]:
        for entry in self._snapshots:
            if not isinstance(entry, _Many):
                yield entry
            elif not (may_skip_unchanged and entry.is_unchanged()):
                yield from entry.snapshots()

    def forget(self, dead: set[int], batches: list[Batch]) -> None:
        """Stop holding the objects with those ids, and those of the batches."""
        kept: list[Snapshot | _Many] = []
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
        tracker = copy(self)
        tracker._ledger = ledger
        return tracker

    def outdated(self) -> Tracker:
        """Return a tracker with only the snapshots of the objects that have changed."""
        patches, _, replaced = self.on(self._ledger.copy()).changes()
        tracker, changed = self.on(Ledger()), replaced | {id(patch.target) for patch in patches}
        tracker._snapshots = [
            each for each in self._each(may_skip_unchanged=not replaced) if id(each.target) in changed
        ]
        return tracker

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
            if isinstance(each, Pickled) and not lost.isdisjoint(map(id, gc.get_referents(each.target))):
                each.before = (each.before[0], "", *each.before[2:])

    def unseen(self) -> list[tuple[Any, str]]:
        """Return the objects whose changes cannot be seen, each with the reason."""
        prints = Fingerprints(self._namespace, self._ledger, self._is_reply)
        pickled = (each for each in self._snapshots if isinstance(each, Pickled))
        return [(each.target, reason) for each in pickled if (reason := each.unseen(prints))]

    @without_collecting()
    def changes(self, anew: Sequence[Any] = ()) -> tuple[list[Patch], list[Any], set[int]]:
        """Return the patches, the objects that changed but cannot be patched, and the ids of all that are replaced.

        An object that cannot be patched leaves the ledger and so travels as a new one. Whatever held it
        is patched to hold the new one, or is replaced in turn. So is each of `anew`.
        """
        ledger = self._ledger
        prints = Fingerprints(self._namespace, ledger, self._is_reply)
        replaced = set(map(id, anew))
        ledger.forget([ledger.numbers[key] for key in replaced & ledger.numbers.keys()])
        causes: list[Any] = []
        while True:
            patches, stuck = [], []
            for snapshot in self._each(may_skip_unchanged=not replaced):
                try:
                    if id(snapshot.target) not in replaced and (patch := snapshot.patch(prints, replaced)):
                        patches.append(patch)
                except CannotPatchError:
                    stuck.append(snapshot.target)
            if not stuck:
                return patches, causes, replaced
            causes = causes or stuck
            replaced.update(map(id, stuck))
            ledger.forget([number for obj in stuck if (number := ledger.number_of(obj)) is not None])
