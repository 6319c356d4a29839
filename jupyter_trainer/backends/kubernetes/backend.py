"""Runs the nodes as the pods of an Indexed Job, with rights in one namespace."""

import base64
import hashlib
import json
import os
import socket
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ... import console
from ...errors import OptionError, TrainerError
from ...jobs.folder import JobFolder, Record
from ...options.spec import names_in
from ...runtime.layout import from_json, load, save
from ...runtime.site import BOOT_SECRET
from ...runtime.wire import Stream
from .. import remote
from ..base import MASK, Backend, Finding, Sighting, Stranger
from ..capacity import Capacity
from . import api as cluster
from . import diagnosis, manifests
from .api import Api, ApiError, Target
from .capacity import Census
from .manifests import Launch, Manifest
from .stream import ForwardStream

_RECORD = "job.json"
_RIGHTS = {
    "jobs": ("create", "get", "list", "delete"),
    "pods": ("list",),
    "pods/portforward": ("get", "create"),
    "secrets": ("create", "get"),
    "services": ("create",),
    "events": ("list",),
}


@dataclass
class _Handle:
    """`kubernetes.json`: where the job is, for as long as it may have anything there."""

    target: dict[str, Any]
    job: str

    @property
    def api(self) -> Api:
        return cluster.connect(Target(**self.target))


