"""A dealer's trials, and how far each has come. They are kept on its disk, so that a new dealer can go on."""

import json
import os
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..folder import disk
from ..folder.layout import Layout, from_fields, load, load_if_there, save, write_atomically
from ..folder.plan import Plan
from ..folder.state import State
from ..notices import Notifier, tally_in
from ..protocol import transfer
from ..status import Status
from ..worker.lead import Lead


@dataclass
class Trial:
    id: str
    folder: str = ""
    """Its own, if the workers are on the notebook's machine."""
    plan: dict[str, Any] = field(default_factory=dict)
    """The fields in which its plan differs from the other trials'."""
    lane: str = ""
    """The lane that runs it, or that last did."""


class Trials:
    """Each trial is `waiting`, `running` or `ended`, until it is dropped. The caller sees to locking."""

    def __init__(self, dealer: Layout) -> None:
        self._dealer, self._log, self._plan = dealer, dealer.path / "trials.jsonl", dealer.path / "trials-plan.json"
        self.waiting: dict[str, Trial] = {}
        self.running: dict[str, Trial] = {}
        self.ended: dict[str, Trial] = {}
        self.known: set[str] = set()
        self.begun: list[str] = []
        (dealer.path / "jobs").mkdir(exist_ok=True)
        for line in self._log.read_text().splitlines() if self._log.exists() else ():
            with suppress(ValueError, KeyError):  # The machine went down in mid-line.
                self._apply(**json.loads(line))
        for trial in list(self.running.values()):
            self.settle(trial)

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running) + len(self.ended)

    def _record(self, **change: Any) -> None:
        self._apply(**change)
        with suppress(OSError), self._log.open("a") as log:  # On a full disk, this dealer at least goes on.
            log.write(json.dumps(change) + "\n")

    def _apply(self, does: str, id: str = "", lane: str = "", trials: Any = ()) -> None:
        if does == "add":
            self.waiting |= {each["id"]: from_fields(each, Trial) for each in trials}
            self.known |= self.waiting.keys()
        elif does == "begin":
            self.running[id] = replace(self.waiting.pop(id), lane=lane)
            self.begun.append(id)
        elif does == "retry":
            self.waiting = {id: self.running.pop(id)} | self.waiting
        elif does == "end":
            self.ended[id] = self.running.pop(id)
        else:
            for each in (self.waiting, self.running, self.ended):
                each.pop(id, None)

    def add(self, trials: list[dict[str, Any]], plan: bytes) -> None:
        if new := [each for each in trials if each["id"] not in self.known]:
            write_atomically(self._plan, plan)
            self._record(does="add", trials=new)

    def layout_of(self, trial: Trial) -> Layout:
        return Layout(Path(trial.folder) if trial.folder else self._dealer.path / "jobs" / trial.id)

    def take(self, lane: str) -> Trial | None:
        """Give that lane the next trial, if one waits."""
        while trial := next(iter(self.waiting.values()), None):
            if not _has_been_deleted(trial):
                self._record(does="begin", id=trial.id, lane=lane)
                return self.running[trial.id]
            self.drop(trial)
        return None

    def lay_out(self, trial: Trial) -> Layout:
        """Give a remote trial a folder with the payload, unless an earlier attempt has."""
        layout = self.layout_of(trial)
        if not layout.plan.exists():
            disk.remove_tree(layout.path)
            layout.path.mkdir()
            layout.link_from(self._dealer, set(transfer.names_in(self._dealer.path)) - {layout.plan.name})
            save(layout.plan, replace(load(self._plan, Plan), **trial.plan))
        return layout

    def settle(self, trial: Trial, *, is_handed_in: bool = False, problem: str = "") -> None:
        """Decide on a trial that its lane is done with, or has lost: it has ended, or waits for another attempt."""
        if self.running.get(trial.id) is not trial:  # That has been done, or it has been dropped.
            is_kept = any(trial.id in each for each in (self.waiting, self.running, self.ended))
            return None if is_kept else self.drop(trial)
        layout, goes_on = self.layout_of(trial), False
        with suppress(OSError):  # It has been deleted, or the disk is full.
            state = load_if_there(layout.status, State) or State()
            if not (trial.folder or is_handed_in or state.status.is_final):
                state = _note_loss(self.lay_out(trial), state, problem)
            if not state.status.is_final:
                notifier = Notifier(layout, partial(tally_in, self._dealer.path))
                with closing(Lead(layout, load(layout.plan, Plan), notifier)) as lead:
                    goes_on = lead.take_over(may_retry=True)
        return self._record(does="retry" if goes_on else "drop" if trial.folder else "end", id=trial.id)

    def drop(self, trial: Trial) -> None:
        self._record(does="drop", id=trial.id)
        if not trial.folder:
            with suppress(OSError):  # A lane is still writing there, and it is removed again once that is done.
                disk.remove_tree(self.layout_of(trial).path)


def _has_been_deleted(trial: Trial) -> bool:
    """Tell whether a local trial's folder is gone, or is now another job's."""
    with suppress(FileNotFoundError):  # It is gone.
        return bool(trial.folder) and trial.id not in Path(trial.folder, "job.json").read_text()
    return True


def _note_loss(layout: Layout, before: State, problem: str) -> State:
    """Make the copy of a lost trial look like the folder of a dead lead that has left only its checkpoints."""
    for outdated in (layout.journal, layout.results, layout.error, *layout.returned_archives.values()):
        outdated.unlink(missing_ok=True)
    state = State(Status.RUNNING, started=time.time(), attempt=before.attempt, lead=os.urandom(8).hex())
    if problem:
        state = replace(state, status=Status.FAILED, reason=problem, ended=time.time())
    save(layout.status, state)
    layout.delivered.touch()
    return state
