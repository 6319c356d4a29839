"""The project's files that a node knows of and does not have. Its ranks ask about them, in `rank/project_files.py`.

A file is made here only when it is read. A folder or a link is made as soon as it is looked at, since code that has
found a folder may go on to write there through a library that we do not see.
"""

import os
import posixpath
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from ....errors import TrainerError
from ...folder import archives
from ...folder.listings import FOLDER, Entries, Entry, Listing, is_secret
from ...folder.members import Member
from ...protocol import messages
from ...protocol.wire import Message
from .neighbours import Neighbours
from .sources import Source

_MOST_LINKS = 40


class _NoFolderError(Exception):
    """A part of a path is no folder. If it `is_file`, that is one which the node's own disk would not know of."""

    def __init__(self, *, is_file: bool) -> None:
        self.is_file = is_file


class UnsentFiles:
    """Names go by the `root`, as in the listing. Call `settle` before any question is asked."""

    def __init__(
        self,
        listing: Listing,
        source: Source,
        root: Path,
        work: Path,
        *,
        mounts: list[str],
        notebooks_root: str,
        post: Callable[[Message], None],
    ) -> None:
        self._listed, self._source, self._root, self._work = listing.folders, source, str(root), work
        self._mounts, self._notebooks_root, self._post = mounts, notebooks_root, post
        self._settled: set[str] = set()
        """For these, only the node's own disk counts."""
        self._changing, self._fetching = threading.Lock(), threading.Lock()
        self._neighbours = Neighbours(self._listed, self._settled, lambda folder: work.is_relative_to(root / folder))
        self._partial = f".{os.urandom(8).hex()}.partial"
        self._problems: set[str] = set()
        self._made: dict[str, tuple[int, ...]] = {}
        self._dropped: set[str] = set()

    def settle(self, names: Iterable[str]) -> None:
        """Take note of what the node has, or must not be given."""
        self._settled.update(names)

    def account(self) -> tuple[dict[str, tuple[int, ...]], set[str]]:
        """Return what has been made here, as `archives.scan` would have it, and what was dropped without being read."""
        with self._changing:
            made = {self._shown(name): facts for name, facts in self._made.items()}
            return made, set(map(self._shown, self._dropped))

    def answer(self, question: messages.AboutFile) -> Message:
        name = question.path
        try:
            may_wait = question.action not in ("reach", "drop", "restore")
            if (found := self._reach(question.path, follows=question.follows, may_wait=may_wait)) is None:
                return {}
            return self._act(question.action, name := found)
        except _NoFolderError as error:
            return {"is_under_a_file": error.is_file, "is_out_of_reach": True}
        except (TrainerError, OSError) as error:
            shown, cause = self._shown(name), getattr(error, "strerror", None) or error
            if is_secret(name):
                advice = f"Send it with --include {shown}, or have the job do without it with --no-send {shown}."
            else:
                advice = f"Send it ahead with --include {shown}, or mount it with --data."
            problem = f"The job cannot have {shown}: {cause}. {advice}"
        if problem not in self._problems and len(self._problems) < 10:  # The cell may well swallow the exception.
            self._problems.add(problem)
            self._post({"kind": "note", "text": problem, "is_warning": True})
        return {"problem": problem}

    def _act(self, action: str, name: str) -> Message:
        """Do what the path needs once it has been reached. For the action "reach", that is nothing."""
        match action:
            case "look":
                return {"entry": self._entry(name)}
            case "list":
                if self._entry(name):
                    raise _NoFolderError(is_file=True)
                return {"entries": dict(self._absent_in(name)) if os.path.isdir(self._path(name)) else {}}
            case "read":
                self._read(name)
            case "move":
                self._fetch(list(self._files_under(name)))
            case "drop":
                return {"was_there": self._drop(name)}
            case "restore":
                with self._changing:
                    self._dropped.discard(name)
                    self._settled.discard(name)
        return {}

    def _path(self, name: str) -> str:
        return os.path.join(self._root, name)

    def _shown(self, name: str) -> str:
        return os.path.relpath(self._path(name), self._work)

    def entries(self, folder: str, patience_s: float | None = None) -> Entries:
        """List a folder as the notebook has it, and ask for that if need be."""
        if folder not in self._listed:
            parent, name = posixpath.split(folder)
            is_there = (
                bool(folder) and not self._is_mounted(folder) and self.entries(parent, patience_s).get(name) == FOLDER
            )
            for each, entries in (self._source.entries(folder, patience_s) if is_there else {folder: {}}).items():
                self._listed.setdefault(each, {} if self._is_mounted(each) else entries)
        return self._listed[folder]

    def _is_mounted(self, name: str) -> bool:
        return bool(self._mounts) and archives.is_mounted(Path(self._path(name)), self._mounts)

    def _entry(self, name: str) -> Entry | None:
        """Describe what the notebook has under that name, if this node is without it."""
        if not name or name in self._settled or self._is_mounted(name) or os.path.lexists(self._path(name)):
            return None
        folder, last = posixpath.split(name)
        return self.entries(folder).get(last)

    def _absent_in(self, folder: str) -> Iterator[tuple[str, Entry]]:
        for last in self.entries(folder):
            if (entry := self._entry(posixpath.join(folder, last))) is not None:
                yield last, entry

    def _reach(self, path: str, *, follows: bool, may_wait: bool) -> str | None:
        """Make the folders and links on the way, and name where it leads. Returns None if that is not in the root.

        Unless it `may_wait`, the notebook is not asked about the last part.
        """
        folder, rest, links = "/", path.split("/"), 0
        while rest:
            step = os.path.normpath(os.path.join(folder, rest.pop(0)))
            if (name := self._name_of(step)) and (rest or may_wait or posixpath.dirname(name) in self._listed):
                self._make(name)
            if (rest or follows) and os.path.islink(step):
                rest[:0], links = (target := os.readlink(step)).split("/"), links + 1
                step = "/" if os.path.isabs(target) else folder
            if links > _MOST_LINKS or (rest and not os.path.isdir(step)):
                raise _NoFolderError(is_file=bool(name and self._entry(name)))
            folder = step
        return self._name_of(folder)

    def _name_of(self, path: str) -> str | None:
        inner = archives.rebased(path, self._root, "")
        return None if inner is None else inner[1:]

    def _make(self, name: str) -> None:
        """Make that folder or link, if it is one that the node is without."""
        entry, path = self._entry(name), self._path(name)
        with self._changing:
            if name in self._settled or not (entry == FOLDER or isinstance(entry, str)):
                return
            if isinstance(entry, str):
                os.symlink(archives.rebased(entry, self._notebooks_root, self._root) or entry, path)
            else:
                os.makedirs(path, exist_ok=True)
            self._made[name] = _facts_of(path) if entry else ()
            self._settled.add(name)

    def _drop(self, name: str) -> bool:
        """Forget the notebook's file, as the job deletes it or writes it anew. Returns whether there may be one."""
        with self._changing:
            if was_there := name not in self._settled and self._may_be_listed(name) and not self._is_mounted(name):
                self._dropped.add(name)
            self._settled.add(name)
        return was_there

    def _may_be_listed(self, name: str) -> bool:
        folder, last = posixpath.split(name)
        return last in self._listed[folder] if folder in self._listed else self._may_be_listed(folder)

    def _files_under(self, name: str) -> Iterator[str]:
        """Name the absent files at or under that name, and make the folders and links among them."""
        self._make(name)
        if self._entry(name):
            yield name
        elif os.path.isdir(path := self._path(name)) and not os.path.islink(path) and (entries := self.entries(name)):
            for last in entries:
                yield from self._files_under(posixpath.join(name, last))

    def _read(self, name: str) -> None:
        if self._entry(name):
            self._fetch([name], self._neighbours.of(name))

    def _fetch(self, needed: list[str], neighbours: Iterable[str] = ()) -> None:
        if secret := next(filter(is_secret, needed), None):
            raise TrainerError(f"{self._shown(secret)} may hold secrets, and so does not leave the notebook unasked")
        with self._fetching:
            if not (needed := list(filter(self._entry, needed))):  # Another process has asked for them too.
                return
            names = dict.fromkeys([*needed, *(each for each in neighbours if not is_secret(each))])
            files, is_reached = self._source.bring(list(names)), cache(self._is_reached)
            for file in files:
                if is_reached(posixpath.dirname(file.name)):
                    self._put_in_place(file)
        if any(map(self._entry, needed)):
            raise TrainerError("the notebook cannot read it, or it has changed or gone there just now")

    def _is_reached(self, folder: str) -> bool:
        """Make a neighbour's folder, unless the job has put something else there."""
        with suppress(_NoFolderError):
            return self._reach(self._path(folder), follows=True, may_wait=True) == folder and os.path.isdir(
                self._path(folder)
            )
        return False

    def _put_in_place(self, file: Member) -> None:
        name, path = file.name, self._path(file.name)
        partial = f"{os.path.dirname(path)}/{self._partial}"
        try:
            file.create(partial)
            as_sent = _facts_of(partial)
            with self._changing:
                if self._entry(name):  # Otherwise the job has written its own meanwhile.
                    os.replace(partial, path)
                    self._made[name] = (*as_sent[:3], _facts_of(path)[3])
                    self._settled.add(name)
                    return
        except BaseException:
            Path(partial).unlink(missing_ok=True)
            raise
        os.unlink(partial)


def _facts_of(path: str) -> tuple[int, ...]:
    return archives.scanned(os.lstat(path))