class KubernetesBackend(Backend):
    honours = remote.HONOURS | names_in("Placement") | {"namespace", "context", "kubeconfig", "gpu_resource", "storage"}

    def review(self, also_noted: frozenset[str] = frozenset()) -> list[str]:
        if self.spec.kind != "job":
            raise OptionError(f"--kind {self.spec.kind} is not supported. Use --kind job, which needs no operator.")
        return super().review(also_noted)

    def _api(self) -> Api:
        return cluster.connect(cluster.choose(self.spec.kubeconfig, self.spec.context, self.spec.namespace))

    def working_dir(self) -> str:
        return remote.working_dir(self.spec)

    def gpu_advice(self) -> str:
        return "If the cluster's GPU pods need a runtime class, name it with --runtime-class."

    def render(self, name: str) -> list[dict[str, Any]]:
        spec = self.spec
        runtime_class = None if spec.runtime_class == "none" else spec.runtime_class
        launch = Launch(spec, name, "000000", spec.image or remote.DEFAULT_IMAGE, runtime_class)
        secret = manifests.secret(launch, {}) | {"data": dict.fromkeys([BOOT_SECRET, *spec.secret_env], MASK)}
        return [manifests.job(launch), secret, *([manifests.service(launch)] if spec.nodes > 1 else [])]

    def start(self, folder: JobFolder, secrets: dict[str, str]) -> None:
        api, spec = self._api(), self.spec
        launch = Launch(spec, folder.name, folder.record.id, spec.image or remote.DEFAULT_IMAGE, owner=_owner(api))
        launch = self._with_runtime_class(api, launch if spec.image else _with_notebooks_image(api, launch))
        _check_claims(api, launch)
        files = remote.boot_files(folder, secrets) | {_RECORD: json.dumps(asdict(folder.record)).encode()}
        # Someone else's Job may have the plain name.
        for name in (launch.name, launch.unique_name):
            launch = replace(launch, name=name)
            save(_handle_path(folder), _Handle(asdict(api.target), name))
            try:
                made = api.call("POST", "jobs", manifests.job(launch), fieldValidation="Strict")
                break
            except ApiError as error:
                _handle_path(folder).unlink()
                if spec.pod_patch and error.status in (400, 422):
                    raise OptionError(f"{error} Check --pod-patch {spec.pod_patch}.") from None
                if error.status != 409 or name != folder.name:
                    raise
        api.call("POST", "secrets", manifests.owned_by(made, manifests.secret(launch, files)))
        if spec.nodes > 1:
            api.call("POST", "services", manifests.owned_by(made, manifests.service(launch)))

    def _with_runtime_class(self, api: Api, launch: Launch) -> Launch:
        """Where the class `nvidia` exists, a pod without it starts with no GPU."""
        spec = self.spec
        if spec.runtime_class or not (spec.gpus and spec.gpu_resource.startswith("nvidia.com/")):
            return replace(launch, runtime_class=None if spec.runtime_class == "none" else spec.runtime_class)
        with_class = replace(launch, runtime_class="nvidia")
        with suppress(ApiError):
            return with_class if api.find("/apis/node.k8s.io/v1/runtimeclasses/nvidia") else launch
        # Without rights on the cluster, only the dry run of a pod tells. It asks for no GPU, to stay in quota.
        trial = manifests.pod(replace(with_class, spec=replace(spec, gpus=None, nproc=1)))
        trial["metadata"]["generateName"] = "jupyter-trainer-"
        try:
            api.call("POST", "pods", {"apiVersion": "v1", "kind": "Pod", **trial}, dryRun="All")
        except ApiError as error:
            if 'RuntimeClass "nvidia" not found' not in error.detail:
                console.note(
                    f"It is unknown whether GPU pods need --runtime-class nvidia here, so none is set. {error}"
                )
            return launch
        return with_class

    def inspect(self, folder: JobFolder) -> Sighting:
        handle = _handle(folder)
        job = handle and _job(handle, folder)
        if not handle or not job:
            failure = "The job was deleted from the cluster, or another machine has fetched its results. Run it again."
            return Sighting(is_over=True, failure=failure)
        return diagnosis.diagnose(job, _pods(handle, folder), self.spec, partial(_events, handle.api))

    def revive(self, folder: JobFolder) -> bool:
        handle = _handle(folder)
        if not self.spec.storage or not handle or not (job := _job(handle, folder)):
            return False
        handle.api.call("POST", "pods", manifests.owned_by(job, manifests.reader(job, self.spec)))
        return True

    def connect(self, folder: JobFolder) -> Stream:
        handle = _handle(folder)
        lead = handle and diagnosis.lead_of(_pods(handle, folder))
        if not handle or not lead or lead["status"]["phase"] != "Running":
            raise ConnectionError("the job's first pod is not running")
        return ForwardStream(handle.api, lead["metadata"]["name"], remote.PORT)

    def remove(self, folder: JobFolder) -> None:
        if handle := _handle(folder):
            if job := _job(handle, folder):
                options = {"propagationPolicy": "Background", "preconditions": {"uid": job["metadata"]["uid"]}}
                try:
                    handle.api.call("DELETE", f"jobs/{handle.job}", options)
                except ApiError as error:
                    if error.status != 404:
                        raise
            _handle_path(folder).unlink(missing_ok=True)

    def discover(self, name: str | None = None) -> list[Stranger]:
        if not (self.spec.kubeconfig or cluster.default_kubeconfig() or cluster.in_cluster()):
            return []
        api = self._api()
        selector = ",".join(f"{key}={value}" for key, value in manifests.MANAGED.items())
        found = api.call("GET", "jobs", labelSelector=selector, wait_s=3)["items"]
        owner = _owner(api) if found else ""
        return [
            _stranger(api, job["metadata"]["name"], job["metadata"]["labels"][remote.ID_LABEL])
            for job in found
            if (job["metadata"]["labels"].get(manifests.OWNER_LABEL) == owner or job["metadata"]["name"] == name)
            and "deletionTimestamp" not in job["metadata"]
        ]

    def flags_elsewhere(self, folder: JobFolder) -> list[str]:
        """Without the context, whose name is each machine's own."""
        return ["--namespace", handle.target["namespace"]] if (handle := _handle(folder)) else []

    def place(self) -> str:
        return f"{self._api().target} {self.spec.gpu_resource}"

    def capacity(self) -> Capacity:
        return Census(self._api(), self.spec.gpu_resource).take()

    def check(self) -> list[Finding]:
        api = self._api()
        version, namespace = api.call("GET", "/version", wait_s=5)["gitVersion"], api.target.namespace
        lacking = [f"{verb} {kind}" for kind, verbs in _RIGHTS.items() for verb in verbs if not api.may(verb, kind)]
        rights = Finding(f'all rights needed in the namespace "{namespace}"')
        if lacking:
            remedy = "Choose another --namespace, or ask for the Role in the manual."
            rights = Finding(f'in the namespace "{namespace}" you may not {", ".join(lacking)}', remedy)
        return [Finding(f"Kubernetes {version} at {api.target.server}"), rights]


