"""Builds the Kubernetes objects that make up a job. Nothing here calls the cluster."""

import base64
import copy
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from ...errors import OptionError
from ...options.spec import Group, JobSpec
from ...options.textfile import read_text
from .. import remote
from ..instance_layout import InstanceLayout

Manifest = dict[str, Any]

IN_POD = InstanceLayout(node_variable="JOB_COMPLETION_INDEX")
CONTAINER = "trainer"
MANAGED = {"app.kubernetes.io/managed-by": "jupyter-trainer"}
OWNER_LABEL, READER_LABEL = "jupyter-trainer/owner", "jupyter-trainer/reader"
HOLDER_LABEL = "jupyter-trainer/holder"
"""This label has the holder's name, on that holder's objects and on those of the jobs that use it."""
WEEK_S = 7 * 86400
FIRST_NODE = "jupyter-trainer/first-node"
"""A pod's node is the value of this annotation plus the pod's index."""
_NO_EVICTION = {"karpenter.sh/do-not-disrupt": "true", "cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
"""Without these annotations, an autoscaler takes a running pod away to pack its nodes."""
_CONTAINERS = (CONTAINER, "node", "tensorflow", "pytorch")
_TOLERATION = re.compile(r"([\w./-]+)(?:=([\w.-]*))?(?::(NoSchedule|PreferNoSchedule|NoExecute))?(?:,(Equal|Exists))?")


@dataclass(frozen=True)
class Launch:
    """All that a job's manifests are made from: its options, and what the cluster has told about itself."""

    spec: JobSpec
    name: str
    id: str
    image: str
    """The image for each role that has none in the options."""
    runtime_class: str | None = None
    owner: str = ""
    home: str = ""
    pull_secrets: tuple[str, ...] = ()
    shape: str = "2.2"
    runtime_kind: str = "ClusterTrainingRuntime"
    runtime_tolerations: tuple[Manifest, ...] = ()
    """`shape`, `runtime_kind` and `runtime_tolerations` matter only to a TrainJob."""
    is_restricted: bool = False
    """Whether the pods must pass the `restricted` security level."""
    user: int | None = None
    fs_group: int | None = None
    kueue: str = ""
    """The API path of Kueue's objects, for a job with a queue."""
    holder: str = ""
    """The name of the Job in whose pod the results are to wait."""
    program: tuple[str, ...] = ()
    """The command that an export runs in place of the worker."""
    notebook_folder: Path = field(default_factory=Path.cwd)

    @property
    def working_dir(self) -> str:
        return remote.working_dir(self.spec, self.notebook_folder)

    @property
    def short_name(self) -> str:
        """A unique name that leaves room for the suffixes that operators add."""
        return f"{self.name[:39].rstrip('-')}-{self.id[:6]}"

    @property
    def unique_name(self) -> str:
        """Name the Service and the Secret, whose plain names the user may need."""
        return unique_name(self.name, self.id)

    @property
    def labels(self) -> dict[str, str]:
        ours = {} if self.program else {**MANAGED, OWNER_LABEL: self.owner, remote.HOME_LABEL: self.home}
        return {**self.spec.label, **ours, **without_empty({HOLDER_LABEL: self.holder}), remote.ID_LABEL: self.id}


def holders_hold_s(spec: JobSpec) -> float:
    """Tell how long results wait in a holder."""
    return WEEK_S if spec.hold is None else spec.hold


def unique_name(name: str, job_id: str) -> str:
    return f"{name[:52]}-{job_id[:6]}"


def pod(launch: Launch, group: Group, lead_host: str) -> Manifest:
    """The template for the pods of one role."""
    spec = launch.spec
    volumes = _volumes(launch)
    amounts = without_empty(
        {
            "cpu": spec.cpu and f"{max(1, round(spec.cpu * 1000))}m",
            "memory": remote.size_text(spec.memory),
            "ephemeral-storage": remote.size_text(spec.disk),
        }
    )
    amounts |= {spec.gpu_resource: str(group.gpus)} if group.gpus else {}
    container = {
        "name": CONTAINER,
        "image": group.image or launch.image,
        "imagePullPolicy": spec.image_pull_policy,
        "command": _command(launch.id, spec, group.first, lead_host, is_restarted=spec.kind == "trainjob"),
        "env": [{"name": key, "value": literal(value)} for key, value in remote.environment(spec, group).items()],
        "resources": amounts and {"requests": amounts, "limits": dict(amounts)},
        "volumeMounts": [mount for mount, _ in volumes],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    security = without_empty({"runAsUser": launch.user, "fsGroup": launch.fs_group})
    if launch.fs_group is not None:
        security["fsGroupChangePolicy"] = "OnRootMismatch"  # Otherwise each start goes through all files of a claim.
    if launch.is_restricted:
        security |= {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
        container["securityContext"] = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    if launch.program:
        container |= {"command": list(map(literal, launch.program)), "env": _exports_env(launch, group, lead_host)}
    gpu_taint = [{"key": spec.gpu_resource, "operator": "Exists", "effect": "NoSchedule"}] if group.gpus else []
    body = {
        "restartPolicy": "Never",
        "runtimeClassName": launch.runtime_class if group.gpus or spec.runtime_class else None,
        "serviceAccountName": spec.service_account,
        "priorityClassName": spec.priority,
        "securityContext": security,
        "nodeSelector": dict(spec.selector),
        "tolerations": gpu_taint + [_toleration(text) for text in spec.toleration],
        "imagePullSecrets": [{"name": name} for name in dict.fromkeys(spec.image_pull_secret + launch.pull_secrets)],
        "containers": [without_empty(container)],
        "volumes": list({volume["name"]: volume for _, volume in volumes}.values()),
    }
    # An Istio sidecar would break the ranks' rendezvous, and keep the pod from ending.
    labels = {"sidecar.istio.io/inject": "false"} | launch.labels
    metadata = {
        "labels": labels,
        "annotations": {**_NO_EVICTION, **spec.annotation, **({FIRST_NODE: str(group.first)} if group.first else {})},
    }
    template = {"metadata": without_empty(metadata), "spec": without_empty(body) | {"enableServiceLinks": False}}
    if spec.pod_patch:
        template = _merge(template, _read_patch(spec.pod_patch, launch.notebook_folder))
    return template


def disposable_mounts(launch: Launch) -> tuple[str, ...]:
    """List the mount points whose files end with the pod: the root, and our volumes that the patch leaves empty."""
    template = pod(launch, launch.spec.groups[0], "")
    empty = {each["name"] for each in template["spec"].get("volumes", ()) if each.keys() == {"name", "emptyDir"}}
    mounts = container_of(template).get("volumeMounts", ())
    return ("/", *(each["mountPath"] for each in mounts if each["name"] in empty & {"trainer-work", "trainer-run"}))


def _exports_env(launch: Launch, group: Group, lead_host: str) -> list[Manifest]:
    """Build the variables that an export's launcher reads. Secret ones come from a Secret that the user makes."""
    spec = launch.spec
    place = {"NODES": spec.size, "FIRST_NODE": group.first, "SCRATCH": remote.SCRATCH, "FOLDER": launch.working_dir}
    place |= {"LEAD": lead_host} if spec.size > 1 else {}
    values = remote.environment(spec, group) | {f"JOB_{key}": str(value) for key, value in place.items()}
    return [
        *({"name": key, "value": literal(value)} for key, value in values.items()),
        *({"name": key, "valueFrom": {"secretKeyRef": {"name": "trainer-env", "key": key}}} for key in spec.secret_env),
    ]


def container_of(pod: Manifest) -> Manifest:
    """Find the worker's container, for which each operator has its own name."""
    found: Manifest = next(each for name in _CONTAINERS for each in pod["spec"]["containers"] if each["name"] == name)
    return found


def _command(job_id: str, spec: JobSpec, node: int, lead_host: str, **manner: bool) -> list[str]:
    """Build a pod's command. `node` is that of the pod with index 0. A pod that reads the storage is always node 0."""
    layout = remote.IN_CONTAINER if manner.get("revisit") else IN_POD
    storage = f"{remote.STORAGE}/jupyter-trainer-{job_id}" if spec.storage else None
    image = spec.group_of(node).image or spec.runtime or remote.DEFAULT_IMAGE
    return [literal(word) for word in layout.agent_command(node, lead_host, storage, image=image, **manner)]


def literal(text: str) -> str:
    """Escape dollar signs, as Kubernetes would fill in `$(NAME)`."""
    return text.replace("$", "$$")


def _volumes(launch: Launch) -> list[tuple[Manifest, Manifest]]:
    spec = launch.spec
    own: dict[str, tuple[str, Manifest]] = {
        "boot": (remote.BOOT, {"secret": {"secretName": launch.unique_name}}),
        "run": (remote.SCRATCH, {"emptyDir": {}}),
        "shm": ("/dev/shm", {"emptyDir": without_empty({"medium": "Memory", "sizeLimit": remote.size_text(spec.shm)})}),
    }
    if not spec.working_dir and not launch.working_dir.startswith(remote.SCRATCH):
        own["work"] = (_work_volume_path(launch), {"emptyDir": {}})
    found = [
        ({"name": f"trainer-{name}", "mountPath": path}, {"name": f"trainer-{name}", **source})
        for name, (path, source) in own.items()
    ]
    claims = claim_mounts(spec)
    for mount in claims:
        # A claim that is listed twice keeps a pod from starting.
        name = f"claim-{[each.source for each in claims].index(mount.source)}"
        volume = {"name": name, "persistentVolumeClaim": {"claimName": mount.source}}
        found.append((without_empty({"name": name, "mountPath": mount.path, "readOnly": mount.read_only}), volume))
    return found


def _work_volume_path(launch: Launch) -> str:
    """Take the project's folder, unless the image or the pod patch may have something of its own there."""
    spec, work = launch.spec, PurePosixPath(launch.working_dir)
    root = PurePosixPath(spec.root or work)
    if len(root.parts) <= 2 or root not in work.parents:
        return str(work)
    patch = json.dumps(_read_patch(spec.pod_patch, launch.notebook_folder)) if spec.pod_patch else ""
    patched = [PurePosixPath(path) for path in re.findall(r'"mountPath": "([^"]*)"', patch)]
    return str(work if any(work.is_relative_to(path) and path.is_relative_to(root) for path in patched) else root)


def claim_mounts(spec: JobSpec) -> list[remote.Mount]:
    mounts = remote.mounts(spec) + ([remote.Mount(spec.storage, remote.STORAGE, False)] if spec.storage else [])
    for mount in mounts:
        if not re.fullmatch(r"[a-z0-9]([-.a-z0-9]*[a-z0-9])?", mount.source):
            raise OptionError(
                f'"{mount.source}" is not the name of a claim, which is all that a pod can mount. '
                "To send a folder, use --include."
            )
    return mounts


def _toleration(text: str) -> Manifest:
    if text == "all":
        return {"operator": "Exists"}
    if not (match := _TOLERATION.fullmatch(text)):
        raise OptionError(f"--toleration {text!r} needs KEY[=VALUE][:EFFECT], such as dedicated=ml:NoSchedule, or all.")
    key, value, effect, operator = match.groups()
    operator = operator or ("Equal" if value else "Exists")
    return without_empty({"key": key, "operator": operator, "value": operator == "Equal" and value, "effect": effect})


def _read_patch(file: str, folder: Path) -> Manifest:
    """Read a `--pod-patch` file, which has a pod template or only its `spec`."""
    import yaml

    try:
        patch = yaml.safe_load(read_text(folder / os.path.expanduser(file)))
    except yaml.YAMLError as error:
        raise OptionError(f"--pod-patch {file} is not valid YAML: {' '.join(str(error).split())}") from None
    patch = json.loads(json.dumps(patch, default=str))  # YAML has dates, and JSON does not.
    if not isinstance(patch, dict):
        raise OptionError(f"--pod-patch {file} must hold part of a pod, such as `spec: {{hostIPC: false}}`.")
    if not patch.keys() & {"spec", "metadata"}:
        return {"spec": patch}
    return {key: value for key, value in patch.items() if key not in ("apiVersion", "kind")}


def _merge(base: Any, patch: Any, key: str = "") -> Any:
    """Merge as kubectl's strategic merge does: null removes, list items match by name, and other items are added."""
    if isinstance(base, dict) and isinstance(patch, dict):
        merged = base | {name: _merge(base.get(name), value, name) for name, value in patch.items()}
        return {name: value for name, value in merged.items() if value is not None}
    if not (
        isinstance(base, list) and isinstance(patch, list) and all(isinstance(item, dict) for item in base + patch)
    ):
        return patch
    items, identity = list(base), "mountPath" if key == "volumeMounts" else "name"
    for item in patch:
        name = item.get(identity, CONTAINER if key == "containers" else None)
        at = next((i for i, each in enumerate(items) if name and each.get(identity) == name), None)
        if at is None:
            items.append(item)
        else:
            items[at] = _merge(items[at], item)
    return items


def service(launch: Launch) -> Manifest:
    """Build the headless Service that gives each pod a DNS name."""
    body = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {remote.ID_LABEL: launch.id}}
    return _companion(launch, "Service") | {"spec": body}


def secret(launch: Launch, files: dict[str, bytes]) -> Manifest:
    return _companion(launch, "Secret") | {
        "data": {name: base64.b64encode(data).decode() for name, data in files.items()}
    }


def _companion(launch: Launch, kind: str) -> Manifest:
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": launch.unique_name, "labels": launch.labels}}


def reader(made: Manifest, template: Manifest, spec: JobSpec) -> Manifest:
    """A small pod that hands over what `made` has left on its `--storage`. `template` is that of its first pod."""
    name, job_id = made["metadata"]["name"], made["metadata"]["labels"][remote.ID_LABEL]
    container = copy.deepcopy(container_of(template))
    container["command"] = _command(job_id, spec, 0, "", revisit=True)
    container["resources"] = small_resources()
    # Kueue lifts its gates only from the pods of the job that it has admitted.
    left_out = ("subdomain", "initContainers", "schedulingGates")
    body = {key: value for key, value in template["spec"].items() if key not in left_out}
    labels = {"sidecar.istio.io/inject": "false", **MANAGED, remote.ID_LABEL: job_id, READER_LABEL: "true"}
    metadata = {"generateName": f"{name[:50]}-fetch-", "labels": labels}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": body | {"containers": [container]}}


def small_resources() -> Manifest:
    """Give the resources of a pod that runs no ranks."""
    return {"limits": {"cpu": "500m", "memory": "256Mi"}, "requests": {"cpu": "50m", "memory": "64Mi"}}


def owned_by(made: Manifest, manifest: Manifest) -> Manifest:
    owner = {key: (made | made["metadata"])[key] for key in ("apiVersion", "kind", "name", "uid")}
    return manifest | {"metadata": manifest["metadata"] | {"ownerReferences": [owner]}}


def without_empty(fields: Manifest) -> Manifest:
    """Drop the fields that say nothing."""
    return {key: value for key, value in fields.items() if value or type(value) is int}
