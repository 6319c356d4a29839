"""Leaves a warm instance's working folder as each job found it."""

import os
from contextlib import suppress
from pathlib import Path

from ...folder import archives
from ...folder.plan import Plan, Project, Remote

_NEVER_SCANNED = ("/proc", "/sys", "/dev", "/jupyter-trainer/boot")


class WorkingFolder:
    """A folder that all jobs of a pool work in. Nothing on another mount below it is ever looked at."""

    def __init__(self, path: Path, plan: Plan, workers_folder: str) -> None:
        remote, self._path = Remote(**plan.remote or {}), path
        self._skipped = {*archives.mounts_under(self._path), *_NEVER_SCANNED, workers_folder}
        # A relative one goes with the job's folder, and one that the user has mounted is meant to be shared.
        self._is_watched = self._path.is_absolute() and not archives.is_mounted(self._path, remote.mounts)
        around = [point for point in archives.mount_points() if self._path.resolve().is_relative_to(point)]
        self._is_ours = max(around, key=len, default=None) in remote.disposable_mounts
        self._as_found = self._scan()

    def restore(self) -> bool:
        """Remove the new files, if the folder ends with the instance anyway. Returns whether it is as it was."""
        if self._is_ours:
            with suppress(OSError):  # The comparison below notices.
                for path, facts in reversed(self._scan().items()):
                    if path not in self._as_found:
                        (os.unlink if facts else os.rmdir)(path)
        return self._scan() == self._as_found

    def _scan(self) -> dict[str, tuple[int, ...]]:
        """List the facts that show whether each file has changed. Parents come first."""
        found: dict[str, tuple[int, ...]] = {}
        for folder, inner, names in os.walk(self._path) if self._is_watched else ():
            inner[:] = [name for name in inner if os.path.join(folder, name) not in self._skipped]
            for path in {os.path.join(folder, name) for name in (*inner, *names)} - self._skipped:
                with suppress(OSError):  # It has just gone.
                    facts = os.lstat(path)
                    is_folder = os.path.isdir(path) and not os.path.islink(path)
                    found[path] = () if is_folder else (facts.st_size, facts.st_mtime_ns, facts.st_ino)
        return found


def working_folders(plan: Plan, workers_folder: str) -> list[WorkingFolder]:
    """Note how the working folder and the project's root are now."""
    work = Path(plan.working_dir)
    with suppress(OSError):  # Each job then finds that out for itself.
        if work.is_absolute():
            work.mkdir(parents=True, exist_ok=True)
    paths = dict.fromkeys([work, Project(**plan.project or {}).root_around(work)])
    return [WorkingFolder(path, plan, workers_folder) for path in paths]
