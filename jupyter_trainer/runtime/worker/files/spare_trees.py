"""Keeps an ended job's copy of the project for a later job, as making many small files takes longer than sending them.

A job takes a tree by renaming it, so no two share one. It keeps only the files that it was sent too, and that are
still exactly as they were unpacked. Any trouble only means that it unpacks all.
"""

import hashlib
import json
import marshal
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...folder import archives, disk
from ...folder.members import Archive, Pack
from .site import Facts, Site

_LEAST_FILES, _MOST_TREES = 500, 8
_BLOCK_BYTES = 4096
_SMALL_BYTES = 1 << 20
"""A larger file is copied from the data store about as fast as the disk goes, and is not worth its room."""


class SpareTrees:
    """`folder` has the trees, with `most_bytes` in all. `scratch` is a new name in the job's folder."""

    def __init__(self, folder: Path, most_bytes: int, scratch: Path, site: Site, sent: Archive) -> None:
        self._folder, self._most_bytes, self._scratch, self._site = folder, most_bytes, scratch, site
        within = site.within.encode()
        self._packs = {hashlib.sha256(within + pack.line).hexdigest()[:32]: pack for pack in sent.packs}
        self._unpacked: dict[str, list[str]] = {}
        """The names of the files of each pack."""

    def take(self) -> tuple[Facts, list[Pack]]:
        """Put a tree in the place of the empty root. Returns a scan of that, and the packs that are still to unpack."""
        found: Facts = {}
        try:
            if self._claim():
                found = self._move_in()
        except (OSError, ValueError, EOFError):  # Another job was first, or the tree is damaged.
            self._unpacked = {}
            disk.remove_tree(self._site.root)
        self._site.work.mkdir(parents=True, exist_ok=True)
        os.chdir(self._site.work)
        return found, [pack for key, pack in self._packs.items() if key not in self._unpacked]

    def _claim(self) -> bool:
        """Take the tree that has the most of this job's packs, unless most of it is of no use here."""
        keys = {tree: set(about["packs"]) for tree, about in self._trees()}
        best = max(keys, key=lambda tree: len(keys[tree] & self._packs.keys()), default=None)
        if not best or 2 * len(keys[best] & self._packs.keys()) < len(keys[best]):
            return False
        best.rename(self._scratch)
        return True

    def _trees(self) -> list[tuple[Path, dict[str, Any]]]:
        """List them with what each has, the latest first."""
        found = []
        for path in self._folder.glob("*/about.json"):
            with suppress(OSError, ValueError):  # Another job has just taken it.
                found.append((path.stat().st_mtime_ns, path.parent, json.loads(path.read_bytes())))
        return [(tree, about) for _, tree, about in sorted(found, reverse=True)]

    def _move_in(self) -> Facts:
        site, odd = self._site, list[Path]()
        disk.remove_tree(site.root)
        (self._scratch / "tree").rename(site.root)
        found = dict(archives.scan(site.root, seen_from=site.work, with_links=True, passed_over=odd))
        found.pop(os.curdir, None)
        for path in odd:
            disk.remove_tree(path) if path.is_dir() else path.unlink()
        was, packs = marshal.loads((self._scratch / "facts").read_bytes())
        if found != was:
            raise ValueError("something has changed the tree since")
        self._unpacked = {key: names for key, names in packs.items() if key in self._packs}
        return self._keep_only(set().union(*self._unpacked.values()), found)

    def _keep_only(self, names: set[str], found: Facts) -> Facts:
        """Remove all else that a scan has `found`, but for the folders on their way. Returns a scan of what is left."""
        left = dict(found)
        for name in sorted(found.keys() - names, key=self._site.path_of, reverse=True):
            path = self._site.path_of(name)
            if found[name] or _is_empty(path):
                (os.unlink if left.pop(name) else os.rmdir)(path)
        return left

    def note_unpacked(self, facts: Facts) -> None:
        """Take the scan from before the job's code runs."""
        for key in self._packs.keys() - self._unpacked.keys():
            members = list(self._packs[key].members())
            if all(each.size < _SMALL_BYTES and each.name in facts for each in members):
                self._unpacked[key] = [each.name for each in members]

    def put(self, now: Facts, touched: set[str], excluded: list[Path]) -> None:
        """Move the tree out of the job's folder, once the job is done with it.

        `now` is a scan, which has passed over `excluded`. `touched` names what the job has changed or deleted.
        """
        intact = {key: names for key, names in self._unpacked.items() if touched.isdisjoint(names)}
        kept = set().union(*intact.values())
        size = sum(now[name][0] for name in kept if now[name]) + _BLOCK_BYTES * len(kept)
        if len(kept) < _LEAST_FILES or size > self._most_bytes:
            return
        with suppress(OSError):  # The tree then goes with the job's folder.
            for path in excluded:
                disk.remove_tree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
            left = self._keep_only(kept, now)
            self._make_room(size)
            self._scratch.mkdir(exist_ok=True)
            (self._scratch / "facts").write_bytes(marshal.dumps((left, intact)))
            (self._scratch / "about.json").write_text(json.dumps({"packs": list(intact), "bytes": size}))
            self._site.root.rename(self._scratch / "tree")
            self._folder.mkdir(mode=0o700, exist_ok=True)
            self._scratch.rename(self._folder / os.urandom(8).hex())

    def _make_room(self, size: int) -> None:
        for number, (tree, about) in enumerate(self._trees(), 2):
            size += about["bytes"]
            if size > self._most_bytes or number > _MOST_TREES:
                # Into the job's folder, so that none takes half a tree, and none is left if this is cut off.
                tree.rename(self._scratch.with_name(f"{self._scratch.name}-{number}"))


def _is_empty(folder: str) -> bool:
    with os.scandir(folder) as entries:
        return next(entries, None) is None
