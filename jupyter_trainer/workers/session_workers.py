"""A session's workers: whether they live, having them save, and removing them."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from ..backends import Backend, Observation, backend_of
from ..backends.resuming import resuming
from ..errors import TrainerError
from ..jobs import home
from ..jobs.diagnostics import catching_faults
from ..jobs.sessions import SessionFolder, cause_in
from ..runtime.folder import disk
from ..runtime.folder.layout import load_if_there
from ..runtime.folder.state import State
from ..runtime.protocol import messages, sync, transfer
from ..runtime.protocol.wire import Channel
from ..runtime.status import Status
from . import connections, releases

_LEAVING_S = 12
"""For ranks on this machine to flush their files."""


def can_save(backend: Backend) -> bool:
    """Whether the folder of a session's first host outlives it."""
    return backend.layout.shares_files or backend.layout.keeps_files or bool(backend.spec.storage)


def is_elsewhere(session: SessionFolder) -> bool:
    return backend_of(session).is_remote


def look(session: SessionFolder) -> Observation:
    """Ask the backend about a session that is not known to have ended, and note it if it has."""
    backend = backend_of(session)
    with catching_faults(session):
        seen = backend.inspect(session)
    note_time_limit(session, seen)
    if seen.is_over or (session.about.has_run and (seen.failure or seen.loss) and releases.is_ours(session)):
        said = load_if_there(session.status, State) if backend.layout.shares_files else None
        cause = (said and said.reason) or cause_in(seen.failure or seen.loss) or "one of its processes has ended"
        if seen.is_in_holder:
            session.update(is_in_holder=True, has_run=True)
        if (said.status if said else seen.outcome) is not Status.COMPLETE:
            note_end(session, cause, is_lost=True)
        elif session.plan_of_hosts.can_save or seen.is_in_holder:
            about = session.about
            is_at_limit = about.closes_at and (about.jobs or about.ends_at == about.closes_at)
            note_end(session, "its time limit was near" if is_at_limit else "it was idle", is_lost=False)
        elif session.kept:
            note_end(session, "it was idle for all of its --hold, and had no --storage to save to", is_lost=True)
        else:
            session.note_copied({})
            note_end(session, "it was idle", is_lost=False)
    return seen


def note_time_limit(session: SessionFolder, seen: Observation) -> None:
    if seen.closes_in_s is not None:
        closes_at = time.time() + seen.closes_in_s
        with suppress(OSError), session.changing() as about:  # The disk is full, and the next look notes it.
            if abs(closes_at - (about.closes_at or 0)) > 1:
                about.closes_at = closes_at


def note_end(session: SessionFolder, why: str, *, is_lost: bool) -> None:
    with session.changing() as about:
        if not about.ending:
            if is_lost:
                about.kept = {name: asdict(facts) for name, facts in session.kept.items() if facts.has_stayed}
            about.ending, about.is_lost = why, is_lost


def renew(session: SessionFolder) -> bool:
    """Have an idle session wait for a job. Returns False if it is closing, and raises if it does not answer."""
    with connections.call(session) as worker:
        worker.send(messages.Renew().encode())
        return not worker.receive()[0]["is_closing"]


class NotSavedError(Exception):
    """A session has answered that it could not save. The text says why."""


def save(session: SessionFolder, on_wait: Callable[[], None]) -> dict[str, Any]:
    """Have a live session write its variables out, and return the `about` of that package."""

    def ask(progress: sync.Progress) -> bytes:
        with connections.call(session) as worker:
            worker.send(messages.Save().encode())
            while (reply := worker.receive())[0].get("is_busy"):
                progress(0, 0)
        if problem := reply[0].get("problem"):
            raise NotSavedError(problem)
        return reply[1]

    if is_elsewhere(session):  # What an `end` that was given up has brought here is out of date.
        for outdated in session.path.glob(f"{session.results.name}*"):
            outdated.unlink()
    return dict(json.loads(resuming(ask, lambda done, total: on_wait())))


def bring_saved(session: SessionFolder, progress: sync.Progress) -> None:
    """See to it that the session's folder here has what it has saved, starting its first host again if need be."""

    def fetch(progress: sync.Progress) -> None:
        with _call_or_revive(session) as worker:
            worker.send(messages.Get().encode())
            transfer.receive(worker, session.path, home.cache(), progress)

    if is_elsewhere(session) and not session.results.exists():
        resuming(fetch, progress)


def _call_or_revive(session: SessionFolder) -> Channel:
    backend, deadline = backend_of(session), time.monotonic() + session.spec.start_timeout
    has_revived = False
    if releases.is_newer(session):
        raise releases.refusal_to_call(session)
    while True:
        with catching_faults(session):
            seen = backend.inspect(session)
            if seen.is_over and not has_revived:
                has_revived = backend.revive(session)
                if not has_revived:
                    raise TrainerError("its instances have been removed, with what they had saved")
                releases.note_revived(session)
                deadline = min(deadline, time.monotonic() + 120)
        try:
            if seen.is_up:
                return connections.call(session)
        except (OSError, TrainerError):  # Mostly, it is not listening yet.
            if not releases.can_call(session):
                raise
        if time.monotonic() > deadline:
            raise TrainerError(f"its first instance does not answer. {seen.failure or seen.waiting}".rstrip(". "))
        time.sleep(0.1)


def release(session: SessionFolder) -> None:
    """Remove the instances. A host that answers first lets its ranks end in order, and empties its `--storage`."""
    backend = backend_of(session)
    has_claim = bool(session.spec.storage) and session.about.has_run and _has_instances(session)
    with (
        suppress(OSError, TrainerError),
        _call_or_revive(session) if has_claim else connections.call(session) as host,
    ):  # It is gone.
        host.send(messages.Release().encode())
        host.receive()
        deadline = time.monotonic() + (
            _LEAVING_S if has_claim or not backend.is_remote or session.spec.data or backend.has_storage else 0
        )
        while time.monotonic() < deadline and backend.inspect(session).is_up:
            time.sleep(0.02)
    connections.close(session)
    with catching_faults(session):
        backend.remove(session)
    if not session.results.exists():
        session.note_copied({})
    session.released.touch()


def _has_instances(session: SessionFolder) -> bool:
    return session.about.is_launched and not session.released.exists()


def remove(session: SessionFolder) -> None:
    """Remove the instances, and all that is stored of the session."""
    if _has_instances(session):
        release(session)
    chunks = [path.name for path in session.data.glob("*")]
    with session.changing():
        disk.remove_file(session.path / "job.json")
        disk.remove_tree(session.path)
    home.cache().drop_unused(chunks)
