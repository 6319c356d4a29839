"""Starts a stored job's or session's machine and logs in, for a user who has asked for results. A look never does."""

import time

from ..backends import asking, backend_of
from ..jobs.folder import JobFolder
from ..jobs.sessions import SessionFolder
from ..runtime.folder.state import State
from . import supervision
from .decide import OUT_OF_TOUCH

_NEWS_S = 30
"""A supervisor that could not reach the machine tries again within this time, in whichever process it runs."""


def _has_power_options(folder: JobFolder) -> bool:
    # Those of a job that came from a file are somebody else's commands.
    return not folder.record.is_loaded and bool(folder.spec.extra.keys() & {"power_on", "power_off"})


def wake(folder: JobFolder) -> None:
    if _has_power_options(folder):
        backend_of(folder).wake()


def log_in(folder: JobFolder) -> bool:
    """Ask the user for the password of the job's host, if its login is lost. Returns whether to go on waiting."""
    if folder.record.is_loaded or "host" not in folder.spec.extra:
        return False
    return asking.is_main_thread() and asking.is_possible() and backend_of(folder).log_in()


def is_away(state: State) -> bool:
    return state.is_stuck or state.reason.startswith(OUT_OF_TOUCH)


def for_job(folder: JobFolder) -> None:
    """Unless the job has ended, log in. Start a machine that is off, and wait until the job's state shows that."""
    if folder.state().status.is_final:
        return
    wake(folder)
    log_in(folder)
    if not _has_power_options(folder):
        return
    deadline = time.monotonic() + _NEWS_S
    while time.monotonic() < deadline:
        if not is_away(supervision.current(folder)[1]):
            return
        time.sleep(0.1)


def for_session(session: SessionFolder) -> None:
    """Start the session's machine, unless nothing of the session is there any more."""
    if session.exists and session.about.is_launched and not session.released.exists():
        wake(session)
        log_in(session)
        for job in session.unfinished_jobs():
            for_job(job)
