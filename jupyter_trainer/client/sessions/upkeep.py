"""Finds out how sessions are, and removes what is left of those that have ended."""

import time
from contextlib import suppress
from typing import Any

from ... import backends, console
from ...backends import session_hosts
from ...capture.session import tie
from ...capture.session.placeholder import describe, placeholders
from ...errors import TrainerError
from ...jobs import sessions
from ...jobs.folder import JobFolder
from ...jobs.sessions import SessionFolder
from ...lifecycle import supervision


def running_jobs(session: SessionFolder) -> list[JobFolder]:
    """Looking at them has someone supervise them, which those behind them wait for."""
    for job in session.unfinished_jobs():
        with suppress(TrainerError):  # It has just been deleted.
            supervision.current(job)
    return session.unfinished_jobs()


def survey(session: SessionFolder, *, asks_backend: bool = True) -> None:
    """Bring `about` up to date, and free the instances of a session that has no more use for them."""
    jobs, about = running_jobs(session), session.about
    if not about.is_launched or (jobs and not about.has_run):
        return None
    if not (about.has_run or jobs):
        return remove(session)
    if not about.ending and (asks_backend or time.time() - about.used > about.idle_s):
        session_hosts.look(session)
    about = session.about
    if about.ending and not jobs and not session.released.exists() and (about.is_lost or not has_values(session)):
        session_hosts.release(session)
    return None


def has_values(session: SessionFolder) -> bool:
    """Whether it has anything that no notebook has."""
    return bool(session.about.kept) or session.has_unseen_results


def remove(session: SessionFolder, loss: str = "") -> None:
    """`loss` is what this notebook's placeholders are to say from now on."""
    mark_lost(session, loss or f"Session {session.title} has been removed.")
    session_hosts.remove(session)
    tie.untie(session.path)


def mark_lost(session: SessionFolder, loss: str) -> None:
    for where in placeholders(shell.user_ns).values() if (shell := console.shell()) else ():
        if where.folder == session.path:
            where.loss = where.loss or loss


def loss_of(session: SessionFolder) -> str:
    """For one that `is_lost`, the sentence that says how."""
    why = session.about.ending
    return f"Session {session.title} was lost{' ' if why.startswith('in job ') else ': '}{why}."


def account_of_loss(session: SessionFolder) -> str:
    """That sentence, what is lost with it, and the way on."""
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
    """Those that live, and those that have ended with values saved or lost."""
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
    idle_s = 0 if jobs else max(0, time.time() - about.used)
    return {
        "name": session.title,
        "backend": spec.backend,
        "status": status_of(session, is_busy=any(job.state().started for job in jobs)),
        "reason": about.ending,
        "nodes": spec.size,
        "gpus": 0 if about.ending else spec.total_gpus,
        "idle_s": round(idle_s, 1),
        "ends_in_s": None if about.ending or jobs else max(0, round(about.idle_s - idle_s)),
        "jobs": [job.name for job in jobs],
        "kept": [
            {"name": name, "bytes": each.bytes, "type": each.type, "job": each.job, "obstacle": each.obstacle}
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
