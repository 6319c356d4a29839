"""A session's folder, under `sessions/` in the home. To its backend, a session is one long job with that folder."""

import json
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import psutil
from filelock import BaseFileLock, FileLock

from ..errors import TrainerError
from ..options.values import as_job_name
from ..runtime.folder.layout import Entry, from_fields, load, load_if_there, save, write_atomically
from ..runtime.folder.plan import InSession, Plan
from ..runtime.folder.state import State
from ..runtime.session.kept import KeptValue
from . import home
from .folder import JobFolder


@dataclass
class About:
    """`about.json`: what is known of a session on this side."""

    options: dict[str, Any] = field(default_factory=dict)
    """The options that are no part of its shape, and that hold for its cells until one gives others."""
    requirements: str = ""
    """The requirements of all its cells so far."""
    jobs: list[tuple[str, str]] = field(default_factory=list)
    """The name and id of each job that has not been seen to end, in their order."""
    kept: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The fields of each `KeptValue` that no notebook has fetched, by its name."""
    kernel: str = ""
    """The process that has copies of its other variables, as `this_kernel` names it."""
    unreported: list[str] = field(default_factory=list)
    """The jobs that may have run since the last reply. What they have made is known only to the session."""
    used: float = 0
    """When its last job ended."""
    idle_s: float = 0
    """How long it may idle from then."""
    closes_at: float | None = None
    """When it stops taking cells and saves, if its instances have a time limit."""
    failed_device: str = ""
    """Which device its processes can no longer use, and why."""
    tie: str = ""
    """The id of the notebook's replica that has sent the latest job."""
    last_job: tuple[str, str] = ("", "")
    """The name and id of the latest that has sent a reply."""
    later_reads: list[str] = field(default_factory=list)
    imports: list[str] = field(default_factory=list)
    """`later_reads` and `imports` are those of all replicas so far."""
    is_launched: bool = False
    has_run: bool = False
    """Whether any cell has begun in it."""
    ending: str = ""
    """Why it has ended, if it has."""
    is_lost: bool = False
    """Whether it has ended without saving."""
    is_in_holder: bool = False
    """Whether it has left what it saved, and the results that nobody had fetched, in another instance."""

    @property
    def ends_at(self) -> float:
        """When it ends by itself, if it gets no more cells."""
        return min(self.used + self.idle_s, self.closes_at or math.inf)


def this_kernel() -> str:
    return _own_name(os.getpid())


@cache
def _own_name(pid: int) -> str:
    return _name_of(psutil.Process(pid))


def _name_of(process: psutil.Process) -> str:
    return f"{process.pid} {process.create_time():.2f}"


def _lives(kernel: str) -> bool:
    """Tell whether a kernel runs. One that cannot be seen from here counts as gone, which only saves too much."""
    if kernel == this_kernel():
        return True
    try:
        process = psutil.Process(int(kernel.partition(" ")[0]))
        return _name_of(process) == kernel and process.status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, ValueError):
        return False


