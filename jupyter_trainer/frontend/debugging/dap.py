"""A client of the Debug Adapter Protocol, as much of one as a bridge needs."""

import itertools
import json
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from ...runtime.protocol.network import LOOPBACK
from ...runtime.protocol.wire import Message


class DapClient:
    """A connection to a debug adapter, whose end fails all open requests. `on_event` is called from a thread."""

    def __init__(self, port: int, on_event: Callable[[Message], None]) -> None:
        self._socket, self._on_event = socket.create_connection((LOOPBACK, port)), on_event
        self._numbers, self._lock = itertools.count(1), threading.Lock()
        self._pending: dict[int, Future[Message]] = {}
        self.is_open = True
        threading.Thread(target=self._read, name="debug adapter", daemon=True).start()

    def request(self, command: str, arguments: dict[str, Any] | None = None) -> Future[Message]:
        response: Future[Message] = Future()
        response.set_running_or_notify_cancel()
        with self._lock:
            self._pending[number := next(self._numbers)] = response
            body = json.dumps({"seq": number, "type": "request", "command": command, "arguments": arguments or {}})
            with suppress(OSError):  # The reader notices.
                self._socket.sendall(f"Content-Length: {len(body)}\r\n\r\n{body}".encode())
        if not self.is_open:
            self._fail_pending()
        return response

    def close(self) -> None:
        with suppress(OSError):  # It is closed already.
            self._socket.shutdown(socket.SHUT_RDWR)

    def _read(self) -> None:
        # The debugger has gone.
        with self._socket, self._socket.makefile("rb") as stream, suppress(OSError, ValueError):
            while header := stream.readline():
                stream.readline()
                message = json.loads(stream.read(int(header.partition(b":")[2])))
                if message["type"] == "event":
                    self._on_event(message)
                elif response := self._pending.pop(message.get("request_seq"), None):
                    response.set_result(message)
        self.is_open = False
        self._fail_pending()

    def _fail_pending(self) -> None:
        with self._lock:
            while self._pending:
                self._pending.popitem()[1].set_result({"success": False, "message": "The job's debugger is gone."})
