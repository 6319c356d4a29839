"""The objects that can run a job's pods, each made from the one pod of `manifests`. Nothing here calls the cluster."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import ClassVar

from ...errors import OptionError
from ...options.spec import OPTIONS, Group, JobSpec
from ...runtime.retries import RetryPolicy
from ...runtime.status import EXIT_CODES
from .. import remote
from . import manifests
from .manifests import Launch, Manifest, without_empty

PART_LABEL = "jupyter-trainer/part"
REPLICA_INDEX = "training.kubeflow.org/replica-index"
SHAPES = ("2.2", "2.1", "2.0")
"""The schemas of a TrainJob, each named by the release of Kubeflow Trainer that brought it."""
_CARRIED_SINCE = {
    "2.0": {"serviceAccountName", "nodeSelector", "tolerations", "volumes", "schedulingGates"}
    | {f"containers.{key}" for key in ("volumeMounts", "image", "env", "resources")},
    "2.1": {"imagePullSecrets", "affinity", "metadata"},
    "2.2": {"securityContext", "containers.securityContext"},
}
_CARRIED = {
    shape: {key for since, keys in _CARRIED_SINCE.items() if since <= shape for key in keys} for shape in SHAPES
}
"""The fields of a pod that a TrainJob can lay over its runtime's."""
_MANAGER = "jupyter-trainer.local/job"


class Kind(ABC):
    title: ClassVar[str]
    api_version: ClassVar[str]
    operator: ClassVar[str] = ""
    """The operator that this kind needs. Without one, the cluster itself replaces lost pods for `--retries`."""
    container: ClassVar[str] = manifests.CONTAINER
    longest_name: ClassVar[int] = 63

    @property
    def plural(self) -> str:
        return f"{self.title.lower()}s"

    def review(self, spec: JobSpec) -> None:
        """Refuse the options that this kind of object cannot express."""
        if spec.runtime:
            raise OptionError("--runtime names the training runtime of a TrainJob. Add --kind trainjob.")

    def review_launch(self, launch: Launch) -> None:
        """Refuse the options that this cluster's version of the kind cannot express."""
        return

    def parts(self, made: Manifest, spec: JobSpec) -> list[tuple[str, str]]:
        """List, by kind and name, the further objects that create the job's pods. Their events tell of trouble."""
        return []

    @abstractmethod
    def objects(self, launch: Launch) -> list[Manifest]:
        """Build the job's main object, and then those that it is to own."""

    @abstractmethod
    def first_pod(self, made: Manifest, spec: JobSpec) -> Manifest:
        """The template of node 0's pod."""

    @abstractmethod
    def first_pod_name(self, launch: Launch) -> str:
        """Node 0's host name, with which the name of its pod begins."""

    def selector(self, name: str, job_id: str) -> str:
        return f"{remote.ID_LABEL}={job_id}"

    def _object(self, launch: Launch, body: Manifest) -> Manifest:
        queue = {"kueue.x-k8s.io/queue-name": launch.spec.queue} if launch.spec.queue else {}
        metadata = {"name": launch.name, "labels": launch.labels | queue, "annotations": dict(launch.spec.annotation)}
        head = {"apiVersion": self.api_version, "kind": self.title}
        return head | {"metadata": without_empty(metadata), "spec": without_empty(body)}


def _kept_s(launch: Launch) -> int | None:
    """Tell how long an ended object stays. Results on a claim or in a holder are found through it."""
    if launch.spec.storage or launch.spec.keep_instances:
        return None
    held_s = manifests.holders_hold_s(launch.spec) if launch.holder else 0
    return int(min(manifests.WEEK_S + held_s, 2**31 - 1))


def _retry_policy(launch: Launch) -> Manifest:
    """Build a Job's retry fields. The lead counts attempts, each may cost every pod, and its verdict ends the Job."""
    if not launch.spec.retries or launch.program:
        return {"backoffLimit": launch.spec.retries if launch.spec.size == 1 else 0}
    verdicts = {
        "containerName": manifests.CONTAINER,
        "operator": "In",
        "values": sorted(filter(None, EXIT_CODES.values())),
    }
    return {
        "backoffLimit": RetryPolicy(launch.spec.retries, launch.spec.size).most_replacements,
        # With a policy, a pod is replaced only once it has ended, so two leads never share a folder.
        "podFailurePolicy": {"rules": [{"action": "FailJob", "onExitCodes": verdicts}]},
    }


