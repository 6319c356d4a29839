"""Asks the cluster what a job's objects must look like there, before any is made."""

import hashlib
import os
import socket
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ... import console
from ...errors import TrainerError
from ...options.spec import JobSpec
from .. import remote
from . import api as cluster
from . import kueue, manifests, runtimes, security
from .api import Api, ApiError
from .kinds import KINDS, SHAPES, Kind, TrainJob
from .manifests import Launch

_lacking_handler: set[str] = set()


def launch_on(api: Api, spec: JobSpec, name: str, job_id: str, notebook_folder: Path) -> Launch:
    kind = KINDS[spec.kind]
    _check_kind(api, kind)
    launch = Launch(spec, name, job_id, remote.DEFAULT_IMAGE, owner=owner(api), notebook_folder=notebook_folder)
    if len(name) > kind.longest_name:
        launch = replace(launch, name=launch.short_name)
    if not (spec.runtime or all(group.image for group in spec.groups)):
        launch = _with_notebooks_image(api, launch)
    launch = _with_runtime_class(api, security.adapted(api, launch))
    if spec.queue:
        launch = replace(launch, kueue=kueue.locate(api, spec.queue))
    _check_claims(api, launch)
    return _as_trainjob(api, launch, kind) if isinstance(kind, TrainJob) else launch


def _check_kind(api: Api, kind: Kind) -> None:
    """Refuse a kind that the cluster does not serve. Discovery tells that to every account."""
    served = kind.operator and api.find(f"/apis/{kind.api_version}")
    if kind.operator and not (served and any(each["name"] == kind.plural for each in served["resources"])):
        raise TrainerError(
            f"This cluster has no {kind.title}s: they need {kind.operator}, with its CRD. "
            "Use --kind job, which needs nothing installed."
        )


def _as_trainjob(api: Api, launch: Launch, kind: TrainJob) -> Launch:
    runtime = runtimes.find(api, launch.spec.runtime or kind.default_runtime)
    tolerations = tuple(runtimes.node_pod(runtime).get("tolerations", ()))
    launch = _with_shape(api, replace(launch, runtime_kind=runtime["kind"], runtime_tolerations=tolerations), kind)
    kind.review_launch(launch)
    if launch.runtime_class:
        console.warn(
            f"This cluster has the runtime class {launch.runtime_class}, which a TrainJob cannot set. "
            "Unless its training runtime does, the pods may start without their GPUs; --kind job sets it."
        )
    return launch


def _with_shape(api: Api, launch: Launch, kind: TrainJob) -> Launch:
    """Find the cluster's TrainJob schema by dry runs. All have one API version, and only warn of another's fields."""
    for shape in SHAPES:
        (trial,) = kind.objects(replace(launch, shape=shape, name=launch.short_name))
        try:
            api.call("POST", kind.plural, trial, dryRun="All", fieldValidation="Strict")
        except ApiError as error:
            if "unknown field" not in error.detail:
                raise
        else:
            return replace(launch, shape=shape)
    raise TrainerError("This cluster's TrainJobs have a shape that this release does not know. Use --kind job.")


def note_lacking_handler(api: Api) -> None:
    """Choose no runtime class on this cluster, for as long as this process lives."""
    _lacking_handler.add(api.target.server)


def _with_runtime_class(api: Api, launch: Launch) -> Launch:
    """Choose the runtime class. Where the class `nvidia` exists, a pod without it starts with no GPU."""
    spec = launch.spec
    is_needless = api.target.server in _lacking_handler or not (
        spec.gpus and spec.gpu_resource.startswith("nvidia.com/")
    )
    if spec.runtime_class or is_needless:
        return replace(launch, runtime_class=spec.named_runtime_class)
    with_class = replace(launch, runtime_class="nvidia")
    with suppress(ApiError):  # Most accounts may not ask.
        return with_class if api.find("/apis/node.k8s.io/v1/runtimeclasses/nvidia") else launch
    # Without rights on the cluster, only the dry run of a pod tells. It asks for no GPU, to stay in quota.
    trial = manifests.pod(
        replace(with_class, spec=replace(spec, runtime_class="nvidia")), replace(spec.groups[0], gpus=0), ""
    )
    trial["metadata"]["generateName"] = "jupyter-trainer-"
    try:
        api.call("POST", "pods", {"apiVersion": "v1", "kind": "Pod", **trial}, dryRun="All")
    except ApiError as error:
        if 'RuntimeClass "nvidia" not found' not in error.detail:
            console.note(f"It is unknown whether GPU pods need --runtime-class nvidia here, so none is set. {error}")
        return launch
    return with_class


def owner(api: Api) -> str:
    """A label for the account, which is the same from every machine. Empty before Kubernetes 1.28."""
    try:
        review = api.call("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {})
    except ApiError:
        return ""
    return hashlib.sha256(review["status"]["userInfo"]["username"].encode()).hexdigest()[:16]


def _with_notebooks_image(api: Api, launch: Launch) -> Launch:
    """Use a Kubeflow notebook's own image. Its pod has `NB_PREFIX`, and a main container named after the notebook."""
    if "NB_PREFIX" not in os.environ or not cluster.in_cluster() or api.target.kubeconfig:
        return launch
    namespace = (cluster.SERVICE_ACCOUNT / "namespace").read_text().strip()
    with suppress(ApiError):  # Without the right to get pods, the default image is used.
        own = api.call(
            "GET", f"/api/v1/namespaces/{namespace}/pods/{os.environ.get('HOSTNAME') or socket.gethostname()}"
        )
        containers, notebook = own["spec"]["containers"], os.environ["NB_PREFIX"].rstrip("/").rpartition("/")[2]
        image = next((each for each in containers if each["name"] == notebook), containers[0])["image"]
        console.note(f"The job uses this notebook's image, {image}.")
        pull_secrets = tuple(each["name"] for each in own["spec"].get("imagePullSecrets", ()))
        # The image's user is not root, and can write to a new volume only through this group.
        fs_group = own["spec"].get("securityContext", {}).get("fsGroup")
        return replace(launch, image=image, pull_secrets=pull_secrets, fs_group=fs_group)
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
