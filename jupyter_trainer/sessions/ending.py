"""`end`."""

from .. import console
from ..capture.session import replica as replicas
from ..client.job import Job
from ..client.results import delivery
from ..errors import TrainerError
from ..jobs import sessions
from ..jobs.sessions import SessionFolder
from ..workers import releases
from . import closing, fetching, replies, saved, upkeep


def end(title: str, *, discard: bool = False) -> str:
    """End the session, and free its instances. Returns what has become of it."""
    found = upkeep.named(title)
    if not discard:
        with upkeep.naming_a_full_disk(title), sessions.turn(title):
            return _save_and_end(found[-1])
    for session in found:
        for job in session.unfinished_jobs() if releases.is_ours(session) else ():  # Another release's end with it.
            Job(job).kill()
        upkeep.remove(session, f"Session {title} was ended with --discard.")
    return f"Session {title} has ended, and what it kept is discarded."


def _save_and_end(session: SessionFolder) -> str:
    title, replica = session.title, replicas.existing(session.path)
    discard = console.command(f"end {title} --discard")
    if jobs := upkeep.running_jobs(session):
        stop = console.command(f"stop {jobs[0].name}")
        raise TrainerError(f"Job {jobs[0].name} runs in session {title}. Wait for it, {stop}, or {discard}.")
    if replica:
        replies.catch_up(replica)
    upkeep.survey(session)
    closing.make_ready(session)
    if session.exists and not session.about.ending and session.about.kept and replica:
        fetching.synchronize(title, replica.namespace)  # What the notebook has deleted need not be saved.
    if not session.exists or session.about.is_lost or not upkeep.has_values(session):
        upkeep.remove(session, upkeep.loss_of(session) if session.about.is_lost else "")
        return f"Session {title} has ended."
    if not session.about.ending:
        _save_all(session, discard)
        closing.finish(session, "`end` was called")
    saved.package_of(session)
    what = delivery.listing(list(session.kept)) or "its variables"
    return f"Session {title} has ended, and has saved {what} on this machine. A cell fetches what it uses."


def _save_all(session: SessionFolder, discard: str) -> None:
    refusal = f"Session {session.title} goes on, as it could not save what it keeps"
    about = closing.save(session, refusal, f"Fetch what you need, and then {discard}.")
    kept = session.kept
    if unsaved := {name: why for name, why in about["unsaved"].items() if name in kept}:
        raise TrainerError(
            f"Session {session.title} goes on, as it cannot save all that it keeps: {'; '.join(unsaved.values())}. "
            f"`del {', '.join(unsaved)}` and end it again, or give everything up with {discard}."
        )
