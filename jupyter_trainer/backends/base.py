"""The interface that every backend implements. Payloads, logs, results and retries are handled above it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from ..errors import OptionError
from ..jobs.folder import JobFolder
from ..options.spec import JobSpec, Option, all_options, names_in
from ..runtime.protocol.wire import Stream
from ..runtime.status import Status
from .capabilities import DiscoveredJob, Runtime
from .capacity import Capacity
from .instance_layout import InstanceLayout

_NEED_NO_BACKEND = names_in("Variables", "Watching") | {
    *("backend", "profile", "name", "nodes", "nproc", "ps", "chief", "packages", "requirements", "env", "secret_env"),
    *("background", "bind_as", "dry_run", "timeout", "start_timeout", "hold", "sweep", "max_parallel"),
    *("store_size", "home_size", "root", "leave", "notify"),
}
_ONLY_NOTED = names_in("Where", "Placement") | {
    "image",
    "worker_image",
    "ps_image",
    "image_pull_policy",
    "gpu_resource",
    "disk",
}
MASK = "********"
SILENCE_S = 20
"""After this long without a byte, a stream counts as broken. A worker sends one every few seconds."""


@dataclass(frozen=True)
class Finding:
    """One line of `doctor`. It is a fault if it has a remedy."""

    text: str
    remedy: str = ""


@dataclass
class Observation:
    """A job's instances, as the backend sees them now. With neither `is_up` nor `is_over`, the lead is yet to start."""

    is_up: bool = False
    """Whether the job's first worker is running."""
    is_over: bool = False
    """Whether the first worker has ended, or is gone."""
    failure: str = ""
    """Why an instance has died or can never start, with the next step."""
    loss: str = ""
    """Why an instance has died, where the backend replaces it by itself."""
    outcome: Status | None = None
    """How the job has ended, if its lead has left by itself, when it had waited out its hold."""
    is_in_holder: bool = False
    """Whether what the lead has left waits in another instance, which `revive` leads to."""
    waiting: str = ""
    """Why an instance has not started yet."""
    waited_s: float = 0
    """How long the job has waited, by the backend's clock. Otherwise `--start-timeout` counts from the first look."""
    hosts: dict[int, str] = field(default_factory=dict)
    gpus: int = 0
    """The number of GPUs that the job's instances hold."""
    closes_in_s: float | None = None
    """The time until a session with a time limit stops taking cells, and saves."""
    is_queued: bool = False
    """Whether a queue holds the job, so that `--start-timeout` does not count. If it had begun, `loss` says why."""
    is_permanent: bool = False
    """Whether new instances would be of no use against the `failure`, so that it is not retried."""
    leaves_no_room: bool = False
    """Whether the job waits for a quota that it would fill by itself, so that it cannot start beside a dealer."""
    is_false_start: bool = False
    """Whether the job never got into these instances, for a reason that new ones will not have. They cost no retry,
    and the user is told the `loss`."""


