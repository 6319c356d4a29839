"""Packs a session's cell, with only what the session lacks or the notebook has changed."""

import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, cast

from ... import console
from ...jobs.folder import JobFolder
from ...options.spec import JobSpec
from ...runtime.folder.layout import Layout
from ...runtime.imports import loaded
from ...runtime.libraries import state
from ...runtime.session.counterparts import CONTENTS, PackerForRanks, is_of_the_session
from ...runtime.session.saving import SHARED
from ...runtime.session.shared import FIRST_OF_THE_SESSION, Changes, changed_memory
from ...runtime.variables import own_modules
from ...runtime.variables.inputs import Needs
from ...runtime.variables.ledger import Ledger
from ...runtime.variables.memory import Atlas, Piece, Span
from ...runtime.variables.packing import Packer
from ...runtime.variables.patches import in_brief
from ...runtime.variables.references import Walker
from ...runtime.variables.reply import PATCHES
from ...runtime.variables.store import Store
from ...runtime.variables.successors import SUCCESSORS
from ..files.sent_files import SentFiles
from ..inputs import autoreload, history
from ..inputs.payload import Payload
from ..inputs.source import Source
from ..spread.sending import sent_beside
from . import reach
from .placeholder import placeholders
from .replica import STALE, Pending, Replica


@dataclass
class Restoration:
    """What a new session is to take over from one that has ended."""

    saved: Layout
    names: list[str]
    shared: Ledger
    """The objects and memory that the notebook had in common with that one, by their numbers there."""

    def places_in(self, ledger: Ledger) -> list[tuple[int, int, int]]:
        """Return each old block's number, the number of the block that now has its bytes, and their offset there."""
        atlas, old = Atlas(ledger.blocks), self.shared.blocks
        places = {number: atlas.find(cast(Span, old[number])) for number in old if old[number].intact}
        return [(number, place.block, place.offset) for number, place in places.items() if place]


