"""`--session`: jobs take turns in workers whose ranks live on."""

from contextlib import suppress
from dataclasses import asdict, replace

from ..backends import Observation, backend_of, environment
from ..errors import TrainerError
from ..jobs.folder import JobFolder
from ..jobs.sessions import SessionFolder, session_of
from ..runtime.folder.layout import load, load_if_there, save
from ..runtime.folder.plan import InSession, Plan
from ..runtime.folder.state import State
from ..runtime.protocol import messages
from ..runtime.status import Status
from . import connections, session_workers
from .reuse import ReusingBackend


class SessionBackend(ReusingBackend):
    """Runs a job in its session. The session's folder exists before its first job starts."""

    def review(self, also_noted: frozenset[str] = frozenset()) -> list[str]:
        return type(self._inner)(replace(self.spec, keep_warm=None)).review(also_noted)

    def _join(self, folder: JobFolder, secrets: dict[str, str]) -> SessionFolder:
        """Queue the job, and start the session's instances if it is the first."""
        session, job = session_of(folder), load(folder.plan, Plan)
        own = job.in_session
        with session.changing() as about:
            is_first, about.is_launched = not about.is_launched, True
            about.jobs.append((folder.name, folder.record.id))
            about.idle_s = own.idle_s
        if is_first:
            same = ("nodes", "nproc", "roles", "working_dir", "start_timeout_s", "remote", "project", "own_env")
            hosts = InSession(own.name, own.folder, idle_s=own.idle_s, hold_s=own.hold_s, can_save=own.can_save)
            settings = {key: getattr(job, key) for key in same}
            save(session.plan, Plan(session.name, is_pool=True, session=asdict(hosts), **settings))
            self._install_ahead(folder, secrets)
            backend_of(session).start(session, secrets)
        return session

    def _leave(self, folder: JobFolder) -> None:
        """Remove the session if this job was its only one and has not begun, as it may well have the wrong shape."""
        session = session_of(folder)
        others = [job for job in session.unfinished_jobs() if job.path != folder.path]
        # A job that was over between two looks has never been stored as running.
        state = load_if_there(folder.verdict, State) or folder.state()
        if session.exists and not (others or session.about.has_run or state.started):
            session_workers.remove(session)

    def start(self, folder: JobFolder, secrets: dict[str, str]) -> None:
        session = self._join(folder, secrets)
        environments = self._inner.prepare(folder, secrets)
        try:
            if self.layout.shares_files:
                self._queue_here(folder, environments)
        except ConnectionError as error:
            what = "ended" if session.about.has_run else "not started"
            failure = backend_of(session).inspect(session).failure or f"{error}."
            raise TrainerError(f"Session {session.title} has {what}. {failure}") from None

    def worker_of(self, folder: JobFolder) -> JobFolder:
        if not (session := session_of(folder)).exists:
            raise ConnectionError("the job's session has been removed")
        return session

    def inspect(self, folder: JobFolder) -> Observation:
        if self.layout.shares_files:
            return self._inner.inspect(folder)
        session = session_of(folder)
        if not session.exists or (session.about.ending and not _may_have_results(session, folder)):
            failure = f"Session {self.spec.session} has ended: {session.about.ending}."
            return Observation(is_over=True, failure=failure, is_permanent=True)
        if folder.turned_away.exists():
            return Observation(is_over=True, failure="Its session's worker has it no more.", is_permanent=True)
        is_new = not folder.entered.exists()
        seen = replace(self._inspect_worker(session, folder), is_permanent=True)
        session_workers.note_time_limit(session, seen)
        if seen.is_in_holder:
            session_workers.look(session)
        if (seen.is_in_holder or seen.outcome is Status.COMPLETE) and _may_have_results(session, folder):
            session.update(has_run=True)
            session_workers.look(session)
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
        return backend_of(session).revive(session)

    def replace(self, folder: JobFolder) -> bool:
        """Make the session's instances anew, after a false start. No other loss is retried."""
        session = session_of(folder)
        backend = backend_of(session)
        session.restarting.touch()
        connections.close(session)
        backend.remove(session)
        backend.start(session, environment.recall(folder))
        session.restarting.unlink()
        return True

    def release(self, folder: JobFolder) -> None:
        self._leave(folder)

    def remove(self, folder: JobFolder) -> None:
        if folder.state().status.is_final:
            return
        self._leave(folder)
        if self.layout.shares_files or folder.entered.exists():
            with suppress(OSError, TrainerError), self.open_job(folder, brings_job=False) as job:  # It is gone.
                job.send(messages.Drop().encode())
                job.receive()
                job.receive()


def _may_have_results(session: SessionFolder, folder: JobFolder) -> bool:
    """Tell whether the job was in its session when that closed at its time limit, or moved to a holder."""
    about, is_in = session.about, folder.entered.exists() and not folder.turned_away.exists()
    leaves_jobs = about.is_in_holder or (bool(about.closes_at) and not about.is_lost)
    return is_in and leaves_jobs and not session.released.exists()
