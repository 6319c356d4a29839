"""When a session must save, as a queue is going to take its instances away.

The batch script keeps the file `LIMIT` in the first host's folder up to date. The host answers with the file `CLOSING`.
"""

import math
import time
from contextlib import suppress
from pathlib import Path

from ..folder.layout import write_atomically

LIMIT = "time-limit"
"""It has the date at which Slurm was asked, and the time that was left then, as in "1767225600 1-02:03:04"."""
CLOSING = "closes-at"
"""It has the date at which the session stops its cell and saves."""
_SAVING_S, _BYTES_PER_S = 120, 100e6
_LARGEST_SHARE = 1 / 3


class TimeLimit:
    def __init__(self, folder: Path) -> None:
        self._folder, self._began, self._closes_at = folder, time.time(), math.inf

    def left_s(self, size: int) -> float:
        """Return how long a session with values of that size may go on before it saves. Without a limit, infinity."""
        with suppress(OSError, ValueError):  # There is none, or Slurm has not said. What was known holds.
            asked_at, left = (self._folder / LIMIT).read_text().split()
            ends_at = int(asked_at) + _seconds("3650-0" if left == "UNLIMITED" else left)
            closes_at = ends_at - min(_SAVING_S + size / _BYTES_PER_S, (ends_at - self._began) * _LARGEST_SHARE)
            if closes_at != self._closes_at:
                self._closes_at = closes_at
                write_atomically(self._folder / CLOSING, b"%d" % closes_at)
        return self._closes_at - time.time()


def _seconds(text: str) -> int:
    days, _, clock = text.rpartition("-")
    return 86400 * int(days or 0) + sum(int(part) * 60**i for i, part in enumerate(reversed(clock.split(":"))))