def _owner(api: Api) -> str:
    """A label for the account, which is the same from every machine. Empty before Kubernetes 1.28."""
    try:
        name = api.call("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {})["status"]["userInfo"][
            "username"
        ]
    except ApiError:
        return ""
    return hashlib.sha256(name.encode()).hexdigest()[:16]


def _with_notebooks_image(api: Api, launch: Launch) -> Launch:
    """Kubeflow sets `NB_PREFIX` in its notebook pods, and names their main container after the notebook."""
    if "NB_PREFIX" not in os.environ or not cluster.in_cluster() or api.target.kubeconfig:
        return launch
    namespace = (cluster.SERVICE_ACCOUNT / "namespace").read_text().strip()
    with suppress(ApiError):
        own = api.call(
            "GET", f"/api/v1/namespaces/{namespace}/pods/{os.environ.get('HOSTNAME') or socket.gethostname()}"
        )
        containers, notebook = (own["spec"]["containers"], os.environ["NB_PREFIX"].rstrip("/").rpartition("/")[2])
        image = next((each for each in containers if each["name"] == notebook), containers[0])["image"]
        console.note(f"The job uses this notebook's image, {image}.")
        return replace(
            launch, image=image, pull_secrets=tuple(each["name"] for each in own["spec"].get("imagePullSecrets", ()))
        )
    return launch


def _check_claims(api: Api, launch: Launch) -> None:
    if not (mounts := manifests.claim_mounts(launch.spec)):
        return
    with suppress(ApiError):  # Then the scheduler will tell.
        known = [claim["metadata"]["name"] for claim in api.call("GET", "persistentvolumeclaims")["items"]]
        for mount in mounts:
            if mount.source not in known:
                raise TrainerError(
                    f'There is no claim "{mount.source}" in the namespace "{api.target.namespace}". '
                    f"Give --data or --storage one of: {', '.join(known) or 'none exist yet'}."
                )


def _stranger(api: Api, name: str, job_id: str) -> Stranger:
    def record() -> tuple[Record, bytes] | None:
        if not (secret := api.find(f"secrets/{manifests.unique_name(name, job_id)}")):
            return None
        data = secret["data"]
        return from_json(base64.b64decode(data[_RECORD]), Record), base64.b64decode(data[BOOT_SECRET])

    return Stranger(job_id, record, lambda folder: save(_handle_path(folder), _Handle(asdict(api.target), name)))


def _handle_path(folder: JobFolder) -> Path:
    return folder.path / "kubernetes.json"


def _handle(folder: JobFolder) -> _Handle | None:
    try:
        return load(_handle_path(folder), _Handle)
    except FileNotFoundError:
        return None


def _job(handle: _Handle, folder: JobFolder) -> Manifest | None:
    """None also if another Job has since taken the name."""
    job = handle.api.find(f"jobs/{handle.job}")
    return job if job and job["metadata"].get("labels", {}).get(remote.ID_LABEL) == folder.record.id else None


def _pods(handle: _Handle, folder: JobFolder) -> list[Manifest]:
    return list(handle.api.call("GET", "pods", labelSelector=f"{remote.ID_LABEL}={folder.record.id}")["items"])


def _events(api: Api, about: Manifest) -> list[Manifest]:
    try:
        found = api.call("GET", "events", fieldSelector=f"involvedObject.uid={about['metadata']['uid']}")["items"]
    except ApiError:
        return []
    return sorted(found, key=lambda event: (event.get("lastTimestamp") or "", event["metadata"]["name"]))
