"""The processes that run the user's code on one node, and all that they send.

A session's ranks last from job to job. What they send between two jobs waits for the next.
"""

import os
import queue
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from .. import system
from ..folder.plan import Plan
from ..folder.scratch import Scratch
from ..processes import describe_exit
from ..protocol import messages, network
from ..protocol.wire import Channel, Message
from .output import Output

GONE = "exit"
"""The kind of the record that gives the `code` of a rank whose process has ended."""
_BACKLOG_BYTES = 4 << 20
Listener = Callable[[Message, bytes], None]


def numbers_on(node: int, plan: Plan) -> range:
    """Give the numbers of a node's ranks."""
    return range(node * plan.nproc, (node + 1) * plan.nproc)


class Process(Protocol):
    pid: int

    def wait(self) -> int: ...


@dataclass
class Rank:
    process: Process
    orders: queue.SimpleQueue[Message | None] = field(default_factory=queue.SimpleQueue)
    is_gone: threading.Event = field(default_factory=threading.Event)

    def signal(self, number: int) -> None:
        if not self.is_gone.is_set():
            system.signal_group(self.process.pid, number)


class Ranks:
    """`on_loss` is called when one of them has ended."""

    def __init__(self, folder: Path, node: int, world_size: int, on_loss: Callable[[], None] = lambda: None) -> None:
        self.scratch, self._on_loss = Scratch.create(folder, node), on_loss
        self.by_number: dict[int, Rank] = {}
        self.loss = ""
        """How the first of them has ended."""
        self.saved = messages.Saved()
        """What the first rank has said at the end of its latest job."""
        self.get_from_hub: Callable[[messages.GetFromHub], bool] = lambda request: False
        self.answer_about_file: Callable[[messages.AboutFile], Message] = lambda question: {}
        """The latest job's. It goes on answering between a session's jobs."""
        self._passing, self._has_room = threading.Lock(), threading.Event()
        self._listener: Listener | None = None
        self._backlog: list[tuple[Message, bytes]] = []
        self._backlog_bytes = 0
        self._heard_in_save: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._output = Output(self._pass_on, 0.5 if world_size > 1 else 0.02, self._has_room)
        self._calls = system.listen_at(self.scratch.socket)

    @property
    def pids(self) -> set[int]:
        return {rank.process.pid for rank in self.by_number.values()}

    def start(self, launchers: dict[int, Callable[[int, int], Process]]) -> None:
        """Start a rank for each number. Its launcher is given the descriptors for its stdout and stderr."""
        try:
            for number, launch in launchers.items():
                pipes = [self._output.open(number, stream) for stream in ("stdout", "stderr")]
                try:
                    self.by_number[number] = Rank(launch(*pipes))
                finally:
                    for pipe in pipes:
                        os.close(pipe)
        except OSError:
            self.loss = "its processes could not be started"
            raise
        finally:
            self._output.start()
            threading.Thread(target=self._accept, daemon=True).start()
            for number in self.by_number:
                threading.Thread(target=self._await_exit, args=(number,), daemon=True).start()

    def report_to(self, listener: Listener | None) -> None:
        """Pass the ranks' events and records to `listener`, one at a time. With None, keep them for the next."""
        with self._passing:
            self._listener = listener
            if listener:
                for record, body in self._backlog:
                    listener(record, body)
                self._backlog, self._backlog_bytes = [], 0
                self._has_room.set()

    def save(self, request: messages.Save, on_shard: Listener) -> str:
        """Between two jobs, have a session's ranks write out their variables. Returns why they could not, if so."""
        heard = self._heard_in_save
        self.report_to(lambda record, body: on_shard(record, body) if record["kind"] == "shard" else heard.put(record))
        busy, problem = set() if self.loss else set(self.by_number), self.loss
        for number in busy:
            self.by_number[number].orders.put(request.encode())
        while busy:
            if (record := heard.get())["kind"] == messages.Saved.kind:
                busy.remove(record["rank"])
                problem = problem or record["problem"]
            elif record["kind"] == GONE and record["rank"] in busy:
                problem = record.get("problem") or self.loss
                break
        self.report_to(None)
        return problem

    def give_up_saving(self, problem: str) -> None:
        """From another thread, have `save` return, as rank 0 would wait for ever for a lost node's shards."""
        self._heard_in_save.put({"kind": GONE, "rank": 0, "problem": problem})

    def close(self) -> None:
        """Kill the ranks, and leave no socket or shared memory behind. May be repeated."""
        for rank in self.by_number.values():
            rank.signal(system.SIGKILL)
            rank.orders.put(None)
        self.report_to(lambda record, body: None)
        network.stop_serving(self._calls)
        self.scratch.remove()

    def _pass_on(self, record: Message, body: bytes = b"") -> None:
        with self._passing:
            if self._listener:
                self._listener(record, body)
                return
            self._backlog.append((record, body))
            self._backlog_bytes += len(str(record)) + len(body)
            if self._backlog_bytes > _BACKLOG_BYTES:
                self._has_room.clear()

    def _accept(self) -> None:
        with suppress(OSError):  # `close` has been called.
            while True:
                threading.Thread(target=self._listen, args=(self._calls.accept()[0],), daemon=True).start()

    def _listen(self, caller: socket.socket) -> None:
        """Hear one process, which is a rank or a child of one."""
        with Channel(caller) as channel, suppress(OSError):  # That process has ended.
            system.admit(caller, self.scratch.socket)
            while self._has_room.wait():
                record, body = channel.receive()
                event, number = messages.decode(record), record["rank"]
                if isinstance(event, messages.Lifeline):
                    while order := self.by_number[number].orders.get():
                        channel.send(order)
                    return
                if isinstance(event, messages.AboutFile):
                    channel.send(self.answer_about_file(event))
                    continue
                if isinstance(event, messages.GetFromHub):
                    channel.send({"has_come": self.get_from_hub(event)})
                    continue
                if isinstance(event, messages.Saved) and number == 0:
                    self.saved = event
                if in_order := record.pop("in_order"):
                    self._output.drain(number)
                for each in record["records"] if record["kind"] == "batch" else [record]:
                    self._pass_on({**each, "rank": number}, body)
                if in_order:
                    channel.send({})

    def _await_exit(self, number: int) -> None:
        rank = self.by_number[number]
        code = rank.process.wait()
        rank.signal(system.SIGKILL)  # For its children.
        rank.is_gone.set()
        cause = ", probably for want of memory" if code == -system.SIGKILL else ""
        self.loss = self.loss or f"the process of rank {number} {describe_exit(code)}{cause}"
        self._output.drain(number)
        self._pass_on({"kind": GONE, "rank": number, "code": code})
        self._on_loss()
