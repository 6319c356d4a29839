"""What the workers are to run, as the notebook writes it to `plan.json`."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..retries import RetryPolicy
from .layout import from_fields

STDLIB, SITE = "<stdlib>", "<site>"
CHOICES = "__sweep__"
"""The input that has a sweep's values, as a list for each variable."""
FROM_NOTEBOOK = ".from-notebook"
"""Marks a repository in a Hugging Face cache that a notebook has filled."""
OUTSIDE_MODULES = ".modules"
"""The folder, in a remote working folder, for the user's modules that lie outside the project."""


def normal_name(distribution: str) -> str:
    return re.sub(r"[-_.]+", "-", distribution).lower()


def hub_key(folder: str) -> str:
    """Spell the name of a repository's folder in one way. `datasets` writes "IMDbReviews" as "im_db_reviews"."""
    return re.sub(r"(?<!_)_(?!_)", "", folder).lower()


@dataclass
class Remote:
    """What matters only away from the notebook's machine."""

    hold_s: float = 0
    """How long the lead waits for someone to come for its results."""
    needs_gpu: bool = False
    """Whether each node must have an NVIDIA device. Their number says little, as slices share one."""
    gpu_advice: str = ""
    memory: str = ""
    """The limit, as it is to be shown."""
    may_move: bool = True
    """Whether another working folder will do, if this one cannot be written to."""
    exclude: list[str] = field(default_factory=list)
    mounts: list[str] = field(default_factory=list)
    disposable_mounts: list[str] = field(default_factory=list)
    """The mount points whose files end with the instance. A warm instance tidies its working folder only on those."""
    has_project: bool = False
    """Whether the working folder is the notebook's own, on a shared disk, so that no file of it travels."""
    lends: bool = False
    """Whether this worker only hands over the files that `--leave` has kept."""


@dataclass
class Project:
    """How the files of a remote job relate to the notebook's."""

    root: str = ""
    """The project's folder on the notebook's machine."""
    depth: int = 0
    """How many levels the notebook's folder lies below that, and so the working folder below the job's root."""
    looks_up: bool = False
    """Whether the job names paths in the root that are above its working folder."""
    value_files: dict[str, str] = field(default_factory=dict)
    """The files that inputs stand on. Each has its name in the archive, or its absolute path on a mount."""
    writable: list[str] = field(default_factory=list)
    """The `value_files` that were sent, and that the job may change through a value."""
    mounted_folders: dict[str, str] = field(default_factory=dict)
    """The folder on the notebook's machine that each mount stands for."""
    expected: list[str] = field(default_factory=list)
    """The absolute paths that the cell uses, and that exist on the notebook's machine."""
    named: list[str] = field(default_factory=list)
    """The paths outside the root that the job names, and may write to."""
    words: list[str] = field(default_factory=list)
    """The texts in its code that may begin the name of a file."""
    patience_s: float = 0
    """How long the job waits for a notebook, when it needs a file that it was not sent."""
    file_count: int = 0
    """How many files the job is sent."""
    leave: list[str] = field(default_factory=list)
    """The patterns of the files that are to stay where the job runs."""
    left_under: str = ""
    """The project's folder among such files, if the job has a place for them."""
    claim: str = ""
    """The claim that is that place, unless it is a host."""
    encoding: str = ""
    """The one in which the notebook opens a text file, if it is on Windows."""

    @property
    def on_windows(self) -> tuple[str, str] | None:
        return (self.root, self.encoding) if self.encoding else None

    def root_around(self, working_dir: Path) -> Path:
        return working_dir.parents[self.depth - 1] if self.depth else working_dir


AS_IN_NOTEBOOK = " # as in the notebook: "
"""Tells a requirement that stands for one of the notebook's distributions from the user's own. The name follows."""


@dataclass
class Distribution:
    """One that the notebook has installed, and that a job is to have too."""

    name: str
    version: str
    key: str
    """Tells its files from those of any other."""
    folder: str
    """Its `.dist-info` on the notebook's machine."""
    size: int
    tags: list[str]
    """Those of its wheel, which say where its files would work as they are."""
    source: str | None
    """None if it is from an index. Otherwise a requirement with its URL, or nothing if it is from a local path."""

    @property
    def requirement(self) -> str:
        """An index has no local versions, such as `+cpu`."""
        return f"{self.name}=={self.version.partition('+')[0]}" if self.source is None else self.source


@dataclass
class InSession:
    """What matters for a job whose ranks live on, and for the instances that keep them."""

    name: str
    folder: str = ""
    """Where those instances' own workers have their files."""
    idle_s: float = 0
    hold_s: float = 0
    """How long the instances wait if they cannot save what is kept."""
    can_save: bool = False
    """Whether their folder outlives them."""
    keep_above: int = 0
    fetch: list[str] = field(default_factory=list)
    room: int = 0
    """The bytes that the notebook can take of those."""


