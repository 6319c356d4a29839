"""Starts a sweep: stores its trials, on one copy of the inputs, and leaves them with workers that need no notebook."""

import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import copy_context
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from filelock import BaseFileLock, FileLock

from .. import console, interrupts
from ..backends import Backend, asking, backend_for, environment
from ..backends.capabilities import StartsSweeps
from ..client.job import Job
from ..client.submitting.starter import Starter
from ..errors import TrainerError
from ..jobs import home, home_size
from ..jobs.diagnostics import catching_faults
from ..jobs.folder import JobFolder
from ..jobs.summaries import InputSummary
from ..runtime.folder import disk
from ..workers import notifying, supervision
from ..workers.dealing import sending, watcher
from ..workers.dealing.deal import Deal, Terms, remove_finished
from .membership import Membership


@dataclass(frozen=True)
class Trial:
    member: Membership
    choice: dict[str, int]
    """The index of each variable's value."""
    summary: InputSummary | None


def start(starter: Starter, trials: list[Trial]) -> list[Job]:
    """Store and send the trials. If that fails or is interrupted, nothing of them is left."""
    backend, name = backend_for(starter.spec, starter.notebook_folder), trials[0].member.name
    folders: list[JobFolder] = []
    deals: list[tuple[Deal, BaseFileLock]] = []
    with interrupts.held(), asking.attended(), _storing() as mark:
        try:
            starter.prepare_place()
            if not backend.is_remote:  # Elsewhere, a deal goes when its last trial has been fetched.
                remove_finished(starter.spec.backend)
            with catching_faults():
                interrupts.allowed(backend.wake)
            if isinstance(backend, StartsSweeps):
                interrupts.allowed(lambda: _store(starter, trials, mark, folders))
                interrupts.allowed(lambda: _start_as_one(backend, name, folders, starter.variables))
            else:
                _start_dealers(backend, name, len(trials), starter.variables, deals)
                interrupts.allowed(lambda: _store(starter, trials, mark, folders))
                _deal_out(folders, [deal for deal, _ in deals])
                for deal, _ in deals:
                    _send(deal, starter.variables)
        except BaseException as error:
            _remove(folders, deals)
            if isinstance(error, OSError):
                raise starter.explained(error, folders[0] if folders else JobFolder(home.home())) from None
            raise
        for deal, lock in deals:
            supervision.watch(deal, lock)
    return list(map(Job, folders))


@contextmanager
def _storing() -> Iterator[str]:
    """Hold a lock by which trials that have not been sent know that they still will be. Yields its path."""
    path = home.private_folder("sweeps") / secrets.token_hex(8)
    try:
        with FileLock(path):
            yield str(path)
    finally:
        Path(path).unlink(missing_ok=True)


def _store(starter: Starter, trials: list[Trial], mark: str, folders: list[JobFolder]) -> None:
    """Add each trial's folder to `folders` as soon as it exists."""
    first, lock = home.create_locked(trials[0].member.trial_name, is_fresh=starter.has_fresh_name)
    with ExitStack() as held:
        held.callback(lock.release)
        folders.append(first)
        record = starter.write_inputs(first)
        payload = first.payload_names()
        held.enter_context(home.creating())
        others = home.create_many([trial.member.trial_name for trial in trials[1:]])
        for index, trial in enumerate(trials):
            if index:
                folders.append(next(others))
                folders[-1].link_from(first, payload)
            folders[-1].queued.write_text(mark)
            starter.plan.trial = trial.choice
            own = replace(record, family=trial.member.trial_name, sweep=asdict(trial.member))
            starter.complete(folders[-1], replace(own, bytes_sent=0) if index else own, trial.summary)
    if starter.spec.notify:
        notifying.store(folders, starter.spec.notify, trials[0].member.name)
    home_size.enforce(starter.spec.home_size)


def _start_as_one(backend: Backend, name: str, folders: list[JobFolder], variables: dict[str, str]) -> None:
    assert isinstance(backend, StartsSweeps)
    with catching_faults(folders[0]):
        backend.start_sweep(folders, name, variables)
    for folder in folders:
        environment.remember(folder, backend, variables)
        disk.remove_file(folder.queued)


def _start_dealers(
    backend: Backend, name: str, count: int, variables: dict[str, str], deals: list[tuple[Deal, BaseFileLock]]
) -> None:
    """Add each deal to `deals` as soon as it exists. Their dealers get ready while the trials are stored."""
    group = secrets.token_hex(8)
    for place, lanes in interrupts.allowed(lambda: sending.shares(backend, count)):
        deals.append(sending.store(backend, Terms(name, group, lanes, sending.lane_options(backend, place)), variables))
        try:
            _see_through(sending.start_dealer, deals[-1][0])
        except sending.NoDealerError as error:
            watcher.give_up_dealer(deals[-1][0], str(error))


def _see_through(work: Callable[[Deal], None], deal: Deal) -> None:
    """Do the work in a thread, where no interrupt can cut a request in two. One has it give up as soon as it can."""
    thread = ThreadPoolExecutor(1)
    done = thread.submit(copy_context().run, work, deal)
    thread.shutdown(wait=False)
    try:
        interrupts.allowed(lambda: asking.wait(done))
    except KeyboardInterrupt:
        for worker in (deal, *deal.lanes()):
            with suppress(OSError):  # That lane has just been removed.
                worker.end_request.touch()
        interrupts.error_of(done)
        raise


def _deal_out(folders: list[JobFolder], deals: list[Deal]) -> None:
    """Give each lane about as many trials. The order turns each round, so no deal gets all of one variable's value."""
    lanes = [deal for deal in deals for _ in range(deal.terms.lanes)]
    takers = [lanes[(index + index // len(lanes)) % len(lanes)] for index in range(len(folders))]
    for deal in deals:
        deal.take([folder for folder, taker in zip(folders, takers, strict=True) if taker is deal])


def _send(deal: Deal, variables: dict[str, str]) -> None:
    try:
        if not deal.no_dealer.exists():
            return _see_through(sending.send, deal)
    except sending.NoDealerError as error:
        watcher.give_up_dealer(deal, str(error))
    supervision.launch_alone(next(deal.unfinished()), variables)  # Trouble that all would have is raised in the cell.
    return console.warn(
        "This sweep goes on only while a kernel or Jupyter's server is running, as it cannot have a worker that gives "
        f"its trials their turns: {deal.no_dealer.read_text().rstrip('.')}."
    )


def _remove(folders: list[JobFolder], deals: list[tuple[Deal, BaseFileLock]]) -> None:
    for deal, lock in deals:
        deal.sent.unlink(missing_ok=True)
        deal.trial_list.unlink(missing_ok=True)
        with suppress(TrainerError, OSError):  # It stays, and `clean` says why.
            deal.end_if_done()
        lock.release()
    for folder in folders:
        with suppress(TrainerError):  # Likewise.
            Job(folder).delete() if folder.exists and not folder.dealer.exists() else home.discard(folder)
    home.cache().drop_unused()
