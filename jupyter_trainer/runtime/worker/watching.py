"""What a node sends by itself while its ranks run: samples of their usage, and their event files."""

import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ..protocol import event_files
from ..protocol.wire import Message
from .usage import Meter

_DUTY = 0.02
"""The share of the time that looking may take."""


@dataclass
class _Source:
    run: PurePosixPath
    """Where its files go in the job's own folder of event files."""
    sent: dict[str, int]


class Watcher:
    """Make it before the ranks start. Their `logdir` `is_with_lead` if its files need no sending."""

    def __init__(self, emit: Callable[[Message, bytes], None], logdir: Path, *, is_with_lead: bool) -> None:
        self._emit, self._logdir = emit, logdir
        self._sending, self._is_over = threading.Lock(), threading.Event()
        self._sources: dict[Path, _Source] = {}
        if not is_with_lead:
            self._add(logdir, PurePosixPath())

    def include(self, folder: Path) -> None:
        """Watch a folder in which a rank is about to write event files."""
        with self._sending:
            if not any(map(folder.is_relative_to, (self._logdir, *self._sources))):
                is_near = folder.is_relative_to(Path.cwd())
                self._add(
                    folder, PurePosixPath(*folder.relative_to(Path.cwd()).parts if is_near else folder.parts[1:][-2:])
                )

    def _add(self, folder: Path, run: PurePosixPath) -> None:
        # Those of earlier runs are not this job's.
        self._sources[folder] = _Source(run, dict.fromkeys(event_files.sizes(folder), sys.maxsize))

    def start(self, meter: Meter) -> None:
        self._meter = meter
        for action, longest_s in ((self._send_usage, 15), (self._send_events, 1)):
            threading.Thread(target=self._repeat, args=(action, longest_s), daemon=True).start()

    def finish(self) -> None:
        self._is_over.set()
        self._send_events()

    def _repeat(self, action: Callable[[], None], longest_s: float) -> None:
        """Call `action` every second at first and ever more rarely, so that a long job's journal stays small."""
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
            for folder, source in self._sources.items():
                for piece, data in event_files.pieces(folder, source.sent):
                    self._emit({**piece, "name": str(source.run / piece["name"])}, data)
