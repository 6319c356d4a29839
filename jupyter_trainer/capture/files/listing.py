"""Lists the project for a remote job, and answers when that asks for more: a folder's entries, or files."""

import math
import os
import posixpath
import stat
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from ...jobs import home
from ...runtime.folder import archives
from ...runtime.folder.listings import FOLDER, Entries, Entry, Listing, is_secret
from .modules import NEVER_LISTED, is_environment, name_in_job
from .project import target_in_root

_MOST_IN_A_FOLDER, _MOST_IN_ALL = 500, 2000
"""How many entries are listed ahead. Every job pays for those, whether or not it looks at a file."""


class ProjectFiles:
    """The project as a job may see it. `here` is the notebook's folder, and the `unsent` patterns hide files."""

    def __init__(self, root: Path, here: Path, unsent: Sequence[str]) -> None:
        self.root, self._here, self._unsent, self._home = root, here, unsent, os.path.realpath(home.home())

    def listing(self, sent: Iterable[str]) -> Listing:
        """List the folders that have some of the `sent` paths, and then the others from the top, as far as is quick."""
        sent, top = set(sent), os.path.join(self.root, "")
        parents = {os.path.dirname(path) for path in sent if path.startswith(top)}
        levels = self._on_the_way([self._here])
        pending = sorted(levels | self._on_the_way(map(Path, parents)))
        seen, listing, room = set(pending), Listing(), _MOST_IN_ALL
        certain = len(pending)
        sent.update(str(self.root / folder) for folder in pending)
        for index, folder in enumerate(pending):
            if index >= certain and room <= 0:
                break
            entries = self._read(folder, sent, math.inf if folder in levels else _MOST_IN_A_FOLDER)
            if index >= certain:
                room -= 1 + (_MOST_IN_A_FOLDER if entries is None else len(entries))
            if entries is not None:
                listing.folders[folder] = entries
                inner = (posixpath.join(folder, name) for name in sorted(entries) if entries[name] == FOLDER)
                # A link may lead to a whole disk.
                pending += [each for each in inner if each not in seen and not os.path.islink(self.root / each)]
        return listing

    def _on_the_way(self, folders: Iterable[Path]) -> set[str]:
        names = (each.relative_to(self.root) for each in folders)
        return {"/".join(name.parts[:depth]) for name in names for depth in range(len(name.parts) + 1)}

    def entries(self, folder: str) -> Entries:
        return (self._read(folder, (), math.inf) or {}) if self._may_see(folder) else {}

    def _read(self, folder: str, sent: Container[str], most: float) -> Entries | None:
        """Returns None if the folder has more than that many entries that are not sent."""
        found, count = list[os.DirEntry[str]](), 0
        with suppress(OSError), os.scandir(self.root / folder) as all_entries:  # The plain cell could not look either.
            for each in all_entries:
                if each.path not in sent or not each.is_file():
                    found.append(each)
                if (count := count + (each.path not in sent)) > most:
                    return None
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

    def may_send(self, name: str) -> bool:
        """Tell whether a job may have that file for the asking. The job's own side is not relied on for this."""
        real = Path(os.path.realpath(self.root / name))
        inner = real.relative_to(self.root) if real.is_relative_to(self.root) else real
        is_private = is_secret(name) or is_secret(inner.as_posix()) or real.is_relative_to(self._home)
        return self._may_see(name) and not is_private and os.path.isfile(real)
