"""Counts the data that has ever been added to a store, so that a cap is checked only when it may have been passed.

Measuring a store takes as long as listing it, which every job would otherwise pay for all earlier ones.
"""

from contextlib import suppress
from pathlib import Path

from .layout import write_atomically

_UNIT_BYTES = 64 << 10


class Growth:
    """Counts what has been added to the data store. The count is a file's length, as appending needs no lock."""

    def __init__(self, store: Path) -> None:
        self._store = store
        self._counter = self._file("added")

    def add(self, size: int) -> None:
        with self._counter.open("ab") as counter:
            counter.write(b"." * -(-size // _UNIT_BYTES))

    def is_due(self, cap: str, most_bytes: int) -> bool:
        """Whether the cap of that name is to be checked. It is when it has changed, or was never checked."""
        try:
            checked_for, since, due_at = map(int, self._file(cap).read_bytes().split())
        except (OSError, ValueError):
            return True
        return checked_for != most_bytes or not since <= self._total() <= due_at

    def postpone(self, cap: str, most_bytes: int, room: int) -> None:
        """Note that it need not be checked before `room` more bytes have been added."""
        total = self._total()
        with suppress(OSError):  # It is then checked again next time.
            write_atomically(self._file(cap), b"%d %d %d" % (most_bytes, total, total + room))

    def _total(self) -> int:
        return self._counter.stat().st_size * _UNIT_BYTES if self._counter.exists() else 0

    def _file(self, name: str) -> Path:
        return self._store.with_name(f"{self._store.name}.{name}")