@dataclass
class Plan:
    name: str
    nodes: int = 1
    """The number of nodes of all roles together."""
    nproc: int = 1
    roles: list[str] = field(default_factory=list)
    """Each node's role, if they are to get a `TF_CONFIG`. Otherwise all are workers."""
    working_dir: str = "."
    """For a remote job, a relative path is within the worker's folder."""
    timeout_s: float | None = None
    start_timeout_s: float = 1800
    is_queued: bool = False
    """Whether a queue may take its instances away, and later start them again."""
    requirements: str = ""
    """A pip requirements file, to be installed over the job's Python."""
    distributions: list[dict[str, Any]] = field(default_factory=list)
    """The fields of each `Distribution` that is among those requirements, or that they need in the notebook."""
    has_private_indexes: bool = False
    """Whether the notebook gets packages from servers that the job may not know, or have no login for."""
    wants_gpu_builds: bool = False
    """Whether the job is to have builds for the GPUs that it can see."""
    hub_caches: dict[str, str] = field(default_factory=dict)
    """The notebook's Hugging Face caches that exist, "hub" and "datasets", for a job that cannot download."""
    hub_commits: dict[str, str] = field(default_factory=dict)
    """For the `hub_key` of each repository in those, its main branch's commit, if it has one."""
    own_env: list[str] = field(default_factory=list)
    """Environment variables that the user has set, which win over torchrun's."""
    secret_env: list[str] = field(default_factory=list)
    """The `own_env` whose values are kept out of the output of the programs that we run."""
    hash_seed: str = "1"
    """The ranks' `PYTHONHASHSEED`, unless the user has set one."""
    remote: dict[str, Any] | None = None
    """The fields of `Remote`, unless the workers work in the notebook's own folders."""
    project: dict[str, Any] | None = None
    """The fields of `Project`, if the job is sent files."""
    folder_in_notebook: str = ""
    """A remote job's folder on the notebook's machine, where its checkpoints and logs come to."""
    data_texts: list[str] = field(default_factory=list)
    """The texts in a remote job's inputs that only look like paths in the project, and so stay as they are."""
    is_alone: bool = False
    """Whether the job has its instances' file systems to itself, so that it has written whatever is new there."""
    removed_files: list[str] = field(default_factory=list)
    """For a session's job: the files and folders that the session has, and that the notebook has deleted since."""
    logdir: str | None = None
    """Where the ranks write event files, if not in the worker's folder."""
    has_gpus: bool = False
    """Whether the ranks may be using GPUs."""
    device_bytes: dict[str, int] = field(default_factory=dict)
    """How much of the inputs belongs on each of the notebook's devices."""
    asks_for_gpus: bool = False
    idle_gpu_advice: str = ""
    """What to tell the user if the cell does not use the GPUs that it was given. Empty if that is not watched."""
    debug: bool = False
    debug_on_error: bool = False
    debug_rank: int = 0
    debug_timeout_s: float = 600
    command: str | None = None
    """A shell command. Without one, the job runs `cell.py` on its `inputs`."""
    notebook_output: str = ""
    """Where a notebook that runs as the job is to be written with its outputs, on the notebook's machine."""
    notebook_read_at: float = 0
    """When that job was sent. A file that has changed since is not replaced."""
    is_solitary: bool = False
    """Whether it is one process that never mentions ranks. Then it gets no `LOCAL_RANK`, which misleads libraries."""
    is_of_kernel: bool = False
    """Whether the cell is a Jupyter kernel's, so that widgets can be shown."""
    may_ask: bool = False
    """Whether the cell's front end takes input."""
    future_flags: int = 0
    shows_value: bool = False
    timed: dict[str, str] = field(default_factory=dict)
    """The Python for each text that a magic is to run, which may itself hold a `!` line."""
    only: list[str] | None = None
    """The names to bring back; None for all."""
    scatter: list[str] = field(default_factory=list)
    """The variables of which each rank gets one part."""
    gather: list[str] = field(default_factory=list)
    """The variables whose values on all ranks are joined for the notebook."""
    trial: dict[str, int] = field(default_factory=dict)
    """For each variable of a sweep, the index of this job's value."""
    sys_path: list[str] = field(default_factory=list)
    """The notebook's, with `STDLIB` and `SITE` where the job puts its own Python's entries."""
    disk_wait_s: float = 0
    """How long rank 0 waits for room for its results."""
    retries: int = 0
    keep_warm_s: float = 0
    preload: list[str] = field(default_factory=list)
    """What a template may import ahead: "module", or "module:attribute"."""
    cold_reason: str = ""
    """Why it may not, although the job uses such libraries."""
    store_bytes: int = 10**10
    """The most that the data store may hold."""
    is_pool: bool = False
    """Whether the instances are to host other jobs, and run nothing themselves."""
    is_holder: bool = False
    """Whether the instance only keeps the results that other workers have left there."""
    is_dealer: bool = False
    """Whether the instance only gives a sweep's trials their turns, and keeps their results."""
    lane: dict[str, Any] | None = None
    """For instances that run a sweep's trials: their `id`, and the `host` and `port` of their dealer."""
    session: dict[str, Any] | None = None
    """The fields of `InSession`."""

    @property
    def in_session(self) -> InSession:
        return from_fields(self.session or {"name": ""}, InSession)

    @property
    def libraries(self) -> list[str]:
        """The top-level names of `preload`."""
        return sorted({name.partition(":")[0].partition(".")[0] for name in self.preload})

    def role_of(self, node: int) -> str:
        return self.roles[node] if self.roles else "worker"

    @property
    def retry_policy(self) -> RetryPolicy:
        return RetryPolicy(self.retries, self.nodes)

    @property
    def world_size(self) -> int:
        return self.nodes * self.nproc