class IndexedJob(Kind):
    """A plain indexed Job. It has one pod template, so each further role is a Job of its own."""

    title, api_version = "Job", "batch/v1"

    def review(self, spec: JobSpec) -> None:
        super().review(spec)
        if spec.queue and spec.groups[1:]:
            raise OptionError(
                "A queue would admit each role's Job by itself, and one could hold its room while another waits. "
                "Add --kind tfjob, which is admitted whole."
            )

    def parts(self, made: Manifest, spec: JobSpec) -> list[tuple[str, str]]:
        stem = Launch(spec, made["metadata"]["name"], made["metadata"]["labels"][remote.ID_LABEL], "").short_name
        return [("Job", f"{stem}-{group.role}") for group in spec.groups[1:]]

    def objects(self, launch: Launch) -> list[Manifest]:
        first, *others = (self._job(launch, group) for group in launch.spec.groups)
        return [first, *others, *([manifests.service(launch)] if launch.spec.size > 1 else [])]

    def first_pod_name(self, launch: Launch) -> str:
        return f"{launch.name}-0"

    def _job(self, launch: Launch, group: Group) -> Manifest:
        template = manifests.pod(launch, group, f"{self.first_pod_name(launch)}.{launch.unique_name}")
        if launch.spec.size > 1:
            template["spec"]["subdomain"] = launch.unique_name
        body = {
            "completionMode": "Indexed",
            "completions": group.count,
            "parallelism": group.count,
            **_retry_policy(launch),
            "suspend": bool(launch.spec.queue),
            "ttlSecondsAfterFinished": _kept_s(launch),
            "template": template,
        }
        job = self._object(launch, body)
        if group.first:
            job["metadata"]["name"] = f"{launch.short_name}-{group.role}"
            job["metadata"]["labels"][PART_LABEL] = group.role
        return job

    def first_pod(self, made: Manifest, spec: JobSpec) -> Manifest:
        return dict(made["spec"]["template"])


class _Replicated(Kind):
    """The jobs of the Training Operator, which gives each pod a Service of its name."""

    api_version = "kubeflow.org/v1"
    operator = "Kubeflow's Training Operator v1"
    field: ClassVar[str]

    @abstractmethod
    def _replicas(self, spec: JobSpec) -> dict[str, Group]:
        """Give the job's groups by the operator's name for each role. Node 0's comes first."""

    def objects(self, launch: Launch) -> list[Manifest]:
        spec, replicas = launch.spec, self._replicas(launch.spec)
        lead_host = self.first_pod_name(launch)
        specs = {
            role: {"replicas": group.count, "restartPolicy": "Never", "template": self._pod(launch, group, lead_host)}
            for role, group in replicas.items()
        }
        # When another pod fails, the first must stay to hand over the log and the results.
        policy = {"cleanPodPolicy": "None", "suspend": bool(spec.queue), "ttlSecondsAfterFinished": _kept_s(launch)}
        return [self._object(launch, {"runPolicy": without_empty(policy), self.field: specs})]

    def first_pod_name(self, launch: Launch) -> str:
        return f"{launch.name}-{next(iter(self._replicas(launch.spec))).lower()}-0"

    def _pod(self, launch: Launch, group: Group, lead_host: str) -> Manifest:
        template = manifests.pod(launch, group, lead_host)
        container = manifests.container_of(template)
        index = {"fieldRef": {"fieldPath": f"metadata.labels['{REPLICA_INDEX}']"}}
        container["name"] = self.container
        container["env"] = [*container.get("env", ()), {"name": "JOB_COMPLETION_INDEX", "valueFrom": index}]
        return template

    def first_pod(self, made: Manifest, spec: JobSpec) -> Manifest:
        replicas = made["spec"][self.field]
        return dict(next(replicas[role] for role in ("Chief", "Master", "Worker") if role in replicas)["template"])


class TFJob(_Replicated):
    title, field, container = "TFJob", "tfReplicaSpecs", "tensorflow"

    def _replicas(self, spec: JobSpec) -> dict[str, Group]:
        return {{"chief": "Chief", "worker": "Worker", "ps": "PS"}[group.role]: group for group in spec.groups}


class PyTorchJob(_Replicated):
    title, field, container = "PyTorchJob", "pytorchReplicaSpecs", "pytorch"

    def review(self, spec: JobSpec) -> None:
        super().review(spec)
        _refuse_roles(spec, self.title)

    def _replicas(self, spec: JobSpec) -> dict[str, Group]:
        """Use no master beside workers, as each would get an init container that gives up on it after 200 seconds."""
        (workers,) = spec.groups
        return {"Worker" if workers.count > 1 else "Master": workers}


