"""The thread that watches one deal, in whichever process holds its lock. The sweep goes on without it.

It has the trials that have begun supervised, replaces lost lanes, and moves the trials of a host that is lost.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from filelock import BaseFileLock, Timeout

from ... import console, interrupts
from ...backends import Observation, backend_of, environment
from ...errors import JobNotFoundError, TrainerError
from ...jobs import diagnostics
from ...jobs.folder import JobFolder
from ...runtime.folder import disk
from ...runtime.folder.layout import from_fields, save
from ...runtime.folder.state import State
from ...runtime.status import Status
from ...runtime.sweep import requests
from .. import connections, releases
from ..decide import OUT_OF_TOUCH, QUIET_S
from ..phase import EndRequest
from . import moving, sending
from .deal import Deal, drop_waiting, end_unbegun
from .lanes import Lanes

_FIRST_LOOK_S, _ROUND_S, _SHORTEST_ROUND_S = 10, 1, 0.05
_LOST_AFTER_S = 20
"""For how long one host of a pool must be out of reach, while another answers, before its trials move."""
_MOST_DEALERS = 3
_log = logging.getLogger(__name__)
_watchers: dict[str, "Watcher"] = {}


@dataclass(frozen=True)
class Supervising:
    """What a watcher needs of `supervision`, which starts it."""

    look: Callable[[JobFolder], object]
    launch: Callable[[JobFolder, dict[str, str]], None]
    end: Callable[[JobFolder, EndRequest], None]


def watch(deal: Deal, supervising: Supervising, lock: BaseFileLock | None = None) -> None:
    """Watch the deal unless someone does, and wait a moment for the first news. The sender passes its `lock` on."""
    if not (watcher := _watchers.get(str(deal.path))):
        with interrupts.held():
            if not (lock := lock or _lock_if_free(deal)):
                return
            watcher = _watchers[str(deal.path)] = Watcher(deal, supervising, lock)
            threading.Thread(target=watcher.run, name=f"sweep {deal.name}", daemon=True).start()
    watcher.has_looked.wait(max(0, watcher.began + _FIRST_LOOK_S - time.monotonic()))


def _lock_if_free(deal: Deal) -> BaseFileLock | None:
    with suppress(Timeout, OSError, JobNotFoundError):  # Another process has it, or this one may only read.
        if deal.exists and releases.is_ours(deal):
            (lock := deal.lock()).acquire()
            return lock
    return None


class Watcher:
    def __init__(self, deal: Deal, supervising: Supervising, lock: BaseFileLock) -> None:
        self._deal, self._supervising, self._lock = deal, supervising, lock
        self.began, self.has_looked = time.monotonic(), threading.Event()
        self._heard_at = self.began
        self._shown: State | None = None

    def run(self) -> None:
        try:
            with diagnostics.about(self._deal), console.collected():
                while self._deal.exists and self._step():
                    pass
        except environment.NotHereError as error:
            way = "Its sweep needs new instances. Look at it from a process that can start them, or stop and rerun it."
            self._show(f"{way} {error}", is_stuck=True)
        except Exception:
            if self._deal.exists:
                _log.exception("The watcher of a sweep has failed. The next look at a trial starts another.")
        finally:
            self._lock.release()
            self.has_looked.set()
            time.sleep(_ROUND_S)  # Another process may do better.
            del _watchers[str(self._deal.path)]

    def _step(self) -> bool:
        """Returns whether there is more to do."""
        deal = self._deal
        try:
            if deal.end_if_done():
                return False
            if deal.no_dealer.exists():
                self._launch_in_turn()
            elif not deal.sent.exists():
                self._send_anew()
            elif connections.is_live(deal) or self._is_up():
                self._follow()
        except environment.NotHereError:
            raise
        except sending.NoDealerError as error:
            give_up_dealer(deal, str(error))
        except (OSError, TrainerError) as error:
            self._bear(error)
        return True

    def _bear(self, error: Exception) -> None:
        silent_s = time.monotonic() - self._heard_at
        if not self._deal.exists or self._deal.is_done():
            # Its trials have moved, or have just ended. A host that comes back would run the former again.
            self.has_looked.set()
        elif silent_s > QUIET_S:
            self._show(f"{OUT_OF_TOUCH}: {error}", silent_s > self._deal.spec.start_timeout)
            if silent_s > _LOST_AFTER_S:
                self._move(lambda trials: trials)
        time.sleep(min(max(_SHORTEST_ROUND_S, silent_s / 10), 30))

    def _move(self, give_up: Callable[[list[JobFolder]], list[JobFolder]]) -> None:
        for other, lock in moving.move_trials(self._deal, give_up):
            watch(other, self._supervising, lock)

    def _show(self, reason: str = "", is_stuck: bool = False) -> None:
        """Say why the trials that wait do so, if it is not just for their turn."""
        if (state := State(reason=reason, is_stuck=is_stuck)) != self._shown:
            with suppress(OSError):  # The deal has been removed, or the disk is full.
                save(self._deal.status, state)
            self._shown = state
        self.has_looked.set()

    def _is_up(self) -> bool:
        """Look at the dealer. One that has ended is started again on its files, or else replaced."""
        deal, backend = self._deal, backend_of(self._deal)
        with diagnostics.catching_faults(deal):
            seen = backend.inspect(deal)
        if seen.is_up:
            return True
        self._heard_at = time.monotonic()
        if not seen.is_over:
            self._show(seen.failure or seen.waiting)
            time.sleep(_ROUND_S / 4)
        elif not deal.is_done():
            connections.close(deal)
            Lanes(deal).remove_all()
            with diagnostics.catching_faults(deal):
                is_revived = (seen.outcome or self._may_start_another()) and backend.revive(deal)
            if not is_revived:
                self._give_up_results(seen)
        return False

    def _may_start_another(self) -> bool:
        with self._deal.restarts.open("a") as tally:
            tally.write("|")
            return tally.tell() <= _MOST_DEALERS

    def _give_up_results(self, seen: Observation) -> None:
        """End the trials that are lost with their dealer, and have the others sent again."""
        deal = self._deal
        hold = "Nobody came for its results within its --hold, and they are lost. Raise --hold."
        reason = hold if seen.outcome else f"The instance that kept its sweep's results was lost. {seen.failure}"
        is_hopeless = bool(seen.outcome) or deal.restarts.stat().st_size > _MOST_DEALERS
        deal.sent.unlink()
        for trial in deal.unfinished():
            if is_hopeless or not (trial.queued.exists() or trial.spec.retries):
                self._fail(trial, reason)

    def _fail(self, trial: JobFolder, reason: str) -> None:
        if trial.queued.exists():
            end_unbegun(trial, Status.FAILED, reason)
        else:
            self._supervising.end(trial, EndRequest(Status.FAILED, reason))
            self._supervising.look(trial)

    def _send_anew(self) -> None:
        """Send a deal that has lost its dealer, or whose sender has ended too early."""
        deal = self._deal
        if all(trial.end_request.exists() for trial in deal.unfinished()):
            return time.sleep(_SHORTEST_ROUND_S)
        self._show("Starting its sweep's instances")
        environment.recall(deal)
        environment.check_place(deal, backend_of(deal))
        deal.remove_instances()
        try:
            sending.start_dealer(deal)
        except sending.NoDealerError as error:  # The earlier one may still be ending.
            raise TrainerError(str(error)) from None
        sending.send(deal)
        self._heard_at = time.monotonic()
        return None

    def _follow(self) -> None:
        """Take the dealer's news until its trials have ended, or the connection has."""
        deal, is_remote = self._deal, backend_of(self._deal).is_remote
        lanes, progress, offset, listed = Lanes(deal), requests.Progress(), 0, 0
        trials: dict[str, JobFolder] = {}
        unseen: deque[JobFolder] = deque()
        with connections.call(deal) as dealer:
            while not deal.is_done():
                if listed != (listed := deal.trial_list.stat().st_size):
                    trials = {trial.record.id: trial for trial in deal.unfinished()}
                    sending.tell_of(deal, list(trials.values()))
                dealer.send(requests.GetProgress(progress.version, offset, 0 if unseen else _ROUND_S).encode())
                progress = from_fields(dealer.receive()[0], requests.Progress)
                self._heard_at, offset = time.monotonic(), offset + len(progress.begun)
                for trial in (trials[each] for each in progress.begun if each in trials):
                    disk.remove_file(trial.queued)
                    unseen.extend([trial] if is_remote else [])
                if problem := lanes.mend(progress):
                    for trial in drop_waiting(deal, list(deal.unfinished())):
                        self._fail(trial, problem)
                elif lanes.has_been_stranded(_LOST_AFTER_S):
                    self._move(partial(drop_waiting, deal))
                self._show(lanes.why_none)
                while unseen and time.monotonic() - self._heard_at < _ROUND_S:
                    with suppress(JobNotFoundError):  # It has been deleted.
                        self._supervising.look(unseen.popleft())
                time.sleep(_SHORTEST_ROUND_S)

    def _launch_in_turn(self) -> None:
        """Without a dealer, launch the next trial as a job of its own, if there is room for it."""
        deal = self._deal
        self._show("Waiting for its turn. This sweep goes on only while a kernel or Jupyter's server is running")
        launched = [trial for trial in deal.listed() if not (trial.dealer.exists() or trial.state().status.is_final)]
        for trial in launched:
            self._supervising.look(trial)
        if len(launched) >= deal.terms.lanes or not (waiting := next(deal.unfinished(), None)):
            return time.sleep(_ROUND_S / 10)
        try:
            self._supervising.launch(waiting, environment.recall(deal))
        except environment.NotHereError:
            raise
        except (TrainerError, OSError) as error:
            if launched and waiting.spec.gpus:  # They may be free when another trial has ended.
                deal.take([waiting])
                time.sleep(_ROUND_S)
            else:
                end_unbegun(waiting, Status.FAILED, str(error))
        return None


def give_up_dealer(deal: Deal, why: str) -> None:
    """Have the deal's trials launched one by one from here on."""
    _log.info("Sweep %s goes on without a dealer: %s", deal.terms.sweep, why)
    deal.no_dealer.write_text(why)
    with suppress(OSError, TrainerError):  # They are removed with the deal.
        deal.remove_instances()
