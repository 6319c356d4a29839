"""Where a node has its copy of the project, and which parts of that are mounts of the user's own."""

import os
from pathlib import Path

from ...folder import archives
from ...folder.plan import Project, Remote

Facts = dict[str, tuple[int, ...]]
"""What `archives.scan` tells, by names that go by the working folder."""


class Site:
    def __init__(self, work: Path, project: Project, remote: Remote) -> None:
        self.work, self.root, self.project, self.remote = work, project.root_around(work), project, remote
        # Volumes that the options do not name, such as a pod patch's, are the user's just as much.
        points = [Path(point) for point in archives.mount_points() if Path(point).is_relative_to(self.root)]
        self.mounts = [*remote.mounts, *(str(point) for point in points if not work.is_relative_to(point))]
        around = [str(point) for point in points if point in work.parents]
        self.mounts_above = [*self.mounts, *(each for each in around if each not in remote.disposable_mounts)]
        """Those that count for a path outside the working folder."""
        self._work = os.path.join(work, "")
        self._mounts, self._mounts_above = (
            tuple(os.path.join(each, "") for each in some) for some in (self.mounts, self.mounts_above)
        )

    @property
    def within(self) -> str:
        """The working folder's name from the root."""
        return "/".join(self.work.relative_to(self.root).parts)

    def path_of(self, name: str) -> str:
        """There may be a million, so they are texts."""
        return os.path.normpath(self._work + name) if ".." in name else self._work + name

    def is_mounted(self, path: str) -> bool:
        return f"{path}/".startswith(self._mounts if path.startswith(self._work) else self._mounts_above)

    def scan(self, excluded: list[Path] | None = None) -> Facts:
        """Scan all that may travel. What `--exclude` matches is added to `excluded`."""
        if self.remote.has_project:
            return {}

        def scan(top: Path, skipped: list[str]) -> Facts:
            return dict(
                archives.scan(
                    top,
                    self.remote.exclude,
                    skipped,
                    seen_from=self.work,
                    with_links=True,
                    excluded=excluded,
                    is_lenient=True,
                )
            )

        found = scan(self.work, self.mounts)
        if self.project.depth:
            # An image may have the project too, with its history and its packages.
            found |= scan(
                self.root, [*self.mounts_above, *map(str, (self.work, self.root / ".git", self.root / ".venv"))]
            )
        return found

    def note(self, name: str, facts: Facts) -> None:
        """Add what has just been put under that name to a scan's `facts`, with the folders on the way."""
        facts[name] = archives.scanned(os.lstat(self.path_of(name)))
        while (name := name.rpartition("/")[0]) and name not in facts and not name.endswith(os.pardir):
            facts[name] = ()
