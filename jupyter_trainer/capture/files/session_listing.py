"""Keeps the names of the files that a remote session and the notebook both have, so that a deletion travels."""

import json
import os
import zipfile
from contextlib import suppress
from pathlib import Path, PurePosixPath

from ...jobs.folder import JobFolder
from ...jobs.sessions import SessionFolder
from ...runtime.folder.layout import load, write_atomically
from ...runtime.folder.plan import Plan


def _record(session: SessionFolder) -> Path:
    """Return the file that lists, for each folder of the notebook, the names that both sides have."""
    return session.path / "files.json"


def _known(session: SessionFolder) -> dict[str, list[str]]:
    with suppress(FileNotFoundError):  # No file has travelled.
        return dict(json.loads(_record(session).read_bytes()))
    return {}


def names_of(session: SessionFolder, folder: str) -> list[str]:
    return _known(session).get(folder, [])


def deleted_here(session: SessionFolder) -> list[str]:
    return [name for name in names_of(session, os.getcwd()) if not os.path.lexists(name)]


def note_exchanged(session: SessionFolder, job: JobFolder) -> None:
    """Record the files that a session's job was sent and has returned, once those have been brought here."""
    if not job.source.exists():  # It has worked in the notebook's own folder.
        return
    names = _names_in(job.sent_files, "") | _names_in(job.returned_files, "work/")
    known, folder = _known(session), job.record.folder
    before = set(known.get(folder, ()))
    now = before.difference(load(job.plan, Plan).removed_files)
    now |= {name for name in names - now if os.path.lexists(os.path.join(folder, name))}
    if now != before:
        with suppress(FileNotFoundError):  # The session has been removed.
            write_atomically(_record(session), json.dumps(known | {folder: sorted(now)}).encode())


def _names_in(archive: Path, prefix: str) -> set[str]:
    """Return the archive's names under that prefix, and the folders that hold them."""
    if not archive.exists():
        return set()
    with zipfile.ZipFile(archive) as files:
        paths = [PurePosixPath(name.removeprefix(prefix)) for name in files.namelist() if name.startswith(prefix)]
    return {str(each) for path in paths for each in (path, *path.parents) if each.name not in ("", os.pardir)}
