"""Runs each node as a worker process on this machine, working straight in the job's folder."""

import json
import os
import shutil
import socket
import sys
import time
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import humanize
from filelock import FileLock

from ..errors import OptionError, TrainerError, last_line
from ..jobs import home, sessions
from ..jobs.folder import JobFolder
from ..runtime import system
from ..runtime.folder.layout import load, load_if_there, save
from ..runtime.folder.plan import Plan
from ..runtime.processes import python_command, unseen_by_debugger
from ..runtime.protocol.network import LOOPBACK
from ..runtime.system import detach, hold_lock, is_locked
from ..runtime.worker.arguments import WorkerArgs
from . import bundle, gpu_room, gpus, processes
from .base import MASK, SILENCE_S, Backend, Finding, Observation
from .capacity import Capacity
from .instance_layout import InstanceLayout


@dataclass
class _Workers:
    """`local.json`."""

    host: str
    port: int
    gpus: list[int]
    uuids: list[str] = field(default_factory=list)
    """The driver's ids of those GPUs."""


class LocalBackend(Backend):
    # A local job runs in the notebook's folder, so there is nothing to copy or to leave out.
    honours = frozenset(
        {"gpus", "no_gpu_check", "working_dir", "include", "exclude", "no_send", "keep_warm", "retries"}
    )

    @cached_property
    def layout(self) -> InstanceLayout:
        return InstanceLayout(
            working_dir=str(self.notebook_folder / os.path.expanduser(self.spec.working_dir or ".")),
            shares_files=True,
            inherits_environment=True,
            picks_free_gpus=True,
        )

    def review(self, also_noted: frozenset[str] = frozenset()) -> list[str]:
        if not os.path.isdir(self.layout.working_dir):
            raise OptionError(f"--working-dir {self.layout.working_dir} is not a folder. Create it, or name another.")
        return super().review(also_noted)

    def render(self, name: str) -> list[dict[str, Any]]:
        spec = self.spec
        node = {"python": sys.executable, "workingDir": self.layout.working_dir, "processes": spec.processes_per_node}
        node |= {"env": {**spec.env, **dict.fromkeys(spec.secret_env, MASK)}}
        return [
            {"kind": "LocalProcess", "name": f"{name}-{spec.instance_name(i)}", "gpus": spec.group_of(i).gpus, **node}
            for i in range(spec.size)
        ]

    def start(self, folder: JobFolder, secrets: dict[str, str]) -> None:
        with socket.create_server((LOOPBACK, 0)) as listener:
            port, inherited = listener.getsockname()[1], system.hand_over(listener)
            for node, env in enumerate(self._claim(folder, secrets, port, has_gpus=True)):
                self._spawn(folder, node, env, port, inherited)
        while inherited is None and _worker_lives(folder, 0):
            with suppress(OSError), self.connect(folder):  # It does not listen yet.
                break
            time.sleep(0.02)

    def prepare(self, folder: JobFolder, secrets: dict[str, str]) -> list[dict[str, str]]:
        """Pick a warm job's GPUs, and return each node's environment. A session has its GPUs already."""
        bundle.unpacked()  # For `clean`, which goes by the last use.
        return self._claim(folder, secrets, port=0, has_gpus=not self.spec.session)

    def _claim(
        self, folder: JobFolder, inherited: dict[str, str], port: int, *, has_gpus: bool
    ) -> list[dict[str, str]]:
        """Note where the job runs and which GPUs it has. Returns each node's environment variables."""
        # Two kernels must not pick the same GPU.
        turn: Any = FileLock(home.home() / "gpus.lock") if self.spec.gpus and has_gpus else nullcontext()
        with turn:
            workers = _Workers(host=socket.gethostname(), port=port, gpus=[])
            if earlier := _workers(folder):
                workers.gpus, workers.uuids = earlier.gpus, earlier.uuids
            elif has_gpus:
                picked = self._pick_gpus()
                workers.gpus, workers.uuids = [gpu.index for gpu in picked], [gpu.uuid for gpu in picked]
                gpu_room.require(load(folder.plan, Plan).device_bytes, self.spec, workers.gpus)
            save(folder.path / "local.json", workers)
        return [self._environment(inherited, node, workers.uuids) for node in range(self.spec.size)]

    def _spawn(self, folder: JobFolder, node: int, env: dict[str, str], port: int, listener: int | None) -> None:
        with hold_lock(_lock_path(folder, node)) as lock, folder.last_words.open("ab") as log, unseen_by_debugger():
            args = WorkerArgs(
                folder=str(folder.path),
                node=node,
                lead_host=LOOPBACK,
                lead_port=port,
                lead_listens=listener is not None,
                listener=None if node else listener,
                lock=system.descriptor_of(lock),
                environments=str(home.private_folder("environments")),
                cache=str(home.cache_folder()),
            )
            command = [*python_command(sys.executable, str(bundle.unpacked()), "worker"), json.dumps(asdict(args))]
            detach(command, env, "/", log, lock, *args.descriptors)

    def _pick_gpus(self) -> list[gpus.Gpu]:
        if not self.spec.gpus:
            return []
        try:
            return gpus.pick(self.spec.nodes, self.spec.gpus, claimed_gpus())
        except TrainerError:
            if self.spec.no_gpu_check:
                return []
            raise

    def _environment(self, inherited: dict[str, str], node: int, picked: list[str]) -> dict[str, str]:
        env = ({"GLOO_SOCKET_IFNAME": system.LOOPBACK_INTERFACE} if system.LOOPBACK_INTERFACE else {}) | inherited
        if picked or self.spec.gpus == 0:
            group = self.spec.group_of(node)
            count, index = group.gpus, node - group.first
            env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
            env["CUDA_VISIBLE_DEVICES"] = ",".join(picked[index * count : (index + 1) * count])
        return env | dict(self.spec.env)

    def inspect(self, folder: JobFolder) -> Observation:
        dead = [node for node in range(self.spec.size) if not _worker_lives(folder, node)]
        if 0 not in dead:
            workers = _workers(folder)
            # Without retries, the other workers leave when their ranks have, which is no failure.
            failure = _describe_death(folder) if dead and self.spec.retries else ""
            return Observation(is_up=True, failure=failure, gpus=len(workers.gpus) if workers else 0)
        if self.spec.retries and len(dead) < self.spec.size:
            return Observation(waiting="Node 0 was lost, and the other nodes have a moment to save a checkpoint")
        return Observation(is_over=True, failure=_describe_death(folder))

    def connect(self, folder: JobFolder) -> socket.socket:
        workers = _workers(folder)
        if not workers or not _worker_lives(folder, 0):
            raise ConnectionError("the job's worker is not running")
        return socket.create_connection((LOOPBACK, workers.port), timeout=SILENCE_S)

    def remove(self, folder: JobFolder) -> None:
        if not (workers := _workers(folder)):
            processes.end_strays(folder.path)  # A trial has no worker of its own.
            return
        if workers.host != socket.gethostname():
            if any(_worker_lives(folder, node) for node in range(self.spec.size)):
                raise TrainerError(f"Job {folder.name} runs on {workers.host}. Stop it from there.")
            return
        for node in range(self.spec.size):
            processes.end_worker(_lock_path(folder, node))
        processes.end_strays(folder.path)

    def check(self) -> list[Finding]:
        free = shutil.disk_usage(home.private_folder("jobs")).free
        remedy = "" if free > 1 << 30 else home.MORE_ROOM
        try:
            found = ", ".join(gpu.model for gpu in gpus.visible_gpus()) or "none visible"
        except gpus.NoDriverError as error:
            found = f"none, as {error}"
        return [
            Finding(f"Python {sys.version.split()[0]} at {sys.executable}"),
            Finding(f"{humanize.naturalsize(free)} free for jobs in {home.home()}", remedy),
            Finding(f"GPUs: {found}"),
        ]

    def place(self) -> str:
        return f"{socket.gethostname()} {os.environ.get('CUDA_VISIBLE_DEVICES')}"

    def capacity(self) -> Capacity:
        return gpus.capacity(claimed_gpus())