class TrainJob(Kind):
    """A job of Kubeflow Trainer. Its pods come from a training runtime, of which it can override only some fields."""

    title, api_version = "TrainJob", "trainer.kubeflow.org/v1alpha1"
    operator = "Kubeflow Trainer"
    container, longest_name = "node", 46
    default_runtime = "torch-distributed"

    def review(self, spec: JobSpec) -> None:
        _refuse_roles(spec, self.title)
        _refuse(spec, "A TrainJob", "runtime_class", "priority", "image_pull_policy")

    def review_launch(self, launch: Launch) -> None:
        who = f"A TrainJob of Kubeflow Trainer {launch.shape}"
        if launch.shape == "2.0":
            _refuse(launch.spec, who, "image_pull_secret", "label", "annotation")
        if lost := _patched_fields(launch) - _CARRIED[launch.shape]:
            raise OptionError(
                f"{who} cannot carry these fields of --pod-patch: {', '.join(sorted(lost))}. Use --kind job, or have "
                "an administrator put them in a training runtime, and name that with --runtime."
            )

    def parts(self, made: Manifest, spec: JobSpec) -> list[tuple[str, str]]:
        name = made["metadata"]["name"]
        return [("JobSet", name), ("Job", f"{name}-node-0")]

    def objects(self, launch: Launch) -> list[Manifest]:
        spec, (group,) = launch.spec, launch.spec.groups
        template = manifests.pod(launch, group, f"{self.first_pod_name(launch)}.{launch.name}")
        container = manifests.container_of(template)
        # This list replaces the runtime's, and is not merged with it.
        if ours := template["spec"].get("tolerations"):
            template["spec"]["tolerations"] = [each for each in launch.runtime_tolerations if each not in ours] + ours
        has_own_image = not spec.runtime or group.image or container["image"] != launch.image
        trainer = {
            "image": container["image"] if has_own_image else None,
            "command": container["command"],
            "env": container.get("env"),
            "numNodes": spec.nodes,
            "numProcPerNode": spec.processes_per_node,
            "resourcesPerNode": container.get("resources"),
        }
        body = {
            "runtimeRef": {"name": spec.runtime or self.default_runtime, "kind": launch.runtime_kind},
            "suspend": bool(spec.queue),
            "trainer": without_empty(trainer),
        }
        return [self._object(launch, body | self._overrides(launch.shape, template))]

    def first_pod_name(self, launch: Launch) -> str:
        return f"{launch.name}-node-0-0"

    def _overrides(self, shape: str, template: Manifest) -> Manifest:
        fields = {key: value for key, value in template["spec"].items() if key in _CARRIED[shape]}
        container = manifests.container_of(template)
        own = {key: container.get(key) for key in ("volumeMounts", "securityContext")}
        own = {key: value for key, value in own.items() if value and f"containers.{key}" in _CARRIED[shape]}
        fields["containers"] = [{"name": self.container, **own}]
        target, pod = {"targetJobs": [{"name": "node"}]}, {"metadata": template["metadata"], "spec": fields}
        if shape != "2.2":
            return (
                {"podSpecOverrides": [target | fields]} if shape == "2.0" else {"podTemplateOverrides": [target | pod]}
            )
        jobs = {"replicatedJobs": [{"name": "node", "template": {"spec": {"template": pod}}}]}
        patch = {"manager": _MANAGER, "trainingRuntimeSpec": {"template": {"spec": jobs}}}
        return {"runtimePatches": [patch]}

    def first_pod(self, made: Manifest, spec: JobSpec) -> Manifest:
        name, job_id = made["metadata"]["name"], made["metadata"]["labels"][remote.ID_LABEL]
        launch = Launch(replace(spec, pod_patch=None), name, job_id, remote.DEFAULT_IMAGE)
        template = manifests.pod(launch, spec.groups[0], "")
        for patch in made["spec"].get("runtimePatches", ()):
            if patch["manager"] == _MANAGER:
                (job,) = patch["trainingRuntimeSpec"]["template"]["spec"]["replicatedJobs"]
                fields = job["template"]["spec"]["template"]["spec"]
                template["spec"] |= {key: value for key, value in fields.items() if key != "containers"}
                manifests.container_of(template).update(fields["containers"][0], name=manifests.CONTAINER)
        return template

    def selector(self, name: str, job_id: str) -> str:
        """Select its pods by JobSet's label, as in release 2.0 they cannot have labels of ours."""
        return f"jobset.sigs.k8s.io/jobset-name={name}"


def _patched_fields(launch: Launch) -> set[str]:
    """List the pod's fields that `--pod-patch` changes. Those of the job's container are as in "containers.env"."""

    def fields(spec: JobSpec) -> Manifest:
        template = manifests.pod(replace(launch, spec=spec), spec.groups[0], "")
        own = {f"containers.{key}": value for key, value in manifests.container_of(template).items()}
        return {
            **template["spec"],
            "containers": len(template["spec"]["containers"]),
            **own,
            "metadata": template["metadata"],
        }

    plain, patched = fields(replace(launch.spec, pod_patch=None)), fields(launch.spec)
    return {key for key in plain | patched if plain.get(key) != patched.get(key)}


def _refuse_roles(spec: JobSpec, title: str) -> None:
    if spec.ps or spec.chief:
        raise OptionError(f"A {title} has no parameter servers and no chief. Use --kind tfjob or --kind job.")


def _refuse(spec: JobSpec, who: str, *names: str) -> None:
    if flags := [OPTIONS[name].flag for name in names if spec.chosen().get(name, "none") != "none"]:
        raise OptionError(
            f"{who} cannot carry {', '.join(flags)}. Use --kind job, or have an administrator put "
            f"{'them' if flags[1:] else 'it'} in a training runtime, and name that with --runtime."
        )


KINDS: dict[str, Kind] = {"job": IndexedJob(), "trainjob": TrainJob(), "tfjob": TFJob(), "pytorchjob": PyTorchJob()}
