"""Turns what ranks write to their pipes into journal records."""

import codecs
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from .. import system
from ..protocol.wire import Message

_READ_BYTES = 1 << 16
_GATHER_S = 0.005


@dataclass
class _Pipe:
    rank: int
    stream: str
    decoder: codecs.IncrementalDecoder = field(default_factory=lambda: codecs.getincrementaldecoder("utf-8")("replace"))
    held: str = ""
    held_since: float = 0
    is_closed: bool = False


class Output:
    """Reads in a thread of its own, whenever `has_room` is set.

    The start of a line is held for up to `hold_s`, for its end to come.
    """

    def __init__(self, emit: Callable[[Message], None], hold_s: float, has_room: threading.Event) -> None:
        self._emit, self._hold_s, self._has_room = emit, hold_s, has_room
        self._pipes: dict[int, _Pipe] = {}
        self._lock = threading.Lock()

    def open(self, rank: int, stream: str) -> int:
        """Make a pipe, and return the end that the rank writes to."""
        ours, theirs = system.make_pipe()
        self._pipes[ours] = _Pipe(rank, stream)
        return theirs

    def start(self) -> None:
        """Read until all who write to the pipes have closed them."""
        threading.Thread(target=self._pump, daemon=True).start()

    def drain(self, rank: int) -> None:
        """Emit all that the rank has written so far."""
        with self._lock:
            for descriptor, pipe in list(self._pipes.items()):
                if pipe.rank == rank:
                    self._read(descriptor, hold_s=0)

    def _pump(self) -> None:
        while self._pipes and self._has_room.wait():
            with self._lock:
                descriptors, is_holding = list(self._pipes), any(pipe.held for pipe in self._pipes.values())
            system.await_pipes(descriptors, self._hold_s / 2 if is_holding else None)
            with self._lock:
                sizes = [self._read(descriptor, self._hold_s) for descriptor in list(self._pipes)]
                for descriptor in [each for each, pipe in self._pipes.items() if pipe.is_closed]:
                    del self._pipes[descriptor]
                    os.close(descriptor)
            if sum(sizes) < _READ_BYTES // 2:
                # Many short writes then make one record.
                time.sleep(_GATHER_S)

    def _read(self, descriptor: int, hold_s: float) -> int:
        pipe = self._pipes[descriptor]
        try:
            data = system.read_now(descriptor, 16 * _READ_BYTES)
            pipe.is_closed = not data
        except BlockingIOError:
            data = b""
        now = time.monotonic()
        if not pipe.held:
            pipe.held_since = now
        text = pipe.held + pipe.decoder.decode(data, pipe.is_closed)
        cut = text.rfind("\n") + 1
        if cut:
            pipe.held_since = now
        if pipe.is_closed or now - pipe.held_since >= hold_s or len(text) - cut >= _READ_BYTES:
            cut = len(text)
        pipe.held = text[cut:]
        if cut:
            self._emit({"kind": "output", "rank": pipe.rank, "stream": pipe.stream, "text": text[:cut]})
        return len(data)
