"""Brings the replies of a session's jobs into the notebook, in their order."""

import time
from contextlib import suppress

from .. import console, interrupts
from ..backends import backend_of
from ..capture.files import session_listing
from ..capture.results.variables import Results
from ..capture.session import replica as replicas
from ..capture.session.receiving import Receipt, give_up
from ..capture.session.replica import Replica
from ..client.job import Job
from ..client.results import delivery
from ..client.results.library_orders import Orders
from ..errors import JobNotFoundError, TrainerError
from ..jobs.folder import JobFolder
from ..jobs.sessions import SessionFolder, reply_of, session_of, this_kernel
from ..runtime.folder.state import State
from ..runtime.status import Status
from ..workers import session_workers, supervision
from . import closing, upkeep

_POLL_S = 0.01
_CLOSING_S = 10
_ROOM_WAIT_S = 3
"""After the user has made room, a job needs a moment to notice."""


def take(folder: JobFolder) -> Results | None:
    """Take an ended job's reply. Returns None unless this kernel has sent the job, and has yet to take that."""
    replica = replicas.existing(session_of(folder).path)
    if not replica or folder.path not in (each.folder.path for each in replica.pending):
        return None
    while replica.pending and replica.pending[0].folder.path != folder.path:
        _take_unasked(replica)
    return _take_first(replica) if replica.pending else Results()


def awaited_state(job: Job, since: float) -> State:
    """Read the state of a session's job, for a caller that has waited `since` then. Raises if waiting is useless."""
    state = job.awaited_state(since)
    if state.is_disk_full and time.monotonic() - since > _ROOM_WAIT_S:
        raise TrainerError(
            f"{state.reason}, so nothing can come here from session {job.folder.spec.session}. It keeps its values, "
            f"and job {job.name} waits for room for its --hold. Make room, and run this cell again."
        )
    return state


def take_ended(replica: Replica) -> None:
    """Take the replies of the jobs that this kernel has left running in the session, as far as they have ended."""
    while replica.pending:
        with suppress(JobNotFoundError):  # It has been deleted.
            if not supervision.current(replica.pending[0].folder)[1].status.is_final:
                return
        _take_unasked(replica)


def catch_up(replica: Replica) -> None:
    """Wait for the jobs that this kernel has left running in the session, and take their replies."""
    while replica.pending:
        folder, shown, began = replica.pending[0].folder, console.LiveText("status"), time.monotonic()
        try:
            with suppress(JobNotFoundError):  # It has been deleted.
                while not awaited_state(Job(folder), began).status.is_final:
                    shown.show_status(
                        f"Waiting for job {folder.name}, which is ahead in session {replica.session.title}"
                    )
                    time.sleep(_POLL_S)
        except KeyboardInterrupt:
            stop = console.command(f"stop {folder.name}")
            shown.show(f"Job {folder.name} goes on in session {replica.session.title}. {stop} stops it.", lasting=True)
            raise
        shown.show("")
        _take_unasked(replica)


def _take_unasked(replica: Replica) -> None:
    folder = replica.pending[0].folder
    if not folder.exists:
        return give_up(replica)
    written = delivery.bring_files(folder)
    Orders(folder).carry_out()
    brought, state = _take_first(replica), folder.state()
    replica.arrived[folder.path] = Results(
        kept=brought.kept, changed=[*brought.changed, *brought.variables], shown=brought.shown
    )
    if state.status is not Status.COMPLETE:
        console.warn(
            f"Job {folder.name}, which was ahead in session {replica.session.title}, did not finish: {state.reason}"
        )
    elif names := delivery.listing([*brought.changed, *brought.variables, *written]):
        console.note(
            f"Job {folder.name}, which was ahead in session {replica.session.title}, has brought back {names}."
        )
    return delivery.require_whole(folder, brought)


def _take_first(replica: Replica) -> Results:
    folder, session = replica.pending[0].folder, replica.session
    with interrupts.held():
        if not reply_of(folder):
            give_up(replica)
            return Results()
        try:
            with delivery.reading(folder):
                receipt = Receipt(replica)
            delivery.take_over(folder, replica.namespace, receipt.results)
            receipt.close(has_failed=folder.state().error is not None)
            with delivery.reading(folder):
                delivery.bind_values(replica.namespace, receipt.take_parts())
        except BaseException:
            replica.reset(is_session_newer=False)
            raise
        if receipt.results.failures:
            replica.reset(is_session_newer=True)
    session.unfinished_jobs()
    session_listing.note_exchanged(session, folder)
    session.update(kernel=this_kernel())
    if replica.predecessor:
        upkeep.remove(replica.predecessor)
        replica.predecessor = None
    if receipt.results.kept and not replica.has_kept and not session.plan_of_hosts.can_save:
        has_holder = backend_of(session).layout.has_holder
        where = "that moves to a small pod without GPUs, if it has one. It waits" if has_holder else "it stays up"
        console.note(
            f"Session {session.title} has no place to save what it keeps for good. So when it is idle, {where} for "
            f"all of its --hold, and then that is lost. {console.command(f'end {session.title}')} saves it on "
            "this machine. With --storage CLAIM, a session saves there by itself."
        )
    replica.has_kept |= bool(receipt.results.kept)
    if session.exists and not session.plan_of_hosts.can_save and not session.about.kept:
        upkeep.survey_when_idle(session)
    return receipt.results


def loss_after(folder: JobFolder, state: State) -> str:
    """Explain a job's failure, if the cause is that its session was lost or its device has failed."""
    return loss_of(session_of(folder), state.reason, asks_backend=state.error is None)


def loss_of(session: SessionFolder, failure: str, *, asks_backend: bool = True) -> str:
    """Explain a cell's `failure`, if the cause is that its session was lost or its device has failed."""
    with suppress(TrainerError, OSError):  # It has been removed, or its next cell finds out.
        if f"Session {session.title} has ended" in failure:
            _await_end(session)
        upkeep.survey(session, asks_backend=asks_backend)
        if session.exists and session.about.is_lost:
            return upkeep.account_of_loss(session)
        if session.about.failed_device and not (session.about.ending or session.about.jobs):
            return closing.retire(session)
    return ""


def _await_end(session: SessionFolder) -> None:
    deadline = time.monotonic() + _CLOSING_S
    while not (session.about.ending or session_workers.look(session).is_over) and time.monotonic() < deadline:
        time.sleep(0.1)
