"""The main function of a session's instance: a pool's host whose ranks live on.

The first host ends the session when it has been idle, is near its time limit, or has lost a rank. Its exit code and
`status.json` tell whether that was in order.
"""

import io
import json
import os
import shutil
import signal
import socket
import sys
import threading
import time
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from ..agent.agent_args import AgentArgs
from ..folder import disk
from ..folder.layout import Layout, load, load_if_there, save
from ..folder.plan import InSession, Plan
from ..folder.state import State
from ..processes import adopt_orphans, kill_descendants
from ..protocol import messages, network, transfer
from ..protocol.wire import Channel
from ..status import EXIT_CODES, Status
from ..warm.pool_host import FirstHost, Instance, serve_as_member
from .keeper import Keeper
from .time_limit import TimeLimit

_FIRST_JOB_S = 600
_REVISIT_S = 300
_HEARTBEAT_S = 1
_RENEWAL_S = 120
_LAST_CALL_S = 3
"""A cell that is announced later than this before the closing time would not get in."""
_HANDOVER_S = 3
"""For a notebook to fetch the results of the cell that was running at the closing time."""
_LOOK_S = 60


class _UnwatchedInstance(Instance):
    """Its working folder lasts from job to job."""

    def _watched_folders(self, plan: Plan) -> list[Path]:
        return []


class _SessionInstance(_UnwatchedInstance):
    def __init__(self, args: AgentArgs, plan: Plan, on_change: Callable[[], None]) -> None:
        cache = f"{args.folder}/store" if args.storage else args.cache
        super().__init__(replace(args, storage=None, cache=cache, revisit=False), plan, suffix=f"-{args.node}")
        self._folder, self.keeper = args.folder, Keeper(Path(args.folder), args.node, on_change)

    def _adjust(self, layout: Layout) -> None:
        plan = load(layout.plan, Plan)
        plan.session = (plan.session or {}) | {"folder": self._folder}
        plan.working_dir = os.path.join(self._folder, plan.working_dir)
        save(layout.plan, plan)
        # The files that inputs stand on last as the inputs do.
        (lasting := Layout(Path(self._folder)).value_files).mkdir(exist_ok=True)
        layout.value_files.symlink_to(lasting)

    def tidy(self, job: str) -> bool:
        with suppress(OSError):  # No other job sees that folder.
            shutil.rmtree(self.jobs / job)
        return not self.keeper.loss

    def close(self) -> None:
        self.keeper.close()
        kill_descendants()


