"""One node's part of a job: prepares it, and starts and watches its ranks on the orders of the lead.

Besides journal records and each `piece` of an event file, a node emits `Ready`, then each rank's `Ended` and `Exited`,
and last `Finished`; or `Unfit` if it cannot go on.
"""

import os
import queue
import shutil
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ...errors import TrainerError
from .. import system
from ..folder.layout import Layout
from ..processes import RUNTIME_ROOT, catches, kill_descendants, kill_helpers, python_command
from ..protocol import messages
from ..protocol.network import reserve_port
from ..protocol.wire import Message
from ..rank import link
from . import frameworks, package_sources, packages
from .files import hub_cache
from .files.project_copy import ProjectCopy
from .files.sources import Source
from .files.workdir import Workdir
from .instance import Instance, Task
from .ranks import GONE, Process, Rank, Ranks, numbers_on
from .templates import ForkedRank
from .usage import Meter
from .watching import Watcher

EXIT_GRACE_S = 15
_SLOW_INSTALL_S = 20


@dataclass
class _Progress:
    """How far a rank has come in this job."""

    has_ended: bool = False
    has_saved: bool = False
    was_killed: bool = False
    is_over: bool = False


class Node:
    def __init__(
        self,
        instance: Instance,
        task: Task,
        emit: Callable[[Message, bytes], None],
        fetch: Callable[[], None],
        files: Source,
        address: str,
    ) -> None:
        """`fetch` waits for a remote job's payload, `files` has the rest of its project, and `address` is where the
        other nodes find this one.
        """
        instance.begin(task)
        self._instance, self._args, self._layout, self._plan = instance, task.args, task.layout, task.plan
        self._send, self._files, self._address = emit, files, address
        self._workdir = Workdir(task.layout, task.plan, task.args, fetch) if task.plan.remote else None
        self._ranks = instance.kept or Ranks(Path(task.args.folder), task.args.node, task.plan.world_size)
        self._progress: dict[int, _Progress] = {}
        self._signalling = threading.Lock()
        """Keeps a late interrupt from reaching a session's rank in its next job."""
        self._ends: queue.SimpleQueue[tuple[int, int | None]] = queue.SimpleQueue()
        self._forked: list[ForkedRank] = []
        self._python = sys.executable
        self._has_finished, self._is_closed = threading.Event(), False
        self._preparing = threading.Thread(target=self._prepare, daemon=True)
        self._timers: list[threading.Timer] = []
        self._reserved = ExitStack()

    def _emit(self, record: Message, body: bytes = b"") -> None:
        if self._workdir and record["kind"] in ("output", "traceback"):
            self._workdir.echo(record["text"])
        if not self._is_closed:
            self._send({**record, "node": self._args.node}, body)

    def _tell(self, event: messages.NodeEvent) -> None:
        self._emit(event.encode())

    def _say(self, records: Iterable[Message]) -> None:
        for record in records:
            self._emit(record)

    def _give_up(self, problem: str) -> None:
        self._tell(messages.Unfit(self._args.node, problem))

    def _after(self, seconds: float, action: Callable[[], None]) -> threading.Timer:
        self._timers.append(timer := threading.Timer(seconds, action))
        timer.daemon = True
        timer.start()
        return timer

    def prepare(self) -> None:
        """Install the packages, import the libraries and take in the inputs, in the background."""
        self._preparing.start()

    def _prepare(self) -> None:
        plan, templates = self._plan, self._instance.templates
        try:
            os.chdir(self._workdir.enter() if self._workdir else plan.working_dir)
            if needs_files_first := package_sources.names_files(plan.requirements):
                self._receive()
            if plan.requirements:
                self._install()
                self._tell(messages.Installed(self._args.node))
            if templates:
                templates.begin(plan, self._python)
            if not needs_files_first:
                self._receive()
            if templates:
                self._forked, reason = templates.take(plan, self._python)
                self._note_cold_start(plan.cold_reason or (reason if plan.preload else ""))
        except Exception as error:
            if not isinstance(error, (TrainerError, OSError)):
                traceback.print_exc()
            self._give_up(str(error))
        else:
            address = f"[{self._address}]" if ":" in self._address else self._address
            # Each of TensorFlow's roles starts a server.
            address += f":{reserve_port(self._reserved)}" if plan.roles else ""
            self._tell(messages.Ready(self._args.node, socket.gethostname(), address, self._layout.is_arriving))

    def _receive(self) -> None:
        if self._workdir:
            self._say(self._workdir.receive(self._files, self._emit))
            self._ranks.answer_about_file = self._workdir.answer
            self._ranks.get_from_hub = partial(hub_cache.fill, self._files, self._emit)

    def _note_cold_start(self, reason: str) -> None:
        if reason and self._args.node == 0:
            self._emit({"kind": "event", "text": f"The start was cold. No libraries were imported ahead, as {reason}."})

    def _install(self) -> None:
        def log(text: str) -> None:
            self._emit({"kind": "setup", "text": text})

        def advise() -> None:
            if self._workdir and self._args.node == 0:
                ready = "A --python" if self._args.home else "An --image"
                text = f"Installing is slow. {ready} with these packages starts at once."
                self._emit({"kind": "note", "text": text})

        advice = self._after(_SLOW_INSTALL_S, advise)
        try:
            environment = packages.environment(Path(self._args.environments), self._plan, log, self._files)
        finally:
            advice.cancel()
        self._python = str(environment / system.PYTHON)
        if self._args.node == 0 and (others := packages.other_versions(environment)):
            self._emit({"kind": "note", "text": f"The job has other versions than the notebook: {', '.join(others)}."})

    def obey(self, order: messages.Typed) -> None:
        match order:
            case messages.Start():
                try:
                    self._start(order)
                except OSError as error:
                    self._give_up(f"The job's processes could not be started: {error}")
            case messages.Interrupt():
                with self._signalling:
                    for rank, _ in self._live_ranks():
                        rank.signal(signal.SIGINT)
                        if self._instance.kept:
                            rank.orders.put(order.encode())
            case messages.Kill():
                for rank, progress in self._live_ranks(even_if_saving=order.even_if_saving):
                    progress.was_killed = True
                    rank.signal(system.SIGKILL)
            case messages.Terminate():
                self._terminate(order.or_interrupt)
            case messages.ToRank() if order.order["rank"] in self._progress:
                self._ranks.by_number[order.order["rank"]].orders.put(order.order)

    def _live_ranks(self, *, even_if_saving: bool = False) -> list[tuple[Rank, _Progress]]:
        return [
            (rank, progress)
            for number, progress in self._progress.items()
            if (rank := self._ranks.by_number.get(number)) and not progress.is_over
            if even_if_saving or not progress.has_ended
        ]

    def _terminate(self, or_interrupt: bool) -> None:
        """Send the ranks SIGTERM; with `or_interrupt`, SIGINT where it is not handled, which saves variables."""
        for rank, progress in self._live_ranks():
            progress.was_killed = True
            if self._plan.command:
                rank.signal(signal.SIGTERM)
            elif or_interrupt and not catches(rank.process.pid, signal.SIGTERM):
                rank.signal(signal.SIGINT)
            else:
                # Not its group: a loader whose workers have died raises in the middle of the cell's handler.
                with suppress(ProcessLookupError):
                    os.kill(rank.process.pid, signal.SIGTERM)

    @property
    def project(self) -> ProjectCopy | None:
        """A remote job's files, from when they have been unpacked until the node is closed."""
        return self._workdir.copy if self._workdir and not self._is_closed else None

    @property
    def is_running(self) -> bool:
        return bool(self._progress) and not self._has_finished.is_set()

    def terminate(self, grace_s: float) -> None:
        """Warn the ranks that the lead is gone, and wait until they have ended or their time is up."""
        if self.is_running:
            self._terminate(or_interrupt=False)
            self._has_finished.wait(grace_s)

    def close(self) -> None:
        """End the job's processes, but for a session's ranks that have come to the end of their cell."""
        self._is_closed = True
        for rank, _ in self._live_ranks(even_if_saving=True):
            self._ranks.loss = self._ranks.loss or "the job that was running in it was cut off"
            rank.signal(system.SIGKILL)
        for number in self._progress:
            self._note_end(number, -system.SIGKILL)
        for timer in self._timers:
            timer.cancel()
        self._reserved.close()
        if not self._instance.kept:
            self._ranks.close()
            kill_descendants(but=self._instance.lasting_processes)

    def leave(self) -> None:
        """After `close`, wait until nothing of this job goes on, so that the next can have the instance."""
        self._preparing.join(0.01)
        while self._preparing.is_alive():
            kill_helpers()
            if self._instance.templates:
                self._instance.templates.call_off()
            self._preparing.join(0.05)
        while self._forked:
            self._forked.pop().dismiss()
        if self._progress:
            self._has_finished.wait()
        for rank in () if self._instance.kept else self._ranks.by_number.values():
            rank.is_gone.wait()
        if self._workdir:
            self._workdir.close()

    def _start(self, order: messages.Start) -> None:
        plan, ranks, environments = self._plan, self._ranks, {}
        self._watcher = Watcher(self._emit, self._logdir, is_with_lead=not self._sends_events)
        for local_rank, number in enumerate(numbers_on(self._args.node, plan)):
            env = frameworks.environment(plan, self._args, local_rank, order, self._python)
            environments[number] = env | self._links(number) | self._python_on_path(env)
        is_first_job, others = not ranks.by_number, self._instance.lasting_processes - ranks.pids
        self._progress = {number: _Progress() for number in environments}
        ranks.report_to(self._hear)
        try:
            if is_first_job:
                ranks.start({number: partial(self._launch, env) for number, env in environments.items()})
        except OSError:
            self._has_finished.set()
            raise
        if self._instance.kept:
            venv = str(Path(self._python).parents[1]) if plan.requirements else ""
            for number, env in environments.items():
                ranks.by_number[number].orders.put(messages.NextJob(env, os.getcwd(), venv).encode())
        self._watcher.start(Meter(plan.has_gpus and self._role == "worker", others, is_first_job=is_first_job))
        threading.Thread(target=self._see_out, daemon=True).start()

    def _launch(self, env: dict[str, str], stdout: int, stderr: int) -> Process:
        if self._forked:
            return self._forked.pop().launch(env, stdout, stderr)
        command = python_command(self._python, RUNTIME_ROOT, "lasting rank" if self._instance.kept else "rank")
        return subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, **system.OWN_GROUP
        )

    def _python_on_path(self, env: dict[str, str]) -> dict[str, str]:
        """Put a `python` on a command's `PATH`, as Debian has only `python3`."""
        if not self._plan.command or shutil.which("python", path=os.path.dirname(self._python)):
            return {}
        if not (alias := self._ranks.scratch.path / "bin/python").exists():
            alias.parent.mkdir()
            alias.symlink_to(self._python)
        return {"PATH": f"{alias.parent}{os.pathsep}{env['PATH']}"}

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
            "TORCHELASTIC_ERROR_FILE": f"{self._ranks.scratch.path}/error-{rank}.json",
            link.ADDRESS: self._ranks.scratch.socket,
            link.FOLDER: str(self._layout.path),
            link.LOGDIR: str(self._logdir),
            link.CHECKPOINTS: str(Layout(Path(self._args.storage or self._layout.path)).checkpoints),
            link.CACHE: self._args.cache or "",
            link.REMOTE: "1" if self._plan.remote else "",
            link.RANK: str(rank),
            link.ROLE: self._role,
        }

    def _hear(self, record: Message, body: bytes) -> None:
        """Take an event or a record from a rank."""
        event, number = messages.decode(record), record["rank"]
        progress = self._progress[number]
        if record["kind"] == GONE:
            self._note_end(number, record["code"])
        elif isinstance(event, messages.Saved):
            progress.has_saved = True
            if self._instance.kept:
                self._note_end(number, None)
            else:
                self._after(EXIT_GRACE_S, partial(self._end_straggler, number))
        elif isinstance(event, messages.Writer):
            self._watcher.include(Path(event.folder))
        else:
            with self._signalling:
                progress.has_ended |= isinstance(event, messages.Ended)
            self._emit(record, body)

    def _note_end(self, number: int, code: int | None) -> None:
        """Note that a rank is done with this job. `code` is None if its process lives on."""
        if not self._progress[number].is_over:
            self._progress[number].is_over = True
            self._ends.put((number, code))

    def _end_straggler(self, number: int) -> None:
        if not self._progress[number].is_over:
            text = f"Rank {number} was ended, as its threads still ran {EXIT_GRACE_S} s after the cell."
            self._emit({"kind": "note", "text": text})
            self._ranks.by_number[number].signal(system.SIGKILL)

    def _see_out(self) -> None:
        """Report the end of each rank, and then pack the job's files."""
        try:
            for _ in self._progress:
                self._report_end(*self._ends.get())
            if self._instance.kept:
                self._ranks.report_to(None)
            else:
                kill_descendants(but=self._instance.lasting_processes)
            self._watcher.finish()
            self._say(self._workdir.gather() if self._workdir and not self._is_closed else [])
        except Exception as error:
            if not isinstance(error, OSError):
                traceback.print_exc()
            self._has_finished.set()
            self._give_up(f"The job's files could not be packed: {error}. Leave some out with --exclude.")
        else:
            self._has_finished.set()
            self._tell(messages.Finished(self._args.node))

    def _report_end(self, number: int, code: int | None) -> None:
        progress = self._progress[number]
        is_crash = not progress.has_saved and not progress.was_killed
        out_of_memory = self._workdir.out_of_memory() if self._workdir else None
        if out_of_memory and not is_crash:
            self._emit({"kind": "note", "text": f"A process that the job started was killed. {out_of_memory}"})
        is_loss = bool(self._instance.kept) and code is not None
        self._tell(messages.Exited(self._args.node, number, code or 0, is_crash, out_of_memory, is_loss))
