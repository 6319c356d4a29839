"""Starts, finds and removes the *holder*: the pod without GPUs in which a GPU job's results wait.

It is a Job of its own, as an account need not be allowed to create pods.
"""

import base64
import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import lru_cache

from ... import console
from ...errors import TrainerError
from ...runtime.folder.layout import from_fields
from ...runtime.protocol import messages, network
from ...runtime.worker.files.workdir import BOOT_SECRET
from ...runtime.worker.holder_link import BOOT_HOLDER, HolderLink
from .. import remote
from . import diagnosis, holder_manifests
from .api import Api, ApiError
from .kinds import PART_LABEL, Kind
from .manifests import HOLDER_LABEL, Launch, Manifest, owned_by
from .stream import ForwardStream

_ADMISSION_S, _LOOK_S = 1.5, 0.05


@dataclass
class Holder:
    name: str
    secret: str

    def boot_files(self, launch: Launch) -> dict[str, bytes]:
        """Give the file that tells the job's first worker of this holder."""
        link = HolderLink(self.name, remote.PORT, self.secret, launch.id, launch.spec.disk or 0)
        return {BOOT_HOLDER: json.dumps(asdict(link)).encode()}


def start(api: Api, holder: Holder, launch: Launch, made: Manifest, has_pods: Callable[[], bool]) -> None:
    """Start a holder for the job `made`, which is on its way already. If the cluster refuses that, say so."""
    try:
        if not launch.spec.queue:
            _await(has_pods)  # Where a quota has room for only one of them, the job is to have it.
        job, *companions = holder_manifests.objects(launch, holder.secret)
        job = api.call("POST", "jobs", owned_by(made, job))
        for manifest in companions:
            api.call("POST", f"{manifest['kind'].lower()}s", owned_by(job, manifest))
        _await(lambda: bool(_pods(api, holder.name) or _refusal(api, job)))
        why = "" if _pods(api, holder.name) else _refusal(api, job)
    except TrainerError as error:
        why = str(error)
    if why:
        with suppress(TrainerError):  # It goes with the job.
            _delete(api, holder.name)
        _say_that_it_has_none(why)


def _await(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _ADMISSION_S
    while not condition() and time.monotonic() < deadline:
        time.sleep(_LOOK_S)


def _refusal(api: Api, job: Manifest) -> str:
    """Say why the holder's pod is not created, if the cluster has told."""
    if job["spec"].get("suspend"):
        return "the cluster has put it in a queue"
    events = api.items("events", fieldSelector=f"involvedObject.uid={job['metadata']['uid']}")
    return next(iter(diagnosis.refusals(list(events))), "").rpartition("forbidden: ")[2]


def _say_that_it_has_none(why: str) -> None:
    console.note(
        f"No small pod can be started for the results to wait in ({why.rstrip('.')}). So if no kernel fetches them, "
        "the first pod keeps them, and its GPUs, for --hold, 12 hours by default. --storage CLAIM frees the GPUs."
    )


def give_way(api: Api, name: str) -> None:
    """Remove the holder of a job that waits for room in a quota."""
    with suppress(ApiError):  # The account cannot have made one.
        if api.find(f"jobs/{name}"):
            _delete(api, name)
            _say_that_it_has_none("the job needs its room in the quota")


def remove_if_unused(api: Api, name: str, kind: Kind) -> None:
    """Remove a holder that no job of that kind names any more."""
    users = api.items(kind.plural, labelSelector=f"{HOLDER_LABEL}={name},!{PART_LABEL}")
    if all("deletionTimestamp" in job["metadata"] for job in users):
        _delete(api, name)


def _delete(api: Api, name: str) -> None:
    try:
        api.call("DELETE", f"jobs/{name}", {"propagationPolicy": "Background"})
    except ApiError as error:
        if error.status not in (403, 404):  # An account that is limited to an operator's kinds has made none.
            raise


def _pods(api: Api, name: str) -> list[Manifest]:
    return list(api.items("pods", labelSelector=f"{HOLDER_LABEL}={name},{PART_LABEL}={holder_manifests.PART}"))


@lru_cache(maxsize=64)
def _secret(api: Api, name: str) -> str:
    return base64.b64decode(api.call("GET", f"secrets/{name}")["data"][BOOT_SECRET]).decode()


def locate(api: Api, name: str, job_id: str) -> tuple[str, messages.Location] | None:
    """Ask a holder for a job's results. Returns its pod and their place, or None if it does not have them.

    Raises `OSError` if it may have them and does not answer.
    """
    for pod in _pods(api, name):
        if pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"]:
            key, pod_name = _secret(api, name).encode(), pod["metadata"]["name"]
            with network.connection_over(ForwardStream(api, pod_name, remote.PORT), key) as connection:
                channel = connection.open()
                channel.send(messages.Locate(job_id).encode())
                if (place := from_fields(channel.receive()[0], messages.Location)).port:
                    return pod_name, place
    return None
