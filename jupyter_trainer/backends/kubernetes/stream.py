"""A byte stream to a pod's loopback, through the API server's port-forward.

It uses websockets, as the kubernetes package's own client downloads a hundred times slower.

SPDY would save a fifth of a round trip, but with it an upload to a port that has closed hangs.
"""

import logging
import os
import socket
import ssl
import threading
import time
from contextlib import suppress
from typing import Any

from ...errors import PermanentError
from ..base import SILENCE_S
from .api import Api, ApiError

_DATA, _MESSAGE_BYTES = 0, 1 << 19
# The library would log the token, and a traceback for some closed streams, into the user's cell.
_SILENT = logging.Logger(__name__, logging.CRITICAL + 1)


def _break(connection: socket.socket) -> None:
    """Shut the connection down below TLS, whose state belongs to the threads that are blocked in it."""
    with suppress(OSError):  # It is closed already.
        socket.socket.shutdown(connection, socket.SHUT_RDWR)


def _for_a_reading_thread(context: ssl.SSLContext) -> ssl.SSLContext:
    """Adapt a TLS context for one websockets connection, whose thread reads from the start and is joined at the end."""
    has_written = threading.Event()

    class Socket(ssl.SSLSocket):
        def sendall(self, data: Any, flags: int = 0) -> None:
            try:
                super().sendall(data, flags)
            finally:
                has_written.set()

        def recv(self, buflen: int = 1024, flags: int = 0) -> bytes:
            """OpenSSL loses a request that is written while TLS 1.3's session tickets are being read."""
            has_written.wait(SILENCE_S)
            return super().recv(buflen, flags)

        def close(self) -> None:
            """Closing alone would not wake a read that waits for the rest of a record."""
            _break(self)
            super().close()

    context.sslsocket_class = Socket
    return context


def _open(api: Api, pod: str, port: int) -> Any:
    from websockets.exceptions import InvalidStatus, WebSocketException
    from websockets.sync.client import ClientConnection, connect

    class Connection(ClientConnection):
        def ping(self, data: Any = None, *others: Any, **named: Any) -> Any:
            """The library would draw the content from `random`, whose sequence belongs to the notebook."""
            return super().ping(os.urandom(4) if data is None else data, *others, **named)

    transport = api.transport
    url = f"{transport.server}{api.path(f'pods/{pod}/portforward')}?ports={port}"
    options: dict[str, Any] = {"subprotocols": ["v4.channel.k8s.io"], "proxy": transport.proxy}
    if url.startswith("https"):
        options |= {"ssl": _for_a_reading_thread(transport.tls()), "server_hostname": transport.server_name}
    try:
        return connect(
            url.replace("http", "ws", 1),
            additional_headers=transport.headers,
            compression=None,
            max_size=None,
            max_queue=256,
            close_timeout=1,
            logger=_SILENT,
            create_connection=Connection,
            **options,
        ).__enter__()
    except InvalidStatus as error:
        status = error.response.status_code
        detail = " cannot " if status == 403 else f"HTTP {status}"
        raise api.refusal(status, detail, "get and create", "pods/portforward") from None
    except ImportError as error:
        raise PermanentError(f"The stream cannot pass the proxy: {error}. Install that.") from None
    except WebSocketException as error:
        advice = ". The proxy must let WebSockets through, or NO_PROXY name the cluster" if transport.proxy else ""
        raise ConnectionError(f"{error}{advice}") from None


class ForwardStream:
    def __init__(self, api: Api, pod: str, port: int, silence_s: float | None = SILENCE_S) -> None:
        try:
            self._socket = _open(api, pod, port)
        except ApiError as error:
            if error.status != 401:
                raise
            api.log_in()
            self._socket = _open(api, pod, port)
        self._silence_s, self._unnamed_channels = silence_s, {0, 1}
        self._received = memoryview(b"")
        self._sending_since: float | None = None
        self._is_closed = threading.Event()
        if silence_s:
            threading.Thread(target=self._watch, args=(silence_s,), daemon=True).start()

    def _watch(self, silence_s: float) -> None:
        """Break the connection when a send has stalled, as websockets would wait for ever."""
        while not self._is_closed.wait(silence_s / 10):
            if (since := self._sending_since) and time.monotonic() - since > silence_s:
                _break(self._socket.socket)

    def sendall(self, data: bytes) -> None:
        from websockets.exceptions import WebSocketException

        try:
            for start in range(0, len(data), _MESSAGE_BYTES):
                self._sending_since = time.monotonic()
                self._socket.send(bytes([_DATA]) + memoryview(data)[start : start + _MESSAGE_BYTES])
        except WebSocketException as error:
            raise ConnectionError(str(error)) from None
        finally:
            self._sending_since = None

    def recv(self, size: int) -> bytes:
        from websockets.exceptions import WebSocketException

        while not self._received:
            try:
                message = memoryview(self._socket.recv(self._silence_s, decode=False))
            except WebSocketException:
                return b""
            if not message:
                continue
            if message[0] in self._unnamed_channels:
                # The first message on each channel only names the port.
                self._unnamed_channels.remove(message[0])
            elif message[0] == _DATA:
                self._received = message[1:]
            else:
                raise ConnectionError(bytes(message[1:]).decode(errors="replace"))
        data, self._received = self._received[:size], self._received[size:]
        return bytes(data)

    def close(self) -> None:
        """Closing waits for any send, and sends too, so the watch goes on until it is over."""
        self._sending_since = self._sending_since or time.monotonic()
        try:
            self._socket.close()
        finally:
            self._is_closed.set()
