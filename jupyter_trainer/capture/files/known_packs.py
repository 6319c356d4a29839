"""Remembers the chunks of the project's packs, so that files which have not changed are not read again."""

import hashlib
import json
import marshal
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import psutil

from ...jobs import home
from ...runtime import system
from ...runtime.folder.layout import write_atomically
from ...runtime.folder.members import CHUNK_BYTES
from ...runtime.folder.packing import Packer, Source
from ...runtime.variables.store import Store

_MOST_OTHERS = 5000
"""How many packs are remembered besides those of the latest job."""


class Settled:
    """Tells the files that cannot change without their size or a time of theirs showing it.

    The others may be mapped for writing, or were changed within the clock's last tick.
    """

    def __init__(self) -> None:
        self._now_ns = time.time_ns()

    @cached_property
    def _open_inodes(self) -> set[int]:
        found = set()
        for each in psutil.Process().open_files():
            with suppress(OSError):  # It has just been removed.
                found.add(os.stat(each.path).st_ino)
        return found

    def __contains__(self, file: Source) -> bool:
        changed_ns = file.changed_ns if system.HAS_CHANGE_TIMES else file.date_ns
        tick_ns = 50_000_000 if changed_ns % 10**9 else 2 * 10**9
        return self._now_ns - changed_ns > tick_ns and file.inode not in self._open_inodes


class _RememberingPacker(Packer):
    def __init__(self, store: Store, progress: Callable[[int], None], index: Path, settled: Settled) -> None:
        super().__init__(store, progress)
        self._index, self._settled = index, settled
        self._used: dict[str, Sequence[str]] = {}

    @cached_property
    def _known(self) -> dict[str, Sequence[str]]:
        """For each pack, the folder that last had its chunks, and then their names."""
        with suppress(OSError, ValueError):  # Nothing of this project has been packed.
            return dict(json.loads(self._index.read_bytes()))
        return {}

    def pack(self, files: list[Source]) -> tuple[list[str], list[int | None]]:
        key = hashlib.sha256(marshal.dumps(list(map(tuple, files)), 2)).hexdigest()[:32]
        sizes: list[int | None] = [each.size for each in files]
        size = sum(each.size for each in files)
        folder, *chunks = self._known.get(key, [""])
        # The data store may have had to evict them, and an earlier job still have them.
        if folder and all(
            self.store.adopt(Path(folder, name), min(CHUNK_BYTES, size - index * CHUNK_BYTES))
            for index, name in enumerate(chunks)
        ):
            self._progress(size)
        else:
            chunks, read = super().pack(files)
            if read != sizes or not all(each in self._settled for each in files):
                return chunks, read
        self._used[key] = [str(self.store.folder), *chunks]
        return chunks, sizes

    def remember(self) -> None:
        if self._used:
            others = [each for each in self._known.items() if each[0] not in self._used][:_MOST_OTHERS]
            with suppress(OSError):  # They are then read again.
                write_atomically(self._index, json.dumps(self._used | dict(others)).encode())


@contextmanager
def packer_for(
    root: Path, chunks: Path, settled: Settled, progress: Callable[[int], None] = lambda size: None
) -> Iterator[Packer]:
    """Pack files of that project into the folder `chunks`. Make `settled` before the files are looked at."""
    index = home.private_folder("projects") / f"{hashlib.sha256(os.fsencode(root)).hexdigest()[:32]}.json"
    packer = _RememberingPacker(Store(chunks, home.cache()), progress, index, settled)
    yield packer
    packer.remember()
