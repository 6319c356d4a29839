"""The worker of node 0. It answers every caller, gives each job its turn, and ends when it has been idle.

A cold job's worker has that one job, in the worker's own folder, and may not idle at all. A warm worker takes one job
after another, and passes each on to the workers of the other nodes, its *members*.
"""

import math
import os
import re
import shutil
import signal
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakSet

from ..folder import shards
from ..folder.layout import Layout, load_if_there
from ..folder.plan import Plan, Remote
from ..folder.state import State
from ..protocol import messages, network
from ..protocol.connection import Connection, SharedChannel
from ..protocol.wire import Channel, GoneError, Message
from ..status import EXIT_CODES, TERMINATED
from ..system import hold_lock
from .arguments import WorkerArgs
from .holder_link import BOOT_HOLDER, QUIET_S, HolderLink
from .instance import Instance, Task
from .job import Job

AGAIN = -1
"""In place of an exit code: the worker is to run itself anew, for its job's next attempt."""
REVISIT_S = 300
"""How long a worker that was started only to hand something over waits for a caller."""
_FIRST_JOB_S = 60
_LOOK_S = 1
_SHORTEST_LIFE_S = 5
"""Of a worker with storage. A short job may end before its notebook reaches it, and would then need a second pod."""
_BATCH_PATIENCE_S = 3
"""For results that are being fetched. After that the allocation ends, and the login node hands over the rest."""


@dataclass
class Entry:
    """A job that the worker has: queued, running, or ended with results that are still to be fetched."""

    request: messages.Enter
    archive: bytes
    job: Job
    is_revisit: bool
    """Whether it had ended before this worker began."""
    held: ExitStack = field(default_factory=ExitStack)


