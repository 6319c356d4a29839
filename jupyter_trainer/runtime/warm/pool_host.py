"""The main function of a warm container or pod. It belongs to a pool, and starts an agent for one job after another.

A caller proves the pool's secret to the first host and asks to `Enter` a job, which is started if it is new. From then
on its bytes go to that job's lead. The other hosts are members: they start what they are sent.
"""

import io
import os
import re
import signal
import socket
import threading
import time
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..agent.agent_args import AgentArgs
from ..folder import archives, disk
from ..folder.layout import Layout, load, load_if_there
from ..folder.plan import Plan, Project, Remote
from ..folder.state import State
from ..processes import RUNTIME_ROOT, is_locked
from ..protocol import messages, network
from ..protocol.wire import Channel
from ..status import EXIT_CODES, TERMINATED
from . import spawning

_FIRST_JOB_S = 60
_TURN_S = 15
_NEVER_SCANNED = ("/proc", "/sys", "/dev", "/jupyter-trainer/boot")


class _WorkingFolder:
    """A folder that all jobs of a pool work in. Nothing on another mount below it is ever looked at."""

    def __init__(self, path: Path, plan: Plan, agents_folder: str) -> None:
        remote, self._path = Remote(**plan.remote or {}), path
        self._skipped = {*archives.mounts_under(self._path), *_NEVER_SCANNED, agents_folder}
        # A relative one goes with the job's folder, and one that the user has mounted is meant to be shared.
        self._is_watched = self._path.is_absolute() and not archives.is_mounted(self._path, remote.mounts)
        around = [point for point in archives.mount_points() if self._path.resolve().is_relative_to(point)]
        self._is_ours = max(around, key=len, default=None) in remote.disposable_mounts
        self._as_found = self._scan()

    def restore(self) -> bool:
        """Remove the new files, if the folder ends with the instance anyway. Returns whether it is as it was."""
        if self._is_ours:
            with suppress(OSError):  # The comparison below notices.
                for path, facts in reversed(self._scan().items()):
                    if path not in self._as_found:
                        (os.unlink if facts else os.rmdir)(path)
        return self._scan() == self._as_found

    def _scan(self) -> dict[str, tuple[int, ...]]:
        """What tells whether each file has changed. Parents come first."""
        found: dict[str, tuple[int, ...]] = {}
        for folder, inner, names in os.walk(self._path) if self._is_watched else ():
            inner[:] = [name for name in inner if os.path.join(folder, name) not in self._skipped]
            for path in {os.path.join(folder, name) for name in (*inner, *names)} - self._skipped:
                with suppress(OSError):  # It has just gone.
                    facts = os.lstat(path)
                    is_folder = os.path.isdir(path) and not os.path.islink(path)
                    found[path] = () if is_folder else (facts.st_size, facts.st_mtime_ns, facts.st_ino)
        return found


class Instance:
    """This instance, as one job after another uses it. A `suffix` keeps those apart that share a folder."""

    def __init__(self, args: AgentArgs, plan: Plan, suffix: str = "") -> None:
        self._args = args
        self._folders = [_WorkingFolder(path, plan, args.folder) for path in self._watched_folders(plan)]
        self._lock = Path(args.folder, f"agent{suffix}.lock")
        self.jobs = Path(args.folder, f"jobs{suffix}")
        self.is_terminated = False
        signal.signal(signal.SIGTERM, self._terminate)

    def _watched_folders(self, plan: Plan) -> list[Path]:
        work = Path(plan.working_dir)
        with suppress(OSError):  # Each job then finds that out for itself.
            if work.is_absolute():
                work.mkdir(parents=True, exist_ok=True)
        return list(dict.fromkeys([work, Project(**plan.project or {}).root_around(work)]))

    def _adjust(self, layout: Layout) -> None:
        """Change a job that has just arrived."""

    def kill(self) -> None:
        """End the agent of the job that runs."""
        if pid := spawning.pid_in(self._lock):
            os.kill(pid, signal.SIGKILL)

    def _terminate(self, *details: object) -> None:
        self.is_terminated = True
        if not (pid := spawning.pid_in(self._lock)):
            os._exit(TERMINATED)
        os.kill(pid, signal.SIGTERM)

    def start(self, job: str, archive: bytes, port: int, listener: int | None = None) -> Plan:
        """Start the job's agent. Without an `archive`, its folder is here already."""
        layout = Layout(self.jobs / job)
        if archive:
            with zipfile.ZipFile(io.BytesIO(archive)) as files:
                files.extractall(layout.path)
            self._adjust(layout)
        args = replace(
            self._args, folder=str(layout.path), lead_port=port, boot=None, listener=listener, port_file=None
        )
        args.is_batch = False
        args.lead_listens, args.console, plan = True, f"/proc/{os.getpid()}/fd/1", load(layout.plan, Plan)
        spawning.start_agent(args, plan, RUNTIME_ROOT, dict(os.environ), self._lock, self.jobs.with_name("warm"))
        return plan

    def wait(self) -> None:
        """Wait until the agent has ended."""
        is_locked(self._lock, wait=True)
        if self.is_terminated:
            os._exit(TERMINATED)

    def tidy(self, job: str) -> bool:
        """Remove what the job has left. False if the next job would not find the instance as this one did."""
        with suppress(OSError):  # No other job sees that folder.
            disk.remove_tree(self.jobs / job)
        with suppress(ChildProcessError):  # The first process of a container inherits all orphans.
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        return all(folder.restore() for folder in self._folders)


