"""Finds the files that a job has written outside the project's folder, where they would end with its instance.

Libraries write caches all over an instance, so only the places that the job's own code or variables name are looked
at. On a shared machine, and in the system's folders, only the folders in those that have changed are entered.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from glob import glob
from itertools import islice
from pathlib import Path

from ...folder import archives
from ...folder.plan import Project

_MOST_ENTRIES = 100_000
"""The most files to look at under one path, which may be a data set."""
_NEVER = ["/proc", "/sys", "/dev"]
_SYSTEM = ["/bin", "/etc", "/lib", "/lib64", "/run", "/sbin", "/usr", "/var"]


class StrayFiles:
    """Make it before the job's code runs."""

    def __init__(self, project: Project, work: Path, *, is_alone: bool) -> None:
        self._project, self._work, self._is_alone = project, work, is_alone
        self._common = {Path(os.path.expanduser("~")), Path(tempfile.gettempdir()), Path("/tmp"), *work.parents}
        self._there_before = set(filter(os.path.lexists, self._places(project.named)))

    def find(self, held: Iterable[str], skipped: list[str], since_ns: int) -> tuple[list[Path], list[Path]]:
        """List the files newer than `since_ns` that the job has written, and those that another process may have.

        `held` are the paths in the job's variables. On a machine that it shares, a file counts as the job's if the job
        names that very file, or a folder above it that was not there before.
        """
        own, uncertain = set[Path](), set[Path]()
        named = self._places(self._project.named)
        made = named - self._there_before
        for place in named | self._places(held) | self._named_by_words():
            if archives.is_mounted(Path(os.path.realpath(place)), [*skipped, *_NEVER]) or ".cache" in place.parts:
                continue
            enters_all = self._is_alone and not archives.is_mounted(place, _SYSTEM)
            for path in _new_files(place, skipped, since_ns, enters_all=enters_all):
                is_own = self._is_alone or path == place or place in made
                (own if is_own else uncertain).add(path)
        return sorted(own), sorted(uncertain - own)

    def _places(self, texts: Iterable[str]) -> set[Path]:
        # `normpath` keeps two slashes at the start.
        paths = (os.path.normpath(self._work / os.path.expanduser(text)) for text in texts if "\0" not in text)
        places = {Path("/", path.lstrip("/")) for path in paths}
        patterns = {place for place in places if "*" in place.name}
        matches = {Path(match) for each in patterns if any(map(str.isalnum, each.name)) for match in glob(str(each))}
        folders = {each.parent for each in patterns if not any(map(str.isalnum, each.name))}
        return (places | matches | folders) - self._common

    def _named_by_words(self) -> set[Path]:
        """Find what the job may have put in the home folder, the temporary one, or one above its working folder."""
        places, beginnings = set[Path](), tuple(self._project.words)
        for folder in self._common if self._is_alone else ():
            with suppress(OSError):  # The job could not have written there either.
                places.update(folder / name for name in os.listdir(folder) if name.startswith(beginnings))
        return places - self._common


def written_under(place: Path, since_ns: int) -> list[Path]:
    """List the new files of a file or folder in the project."""
    inner = (Path(folder, name) for folder, _, names in os.walk(place) for name in names)
    return [path for path in (place, *islice(inner, _MOST_ENTRIES)) if _is_new(path, since_ns) and not path.is_dir()]


def _new_files(place: Path, skipped: list[str], since_ns: int, *, enters_all: bool) -> Iterator[Path]:
    """Find them in a file or a folder, but for what is hidden or belongs to Python."""
    # A file that is written again leaves its folder as it was, so a named folder is listed even if it has not changed.
    pending = [place] if enters_all or len(place.parts) > 2 or _is_new(place, since_ns) else []
    for path in islice(pending, _MOST_ENTRIES):
        with suppress(OSError):  # It has just gone, or is not the job's to read.
            if str(path) in skipped or (path != place and path.is_symlink()):
                continue
            is_new = _is_new(path, since_ns)
            if path.is_dir() and (is_new or enters_all or path == place):
                pending += [path / name for name in os.listdir(path) if _is_users(name)]
            elif is_new and path.is_file():
                yield path


def _is_new(path: Path, since_ns: int) -> bool:
    with suppress(OSError):  # It is not there, or cannot be a path.
        return path.lstat().st_ctime_ns >= since_ns
    return False


def _is_users(name: str) -> bool:
    return not name.startswith(".") and name not in ("__pycache__", "site-packages")
