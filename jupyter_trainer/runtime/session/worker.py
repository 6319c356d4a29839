"""The first worker of a session. It keeps its ranks between jobs, and saves their variables before it ends.

It ends when it has been idle, is near its time limit, or has lost a rank. Its exit code and `status.json` tell whether
that was in order. With nowhere else to save, it leaves its variables and unfetched results with its holder.
"""

import math
import os
import shutil
import sys
import threading
import time
from contextlib import suppress
from functools import partial

from ..folder import disk, shards
from ..folder.layout import Layout, load_if_there
from ..folder.plan import Plan
from ..folder.state import State
from ..protocol import messages, transfer
from ..protocol.wire import Channel, Message
from ..status import EXIT_CODES, TERMINATED, Status
from ..worker.arguments import WorkerArgs
from ..worker.first import Entry, FirstWorker
from ..worker.holder_link import QUIET_S
from ..worker.instance import Task
from ..worker.job import HEARTBEAT_S, Job
from .time_limit import TimeLimit

_FIRST_JOB_S = 600
_RENEWAL_S = 120
_LAST_CALL_S = 3
"""A cell that is announced later than this before the closing time would not get in."""
_HANDOVER_S = 3
"""For a notebook to fetch the results of the cell that was running at the closing time."""
_LOOK_S = 60
_IDLE = "it has been idle for too long"


