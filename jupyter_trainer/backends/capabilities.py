"""What a backend may be able to do besides its six methods. Having the methods is enough; nothing is inherited."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from ..jobs.folder import JobFolder, Record
from ..runtime.protocol.wire import Stream
from .base import Backend
from .capacity import Capacity


@runtime_checkable
class ReplacesInstances(Protocol):
    def replace(self, folder: JobFolder) -> bool:
        """Start only the dead instances again, for a retry. With False, all are removed and started anew."""


@runtime_checkable
class Revives(Protocol):
    def revive(self, folder: JobFolder) -> bool:
        """If an ended lead's folder has outlived it, start an agent that hands it over, and return True."""


@runtime_checkable
class Releases(Protocol):
    def release(self, folder: JobFolder) -> None:
        """Called in place of `remove` when the job has ended in good order, so its instances are fit for another."""


@runtime_checkable
class Introduces(Protocol):
    def introduce(self, folder: JobFolder, other: JobFolder) -> str | None:
        """Let the job reach the lead of `other`. Returns its host name there, unless its own address will do."""


@dataclass(frozen=True)
class DiscoveredJob:
    id: str
    record: Callable[[], tuple[Record, bytes] | None]
    """Fetches its record and its secret, if they are there."""
    note_in: Callable[[JobFolder], None]
    """Writes what the backend needs to find it again."""


@runtime_checkable
class IsConfigured(Protocol):
    def is_configured(self) -> bool:
        """Tell, without asking it, whether this machine knows a place to look. The sidebar then shows its GPUs."""


@runtime_checkable
class Discovers(IsConfigured, Protocol):
    def discover(self, name: str | None = None) -> list[DiscoveredJob]:
        """Find the user's jobs, whichever machine they were submitted from; and the job `name`, whoever's it is."""


@runtime_checkable
class LabelsInstances(Protocol):
    def labelled_jobs(self, mark: str) -> set[str]:
        """Find the ids of the jobs whose instances `start` has labelled with that `orphans.home_mark`."""

    def remove_labelled(self, job_id: str) -> None:
        """Remove the instances of a job that has no folder."""


@runtime_checkable
class Tidies(Protocol):
    def tidy(self, older_than_s: float) -> bool:
        """Remove the caches of its place that have been unused for that long. Returns whether anything is left."""


@runtime_checkable
class Prepares(Protocol):
    def prepare(self, folder: JobFolder, secrets: dict[str, str]) -> list[dict[str, str]] | None:
        """Do for a job in warm instances or a session what `start` does for others, and an instance cannot.

        The local backend returns each node's environment variables.
        """


@runtime_checkable
class StartsSweeps(Protocol):
    def start_sweep(self, folders: list[JobFolder], name: str, secrets: dict[str, str]) -> None:
        """Start all trials as one, of which `--max-parallel` run at a time. `start` is still called for each."""


@runtime_checkable
class IsReachedElsewhere(Protocol):
    def flags_elsewhere(self, folder: JobFolder) -> list[str]:
        """Give the options with which a command on another machine finds the job."""


@runtime_checkable
class ReachesPods(Protocol):
    def find_pod(self, name: str) -> list[str]:
        """Check that a pod that is not ours can be reached. Returns the options that find it again."""

    def connect_to_pod(self, name: str, port: int) -> Stream:
        """Open a stream to a port of that pod, which may be silent for any time."""


@runtime_checkable
class HasVolumes(Protocol):
    def volumes(self) -> list[dict[str, Any]]:
        """List those that `--data` can mount, each with its `name` first."""


@dataclass(frozen=True)
class Runtime:
    """A training runtime, as the Kubeflow SDK's `train(runtime=...)` takes it."""

    name: str
    kind: str = "ClusterTrainingRuntime"


@runtime_checkable
class HasRuntimes(Protocol):
    def runtimes(self) -> list[Runtime]:
        """List those that `--runtime` can name."""


@runtime_checkable
class HasPlaces(Protocol):
    def place(self) -> str:
        """Name the engine or cluster that `start` would now use."""


@runtime_checkable
class CountsGpus(Protocol):
    def capacity(self) -> Capacity:
        """Count the GPUs of its place, now."""


def place_of(backend: Backend) -> str:
    return backend.place() if isinstance(backend, HasPlaces) else backend.spec.backend


def prepare(backend: Backend, folder: JobFolder, secrets: dict[str, str]) -> list[dict[str, str]] | None:
    return backend.prepare(folder, secrets) if isinstance(backend, Prepares) else None


def capacity_of(backend: Backend) -> Capacity:
    if isinstance(backend, CountsGpus):
        return backend.capacity()
    return Capacity(backend.spec.backend, None, [f"The {backend.spec.backend} backend does not count its GPUs."])