class FirstHost:
    def __init__(self, args: AgentArgs, layout: Layout, plan: Plan, instance: Instance) -> None:
        self._plan, self._secret, self._instance = plan, layout.secret.read_bytes(), instance
        self._is_shared = plan.nodes > 1 and args.has_other_machines
        self._changed = threading.Condition()
        self._members: list[Channel] = []
        self._busy_members: set[Channel] = set()
        self._job, self._archive, self._port = "", b"", 0
        self._served: set[str] = set()
        self._idle_until = time.monotonic() + plan.keep_warm_s + _FIRST_JOB_S
        self._is_closing = False
        # A container that is started again only hands over what its last job has left.
        self._is_revisit = self._instance.jobs.exists()
        network.serve(args.listen(is_shared=plan.nodes > 1), self._secret, self._answer)

    def run(self) -> int:
        """Returns the exit code, which tells how the last job went if nobody came for it."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._job or self._is_closing, self._idle_until - time.monotonic())
                if not self._job:
                    self._is_closing = True
                    return 0
            self._instance.wait()
            layout = Layout(self._instance.jobs / self._job)
            if not layout.released.exists():
                log = layout.path / "agent.log"
                print(log.read_text(errors="replace")[-2000:] if log.exists() else "", end="")
                return EXIT_CODES.get((load_if_there(layout.status, State) or State()).status, 1)
            if not self._instance.tidy(self._job) or self._is_revisit:
                return 0
            with self._changed:
                self._job, self._idle_until = "", time.monotonic() + self._plan.keep_warm_s
                self._changed.notify_all()

    def _answer(self, connection: socket.socket, channel: Channel) -> None:
        message, archive = channel.receive()
        while isinstance(request := messages.decode(message), messages.Standby):
            channel.send({"vouches": True})
            message, archive = channel.receive()
        if isinstance(request, messages.Member):
            connection.settimeout(None)
            return self._keep_member(channel)
        if not isinstance(request, messages.Enter):
            return self._serve_other(request, channel)
        if not self._enter(request.job, archive, channel):
            return None
        with socket.create_connection(("127.0.0.1", self._port)) as lead:
            channel.send({})
            if request.secret:
                Channel(lead).authenticate(request.secret.encode(), dialled=True)
            return network.join(connection, lead)

    def _serve_other(self, request: messages.Typed | None, channel: Channel) -> None:
        channel.refuse("A pool's host takes no other request than to enter a job.")

    def _enter(self, job: str, archive: bytes, channel: Channel) -> bool:
        def is_ready() -> bool:
            return self._job == job or self._is_closing or not (self._job or self._busy_members)

        with self._changed:
            if self._job == job:
                return True
            is_new = not (self._instance.jobs / job).exists()
            if job in self._served or not re.fullmatch("[0-9a-f]+", job) or (self._is_revisit and is_new):
                return False
        if is_new and not archive:
            channel.send({"is_new": True})
            archive = channel.receive()[1]
        with self._changed:
            if not self._changed.wait_for(is_ready, _TURN_S) or self._is_closing:
                return False
            if self._job != job:
                self._start(job, archive if is_new else b"")
            return True

    def _start(self, job: str, archive: bytes) -> None:
        with network.listen(0, is_shared=self._is_shared) as listener:
            self._port = listener.getsockname()[1]
            self._plan.keep_warm_s = self._instance.start(job, archive, self._port, listener.fileno()).keep_warm_s
        self._job, self._archive = job, archive
        self._served.add(job)
        for member in self._members:
            self._pass_on(member)
        self._changed.notify_all()

    def _pass_on(self, member: Channel) -> None:
        self._busy_members.add(member)
        with suppress(OSError):  # Its own thread notices.
            member.send({"job": self._job, "port": self._port}, self._archive)

    def _keep_member(self, channel: Channel) -> None:
        with self._changed:
            self._members.append(channel)
            if self._job:
                self._pass_on(channel)
        try:
            while channel.receive():
                with self._changed:
                    self._busy_members.discard(channel)
                    self._changed.notify_all()
        finally:
            with self._changed:
                self._is_closing = True
                self._changed.notify_all()


def host(args: AgentArgs, layout: Layout, plan: Plan, call_first: Callable[[], Channel]) -> int:
    """Returns the exit code."""
    if not args.node:
        return FirstHost(args, layout, plan, Instance(args, plan)).run()
    serve_as_member(Instance(args, plan), call_first())
    return 0


def serve_as_member(instance: Instance, channel: Channel) -> None:
    with channel, suppress(ConnectionError):  # The first host has left.
        channel.send(messages.Member().encode())
        while True:
            order, archive = channel.receive()
            instance.start(order["job"], archive, order["port"])
            instance.wait()
            if not instance.tidy(order["job"]):
                break
            channel.send({})