class SessionFolder(JobFolder):
    _about = Entry("about.json")
    _copied = Entry("copied.json")
    """This is apart from `about.json`, which is read often, as a session may have thousands of variables."""

    @property
    def title(self) -> str:
        """The name that the user has given it. The folder's own has a suffix."""
        return self.record.family

    @property
    def about(self) -> About:
        return load_if_there(self._about, About) or About(ending="it has been removed", is_lost=True)

    @contextmanager
    def changing(self) -> Iterator[About]:
        """Lock `about`, and store what the block does to it, unless the session has been removed."""
        with FileLock(self.path.with_name("changing.lock")):
            about = self.about
            before = repr(about)
            yield about
            with suppress(FileNotFoundError):  # It has been removed.
                if repr(about) != before:
                    save(self._about, about)

    def update(self, **fields: Any) -> None:
        """Set those fields of `about`. Mostly they are so already, and then no lock is taken."""
        known = vars(self.about)
        if any(known[name] != value for name, value in fields.items()):
            with self.changing() as about:
                vars(about).update(fields)

    def begin(self, about: About) -> None:
        save(self._about, about)

    @property
    def kept(self) -> dict[str, KeptValue]:
        """The values that no living kernel has."""
        about = self.about
        orphans = {} if _lives(about.kernel) else self.copied
        return orphans | {name: from_fields(facts, KeptValue) for name, facts in about.kept.items()}

    @property
    def copied(self) -> dict[str, KeptValue]:
        """The variables that the session has, or has saved, and that a kernel has been given too."""
        with suppress(FileNotFoundError):  # It has had no cell, or has saved nothing.
            table = {} if self.about.is_lost else json.loads(self._copied.read_bytes())
            return {name: from_fields(facts, KeptValue) for name, facts in table.items()}
        return {}

    def note_copied(self, table: dict[str, dict[str, Any]]) -> None:
        """Store the fields of each of `copied`."""
        with suppress(FileNotFoundError):  # It has been removed.
            if table:
                write_atomically(self._copied, json.dumps(table).encode())
            else:
                self._copied.unlink()

    @property
    def plan_of_hosts(self) -> InSession:
        return load(self.plan, Plan).in_session

    @property
    def has_unseen_results(self) -> bool:
        """Whether no notebook has taken the reply of its last job."""
        job = _job(*self.about.last_job)
        return bool(job and not job.pulled.exists())

    def unfinished_jobs(self) -> list[JobFolder]:
        """List the jobs that have not ended, in their order, and note what the others have done to the session."""
        jobs = {job_id: _job(name, job_id) for name, job_id in self.about.jobs}
        ended = {job_id: state for job_id, job in jobs.items() if (state := _final_state(job))}
        if ended:
            with self.changing() as about:
                for name, job_id in about.jobs:
                    if job_id in ended:
                        self._note_end(about, name, jobs[job_id], ended[job_id])
                about.jobs = [(name, job_id) for name, job_id in about.jobs if job_id not in ended]
        return [job for job_id, job in jobs.items() if job and job_id not in ended]

    def _note_end(self, about: About, name: str, job: JobFolder | None, state: State) -> None:
        """Enter in `about` what an ended job has done to the session. `job` is None if it has been deleted."""
        about.used = min(state.ended or time.time(), time.time())
        about.has_run, about.failed_device = (
            about.has_run or bool(state.started),
            about.failed_device or state.failed_device,
        )
        if job and (reply := reply_of(job)):
            about.kept, about.has_run, about.last_job = reply["kept"], True, (job.name, job.record.id)
            about.requirements, about.unreported = load(job.plan, Plan).requirements, []
            self.note_copied(reply.get("copied", {}))
        elif state.started or not job:
            about.unreported.append(name)
        if state.has_lost_rank and not about.ending:
            about.ending, about.is_lost = f"in job {name}. {cause_in(state.reason)}", True


def _job(name: str, job_id: str) -> JobFolder | None:
    with suppress(TrainerError):  # It has been deleted.
        return home.exactly(name, job_id)
    return None


def _final_state(job: JobFolder | None) -> State | None:
    """Read a job's final state. Returns None while the job goes on."""
    with suppress(TrainerError):  # It has just been deleted.
        if job:
            return state if (state := job.state()).status.is_final else None
    return State()


def reply_of(job: JobFolder) -> dict[str, Any]:
    """Read what a job's results say about its session. That is empty if it has no results."""
    with suppress(FileNotFoundError), job.results.open("rb") as results:  # It has none.
        return dict(json.loads(results.readline()).get("session", {}))
    return {}


def cause_in(text: str) -> str:
    """Cut a job's failure down to its cause. What is said of memory stays, as it holds for a new session too."""
    first, *others = text.split(". ")
    return ". ".join([first, *(each for each in others if "memory" in each)]).rstrip(".")


def all_sessions() -> list[SessionFolder]:
    """List all sessions, oldest first, with those that have ended."""
    found = []
    for path in (home.home() / "sessions").glob("*/job.json"):
        with suppress(TrainerError):  # It is being removed.
            found.append(((session := SessionFolder(path.parent)).record.created, session))
    return [session for _, session in sorted(found, key=lambda each: each[0])]


def named(title: str) -> list[SessionFolder]:
    return [session for session in all_sessions() if session.title == title]


def session_of(job: JobFolder) -> SessionFolder:
    """Find the folder of a job's session, whether or not that still exists."""
    stored = load(job.plan, Plan).in_session
    return SessionFolder(home.home() / "sessions" / stored.folder.rpartition("/")[2])


def turn(title: str) -> BaseFileLock:
    """Held while a session of that name is made, given a job or ended."""
    return FileLock(home.private_folder("sessions") / f"{as_job_name(title)}.turn", is_singleton=True)
