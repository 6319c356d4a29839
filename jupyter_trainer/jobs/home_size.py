"""`--home-size`: the cap on stored jobs' data. Past it, old jobs that nobody should miss lose theirs."""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

from humanize import naturalsize

from .. import console
from ..errors import TrainerError
from ..runtime.folder import disk
from ..runtime.folder.growth import Growth
from . import home
from .folder import JobFolder

LATEST_KEPT = 5
_CAP = "home"

Files = dict[int, int]
"""Sizes by inode, as jobs share their chunks through hard links."""


def note_arrival(folder: JobFolder) -> None:
    """Note that a job's results and files have all reached a notebook, so its folder is not their only copy."""
    with suppress(OSError):  # It is then merely kept.
        if not folder.pulled.exists():
            folder.pulled.touch()
            count(*folder.returned_archives.values())


def count(*archives: Path) -> None:
    """Count archives of files towards the cap. Chunks are counted as they enter the data store."""
    for archive in filter(Path.exists, archives):
        Growth(home.cache_folder()).add(archive.stat().st_size)


def require_data(folder: JobFolder) -> None:
    """Raises `TrainerError` if the job has been trimmed."""
    if folder.trimmed.exists():
        raise TrainerError(
            f"The variables and files of job {folder.name} had reached their notebook, and were later removed to keep "
            f"within --home-size {folder.trimmed.read_text()}. Its cell, logs and metrics are still there. "
            "Run the cell again; with a --name, a job is never trimmed."
        )


def enforce(most_bytes: int) -> None:
    """Trim jobs if the cap has been passed. It looks at them only when enough has been added since it last did."""
    growth = Growth(home.cache_folder())
    if not growth.is_due(_CAP, most_bytes):
        return
    jobs = {folder: _files_of(folder) for folder in home.folders()}
    holders = Counter(inode for files in jobs.values() for inode in files)
    used = sum({inode: size for files in jobs.values() for inode, size in files.items()}.values())
    # Well below the cap, so that the next jobs need not look again.
    target, trimmed = most_bytes * 8 // 10 if used > most_bytes else most_bytes, 0
    for folder in list(jobs)[:-LATEST_KEPT]:
        if used > target and jobs[folder] and _may_trim(folder) and _trim(folder, most_bytes):
            holders.subtract(jobs[folder].keys())
            used -= sum(size for inode, size in jobs[folder].items() if not holders[inode])
            trimmed += 1
    # While other jobs fill it, it is looked at each time that they have grown by a tenth.
    growth.postpone(_CAP, most_bytes, room=most_bytes - used if used <= most_bytes else used // 10)
    _tell(trimmed, used, most_bytes)


def _tell(trimmed: int, used: int, most_bytes: int) -> None:
    cap, told = naturalsize(most_bytes), home.home() / "told-of-trimming"
    if trimmed and not told.exists():
        with suppress(OSError):  # The user is then told again.
            told.touch()
        console.note(
            f"Stored jobs had more data than --home-size {cap}, so {trimmed} of the oldest lost their inputs and "
            "results, which had reached their notebook. Their cells, logs and metrics stay. This will go on without "
            "a note; a job with a --name is never trimmed."
        )
    if used > most_bytes:
        console.warn(
            f"Stored jobs have {naturalsize(used)} of data, more than --home-size {cap}, and none can be trimmed: "
            f"they are named, not yet pulled, among the latest {LATEST_KEPT}, or from an earlier release. "
            f"Remove some with {console.command('delete')} or {console.command('clean')}, or raise --home-size."
        )


def _large_parts(folder: JobFolder) -> list[Path]:
    return [folder.data, folder.packs, folder.sent_files, *folder.returned_archives.values()]


def _files_of(folder: JobFolder) -> Files:
    files = {}
    for part in _large_parts(folder):
        with suppress(OSError):  # It has no such part, or has just been deleted.
            for path in os.scandir(part) if part.is_dir() else [part]:
                facts = path.stat()
                files[facts.st_ino] = facts.st_size
    return files


def _may_trim(folder: JobFolder) -> bool:
    with suppress(TrainerError):  # A job that cannot be read is left as it is.
        return folder.record.may_be_trimmed and folder.pulled.exists() and not folder.has_last_copies.exists()
    return False


def _trim(folder: JobFolder, most_bytes: int) -> bool:
    """Remove a job's data. The mark comes first, so that a job never lacks both its data and the reason."""
    try:
        folder.trimmed.write_text(naturalsize(most_bytes))
        chunks = [path.name for each in (folder.data, folder.packs) for path in each.glob("*")]
        for part in _large_parts(folder):
            disk.remove_tree(part) if part.is_dir() else part.unlink(missing_ok=True)
    except OSError:  # It has just been deleted.
        return False
    home.cache().drop_unused(chunks)
    return True