class FirstWorker:
    def __init__(self, args: WorkerArgs, layout: Layout, plan: Plan) -> None:
        self._args, self._layout, self._plan, self._began = args, layout, plan, time.monotonic()
        self._changed = threading.Condition()
        self._instance = Instance(args, plan, self._note_change)
        self._entries: dict[str, Entry] = {}
        """By id, in their order."""
        self._running: Entry | None = None
        self._served: set[str] = set()
        self._members: list[Channel] = []
        self._busy_members: set[Channel] = set()
        self._callers: set[Channel] = set()
        self._connections: WeakSet[Connection] = WeakSet()
        self._holder = load_if_there(Path(args.boot, BOOT_HOLDER), HolderLink) if args.boot else None
        self._is_terminated = False
        self._is_revisit = plan.is_pool and (self._instance.jobs.exists() or layout.status.exists())
        """Whether the instance has been started again. It then only hands over what its jobs have left."""
        self._exit_code: int | None = None
        """Set once the worker takes no more jobs."""
        self._idle_s = REVISIT_S if self._is_revisit else plan.keep_warm_s + _FIRST_JOB_S
        self._idle_since = self._began
        self._listener = args.listen(is_shared=plan.nodes > 1 and not self._is_revisit)

    def _note_change(self) -> None:
        with self._changed:
            self._changed.notify_all()

    @property
    def port(self) -> int:
        return int(self._listener.getsockname()[1])

    def run(self) -> int:
        """Be this process's worker. Returns the exit code, which tells how an unfetched job went."""
        code = self.serve(lambda: signal.signal(signal.SIGTERM, self._terminate))
        if self._holder and code in EXIT_CODES.values():
            self._holder.dismiss()
        return code

    def serve(self, on_start: Callable[[], object] = lambda: None) -> int:
        """Answer callers until there is nothing more to do. `on_start` is called before any job runs."""
        with self._changed:
            if not self._plan.is_pool:
                self._admit(messages.Enter(""), b"", Task(self._args, self._layout, self._plan))
            on_start()
        network.serve(self._listener, self._layout.secret.read_bytes(), self._answer)
        code = self._live()
        self._instance.close()
        return code

    def hang_up(self) -> None:
        """End all connections, for a worker whose process lives on."""
        network.stop_serving(self._listener)
        for connection in list(self._connections):
            connection.close()

    def _live(self) -> int:
        with self._changed:
            while self._entries or (self._exit_code is None and self._idle_left_s() > 0 and self._layout.path.exists()):
                self._changed.wait(_LOOK_S if self._entries else min(self._idle_left_s(), _LOOK_S))
            self._exit_code = self._exit_code or 0
            return self._exit_code

    def _idle_left_s(self) -> float:
        if self._is_revisit and self._callers:
            self._idle_since = time.monotonic()
        return self._idle_since + self._idle_s - time.monotonic()

    def _close(self, code: int) -> None:
        """Take no more jobs, and leave when those that are here are done."""
        with self._changed:
            self._exit_code = self._exit_code or code
            self._changed.notify_all()

    def _terminate(self, *details: object) -> None:
        self._is_terminated = True
        if not self._entries:
            os._exit(TERMINATED)
        if self._plan.is_pool:
            self._close(TERMINATED)
        for entry in list(self._entries.values()):
            entry.job.terminate()

    def _answer(self, channel: Channel) -> None:
        self._callers.add(channel)
        if isinstance(channel, SharedChannel):
            self._connections.add(channel.connection)
        try:
            message, archive = channel.receive()
            match request := messages.decode(message):
                case messages.Member():
                    self._keep_member(channel)
                case messages.Enter():
                    job = self._enter(request, archive)
                    channel.send({})
                    job.serve(channel.receive()[0], channel)
                case _:
                    self._serve_own(message, channel)
        except GoneError as error:
            channel.turn_away(str(error))
        finally:
            self._callers.discard(channel)

    def _serve_own(self, message: Message, channel: Channel) -> None:
        """Answer a request about the worker's own folder."""
        self._enter(messages.Enter(""), b"").serve(message, channel)

    def _enter(self, request: messages.Enter, archive: bytes) -> Job:
        """Find a job, or take it in. Raises `GoneError` if neither can be done."""
        with self._changed:
            if entry := self._entries.get(request.job):
                return entry.job
            if request.job in self._served or not re.fullmatch("[0-9a-f]+", request.job):
                raise GoneError("the job has left its worker")
            if self._is_revisit and (self._instance.jobs / request.job).exists():
                return self._admit(request, b"", self._instance.receive(request, b""))
            if self._is_revisit:
                raise GoneError("the job's worker has ended")
            if not (archive or request.folder):
                raise ConnectionError("the job has not arrived")
            # A notebook sends a job only once it has all results of the last, though that word may have been lost.
            for entry in self._entries.values():
                if entry.job.is_over:
                    entry.job.release()
            is_taken = not self._instance.kept and any(not each.job.status.is_final for each in self._entries.values())
            if is_taken or self._exit_code is not None:
                raise ConnectionError("the worker takes no job now")
            return self._admit(request, archive, self._instance.receive(request, archive))

    def _admit(self, request: messages.Enter, archive: bytes, task: Task) -> Job:
        may_run = not (self._args.revisit or self._is_revisit)
        with ExitStack() as held:
            if request.folder:  # On the notebook's machine, this tells that the job is here.
                lock = held.enter_context(hold_lock(task.layout.path / "node-0.lock"))
                with suppress(OSError):  # On a full disk, it is enough to hold it.
                    os.write(lock.fileno(), b"" if self._instance.kept else b"%d\n" % os.getpid())
            job = Job(task, may_run=may_run, on_call_off=self._note_change)
            held.callback(job.close)
            entry = self._entries[request.job] = Entry(request, archive, job, job.is_over, held.pop_all())
        self._served.add(request.job)
        threading.Thread(target=self._see_through, args=(entry,), daemon=True).start()
        return job

    def _see_through(self, entry: Entry) -> None:
        job = entry.job
        try:
            if not job.is_over:
                self._run(entry)
            self._hold(entry)
        except Exception:
            self._report_fault(entry)
        finally:
            entry.held.close()
            with self._changed:
                del self._entries[entry.request.job]
                if self._running is entry:
                    self._running = None
                self._idle_since = time.monotonic()
                self._changed.notify_all()

    def _report_fault(self, entry: Entry) -> None:
        """Write the traceback where the backend looks for it. A session outlives the fault."""
        traceback.print_exc()
        if entry.request.folder:
            with suppress(OSError), entry.job.task.layout.last_words.open("a") as log:  # The folder may be the fault.
                traceback.print_exc(file=log)
        if not self._instance.kept:
            self._close(1)

    def _run(self, entry: Entry) -> None:
        """Wait for the job's turn, run it, and get the instance ready for the next."""
        job = entry.job

        def is_next() -> bool:
            first = next(each for each in self._entries.values() if not each.job.is_over)
            return first is entry and self._is_free()

        with self._changed:
            self._changed.wait_for(lambda: is_next() or job.is_called_off)
            problem = self._objection(entry)
            if may_run := is_next() and not problem:
                self._running = entry
                for member in self._members:
                    self._pass_on(member, entry.request, entry.archive)
        if not may_run:
            job.refuse(problem)
            return self._note_change()
        node = job.run(self._instance)
        if entry.request.folder:  # Its results are where they belong.
            entry.held.close()
        if self._plan.is_pool:
            node.leave()
            if not self._tidy() or job.is_restarting:
                self._close(TERMINATED if job.is_restarting else 0)
        with self._changed:
            self._running = None
            self._note_turn(job.task.plan)
            return self._changed.notify_all()

    def _tidy(self) -> bool:
        """Get the instance ready for another job. Returns whether it is fit for one."""
        return self._instance.tidy()

    def _is_free(self) -> bool:
        """Tell whether the ranks of all nodes may be given work."""
        return not (self._running or self._busy_members)

    def _objection(self, entry: Entry) -> str:
        """Say why a job whose turn has come cannot run, if it cannot."""
        return ""

    def _note_turn(self, plan: Plan) -> None:
        self._idle_s = plan.keep_warm_s

    def _hold(self, entry: Entry) -> None:
        """Keep an ended job's results until they have been fetched, or nobody has come for them."""
        args, job, plan = self._args, entry.job, entry.job.task.plan
        is_sent_for = self._is_revisit or (
            entry.is_revisit and not args.is_restarted and (args.revisit or not args.storage)
        )
        hold_s = REVISIT_S if is_sent_for else 0 if job.is_restarting else Remote(**plan.remote or {}).hold_s
        if job.task.args.storage and not (args.is_batch or job.is_restarting):
            hold_s = max(hold_s, self._began + _SHORTEST_LIFE_S - time.monotonic())
        code = 0 if is_sent_for or not plan.remote else EXIT_CODES.get(job.status, TERMINATED)
        deadline = time.monotonic() + hold_s
        if self._move_to_holder(job, deadline):
            # For any other code, such an instance would be started again for minutes, with its GPUs.
            return self._close(0 if args.is_restarted or self._plan.is_pool else code)
        if plan.remote:
            is_in_haste = job.task.args.is_batch and not job.is_restarting
            job.hold(max(0, deadline - time.monotonic()), _BATCH_PATIENCE_S if is_in_haste else math.inf)
        if self._plan.is_pool:
            self._let_go(job, code)
        elif job.is_restarting:
            self._close(TERMINATED if self._is_terminated or args.is_batch else AGAIN)
        else:
            if job.is_released and args.storage:
                shutil.rmtree(args.storage, ignore_errors=True)
            self._close(code)
        return None

    def _move_to_holder(self, job: Job, deadline: float) -> bool:
        """Try until the `deadline` to leave a job that nobody fetches with the holder. Returns whether that has it."""

        def leaves() -> bool:
            with self._changed:
                if job.is_released or job.is_being_fetched(QUIET_S):
                    return False
                self._close(0)  # The holder must not answer for a warm worker that has gone on to another job.
                return True

        holder, version = self._holder, os.urandom(8).hex()
        while holder and deadline - time.monotonic() > QUIET_S and not job.await_release(QUIET_S):
            is_unwanted = not job.is_being_fetched(QUIET_S)
            if is_unwanted and holder.deposit(self._layout, [job.task.layout], State(job.status), version, leaves):
                return True
        return False

    def _let_go(self, job: Job, code: int) -> None:
        """Forget a warm worker's job. If nobody has fetched it, the worker leaves, and its exit code says why."""
        if (job.is_released and not job.is_restarting) or not job.task.plan.remote:
            self._instance.forget(job.task)
        if self._is_revisit or (job.task.plan.remote and not job.is_released):
            self._close(code)

    def _pass_on(self, member: Channel, request: messages.Typed, archive: bytes = b"") -> None:
        self._busy_members.add(member)
        with suppress(OSError):  # Its own thread notices.
            member.send(request.encode(), archive)

    def _keep_member(self, channel: Channel) -> None:
        network.bear_silence(channel)
        with self._changed:
            self._members.append(channel)
            self._changed.notify_all()
            if self._running:
                self._pass_on(channel, self._running.request, self._running.archive)
        try:
            while True:
                record, body = channel.receive()
                if record:  # For a session's `Save`.
                    shards.append(self._layout, record, body)
                    continue
                with self._changed:
                    self._busy_members.discard(channel)
                    self._changed.notify_all()
        finally:
            with self._changed:
                self._members.remove(channel)
                self._lose_member(was_busy=channel in self._busy_members)
                self._busy_members.discard(channel)

    def _lose_member(self, *, was_busy: bool) -> None:
        self._close(0)
        for entry in self._entries.values():
            if not entry.job.is_over and entry is not self._running:
                entry.job.tell(messages.Unfit(0, "One of the job's warm instances has ended. Run the job again."))