def _describe_death(folder: JobFolder) -> str:
    log = folder.last_words
    last_words = last_line(log.read_text(errors="replace")) if log.exists() else ""
    cause = f"its last words were: {last_words}" if last_words else "it was killed, or the machine restarted"
    return f"The job's worker ended before the job did; {cause}. Run the job again."


def claimed_gpus() -> dict[int, str]:
    """Name the local job or session that has each GPU, as in "job exp", by the GPU's index."""
    jobs = map(JobFolder, (home.home() / "jobs").glob("*"))
    alive = [folder for folder in jobs if _worker_lives(folder, 0) or _is_being_launched(folder)]
    # A worker outlives its job by a moment.
    running = [folder for folder in alive if folder.exists and not folder.state().status.is_final]
    holders = [(each, f"job {each.name}") for each in running]
    holders += [(each, f"session {each.title}") for each in sessions.all_sessions() if _is_held(each)]
    lanes = [each for each in home.side_worker_folders() if _worker_lives(each, 0) or _is_being_launched(each)]
    holders += [(each, f"job {each.name}") for each in lanes]
    return {index: name for each, name in holders if (workers := _workers(each)) for index in workers.gpus}


def _is_being_launched(folder: JobFolder) -> bool:
    return folder.launching.exists() and folder.is_locked()


def _is_held(session: sessions.SessionFolder) -> bool:
    return _worker_lives(session, 0) or any(map(_is_being_launched, session.unfinished_jobs()))


def _workers(folder: JobFolder) -> _Workers | None:
    return load_if_there(folder.path / "local.json", _Workers)


def _lock_path(folder: JobFolder, node: int) -> Path:
    return folder.path / f"node-{node}.lock"


def _worker_lives(folder: JobFolder, node: int) -> bool:
    return is_locked(_lock_path(folder, node))
