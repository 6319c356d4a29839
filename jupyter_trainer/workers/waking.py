"""Starts the machine of a stored job or session, for a user who has asked for its results. A look never does."""

import time

from ..backends import backend_of
from ..jobs.folder import JobFolder
from ..jobs.sessions import SessionFolder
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


def for_job(folder: JobFolder) -> None:
    """Unless the job has ended, start its machine, and wait until its state no longer says that this is away."""
    if folder.state().status.is_final or not _has_power_options(folder):
        return
    wake(folder)
    deadline = time.monotonic() + _NEWS_S
    while time.monotonic() < deadline:
        state = supervision.current(folder)[1]
        if not (state.is_stuck or state.reason.startswith(OUT_OF_TOUCH)):
            return
        time.sleep(0.1)


def for_session(session: SessionFolder) -> None:
    """Start the session's machine, unless nothing of the session is there any more."""
    if session.exists and session.about.is_launched and not session.released.exists():
        wake(session)
        for job in session.unfinished_jobs():
            for_job(job)
