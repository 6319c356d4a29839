"""Sees to it that a session either takes the next job, or is known to have ended and saved."""

import time
from contextlib import suppress
from typing import Any

from .. import console
from ..errors import TrainerError
from ..jobs import sessions
from ..jobs.sessions import SessionFolder
from ..workers import connections, releases, session_workers
from . import saved, upkeep

_SOON_S = 120
"""A session that ends by itself within this time might do so while a cell's inputs are being packed."""
_LEAVING_S = 10
"""How long the backend gets to notice the end of a worker that no longer answers."""


def make_ready(session: SessionFolder) -> None:
    """Call it after a `survey`, when the session is about to be used."""
    if not (session.about.ending or releases.is_ours(session)):
        upkeep.survey(session)
        if not session.about.ending:
            raise releases.refusal_to_call(session)
    about = session.about
    if about.jobs and about.idle_s < _SOON_S and connections.is_live(session):
        with suppress(OSError, TrainerError):  # The job will say so.
            session_workers.renew(session)  # The jobs ahead may end while this cell's inputs are being packed.
    if about.ending or about.jobs or not about.has_run:
        return
    if about.failed_device:
        console.warn(retire(session))
    elif about.ends_at - time.time() < _SOON_S:
        _renew_or_await_end(session)


def _renew_or_await_end(session: SessionFolder) -> None:
    shown, heard_at = console.LiveText("status"), time.monotonic()
    while not session.about.ending and time.monotonic() - heard_at < _LEAVING_S:
        with suppress(OSError, TrainerError):  # It has left. If it is only out of reach, the job will say so.
            if session_workers.renew(session):
                break
            heard_at = time.monotonic()
            shown.show_status(f"Session {session.title} is saving its values")
        time.sleep(0.1)
        upkeep.survey(session)
    shown.show("")


def save(session: SessionFolder, refusal: str, advice: str) -> dict[str, Any]:
    """Have a live session write its variables out, and return the `about` of that package.

    If it cannot, the error has the cause between the `refusal` and the `advice`.
    """
    shown = console.LiveText("status")
    try:
        return session_workers.save(session, lambda: shown.show_status(f"Session {session.title} is saving its values"))
    except session_workers.NotSavedError as cause:
        raise TrainerError(f"{refusal} ({cause}). {advice}") from None
    except OSError as error:
        raise TrainerError(f"Session {session.title} does not answer ({error}), and goes on. Try again.") from None
    finally:
        shown.show("")


def finish(session: SessionFolder, why: str) -> None:
    """End a session that has just saved. Its instances are removed only once that is on this machine."""
    saved.package_of(session)
    session_workers.note_end(session, why, is_lost=False)
    session_workers.release(session)


def retire(session: SessionFolder) -> str:
    """End a session whose device has failed, as only new processes can use that again. Returns what has been saved."""
    with sessions.turn(session.title):
        why = session.about.failed_device
        about = save(
            session,
            f"Session {session.title} takes no more cells, as {why}, and it could not save what it keeps",
            f"{console.command(f'end {session.title} --discard')} gives that up.",
        )
        finish(session, why)
        lost = [name for name in session.kept if name in about["unsaved"]]
        if shell := console.shell():
            saved.mark_unsaved(session, about["unsaved"], shell.user_ns)
        with session.changing() as known:
            known.kept = {name: facts for name, facts in known.kept.items() if name not in lost}
    return " ".join(
        [
            f"Session {session.title} has ended, as {why}.",
            *([f"It has saved {', '.join(session.kept)}."] if session.kept else []),
            *([f"It could not save {', '.join(lost)}."] if lost else []),
            "Its next cell begins in new processes.",
        ]
    )
