"""What a backend's instances are like inside, and the command that starts a worker in one."""

import hashlib
import json
from dataclasses import asdict, dataclass

from ..runtime.processes import python_command
from ..runtime.worker.arguments import WorkerArgs


def version_check(what: str) -> str:
    """Write Python code that exits before Python 3.10, with a message that blames `what`."""
    words = f"{what.replace('%', '%%')} has Python %d.%d, and a job needs 3.10 or later."
    release = "__import__('sys').version_info[:2]"
    return f"{release} >= (3, 10) or __import__('sys').exit({words!r} % {release}); "


@dataclass(frozen=True, kw_only=True)
class InstanceLayout:
    """The paths, ports and abilities of a backend's instances. The defaults suit a container."""

    root: str = "/jupyter-trainer"
    """Our folder in an instance. A relative path is from where the worker is started."""
    python: str = "python3"
    working_dir: str = "work"
    """Where the job's code runs. A relative path is within the worker's own folder, and goes with it."""
    disposable_mounts: tuple[str, ...] = ()
    """The mount points whose files end with the instance. Only there is a working folder tidied between warm jobs."""
    port: int = 29400
    """The first worker's port. With 0 it takes a free one, and writes that to `port_file`, which all nodes must see."""
    port_file: str | None = None
    node_variable: str | None = None
    """An environment variable whose number is added to the command's node, where instances share one command."""
    own_variables: tuple[str, ...] = ()
    """Environment variables that the instances are given, and that the job must leave as they are."""
    shares_files: bool = False
    """Whether the workers work straight in the job's folder and the notebook's, so that nothing is copied."""
    keeps_files: bool = False
    """Whether an instance that has ended still has its folder, so that `revive` always finds it."""
    is_on_users_disk: bool = False
    """Whether its folders are on a disk that lasts, among the user's own files. `start` then delivers the payload,
    results wait there without an instance, and no file of a `--working-dir` is replaced."""
    has_project: bool = False
    """Whether the instances have the notebook's own folders, so that no file is sent."""
    is_bare: bool | None = None
    """Whether `python` lacks the cell's libraries. By default, if the backend takes an `--image` and has none."""
    has_time_limit: bool = False
    """Whether the backend ends an attempt at the `--timeout`, and may then begin another."""
    inherits_environment: bool = False
    """Whether `start` is given all of the notebook's environment variables, and not only the `--secret-env` ones."""
    has_queue: bool = False
    """Whether jobs wait for room by themselves, so that a sweep may start many lanes at once."""
    picks_free_gpus: bool = False
    """Whether `start` takes GPUs that no other job has, and raises if there are too few."""
    starts_early: bool = False
    """Whether `start` may be called while large inputs are still being stored, so that the two overlap."""
    has_holder: bool = False
    """Whether results that nobody fetches move to an instance without GPUs, so that the job's own can end."""
    default_hold_s: float = 12 * 3600
    """How long the job's own first instance keeps its results, without `--hold`."""
    longest_hold_s: float = 12 * 3600
    """How long an instance without GPUs keeps results, such as a sweep's dealer, without `--hold`."""
    gpu_advice: str = ""
    """What to try when an instance starts without its GPUs."""

    @property
    def boot(self) -> str:
        """Where the backend puts `remote.boot_files`."""
        return f"{self.root}/boot"

    @property
    def run(self) -> str:
        """The worker's own folder."""
        return f"{self.root}/run"

    @property
    def storage(self) -> str:
        """Where the backend mounts a volume that outlives the instance, if the job has one."""
        return f"{self.root}/storage"

    @property
    def packages(self) -> str:
        """Where the backend mounts a volume that only keeps installed packages."""
        return f"{self.root}/packages"

    def agent_command(
        self,
        node: int,
        lead_host: str,
        storage: str | None = None,
        *,
        revisit: bool = False,
        is_restarted: bool = False,
        image: str = "",
        keeps_packages: bool = False,
    ) -> list[str]:
        """Build the command that starts one instance's worker. `WorkerArgs` explains the arguments.

        What is installed for `image` is kept on the storage, or on the volume of a backend that `keeps_packages`.
        """
        volume = self.storage if storage else keeps_packages and self.packages
        lasting = f"{volume}/jupyter-trainer-packages-{hashlib.sha256(image.encode()).hexdigest()[:8]}"
        args = WorkerArgs(
            folder=self.run,
            node=node,
            node_variable=self.node_variable,
            lead_host=lead_host,
            lead_port=self.port,
            port_file=self.port_file,
            environments=f"{self.run}/environments",
            boot=self.boot,
            storage=storage,
            cache=f"{self.storage}/jupyter-trainer-data" if storage else f"{self.run}/store",
            left=f"{self.storage}/jupyter-trainer-left" if storage else None,
            revisit=revisit,
            is_restarted=is_restarted,
            lasting_environments=lasting if volume and image else None,
        )
        *start, code = python_command(self.python, f"{self.boot}/runtime.zip", "worker")
        return [*start, version_check("The image") + code, json.dumps(asdict(args))]
