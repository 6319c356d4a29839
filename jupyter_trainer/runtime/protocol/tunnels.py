"""TCP connections to a job's ports, carried over channels to its lead.

A caller sends `Forward`. Nodes other than the first only dial out, so the lead
orders such a node to `Dial`, and joins its `Answer` to the caller.
"""

import os
import selectors
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from .messages import Answer, Dial, Forward
from .wire import Channel

PORT_WAIT_S = 15
"""How long to wait for a port that nothing listens on yet."""
_HEARTBEAT_S = 5
_PIECE_BYTES = 1 << 18


def relay(channel: Channel, connection: socket.socket) -> None:
    """Carry `connection` to a `relay` on the other side, until both have ended it. Either may end its half first."""
    is_over = threading.Event()
    threading.Thread(target=_inwards, args=(channel, connection, is_over), daemon=True).start()
    with connection, selectors.DefaultSelector() as selector, suppress(OSError):  # Either side has closed.
        selector.register(connection, selectors.EVENT_READ)
        while True:
            if not selector.select(_HEARTBEAT_S):
                channel.send({})
            elif data := connection.recv(_PIECE_BYTES):
                channel.send({}, data)
            else:
                break
        channel.send({"kind": "end"})
        while not is_over.wait(_HEARTBEAT_S):
            channel.send({})


def _inwards(channel: Channel, connection: socket.socket, is_over: threading.Event) -> None:
    # Closing before the other side has `seen` our end could cost it the last bytes.
    awaited = {"end", "seen"}
    try:
        while awaited:
            message, data = channel.receive()
            if data:
                connection.sendall(data)
            if message.get("kind") == "end":
                with suppress(OSError):  # It is closed already.
                    connection.shutdown(socket.SHUT_WR)
                channel.send({"kind": "seen"})
            awaited.discard(message.get("kind", ""))
    except OSError:
        with suppress(OSError):  # It is closed already.
            connection.shutdown(socket.SHUT_RDWR)
    finally:
        is_over.set()


def offer(channel: Channel, port: int) -> None:
    """Relay a connection to that port of this instance's loopback."""
    deadline = time.monotonic() + PORT_WAIT_S
    while time.monotonic() < deadline:
        for address in ("127.0.0.1", "::1"):
            try:
                connection = socket.create_connection((address, port))
            except OSError:
                continue
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return relay(channel, connection)
        time.sleep(0.1)
    return None


class Switchboard:
    """The lead's side. `order` sends a node an order, or raises `OSError`."""

    def __init__(self, order: Callable[[int, Dial], None]) -> None:
        self._order = order
        self._expected: dict[str, socket.socket] = {}

    def forward(self, request: Forward, channel: Channel) -> None:
        if request.node == 0:
            return offer(channel, request.port)
        ticket = os.urandom(8).hex()
        ours, self._expected[ticket] = socket.socketpair()
        try:
            self._order(request.node, Dial(ticket, request.port))
            return relay(channel, ours)
        finally:
            ours.close()
            if unanswered := self._expected.pop(ticket, None):
                unanswered.close()

    def answer(self, request: Answer, channel: Channel) -> None:
        if connection := self._expected.pop(request.ticket, None):
            relay(channel, connection)
