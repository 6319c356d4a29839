"""Lists the project for a remote job, and answers when that asks for more: a folder's entries, or files."""

import math
import os
import posixpath
import stat
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from ...jobs import home
from ...runtime.folder import archives, packing
from ...runtime.folder.listings import FOLDER, Entries, Entry, Listing, is_secret
from ...runtime.folder.packing import Source
from .modules import NEVER_LISTED, is_environment, name_in_job
from .project import target_in_root

_MOST_IN_A_FOLDER, _MOST_IN_ALL = 500, 2000
"""How many entries are listed ahead. Every job pays for those, whether or not it looks at a file."""
_MOST_ON_REQUEST = 20_000
"""How many come with a folder that a job asks for, besides its own."""


class ProjectFiles:
    """The project as a job may see it. `here` is the notebook's folder, and the `unsent` patterns hide files."""

    def __init__(self, root: Path, here: Path, unsent: Sequence[str]) -> None:
        self.root, self._here, self._unsent, self._home = root, here, unsent, os.path.realpath(home.home())

    def listing(self, sent: Iterable[str]) -> Listing:
        """List the folders that have some of the `sent` paths, and then the others from the top, as far as is quick."""
        sent, top = set(sent), os.path.join(self.root, "")
        parents = {each for each in {path.rpartition(os.sep)[0] for path in sent} if each.startswith(top)}
        levels = self._on_the_way([self._here])
        certain: dict[str, float] = dict.fromkeys(
            sorted(levels | self._on_the_way(map(Path, parents))), _MOST_IN_A_FOLDER
        )
        sent.update(str(self.root / folder) for folder in certain)
        return Listing(self._walk(certain | dict.fromkeys(levels, math.inf), [], sent, _MOST_IN_A_FOLDER, _MOST_IN_ALL))

    def around(self, folder: str) -> dict[str, Entries]:
        """List a folder; and those in it and beside it, which a job that walks a tree would ask for one by one."""
        if not folder or not self._may_see(folder):
            return {folder: {}}
        parent, name = posixpath.split(folder)
        with suppress(OSError), os.scandir(self.root / parent) as entries:  # It has just gone.
            folders = (
                each for each in entries if each.is_dir(follow_symlinks=False) and not self._is_hidden(each.path)
            )
            names = sorted(each.name for each in folders)
            later = [posixpath.join(parent, each) for each in (*(n for n in names if n > name), *names) if each != name]
            beside = [] if self._here.is_relative_to(self.root / parent) else list(dict.fromkeys(later))
            return self._walk({folder: math.inf}, beside, set(), _MOST_ON_REQUEST, _MOST_ON_REQUEST)
        return {folder: {}}

    def _walk(
        self, certain: dict[str, float], others: list[str], sent: set[str], most: int, room: int
    ) -> dict[str, Entries]:
        """List the `certain` folders, unless one has more entries than its number.

        The `others` follow, and then the folders in all these, while there is `room`, unless they pass `most`.
        """
        pending, seen, listed = [*certain, *others], {*certain, *others}, dict[str, Entries]()
        for folder in pending:
            if folder not in certain and room <= 0:
                break
            entries = self._read(folder, sent, certain.get(folder, most))
            if folder not in certain:
                room -= 1 + (most if entries is None else len(entries))
            if entries is not None:
                listed[folder] = entries
                inner = (posixpath.join(folder, name) for name in sorted(entries) if entries[name] == FOLDER)
                # A link may lead to a whole disk.
                pending += [each for each in inner if each not in seen and not os.path.islink(self.root / each)]
        return listed

    def _on_the_way(self, folders: Iterable[Path]) -> set[str]:
        names = (each.relative_to(self.root) for each in folders)
        return {"/".join(name.parts[:depth]) for name in names for depth in range(len(name.parts) + 1)}

    def _read(self, folder: str, sent: Container[str], most: float) -> Entries | None:
        """Returns None if the folder has more than that many entries that are not sent."""
        found, count = list[os.DirEntry[str]](), 0
        with suppress(OSError), os.scandir(self.root / folder) as all_entries:  # The plain cell could not look either.
            for each in all_entries:
                if each.path not in sent:
                    found.append(each)
                    if (count := count + 1) > most:
                        return None
                elif not each.is_file():
                    found.append(each)
        entries: Entries = {}
        for each in found:
            with suppress(OSError):  # It has just gone, or is a link to nothing.
                if not self._is_hidden(each.path) and (entry := self._describe(each)) is not None:
                    entries[each.name] = entry
        return entries

    def _describe(self, found: os.DirEntry[str]) -> Entry | None:
        if found.is_symlink() and target_in_root(Path(found.path), self.root):
            return os.readlink(found.path).replace(os.sep, "/")
        if found.is_dir():
            return None if is_environment(found.path) else FOLDER
        facts = found.stat()
        return [facts.st_size, facts.st_mtime_ns, facts.st_mode] if stat.S_ISREG(facts.st_mode) else None

    def _is_hidden(self, path: str) -> bool:
        if os.path.basename(path) in NEVER_LISTED or path == self._home:
            return True
        return bool(self._unsent) and archives.is_excluded(name_in_job(Path(path), self._here), self._unsent)

    def _may_see(self, name: str) -> bool:
        path = self.root / name
        if os.pardir in path.parts or not path.is_relative_to(self.root):
            return False
        return not any(self._is_hidden(str(each)) for each in (path, *path.parents) if self.root in each.parents)

    def to_send(self, names: Iterable[str]) -> Iterator[Source]:
        """Find those of the files that a job may have for the asking. The job's own side is not relied on for this."""
        is_open, top = cache(self._is_open), os.path.join(self.root, "")
        for name in names:
            folder, last = os.path.split(name)
            if is_open(folder) and not (is_secret(last) or self._is_hidden(top + name)):
                file = packing.source(name, top + name, follows=False)
                if stat.S_ISLNK(file.mode) and self._is_open(name):
                    file = packing.source(name, top + name)
                if stat.S_ISREG(file.mode):
                    yield file

    def _is_open(self, name: str) -> bool:
        """Tell whether the job may see that path, and it is nothing private, nor leads to anything that is."""
        real = Path(os.path.realpath(self.root / name))
        inner = real.relative_to(self.root) if real.is_relative_to(self.root) else real
        is_private = is_secret(name) or is_secret(inner.as_posix()) or real.is_relative_to(self._home)
        return self._may_see(name) and not is_private
