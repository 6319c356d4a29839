"""A node's private temporary folder, and what it tells about the things that its ranks may leave behind.

The worker's folder links to it while it exists, so that someone else can tidy up after a worker that was killed.
"""

import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from .. import system

SHARED_MEMORY = "shm-"
"""Begins the name of an empty file for each block of shared memory that the job has made."""
_OWNER, _HELD = "owner", "held"


def hold_mark(scratch: str) -> None:
    """Keep a descriptor for good, by which this process and those that it forks are known as the job's.

    Its file loses its name at once, so that no process that looks through the folder comes to have it open.
    """
    if sys.platform == "linux":
        os.open(path := Path(scratch, _HELD), os.O_RDONLY | os.O_CREAT, 0o600)
        path.unlink(missing_ok=True)


class Scratch:
    def __init__(self, link: Path, path: Path) -> None:
        self._link, self.path = link, path

    @classmethod
    def create(cls, workers_folder: Path, node: int) -> "Scratch":
        path = Path(tempfile.mkdtemp(prefix="trainer-", dir=system.SHORT_TEMPORARY))
        link = workers_folder / f"node-{node}.scratch"
        with suppress(OSError):  # The links matter only if the worker is killed.
            (path / _OWNER).symlink_to(workers_folder)
            link.unlink(missing_ok=True)
            link.symlink_to(path)
        return cls(link, path)

    @classmethod
    def left_in(cls, workers_folder: Path) -> "list[Scratch]":
        """Find the scratch folders that workers with that folder have not removed."""
        links = [link for link in workers_folder.glob("node-*.scratch") if link.is_symlink()]
        # A copy of a job's folder has the links too, but no say over the job's processes.
        return [cls(link, link.readlink()) for link in links if (link / _OWNER).resolve() == workers_folder.resolve()]

    @property
    def socket(self) -> str:
        """Where ranks reach their worker. It is in the environment of every process that they start."""
        return f"{self.path}/agent"

    @property
    def mark(self) -> str:
        """What /proc shows for the descriptor of `hold_mark`."""
        return f"{self.path}/{_HELD} (deleted)"

    def remove(self) -> None:
        """Remove the folder, and the shared memory that it names. May be repeated."""
        for mark in self.path.glob(f"{SHARED_MEMORY}*"):
            Path("/dev/shm", mark.name.removeprefix(SHARED_MEMORY)).unlink(missing_ok=True)
        shutil.rmtree(self.path, ignore_errors=True)
        self._link.unlink(missing_ok=True)
