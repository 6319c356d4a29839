"""Stores the files that a job's results need, such as a memmap's, in the home, where they outlast the job's folder."""

import hashlib
import os
import shutil
from pathlib import Path, PurePosixPath

from ...jobs import home
from ...runtime.folder.members import Member


def _own_place(job_id: str, name: str) -> Path:
    key = hashlib.sha256(f"{job_id} {name}".encode()).hexdigest()
    return _place(key, name)


def _place(key: str, name: str) -> Path:
    return home.value_files() / key[:24] / PurePosixPath(name).name


def from_archive(member: Member, job_id: str, *, is_writable: bool) -> Path:
    """Unpack the file unless that has been done. Jobs that make the same read-only file share one copy."""
    target = _own_place(job_id, member.name) if is_writable else _place(member.digest(), member.name)
    if not target.is_file():
        member.extract(target)
    return target


def from_folder(source: Path, job_id: str) -> Path:
    """Take a file that a local job has left in its folder."""
    target = _own_place(job_id, str(source))
    if not target.is_file():
        target.parent.mkdir(exist_ok=True)
        try:
            os.link(source, target)
        except OSError:
            Path(shutil.copyfile(source, target.with_name(f".{os.urandom(8).hex()}.partial"))).replace(target)
    return target
