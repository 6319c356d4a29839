"""Ports of any pod, such as a pipeline's task that we did not start."""

import socket
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from ..backends.kubernetes import api as cluster
from ..backends.kubernetes.stream import ForwardStream
from ..errors import TrainerError, did_you_mean
from ..options.spec import JobSpec
from .debugging.session import DebugSession
from .tunnels import Tunnel, check_port


def forward(spec: JobSpec, pod: str, port: int, local_port: int) -> Tunnel:
    return Tunnel(f"Port {port} of pod {pod}", _carrier(_api_with(spec, pod), pod, port), local_port)


def debug(spec: JobSpec, pod: str, port: int, local_port: int) -> DebugSession:
    """The pod's code calls `debugpy.listen` itself. To debugpy, "." is its working folder."""
    api, here = _api_with(spec, pod), Path.cwd()
    command = ["jupyter", "trainer", "debug", "--pod", pod, "--port", str(port), "--namespace", api.target.namespace]
    carry = _carrier(api, pod, port)
    return DebugSession(
        f"The debugger of pod {pod}", carry, local_port, mappings=[(here, ".")], workspace=here, command=command
    )


def _api_with(spec: JobSpec, pod: str) -> cluster.Api:
    api = cluster.connect(cluster.choose(spec.kubeconfig, spec.context, spec.namespace))
    phases = {each["metadata"]["name"]: each["status"]["phase"] for each in api.items("pods")}
    if pod not in phases:
        advice = did_you_mean(pod, phases) or " Check the name and --namespace."
        raise TrainerError(f'There is no pod "{pod}" in the namespace "{api.target.namespace}".{advice}')
    if phases[pod] not in ("Pending", "Running"):
        raise TrainerError(f"The pod {pod} has ended, so it has no ports any more. Run it again.")
    if not api.may("get", "pods/portforward"):
        raise api.refusal(403, " cannot ", "get and create", "pods/portforward")
    return api


def _carrier(api: cluster.Api, pod: str, port: int) -> Callable[[socket.socket], None]:
    check_port(port)

    def carry(connection: socket.socket) -> None:
        def inwards() -> None:
            with suppress(OSError):
                while data := stream.recv(1 << 18):
                    connection.sendall(data)
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

        # A port-forward cannot end one direction alone.
        with closing(ForwardStream(api, pod, port, silence_s=None)) as stream:
            threading.Thread(target=inwards, daemon=True).start()
            while data := connection.recv(1 << 18):
                stream.sendall(data)

    return carry
