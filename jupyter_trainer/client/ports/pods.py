"""Opens tunnels to any pod, such as a pipeline's task that we did not start."""

import socket
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from ... import backends
from ...backends.capabilities import ReachesPods
from ...options.spec import JobSpec
from ..debugging.session import DebugSession
from .tunnels import Tunnel, check_port, reuse_or_open


def forward(spec: JobSpec, pod: str, port: int, local_port: int) -> Tunnel:
    cluster = _cluster(spec)

    def open_tunnel() -> Tunnel:
        cluster.find_pod(pod)
        return Tunnel(f"Port {port} of pod {pod}", _carrier(cluster, pod, port), local_port)

    return reuse_or_open((cluster.place(), pod, port), local_port, open_tunnel)


def debug(spec: JobSpec, pod: str, port: int, local_port: int) -> DebugSession:
    """Lead to the debugpy of a pod whose code calls `debugpy.listen` itself. To debugpy, "." is its working folder."""
    cluster, here = _cluster(spec), Path.cwd()

    def open_session() -> DebugSession:
        command = ["jupyter", "trainer", "debug", "--pod", pod, "--port", str(port), *cluster.find_pod(pod)]
        title, carry = f"The debugger of pod {pod}", _carrier(cluster, pod, port)
        return DebugSession(title, carry, local_port, mappings=[(here, ".")], workspace=here, command=command)

    return reuse_or_open(("debug", cluster.place(), pod, port), local_port, open_session)


def _cluster(spec: JobSpec) -> ReachesPods:
    """Return the chosen backend if it has pods, or else the first backend that does."""
    able = dict(backends.each_with(ReachesPods, spec))
    return able.get(spec.backend) or next(iter(able.values()))


def _carrier(cluster: ReachesPods, pod: str, port: int) -> Callable[[socket.socket], None]:
    check_port(port)

    def carry(connection: socket.socket) -> None:
        def inwards() -> None:
            with suppress(OSError):  # Either side has closed.
                while data := stream.recv(1 << 18):
                    connection.sendall(data)
            with suppress(OSError):  # It is closed already.
                connection.shutdown(socket.SHUT_RDWR)

        # A port-forward cannot end one direction alone.
        with closing(cluster.connect_to_pod(pod, port)) as stream:
            threading.Thread(target=inwards, daemon=True).start()
            while data := connection.recv(1 << 18):
                stream.sendall(data)

    return carry
