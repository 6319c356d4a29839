"""The main function of a rank that lives on. Its keeper sends it one job after another."""

import os
import select
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import NoReturn

from ..context import this_job
from ..folder.layout import Layout, load
from ..folder.plan import Plan
from ..imports import forget_listings
from ..libraries.pytorch import collectives
from ..processes import kill_descendants, unseen_thread
from ..protocol import messages
from ..protocol.wire import Channel, Message
from ..rank import leftovers, link
from ..rank.cell import Cell
from ..rank.debug_waits import DebugWaits
from ..rank.main import leave, run_cell
from ..rank.stalls import CHECK_S, Stalls
from .cell import Memory, SessionCell

LINE = "JUPYTER_TRAINER_KEEPER"
"""The variable with the descriptor of the line to the keeper."""


def main() -> NoReturn:
    line = socket.socket(fileno=int(os.environ.pop(LINE)))
    line.set_inheritable(False)
    os.register_at_fork(after_in_child=line.close)
    keeper, memory, interrupts = Channel(line), Memory(), _Interrupts()
    environment, debug_waits = dict(os.environ), None
    interrupts.install()
    leftovers.install()
    unseen_thread(link.send_batches).start()
    unseen_thread(_end_with, line).start()
    while "env" in (order := keeper.receive()[0]):
        interrupts.reset()
        keeper.send({})
        _follow_environment(environment, order)
        environment = order["env"]
        layout = Layout(Path(os.environ[link.FOLDER]))
        plan = load(layout.plan, Plan)
        debug_waits = DebugWaits(plan, str(layout.cell), debug_waits)
        stalls = Stalls(plan.world_size)
        unseen_thread(_watch, stalls, debug_waits, interrupts, plan).start()
        _run(SessionCell(layout, plan, memory), debug_waits, stalls, interrupts)
        link.tell(messages.Saved())
        values = (memory.copied | memory.kept).values()
        keeper.send({"keeps": any(each.has_stayed for each in values), "size": sum(each.bytes for each in values)})
    leave()


def _run(cell: SessionCell, debug_waits: DebugWaits, stalls: Stalls, interrupts: "_Interrupts") -> None:
    run_cell(cell, debug_waits, stalls, interrupts)
    cell.report_failed_device()


class _Interrupts:
    """They strike only the cell's code, so that the notebook's changes are made wholly and the reply is sent."""

    is_lasting = True

    def __init__(self) -> None:
        self._is_waiting = False
        self.is_answered = threading.Event()
        """Set once the cell's code has had one, or has ended."""

    def install(self) -> None:
        signal.signal(signal.SIGINT, self._handle)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})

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


def _follow_environment(earlier: dict[str, str], order: Message) -> None:
    """Take over what differs from the last job's. What a cell has set here stays."""
    for name in earlier.keys() - order["env"].keys():
        os.environ.pop(name, None)
    os.environ.update(order["env"].items() - earlier.items())
    os.chdir(order["folder"])
    this_job.read_environment()
    for packages in map(str, Path(order["python"]).parents[1].glob("lib/*/site-packages")):
        if packages not in sys.path and order["has_packages"]:
            first_site = next((i for i, entry in enumerate(sys.path) if entry.endswith("-packages")), len(sys.path))
            sys.path.insert(first_site, packages)
    forget_listings()


def _watch(stalls: Stalls, debug_waits: DebugWaits, interrupts: _Interrupts, plan: Plan) -> None:
    """Take the orders of one job's agent."""
    answered = interrupts.is_answered
    with link.dial() as lifeline, suppress(OSError):  # That job is over.
        orders = Channel(lifeline)
        orders.send(messages.Lifeline(rank=link.rank).encode())
        while True:
            if not select.select([lifeline], [], [], CHECK_S)[0]:
                stalls.check()
            elif (order := orders.receive()[0])["kind"] != messages.Interrupt.kind:
                debug_waits.obey(order)
            elif plan.world_size > 1 and not answered.wait(collectives.STUCK_S) and collectives.break_groups():
                _say_that_it_was_stuck((plan.session or {})["name"])
    debug_waits.close()


def _say_that_it_was_stuck(session: str) -> None:
    text = (
        f"Rank {link.rank} was stuck, as in a collective that another rank had left, so the process group has been "
        "broken off. The session keeps its variables. To go on, call destroy_process_group() and "
        f"init_process_group(), and wrap the model again; to start afresh, `%train end {session} --discard`."
    )
    link.tell({"kind": "note", "text": text, "is_warning": True}, in_order=False)


def _end_with(line: socket.socket) -> None:
    """End this rank's processes if the keeper dies."""
    watch = select.poll()
    watch.register(line, select.POLLHUP)
    watch.poll()
    kill_descendants()
    os.killpg(0, signal.SIGKILL)
