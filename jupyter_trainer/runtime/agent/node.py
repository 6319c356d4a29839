"""Starts and watches the ranks of one node, on the orders of the lead.

Besides journal records and each `piece` of an event file, a node emits `Ready`, then each rank's `Ended` and `Exited`,
and last `Finished`; or `Unfit` if it cannot go on.
"""

import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from ...errors import TrainerError
from ..folder.layout import Layout
from ..folder.plan import Plan
from ..folder.scratch import Scratch
from ..processes import RUNTIME_ROOT, catches, free_port, kill_descendants, python_command, signal_group
from ..protocol import messages
from ..protocol.wire import Channel, Message
from ..rank import link
from ..warm import preloading
from ..warm.forked_rank import ForkedRank
from . import frameworks, packages
from .agent_args import AgentArgs
from .output import Output
from .usage import Meter
from .watching import Watcher
from .workdir import Workdir

EXIT_GRACE_S = 15
_SLOW_INSTALL_S = 20


class Process(Protocol):
    pid: int
    returncode: Any

    def wait(self) -> int: ...


@dataclass
class Rank:
    process: Process
    orders: queue.SimpleQueue[Message] = field(default_factory=queue.SimpleQueue)
    has_ended: bool = False
    has_saved: bool = False
    was_killed: bool = False


