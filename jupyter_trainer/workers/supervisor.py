"""The thread that takes one job from its launch to its end, by doing what `decide` says.

It runs in whichever process holds the folder's lock, and is the only writer of the job's state on this side. The end
of a stream never means the end of the job: only the lead's own word does, or the backend's that the lead is gone.

A mark is written before instances are made. Whoever finds it with the lock free knows that the launch was cut off, and
removes by the job's id what was made.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NoReturn

from filelock import BaseFileLock, Timeout

from .. import console
from ..backends import environment
from ..backends.base import Backend, Observation
from ..errors import JobNotFoundError, TrainerError
from ..jobs import diagnostics
from ..jobs.folder import JobFolder
from ..runtime.folder import disk, notebooks
from ..runtime.folder.journal import Journal
from ..runtime.folder.layout import load, save
from ..runtime.folder.plan import Plan
from ..runtime.folder.state import State
from ..runtime.retries import RetryPolicy
from ..runtime.status import Status
from . import choice, connections, releases
from .decide import Action, End, NewLead, StandAside, Step, Trouble, Wait, decide
from .facts import stored_facts, trouble_of
from .mirror import Mirror
from .phase import Phase, phase_of
from .stopwatches import Stopwatches

NOT_REMOVED = "The job's instances may still be there, and `clean` tries again to remove them."
_LOOK_AGAIN_S = 1
"""While a lead is connected but its job has not started, the backend may know why."""
_CAUSE_WAIT_S = 8
_ASIDE_S = 1
_JUST_STARTED_S = 60
"""For how long a job that cannot be reached is taken to have nothing to lose, after it was seen not to run yet."""
_log = logging.getLogger(__name__)


class _DoneError(Exception):
    """There is nothing more to supervise."""


class _CalledAwayError(Exception):
    """A transfer is given up, as someone has asked for the job to end."""


class Supervisor:
    """Make one with the folder's `lock` held. `run` releases it."""

    def __init__(self, folder: JobFolder, backend: Backend, lock: BaseFileLock) -> None:
        self._folder, self._backend, self._lock = folder.pinned(), backend, lock
        self._shares_files, self._is_visit = backend.layout.shares_files, folder.visiting.exists()
        self._policy = RetryPolicy(folder.spec.retries, folder.spec.size)
        self._lead = replace(folder.state(), is_fetching=False, is_disk_full=False, is_stuck=False)
        self._seen: Observation | None = None
        self._mirror: Mirror | None = None
        self._watches = Stopwatches()
        self._can_revive, self._has_revived, self._cause_of_death = True, False, ""
        self._last_trouble: Trouble | None = None
        self._has_launched, self._transfer = False, console.Transfer()
        self._unstarted_at = 0.0
        """When the job was last seen not to run yet. It is a date, as a steady clock stops while a laptop sleeps."""
        self.has_looked = threading.Event()
        """Set once the folder has news from this supervisor."""
        self.wake = threading.Event()
        """Set it to cut a pause short."""

    def launch(self, variables: dict[str, str]) -> None:
        """Have the backend make the first instances. If that raises, they are removed.

        The job is then as it was before, unless they could not be or the log has a traceback: then it has failed.
        """
        folder = self._folder
        if folder.state().status.is_final or folder.end_request.exists():
            return
        folder.launching.touch()
        try:
            with diagnostics.catching_faults(folder):
                self._backend.wake(folder.end_request.exists)
                environment.remember(folder, self._backend, variables)
                self._backend.start(folder, variables)
        except (TrainerError, OSError) as error:
            if folder.end_request.exists():
                return
            _log.warning("The launch has failed: %s", error)
            environment.forget(folder)
            if self._remove_instances(self._backend.remove) and not isinstance(error, diagnostics.FaultError):
                folder.launching.unlink()
            else:
                self._write(self._ended(End(Status.FAILED, str(error))))
            raise
        _log.info("Launched on %s.", folder.spec.backend)
        disk.remove_file(folder.queued)
        folder.launching.unlink()
        self._has_launched, self._unstarted_at = True, time.time()
        self._watches.note_contact()

    def run(self) -> None:
        try:
            if self._has_launched and self._shares_files:  # There is nothing to copy, and the cell needs the core.
                self._pause(self._watches.pause_s(is_cheap=True))
            while True:
                self._step()
        except (_DoneError, JobNotFoundError):
            if self._has_ended():
                environment.forget(self._folder)
        except Exception:
            _log.exception("The supervisor has failed. The next look at the job starts another.")
        finally:
            self.close()

    def _has_ended(self) -> bool:
        try:
            return self._folder.state().status.is_final
        except JobNotFoundError:
            return True

    def close(self) -> None:
        self._disconnect()
        self._lock.release()

    def _step(self) -> None:
        try:
            self._look()
            self._perform(self._decide())
            self._watches.end_trouble()
            self._last_trouble = None
        except _DoneError:
            raise
        except _CalledAwayError:
            self._disconnect()
        except Exception as error:
            self._raise_if_deleted()
            self._disconnect()
            self._watches.note_trouble()
            self._perform(self._decide(self._sort(error)))

    def _raise_if_deleted(self) -> None:
        """Only the folder can tell. A `JobNotFoundError` may be about the job's pool or session instead."""
        _ = self._folder.path

    def _look(self) -> None:
        """Ask the backend, unless that could not change what is done next."""
        phase = phase_of(self._folder, self._folder.state())
        if phase not in (Phase.STARTING, Phase.RUNNING, Phase.FETCHING) or self._folder.end_request.exists():
            self._seen = None
        elif not self._mirror or (self._lead.status is Status.CREATED and self._watches.since_look() > _LOOK_AGAIN_S):
            self._inspect()

    def _inspect(self) -> Observation:
        self._seen = None
        try:
            self._seen = self._backend.inspect(self._folder)
        finally:
            self._watches.note_look(self._seen)
        if not (self._seen.is_up or self._seen.is_over):
            self._unstarted_at = time.time()
        if self._seen.is_up and self._shares_files:
            self._watches.note_contact(is_news=False)
        return self._seen

    def _decide(self, trouble: Trouble | None = None) -> Action:
        folder, mirror = self._folder, self._mirror
        if self._is_visit != folder.visiting.exists():
            raise _DoneError  # It has been claimed, and its next supervisor begins anew.
        # After the look, so that a lead that has ended in between is not taken for lost.
        state = folder.state()
        if self._shares_files:
            self._lead = state
        new_lead = None
        if mirror and mirror.has_new_lead:
            new_lead = NewLead.HAS_BEGUN if mirror.has_payload else NewLead.AWAITS_INPUTS
        is_new = time.time() - self._unstarted_at < _JUST_STARTED_S
        facts = replace(
            stored_facts(folder, self._backend, state, has_launched=self._has_launched, has_just_started=is_new),
            is_visit=self._is_visit,
            is_connected=mirror is not None,
            new_lead=new_lead,
            can_revive=self._can_revive,
            has_revived=self._has_revived,
            cause_of_death=self._cause_of_death,
        )
        return decide(facts, self._seen, self._lead, self._watches.read(), trouble)

    def _sort(self, error: Exception) -> Trouble:
        """Tell what kind of trouble an error is, and log it unless it is the same as the last."""
        if (trouble := trouble_of(error)) != self._last_trouble:
            level, details = (logging.ERROR, error) if trouble.is_fault else (logging.INFO, None)
            _log.log(level, "%s", trouble.text, exc_info=details)
        self._last_trouble = trouble
        return trouble

    def _perform(self, action: Action) -> None:
        match action:
            case Wait():
                self._wait(action)
            case StandAside():
                self._stand_aside(action)
            case End():
                _log.info("Ending the job as %s: %s", action.status, action.reason)
                self._conclude(self._ended(action))
            case Step.SYNC:
                self._sync()
            case Step.RESUME:
                self._resume()
            case Step.REQUEUE:
                self._disconnect()
                connections.close(self._folder)  # It leads to a worker that is leaving.
                self._lead = State(attempt=self._lead.attempt)
            case Step.RESTART:
                self._restart()
            case Step.REVIVE:
                self._revive()
            case Step.COLLECT:
                self._collect()
            case Step.FINISH:
                self._conclude(load(self._folder.verdict, State))
            case Step.SWEEP_UP:
                self._remove_instances(self._backend.remove)
                raise _DoneError
            case Step.LEAVE:
                raise _DoneError

    def _wait(self, wait: Wait) -> None:
        self._disconnect()
        if wait.reason is not None:
            self._show(wait.reason, is_disk_full=wait.is_disk_full)
        self._pause(_ASIDE_S if wait.is_disk_full else self._watches.pause_s(is_cheap=self._shares_files))

    def _pause(self, seconds: float) -> None:
        self.wake.wait(seconds)
        self.wake.clear()

    def _stand_aside(self, aside: StandAside) -> None:
        self._show(aside.reason, is_stuck=aside.is_stuck)
        self._lock.release()
        self._pause(_ASIDE_S)
        self._raise_if_deleted()  # Locking would make the folder of a deleted job again.
        try:
            self._lock.acquire()
        except Timeout:
            raise _DoneError from None
        if not self._shares_files:  # Another supervisor may have got further meanwhile.
            self._lead = replace(self._folder.state(), is_fetching=False, is_stuck=False)

    def _sync(self) -> None:
        folder, spec = self._folder, self._folder.spec
        mirror = self._mirror or Mirror(folder, self._backend, self._progress)
        self._mirror, state = mirror, None
        while not (state or mirror.has_new_lead):
            state = mirror.sync(self._lead, collects=not self._is_visit)
            self._progress("", 0, 0)
        if not state:
            return
        seen = self._seen or Observation()
        for number, node in state.nodes.items():
            node["host"] = seen.hosts.get(int(number), node["host"])
        self._lead = state
        is_mirrored = bool(spec.retries) and not (self._backend.has_storage or self._is_visit)
        mirror.keep_up(state, with_checkpoints=is_mirrored)
        if state.status.is_final:
            return
        # The worker must stay for the job's own machine, which may still be fetching the last checkpoint.
        if state.is_restarting and not self._is_visit:
            self._show(state.reason)
            mirror.release()
            self._disconnect()
        elif not (mirror.has_payload or folder.record.is_adopted or (state.is_installing and folder.has_much_to_send)):
            mirror.deliver()
        else:
            if mirror.has_payload:
                folder.delivered.touch()
            self._show((state.status is Status.CREATED and seen.waiting) or state.reason)

    def _resume(self) -> None:
        assert self._mirror
        self._lead = State(attempt=self._lead.attempt + 1)
        self._mirror.adopt(self._lead.attempt, self._policy.announce(0, self._lead.attempt))
        self._show("Starting again")

    def _restart(self) -> None:
        folder, backend = self._folder, self._backend
        self._disconnect()
        connections.close(folder)
        if not folder.restarting.exists():
            _log.info("Replacing instances: %s", self._seen and self._seen.failure)
            with folder.restarts.open("a") as tally:
                tally.write("" if self._seen and self._seen.is_false_start else "|")
            if self._seen and self._seen.is_false_start and self._seen.loss:
                with Journal(folder.journal) as journal:
                    journal.append({"kind": "note", "text": self._seen.loss})
            folder.restarting.touch()
        if not backend.replace(folder):
            backend.remove(folder)
            environment.check_place(folder, backend)
            variables = environment.recall(folder)
            folder.delivered.unlink(missing_ok=True)
            backend.start(folder, variables)
        folder.restarting.unlink()
        self._watches = Stopwatches()

    def _revive(self) -> None:
        self._disconnect()
        self._cause_of_death = self._cause_of_death or (self._seen.failure if self._seen else "")
        if self._backend.revive(self._folder):
            _log.info("Started a worker to hand over what the lead has left.")
            releases.note_revived(self._folder, choice.worker_of(self._folder, self._backend))
            self._has_revived = True
            self._watches.note_contact()
        else:
            self._can_revive = False

    def _collect(self) -> None:
        assert self._mirror
        state = replace(self._lead)
        if not state.started and self._seen and self._seen.waiting:
            state.reason += f" {self._seen.waiting}."
        if self._is_visit:
            self._conclude(state)
        # In a later attempt, most backends may still be telling of an earlier loss.
        is_told = state.lost_node is not None and (not state.attempt or self._backend.layout.has_time_limit)
        if is_told and (cause := self._cause_of_death or self._await_cause()):
            if self._seen and self._seen.is_queued and not state.started:
                return  # The next decision puts it back in its queue.
            state.reason = self._policy.explain(cause, state.attempt)
        self._mirror.fetch_results(on_wait=partial(self._show, "Fetching its results"))
        # From here on, a supervisor that takes over needs nothing more from the lead.
        save(self._folder.verdict, state)
        self._conclude(state, is_in_order=self._mirror.release() and state.lost_node is None and not self._has_revived)

    def _await_cause(self) -> str:
        """Wait for the backend to say why a node was lost, as it hears of that a little after the lead."""
        deadline = time.monotonic() + _CAUSE_WAIT_S
        while True:
            seen = self._inspect()
            cause = seen.failure or (seen.loss if seen.is_queued else "")
            if cause or time.monotonic() > deadline:
                return cause
            time.sleep(0.2)

    def _ended(self, end: End) -> State:
        lead = self._lead
        nodes = {number: {**node, "status": end.status} for number, node in lead.nodes.items()}
        return State(end.status, end.reason, lead.started, ended=time.time(), attempt=lead.attempt, nodes=nodes)

    def _conclude(self, state: State, *, is_in_order: bool = False) -> NoReturn:
        """Remove the instances, and only then let the job be seen to have ended."""
        folder, backend = self._folder, self._backend
        is_asked = folder.end_request.exists()
        self._disconnect()
        if is_asked or not self._is_visit:
            with suppress(OSError):  # On a full disk the job must still be able to end.
                if not folder.verdict.exists():
                    save(folder.verdict, state)
            for part in (*folder.path.glob("*.arriving"), *folder.data.glob("*.arriving")):
                disk.remove_tree(part) if part.is_dir() else part.unlink()
            if is_asked or not (folder.spec.keep_instances and state.started):
                self._remove_instances(backend.release if is_in_order else backend.remove)
        self._write_notebook()
        self._write(state)
        disk.remove_file(folder.verdict)
        raise _DoneError

    def _write_notebook(self) -> None:
        """Put a submitted notebook in its file, unless the path is another machine's."""
        folder = self._folder
        with suppress(OSError):  # On a full disk the job must still be able to end.
            if not folder.record.is_adopted and (plan := load(folder.plan, Plan)).notebook_output:
                with Journal(folder.journal) as journal:
                    notebooks.write_out(folder, journal, plan)

    def _remove_instances(self, remove: Callable[[JobFolder], None]) -> bool:
        """Returns whether that has worked. Trouble in cleaning up never changes how a job has ended."""
        try:
            connections.close(self._folder)
            with diagnostics.catching_faults(self._folder):
                remove(self._folder)
        except (OSError, TrainerError) as error:
            self._raise_if_deleted()
            text = f"{NOT_REMOVED} {error}"
            _log.warning("%s", text)
            with suppress(OSError), Journal(self._folder.journal) as journal:  # The disk is full.
                journal.append({"kind": "note", "text": text})
            return False
        return True

    def _disconnect(self) -> None:
        mirror, self._mirror = self._mirror, None
        if mirror:
            mirror.close()

    def _progress(self, verb: str, done: int, total: int) -> None:
        self._watches.note_contact()
        if self._folder.end_request.exists() or self._is_visit != self._folder.visiting.exists():
            raise _CalledAwayError
        if verb and self._transfer.is_due(done, total):
            self._show(self._transfer.text(verb, done, total), progress=done / total)

    def _show(
        self, reason: str, *, progress: float | None = None, is_disk_full: bool = False, is_stuck: bool = False
    ) -> None:
        """Put the lead's state in the folder, with that reason."""
        state = replace(self._lead, reason=reason, progress=progress, is_disk_full=is_disk_full, is_stuck=is_stuck)
        if self._shares_files:
            if reason:
                save(self._folder.remark, State(reason=reason, is_stuck=is_stuck))
            else:
                disk.remove_file(self._folder.remark)
        else:
            if state.status.is_final or (self._has_revived and not self._mirror):
                state = replace(state, status=Status.RUNNING, ended=None, error=None, is_fetching=True)
            self._write(state)
        if is_stuck or not state.is_fetching:
            self.has_looked.set()

    def _write(self, state: State) -> None:
        """Replace the stored state, unless that is final: a local lead may have had the last word."""
        stored = self._folder.state()
        if state != stored and not stored.status.is_final:
            disk.save_state(self._folder.status, state)
