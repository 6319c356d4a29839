"""Finds jobs: those in the home, and the user's jobs that other machines have put on a cluster."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from filelock import FileLock

from .. import backends, console
from ..backends.capabilities import DiscoveredJob, IsConfigured
from ..capture.inputs.source import FIRST_LINE
from ..errors import JobNotFoundError, TrainerError
from ..jobs import home
from ..jobs.diagnostics import catching_faults
from ..jobs.folder import JobFolder
from ..options import config, values
from ..options.spec import names_in
from .job import Job


def stored_jobs(backend: str | None = None) -> list[Job]:
    """The jobs in the home, oldest first. One that cannot be read is named in a warning and passed over."""
    jobs = []
    for job in map(Job, home.folders()):
        try:
            job.folder.state()
            if backends.covers(backend, job.backend):
                jobs.append(job)
        except JobNotFoundError:
            continue
        except TrainerError as error:
            console.warn(str(error))
    return jobs


def all_jobs(options: dict[str, Any], backend: str | None) -> list[Job]:
    """The user's jobs, here and on clusters, oldest first."""
    discover(options, backend)
    return [job for job in stored_jobs(backend) if not is_a_fetch(job.folder)]


def is_a_fetch(folder: JobFolder) -> bool:
    """Tell whether it is the empty cell with which a notebook fetches a session's values, and so none of the user's."""
    with suppress(FileNotFoundError):  # It has no cell.
        return bool(folder.spec.session) and folder.cell.read_text(encoding="utf-8") == FIRST_LINE
    return False


def find_job(name: str | None, options: dict[str, Any], *, of_anyone: bool = False, is_strict: bool = False) -> Job:
    """Find a job by its name, or the latest, here or on a cluster.

    `of_anyone` is for a user whose notebook has another account on the cluster than their laptop.
    A command that destroys something `is_strict`, as `home.find` explains.
    """
    with suppress(JobNotFoundError):  # It may be another machine's.
        return Job(home.find(name, is_strict=is_strict))
    discover(options, job_name=name if of_anyone else None)
    return Job(home.find(name, is_strict=is_strict))


def find_jobs(names: list[str], options: dict[str, Any]) -> list[Job]:
    """Find several jobs. Beside "run-2", "run" means the first of that name, as in `list`, and not the latest."""
    jobs = [find_job(name, options) for name in names]
    return [
        find_job(f"{name}-1", {}) if jobs.count(job) > 1 and job.name != name == job.folder.record.family else job
        for job, name in zip(jobs, names, strict=True)
    ]


def discover(options: dict[str, Any], backend: str | None = None, job_name: str | None = None) -> None:
    """Give each job that a backend finds a folder here."""
    spec = config.resolve(options)
    for name, finder in backends.each_with(IsConfigured, spec):
        assert isinstance(finder, backends.Backend)
        try:
            with catching_faults():
                if backends.covers(backend, name) and finder.is_configured():
                    _adopt(finder.discover(job_name))
        except TrainerError as error:
            # Many who never train on a cluster have a kubeconfig.
            if spec.backend == name or options.keys() & finder.honours & names_in("Where"):
                console.warn(f"Jobs from other machines are not shown. {error}")


def _adopt(discovered: list[DiscoveredJob]) -> None:
    """Give each of those jobs a folder here. Their results stay where they are until `attach` or `pull`."""
    if not discovered:
        return
    with FileLock(home.private_folder("jobs") / "adopting.lock"):
        known = {each.folder.record.id for each in stored_jobs()}
        for job in discovered:
            if job.id not in known and (found := job.record()):
                record, secret = found
                folder, lock = home.create_locked(values.as_job_name(record.name))
                try:
                    folder.secret.write_bytes(secret)
                    folder.visiting.touch()
                    job.note_in(folder)
                    folder.write_record(replace(record, name=folder.name, is_adopted=True))
                finally:
                    lock.release()
