"""Finds what a name stands for, which may be a job or a sweep."""

from contextlib import suppress
from typing import Any

from ..client.job import Job
from ..client.registry import find_job, find_jobs
from ..errors import JobNotFoundError, TrainerError
from ..jobs import home
from ..workers import supervision, waking
from . import membership
from .sweep import Sweep


def find_sweep(name: str) -> Sweep | None:
    """Find the latest sweep that was given that name. `NAME-1` is the first of several, as with jobs."""
    trials = membership.trials_near(name)
    oldest_first = {member.id: member for member, _ in trials}.values()
    found = [each for each in oldest_first if name in (each.name, each.family)]
    found = found or [each for each in oldest_first if f"{each.name}-1" == name and each.name == each.family]
    if not found:
        return None
    latest = {member.number: folder for member, folder in trials if member.id == found[-1].id}
    return Sweep(found[-1].name, [Job(latest[number]) for number in sorted(latest)])


def _sweep_unless_older(name: str | None) -> Sweep | None:
    """Find the sweep of that name, unless a job has been given the name since."""
    if not (sweep := find_sweep(name) if name else None):
        return None
    with suppress(JobNotFoundError):  # No job has it.
        if home.find(name, is_strict=True).record.created > max(job.folder.record.created for job in sweep.jobs):
            return None
    return sweep


def find(name: str | None, options: dict[str, Any], **manner: bool) -> Job | Sweep:
    """Find the latest job or sweep of that name. The other arguments are those of `find_job`."""
    return _sweep_unless_older(name) or find_job(name, options, **manner)


def find_all(names: list[str], options: dict[str, Any]) -> list[Job]:
    """Find several jobs, with a sweep's trials in the place of its name."""
    sweeps = {name: sweep for name in names if (sweep := _sweep_unless_older(name))}
    for name, sweep in sweeps.items():
        # Beside "grid-2", "grid" means the first of that name.
        if sweep.name != name and sweep.name in sweeps:
            sweeps[name] = find_sweep(f"{name}-1") or sweep
    jobs = iter(find_jobs([name for name in names if name not in sweeps], options))
    return [job for name in names for job in (sweeps[name].jobs if name in sweeps else [next(jobs)])]


def jobs_of(found: Job | Sweep) -> list[Job]:
    return found.jobs if isinstance(found, Sweep) else [found]


def claim(found: Job | Sweep) -> None:
    """Have the results come to this machine, and start the machine that has them if it is off."""
    for job in jobs_of(found):
        supervision.claim(job.folder)
    if unfinished := [job for job in jobs_of(found) if not job.folder.state().status.is_final]:
        waking.for_job(unfinished[0].folder)


def names() -> list[str]:
    """List the names of all stored jobs and sweeps."""
    folders, sweeps = home.folders(), dict[str, None]()
    for folder in folders:
        with suppress(TrainerError):  # It cannot be read.
            sweeps |= {member.name: None} if (member := membership.of(folder)) else {}
    return [*(folder.name for folder in folders), *sweeps]