class _SessionHost(FirstHost):
    def __init__(self, args: AgentArgs, layout: Layout, plan: Plan) -> None:
        self._layout, self._args, self._session = layout, args, InSession(**plan.session or {})
        self._own = _SessionInstance(args, plan, self._wake)
        self._keeper, self._is_released = self._own.keeper, False
        self._keeper.idle_s = self._session.idle_s + _FIRST_JOB_S
        self._saving = threading.Lock()
        self._renewals: dict[int, float] = {}
        """Until when to wait for an announced job, by the number of the turns before it."""
        self._unfetched = ""
        """The job whose results nobody had come for at the closing time. Its folder stays for a `_Revisit`."""
        self._limit = TimeLimit(layout.path)
        self._limit.left_s(0)  # Before any caller, so that the notebook hears of it with its first cell.
        super().__init__(args, layout, plan, self._own)
        self._is_revisit = False

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def run(self) -> int:
        threading.Thread(target=self._see_jobs_out, daemon=True).start()
        state = self._live()
        self._is_closing = True
        disk.save_state(self._layout.status, state)
        self._own.close()
        if self._is_released and self._args.storage:
            shutil.rmtree(self._args.storage, ignore_errors=True)
        return EXIT_CODES[state.status]

    def _live(self) -> State:
        keeper, session, has_failed_to_save = self._keeper, self._session, False
        while True:
            with self._changed:
                if self._is_released:
                    return State(Status.COMPLETE)
                is_busy = self._job or keeper.is_busy or self._saving.locked()
                if not is_busy and (keeper.loss or self._is_closing):
                    return State(Status.FAILED, keeper.loss or "one of its other instances has ended")
                must_hold = keeper.keeps and (has_failed_to_save or not session.can_save)
                idle_until = keeper.idle_since + max(keeper.idle_s, session.hold_s * must_hold)
                idle_until = max(idle_until, self._renewals.get(keeper.turns, 0))
                idle_s = _LOOK_S if is_busy else idle_until - time.monotonic()
                if (left_s := min(idle_s, allowed_s := self._limit.left_s(keeper.size))) > 0:
                    self._changed.wait(min(left_s, _LOOK_S))
                    continue
                keeper.takes_only = ""
            if allowed_s <= 0:
                return self._close_at_limit()
            if not session.can_save or self._save(is_last=True) or has_failed_to_save or not keeper.keeps:
                return State(Status.COMPLETE)
            has_failed_to_save, keeper.takes_only = True, None

    def _close_at_limit(self) -> State:
        """Interrupt the cell that runs, if any, and save."""
        self._keeper.why_closed = "its time limit was near"
        if (job := self._job) and not self._saving.locked():
            self._stop(job)
        if not self._keeper.loss and self._save(is_last=True):
            return State(Status.COMPLETE)
        return State(Status.FAILED, self._keeper.loss or "it could not save before its time limit")

    def _stop(self, job: str) -> None:
        """Return when the job's agent has left. It would wait for hours for a notebook that is closed."""
        layout = Layout(self._own.jobs / job)
        failure = (
            f"Session {self._session.name} is near its time limit, so the cell was interrupted for it to save its "
            "values. Its next cell begins with them in new instances. --sbatch --time=HH:MM:SS sets the limit."
        )
        with suppress(OSError), network.dial("127.0.0.1", self._port, layout.secret.read_bytes())[1] as lead:  # Ended.
            lead.send(messages.Stop(failure).encode())
            lead.receive()
        with self._changed:
            while not self._changed.wait_for(lambda: self._job != job, 0.1):
                state = load_if_there(layout.status, State)
                if state and state.status.is_final and time.time() - (state.ended or 0) > _HANDOVER_S:
                    self._unfetched = job
                    with suppress(ProcessLookupError):  # It has just left.
                        self._own.kill()

    def _see_jobs_out(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._job)
            self._own.wait()
            if self._job != self._unfetched:
                self._own.tidy(self._job)
            with self._changed:
                self._job = ""
                self._changed.notify_all()

    def _save(self, *, is_last: bool = False) -> bool:
        """Run a job of our own that writes the variables to this host's folder. Returns whether it has."""
        job, layout = os.urandom(8).hex(), self._layout
        session = replace(self._session, idle_s=self._keeper.idle_s, save_to=str(layout.path))
        plan = replace(self._plan, name=job, session=asdict(session), is_pool=False, remote=None, project=None)
        with zipfile.ZipFile(archive := io.BytesIO(), "w") as files:
            files.writestr(layout.plan.name, json.dumps(asdict(replace(plan, working_dir="."))))
            files.writestr("secret", self._secret)
        with self._saving, self._changed:
            self._changed.wait_for(lambda: not (self._job or self._busy_members) or self._is_closing)
            if not is_last and self._keeper.takes_only is not None:  # The last save is under way, or is done.
                return layout.results.exists()
            layout.results.unlink(missing_ok=True)
            disk.remove_tree(layout.data)
            if is_last:
                self._keeper.takes_only = job
            if not self._is_closing:
                self._start(job, archive.getvalue())
                self._changed.wait_for(lambda: self._job != job)
        self._wake()
        return layout.results.exists()

    def _enter(self, job: str, archive: bytes, channel: Channel) -> bool:
        with self._changed:
            is_over = job in self._served and job != self._job
        if is_over:
            channel.send({"is_over": True})
        return not is_over and super()._enter(job, archive, channel)

    def _serve_other(self, request: messages.Typed | None, channel: Channel) -> None:
        match request:
            case messages.Save():
                saver = threading.Thread(target=self._save, daemon=True)
                saver.start()
                while saver.is_alive():
                    channel.send({"is_busy": True})
                    saver.join(_HEARTBEAT_S)
                about = self._layout.results.read_bytes().partition(b"\n")[0] if self._layout.results.exists() else b""
                channel.send({}, about)
            case messages.Renew():
                with self._changed:
                    self._renewals = {self._keeper.turns: time.monotonic() + _RENEWAL_S}
                    is_closing = self._is_closing or self._keeper.takes_only is not None
                    channel.send({"is_closing": is_closing or self._limit.left_s(self._keeper.size) < _LAST_CALL_S})
            case messages.Drop():
                if self._job == request.job:
                    self._own.kill()
                channel.send({})
            case _:
                if _hand_over(request, channel, self._layout):
                    self._is_released = True
                    self._wake()