class Backend(ABC):
    """One backend, set up for one job's options. `capabilities.py` has what else it may be able to do.

    Any method may raise `TrainerError` or `OSError` if the backend cannot be asked now, or `PermanentError`.
    """

    honours: ClassVar[frozenset[str]] = frozenset()
    """The fields of `JobSpec` that it acts on."""
    options: ClassVar[tuple[Option, ...]] = ()
    """The backend's own options, whose values are in `spec.extra`."""

    def __init__(self, spec: JobSpec) -> None:
        self.spec = spec

    @cached_property
    def layout(self) -> InstanceLayout:
        """Describe the backend's instances. This is also asked of stored jobs, so it checks nothing."""
        return InstanceLayout()

    @abstractmethod
    def render(self, name: str) -> list[dict[str, Any]]:
        """Describe what `start` would create, with secrets masked. Changes nothing."""

    @abstractmethod
    def start(self, folder: JobFolder, secrets: dict[str, str]) -> None:
        """Start the workers and return without waiting for them. `secrets` are for their environment only.

        If it raises or is cut off, `remove` is called. For another attempt, it is called again after `remove`.
        """

    @abstractmethod
    def inspect(self, folder: JobFolder) -> Observation:
        """Look at the job's instances. Changes nothing."""

    @abstractmethod
    def connect(self, folder: JobFolder) -> Stream:
        """Open a new byte stream to the lead's port, whose reads and writes give up after `SILENCE_S`."""

    @abstractmethod
    def remove(self, folder: JobFolder) -> None:
        """End and remove whatever `start` has made, in whole or in part. May be repeated."""

    @abstractmethod
    def check(self) -> list[Finding]:
        """Tell whether jobs can run here."""

    def replace(self, folder: JobFolder) -> bool:
        """Start only the dead instances again, for a retry. With False, all are removed and started anew."""
        return False

    def revive(self, folder: JobFolder) -> bool:
        """If an ended lead's folder has outlived it, start a worker of this release to hand it over, and say so."""
        return False

    def release(self, folder: JobFolder) -> None:
        """Let go of the instances of a job that has ended in good order."""
        self.remove(folder)

    def prepare(self, folder: JobFolder, secrets: dict[str, str]) -> list[dict[str, str]] | None:
        """Do the work that a warm or session job needs outside its instances, as `start` is not called for it.

        The local backend returns each node's environment variables.
        """
        return None

    def wake(self, is_called_off: Callable[[], bool] = lambda: False) -> None:
        """Start the job's machines if they are off, and wait for them unless `is_called_off`.

        It is called before a new job's `start`, and when the user asks for results, but never for a look at a job.
        """
        return

    def log_in(self) -> bool:
        """Ask the user, who waits for a job, for what a lost login needs.

        Returns whether the job may soon be reached again, although its state says otherwise.
        """
        return False

    def place(self) -> str:
        """Name the engine or cluster that `start` would now use."""
        return self.spec.backend

    def capacity(self) -> Capacity:
        """Count the GPUs of the machine, engine or cluster."""
        return Capacity(self.spec.backend, None, [f"The {self.spec.backend} backend does not count its GPUs."])

    def volumes(self) -> list[dict[str, Any]]:
        """List the volumes that `--data` can mount, each with its `name` first."""
        return []

    def runtimes(self) -> list[Runtime]:
        """List the training runtimes that `--runtime` can name. The default is the SDK's, which changes nothing."""
        return [Runtime("torch-distributed")]

    def discover(self, name: str | None = None) -> list[DiscoveredJob]:
        """Find the user's jobs, whichever machine they were submitted from; and the job `name`, whoever's it is."""
        return []

    def flags_elsewhere(self, folder: JobFolder) -> list[str]:
        """Give the options with which a command on another machine finds the job."""
        return []

    def tidy(self, older_than_s: float) -> bool:
        """Remove the backend's caches that have been unused for that long. Returns whether anything is left."""
        return False

    @cached_property
    def notebook_folder(self) -> Path:
        """The folder that relative paths in the options start from."""
        return Path.cwd()

    @property
    def is_remote(self) -> bool:
        """Whether the workers have folders of their own, so that files must be copied to them."""
        return not self.layout.shares_files

    @property
    def has_storage(self) -> bool:
        """Whether a job's results and checkpoints outlive its instances."""
        return bool(self.spec.storage) or self.layout.is_on_users_disk

    @property
    def hold_s(self) -> float:
        """How long the job's own first instance waits for its results to be fetched."""
        return self.layout.default_hold_s if self.spec.hold is None else self.spec.hold

    def review(self, also_noted: frozenset[str] = frozenset()) -> list[str]:
        """Refuse the options that cannot be honoured. Returns a note on those about placement and images."""
        known = self.honours | _NEED_NO_BACKEND | {option.name for option in self.options}
        ignored = [all_options()[name] for name in self.spec.chosen() if name not in known]
        noted = _ONLY_NOTED | also_noted | self.spec.extra.keys()
        if refused := [option.flag for option in ignored if option.name not in noted]:
            raise OptionError(
                f"The {self.spec.backend} backend does not support {', '.join(refused)}. "
                f"Remove {'them' if refused[1:] else 'it'} from the line or from the config."
            )
        flags = ", ".join(option.flag for option in ignored)
        return [f"The {self.spec.backend} backend ignores {flags}."] if ignored else []
