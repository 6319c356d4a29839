"""The main function of each process that runs the user's code.

A rank tells its worker `Ended` when that code is over, and `Saved` when nothing more is to come.
"""

import atexit
import gc
import io
import os
import select
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, Protocol

from ...errors import TrainerError
from .. import libraries, system
from ..context import this_job
from ..folder import disk
from ..folder.layout import Layout, load
from ..folder.plan import Plan
from ..libraries.pytorch import collectives
from ..processes import describe_exit, kill_descendants, unseen_thread
from ..protocol import messages
from ..protocol.letters import Letter
from ..protocol.wire import Channel, Message
from ..variables import models
from ..variables.references import living
from . import failures, leftovers, link, live, mail, unfinished
from .cell import Cell
from .debug_waits import DebugWaits
from .job_interrupts import JobInterrupts
from .stalls import CHECK_S, Stalls


def main() -> NoReturn:
    layout = Layout(Path(os.environ[link.FOLDER]))
    plan = load(layout.plan, Plan)
    debug_waits = DebugWaits(plan, str(layout.cell))
    stalls = Stalls(plan.world_size)
    leftovers.install()
    unseen_thread(take_orders, debug_waits.obey, stalls.check).start()
    unseen_thread(link.send_batches).start()
    if plan.command is None:
        run_cell(Cell(layout, plan), debug_waits, stalls, JobInterrupts(plan.world_size))
    else:
        _run_command(plan.command)
    link.tell(messages.Saved())
    leave()


def leave() -> NoReturn:
    """End as Python does, but for taking its modules apart, which with torch takes longer than a short job."""
    for library in libraries.imported():
        if library.before_exit:
            library.before_exit()
    unfinished.end_threads()
    atexit._run_exitfuncs()
    for file in living(io.IOBase.__base__):  # The abstract class itself is slow to test for.
        with suppress(Exception):  # Python's own exit passes over such errors too.
            file.flush()
    _flush()
    system.flush_c_streams()
    # Daemon threads are about to miss their globals, and in a notebook they never would.
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    vars(sys.modules["__main__"]).clear()
    gc.collect()
    system.flush_c_streams()
    os._exit(0)


class Interrupts(Protocol):
    """Decides where in a cell's run they may strike."""

    is_lasting: bool
    """Whether the process is to live on after the cell."""

    def before_inputs(self) -> None: ...

    def before_code(self) -> None: ...

    def after_code(self) -> None: ...


def run_cell(cell: Cell, debug_waits: DebugWaits, stalls: Stalls, interrupts: Interrupts) -> None:
    is_prepared = False
    error: BaseException | None = None
    try:
        try:
            interrupts.before_inputs()
            cell.prepare()
            is_prepared = True
            interrupts.before_code()
            with debug_waits.around(cell.namespace):
                cell.run()
            # While it can still be interrupted, as rank 0 may wait here for a rank that then fails.
            if this_job.world_size > 1:
                collectives.wait_for_queue(interrupts.before_code)
            cell.finish(has_succeeded=True)
        finally:
            interrupts.after_code()
    except BaseException as raised:
        error = raised
    if os.getpid() != link.process:
        # A child that the cell has forked must not report as the rank.
        raise error or SystemExit
    _flush()
    if error is None:
        link.tell(messages.Ended())
    elif isinstance(error, TrainerError) and not is_prepared:
        link.tell(messages.Ended(problem=str(error)))
    else:
        is_clean_exit = isinstance(error, SystemExit) and not error.code
        if not is_clean_exit:
            link.tell({"kind": "traceback", "text": failures.format_traceback(error)})
        report = messages.Ended(error=failures.describe(error) | {"cell": cell.filename}, is_clean_exit=is_clean_exit)
        link.tell(report, failures.pack(error, cell.namespace, cell.ledger, cell.is_portable))
        if link.rank and not is_clean_exit and not interrupts.is_lasting:
            if is_prepared and isinstance(error, KeyboardInterrupt):
                with suppress(Exception):  # Rank 0 names what it then lacks.
                    collectives.recover(has_failed=True)
                    cell.finish(has_succeeded=False)
            if is_prepared:
                with suppress(Exception):  # The notebook names what it then lacks.
                    cell.leave_part()
            # At once, as ranks that wait for this one in a collective wake when its sockets close.
            link.tell(messages.Saved())
            os._exit(1)
    if is_prepared:
        stalls.is_saving = True
        _save(cell, has_failed=error is not None)


def _save(cell: Cell, *, has_failed: bool) -> None:
    try:
        if this_job.world_size > 1:
            collectives.recover(has_failed=has_failed)
        cell.save()
        if link.rank == 0 and (problem := models.lost_by(Layout(Path(os.environ[link.FOLDER])))):
            link.tell(messages.Ended(problem=problem))
    except Exception as error:
        link.tell({"kind": "traceback", "text": traceback.format_exc()})
        problem = f"The cell ran, but its results could not be saved: {type(error).__name__}: {error}"
        if disk.is_full(error):
            problem += ". Give the job more disk, or bring back less with --out."
        link.tell(messages.Ended(problem=problem))
    _flush()


def _flush() -> None:
    live.flush()
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # The cell may have closed or replaced it.
            stream.flush()


def _run_command(command: str) -> None:
    # The command, which shares this process group, decides what a signal means.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    system.allow_interrupts()
    code = subprocess.call(command, shell=True)
    problem = f"The command {describe_exit(code)}. Its log may say why." if code else ""
    link.tell(messages.Ended(problem=problem))


def take_orders(obey: Callable[[Message], None], check: Callable[[], None]) -> None:
    """Take the worker's orders, `check` for stalls between them, and end this rank's processes if the worker dies."""
    with link.dial() as lifeline, suppress(OSError):  # The worker is gone.
        orders = Channel(lifeline)
        orders.send(messages.Lifeline(rank=link.rank).encode())
        while True:
            if not select.select([lifeline], [], [], CHECK_S)[0]:
                check()
            elif (order := orders.receive()[0])["kind"] == Letter.kind:
                mail.box.deliver(order)
            else:
                obey(order)
    kill_descendants()
    system.kill_own_group()
