"""Brings the other ranks' shares of a result to rank 0, through their workers and the job's folder.

It needs no process group, which the cell has often destroyed by then, and no rank but 0 ever waits.
"""

import os
import time
from collections.abc import Iterable
from pathlib import Path

from ..context import this_job
from ..folder.layout import Layout
from . import link

_PIECE_BYTES = 4 << 20
_POLL_S = 0.02


def send(parts: Iterable[bytes | memoryview], name: str = "") -> None:
    """Have the lead write those bytes to the file of that name, or else to this rank's."""
    name = name or _name_of(link.rank)
    for part in parts:
        for start in range(0, len(part), _PIECE_BYTES):
            piece = bytes(part[start : start + _PIECE_BYTES])
            link.tell({"kind": "shard", "name": name, "is_last": False}, piece, in_order=False)
    link.tell({"kind": "shard", "name": name, "is_last": True})


def wait_for(rank: int, patience_s: float) -> Path | None:
    """Return that rank's file once it is whole, or None if nothing has arrived from any rank for `patience_s`."""
    folder = Layout(Path(os.environ[link.FOLDER])).shards
    whole, progress, since = folder / _name_of(rank), None, time.monotonic()
    while not whole.exists():
        if (now := _progress_in(folder)) != progress:
            progress, since = now, time.monotonic()
        elif time.monotonic() - since > patience_s:
            return None
        time.sleep(_POLL_S)
    return whole


def _progress_in(folder: Path) -> int | None:
    try:
        return sum(path.stat().st_size for path in folder.iterdir())
    except FileNotFoundError:  # None has begun, or one has just been completed.
        return None


def _name_of(rank: int) -> str:
    return f"{this_job.attempt}-{rank}"
