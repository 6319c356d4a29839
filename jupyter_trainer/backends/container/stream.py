"""A byte stream to a container's loopback, through exec. That also works on a remote engine."""

import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ..base import SILENCE_S

# It stays silent until the caller speaks, as the HTTP client would swallow bytes that follow its headers.
_RELAY = """
import os, socket, sys, threading
first = os.read(0, 1 << 16)
link = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
def inwards(data):
    try:
        while data:
            link.sendall(data)
            data = os.read(0, 1 << 20)
    finally:
        os._exit(0)
threading.Thread(target=inwards, args=(first,), daemon=True).start()
for data in iter(lambda: link.recv(1 << 20), b""):
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
os._exit(0)
"""
_FRAME = struct.Struct(">BxxxI")


class ExecStream:
    def __init__(self, api: Any, container: str, port: int, on_silence: Callable[[], None]) -> None:
        command = ["python3", "-I", "-S", "-c", _RELAY, str(port)]
        self._response = api.exec_start(api.exec_create(container, command, stdin=True, stderr=False), socket=True)
        self._socket = getattr(self._response, "_sock", self._response)
        self._socket.settimeout(SILENCE_S)
        self._on_silence, self._left_in_frame = on_silence, 0

    def sendall(self, data: bytes) -> None:
        with self._minding_silence():
            self._socket.sendall(data)

    def recv(self, size: int) -> bytes:
        with self._minding_silence():
            return self._recv(size)

    @contextmanager
    def _minding_silence(self) -> Iterator[None]:
        """Call `on_silence` at a timeout. Its cause, such as a laptop's sleep, has broken the idle connections too."""
        try:
            yield
        except TimeoutError:
            self._on_silence()
            raise

    def _recv(self, size: int) -> bytes:
        while not self._left_in_frame:
            header = b""
            while len(header) < _FRAME.size:
                if not (piece := self._socket.recv(_FRAME.size - len(header))):
                    return b""
                header += piece
            _, self._left_in_frame = _FRAME.unpack(header)
        data: bytes = self._socket.recv(min(size, self._left_in_frame))
        self._left_in_frame -= len(data)
        return data

    def close(self) -> None:
        with suppress(OSError):  # It is closed already.
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
