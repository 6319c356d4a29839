"""A worker's node, which one job at a time has to itself."""

import io
import os
import sys
import time
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ..folder import disk
from ..folder.layout import Layout, from_fields, load, save
from ..folder.plan import Plan, Project
from ..processes import reap_orphans
from ..protocol import messages
from .arguments import WorkerArgs
from .files.tidying import working_folders
from .ranks import Ranks
from .templates import Templates

_LEAVING_S = 10
_MANY_FILES = 1000
_OF_THE_INSTANCE = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
"""A session has its GPUs for life, whatever its later jobs inherit."""


@dataclass
class Task:
    """One job, as one node is to run it."""

    args: WorkerArgs
    layout: Layout
    plan: Plan
    env: dict[str, str] | None = None
    """Its environment variables, if they are not the worker's own."""


class Instance:
    """`plan` is the worker's own. `on_loss` is called when a session's rank has ended."""

    def __init__(self, args: WorkerArgs, plan: Plan, on_loss: Callable[[], None]) -> None:
        self._args, self._is_session = args, plan.is_pool and bool(plan.session)
        is_warm = plan.is_pool and not self._is_session
        self.kept = Ranks(Path(args.folder), args.node, plan.world_size, on_loss) if self._is_session else None
        """A session's ranks."""
        # A cold job's ranks can then start their Python while its files are unpacked.
        has_many_files = not plan.is_pool and from_fields(plan.project or {}, Project).file_count > _MANY_FILES
        self.templates = (
            Templates(Path(args.folder)) if (is_warm or has_many_files) and sys.platform == "linux" else None
        )
        # A local session's nodes share one folder.
        self.jobs = Path(args.folder, f"jobs-{args.node}" if self._is_session else "jobs")
        self._working_folders = working_folders(plan, args.folder) if is_warm and plan.remote else []
        self._fixed = {name: os.environ[name] for name in _OF_THE_INSTANCE if name in os.environ and self._is_session}

    @property
    def lasting_processes(self) -> set[int]:
        """The ids of this process's children that are to outlive a job."""
        return self.kept.pids if self.kept else self.templates.pids if self.templates else set()

    def receive(self, request: messages.Enter, archive: bytes) -> Task:
        """Take in a job. With neither a folder nor an archive, it is in `jobs` already."""
        layout = Layout(Path(request.folder) if request.folder else self.jobs / request.job)
        if archive:
            with zipfile.ZipFile(io.BytesIO(archive)) as files:
                files.extractall(layout.path)
        plan = load(layout.plan, Plan)
        if archive and self._is_session:
            self._share_folders(layout, plan)
        # A session's claim is only for what it saves.
        cache = f"{self._args.folder}/store" if self._args.storage else self._args.cache
        args = replace(self._args, folder=str(layout.path), storage=None, cache=cache, is_batch=False)
        return Task(args, layout, plan, request.environments[args.node] if request.environments else None)

    def _share_folders(self, layout: Layout, plan: Plan) -> None:
        """Have a session's job use the working folder of the others, and the files that their inputs stand on."""
        plan.session = (plan.session or {}) | {"folder": self._args.folder}
        plan.working_dir = os.path.join(self._args.folder, plan.working_dir)
        save(layout.plan, plan)
        (lasting := Layout(Path(self._args.folder)).value_files).mkdir(exist_ok=True)
        layout.value_files.symlink_to(lasting)

    def begin(self, task: Task) -> None:
        """Give this process the environment of the job whose turn it is."""
        if task.env is not None:
            env = task.env | self._fixed
            for name in os.environ.keys() - env.keys():
                del os.environ[name]
            os.environ.update(env.items() - os.environ.items())

    def tidy(self) -> bool:
        """Get ready for another job. Returns False if that would not find the instance as the last one did."""
        os.chdir("/")
        reap_orphans(but=self.lasting_processes)
        if self.templates:
            self.templates.fork_ahead()
        return all(folder.restore() for folder in self._working_folders) and not (self.kept and self.kept.loss)

    def forget(self, task: Task) -> None:
        if task.layout.path.parent == self.jobs:
            with suppress(OSError):  # No other job sees that folder.
                disk.remove_tree(task.layout.path)

    def close(self) -> None:
        """Leave no process behind. A session's ranks first run their exit handlers, and flush their files."""
        if self.templates:
            self.templates.close()
        if self.kept:
            deadline = time.monotonic() + _LEAVING_S
            self.kept.report_to(lambda record, body: None)
            for rank in self.kept.by_number.values():
                rank.orders.put(messages.Leave().encode())
            for rank in self.kept.by_number.values():
                rank.is_gone.wait(deadline - time.monotonic())
            self.kept.close()
