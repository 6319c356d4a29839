"""Records where a job is on a cluster, and finds its object and its pods there."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...jobs.folder import JobFolder
from ...runtime.folder.layout import load_if_there, save
from .. import remote
from . import manifests, poll
from .api import Api, Target, connect
from .kinds import KINDS
from .manifests import Manifest


@dataclass
class Handle:
    """The content of `kubernetes.json`, which exists for as long as the job may have anything on the cluster."""

    target: dict[str, Any]
    job: str
    kueue: str = ""
    holder: str = ""
    is_revived: bool = False
    """For a pool or a session: whether its holder now stands in for its first pod."""

    @staticmethod
    def path_in(folder: JobFolder) -> Path:
        return folder.path / "kubernetes.json"

    @staticmethod
    def of(folder: JobFolder) -> "Handle | None":
        return load_if_there(Handle.path_in(folder), Handle)

    def save_in(self, folder: JobFolder) -> None:
        save(self.path_in(folder), self)

    @property
    def api(self) -> Api:
        return connect(Target(**self.target))

    def secret_name(self, job_id: str) -> str:
        return manifests.unique_name(self.job, job_id)

    def current_job(self, folder: JobFolder) -> Manifest | None:
        """Fetch the job's object. Returns None if it is gone, or another has since taken its name."""
        job = self.api.find(f"{KINDS[folder.spec.kind].plural}/{self.job}")
        return job if job and job["metadata"].get("labels", {}).get(remote.ID_LABEL) == folder.record.id else None

    def polled_job(self, folder: JobFolder) -> Manifest | None:
        """Find the job's object in the namespace's shared poll, which may be a moment old."""
        job_id, plural = folder.record.id, KINDS[folder.spec.kind].plural
        found = poll.of(self.api).labelled(plural, f"{remote.ID_LABEL}={job_id}", job_id)
        return next((each for each in found if each["metadata"]["name"] == self.job), None)

    def current_pods(self, folder: JobFolder) -> list[Manifest]:
        return self._pods(folder, lambda selector: self.api.items("pods", labelSelector=selector))

    def polled_pods(self, folder: JobFolder) -> list[Manifest]:
        return self._pods(folder, lambda selector: poll.of(self.api).labelled("pods", selector, folder.record.id))

    def _pods(self, folder: JobFolder, select: Callable[[str], Iterable[Manifest]]) -> list[Manifest]:
        """Pick the job's pods by their Secret, since those of an earlier job of the name may still be leaving."""
        job_id = folder.record.id
        selectors = {KINDS[folder.spec.kind].selector(self.job, job_id)}
        if folder.spec.storage:  # For the pod that reads it.
            selectors.add(f"{remote.ID_LABEL}={job_id}")
        pods = {pod["metadata"]["uid"]: pod for selector in selectors for pod in select(selector)}
        secret = self.secret_name(job_id)
        return [
            pod
            for pod in pods.values()
            if any(volume.get("secret", {}).get("secretName") == secret for volume in pod["spec"].get("volumes", ()))
        ]
