"""Keeps one node's lasting ranks, and lends them to the agent of one job after another.

Their pipes and the socket that they call last as they do, so what a cell has started is still heard in the next.
"""

import os
import queue
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..folder.scratch import Scratch
from ..processes import RUNTIME_ROOT, describe_exit, python_command, signal_group
from ..protocol.wire import Channel, Message
from ..rank import link
from .node import SOCKET
from .rank import LINE

_PIPE_BYTES = 1 << 20
_LEAVING_S = 10
_OF_THE_INSTANCE = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")


@dataclass
class _Rank:
    process: subprocess.Popen[bytes]
    line: Channel
    pipes: list[int]
    news: queue.SimpleQueue[Message]


class Keeper:
    """`on_change` is called whenever `is_busy` or `loss` has changed."""

    def __init__(self, folder: Path, node: int, on_change: Callable[[], None]) -> None:
        self._scratch, self._folder, self._on_change = Scratch.create(folder, node), folder, on_change
        self._ranks: list[_Rank] = []
        self._turn = threading.Lock()
        self._calls = _listen(self._scratch.socket)
        self.idle_since, self.idle_s = time.monotonic(), 0.0
        self.turns = 0
        """How many jobs have come for the ranks."""
        self.keeps = False
        """Whether rank 0 has values that have stayed. A notebook that has fetched them may be gone by now."""
        self.size = 0
        """The bytes of rank 0's variables."""
        self.loss = ""
        """Why the ranks are gone."""
        self.takes_only: str | None = None
        """The name of the one job that may still borrow them."""
        self.why_closed = "it has been idle for too long"
        threading.Thread(target=self._accept, args=(_listen(f"{self._scratch.path}/{SOCKET}"),), daemon=True).start()

    @property
    def is_busy(self) -> bool:
        return self._turn.locked()

    def _accept(self, listener: socket.socket) -> None:
        while True:
            threading.Thread(target=self._serve, args=(listener.accept()[0],), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        """The turn lasts until the agent has ended, as until then it may take calls from the ranks."""
        with Channel(connection) as agent, suppress(OSError):  # The agent has ended.
            request = agent.receive()[0]
            with self._turn:
                self.turns += 1
                is_closed = self.takes_only not in (None, request["job"])
                agent.send({"problem": self.loss or (self.why_closed if is_closed else "")})
                try:
                    if not self.loss and not is_closed:
                        self.idle_s = request["idle_s"]
                        self._lend(agent.receive()[0], agent, connection)
                finally:
                    self.idle_since = time.monotonic()
        self._on_change()

    def _lend(self, request: Message, agent: Channel, connection: socket.socket) -> None:
        own = {name: os.environ[name] for name in _OF_THE_INSTANCE if name in os.environ}
        environments = [env | own | {link.ADDRESS: self._scratch.socket} for env in request.pop("environments")]
        self._ranks = self._ranks or [self._start(request, env) for env in environments]
        running = set(range(len(self._ranks)))
        try:
            for rank, env in zip(self._ranks, environments, strict=True):
                with suppress(OSError):  # Its news say why.
                    rank.line.send({**request, "env": env})
            early = [rank.news.get() for rank in self._ranks]
            descriptors = [self._calls.fileno(), *(pipe for rank in self._ranks for pipe in rank.pipes)]
            socket.send_fds(connection, [b"."], descriptors)
            agent.send({"pids": [rank.process.pid for rank in self._ranks], "keeper": os.getpid()})
            for index, news in enumerate(early):
                threading.Thread(target=self._report, args=(index, news, agent, running), daemon=True).start()
            agent.receive()
        finally:
            if running:
                self._lose("the job that was running in it was cut off")

    def _report(self, index: int, news: Message, agent: Channel, running: set[int]) -> None:
        news = news or self._ranks[index].news.get()
        if index == 0:
            self.keeps, self.size = news.get("keeps", self.keeps), news.get("size", self.size)
        running.discard(index)
        with suppress(OSError):  # The agent has ended.
            agent.send({"index": index, "code": news.get("code")})

    def _start(self, request: Message, env: dict[str, str]) -> _Rank:
        ours, theirs = socket.socketpair()
        (stdout, to_stdout), (stderr, to_stderr) = _pipe(), _pipe()
        process = subprocess.Popen(
            python_command(request["python"], RUNTIME_ROOT, "lasting rank"),
            env=env | {LINE: str(theirs.fileno()), link.FOLDER: str(self._folder)},
            cwd=request["folder"],
            stdin=subprocess.DEVNULL,
            stdout=to_stdout,
            stderr=to_stderr,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
        for descriptor in (theirs.detach(), to_stdout, to_stderr):
            os.close(descriptor)
        rank = _Rank(process, Channel(ours), [stdout, stderr], queue.SimpleQueue())
        threading.Thread(target=self._listen_to, args=(rank, env[link.RANK]), daemon=True).start()
        return rank

    def _listen_to(self, rank: _Rank, number: str) -> None:
        with suppress(OSError):  # It has ended.
            while True:
                rank.news.put(rank.line.receive()[0])
        code = rank.process.wait()
        signal_group(rank.process.pid, signal.SIGKILL)
        self.loss = self.loss or f"the process of rank {number} {describe_exit(code)}"
        rank.news.put({"code": code})
        self._on_change()

    def _lose(self, why: str) -> None:
        self.loss = self.loss or why
        for rank in self._ranks:
            if rank.process.returncode is None:
                signal_group(rank.process.pid, signal.SIGKILL)

    def close(self) -> None:
        """Let the ranks run their exit handlers and flush their files, and leave nothing behind."""
        self.takes_only, deadline = "", time.monotonic() + _LEAVING_S
        for rank in self._ranks:
            with suppress(OSError):  # It has ended.
                rank.line.send({})
        while time.monotonic() < deadline and any(rank.process.returncode is None for rank in self._ranks):
            time.sleep(0.005)
        self._lose("it has ended")
        self._scratch.remove()


def _listen(path: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen(128)
    return listener


def _pipe() -> tuple[int, int]:
    """Nobody reads it between cells, so it gets all the room that the system gives."""
    import fcntl

    ours, theirs = os.pipe()
    with suppress(OSError, AttributeError):  # The usual size will do.
        fcntl.fcntl(ours, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return ours, theirs
