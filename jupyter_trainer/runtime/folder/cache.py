"""The data store: chunks that jobs have in common, so that unchanged data is neither written nor sent again.

It holds hard links. A job's folder has links of its own, and stays whole whatever is evicted here.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from .growth import Growth

_MANY_CHUNKS = 1000


class Cache:
    """Any number of processes may use one folder. Without one, or without hard links, it just never has anything."""

    def __init__(self, folder: Path | str | None = None) -> None:
        self._folder = Path(folder) if folder else None

    def lend(self, digest: str, size: int, target: Path | str) -> bool:
        """Put those bytes at `target`, if they are here."""
        if not self._folder:
            return False
        try:
            source = f"{self._folder}/{digest}"
            if os.stat(source).st_size != size:  # Cut short by a power failure.
                os.unlink(source)
                return False
            os.link(source, target)
            os.utime(source)
        except OSError:
            return False
        return True

    def keep(self, digest: str, source: Path) -> None:
        if self._folder:
            with suppress(OSError):  # It has those bytes already, or the disk has no hard links.
                Growth(self._folder).add(source.stat().st_size)
                self._folder.mkdir(mode=0o700, exist_ok=True)
                os.link(source, self._folder / digest)

    def trim(self, most_bytes: int) -> None:
        """Evict what was used longest ago, until the rest fits. It looks only when enough has been added to matter."""
        if not self._folder or not (growth := Growth(self._folder)).is_due("store", most_bytes):
            return
        entries = sorted(self._entries(), key=lambda entry: entry[1].st_mtime_ns, reverse=True)
        used = sum(facts.st_size for _, facts in entries)
        if used > most_bytes:
            # A store that takes long to list makes room for a while.
            target = most_bytes * 9 // 10 if len(entries) > _MANY_CHUNKS else most_bytes
            while used > target:
                path, facts = entries.pop()
                path.unlink(missing_ok=True)
                used -= facts.st_size
        growth.postpone("store", most_bytes, room=most_bytes - used)

    def drop_unused(self, digests: Iterable[str] | None = None) -> None:
        """Remove those, or all, that no job has."""
        for path, facts in self._entries(digests):
            if facts.st_nlink == 1:
                path.unlink(missing_ok=True)

    def _entries(self, digests: Iterable[str] | None = None) -> list[tuple[Path, os.stat_result]]:
        found = []
        if self._folder and self._folder.is_dir():
            for path in self._folder.iterdir() if digests is None else map(self._folder.joinpath, digests):
                with suppress(FileNotFoundError):  # Another process has evicted it.
                    found.append((path, path.stat()))
        return found
