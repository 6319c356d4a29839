"""A remote job's instance, and its working folder there."""

import json
import os
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from glob import glob
from pathlib import Path

from ....errors import TrainerError
from ... import driver
from ...folder import archives
from ...folder.layout import Layout
from ...folder.plan import Plan, Project, Remote
from ...protocol import messages
from ...protocol.wire import Message
from ..arguments import WorkerArgs
from .project_copy import ProjectCopy, make_room_for_files
from .sources import Source

BOOT_JOB, BOOT_SECRET, BOOT_ENV = "job.zip", "secret", "secret-env.json"
"""The files that come with an instance, besides the runtime."""

_OOM_COUNTERS = {"": "/sys/fs/cgroup{}/memory.events", "memory": "/sys/fs/cgroup/memory{}/memory.oom_control"}
"""Where kills for want of memory are counted, by the controller's name in each version of cgroups."""


def settle_in(boot: Path, layout: Layout, scratch: Path) -> None:
    """Fill the worker's folder from the boot files, and make do in an image that cannot be written to."""
    try:
        layout.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except PermissionError:
        if layout.path == scratch:
            raise
        sys.exit(
            f"The job's user {os.getuid()} may not write to its --storage. Give the pod a group that may, with a "
            "--pod-patch of `securityContext: {fsGroup: 100}`, or use a claim that is open to that user."
        )
    if not layout.plan.exists():
        with zipfile.ZipFile(boot / BOOT_JOB) as archive:
            archive.extractall(layout.path)
    vars(layout)["secret"] = boot / BOOT_SECRET  # Never on a claim, which others may read.
    os.environ.update(json.loads((boot / BOOT_ENV).read_bytes()))
    for variable, usual in (("HOME", "/nonexistent"), ("TMPDIR", "/tmp")):
        if not os.access(os.environ.get(variable, usual), os.W_OK):
            (scratch / variable.lower()).mkdir(parents=True, exist_ok=True)
            os.environ[variable] = str(scratch / variable.lower())
    driver.put_on_paths()
    make_room_for_files()
    # Libraries ask for the user's name, which a bare user id does not have.
    os.environ.setdefault("USER", "trainer")


class Workdir:
    """`fetch` returns once the job's folder has as much of the payload as the ranks need to start."""

    def __init__(self, layout: Layout, plan: Plan, args: WorkerArgs, fetch: Callable[[], None]) -> None:
        self._layout, self._plan, self._args, self._fetch = layout, plan, args, fetch
        self.remote, self._project = Remote(**plan.remote or {}), Project(**plan.project or {})
        self._needs_gpu = self.remote.needs_gpu and plan.role_of(args.node) == "worker"
        self._folder = layout.path / plan.working_dir
        self.copy: ProjectCopy | None = None
        self._kills = _oom_kills()

    def enter(self) -> Path:
        """Check the instance, and return the working folder."""
        # WSL has one device for all its GPUs.
        if self._needs_gpu and not glob("/dev/nvidia[0-9]*") and not os.path.exists("/dev/dxg"):
            raise TrainerError(
                "The job asked for GPUs, but its instance has no NVIDIA device. "
                f"{self.remote.gpu_advice} To run without them, add --no-gpu-check."
            )
        if self._needs_gpu and (problem := driver.why_unusable()):
            raise TrainerError(
                f"The job's instance has a GPU, but its driver cannot be loaded: {problem}. Give the driver's folder "
                "with --env LD_LIBRARY_PATH=FOLDER. To run without it, add --no-gpu-check."
            )
        if self.remote.has_project and not self._folder.is_dir():
            raise TrainerError(
                f"The job's node does not have {self._folder}. Move the notebook to a folder that the nodes share, or "
                "give --host with this machine's name to have its files sent."
            )
        with suppress(OSError):  # The checks below tell.
            self._folder.mkdir(parents=True, exist_ok=True)
        root = self._project.root_around(self._folder)
        needed = [self._folder, root] if self._project.looks_up else [self._folder]
        if self.remote.may_move and not all(os.access(folder, os.W_OK) for folder in needed):
            self._folder = self._layout.path / "work" / self._folder.relative_to(root)
            self._folder.mkdir(parents=True, exist_ok=True)
        if not os.path.isdir(self._folder):
            raise TrainerError(f"--working-dir {self._folder} cannot be made there. Name a folder that exists.")
        return self._folder

    def receive(self, source: Source, post: Callable[[Message], None]) -> list[Message]:
        """Unpack the files that were sent. Returns records for the journal, as `gather` does."""
        self._fetch()
        copy = ProjectCopy(self._layout, self._plan, self._args, Path(os.path.realpath(self._folder)), source)
        records = copy.unpack(post)
        self.copy = copy
        return records

    def answer(self, question: messages.AboutFile) -> Message:
        return self.copy.unsent.answer(question) if self.copy and self.copy.unsent else {}

    def gather(self) -> Iterator[Message]:
        """Pack the files that the job has written. If some have no room, raise `OSError` once the others are packed."""
        if self.copy:
            yield from self.copy.pack()
            if names := self.copy.without_room:
                raise OSError(
                    f"its disk has no room for a copy of {archives.listing(names)}, so only the others come back"
                )

    def echo(self, text: str) -> None:
        """Copy output to the instance's own, which `kubectl logs` and `docker logs` show."""
        with suppress(OSError):  # The journal has it too.
            sys.stdout.buffer.write(text.encode(errors="replace"))
            sys.stdout.buffer.flush()

    def close(self) -> None:
        if self.copy:
            self.copy.close()

    def out_of_memory(self) -> str | None:
        """Say so if Linux has killed a process for want of memory since the last call."""
        before, self._kills = self._kills, _oom_kills()
        if self._kills > before and self._args.home and not self._args.is_batch:  # It has no limit of its own.
            return "The host ran out of memory. Use a smaller batch, or end what else runs there."
        return describe_out_of_memory(self.remote.memory) if self._kills > before else None


def describe_out_of_memory(limit: str) -> str:
    at = f" at its limit of {limit}" if limit else ""
    return f"The instance ran out of memory{at}. Raise --memory, or use a smaller batch."


def _oom_kills() -> int:
    """Count those of this process's own group, which in a container is mounted as the root."""
    own: dict[str, str] = {}
    with suppress(OSError):  # There is no /proc.
        own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    for path in (each.format(group) for name, each in _OOM_COUNTERS.items() for group in (own.get(name, ""), "")):
        with suppress(OSError, KeyError, ValueError):  # Each version of cgroups has one of them.
            return int(dict(line.split() for line in Path(path).read_text().splitlines())["oom_kill"])
    return 0