class SessionPayload(Payload):
    """It is first packed as for a job, and `write` then packs only what the session lacks.

    The second pickle stops at each object that the session has, so only the first meets all functions, libraries and
    files that the cell can reach. Neither copies the memory of arrays.
    """

    def __init__(
        self, source: Source, replica: Replica, spec: JobSpec, restoration: Restoration | None, *, is_portable: bool
    ) -> None:
        self._replica, self._has_ranks, self._is_awaited = replica, spec.world_size > 1, not spec.background
        self._restoration, self._session = restoration, replica.session.path
        self.spared: set[str] = set()
        """The variables that the session is not to delete, although their names have moved on in the notebook."""
        self._files = replica.agreed.files
        super().__init__(source, replica.namespace, spec.inputs, is_portable=is_portable, spec=spec)

    def _there_already(self) -> set[str]:
        yielded = {
            name for name, value in self._replica.agreed.yielded.items() if self.namespace.get(name, STALE) is value
        }
        return yielded | placeholders(self.namespace).keys()

    def _widen(self, needs: Needs) -> None:
        """Add the variables that the functions in a kept value may read."""
        if placeholders(self.namespace) and reach.kept_within_reach([*needs.certain, *needs.possible], self.namespace):
            needs.possible += sorted(self._replica.later_reads - {*needs.certain})
            needs.imports |= self._replica.imports

    def _jobs_names(self) -> Collection[str]:
        bound = self._replica.agreed.shared.bound
        return {*self.sent, *(name for name, value in bound.items() if self.namespace.get(name, STALE) is value)}

    def _may_free(self, ledger: Ledger) -> bool:
        """Free nothing for a queued cell, which may name any shared object, or where ranks must agree on those."""
        return self._is_awaited and not self._has_ranks and super()._may_free(ledger)

    def _arrives_from_notebook(self, obj: Any) -> bool:
        number = self._replica.agreed.shared.ledger.numbers.get(id(obj), 0)
        return not is_of_the_session(number) and super()._arrives_from_notebook(obj)

    def leave_out_held(self, sent: SentFiles, removed: list[str]) -> None:
        """Send only the files that the session does not have yet. It is about to delete those `removed`."""
        held = dict(self._files.get(sent.here, {}))
        for name in removed:
            held.pop(name, None)
        self._files = self._files | {sent.here: sent.leave_out(held)}

    def write(self, layout: Layout, store: Store) -> int:
        """Nothing counts as sent before `note_sent`."""
        agreed, shared = self._replica.agreed, self._replica.agreed.shared
        self._replica.note_rebound()
        self._reloads = autoreload.for_session()
        shared.refresh_copies()
        self._writes = changed_memory(shared.ledger, store)
        self._packer, changes = shared.pack(self._new_packer, self._fill)
        self._warn_of(changes)
        self._settings = state.capture(history.of(self.namespace).text)
        extras = {"ambient": state.news(agreed.settings, self._settings), "writes": self._writes}
        package = self._finish(self._packer, store, restored=self._restore_into(store), **extras)
        self._id = os.urandom(8).hex()
        package.about["present"] = [*self.sent, *self._there_already()]
        package.about["session"] = {
            "id": self._id,
            "follows": agreed.last_package,
            "own": [] if agreed.last_package else list(self.namespace.keys() - self._there_already()),
            "names": list(self._news),
            "deleted": self._deleted,
            "dropped": shared.dropped_by(changes),
            "ways": agreed.ways,
            "reloads": self._reloads,
            "restored_blocks": self._restoration.places_in(self._packer.ledger) if self._restoration else [],
            "may_be_followed": not self._is_awaited,
        }
        return self._store(package, layout)

    def _new_packer(self, ledger: Ledger) -> Packer:
        kind = PackerForRanks if self._has_ranks else Packer
        return kind(self.namespace, ledger, is_portable=self.packer.is_portable)

    def _fill(self, packer: Packer, changes: Changes) -> None:
        bound = self._replica.agreed.shared.bound
        outdated = {
            name: value
            for name, value in bound.items()
            if value is STALE or id(value) in changes.replaced or id(value) in changes.parted
        }
        values = {
            name: own_modules.current(name, value, may_be_deleted=True)
            for name, value in bound.items()
            if own_modules.is_state(name)
        }
        values = {name: value for name, value in values.items() if not packer.objection(value)}
        values |= {
            name: value for name, value in self.values.items() if not (self.spread and name in self.spread.values)
        }
        # A module that is run again forgets what the session had been sent of its state.
        runs = self._reloads["runs"].items() - self._replica.agreed.runs.items()
        forgotten = tuple(own_modules.variable_for(module, "") for module, _ in runs)
        self._news = {
            name: value
            for name, value in values.items()
            if name in outdated
            or bound.get(name, STALE) is not value
            or (name in self.values and name.startswith(forgotten))
        }
        self._deleted = [name for name in outdated if name not in self._news and name not in self.spared]
        if changes.patches:
            packer.add(PATCHES, in_brief(changes.patches))
        if self._has_ranks and (contents := _contents(changes.ledger, self._writes)):
            packer.add(CONTENTS, contents)
        if changes.replaced and self._replica.session.about.kept:
            earlier = self._replica.agreed.shared.ledger
            anew = {n: earlier.objects[n] for key in changes.replaced if (n := earlier.numbers.get(key)) is not None}
            packer.add(SUCCESSORS, {number: obj for number, obj in anew.items() if not packer.objection(obj)})
        if self._restoration:
            shared = self._restoration.shared.objects
            is_whole = not packer.objection(shared)
            packer.add(SHARED, {number: obj for number, obj in shared.items() if is_whole or not packer.objection(obj)})
        for name, value in self._news.items():
            packer.add(name, value)

    def _warn_of(self, changes: Changes) -> None:
        """Warn of changes that cannot be sent, as a kept value may hold the changed object."""
        if not placeholders(self.namespace):
            return
        walker = Walker(self.namespace, into_classes=True)
        variables = {name: self.namespace[name] for name in self._replica.agreed.shared.bound if name in self.namespace}
        reasons = [(obj, error.explain("it", obj, self.namespace)) for obj, error in changes.obstacles]
        for obj, reason in reasons[:5]:
            if path := walker.locate(variables, obj):
                console.warn(
                    f"A kept value that holds {path} does not see the notebook's change to that, as {reason}. "
                    "Make the change in a cell of the session."
                )

    def _restore_into(self, store: Store) -> Any:
        if not self._restoration:
            return None
        saved, names = self._restoration.saved, self._restoration.names
        for chunk in saved.data.glob("*"):
            if not store.adopt(chunk, chunk.stat().st_size):
                store.put_chunk(memoryview(chunk.read_bytes()))
        return store.put(saved.results.read_bytes()), names

    def note_sent(self, folder: JobFolder) -> None:
        replica, before = self._replica, self._replica.agreed
        replica.pending.append(
            Pending(folder, before.copy(), dict(self.namespace), sent_beside.pop(self._packer.ledger, None))
        )
        before.shared.note_sent(self._packer, self._writes)
        before.shared.bind(self._news, self._deleted)
        replica.displaced.difference_update(self._news, self._deleted)
        replica.agreed = replace(
            before,
            last_package=self._id,
            settings=self._settings,
            ways=[],
            runs=self._reloads["runs"],
            files=self._files,
        )
        replica.later_reads |= (
            reach.read_later(self.source.tree) | self.needs.of_helpers | reach.read_by_text(self.needs)
        )
        replica.imports |= (self.packer.modules | self.needs.imports) & own_modules.imported().keys()
        # So that this keeps no object of the ledger alive.
        self.packer = self._packer = Packer({})
        self.values, self._news, self._restoration, self._module_state.sent = {}, {}, None, {}
        self.spread = None


def _contents(ledger: Ledger, writes: dict[int, list[Piece]]) -> list[tuple[Any, Any]]:
    """Copy the changed arrays that the session has made. Each rank has its own memory for those, so they go whole."""
    users = [user for number in writes if number >= FIRST_OF_THE_SESSION for user in ledger.blocks[number].users]
    tensors = [(user, user.detach().clone()) for user in users if isinstance(user, loaded("torch.Tensor"))]
    return tensors + [(user, user.copy()) for user in users if isinstance(user, loaded("numpy.ndarray"))]
