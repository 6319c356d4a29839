"""A *deal*: one dealer, its lanes, and the trials that it has been given. To a backend, each worker is one long job."""

import json
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from ... import console
from ...backends import backend_of, covers, environment
from ...errors import JobNotFoundError, TrainerError
from ...jobs import home
from ...jobs.diagnostics import catching_faults
from ...jobs.folder import JobFolder
from ...runtime.folder import disk
from ...runtime.folder.layout import Entry, write_atomically
from ...runtime.folder.state import State
from ...runtime.protocol.messages import Typed
from ...runtime.protocol.wire import Message
from ...runtime.status import Status
from ...runtime.sweep import requests
from .. import connections

_DIALLING_S = 10


@dataclass
class Terms:
    """`deal.json`."""

    sweep: str
    """The sweep's name."""
    group: str
    """The deals that were made together have this in common, and can take each other's trials."""
    lanes: int
    """How many trials may run at a time."""
    lane_options: dict[str, Any]


class Deal(JobFolder):
    """The dealer's folder. The process that holds its lock is sending it, or watching it."""

    terms_file = Entry("deal.json")
    trial_list = Entry("trials.txt")
    """Has a line with the name and id of each trial that was ever given to it."""
    sent = Entry("sent")
    """Exists once the dealer has all that it needs, and lanes have been started."""
    closed = Entry("closed")
    """Exists once it is being removed, so that it is given no more trials."""
    no_dealer = Entry("no-dealer")
    """Exists if a dealer is of no use on this backend, and says why. Whoever watches then launches each trial."""

    @cached_property
    def terms(self) -> Terms:
        terms: Terms = self._load(self.terms_file.name, Terms)
        return terms

    def lanes(self) -> list[JobFolder]:
        return [JobFolder(path.parent) for path in self.path.glob("lanes/*/job.json")]

    def take(self, trials: list[JobFolder]) -> None:
        """Make those trials this deal's. Its dealer hears of them from whoever sends or watches it."""
        with self.trial_list.open("a") as lines:
            lines.writelines(f"{trial.name} {trial.record.id}\n" for trial in trials)
        for trial in trials:
            write_atomically(trial.dealer, self.name.encode())
            trial.delivered.touch()

    def listed(self, *, last_first: bool = False) -> Iterator[JobFolder]:
        """Yield the trials that it was given and that have not been deleted."""
        lines = _text_of(self.trial_list).splitlines()
        for line in reversed(lines) if last_first else lines:
            with suppress(TrainerError):  # It has been deleted, or cannot be read.
                yield home.exactly(*line.split())

    def unfinished(self, *, last_first: bool = False) -> Iterator[JobFolder]:
        """Yield the trials that are still this deal's, and that still need it."""
        for trial in self.listed(last_first=last_first):
            with suppress(JobNotFoundError):  # It has just been deleted.
                if not (trial.state().status.is_final or trial.verdict.exists()) and self._has(trial):
                    yield trial

    def _has(self, trial: JobFolder) -> bool:
        return (deal := deal_of(trial)) is not None and deal.name == self.name

    def ask(self, request: Typed, body: bytes = b"") -> Message:
        """Send the dealer one request. Raises `OSError` or `TrainerError` if it is out of reach."""
        if not self.exists:
            raise ConnectionError("the sweep's instances have been removed")
        with connections.call(self) as channel:
            channel.send(request.encode(), body)
            return channel.receive()[0]

    def note_loss(self, lane: JobFolder, failure: str) -> None:
        """Keep what the backend has said of a lane's end, for the trial that was running there."""
        (self.path / f"loss-{lane.record.id}").write_text(failure)

    def loss_of(self, lane_id: str) -> str:
        return _text_of(self.path / f"loss-{lane_id}")

    def is_done(self, but: JobFolder | None = None) -> bool:
        """Tell whether no trial needs it any more, leaving aside one that is being removed."""
        return not any(not but or trial.path != but.path for trial in self.unfinished(last_first=True))

    def end_if_done(self, but: JobFolder | None = None) -> bool:
        """Remove it if it `is_done`, and return that. With `--keep-instances`, it waits for `delete`."""
        if not self.is_done(but):
            return False
        with changing():
            if not (self.exists and self.is_done(but)) or self._is_kept():
                return self.is_done(but)
            self.closed.touch()
        # Its watcher and its last trial's supervisor may both get here.
        with FileLock(removing := self.path.with_suffix(".removing")):
            if self.exists:
                self.remove_instances()
                environment.forget(self)
                shutil.rmtree(self.path, ignore_errors=True)
            removing.unlink(missing_ok=True)
        return True

    def _is_kept(self) -> bool:
        try:
            is_asked = self.terms.lane_options.get("keep_instances")
        except JobNotFoundError:  # Another process is removing it.
            return False
        return bool(is_asked) and any(not trial.deleting.exists() for trial in self.listed())

    def remove_instances(self) -> None:
        """Try to remove each of them, even if another cannot be."""
        with ExitStack() as removals:
            removals.callback(_remove_worker, self)
            for lane in self.lanes():
                removals.callback(remove_lane, lane)


