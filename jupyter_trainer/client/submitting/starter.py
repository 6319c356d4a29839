"""Stores a job and launches it, whether its work is new or that of an earlier job."""

import secrets
import time
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path

from filelock import BaseFileLock

from ... import console, interrupts
from ...backends import Backend, asking, orphans
from ...errors import TrainerError
from ...jobs import home, home_size
from ...jobs.folder import JobFolder, Record
from ...jobs.summaries import InputSummary
from ...options.spec import JobSpec
from ...runtime.folder import disk
from ...runtime.folder.layout import save
from ...runtime.folder.plan import Plan
from ...runtime.folder.state import State
from ...version import __version__
from ...workers import notifying, pools, supervision
from ..job import Job
from . import launching


class Starter(ABC):
    """A subclass sets the attributes, and says what the job is given."""

    spec: JobSpec
    name: str
    backend: Backend
    plan: Plan
    variables: dict[str, str]
    """The environment variables that the backend's `start` is given."""
    waits_for_upload = True
    """Outside a kernel, where the process may end at once."""

    @abstractmethod
    def write_inputs(self, folder: JobFolder) -> Record:
        """Put the payload in that folder. Returns the job's record, as far as its work decides that."""

    @abstractmethod
    def summary(self) -> InputSummary | None:
        """Describe the job's inputs for `compare`."""

    def _finish_storing(self, folder: JobFolder) -> None:
        """Write what `write_inputs` has left for after the launch has begun."""
        raise NotImplementedError

    def _largest_inputs(self) -> str:
        return ""

    @property
    def notebook_folder(self) -> Path:
        return Path.cwd()

    @property
    def has_fresh_name(self) -> bool:
        """Whether the name is random, so that no other job can have it."""
        return self.spec.name is None

    def start(self) -> Job:
        """Store and launch the job. If that fails nothing of it is left, and an interrupt ends it."""
        with interrupts.held():
            folder, lock = home.create_locked(self.name, is_fresh=self.has_fresh_name)
            try:
                self._store(folder)
                self._launch_or_discard(folder, lock)
            finally:
                lock.release()
            job = Job(folder)
            if self.waits_for_upload and self.backend.is_remote and not console.shell():
                launching.ending_if_interrupted(folder, lambda: launching.wait_for_upload(job))
        return job

    def _store(self, folder: JobFolder) -> None:
        try:
            record = interrupts.allowed(lambda: self.write_inputs(folder))
            if self.spec.notify:
                notifying.store([folder], self.spec.notify)
            folder.launching.touch()  # If this process dies from here on, the job has failed.
            self.complete(folder, replace(record, family=self.name), self.summary())
            home_size.enforce(self.spec.home_size)
        except BaseException as error:
            home.discard(folder)
            if isinstance(error, OSError):
                raise self.explained(error, folder) from None
            raise

    def complete(self, folder: JobFolder, record: Record, summary: InputSummary | None) -> None:
        """Make a job of a folder that has its payload."""
        is_remote = self.backend.is_remote
        self.plan.name, self.plan.folder_in_notebook = folder.name, str(folder.path) if is_remote else ""
        folder.secret.write_text(secrets.token_hex(32))
        save(folder.plan, self.plan)
        if summary:
            save(folder.input_summary, summary)
        if is_remote:
            save(folder.status, State())  # A full disk has room only in files that exist.
        own = replace(
            record,
            name=folder.name,
            created=time.time(),
            options=self.spec.chosen(),
            id=secrets.token_hex(8),
            release=__version__,
            may_be_trimmed=self.spec.name is None,
        )
        folder.write_record(own)

    def _launch_or_discard(self, folder: JobFolder, lock: BaseFileLock) -> None:
        try:
            with asking.attended():
                self._launch(folder, lock)
        except (TrainerError, OSError) as error:
            # A job that has been marked as failed stays, for its log to be read or for `clean` to finish.
            if folder.exists and not folder.state().status.is_final:
                home.discard(folder)
            raise self.explained(error, folder) from None

    def _launch(self, folder: JobFolder, lock: BaseFileLock) -> None:
        """Launch a stored job, whose `lock` the caller holds. Call it with interrupts held; one ends the job."""
        self.prepare_place()
        is_early = folder.storing.exists()
        launched = supervision.launch(folder, self.backend, lock, self.variables)
        if is_early:
            with launching.discarding_on_error(folder, launched):
                interrupts.allowed(lambda: self._finish_storing(folder.pinned()))
                folder.storing.unlink()
            home_size.enforce(self.spec.home_size)
        launching.ending_if_interrupted(folder, lambda: asking.wait(launched))

    def prepare_place(self) -> None:
        """Free what idle instances hold where the job is to run, and note that place for `clean`."""
        if self.backend.is_remote and not self.spec.keep_warm:
            pools.make_room(self.spec)
        orphans.note_place(self.spec)

    def explained(self, error: TrainerError | OSError, folder: JobFolder) -> TrainerError:
        if isinstance(error, TrainerError):
            return error
        if disk.is_full(error):
            home.cache().drop_unused()
            inputs = f" for {largest}" if (largest := self._largest_inputs()) else ""
            return TrainerError(f"The disk of {home.home()} has no room{inputs}. {home.MORE_ROOM}")
        return TrainerError(f"The job could not be started in {folder.path}: {error}. Try {console.command('doctor')}.")
