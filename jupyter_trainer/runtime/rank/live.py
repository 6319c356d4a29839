"""Sends changes of bars and widgets at a bounded rate, so that a million updates make a few records."""

import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress

from .. import system
from ..processes import unseen_thread

_SHORTEST_S, _LONGEST_S = 0.1, 2.0
_BACK_OFF = 100
"""The pause is this share of the time that the cell has run, so the journal of a long job grows slowly."""

_lock = threading.RLock()
_waiting: dict[Hashable, Callable[[], None]] = {}
_began = time.monotonic()


def begin() -> None:
    global _began
    _began = time.monotonic()


def soon(key: Hashable, send: Callable[[], None]) -> None:
    """Call `send` in a moment, in place of the one that waits under that key."""
    with _lock:
        if not _waiting:
            unseen_thread(_flush_later).start()
        _waiting[key] = send


def now(key: Hashable, send: Callable[[], None]) -> None:
    with _lock:
        _waiting.pop(key, None)
        send()


def flush() -> None:
    with _lock:
        while _waiting:
            with suppress(Exception):  # A view that cannot be drawn is not worth the job, or its worker has gone.
                _waiting.pop(next(iter(_waiting)))()


def _flush_later() -> None:
    time.sleep(min(_LONGEST_S, max(_SHORTEST_S, (time.monotonic() - _began) / _BACK_OFF)))
    flush()


def _forget_parents() -> None:
    global _lock
    _lock = threading.RLock()
    _waiting.clear()


system.after_fork(_forget_parents)
