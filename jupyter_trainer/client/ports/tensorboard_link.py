"""A link that starts TensorBoard when opened. A kernel hears no click while a cell runs, but it can serve a port."""

import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from ...errors import TrainerError
from ...runtime.protocol.network import LOOPBACK
from .tensorboards import TensorBoard
from .tunnels import Tunnel

_READ_BYTES, _REQUEST_S = 1 << 16, 10


class TensorBoardLink:
    """A loopback `port` that serves nothing until a request has the `key` in its address, and then is TensorBoard.

    It passes the bytes on and does not redirect, as VS Code and Colab forward only the port that was opened.
    """

    def __init__(self, start: Callable[[], TensorBoard]) -> None:
        self._start, self._is_offered = start, True
        self._board: TensorBoard | None = None
        self._starting = threading.Lock()
        self.key = secrets.token_hex(16)
        self.port = Tunnel("TensorBoard's link", self._serve, is_over=self._is_over).port

    def withdraw(self) -> None:
        """Close the port, as soon as no TensorBoard runs behind it."""
        self._is_offered = False

    def _is_over(self) -> bool:
        return not (self._is_offered or self._starting.locked() or (self._board and self._board.is_open))

    def _serve(self, browser: socket.socket) -> None:
        browser.settimeout(_REQUEST_S)
        request = browser.recv(_READ_BYTES)
        browser.settimeout(None)
        if self.key.encode() in request:
            try:
                with self._starting:
                    self._board = self._start()
            except TrainerError as error:
                return _refuse(browser, "503 Service Unavailable", str(error))
        if not (self._board and self._board.is_open):
            return _refuse(browser, "403 Forbidden", "Press TensorBoard on the job's card.")
        with socket.create_connection((LOOPBACK, self._board.port)) as board:
            board.sendall(request)
            threading.Thread(target=_copy, args=(browser, board), daemon=True).start()
            return _copy(board, browser)


def _copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):  # One side has gone.
        while data := source.recv(_READ_BYTES):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


def _refuse(browser: socket.socket, status: str, text: str) -> None:
    browser.sendall(f"HTTP/1.0 {status}\r\nContent-Type: text/plain; charset=utf-8\r\n\r\n{text}".encode())
