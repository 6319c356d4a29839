"""Sees to it that a job that has not ended has a supervisor. There is no daemon: whoever looks at it may become one."""

import contextvars
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace

from filelock import BaseFileLock, Timeout

from .. import interrupts
from ..backends.base import Backend
from ..errors import JobNotFoundError, TrainerError
from ..jobs import diagnostics
from ..jobs.folder import JobFolder
from ..runtime.folder import disk
from ..runtime.folder.layout import load_if_there
from ..runtime.folder.state import State
from . import notifying
from .choice import backend_of
from .dealing import watcher
from .dealing.backend import WAITING
from .dealing.deal import Deal, deal_of
from .phase import EndRequest, Phase, awaits_its_turn, phase_of
from .supervisor import Supervisor

_FIRST_LOOK_S = 10
_PHASE_REASONS = {Phase.QUEUED: WAITING, Phase.RESTARTING: "Starting again"}


@dataclass(frozen=True)
class _Running:
    supervisor: Supervisor
    is_over: threading.Event = field(default_factory=threading.Event)


_running: dict[tuple[str, str], _Running] = {}


def _key(folder: JobFolder) -> tuple[str, str]:
    """Identify a job by its path too, as one that was found on a cluster may be in two homes."""
    return str(folder.path), folder.record.id


def current(folder: JobFolder) -> tuple[Phase, State]:
    """Return the job's phase and state now, and supervise it if nobody does."""
    phase, state = _look_at(folder)
    if phase is Phase.ENDED:
        notifying.see_to(folder)
    return phase, state


def _look_at(folder: JobFolder) -> tuple[Phase, State]:
    state = folder.state()
    if state.status.is_final:
        return Phase.ENDED, state
    if deal := deal_of(folder):
        watch(deal)
        state = folder.state()
    if _key(folder) not in _running and (folder.end_request.exists() or not awaits_its_turn(folder)):
        try:
            _take_over(folder)
        except JobNotFoundError:
            raise
        except TrainerError as error:  # Its backend cannot be loaded.
            return phase_of(folder, state), replace(state, reason=str(error), is_stuck=True)
        state = folder.state()
    phase = phase_of(folder, state)
    if phase is Phase.ENDED:
        return phase, state
    if remark := load_if_there(deal.status if deal and phase is Phase.QUEUED else folder.remark, State):
        state = replace(state, reason=remark.reason, is_stuck=remark.is_stuck)
    return phase, replace(state, status=phase.status(state), reason=state.reason or _PHASE_REASONS.get(phase, ""))


def watch(deal: Deal, lock: BaseFileLock | None = None) -> None:
    """See to it that a sweep's deal is watched. Whoever has sent it passes its `lock` on."""
    watcher.watch(deal, watcher.Supervising(current, launch_alone, request_end), lock)


def launch_alone(trial: JobFolder, variables: dict[str, str]) -> None:
    """Take a trial from a deal that has no dealer, and launch it as a job of its own."""
    with suppress(Timeout), (lock := trial.lock()):  # Someone is stopping it.
        trial.queued.write_text(lock.lock_file)
        for mark in (trial.dealer, trial.delivered):
            disk.remove_file(mark)
        launch(trial, backend_of(trial), lock, variables).result()


def _take_over(folder: JobFolder) -> None:
    """Supervise the job unless someone does, and then wait a moment for the first news."""
    lock = folder.lock()
    with interrupts.held():
        try:
            lock.acquire()
        except (Timeout, OSError):  # Another process has it, or this one may only read.
            return
        try:
            supervisor = Supervisor(folder, backend_of(folder), lock)
        except BaseException:
            lock.release()
            raise
        _in_thread(folder, supervisor, supervisor.run)
    supervisor.has_looked.wait(_FIRST_LOOK_S)


def launch(folder: JobFolder, backend: Backend, lock: BaseFileLock, variables: dict[str, str]) -> Future[None]:
    """Start a stored job under the `lock` that the caller holds, and go on to supervise it.

    That happens in a thread, where no interrupt can cut a request in two. The future tells how the launch went.
    """
    supervisor, launched = Supervisor(folder, backend, lock), Future[None]()

    def launch_and_run() -> None:
        try:
            supervisor.launch(variables)
        except Exception as error:
            supervisor.close()
            launched.set_exception(error)
        else:
            launched.set_result(None)
            supervisor.run()

    lock.acquire()  # With no gap in which Jupyter's server could take over: it may lack this kernel's credentials.
    _in_thread(folder, supervisor, launch_and_run)
    return launched


def _in_thread(folder: JobFolder, supervisor: Supervisor, work: Callable[[], None]) -> None:
    key = _key(folder)

    def run() -> None:
        try:
            with diagnostics.about(folder):
                work()
                notifying.see_to(folder)
        finally:
            if _running.get(key) is running:
                del _running[key]
            supervisor.has_looked.set()
            running.is_over.set()

    # The context has the cell that a launch's messages belong to.
    thread = threading.Thread(
        target=contextvars.copy_context().run, args=(run,), name=f"job {folder.name}", daemon=True
    )
    running = _running[key] = _Running(supervisor)
    thread.start()


def pause(folder: JobFolder, seconds: float) -> None:
    """Sleep, but only until the job has ended, if this process supervises it."""
    deadline = time.monotonic() + seconds
    if running := _running.get(_key(folder)):
        running.is_over.wait(seconds)
    if (left_s := deadline - time.monotonic()) > 0 and not folder.state().status.is_final:
        time.sleep(left_s)


def request_end(folder: JobFolder, request: EndRequest) -> None:
    """Ask the job's supervisor to end it without its lead. Does not wait."""
    if not folder.state().status.is_final:
        request.write(folder)
    if running := _running.get(_key(folder)):
        running.supervisor.wake.set()


def claim(folder: JobFolder) -> None:
    """Have the results of a job that has only been visited come to this machine."""
    if folder.visiting.exists():
        folder.visiting.unlink()
        if visitor := _running.get(_key(folder)):
            visitor.supervisor.wake.set()
            visitor.is_over.wait()
        disk.remove_file(folder.status)
