"""Changes a file in place, so that a connection, a memory map or a handle that has it open sees the change."""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ... import interrupts
from ...runtime.folder import databases, disk
from ...runtime.folder.members import Member


def rewrite(member: Member, target: Path, scratch: Path, note: Callable[[bool], None]) -> None:
    """Give the file the member's contents. All that may fail comes first, and an interrupt waits for the end.

    `note` is told whether the file is whole: not as writing begins, and again when it is over.
    """
    pieces = member.pieces()
    is_database = next(pieces, b"")[: len(databases.HEADER)] == databases.HEADER
    for _ in pieces:  # A damaged archive raises here.
        pass
    if is_database and databases.is_database(target):
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            member.extract(copy := Path(folder, "database"))
            with interrupts.held():
                databases.copy_into(copy, target)
                note(True)
        return
    with interrupts.held():
        with target.open("r+b") as file:
            _begin(file.fileno(), member.size, note)
            member.write_into(file)
        with suppress(PermissionError):  # Only its owner may set these.
            member.set_times(target)
            if member.mode & 0o100:
                target.chmod((mode := target.stat().st_mode) | (mode & 0o444) >> 2)
        note(True)


def _begin(descriptor: int, size: int, note: Callable[[bool], None]) -> None:
    """Reserve room and note the beginning. If either fails, raise, and leave the file's contents as they were."""
    before = os.fstat(descriptor)
    try:
        _reserve(descriptor, size)
        note(False)
    except OSError:
        os.ftruncate(descriptor, before.st_size)
        with suppress(PermissionError, TypeError):  # Only its owner may set these, and on Windows only by its name.
            os.utime(descriptor, ns=(before.st_atime_ns, before.st_mtime_ns))
        raise


def _reserve(descriptor: int, size: int) -> None:
    try:
        if size and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, 0, size)
    except OSError as error:
        if disk.is_full(error):  # Any other error says that this file system cannot reserve.
            raise
