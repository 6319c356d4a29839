"""Loopback ports on this machine that lead to a job's ports."""

import json
import os
import socket
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from html import escape
from typing import Any, ClassVar, Self, TypeVar

from ...errors import OptionError, TrainerError
from ...runtime.protocol.network import LOOPBACK

_LOOK_S = 0.25


def check_port(port: object) -> None:
    if not (isinstance(port, int) and 0 < port < 65536):
        raise OptionError(f"{port!r} is no port. Give a number from 1 to 65535.")


class Opened(ABC):
    """Something that is served on a loopback `port` until `close`, or until this process ends."""

    title: str
    port: int

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self.port}/"

    @property
    @abstractmethod
    def is_open(self) -> bool: ...

    @abstractmethod
    def close(self) -> None:
        """Stop serving the port. This may be repeated."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{self.title} is at {self.url}" if self.is_open else f"{self.title} is closed."

    def _repr_html_(self) -> str | None:
        """In JupyterLab the link runs a command, as only the browser knows the way through Jupyter's proxy."""
        if "google.colab" in sys.modules and self.is_open:
            return f"<p>{escape(self.title)}</p>{_colab_frame(self.port)}"
        arguments = escape(json.dumps({"port": self.port, "title": self.title}))
        command = f'data-commandlinker-command="jupyter-trainer:open-port" data-commandlinker-args="{arguments}"'
        link = f'<a href="{self.url}" target="_blank" {command}>{self.url}</a>'
        return f"<p>{escape(self.title)} is at {link}</p>" if self.is_open else None


def _colab_frame(port: int) -> str:
    """Show a port of Colab's machine, as TensorBoard's own magic does. Its proxy serves only frames of its page."""
    name = f"jt-{os.urandom(6).hex()}"
    show = f"document.getElementById('{name}').src = new URL('?tensorboardColab=true', url)"
    frame = f'<iframe id="{name}" width="100%" height="700" frameborder="0"></iframe>'
    return f"{frame}<script>google.colab.kernel.proxyPort({port}).then(url => {show})</script>"


def _listen(ports: list[int]) -> socket.socket:
    """Listen on the first of those ports that is free. 0 stands for any."""
    for port in ports:
        check_port(port or 1)
        try:
            return socket.create_server((LOOPBACK, port))
        except OSError as error:
            cause = str(error.strerror).partition(" (")[0]
    raise TrainerError(f"Port {port} of this machine cannot be used: {cause}. Choose another, or leave it out.")


@dataclass(eq=False, repr=False)
class Tunnel(Opened):
    """A loopback port that leads elsewhere. Each connection gets its own stream, so the port outlives a broken one."""

    title: str
    carry: Callable[[socket.socket], None]
    """This serves one connection, in a thread."""
    local_port: int = 0
    is_over: Callable[[], bool] = lambda: False
    """The tunnel closes by itself once this is true."""
    usual_port: ClassVar[int] = 0
    """This port is taken if none is asked for and it is free."""

    def __post_init__(self) -> None:
        self._listener = _listen([self.local_port] if self.local_port else [self.usual_port, 0])
        self.port = self._listener.getsockname()[1]
        self._connections: set[socket.socket] = set()
        self._is_closing = False
        self._thread = threading.Thread(target=self._accept, name=f"tunnel {self.port}", daemon=True)
        self._thread.start()

    @property
    def is_open(self) -> bool:
        return self._thread.is_alive()

    def close(self) -> None:
        self._is_closing = True
        self._thread.join()
        for connection in list(self._connections):
            with suppress(OSError):  # It is closed already.
                connection.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with self._listener, suppress(TrainerError):  # The job has been deleted.
            self._listener.settimeout(_LOOK_S)
            while not self._is_closing and not self.is_over():
                with suppress(OSError):  # Nobody has called.
                    connection = self._listener.accept()[0]
                    self._connections.add(connection)
                    threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, suppress(OSError, TrainerError):  # The caller sees its connection close.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.carry(connection)
        self._connections.discard(connection)


AnyTunnel = TypeVar("AnyTunnel", bound=Tunnel)
_tunnels: dict[Hashable, Any] = {}
_opening = threading.Lock()


def reuse_or_open(key: Hashable, local_port: int, make: Callable[[], AnyTunnel]) -> AnyTunnel:
    """Return this process's open tunnel for `key`, or make one. So a cell that is run again keeps its address."""
    with _opening:
        tunnel: AnyTunnel | None = _tunnels.get(key)
        if not (tunnel and tunnel.is_open and local_port in (0, tunnel.port)):
            tunnel = _tunnels[key] = make()
        return tunnel
