"""The main function of a rank that lives on. Its worker sends it one job after another."""

import os
import queue
import signal
import sys
import threading
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import NoReturn

from .. import system
from ..context import this_job
from ..folder.layout import Layout, load
from ..folder.plan import Plan
from ..imports import forget_listings
from ..libraries.pytorch import collectives
from ..processes import unseen_thread
from ..protocol import messages
from ..protocol.wire import Message
from ..rank import leftovers, link, mail
from ..rank.cell import Cell
from ..rank.debug_waits import DebugWaits
from ..rank.main import leave, run_cell, take_orders
from ..rank.stalls import Stalls
from .cell import Memory, SessionCell


@dataclass
class _Turn:
    """What the thread that takes the worker's orders needs of the job that runs."""

    plan: Plan
    debug_waits: DebugWaits
    stalls: Stalls


class _LastingRank:
    def __init__(self) -> None:
        self._memory, self._interrupts = Memory(), _Interrupts()
        self._work: queue.SimpleQueue[messages.Typed | None] = queue.SimpleQueue()
        self._environment = dict(os.environ)
        self._turn: _Turn | None = None
        self._has_begun, self._answered = threading.Event(), self._interrupts.is_answered

    def run(self) -> NoReturn:
        self._interrupts.install()
        leftovers.install()
        unseen_thread(link.send_batches).start()
        unseen_thread(take_orders, self._obey, self._check).start()
        while True:
            problem = ""
            match work := self._work.get():
                case messages.NextJob():
                    self._run_job(work)
                case messages.Save():
                    problem = self._save(work)
                case _:
                    leave()
            sizes = [each.bytes for each in (self._memory.copied | self._memory.kept).values()]
            link.tell(messages.Saved(bool(sizes), sum(sizes), problem))

    def _run_job(self, job: messages.NextJob) -> None:
        _follow_environment(self._environment, job)
        self._environment = job.env
        layout = Layout(Path(os.environ[link.FOLDER]))
        plan = load(layout.plan, Plan)
        debug_waits = DebugWaits(plan, str(layout.cell), self._turn.debug_waits if self._turn else None)
        self._turn = _Turn(plan, debug_waits, Stalls(plan.world_size))
        self._has_begun.set()
        run_cell(cell := SessionCell(layout, plan, self._memory), debug_waits, self._turn.stalls, self._interrupts)
        cell.report_failed_device()
        debug_waits.close()
        self._turn.stalls.is_saving = False
        self._interrupts.reset()

    def _save(self, request: messages.Save) -> str:
        """Returns why it has failed, if it has."""
        os.environ[link.FOLDER] = request.folder  # The other ranks' shards arrive there.
        try:
            self._memory.save(Path(request.folder))
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return ""

    def _obey(self, order: Message) -> None:
        if order["kind"] == messages.NextJob.kind:
            self._has_begun.clear()
            mail.begin_job()
            self._answered = self._interrupts.is_answered
        if order["kind"] in (messages.NextJob.kind, messages.Save.kind, messages.Leave.kind):
            self._work.put(messages.decode(order))
            return
        self._has_begun.wait()
        assert self._turn
        plan = self._turn.plan
        if order["kind"] != messages.Interrupt.kind:
            self._turn.debug_waits.obey(order)
        elif plan.world_size > 1 and not self._answered.wait(collectives.STUCK_S) and collectives.break_groups():
            _say_that_it_was_stuck(plan.in_session.name)

    def _check(self) -> None:
        if self._turn:
            self._turn.stalls.check()


def main() -> NoReturn:
    _LastingRank().run()


class _Interrupts:
    """They strike only the cell's code, so that the notebook's changes are made wholly and the reply is sent."""

    is_lasting = True

    def __init__(self) -> None:
        self._is_waiting = False
        self.is_answered = threading.Event()
        """Set once the cell's code has had one, or has ended."""

    def install(self) -> None:
        signal.signal(signal.SIGINT, self._handle)
        system.allow_interrupts()

    def reset(self) -> None:
        self._is_waiting, self.is_answered = False, threading.Event()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._is_waiting = True
        if any(each.f_code in _INTERRUPTIBLE for each, _ in traceback.walk_stack(frame)):
            self.before_code()

    def before_inputs(self) -> None:
        self.install()  # An earlier cell may have set a handler of its own.

    def before_code(self) -> None:
        if self._is_waiting:
            self._is_waiting = False
            self.is_answered.set()
            raise KeyboardInterrupt

    def after_code(self) -> None:
        self.is_answered.set()
        self.install()


_INTERRUPTIBLE = (Cell.run.__code__, DebugWaits._hold.__code__, DebugWaits._after_error.__code__)


def _follow_environment(earlier: dict[str, str], job: messages.NextJob) -> None:
    """Take over what differs from the last job's. What a cell has set here stays."""
    for name in earlier.keys() - job.env.keys():
        os.environ.pop(name, None)
    os.environ.update(job.env.items() - earlier.items())
    os.chdir(job.folder)
    this_job.read_environment()
    for packages in map(str, Path(job.packages).glob(system.PACKAGES)) if job.packages else ():
        if packages not in sys.path:
            first_site = next((i for i, entry in enumerate(sys.path) if entry.endswith("-packages")), len(sys.path))
            sys.path.insert(first_site, packages)
    forget_listings()


def _say_that_it_was_stuck(session: str) -> None:
    text = (
        f"Rank {link.rank} was stuck, as in a collective that another rank had left, so the process group has been "
        "broken off. The session keeps its variables. To go on, call destroy_process_group() and "
        f"init_process_group(), and wrap the model again; to start afresh, `%train end {session} --discard`."
    )
    link.tell({"kind": "note", "text": text, "is_warning": True}, in_order=False)
