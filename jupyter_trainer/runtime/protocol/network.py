"""The TCP connections of a worker."""

import errno
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress

from .connection import Connection, SharedChannel
from .wire import Channel, Stream

LOOPBACK = "127.0.0.1"
_CONNECT_S = 5
_HANDSHAKE_S = 10
_SILENCE_S = 120
_LONGEST_SILENCE_S = 20 * 86400
"""About the most that a socket takes. To have no limit would change its mode, and so break a read that is under way."""
_RANKS_PORTS = range(14_000, 20_000)
"""Below those that a system hands out by itself, one of which any program may get before a slow rank listens on it."""


def reserve_port(until: ExitStack) -> int:
    """Choose a free port for a rank to listen on. No other job chooses it until that stack is closed."""
    first = int.from_bytes(os.urandom(2), "big") % len(_RANKS_PORTS)
    for step in range(len(_RANKS_PORTS)):
        port = _RANKS_PORTS[first - step]
        with suppress(OSError), ExitStack() as attempt:
            # The UDP port of the same number serves as a lock, which is not in the rank's way.
            attempt.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind((LOOPBACK, port))
            for address in (LOOPBACK, ""):
                with socket.socket() as probe:
                    probe.bind((address, port))
            until.enter_context(attempt.pop_all())
            return port
    raise OSError(f"No port from {_RANKS_PORTS[0]} to {_RANKS_PORTS[-1]} is free for the job's ranks.")


def listen(port: int, *, is_shared: bool) -> socket.socket:
    """Listen on loopback, or on all addresses if other instances must reach the port."""
    if not is_shared:
        return socket.create_server((LOOPBACK, port))
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))


def serve(listener: socket.socket, secret: bytes, answer: Callable[[Channel], None]) -> None:
    """`answer` each channel of each caller that knows the secret, in a thread of its own, until `stop_serving`."""

    def answer_or_refuse(channel: Channel) -> None:
        with channel, suppress(OSError):  # A caller that still cares will call again.
            try:
                answer(channel)
            except OSError as error:
                channel.send({"kind": "failure", "text": str(error)})
            except Exception:
                channel.refuse(traceback.format_exc())

    def admit(caller: socket.socket) -> None:
        with suppress(OSError):  # Likewise.
            _tune(caller)
            caller.settimeout(_HANDSHAKE_S)
            _authenticate(caller, secret, dialled=False)
            caller.settimeout(_SILENCE_S)
            Connection(caller, answer_or_refuse)

    def accept() -> None:
        while True:
            try:
                threading.Thread(target=admit, args=(listener.accept()[0],), daemon=True).start()
            except (OSError, RuntimeError) as error:
                if getattr(error, "errno", None) in (errno.EINVAL, errno.EBADF):
                    return
                time.sleep(0.1)  # It is out of descriptors or threads, for now.

    threading.Thread(target=accept, daemon=True).start()


def stop_serving(listener: socket.socket) -> None:
    with listener, suppress(OSError):  # macOS cannot shut a listener down, and there closing wakes its thread.
        listener.shutdown(socket.SHUT_RDWR)


def bear_silence(channel: Channel) -> None:
    """Keep that channel's connection even if it is long silent, as a paused node's is. TCP still notices a dead one."""
    if isinstance(channel, SharedChannel) and isinstance(stream := channel.connection.stream, socket.socket):
        stream.settimeout(_LONGEST_SILENCE_S)


def dial(host: str, port: int, secret: bytes) -> Connection:
    """Connect to another worker. Raises `TimeoutError` if what has that address stays silent."""
    stream = socket.create_connection((host, port), timeout=_CONNECT_S)
    _tune(stream)
    stream.settimeout(_HANDSHAKE_S)
    _authenticate(stream, secret, dialled=True)
    stream.settimeout(None)
    return Connection(stream)


def connection_over(stream: Stream, secret: bytes) -> Connection:
    """Prove the secret on a new stream to a worker. If that fails, the stream is closed."""
    _authenticate(stream, secret, dialled=True)
    return Connection(stream)


def _authenticate(stream: Stream, secret: bytes, *, dialled: bool) -> None:
    try:
        Channel(stream).authenticate(secret, dialled=dialled)
    except BaseException:
        stream.close()
        raise


def _tune(connection: socket.socket) -> None:
    """Send small messages at once, and notice within a minute that the other machine is gone."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        for option, value in ((socket.TCP_KEEPIDLE, 20), (socket.TCP_KEEPINTVL, 10), (socket.TCP_KEEPCNT, 4)):
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