def _text_of(path: Path) -> str:
    """Read a file of a deal, which may be removed at any moment."""
    try:
        return path.read_text()
    except FileNotFoundError:
        return ""


def remove_lane(lane: JobFolder) -> None:
    with suppress(JobNotFoundError):  # Another thread was first.
        _remove_worker(lane)
    shutil.rmtree(lane.path, ignore_errors=True)


def _remove_worker(folder: JobFolder) -> None:
    connections.close(folder)
    with catching_faults(folder):
        backend_of(folder).remove(folder)


def changing() -> FileLock:
    """Held while a deal is stored or closed, and while trials move from one to another."""
    return FileLock(home.private_folder("dealers") / "changing.lock", is_singleton=True)


def deal_of(trial: JobFolder) -> Deal | None:
    """Find the deal that a trial has been given to, which may since have been removed."""
    try:
        return Deal(home.home() / "dealers" / trial.dealer.read_text())
    except FileNotFoundError:
        return None


def all_deals() -> list[Deal]:
    """List them with their terms, which stay known if another thread removes a deal."""
    deals = []
    for path in (home.home() / "dealers").glob("*/job.json"):
        with suppress(JobNotFoundError):  # It is being removed.
            _ = (deal := Deal(path.parent)).terms
            deals.append(deal)
    return deals


def withdraw(trials: Iterable[JobFolder], status: Status, reason: str) -> None:
    """End those of the trials that have not begun, so that they never do. Raises if their dealer cannot be told."""
    by_deal: dict[Path, list[JobFolder]] = {}
    for trial in trials:
        if trial.queued.exists() and not trial.state().status.is_final and (deal := deal_of(trial)):
            by_deal.setdefault(deal.path, []).append(trial)
    for path, queued in by_deal.items():
        for trial in drop_waiting(Deal(path), queued):
            end_unbegun(trial, status, reason)
        for trial in queued:
            disk.remove_file(trial.queued)
        Deal(path).end_if_done()


def drop_waiting(deal: Deal, trials: list[JobFolder]) -> list[JobFolder]:
    """Have the dealer forget those of the trials that wait, and return them."""
    deadline = time.monotonic() + _DIALLING_S
    while deal.sent.exists() and not deal.no_dealer.exists():
        try:
            begun = deal.ask(requests.DropTrials([each.record.id for each in trials], only_waiting=True))["begun"]
            return [trial for trial in trials if trial.record.id not in begun]
        except (OSError, TrainerError) as error:
            if time.monotonic() > deadline:
                raise TrainerError(
                    f"The instances of sweep {deal.terms.sweep} cannot be reached, so it may still run: {error}"
                ) from None
        time.sleep(0.2)
    return trials


def end_unbegun(trial: JobFolder, status: Status, reason: str) -> None:
    """Write the final state of a trial that no worker has, or will get."""
    with suppress(JobNotFoundError):  # It has just been deleted.
        if not trial.state().status.is_final:
            disk.save_state(trial.status, State(status, reason, ended=time.time()))


def remove_finished(backend: str | None) -> None:
    """Remove the deals of that backend, or of all, whose trials have ended with nobody watching."""
    if (top := home.home() / "dealers").exists():
        with changing():
            for path in top.glob("*/"):
                if not Deal(path).exists:  # It was never stored whole, or a late look has made its folder again.
                    shutil.rmtree(path, ignore_errors=True)
    for deal in all_deals():
        try:
            if covers(backend, deal.spec.backend) and not deal.is_locked():
                deal.end_if_done()
        except JobNotFoundError:
            continue
        except (OSError, TrainerError) as error:
            console.warn(f"The instances of sweep {deal.terms.sweep} stay. {error}")


def trials_request(trials: list[JobFolder], *, is_remote: bool) -> requests.AddTrials:
    """Describe trials to a dealer. It makes a remote one's plan from the first's, and the fields that differ."""

    def describe(trial: JobFolder) -> dict[str, Any]:
        if not is_remote:
            return {"id": trial.record.id, "folder": str(trial.path)}
        plan = json.loads(trial.plan.read_bytes())
        return {"id": trial.record.id, "plan": {key: plan[key] for key in ("name", "trial", "folder_in_notebook")}}

    return requests.AddTrials(list(map(describe, trials)))
