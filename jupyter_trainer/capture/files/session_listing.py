"""Keeps the names of the files that a remote session and the notebook both have, so that a change here travels."""

import json
import os
import posixpath
import stat
import zlib
from contextlib import suppress
from pathlib import Path

from ...jobs.folder import JobFolder
from ...jobs.sessions import SessionFolder, session_of
from ...runtime.folder.layout import load, write_atomically
from ...runtime.folder.members import Archive
from ...runtime.folder.plan import Plan
from . import written

Stamps = dict[str, list[int]]
"""What `_stamp_of` gave for each name, when the session's file was the same as the one here."""
_OUTDATED = [-1, -1]


def _record(session: SessionFolder) -> Path:
    """Return the file that has the `Stamps` for each folder of the notebook."""
    return session.path / "files.json"


def _log(session: SessionFolder) -> Path:
    """Return the file that has a line for each time that files have left since the record was written."""
    return session.path / "files-given.jsonl"


def _known(session: SessionFolder) -> dict[str, Stamps]:
    known: dict[str, Stamps] = {}
    with suppress(FileNotFoundError):  # No job's results have been taken.
        known = json.loads(_record(session).read_bytes())
    with suppress(FileNotFoundError, ValueError):  # Nothing has left since, or a line has been cut off.
        for folder, given in map(json.loads, _log(session).read_bytes().splitlines()):
            known[folder] = given | known.get(folder, {})
    return known


def note_given(job: JobFolder, given: Stamps) -> None:
    """Record files as they leave for a session's job, since nobody may ever take its results."""
    if given:
        with suppress(FileNotFoundError), _log(session_of(job)).open("ab", buffering=0) as log:  # It has been removed.
            log.write(json.dumps([job.record.folder, given]).encode() + b"\n")


def note_sent(job: JobFolder) -> None:
    members = Archive(job.sent_files, job.packs).members.items()
    note_given(job, {name: each.stamp for name, each in members if not (each.is_folder or each.is_link)})


def names_of(session: SessionFolder, folder: str) -> list[str]:
    return list(_known(session).get(folder, ()))


def changes_here(session: SessionFolder) -> tuple[list[str], list[str]]:
    """Name the files that have changed here since the session got or sent them, and what it is to delete."""
    changed, removed = list[str](), list[str]()
    for name, before in _known(session).get(os.getcwd(), {}).items():
        if (stamp := _stamp_of(name)) != before:
            (changed if stamp and len(stamp) == len(before) == 2 else removed).append(name)
    return changed, removed


def _stamp_of(path: str) -> list[int] | None:
    """A file has its size and date, and a folder nothing. A link has a number for its text, and its target's stamp."""
    try:
        facts = os.lstat(path)
    except OSError:
        return None
    if stat.S_ISLNK(facts.st_mode):
        target = _stamp_of(os.path.realpath(path)) if os.path.isfile(path) else None
        return [zlib.crc32(os.fsencode(os.readlink(path))), *(target or ())]
    return [] if stat.S_ISDIR(facts.st_mode) else [facts.st_size, facts.st_mtime_ns]


def note_exchanged(session: SessionFolder, job: JobFolder) -> None:
    """Record the files that a session's job was sent, has fetched and has returned, once those are here."""
    if not job.source.exists():  # It has worked in the notebook's own folder.
        return
    known, folder, outcome = _known(session), job.record.folder, written.by(job)
    changes, returned = outcome.changes, outcome.in_project
    deleted = {name.removesuffix("/") for name in changes.deleted}
    sent = {name: member.stamp for name, member in Archive(job.sent_files, job.packs).members.items()}
    got = {name: stamp for name, stamp in (sent | changes.fetched).items() if name not in deleted}
    # What one node has written or deleted is yet to reach the others, so it counts as changed here.
    has_others = job.spec.size > 1
    gone = {*load(job.plan, Plan).removed_files, *(() if has_others else deleted)}
    now = {name: stamp for name, stamp in known.get(folder, {}).items() if name not in gone}
    now |= dict.fromkeys(deleted if has_others else (), _OUTDATED)
    for name in _with_parents({*got, *returned}):
        here = _stamp_of(os.path.join(folder, name))
        is_file = here is not None and len(here) == 2
        # A file that the session has got may have been edited or deleted here while the job ran.
        is_as_got = name not in returned and (is_file or (here is None and name in changes.fetched))
        if has_others and name in returned and is_file:
            now[name] = _OUTDATED
        elif (stamp := got.get(name, here) if is_as_got else here) is not None:
            now[name] = stamp
    if now != known.get(folder, {}) or _log(session).exists():
        with suppress(FileNotFoundError):  # The session has been removed, or there is no log.
            write_atomically(_record(session), json.dumps(known | {folder: now}).encode())
            _log(session).unlink()


def _with_parents(names: set[str]) -> set[str]:
    parents = {name.rpartition("/")[0] for name in names}
    parents = {each for each in parents if posixpath.basename(each) not in ("", os.pardir)}
    return names | _with_parents(parents) if parents else names
