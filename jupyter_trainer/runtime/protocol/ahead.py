"""Sends chunks while more are still being stored, so that the link does not wait for the hashing.

Nothing depends on this: the transfer that follows offers the whole folder, and sends whatever is still missing.

With large inputs or many files, the launch begins first, and the folder has the mark `storing` until all are stored.
If that mark outlives the submitter the job fails, as only that kernel had the variables. On the way back, chunks are
offered while a request for news has nothing to report.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from . import sync, transfer
from .wire import Channel

_LEAST_BYTES = 8 << 20
"""The fewest bytes to offer at once, as each offer costs a round trip."""
_MOST_CHUNKS = 256
_LOOK_S = 0.02


class NewChunks:
    """Sends the chunks of a job's folder that have not been sent ahead yet."""

    def __init__(self, folder: Path, *, skips_present: bool = False) -> None:
        self._folder = folder
        self._done = self._present() if skips_present else set()
        self._looked_at = 0.0
        self.bytes_sent = 0

    def _present(self) -> set[str]:
        with suppress(FileNotFoundError):  # No chunk has been stored yet.
            return {f"data/{name}" for name in os.listdir(self._folder / "data")}
        return set()

    def send(self, channel: Channel, goes_on: Callable[[], bool]) -> bool:
        """Offer some to `transfer.receive_past_chunks`, and send while it `goes_on`. False if there are too few."""
        if time.monotonic() - self._looked_at < _LOOK_S:
            return False
        new = {name: (self._folder / name).stat() for name in self._present() - self._done if transfer.is_chunk(name)}
        oldest = sorted(new, key=lambda name: new[name].st_mtime_ns)[:_MOST_CHUNKS]
        if sum(new[name].st_size for name in oldest) < _LEAST_BYTES:
            self._looked_at = time.monotonic()
            return False
        files = {name: [new[name].st_size] for name in oldest}
        self.bytes_sent += sync.send(channel, self._folder, files, goes_on=goes_on, is_ahead=True)
        if goes_on():
            self._done.update(oldest)
        return True


def send_while(mark: Path, channel: Channel, progress: sync.Progress) -> int:
    """Send a job's chunks for as long as that file of its folder exists. Returns the bytes sent."""

    def goes_on() -> bool:
        progress(0, 0)
        return mark.exists()

    chunks = NewChunks(mark.parent)
    while goes_on():
        if not chunks.send(channel, goes_on):
            time.sleep(0.005)
    return chunks.bytes_sent
