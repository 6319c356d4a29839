"""The main function of a session's instance: a pool's host whose ranks live on.

The first host ends the session when it has been idle, or has lost a rank. Its exit code and `status.json` tell which.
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

_FIRST_JOB_S = 600
_REVISIT_S = 300
_HEARTBEAT_S = 1


class _SessionInstance(Instance):
    """Its working folder lasts as its ranks do."""

    def __init__(self, args: AgentArgs, plan: Plan, on_change: Callable[[], None]) -> None:
        cache = f"{args.folder}/store" if args.storage else args.cache
        super().__init__(replace(args, storage=None, cache=cache, revisit=False), plan, suffix=f"-{args.node}")
        self._folder, self.keeper = args.folder, Keeper(Path(args.folder), args.node, on_change)

    def _watched_folders(self, plan: Plan) -> list[Path]:
        return []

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
                left_s = keeper.idle_since + max(keeper.idle_s, session.hold_s * must_hold) - time.monotonic()
                if is_busy or left_s > 0:
                    self._changed.wait(None if is_busy else min(left_s, 3600))
                    continue
                keeper.takes_only = ""
            if not session.can_save or self._save(is_last=True) or has_failed_to_save or not keeper.keeps:
                return State(Status.COMPLETE)
            has_failed_to_save, keeper.takes_only = True, None

    def _see_jobs_out(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._job)
            self._own.wait()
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


def _revisit(args: AgentArgs, layout: Layout) -> int:
    """In an instance that was started again, which has no ranks any more."""
    is_released, calls = threading.Event(), set[Channel]()

    def answer(connection: socket.socket, channel: Channel) -> None:
        calls.add(channel)
        try:
            if _hand_over(messages.decode(channel.receive()[0]), channel, layout):
                is_released.set()
        finally:
            calls.discard(channel)

    network.serve(args.listen(is_shared=False), layout.secret.read_bytes(), answer)
    while not is_released.wait(_REVISIT_S) and calls:
        pass
    if is_released.is_set() and args.storage:
        shutil.rmtree(args.storage, ignore_errors=True)
    return 0


def host(args: AgentArgs, layout: Layout, plan: Plan, call_first: Callable[[], tuple[socket.socket, Channel]]) -> int:
    """Returns the exit code."""
    if not args.node and (earlier := load_if_there(layout.status, State)):
        if earlier.status is not Status.COMPLETE and not args.revisit:
            sys.exit("The session's first instance was started again, and has lost its processes.")
        return _revisit(args, layout)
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
