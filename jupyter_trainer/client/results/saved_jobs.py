"""`save` and `load`: a job that has ended as one file, for someone else."""

import json
import os
import re
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path, PurePosixPath
from typing import Any

from humanize import naturalsize

from ... import console
from ...errors import TrainerError
from ...jobs import home, home_size, summaries
from ...jobs.folder import FORMAT, JobFolder, Record
from ...options import values
from ...runtime.folder import disk
from ...runtime.folder.layout import from_json
from ...runtime.folder.members import Archive, in_zip
from ...runtime.folder.state import State
from ...workers import supervision
from ..job import Job

_RECORD = "job.json"
_TEXTS = ("status.json", "journal.jsonl", "cell.py", "sketch.json")
_VARIABLES = ("inputs", "results", "error", "data", "kept", "trimmed")
_SAVED = (_RECORD, *_TEXTS, "logs", "checkpoints", *_VARIABLES)
_WRITTEN = re.compile(r"returned(-\d+)?\.zip|packs")
"""Nothing but these is saved: not the job's key, its environment, the files that it was sent, or where it ran."""
_SHORTEST_SECRET = 6


def save(job: Job, path: Path) -> None:
    """Readers of `path` never see half a file."""
    folder = job.folder
    supervision.claim(folder)
    if not job.status.is_final:
        raise TrainerError(f"Job {job.name} has not ended. {console.command(f'attach {job.name}')} waits for it.")
    partial, hidden = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial"), _secret_values(folder)
    try:
        with zipfile.ZipFile(partial, "w", strict_timestamps=False) as archive:
            archive.writestr(_RECORD, json.dumps(asdict(_without_secrets(folder.record))))
            for file in dict.fromkeys(_files(folder)):
                name = file.relative_to(folder.path).as_posix()
                if name in _TEXTS:
                    _write_hiding(archive, name, file, hidden)
                else:
                    archive.write(file, name)
        partial.replace(path)
    except OSError as error:
        raise TrainerError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
    finally:
        partial.unlink(missing_ok=True)


def _files(folder: JobFolder) -> Iterator[Path]:
    """List the files to save. A session's job has only changes for inputs and results, so those are left out."""
    for top in (folder.path / name for name in _SAVED[1:] if not (folder.spec.session and name in _VARIABLES)):
        yield from (path for path in (top, *top.rglob("*")) if path.is_file() and not path.is_symlink())
    for archive in () if folder.spec.session else folder.returned_archives.values():
        yield archive
        yield from (folder.packs / name for name in Archive(archive, folder.packs).chunks)


def _without_secrets(record: Record) -> Record:
    options = json.loads(summaries.without_logins(json.dumps(record.options)))
    if "env" in options:
        options["env"] = dict.fromkeys(options["env"], summaries.HIDDEN)
    return replace(record, options=options)


def _secret_values(folder: JobFolder) -> list[bytes]:
    found = [os.environ.get(name, "") for name in folder.spec.secret_env]
    found += [value for name, value in folder.spec.env.items() if summaries.is_secrets_name(name)]
    return [json.dumps(value)[1:-1].encode() for value in found if len(value) >= _SHORTEST_SECRET]


def _write_hiding(archive: zipfile.ZipFile, name: str, file: Path, hidden: list[bytes]) -> None:
    member = zipfile.ZipInfo.from_file(file, name, strict_timestamps=False)
    member.compress_type = zipfile.ZIP_DEFLATED
    with file.open("rb") as source, archive.open(member, "w") as target:
        for line in source:
            for value in hidden:
                line = line.replace(value, summaries.HIDDEN.encode())
            target.write(line)


def load(path: Path) -> Job:
    """Store the job in that file. If it is refused, nothing of it is left."""
    try:
        with zipfile.ZipFile(path) as archive:
            record = _checked(archive, path)
            folder, lock = home.create_locked(values.as_job_name(record.name) or "loaded")
            try:
                _unpack(archive, folder, record)
            except BaseException:
                home.discard(folder)
                raise
            finally:
                lock.release()
    except OSError as error:
        advice = home.MORE_ROOM if disk.is_full(error) else "Give a file that `save` has written."
        raise TrainerError(f"Cannot load {path}: {error.strerror}. {advice}") from None
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise TrainerError(f"{path} is damaged, or not a saved job ({error}). Have it saved again.") from None
    return Job(folder)


def _checked(archive: zipfile.ZipFile, path: Path) -> Record:
    for member in archive.infolist():
        name = PurePosixPath(member.filename)
        if name.is_absolute() or ".." in name.parts or "\\" in member.filename or in_zip(archive, member).is_link:
            raise TrainerError(
                f"{path} has the path {member.filename!r}, which leads out of the job's folder. Do not trust it."
            )
    fields: dict[str, Any] = json.loads(archive.read(_RECORD))
    if fields.get("format", FORMAT) > FORMAT:
        raise TrainerError(f"{path} has format {fields['format']}, from a newer jupyter-trainer. Upgrade to open it.")
    size, free = (
        sum(member.file_size for member in archive.infolist()),
        shutil.disk_usage(home.private_folder("jobs")).free,
    )
    if size > free:
        raise TrainerError(f"{path} needs {naturalsize(size)}, and there are {naturalsize(free)}. {home.MORE_ROOM}")
    if not from_json(archive.read("status.json"), State).status.is_final:
        raise ValueError("it has not ended")
    return from_json(archive.read(_RECORD), Record)


def _unpack(archive: zipfile.ZipFile, folder: JobFolder, record: Record) -> None:
    for member in archive.infolist():
        if (top := member.filename.partition("/")[0]) in _SAVED[1:] or _WRITTEN.fullmatch(top):
            in_zip(archive, member).extract(folder.path / member.filename)
    if folder.journal.exists():  # What it logged was for its own notebook's files and trackers.
        folder.orders_done.write_text(str(folder.journal.stat().st_size))
    home_size.count(*folder.returned_archives.values(), *folder.packs.glob("*"))
    name, created = folder.name, float(record.created)
    ours = {"id": secrets.token_hex(8), "is_adopted": True, "is_loaded": True, "may_be_trimmed": False}
    folder.write_record(replace(record, name=name, family=name, created=created, **ours))  # type: ignore[arg-type]
    _ = folder.spec
