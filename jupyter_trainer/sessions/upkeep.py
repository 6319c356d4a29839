"""Finds out how sessions are, and removes what is left of those that have ended."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .. import backends, console
from ..capture.session import replica
from ..capture.session.placeholder import describe, placeholders
from ..client.job import POLL_S, Job
from ..errors import JobNotFoundError, OptionError, TrainerError, did_you_mean
from ..jobs import home, sessions
from ..jobs.folder import JobFolder
from ..jobs.sessions import SessionFolder
from ..runtime.folder import disk
from ..workers import releases, session_workers, supervision

_timers: dict[Path, threading.Timer] = {}


def named(title: str) -> list[SessionFolder]:
    """List the sessions of that name, oldest first. Raises if there is none."""
    if not (found := sessions.named(title)):
        known = [each.title for each in sessions.all_sessions()]
        advice = did_you_mean(title, known) or f" {console.command('sessions')} shows those that there are."
        raise OptionError(f'There is no session "{title}".{advice}')
    return found


@contextmanager
def naming_a_full_disk(title: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not disk.is_full(error):
            raise
        raise TrainerError(
            f"The disk of {home.home()} is full. Session {title} keeps its values. Make room, and try again."
        ) from None


def running_jobs(session: SessionFolder) -> list[JobFolder]:
    """Looking at them has someone supervise them, which those behind them wait for."""
    for job in session.unfinished_jobs():
        with suppress(TrainerError):  # It has just been deleted.
            supervision.current(job)
    return session.unfinished_jobs()


def await_last_jobs(session: SessionFolder) -> None:
    """Wait for the results of the job that was in a session when that ended."""
    began = time.monotonic()
    for folder in running_jobs(session):
        with suppress(JobNotFoundError):  # It has just been deleted.
            while not Job(folder).awaited_state(began).status.is_final:
                time.sleep(POLL_S)
    session.unfinished_jobs()


def survey(session: SessionFolder, *, asks_backend: bool = True) -> None:
    """Bring `about` up to date, and free the instances of a session that has no more use for them."""
    jobs, about = running_jobs(session), session.about
    if not about.is_launched or (jobs and not about.has_run) or releases.is_newer(session):
        return None
    if not (about.has_run or jobs) and releases.is_ours(session):
        return remove(session)
    if not about.ending and (asks_backend or time.time() > about.ends_at):
        session_workers.look(session)
    if time.time() > about.ends_at and not session.plan_of_hosts.can_save:
        _end_if_needless(session)
    about = session.about
    if about.ending and not jobs and not session.released.exists() and (about.is_lost or not has_values(session)):
        session_workers.release(session)
    return None


def _end_if_needless(session: SessionFolder) -> None:
    """End an idle session that cannot save, if a living kernel has all its values. It cannot tell that itself."""
    with suppress(TimeoutError), sessions.turn(session.title).acquire(timeout=0):  # It is just being given a cell.
        if not has_values(session):
            session_workers.note_end(session, "it was idle", is_lost=False)


def survey_when_idle(session: SessionFolder) -> None:
    """Have this kernel free a session that cannot save on time, if it needs nothing of it by then."""

    def look() -> None:
        with suppress(TrainerError, OSError):  # It has been removed, or else ends after its hold.
            survey(session, asks_backend=False)

    if earlier := _timers.get(session.path):
        earlier.cancel()
    timer = _timers[session.path] = threading.Timer(session.about.ends_at + 1 - time.time(), look)
    timer.daemon = True
    timer.start()


def has_values(session: SessionFolder) -> bool:
    """Whether it has, or may have, anything that no living kernel has."""
    about = session.about
    may_have_more = (about.jobs or about.unreported) and not about.is_lost and not session.released.exists()
    return bool(session.kept or may_have_more) or session.has_unseen_results


def remove(session: SessionFolder, loss: str = "") -> None:
    """Remove a session and its instances. `loss` is what this notebook's placeholders are to say from now on."""
    mark_lost(session, loss or f"Session {session.title} has been removed.")
    session_workers.remove(session)
    replica.forget(session.path)


def mark_lost(session: SessionFolder, loss: str) -> None:
    for where in placeholders(shell.user_ns).values() if (shell := console.shell()) else ():
        if where.folder == session.path:
            where.loss = where.loss or loss


def loss_of(session: SessionFolder) -> str:
    """Say in one sentence how a session was lost."""
    why = session.about.ending
    return f"Session {session.title} was lost{' ' if why.startswith('in job ') else ': '}{why}."


def account_of_loss(session: SessionFolder) -> str:
    """Say how a session was lost, which values went with it, and what to do next."""
    mark_lost(session, loss := loss_of(session))
    values = [f"{name} ({describe(each)}, made by job {each.job})" for name, each in session.kept.items()]
    if not values:
        return f"{loss} It kept no values, and its next cell begins in new processes."
    return (
        f"{loss} With it went {', '.join(values)}. After {console.command(f'end {session.title}')}, "
        "a cell with that name begins a new session."
    )


def status_of(session: SessionFolder, *, is_busy: bool) -> str:
    about = session.about
    if about.ending:
        return "Lost" if about.is_lost else "Saved"
    return "Starting" if not about.has_run and not is_busy else "Running" if is_busy else "Idle"


def listing(backend: str | None = None, *, asks_backends: bool = True) -> list[dict[str, Any]]:
    """Describe the sessions that live, and those that have ended with values saved or lost."""
    rows = []
    for session in sessions.all_sessions():
        if backends.covers(backend, session.spec.backend):
            try:
                survey(session, asks_backend=asks_backends)
            except (TrainerError, OSError) as error:
                console.warn(f"Session {session.title} is shown as it was last seen. {error}")
            about = session.about
            if session.exists and about.is_launched and (not about.ending or has_values(session)):
                rows.append(_row(session))
    return rows


def _row(session: SessionFolder) -> dict[str, Any]:
    about, spec, jobs = session.about, session.spec, session.unfinished_jobs()
    idle_s, ends_at = (0, about.closes_at) if jobs else (max(0, time.time() - about.used), about.ends_at)
    return {
        "name": session.title,
        "backend": spec.backend,
        "status": status_of(session, is_busy=any(job.state().started for job in jobs)),
        "reason": about.ending or ("" if releases.is_ours(session) else str(releases.refusal_to_call(session))),
        "nodes": spec.size,
        "gpus": 0 if about.ending else spec.total_gpus,
        "idle_s": round(idle_s, 1),
        "ends_in_s": None if about.ending or not ends_at else max(0, round(ends_at - time.time())),
        "jobs": [job.name for job in jobs],
        "kept": [
            {"name": name, "bytes": each.bytes, "type": each.type, "job": each.job, "obstacle": each.obstacle}
            | {"shared_bytes": each.shared_bytes, "shared_with": each.shared_with}
            for name, each in session.kept.items()
        ],
    }


def clean(older_than_s: float, backend: str | None) -> None:
    """Remove the sessions that have ended and were last used that long ago. Those that live are left alone."""
    for session in sessions.all_sessions():
        try:
            if backends.covers(backend, session.spec.backend):
                with sessions.turn(session.title).acquire(timeout=0):
                    survey(session)
                    about = session.about
                    if not about.is_launched or (about.ending and time.time() - about.used >= older_than_s):
                        remove(session, f"`clean` has removed what session {session.title} had saved.")
        except TimeoutError:
            continue  # It is just being given a cell.
        except (TrainerError, OSError) as error:
            console.warn(f"Session {session.title} stays. {error}")