class SessionWorker(FirstWorker):
    def __init__(self, args: WorkerArgs, layout: Layout, plan: Plan) -> None:
        earlier = load_if_there(layout.status, State)
        if earlier and earlier.status is not Status.COMPLETE and not args.revisit:
            sys.exit("The session's first instance was started again, and has lost its processes.")
        super().__init__(args, layout, plan)
        assert self._instance.kept
        self._ranks, self._session, self._is_released = self._instance.kept, plan.in_session, False
        self._saving = threading.Lock()
        self._save_problem = ""
        self._closing = ""
        """Why it takes no more cells, from when its last save has begun."""
        self._renewed_until = 0.0
        """Until when it waits for a cell that has been announced."""
        self._cell_ended_at, self._has_moved = self._began, False
        self._next_move_at, self._pause_s = 0.0, _LOOK_S
        """When it may next try to move to its holder, and how long it waits after a try that has cost a save."""
        self._limit = TimeLimit(layout.path)
        if not self._is_revisit:
            self._idle_s = self._session.idle_s + _FIRST_JOB_S
            self._limit.left_s(0)  # Before any caller, so that the notebook hears of it with its first cell.
            disk.save_state(layout.status, State(Status.RUNNING))

    def _live(self) -> int:
        if self._is_revisit:
            code = super()._live()
        else:
            state = self._take_cells()
            self._close(code := 0 if self._has_moved else EXIT_CODES[state.status])
            if self._is_terminated:
                return TERMINATED
            disk.save_state(self._layout.status, state)
        if self._is_released and self._args.storage:
            shutil.rmtree(self._args.storage, ignore_errors=True)
        return code

    def _take_cells(self) -> State:
        """Returns how the session has ended."""
        ranks, session, has_failed_to_save = self._ranks, self._session, False
        while True:
            with self._changed:
                if self._is_released:
                    return State(Status.COMPLETE)
                is_busy = self._entries or self._saving.locked()
                if not is_busy and self._loss:
                    return State(Status.FAILED, self._loss)
                must_hold = ranks.saved.has_values and (has_failed_to_save or not session.can_save)
                idle_until = self._idle_since + max(self._idle_s, session.hold_s * must_hold)
                idle_s = math.inf if is_busy else max(idle_until, self._renewed_until) - time.monotonic()
                moves_in_s = max(self._moves_in_s(), self._next_move_at - time.monotonic())
                if (left_s := min(idle_s, moves_in_s, allowed_s := self._limit.left_s(ranks.saved.size))) > 0:
                    self._changed.wait(min(left_s, _LOOK_S))
                    continue
                if moves_in_s > 0:
                    self._closing = "its time limit was near" if allowed_s <= 0 else _IDLE
            if moves_in_s <= 0:
                if state := self._move():
                    return state
                continue
            if allowed_s <= 0:
                return self._close_at_limit()
            if not session.can_save or self._save() or has_failed_to_save or not ranks.saved.has_values:
                return State(Status.COMPLETE)
            has_failed_to_save, self._closing = True, ""

    def _moves_in_s(self) -> float:
        """Tell in how long the session is due to move to its holder. Unfetched results do not keep it busy."""
        jobs = [entry.job for entry in self._entries.values()]
        if not self._holder or self._is_terminated or not (jobs or self._ranks.saved.has_values):
            return math.inf
        if self._running or self._saving.locked() or any(not j.is_over or j.is_being_fetched(QUIET_S) for j in jobs):
            return QUIET_S
        idle_s = QUIET_S if self._loss else max(self._idle_s, QUIET_S * bool(jobs))
        return max(max(self._idle_since, self._cell_ended_at) + idle_s, self._renewed_until) - time.monotonic()

    def _move(self) -> State | None:
        """Save, and leave all with the holder. Returns how the session has ended, or None if it has to stay."""
        assert self._holder
        self._next_move_at = time.monotonic() + QUIET_S
        folders = [self._layout.path, self._layout.path / self._plan.working_dir]
        if not self._holder.has_room(0 if self._loss else self._ranks.saved.size, folders):
            return None
        with self._changed:
            if self._is_released or self._moves_in_s() > 0:
                return None
            self._closing, idle_since = _IDLE, self._idle_since
            jobs = [entry.job.task.layout for entry in self._entries.values()]
        state = State(Status.FAILED, self._loss) if self._loss else State(Status.COMPLETE)
        if self._loss or self._save():
            self._has_moved = self._holder.deposit(self._layout, jobs, state, os.urandom(8).hex(), lambda: True)
        if self._has_moved:
            return state
        with self._changed:
            self._closing, self._idle_since = "", idle_since  # Saving was no use of the session.
        self._next_move_at, self._pause_s = time.monotonic() + self._pause_s, 2 * self._pause_s
        return None

    def _move_to_holder(self, job: Job, deadline: float) -> bool:
        """Move nothing, as a session's jobs move only with the whole session."""
        return False

    @property
    def _loss(self) -> str:
        return self._ranks.loss or ("one of its other instances has ended" if self._exit_code is not None else "")

    def _close_at_limit(self) -> State:
        """Interrupt the cell that runs, if any, and save. Results that are not fetched now stay in its folder."""
        failure = (
            f"Session {self._session.name} is near its time limit, so the cell was interrupted for it to save its "
            "values. Its next cell begins with them in new instances. --sbatch --time=HH:MM:SS sets the limit."
        )
        with self._changed:
            if self._running:
                self._running.job.tell(messages.Stop(failure))
            self._changed.wait_for(lambda: not self._running)
            self._changed.wait_for(lambda: not self._entries, _HANDOVER_S)
        if not self._ranks.loss and self._save():
            return State(Status.COMPLETE)
        return State(Status.FAILED, self._ranks.loss or "it could not save before its time limit")

    def _save(self, caller: Channel | None = None) -> bool:
        """Have the ranks write the variables to this worker's folder. Returns whether they have.

        Unless it is for a `caller`, this is the last save before the session ends.
        """
        layout, request = self._layout, messages.Save(str(self._layout.path))
        with self._saving:
            if not (caller and (self._closing or self._is_revisit)):  # Otherwise the last save is done.
                with self._changed:
                    self._changed.wait_for(super()._is_free)
                    layout.results.unlink(missing_ok=True)
                    disk.remove_tree(layout.data)
                    shards.remove(layout)
                    loss = self._loss
                    for member in () if loss else self._members:
                        self._pass_on(member, request)
                self._save_problem = loss or self._ranks.save(request, partial(shards.append, layout))
                shards.remove(layout)
                self._idle_since = time.monotonic()
            if caller:  # Before the worker may notice a loss, and leave.
                self._describe_save(caller)
        self._note_change()
        return layout.results.exists()

    def _describe_save(self, caller: Channel) -> None:
        with suppress(OSError):  # It asks again.
            if self._layout.results.exists():
                caller.send({}, self._layout.results.read_bytes().partition(b"\n")[0])
            else:
                caller.send({"problem": self._save_problem or "it has no variables"})

    def _is_free(self) -> bool:
        return super()._is_free() and not self._saving.locked()

    def _why_closed(self) -> str:
        why = self._loss or self._closing
        return why and f"Session {self._session.name} has ended: {why}."

    def _objection(self, entry: Entry) -> str:
        return self._why_closed()

    def _admit(self, request: messages.Enter, archive: bytes, task: Task) -> Job:
        self._renewed_until = 0  # Not at the end of its turn, by when the next cell may have been announced.
        return super()._admit(request, archive, task)

    def _note_turn(self, plan: Plan) -> None:
        self._idle_s, self._cell_ended_at = plan.in_session.idle_s, time.monotonic()
        if self._renewed_until:  # The announced cell may have waited for this job's results.
            self._renewed_until = self._cell_ended_at + _RENEWAL_S

    def _let_go(self, job: Job, code: int) -> None:
        if job.is_released or not self._is_revisit:
            self._instance.forget(job.task)

    def _lose_member(self, *, was_busy: bool) -> None:
        self._close(EXIT_CODES[Status.FAILED])
        if was_busy and self._saving.locked():
            self._ranks.give_up_saving(self._loss)

    def _serve_own(self, message: Message, channel: Channel) -> None:
        match messages.decode(message):
            case messages.Save():
                saver = threading.Thread(target=self._save, args=(channel,), daemon=True)
                saver.start()
                while saver.is_alive():
                    channel.send({"is_busy": True})
                    saver.join(HEARTBEAT_S)
            case messages.Renew():
                with self._changed:
                    self._renewed_until = time.monotonic() + _RENEWAL_S
                    is_late = self._limit.left_s(self._ranks.saved.size) < _LAST_CALL_S
                    channel.send({"is_closing": bool(self._why_closed()) or self._is_revisit or is_late})
            case messages.Get():
                transfer.send(channel, self._layout.path)
            case messages.Release():
                channel.send({})
                self._is_released = True
                self._close(0)
            case _:
                channel.refuse("A session's worker does not know that request.")