class Node:
    def __init__(
        self,
        args: AgentArgs,
        layout: Layout,
        plan: Plan,
        emit: Callable[[Message, bytes], None],
        workdir: Workdir | None,
        address: str,
        forked_ranks: list[ForkedRank],
    ) -> None:
        """`address` is where the other nodes find this one. `forked_ranks` become its ranks, if they will do."""
        self._args, self._plan, self._send = args, plan, emit
        self._workdir, self._address = workdir, address
        self._layout, self._forked_ranks = layout, forked_ranks
        self._has_finished = threading.Event()
        self._output = Output(self._emit, hold_s=0.5 if plan.world_size > 1 else 0.02)
        self._ranks: dict[int, Rank] = {}
        self._python = sys.executable
        self._scratch = Scratch.create(Path(args.folder), args.node)

    def _emit(self, record: Message, body: bytes = b"") -> None:
        if self._workdir and record["kind"] in ("output", "traceback"):
            self._workdir.echo(record["text"])
        self._send({**record, "node": self._args.node}, body)

    def prepare(self) -> None:
        """Install the packages and take in the inputs, in the background."""
        threading.Thread(target=self._prepare, daemon=True).start()

    def _prepare(self) -> None:
        try:
            self._enter()
            if self._plan.requirements and not self._args.is_warm:
                self._install()
            if self._workdir:
                self._say(self._workdir.receive())
            self._check_warmth()
        except Exception as error:
            if not isinstance(error, (TrainerError, OSError)):
                traceback.print_exc()
            self._give_up(str(error))
        else:
            host, is_early = socket.gethostname(), self._layout.is_arriving
            self._tell(messages.Ready(self._args.node, host, self._free_address(), is_early))

    def _enter(self) -> None:
        os.chdir(self._workdir.enter() if self._workdir else self._plan.working_dir)

    def _check_warmth(self) -> None:
        """Give up the forked ranks if they have the wrong modules, and record why a start is cold."""
        reason = self._plan.cold_reason or self._args.cold_reason
        if self._forked_ranks and (path := preloading.find_shadow(self._plan.sys_path)):
            reason = f"{path} has the name of one of their modules"
            while self._forked_ranks:
                self._forked_ranks.pop().dismiss()
        if reason and self._args.node == 0:
            self._emit({"kind": "event", "text": f"The start was cold. No libraries were imported ahead, as {reason}."})

    def _free_address(self) -> str:
        """Choose an address for the server that TensorFlow starts."""
        return f"[{self._address}]:{free_port()}" if ":" in self._address else f"{self._address}:{free_port()}"

    def _install(self) -> None:
        def log(text: str) -> None:
            self._emit({"kind": "setup", "text": text})

        text = "Installing is slow. An --image that has these packages starts at once."
        advice = threading.Timer(_SLOW_INSTALL_S, self._emit, ({"kind": "note", "text": text},))
        advice.daemon = True
        if self._workdir and self._args.node == 0:
            advice.start()
        try:
            folder = packages.environment(Path(self._args.environments), self._plan, log)
        finally:
            advice.cancel()
        self._python = str(folder / "bin/python")

    def obey(self, order: messages.Typed) -> None:
        match order:
            case messages.Start():
                try:
                    self._start(order)
                except OSError as error:
                    self.close()
                    self._give_up(f"The job's processes could not be started: {error}")
            case messages.Interrupt():
                for rank in self._live_ranks():
                    signal_group(rank.process.pid, signal.SIGINT)
            case messages.Kill():
                for rank in self._live_ranks(even_if_saving=order.even_if_saving):
                    rank.was_killed = True
                    signal_group(rank.process.pid, signal.SIGKILL)
            case messages.Terminate():
                self._terminate(order.or_interrupt)
            case messages.ToRank() if order.order["rank"] in self._ranks:
                self._ranks[order.order["rank"]].orders.put(order.order)

    def _live_ranks(self, *, even_if_saving: bool = False) -> list[Rank]:
        alive = [rank for rank in self._ranks.values() if rank.process.returncode is None]
        return [rank for rank in alive if even_if_saving or not rank.has_ended]

    def _give_up(self, problem: str) -> None:
        self._tell(messages.Unfit(self._args.node, problem))

    def _tell(self, event: messages.NodeEvent) -> None:
        self._send(event.encode(), b"")

    def _terminate(self, or_interrupt: bool) -> None:
        """Send the ranks SIGTERM; with `or_interrupt`, SIGINT where it is not handled, which saves variables."""
        for rank in self._live_ranks():
            rank.was_killed = True
            if self._plan.command:
                signal_group(rank.process.pid, signal.SIGTERM)
            elif or_interrupt and not catches(rank.process.pid, signal.SIGTERM):
                signal_group(rank.process.pid, signal.SIGINT)
            else:
                # Not its group: a loader whose workers have died raises in the middle of the cell's handler.
                with suppress(ProcessLookupError):
                    os.kill(rank.process.pid, signal.SIGTERM)

    @property
    def is_running(self) -> bool:
        return bool(self._ranks) and not self._has_finished.is_set()

    def terminate(self, grace_s: float) -> None:
        """Warn the ranks that the lead is gone, and wait until they have ended or their time is up."""
        if self.is_running:
            self._terminate(or_interrupt=False)
            self._has_finished.wait(grace_s)

    def close(self) -> None:
        """Leave no process, socket or shared memory behind."""
        self.obey(messages.Kill(even_if_saving=True))
        kill_descendants()
        self._scratch.remove()

    def _start(self, order: messages.Start) -> None:
        watcher = Watcher(self._emit, self._logdir, is_with_lead=not self._sends_events)
        environments = {}
        for local_rank in range(self._plan.nproc):
            number = self._args.node * self._plan.nproc + local_rank
            env = frameworks.environment(self._plan, self._args, local_rank, order, self._python)
            environments[number] = env | self._links(number) | self._python_on_path(env)
        listener, parent = self._start_ranks(environments)
        self._output.start()
        watcher.start(Meter(self._plan.has_gpus and self._role == "worker", parent))
        threading.Thread(target=self._accept, args=(listener, watcher), daemon=True).start()
        self._in_vital_thread(lambda: self._wait_for_all(watcher))

    def _python_on_path(self, env: dict[str, str]) -> dict[str, str]:
        """A command may say `python`, where Debian has only `python3`."""
        if not self._plan.command or Path(self._python).with_name("python").exists():
            return {}
        if not (alias := self._scratch.path / "bin/python").exists():
            alias.parent.mkdir()
            alias.symlink_to(self._python)
        return {"PATH": f"{alias.parent}{os.pathsep}{env['PATH']}"}

    def _start_ranks(self, environments: dict[int, dict[str, str]]) -> tuple[socket.socket, int]:
        """Returns the socket that they call, and the id of their parent if that is another process."""
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(self._scratch.socket)
        listener.listen(128)
        for number, env in environments.items():
            stdout, stderr = self._output.open(number, "stdout"), self._output.open(number, "stderr")
            process = self._launch(env, stdout, stderr)
            os.close(stdout)
            os.close(stderr)
            self._ranks[number] = Rank(process)
        return listener, 0

    def _in_vital_thread(self, work: Callable[[], None]) -> threading.Thread:
        """The job would never end without it, so a fault there ends the agent, whose backend then says why."""

        def run() -> None:
            try:
                work()
            except Exception:
                traceback.print_exc()
                os._exit(1)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return thread

    def _launch(self, env: dict[str, str], stdout: int, stderr: int) -> subprocess.Popen[bytes] | ForkedRank:
        if self._forked_ranks:
            self._forked_ranks[-1].release(env, stdout, stderr)
            return self._forked_ranks.pop()
        command = python_command(self._python, RUNTIME_ROOT, "rank")
        return subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, start_new_session=True
        )

    @property
    def _role(self) -> str:
        return self._plan.role_of(self._args.node)

    @property
    def _logdir(self) -> Path:
        return Path(os.path.abspath(os.path.expanduser(self._plan.logdir or self._layout.logdir)))

    @property
    def _sends_events(self) -> bool:
        """Local nodes all see the same folders, and the lead's own needs no copying."""
        return bool(self._workdir if self._args.node else self._plan.logdir)

    def _links(self, rank: int) -> dict[str, str]:
        return {
            "TORCHELASTIC_ERROR_FILE": f"{self._scratch.path}/error-{rank}.json",
            link.ADDRESS: self._scratch.socket,
            link.FOLDER: str(self._layout.path),
            link.LOGDIR: str(self._logdir),
            link.CHECKPOINTS: str(Layout(Path(self._args.storage or self._layout.path)).checkpoints),
            link.CACHE: self._args.cache or "",
            link.REMOTE: "1" if self._plan.remote else "",
            link.RANK: str(rank),
            link.ROLE: self._role,
        }

    def _accept(self, listener: socket.socket, watcher: Watcher) -> None:
        while True:
            threading.Thread(target=self._listen, args=(Channel(listener.accept()[0]), watcher), daemon=True).start()

    def _listen(self, channel: Channel, watcher: Watcher) -> None:
        with channel, suppress(OSError):  # That process has ended.
            while True:
                record, body = channel.receive()
                event, rank = messages.decode(record), self._ranks[record["rank"]]
                while isinstance(event, messages.Lifeline):
                    channel.send(rank.orders.get())
                if in_order := record.pop("in_order"):
                    self._output.drain(record["rank"])
                if isinstance(event, messages.Saved):
                    rank.has_saved = True
                    timer = threading.Timer(EXIT_GRACE_S, self._end_straggler, (event.rank,))
                    timer.daemon = True
                    timer.start()
                elif isinstance(event, messages.Writer):
                    watcher.include(Path(event.folder))
                elif record["kind"] == "batch":
                    for each in record["records"]:
                        self._emit({**each, "rank": record["rank"]})
                else:
                    rank.has_ended |= isinstance(event, messages.Ended)
                    self._emit(record, body)
                if in_order:
                    channel.send({})

    def _end_straggler(self, number: int) -> None:
        process = self._ranks[number].process
        if process.returncode is None:
            text = f"Rank {number} was ended, as its threads still ran {EXIT_GRACE_S} s after the cell."
            self._emit({"kind": "note", "text": text})
            signal_group(process.pid, signal.SIGKILL)

    def _wait_for_all(self, watcher: Watcher) -> None:
        for waiter in [self._in_vital_thread(partial(self._wait_for, number)) for number in self._ranks]:
            waiter.join()
        kill_descendants()
        watcher.finish()
        self._has_finished.set()
        try:
            self._say(self._workdir.gather() if self._workdir else [])
        except OSError as error:
            self._give_up(f"The job's files could not be packed: {error}. Leave some out with --exclude.")
        else:
            self._tell(messages.Finished(self._args.node))

    def _say(self, records: Iterable[Message]) -> None:
        for record in records:
            self._emit(record)

    def _wait_for(self, number: int) -> None:
        rank = self._ranks[number]
        code = rank.process.wait()
        is_loss = self._clear_up_after(number)
        is_crash = not rank.has_saved and not rank.was_killed
        out_of_memory = self._workdir.out_of_memory() if self._workdir else None
        if out_of_memory and not is_crash:
            self._emit({"kind": "note", "text": f"A process that the job started was killed. {out_of_memory}"})
        self._tell(messages.Exited(self._args.node, number, code, is_crash, out_of_memory, is_loss))

    def _clear_up_after(self, number: int) -> bool:
        """Returns whether the rank was to live on, and has not."""
        signal_group(self._ranks[number].process.pid, signal.SIGKILL)
        self._output.drain(number)
        return False
