"""`--leave`: files that stay on a host or a claim, where the project's later jobs find them.

They are kept under the paths that they would have on the notebook's machine. A job gets a hard link to each, or on
another disk a symbolic one. Where the notebook has a file of the same name, the one with the later date counts.
"""

import os
import shutil
import stat
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from pathlib import Path

from ...folder import archives
from ...folder.listings import Entries
from ...protocol import messages, sync
from ...protocol.wire import Channel
from .site import Facts, Site


class LeftFiles:
    """`store` has the left files of all projects."""

    def __init__(self, store: Path, site: Site) -> None:
        self._site, self._root = site, store / site.project.left_under
        self._work = self._root / site.within
        self.given: dict[str, tuple[int, ...]] = {}
        """Those that the job has, each as `_identity` had it then."""

    def _kept(self, name: str) -> Path:
        return Path(os.path.normpath(self._work / name))

    def give(self, entries_of: Callable[[str], Entries], facts: Facts) -> list[str]:
        """Put them in the job's tree, and in its scan's `facts`. Returns those that hide a file of the notebook's.

        `entries_of` lists a folder as the notebook has it.
        """
        site, hiding = self._site, []
        for name, kept in archives.scan(self._root, site.remote.exclude, seen_from=self._work, is_lenient=True):
            if not kept or name.endswith(".partial") or site.is_mounted(path := site.path_of(name)):
                continue
            folder, _, last = os.path.relpath(path, site.root).rpartition("/")
            listed, own = entries_of(folder).get(last), _identity(path)
            others = (own[:2], tuple(listed[:2]) if isinstance(listed, list) else ())
            other = max(others, key=lambda stamp: stamp[1:])
            if other and other[1] > kept[1]:
                if own[:2] == kept[:2]:  # A session has it from an earlier cell.
                    os.unlink(path)
                    facts.pop(name, None)
                continue
            with suppress(
                NotADirectoryError, IsADirectoryError, FileExistsError, FileNotFoundError
            ):  # It has no place.
                if own[:2] != kept[:2]:
                    _link(self._kept(name), Path(path))
                    site.note(name, facts)
                hiding += [name] if set(others) - {(), kept[:2]} else []
                self.given[name] = _identity(path)
        return hiding

    def among(self, written: Iterable[str]) -> list[str]:
        """Correct a list of the files that have changed. A link changes a file's times, and hides what is behind it."""
        now = {name: _identity(self._site.path_of(name)) for name in self.given}
        changed = (name for name in now if now[name] and now[name] != self.given[name])
        return list(dict.fromkeys([*(name for name in written if not now.get(name)), *changed]))

    def is_behind(self, link: str) -> bool:
        """Tell whether that link only stands for one of them."""
        return Path(os.readlink(link)).is_relative_to(self._root)

    def keep(self, written: Iterable[str]) -> dict[str, list[int]]:
        """Keep those of the files that `--leave` matches, as far as there is room. Returns their sizes and dates."""
        patterns, copies = self._site.project.leave, {}
        for name in written if patterns else ():
            if archives.is_excluded(name, patterns) and _identity(path := self._site.path_of(name)):
                with suppress(OSError):  # It then goes to the notebook.
                    copies[name] = _copy_beside(Path(os.path.realpath(path)), self._kept(name))
        # Only now, as the job may have given one file the name of another.
        for name, copy in copies.items():
            copy.replace(self._kept(name))
            copy.unlink(missing_ok=True)  # Renaming one link of a file over another does nothing.
        return {name: list(_identity(str(self._kept(name)))[:2]) for name in copies}

    def forget(self, returned: Container[str]) -> None:
        """Remove those that the job has deleted, and those whose new contents are on their way to the notebook."""
        for name in self.given:
            if name in returned or not os.path.lexists(self._site.path_of(name)):
                with suppress(OSError):  # Another node was first, or the folder has other files.
                    self._kept(name).unlink()
                    os.removedirs(self._kept(name).parent)


def _identity(path: str) -> tuple[int, ...]:
    """Give the size, date and inode of the file at that path or behind it. Anything else has none."""
    with suppress(OSError):  # There is nothing.
        facts = os.stat(path)
        return archives.scanned(facts)[:3] if stat.S_ISREG(facts.st_mode) else ()
    return ()


def _link(kept: Path, path: Path) -> None:
    partial = archives.partial_for(path)
    try:
        os.link(kept, partial)
    except OSError:
        partial.symlink_to(kept)
    try:
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _copy_beside(file: Path, kept: Path) -> Path:
    partial = archives.partial_for(kept)
    try:
        os.link(file, partial)
    except OSError:
        try:
            shutil.copy2(file, partial)
        except OSError:
            partial.unlink(missing_ok=True)
            raise
    return partial


def send(request: messages.GetLeft, store: Path, channel: Channel) -> None:
    """Answer a notebook that wants a copy of some."""
    found = {name: _identity(os.path.normpath(store / request.folder / name)) for name in request.names}
    (store / request.folder).mkdir(parents=True, exist_ok=True)  # A name may lead up from there.
    sync.send(channel, store / request.folder, {name: list(facts[:2]) for name, facts in found.items() if facts})
