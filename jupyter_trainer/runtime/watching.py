"""What a node sends by itself while its ranks run: samples of their usage, and their event files."""

import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from . import event_files
from .usage import Meter
from .wire import Message

_DUTY = 0.02
"""The share of the time that looking may take."""


class Watcher:
    """Make it before the ranks start. `logdir` is None if their event files are with the lead anyway."""

    def __init__(self, emit: Callable[[Message, bytes], None], logdir: Path | None, has_gpus: bool) -> None:
        self._emit, self._logdir, self._meter = emit, logdir, Meter(has_gpus)
        # Those of earlier runs are not this job's.
        self._sent = dict.fromkeys(event_files.sizes(logdir) if logdir else (), sys.maxsize)
        self._sending, self._is_over = threading.Lock(), threading.Event()

    def start(self) -> None:
        for action, longest_s in ((self._send_usage, 15), (self._send_events, 1)):
            threading.Thread(target=self._repeat, args=(action, longest_s), daemon=True).start()

    def finish(self) -> None:
        self._is_over.set()
        self._send_events()

    def _repeat(self, action: Callable[[], None], longest_s: float) -> None:
        """Every second at first, and ever more rarely, so that a long job's journal stays small."""
        pause_s, took_s = 1.0, 0.0
        while not self._is_over.wait(max(pause_s, min(took_s / _DUTY, 30))):
            began = time.thread_time()
            action()
            pause_s, took_s = min(pause_s * 1.02, longest_s), time.thread_time() - began

    def _send_usage(self) -> None:
        record = self._meter.sample()
        if not self._is_over.is_set():
            self._emit(record, b"")

    def _send_events(self) -> None:
        with self._sending:
            for piece, data in event_files.pieces(self._logdir, self._sent) if self._logdir else ():
                self._emit(piece, data)
