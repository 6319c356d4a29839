"""The objects that make up a holder, where `runtime/worker/holder.py` runs. Nothing here calls the cluster."""

import base64
import io
import json
import zipfile
from dataclasses import asdict

from ...runtime.folder.plan import Plan, Remote
from ...runtime.worker.files.workdir import BOOT_ENV, BOOT_JOB, BOOT_SECRET
from ...runtime.worker.holder_link import DISK_LIMIT
from .. import bundle, remote
from . import manifests
from .kinds import PART_LABEL
from .manifests import HOLDER_LABEL, Launch, Manifest, without_empty

PART = "holder"
_OF_THE_JOBS_POD = ("serviceAccountName", "priorityClassName", "securityContext", "imagePullSecrets")
_OF_THE_JOBS_CONTAINER = ("name", "image", "imagePullPolicy", "securityContext", "terminationMessagePolicy")
_PLATFORM = ("kubernetes.io/os", "kubernetes.io/arch")
"""The node selectors that the image may need. Others, and tolerations, would keep a GPU node from being freed."""
_RESTARTS = 20


def name_for(job_name: str, suffix: str) -> str:
    return f"holder-{job_name[:40].rstrip('-')}-{suffix}"


def objects(launch: Launch, secret: str) -> list[Manifest]:
    """Make the holder's Job, and then the Secret and the Service that it is to own."""
    template = manifests.pod(launch, launch.spec.groups[0], "")
    selector = {HOLDER_LABEL: launch.holder, PART_LABEL: PART}
    labels = _inherited(template["metadata"]["labels"]) | selector
    annotations = _inherited(template["metadata"].get("annotations", {}))
    pod = {"metadata": {"labels": labels, "annotations": annotations}, "spec": _pod(launch, template)}
    metadata = {"name": launch.holder, "labels": labels}
    files = {name: base64.b64encode(data).decode() for name, data in _boot_files(launch, secret).items()}
    body = {"backoffLimit": _RESTARTS, "ttlSecondsAfterFinished": 0, "template": pod}
    headless = {"clusterIP": "None", "selector": selector}
    return [
        {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": body},
        {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": files},
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": headless},
    ]


def _inherited(marks: dict[str, str]) -> dict[str, str]:
    """Take the job's labels or annotations, without those that would make the holder one of its pods, or queue it."""
    return {key: value for key, value in marks.items() if key != remote.ID_LABEL and "kueue.x-k8s.io/" not in key}


def _pod(launch: Launch, template: Manifest) -> Manifest:
    theirs, their_container = template["spec"], manifests.container_of(template)
    resources = manifests.small_resources()
    if launch.spec.disk:
        resources["limits"]["ephemeral-storage"] = remote.size_text(launch.spec.disk)
        resources["requests"]["ephemeral-storage"] = remote.size_text(launch.spec.disk)
    env = {each["name"]: each for each in their_container.get("env", ()) if "value" in each}
    env["NVIDIA_VISIBLE_DEVICES"] = {"value": "void"}
    env[DISK_LIMIT] = {"valueFrom": {"resourceFieldRef": {"resource": "limits.ephemeral-storage"}}}
    container = {key: their_container.get(key) for key in _OF_THE_JOBS_CONTAINER} | {
        "command": list(map(manifests.literal, remote.IN_CONTAINER.agent_command(0, launch.holder))),
        "env": [{"name": name} | each for name, each in env.items()],
        "resources": resources,
        "volumeMounts": [{"name": "boot", "mountPath": remote.BOOT}, {"name": "run", "mountPath": remote.SCRATCH}],
    }
    body = {key: theirs.get(key) for key in _OF_THE_JOBS_POD} | {
        "restartPolicy": "OnFailure",  # Its files outlast a restart of the container.
        "nodeSelector": {key: value for key, value in theirs.get("nodeSelector", {}).items() if key in _PLATFORM},
        "containers": [without_empty(container)],
        "volumes": [{"name": "boot", "secret": {"secretName": launch.holder}}, {"name": "run", "emptyDir": {}}],
    }
    return without_empty(body) | {"automountServiceAccountToken": False, "enableServiceLinks": False}


def _boot_files(launch: Launch, secret: str) -> dict[str, bytes]:
    hold = Remote(hold_s=manifests.holders_hold_s(launch.spec))
    plan = Plan(launch.holder, is_holder=True, remote=asdict(hold))
    with zipfile.ZipFile(job := io.BytesIO(), "w") as archive:
        archive.writestr("plan.json", json.dumps(asdict(plan)))
    return {"runtime.zip": bundle.zipped(), BOOT_JOB: job.getvalue(), BOOT_SECRET: secret.encode(), BOOT_ENV: b"{}"}
