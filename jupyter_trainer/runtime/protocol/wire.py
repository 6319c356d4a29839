"""Messages over a byte stream: two lengths, a JSON header, and a body of bytes."""

import hmac
import json
import os
import struct
import threading
from typing import Any, Protocol

from ..limits import MESSAGE_BYTES

Message = dict[str, Any]

_LENGTHS = struct.Struct(">II")
_NONCE_BYTES = 32


class OversizedError(OSError):
    """Nothing of the message was sent, and the channel is as it was."""


class RefusedError(OSError):
    """The other side does not know the request, or has met a fault of its own in answering it."""


class GoneError(ConnectionError):
    """The worker does not have that job, and will not take it."""


_ERRORS = {"refusal": RefusedError, "gone": GoneError, "failure": ConnectionError}


class Stream(Protocol):
    """The part of a socket that a backend must provide."""

    def sendall(self, data: bytes, /) -> None: ...

    def recv(self, size: int, /) -> bytes: ...

    def close(self) -> None: ...


class Channel:
    """Any number of threads may send, and one may receive. Every failure is an `OSError`."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._sending = threading.Lock()

    def __enter__(self) -> "Channel":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def stream(self) -> Stream:
        return self._stream

    def close(self) -> None:
        self._stream.close()

    def send(self, message: Message, body: bytes = b"") -> None:
        header = json.dumps(message).encode()
        if len(header) + len(body) > MESSAGE_BYTES:
            raise OversizedError(f"a message may hold at most {MESSAGE_BYTES >> 20} MiB")
        with self._sending:
            self._stream.sendall(b"".join((_LENGTHS.pack(len(header), len(body)), header, body)))

    def receive(self) -> tuple[Message, bytes]:
        header_size, body_size = _LENGTHS.unpack(self._read(_LENGTHS.size))
        if header_size + body_size > MESSAGE_BYTES:
            raise ConnectionError("the other side sent an oversized message")
        try:
            message = json.loads(self._read(header_size))
        except (ValueError, RecursionError):
            message = None
        return checked(message), self._read(body_size)

    def refuse(self, text: str) -> None:
        """Have the other side's `receive` raise `RefusedError`."""
        self.send({"kind": "refusal", "text": text})

    def turn_away(self, text: str) -> None:
        """Have the other side's `receive` raise `GoneError`."""
        self.send({"kind": "gone", "text": text})

    def authenticate(self, secret: bytes, *, dialled: bool) -> None:
        """Have both sides prove that they know the secret, without sending it and before parsing anything."""
        mine = os.urandom(_NONCE_BYTES)
        self._stream.sendall(mine)
        theirs = self._read(_NONCE_BYTES)
        nonces = mine + theirs if dialled else theirs + mine
        caller, agent = (hmac.digest(secret, role + nonces, "sha256") for role in (b"caller", b"agent"))
        if dialled:
            self._stream.sendall(caller)
        if not hmac.compare_digest(self._read(len(agent)), agent if dialled else caller):
            raise ConnectionError("the other side does not know the job's secret")
        if not dialled:
            self._stream.sendall(agent)

    def _read(self, size: int) -> bytes:
        pieces = []
        while size:
            pieces.append(self._stream.recv(min(size, 1 << 20)))
            if not pieces[-1]:
                raise ConnectionError("the connection was closed")
            size -= len(pieces[-1])
        return b"".join(pieces)


def checked(message: Any) -> Message:
    """Return a message that has arrived, or raise the error that it stands for."""
    if not isinstance(message, dict):
        raise ConnectionError("the other side sent a malformed message")
    if error := _ERRORS.get(str(message.get("kind"))):
        raise error(message.get("text"))
    return message
