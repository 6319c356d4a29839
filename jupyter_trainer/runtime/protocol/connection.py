"""Many channels over one byte stream, so that a process needs only one connection to a worker or a host.

Each frame names its channel. A channel may have only so much on its way, so a slow reader holds up no other.
"""

from __future__ import annotations

import math
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from .wire import Channel, Message, OversizedError, Stream, checked

PING_S = 3
_WINDOW_BYTES = 32 << 20
"""How much a channel may have on its way. With 8 MiB, a fast link of 50 ms is idle a third of the time."""
_FRAME_BYTES = 256
"""What a message counts for in the window, besides its body."""
_PIECE_BYTES = 1 << 19


class Connection:
    """One side opens channels. The other has an `answer`, which is called for each in a thread of its own.

    Both sides send pings, so a stream whose reads time out after a longer silence notices a dead link.
    """

    def __init__(self, stream: Stream, answer: Callable[[Channel], None] | None = None) -> None:
        self._wire, self._answer = Channel(stream), answer
        self._channels: dict[int, SharedChannel] = {}
        self._numbers = count(1)
        self._error = "the connection was closed"
        self.heard_at = self._used_at = time.time()
        """These are dates, as a steady clock stops while a laptop sleeps."""
        self.idle_s = math.inf
        """It closes when it has had no channel for this long."""
        self.is_over = threading.Event()
        for work in (self._read, self._ping):
            threading.Thread(target=work, name="jupyter_trainer", daemon=True).start()

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def stream(self) -> Stream:
        return self._wire.stream

    def open(self) -> SharedChannel:
        """Make a channel, which costs no round trip. The other side hears of it with its first message."""
        channel = SharedChannel(self, number := next(self._numbers), is_known=False)
        self._channels[number] = channel
        return channel

    def close(self) -> None:
        """End all channels. What they have received can still be read."""
        self.is_over.set()
        for channel in list(self._channels.values()):
            channel.note_end()
        with suppress(OSError):  # It is broken already.
            if isinstance(self.stream, socket.socket):  # Closing alone would not wake the thread that reads.
                self.stream.shutdown(socket.SHUT_RDWR)
        with suppress(OSError):  # Likewise.
            self.stream.close()

    def failure(self) -> ConnectionError:
        return ConnectionError(self._error)

    def send(self, frame: Message, body: bytes = b"") -> None:
        if self.is_over.is_set():
            raise self.failure()
        try:
            self._wire.send(frame, body)
        except OversizedError:
            raise
        except OSError as error:
            self._break(error)
            raise self.failure() from None

    def forget(self, number: int) -> bool:
        self._used_at = time.time()
        return self._channels.pop(number, None) is not None

    def _break(self, error: OSError) -> None:
        if not self.is_over.is_set():
            self._error = str(error)
            self.close()

    def _read(self) -> None:
        try:
            while True:
                frame, body = self._wire.receive()
                self.heard_at, number = time.time(), frame.get("on", 0)
                if frame.get("opens") and self._answer:
                    self._channels[number] = SharedChannel(self, number, is_known=True)
                    threading.Thread(target=self._answer, args=(self._channels[number],), daemon=True).start()
                if channel := self._channels.get(number):
                    channel.note(frame, body)
        except OSError as error:
            self._break(error)
        finally:
            self._break(self.failure())

    def _ping(self) -> None:
        with suppress(OSError):  # It is over.
            while not self.is_over.wait(PING_S):
                if not self._channels and time.time() - self._used_at > self.idle_s:
                    self.close()
                self.send({})


class SharedChannel(Channel):
    """One of a connection's channels."""

    def __init__(self, connection: Connection, number: int, *, is_known: bool) -> None:
        self._connection, self._number, self._is_known = connection, number, is_known
        self._changed = threading.Condition()
        self._arrived: deque[tuple[Message, bytes]] = deque()
        self._room, self._taken, self._has_ended = _WINDOW_BYTES, 0, False
        self.timeout_s: float | None = None
        """After this long without progress, sending and receiving give up."""

    @property
    def connection(self) -> Connection:
        return self._connection

    def note(self, frame: Message, body: bytes) -> None:
        with self._changed:
            if "says" in frame:
                self._arrived.append((frame["says"], body))
            self._room += frame.get("taken", 0)
            self._has_ended |= frame.get("closes", False)
            self._changed.notify_all()

    def note_end(self) -> None:
        self.note({"closes": True}, b"")

    def _wait_for(self, condition: Callable[[], object]) -> None:
        if not self._changed.wait_for(
            lambda: condition() or self._has_ended or self._connection.is_over.is_set(), self.timeout_s
        ):
            raise TimeoutError("timed out")

    def send(self, message: Message, body: bytes = b"") -> None:
        with self._changed:
            self._wait_for(lambda: self._room > 0)
            if self._has_ended:
                raise self._connection.failure()
        self._connection.send({"on": self._number, "says": message, "opens": not self._is_known}, body)
        with self._changed:
            self._room, self._is_known = self._room - _FRAME_BYTES - len(body), True

    def wait(self, seconds: float) -> bool:
        """Wait for at most that long. Returns whether `receive` would now return or raise at once."""
        with self._changed:
            return self._changed.wait_for(lambda: bool(self._arrived) or self._has_ended, seconds)

    def receive(self) -> tuple[Message, bytes]:
        with self._changed:
            self._wait_for(lambda: self._arrived)
            if not self._arrived:
                raise self._connection.failure()
            message, body = self._arrived.popleft()
        self._taken += _FRAME_BYTES + len(body)
        if self._taken >= _WINDOW_BYTES // 4:
            taken, self._taken = self._taken, 0
            with suppress(OSError):  # The next call says so.
                self._connection.send({"on": self._number, "taken": taken})
        return checked(message), body

    def close(self) -> None:
        self.note_end()
        if self._connection.forget(self._number) and self._is_known:
            with suppress(OSError):  # All are closed already.
                self._connection.send({"on": self._number, "closes": True})


class ChannelStream:
    """A byte stream that is carried in the bodies of a channel's messages."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._rest = channel, memoryview(b"")

    def sendall(self, data: bytes) -> None:
        for start in range(0, len(data), _PIECE_BYTES):
            self._channel.send({}, data[start : start + _PIECE_BYTES])

    def wait(self, seconds: float) -> bool:
        """Wait for at most that long. Returns whether `recv` would now return or raise at once."""
        return bool(self._rest) or not isinstance(self._channel, SharedChannel) or self._channel.wait(seconds)

    def recv(self, size: int) -> bytes:
        if not self._rest:
            self._rest = memoryview(self._channel.receive()[1])
        data, self._rest = self._rest[:size], self._rest[size:]
        return bytes(data)

    def close(self) -> None:
        self._channel.close()
