"""The byte stream between a notebook and a host's helper: the input and output of one `ssh` command.

A site may allow only one command at a time, and no forwarding.
"""

import time
from typing import IO

READY = b"<jupyter-trainer: ready>\n"
"""What the helper prints before its first frame."""


class Pipes:
    """Pipes cannot time out, so their owner watches `silent_s`. It is also the one who closes them."""

    def __init__(self, source: IO[bytes], sink: IO[bytes]) -> None:
        self._source, self._sink, self._heard_at = source, sink, time.monotonic()

    @property
    def silent_s(self) -> float:
        return time.monotonic() - self._heard_at

    def sendall(self, data: bytes) -> None:
        try:
            self._sink.write(data)
            self._sink.flush()
        except (OSError, ValueError):
            raise ConnectionError("the connection to the host was lost") from None

    def recv(self, size: int) -> bytes:
        try:
            data, self._heard_at = self._source.read(size), time.monotonic()
        except (OSError, ValueError):
            data = b""
        if not data:
            raise ConnectionError("the connection to the host was lost")
        return data

    def close(self) -> None:
        pass
