"""Many byte streams over one pair of pipes, as a site may allow only one command at a time and no forwarding."""

from __future__ import annotations

import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import IO

READY = b"<jupyter-trainer: ready>\n"
"""What the helper prints before its first frame."""
_HEADER = struct.Struct(">IBI")
"""A frame's stream, kind and size."""
_OPEN, _DATA, _TAKEN, _CLOSE, _PING = range(5)
_FRAME_BYTES = 1 << 18
_WINDOW_BYTES = 1 << 22
"""How much may be on its way in one stream, so that a slow reader holds up no other."""
_PING_S = 4


class Streams:
    """One side opens streams, and the other has an `answer`, which gets a thread for each."""

    def __init__(
        self, source: IO[bytes], sink: IO[bytes], silence_s: float, answer: Callable[[Stream], None] | None = None
    ) -> None:
        self._source, self._sink, self._silence_s, self._answer = source, sink, silence_s, answer
        self._open: dict[int, Stream] = {}
        self._numbers, self._writing = count(1), threading.Lock()
        self._heard_at = self.used_at = time.monotonic()
        self.is_over = threading.Event()
        for work in (self._read, self._ping, self._watch):
            threading.Thread(target=work, name="jupyter_trainer", daemon=True).start()

    def open(self) -> Stream:
        stream = Stream(self, next(self._numbers))
        self._open[stream.number] = stream
        self.send(stream.number, _OPEN)
        return stream

    @property
    def is_in_use(self) -> bool:
        return bool(self._open)

    def send(self, number: int, kind: int, data: bytes | memoryview = b"", size: int = 0) -> None:
        if self.is_over.is_set():
            raise ConnectionError("the connection to the host was lost")
        try:
            with self._writing:
                self._sink.write(_HEADER.pack(number, kind, size or len(data)) + data)
                self._sink.flush()
        except (OSError, ValueError):
            self.end()
            raise ConnectionError("the connection to the host was lost") from None

    def forget(self, number: int) -> bool:
        self.used_at = time.monotonic()
        return self._open.pop(number, None) is not None

    def end(self) -> None:
        self.is_over.set()
        for stream in list(self._open.values()):
            stream.note_end()

    def _read(self) -> None:
        with suppress(OSError, ValueError):  # The pipe has been closed.
            while len(header := self._source.read(_HEADER.size)) == _HEADER.size:
                number, kind, size = _HEADER.unpack(header)
                data, self._heard_at = self._source.read(size) if kind == _DATA else b"", time.monotonic()
                if kind == _OPEN and self._answer:
                    self._open[number] = Stream(self, number)
                    threading.Thread(target=self._answer, args=(self._open[number],), daemon=True).start()
                elif (stream := self._open.get(number)) and kind == _CLOSE:
                    stream.note_end()
                elif stream:
                    stream.note(data, room=size if kind == _TAKEN else 0)
        self.end()

    def _ping(self) -> None:
        with suppress(OSError):  # It is over.
            while not self.is_over.wait(_PING_S):
                self.send(0, _PING)

    def _watch(self) -> None:
        """Apart from the pings, which block on a connection that has gone silent."""
        while not self.is_over.wait(1):
            if time.monotonic() - self._heard_at > self._silence_s:
                self.end()


class Stream:
    """Has a socket's `sendall`, `recv` and `close`. With a `timeout_s`, the first two give up after that silence."""

    def __init__(self, streams: Streams, number: int) -> None:
        self._streams, self.number = streams, number
        self.timeout_s: float | None = None
        self._changed = threading.Condition()
        self._arrived: deque[memoryview] = deque()
        self._room, self._taken, self._has_ended = _WINDOW_BYTES, 0, False

    def note(self, data: bytes, room: int) -> None:
        with self._changed:
            if data:
                self._arrived.append(memoryview(data))
            self._room += room
            self._changed.notify_all()

    def note_end(self) -> None:
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def _wait_for(self, condition: Callable[[], object]) -> None:
        if not self._changed.wait_for(lambda: condition() or self._has_ended, self.timeout_s):
            raise TimeoutError("timed out")

    def sendall(self, data: bytes) -> None:
        for start in range(0, len(data), _FRAME_BYTES):
            piece = memoryview(data)[start : start + _FRAME_BYTES]
            with self._changed:
                self._wait_for(lambda: self._room > 0)
                if self._has_ended:
                    raise BrokenPipeError("the connection was closed")
                self._room -= len(piece)
            self._streams.send(self.number, _DATA, piece)

    def recv(self, size: int) -> bytes:
        with self._changed:
            self._wait_for(lambda: self._arrived)
            if not self._arrived:
                return b""
            piece = self._arrived.popleft()
            if len(piece) > size:
                self._arrived.appendleft(piece[size:])
            self._taken += min(size, len(piece))
            taken, self._taken = (self._taken, 0) if self._taken >= _WINDOW_BYTES // 4 else (0, self._taken)
        if taken:
            with suppress(OSError):  # The next call says so.
                self._streams.send(self.number, _TAKEN, size=taken)
        return bytes(piece[:size])

    def close(self) -> None:
        self.note_end()
        if self._streams.forget(self.number):
            with suppress(OSError):  # All are closed already.
                self._streams.send(self.number, _CLOSE)
