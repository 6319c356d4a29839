"""`clean`: removes old jobs and what no job needs any more."""

import math
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from . import console
from .backends import orphans
from .client.job import Job
from .client.registry import stored_jobs
from .errors import JobNotFoundError, TrainerError
from .jobs import home, sessions
from .jobs.diagnostics import catching_faults
from .jobs.folder import JobFolder
from .runtime.folder import disk
from .runtime.system import is_locked
from .sessions import upkeep
from .workers import side_workers
from .workers.choice import backend_of
from .workers.dealing import deal


def clean(older_than_s: float, backend: str | None = None) -> tuple[list[str], int]:
    """Remove ended jobs and caches that are that old. Returns the names of the jobs removed, and the bytes freed."""
    removed, before = [], _used_bytes()
    for job in stored_jobs(backend):
        try:
            if _clean_job(job, older_than_s):
                removed.append(job.name)
        except JobNotFoundError:
            continue
        except (TrainerError, OSError) as error:
            console.warn(f"Job {job.name} stays. {error}")
    upkeep.clean(older_than_s, backend)
    side_workers.remove_abandoned(backend)
    deal.remove_finished(backend)
    orphans.remove_all(backend, older_than_s)
    if home.home().exists():
        for path in (*_abandoned_folders(), *_unused_caches(older_than_s), *_earlier_warm_folders()):
            try:
                disk.remove_tree(path)
            except OSError as error:
                console.warn(f"{path} stays: {error.strerror}.")
    home.cache().drop_unused()
    return removed, max(0, before - _used_bytes())


def _clean_job(job: Job, older_than_s: float) -> bool:
    """Delete the job if it ended that long ago, and return whether it did."""
    state = job.state()
    if not state.status.is_final:
        return False
    if older_than_s and time.time() - (state.ended or 0) < older_than_s:
        _remove_stray_instances(job.folder)
        return False
    # A job that is only visited is another machine's to fetch.
    job.delete(here_only=job.folder.visiting.exists())
    return True


def _remove_stray_instances(folder: JobFolder) -> None:
    """Remove the instances that could not be removed when the job ended."""
    try:
        if not (folder.spec.keep_instances or folder.record.is_loaded or folder.visiting.exists()):
            with catching_faults(folder):
                backend_of(folder).remove(folder)
    except (TrainerError, OSError) as error:
        console.warn(f"The instances of job {folder.name} stay. {error}")


def _abandoned_folders() -> list[Path]:
    """Find the folders that were left by submissions and deletions that were cut off."""
    with home.creating():
        folders = [JobFolder(path) for path in (home.home() / "jobs").iterdir() if path.is_dir()]
        # Twice, as a submitter may have written the record and let go in between.
        unfinished = [each for each in folders if not each.exists and not each.is_locked() and not each.exists]
    return [each.path for each in folders if each.name.startswith(".deleted-") or each in unfinished]


def _unused_caches(older_than_s: float) -> list[Path]:
    """Find unused environments, runtimes and compiled code. A job uses those touched since its plan was written."""
    with tempfile.TemporaryFile(dir=home.home()) as probe:
        limit = os.fstat(probe.fileno()).st_mtime - older_than_s  # By the clock of the home's file system.
    limit = min([limit, *(_written_at(job.folder.plan) - 1 for job in stored_jobs() if not _has_ended(job))])
    live = [session for session in sessions.all_sessions() if not session.about.ending]
    limit = min([limit, *(_written_at(session.plan) - 1 for session in live)])
    caches = [path for name in ("environments", "runtimes", "compiled") for path in (home.home() / name).glob("*")]
    return [path for path in caches if path.is_dir() and _written_at(path) <= limit]


def _earlier_warm_folders() -> list[Path]:
    """Find the folder of 0.1.0's warm processes, if the last of them has expired."""
    folder = home.home() / "warm"
    return [folder] if folder.exists() and not any(map(is_locked, folder.glob("*/lock"))) else []


def _has_ended(job: Job) -> bool:
    with suppress(JobNotFoundError):  # It has just been deleted.
        return job.folder.state().status.is_final
    return True


def _written_at(path: Path) -> float:
    return path.stat().st_mtime if path.exists() else math.inf


def _used_bytes() -> int:
    """Measure the home. Jobs share data through hard links, which count once."""
    sizes = {}
    for folder, _, names in os.walk(home.home()):
        for name in names:
            with suppress(OSError):  # It has just been removed.
                facts = os.lstat(os.path.join(folder, name))
                sizes[facts.st_ino] = facts.st_size
    return sum(sizes.values())