def _hand_over(request: messages.Typed | None, channel: Channel, layout: Layout) -> bool:
    """Answer a request for what has been saved. Returns whether the caller has let the session go."""
    if isinstance(request, messages.Get):
        transfer.send(channel, layout.path)
    elif isinstance(request, messages.Release):
        channel.send({})
    else:
        channel.refuse("A session's host does not know that request.")
    return isinstance(request, messages.Release)


class _Revisit(FirstHost):
    """In an instance that was started again, and has no ranks. It hands over what was saved, and a job's results."""

    def __init__(self, args: AgentArgs, layout: Layout, plan: Plan) -> None:
        self._args, self._layout = args, layout
        self._is_released, self._calls = threading.Event(), set[Channel]()
        instance = _UnwatchedInstance(replace(args, storage=None, revisit=True), plan, suffix="-0")
        super().__init__(args, layout, replace(plan, nodes=1), instance)

    def run(self) -> int:
        while not self._is_released.wait(_REVISIT_S) and self._calls:
            pass
        if self._is_released.is_set() and self._args.storage:
            shutil.rmtree(self._args.storage, ignore_errors=True)
        return 0

    def _answer(self, connection: socket.socket, channel: Channel) -> None:
        self._calls.add(channel)
        try:
            super()._answer(connection, channel)
        finally:
            self._calls.discard(channel)

    def _enter(self, job: str, archive: bytes, channel: Channel) -> bool:
        if not (is_here := job in {path.name for path in self._instance.jobs.glob("*")}):
            channel.send({"is_over": True})
        return is_here and super()._enter(job, b"", channel)

    def _serve_other(self, request: messages.Typed | None, channel: Channel) -> None:
        if _hand_over(request, channel, self._layout):
            self._is_released.set()


def host(args: AgentArgs, layout: Layout, plan: Plan, call_first: Callable[[], tuple[socket.socket, Channel]]) -> int:
    """Returns the exit code."""
    if not args.node and (earlier := load_if_there(layout.status, State)):
        if earlier.status is not Status.COMPLETE and not args.revisit:
            sys.exit("The session's first instance was started again, and has lost its processes.")
        return _Revisit(args, layout, plan).run()
    # Ranks inherit this, and lift it when they are ready to be interrupted.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    adopt_orphans()
    if not args.node:
        disk.save_state(layout.status, State(Status.RUNNING))
        return _SessionHost(args, layout, plan).run()
    connection, channel = call_first()

    def leave_if_lost() -> None:
        if instance.keeper.loss and not instance.keeper.is_busy:
            with suppress(OSError):  # It is closed already.
                connection.shutdown(socket.SHUT_RDWR)

    instance = _SessionInstance(args, plan, leave_if_lost)
    serve_as_member(instance, channel)
    instance.close()
    return 0
