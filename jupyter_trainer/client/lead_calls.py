"""Calls to the lead of a job that runs, with patience for one that is starting or briefly out of reach."""

import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from ..backends import Backend, Observation
from ..errors import TrainerError
from ..jobs.diagnostics import catching_faults
from ..jobs.folder import JobFolder
from ..runtime.folder.state import State
from ..runtime.protocol import messages, tunnels
from ..runtime.protocol.wire import Channel, Message
from ..workers import releases
from ..workers.choice import call

_DIAL_WAIT_S = 60


@dataclass(frozen=True)
class LeadCalls:
    """The requests that a `Job` makes of its lead. They raise `OSError` if that cannot be reached."""

    folder: JobFolder
    backend: Backend
    state: Callable[[], State]

    def is_over(self) -> bool:
        return self.state().status.is_final

    def inspect(self) -> Observation:
        with catching_faults(self.folder):
            return self.backend.inspect(self.folder)

    def remove_instances(self) -> None:
        with catching_faults(self.folder):
            self.backend.remove(self.folder)

    def carry(self, node: int, port: int, connection: socket.socket) -> None:
        """Relay the connection to that port of the node, until it ends."""
        with self.dial(node) as channel:
            channel.send(messages.Forward(node, port).encode())
            tunnels.relay(channel, connection)

    def order(self, rank: int, order: Message) -> None:
        with self.dial() as channel:
            channel.send(messages.ToRank({**order, "rank": rank}).encode())
            channel.receive()

    def cell(self) -> str:
        with self.dial() as channel:
            channel.send(messages.GetCell().encode())
            return channel.receive()[1].decode()

    def dial(self, node: int = 0) -> Channel:
        """Open a channel to the lead, once that node has joined."""
        if not releases.can_call(self.folder):
            raise ConnectionError(str(releases.refusal_to_call(self.folder)).rstrip("."))
        deadline = time.monotonic() + _DIAL_WAIT_S
        while not (state := self.state()).status.is_final and time.monotonic() < deadline:
            with suppress(OSError, TrainerError):  # Until the deadline.
                if str(node) in state.nodes:
                    return call(self.folder, self.backend)
            time.sleep(0.2)
        raise ConnectionError(f"job {self.folder.name} cannot be reached")
