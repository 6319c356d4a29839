"""`--session`: jobs take turns in instances whose ranks live on."""

import time
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property

from ..errors import TrainerError
from ..jobs.folder import JobFolder
from ..jobs.sessions import SessionFolder, session_of
from ..runtime.folder.layout import load, save
from ..runtime.folder.plan import InSession, Plan
from ..runtime.protocol import messages
from ..runtime.protocol.wire import Stream
from ..runtime.session.node import is_kept_in
from ..runtime.status import Status
from . import backend_of, entering, environment, session_hosts, standby
from .base import Backend, Observation
from .capabilities import Revives, prepare
from .hosted import HostedBackend

_KEEPER_WAIT_S = 120


class SessionBackend(HostedBackend):
    """Runs a job in its session. The session's folder exists before its first job starts."""

    def review(self, also_noted: frozenset[str] = frozenset()) -> list[str]:
        return type(self._inner)(replace(self.spec, keep_warm=None)).review(also_noted)

    def _join(self, folder: JobFolder, secrets: dict[str, str]) -> SessionFolder:
        """Queue the job, and start the session's instances if it is the first."""
        session, job = session_of(folder), load(folder.plan, Plan)
        own = InSession(**job.session or {})
        with session.changing() as about:
            is_first, about.is_launched = not about.is_launched, True
            about.jobs.append((folder.name, folder.record.id))
            about.idle_s = own.idle_s
        if is_first:
            same = ("nodes", "nproc", "roles", "working_dir", "start_timeout_s", "remote", "project", "own_env")
            hosts = InSession(own.name, own.folder, idle_s=own.idle_s, hold_s=own.hold_s, can_save=own.can_save)
            settings = {key: getattr(job, key) for key in same}
            save(session.plan, Plan(session.name, is_pool=True, session=asdict(hosts), **settings))
            backend_of(session).start(session, secrets)
        return session

    def _leave(self, folder: JobFolder) -> None:
        """A session whose only job has not begun is not worth keeping, and may well have the wrong shape."""
        session = session_of(folder)
        others = [job for job in session.unfinished_jobs() if job.path != folder.path]
        if session.exists and not (others or session.about.has_run or folder.state().started):
            session_hosts.remove(session)


class BesideSession(SessionBackend):
    """Where agents work in the job's own folder, they are started as for any job, and only borrow their ranks."""

    @cached_property
    def _agents(self) -> Backend:
        backend = type(self._inner)(replace(self.spec, gpus=None, nproc=self.spec.processes_per_node))
        backend.notebook_folder = self._inner.notebook_folder
        return backend

    def start(self, folder: JobFolder, secrets: dict[str, str]) -> None:
        session, deadline = self._join(folder, secrets), time.monotonic() + _KEEPER_WAIT_S
        while not all(is_kept_in(session.path, node) for node in range(self.spec.size)):
            if (seen := backend_of(session).inspect(session)).is_over or time.monotonic() > deadline:
                if session.about.has_run:
                    break  # The job's own agent says so.
                raise TrainerError(f"Session {session.title} has not started. {seen.failure}")
            time.sleep(0.005)
        self._agents.start(folder, secrets)

    def inspect(self, folder: JobFolder) -> Observation:
        return self._agents.inspect(folder)

    def connect(self, folder: JobFolder) -> Stream:
        return self._agents.connect(folder)

    def remove(self, folder: JobFolder) -> None:
        self._agents.remove(folder)
        self._leave(folder)


class WithinSession(SessionBackend):
    """Elsewhere the session's hosts start them, at the first `connect`."""

    def start(self, folder: JobFolder, secrets: dict[str, str]) -> None:
        self._join(folder, secrets)
        prepare(self._inner, folder, secrets)

    def inspect(self, folder: JobFolder) -> Observation:
        session = session_of(folder)
        if not session.exists or (session.about.ending and not _may_have_results(session, folder)):
            failure = f"Session {self.spec.session} has ended: {session.about.ending}."
            return Observation(is_over=True, failure=failure, is_permanent=True)
        if entering.turned_away(folder).exists():
            return Observation(is_over=True, failure="Its agent has left its session.", is_permanent=True)
        is_new = not entering.entered(folder).exists()
        seen = replace(standby.inspect(session, folder), is_permanent=True)
        session_hosts.note_time_limit(session, seen)
        if seen.outcome is Status.COMPLETE and _may_have_results(session, folder):
            with session.changing() as about:
                about.has_run = True
            session_hosts.look(session)
            return seen
        if seen.is_over and not seen.is_false_start:
            return replace(seen, outcome=None, failure=seen.failure or f"Session {session.title} has ended.")
        first = next(iter(session.unfinished_jobs()), folder)
        if (seen.is_up or seen.is_false_start) and first.path != folder.path and is_new:
            return Observation(waiting=f"Waiting for job {first.name}, which is ahead in the session", is_queued=True)
        if seen.is_false_start or (seen.is_queued and is_new and not session.about.has_run):
            return seen
        return replace(seen, failure=seen.failure or seen.loss, loss="")

    def revive(self, folder: JobFolder) -> bool:
        session = session_of(folder)
        if not (session.about.ending and _may_have_results(session, folder)):
            return False
        return isinstance(backend := backend_of(session), Revives) and backend.revive(session)

    def replace(self, folder: JobFolder) -> bool:
        """Make the session's instances anew, after a false start. No other loss is retried."""
        session = session_of(folder)
        backend = backend_of(session)
        session.restarting.touch()
        backend.remove(session)
        backend.start(session, environment.recall(folder))
        session.restarting.unlink()
        return True

    def connect(self, folder: JobFolder) -> Stream:
        session = session_of(folder)
        if not session.exists:
            raise ConnectionError("the job's session has been removed")
        return standby.connect(session, folder)

    def release(self, folder: JobFolder) -> None:
        self._leave(folder)
        if (session := session_of(folder)).exists:
            standby.open_for(session)

    def remove(self, folder: JobFolder) -> None:
        if folder.state().status.is_final:
            return
        self._leave(folder)
        if (session := session_of(folder)).exists and entering.entered(folder).exists():
            with suppress(OSError, TrainerError), entering.call_host(session) as host:  # The host has ended.
                host.send(messages.Drop(folder.record.id).encode())
                host.receive()


def _may_have_results(session: SessionFolder, folder: JobFolder) -> bool:
    """A session that closes at its time limit leaves the folder of the job that was in it, beside what it saves."""
    is_in = entering.entered(folder).exists() and not entering.turned_away(folder).exists()
    return is_in and bool((about := session.about).closes_at) and not about.is_lost and not session.released.exists()
