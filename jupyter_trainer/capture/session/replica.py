"""Records what this notebook has in common with one session, and the jobs that are on their way between them."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...jobs.folder import JobFolder
from ...jobs.sessions import SessionFolder
from ...runtime.libraries import state
from ...runtime.session.counterparts import Way
from ...runtime.session.saving import SavedValues
from ...runtime.session.shared import Shared
from ...runtime.variables import own_modules
from ...runtime.variables.memory import Block
from ...runtime.variables.packing import Packer, UnsendableError
from ...runtime.variables.references import Walker
from ...runtime.variables.store import Store
from ..inputs.chunk_names import name_of
from ..results.variables import Results
from ..spread.sending import Sent
from .placeholder import Kept, placeholders

STALE = object()
"""Bound to a name for which the session has another value than the notebook."""
_WORTH_RELEASING = 1 << 20


@dataclass
class Agreement:
    """What both sides took to be so when they last heard of each other."""

    shared: Shared
    last_package: str = ""
    settings: state.States = field(default_factory=dict)
    ways: list[Way] = field(default_factory=list)
    """For the session's other ranks, who have yet to hear of them."""
    runs: dict[str, str] = field(default_factory=dict)
    """Those of `Reloads`."""
    files: dict[Path, dict[str, Any]] = field(default_factory=dict)
    """For each folder of the notebook, the stamps of the files that a remote session has been sent."""
    yielded: dict[str, Any] = field(default_factory=dict)
    """After a cut, the variables that the notebook has left as they were, so that the session's hold."""

    def copy(self) -> Agreement:
        return replace(self, shared=self.shared.copy())


@dataclass
class Pending:
    """A job whose reply has not been taken in."""

    folder: JobFolder
    before: Agreement | None
    """To go back to if the job never begins."""
    variables: dict[str, Any]
    """The notebook's, when it was sent."""
    parts: Sent | None = None
    """What it has scattered, and is to gather."""


@dataclass
class WholeCopy:
    """A sharded value that has been fetched whole."""

    value: Any
    placeholder: Kept
    blocks: list[Block]
    """Its memory, as it was when it came."""


class Replica:
    def __init__(self, namespace: dict[str, Any], session: SessionFolder) -> None:
        self.namespace, self.session = namespace, session
        self.id = os.urandom(8).hex()
        self.agreed = Agreement(Shared(namespace, is_session=False))
        self.pending: list[Pending] = []
        self.later_reads: set[str] = set()
        """The globals that a function in a kept value may read."""
        self.imports: set[str] = set()
        """Likewise, the modules that it may use."""
        self.copies: dict[str, WholeCopy] = {}
        self.displaced: set[str] = set()
        """The kept values whose names another session has taken. Fetching from this one, or ending it, spares them."""
        self.arrived: dict[Path, Results] = {}
        """For each job whose reply has been taken unasked, what `pull` and `attach` are to show of it."""
        self.has_kept = False
        self.predecessor: SessionFolder | None = None
        """An ended session of the same name, to be removed once this one has its values."""
        self.saved: SavedValues | None = None

    def note_copy(self, name: str, value: Any, placeholder: Kept) -> None:
        packer = Packer(self.namespace)
        with suppress(UnsendableError):  # A change to it then goes unseen, as the user has been told.
            packer.add(name, value)
        packer.finish(self._nowhere)
        self.copies[name] = WholeCopy(value, placeholder, list(packer.ledger.blocks.values()))

    def put_copies_away(self) -> dict[str, Any]:
        """The session is about to go on with its shards. Returns the copies whose weights the notebook has changed."""
        changed = {}
        for name, copy in self.copies.items():
            if self.namespace.get(name) is copy.value:
                self.namespace[name] = self.agreed.shared.bound[name] = copy.placeholder
                if any(map(self._is_written, copy.blocks)):
                    changed[name] = copy.value
        self.copies.clear()
        return changed

    def reset(self, *, is_session_newer: bool) -> None:
        """Begin anew, as if the notebook had only just met the session."""
        yielded = self._untouched() if is_session_newer else {}
        self.agreed, self.pending = Agreement(Shared(self.namespace, is_session=False), yielded=yielded), []

    def _untouched(self) -> dict[str, Any]:
        shared = self.agreed.shared
        same = {name: value for name, value in shared.bound.items() if self.namespace.get(name, STALE) is value}
        changed = {id(obj) for obj in unsent.targets} if (unsent := shared.unsent()) else set()
        changed |= {
            id(user) for number in self._written(shared.ledger.blocks) for user in shared.ledger.blocks[number].users
        }
        touched = Walker(self.namespace, into_classes=True).reaching(same.items(), changed) if changed else []
        return self.agreed.yielded | {
            name: value for name, value in same.items() if name not in touched and value is not STALE
        }

    def _written(self, numbers: Iterable[int]) -> list[int]:
        """Return those of the numbered blocks that the notebook has written to."""
        return [number for number in numbers if self._is_written(self.agreed.shared.ledger.blocks[number])]

    def _is_written(self, block: Block) -> bool:
        return block.intact and bool(block.save_changes(self._nowhere))

    @property
    def _nowhere(self) -> Store:
        """This store hashes chunks and writes none."""
        return Store(self.session.path / "nowhere", name_of=name_of, write=lambda path, data: None)

    def has_unsent_changes(self) -> bool:
        shared = self.agreed.shared
        shared.refresh_copies()
        return bool((shared.tracker and shared.tracker.outdated().targets) or self._written(shared.ledger.blocks))

    def note_assigned(self, names: Iterable[str]) -> None:
        """Have a plain cell's scalars sent again. Rank 0 may have the very same value, and other ranks another."""
        shared = self.agreed.shared
        shared.bind({name: STALE for name in names if type(shared.bound.get(name)) in (int, bool, str)})

    def note_rebound(self) -> None:
        """Let go of the values whose names have moved on."""
        shared = self.agreed.shared
        moved = [name for name, value in shared.bound.items() if self.namespace.get(name, STALE) is not value]
        shared.bind({name: STALE for name in moved if not own_modules.is_state(name)})

    def collect(self) -> None:
        """Have the ledger keep nothing alive, unless the session has yet to hear what was written to it."""
        if not self.pending:
            self.agreed.shared.collect(lambda numbers: bool(self._written(numbers)))

    def release(self) -> None:
        """After a plain cell, so that `del` frees a large value that the session has too."""
        self.note_rebound()
        shared = self.agreed.shared
        is_large = shared.suspects and sum(block.size for block in shared.ledger.blocks.values()) > _WORTH_RELEASING
        if is_large and not self.pending:
            unsent = shared.unsent()
            self.collect()
            shared.settle(unsent)


_replicas: dict[Path, Replica] = {}


def keep(replica: Replica) -> None:
    _replicas[replica.session.path] = replica


def existing(folder: Path) -> Replica | None:
    return _replicas.get(folder)


def all_replicas() -> list[Replica]:
    return list(_replicas.values())


def note_displaced(names: Iterable[str], by: Path, namespace: dict[str, Any]) -> None:
    """Call it before the session in the folder `by` binds those names."""
    others = {name: where for name, where in placeholders(namespace).items() if where.folder != by}
    for name in others.keys() & names:
        if replica := _replicas.get(others[name].folder):
            replica.displaced.add(name)


def forget(folder: Path) -> None:
    _replicas.pop(folder, None)
