"""The features that only some backends have. Having the methods is enough; nothing is inherited."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from ..jobs.folder import JobFolder, Record
from ..runtime.folder.plan import Plan
from ..runtime.protocol.wire import Stream

if TYPE_CHECKING:
    from .base import Finding


@runtime_checkable
class Introduces(Protocol):
    def introduce(self, folder: JobFolder, other: JobFolder) -> str | None:
        """Let a sweep's lane reach its dealer, `other`. Returns its host name there, unless its own address will do."""


@dataclass(frozen=True)
class DiscoveredJob:
    id: str
    record: Callable[[], tuple[Record, bytes] | None]
    """This fetches the job's record and secret, if they are there."""
    note_in: Callable[[JobFolder], None]
    """This writes into a new job folder what the backend needs to find the job again."""


@runtime_checkable
class ChecksPackages(Protocol):
    def check_packages(self, plan: Plan) -> list["Finding"]:
        """Tell `doctor` what that plan would install, on each machine that can be asked ahead."""


@runtime_checkable
class InstallsAhead(Protocol):
    def install_ahead(self, folder: JobFolder, secrets: dict[str, str]) -> None:
        """Install the job's packages before a session or a warm worker starts for it, as they decide its Python."""


@runtime_checkable
class IsConfigured(Protocol):
    def is_configured(self) -> bool:
        """Tell, without any request, whether a cluster or host is set up here. The sidebar then shows its GPUs."""


@runtime_checkable
class LabelsInstances(Protocol):
    def labelled_jobs(self, mark: str) -> set[str]:
        """Find the ids of the jobs whose instances `start` has labelled with that `orphans.home_mark`."""

    def remove_labelled(self, job_id: str) -> None:
        """Remove the instances of a job that has no folder."""


@runtime_checkable
class StartsSweeps(Protocol):
    def start_sweep(self, folders: list[JobFolder], name: str, secrets: dict[str, str]) -> None:
        """Start all trials as one, of which `--max-parallel` run at a time."""


@dataclass(frozen=True)
class Place:
    """Some of the machines that a job's options name, which are enough for one job."""

    options: dict[str, list[str]]
    """The options that name only those."""
    room: int
    """How many such jobs fit there now."""


@runtime_checkable
class HasPlaces(Protocol):
    def places(self) -> list[Place]:
        """Find the places that answer, those with the most room first. Raises `TrainerError` if there is none."""


@runtime_checkable
class ReachesPods(Protocol):
    def place(self) -> str:
        """Name the cluster and the namespace in which pods are now looked for."""

    def find_pod(self, name: str) -> list[str]:
        """Check that a pod that is not ours can be reached. Returns the options that find it again."""

    def connect_to_pod(self, name: str, port: int) -> Stream:
        """Open a stream to a port of that pod, which may be silent for any time."""


@dataclass(frozen=True)
class Runtime:
    """A training runtime, as the Kubeflow SDK's `train(runtime=...)` takes it."""

    name: str
    kind: str = "ClusterTrainingRuntime"
