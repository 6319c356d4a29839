"""Reads from a job, its pods and its events why it waits or has died. Nothing here calls the cluster."""

import re
from collections.abc import Callable
from datetime import datetime

from ...errors import last_line
from ...options.spec import JobSpec
from ...runtime.worker.files.workdir import describe_out_of_memory
from ...runtime.worker.holder_link import MOVED
from .. import remote
from ..base import Observation
from .kinds import KINDS, REPLICA_INDEX
from .manifests import FIRST_NODE, READER_LABEL, Manifest, container_of

_INDEX = "batch.kubernetes.io/job-completion-index"
_FINAL_PULL_TROUBLE = re.compile(
    r"not found|(manifest|name) unknown|does not exist|denied|unauthorized|forbidden|authentication required"
    r"|authorization failed|no basic auth|no match for platform|no matching manifest|x509|HTTP response to HTTPS"
    r"|lookup .*(no such host|connection refused)|network is unreachable",
    re.IGNORECASE,
)
_FINAL_CREATION_TROUBLE = re.compile(r"not found|couldn't find key|runAsNonRoot|find user|no users found|no command")
"""These errors in creating a container are final. After any other, the job waits."""
_NO_HANDLER = re.compile(r'find runtime handler|no runtime for "[^"]*" is configured')
"""How CRI-O and containerd say that a runtime class has no handler."""
_OUT_OF_SCRATCH = re.compile(r"ephemeral.(local.)?storage|EmptyDir volume", re.IGNORECASE)
_NEVER_ADMITTED = {
    "must specify": "Give --cpu and --memory, which the namespace's quota asks for.",
    "violates PodSecurity": "Change --pod-patch, or a TrainJob's runtime, to meet the namespace's security level.",
    "RuntimeClass": "Check --runtime-class.",
    "PriorityClass": "Check --priority.",
    "serviceaccount": "Check --service-account.",
    "usage per": "Ask for --cpu and --memory within the namespace's limit range.",
    "is invalid": "Check the options and --pod-patch.",
}
_OPERATOR_WAIT_S = 10
_KILLED = (137, 143, 255)
"""Exit codes: SIGKILL, SIGTERM, and a restart of the pod's machine."""
_REFUSALS = ("FailedCreate", "TrainJobResourcesCreationFailed", "JobCreationFailed")
Events = Callable[[Manifest], list[Manifest]]
"""A function that gives an object's events, oldest first."""


def node_of(pod: Manifest) -> int:
    marks = pod["metadata"]["labels"] | pod["metadata"].get("annotations", {})
    return int(marks.get(FIRST_NODE, 0)) + int(marks.get(_INDEX) or marks.get(REPLICA_INDEX, 0))


def is_reader(pod: Manifest) -> bool:
    return READER_LABEL in pod["metadata"]["labels"]


def lead_of(pods: list[Manifest]) -> Manifest | None:
    """Find node 0's pod, or the latest pod that was started to read the job's storage."""
    leads = [pod for pod in pods if node_of(pod) == 0]
    return max(leads, key=lambda pod: (is_reader(pod), pod["metadata"]["creationTimestamp"]), default=None)


def diagnose(job: Manifest, pods: list[Manifest], spec: JobSpec, events: Events, now: float) -> Observation:
    """Work out the job's state from its object and its pods. `now` is by the cluster's clock."""
    pods = [pod for pod in pods if not _was_pre_empted(pod, job)]
    lead, status = lead_of(pods), job.get("status", {})
    reader = lead if lead and is_reader(lead) else None
    if reader:
        pods = [reader]
    elif _is_held(job):
        return _suspended(spec, is_up=_is_running(lead))
    since = reader["metadata"]["creationTimestamp"] if reader else _admitted_at(job)
    seen = Observation(waited_s=now - _seconds(since or job["metadata"]["creationTimestamp"]))
    seen.hosts = {node_of(pod): pod["spec"]["nodeName"] for pod in pods if "nodeName" in pod["spec"]}
    holders = [pod for pod in pods if "nodeName" in pod["spec"] and not is_reader(pod) and not _has_ended(pod)]
    seen.gpus = sum(spec.group_of(node_of(pod)).gpus for pod in holders)
    conditions = (_condition(job, kind) for kind in ("Failed", "Succeeded", "Complete"))
    verdict = next((each for each in conditions if each.get("status") == "True"), {})
    has_ended = bool(verdict) or any(map(status.get, ("failed", "succeeded", "uncountedTerminatedPods")))
    # What a Job's own controller gives up, new pods would not mend.
    seen.is_permanent = replaces_pods = bool(spec.retries) and not KINDS[spec.kind].operator
    if replaces_pods and not verdict and not reader and _is_regrouping(job, pods, spec, seen, events, now):
        return seen
    seen.is_up = _is_running(lead)
    seen.is_over = _has_ended(lead) if lead else has_ended

    # The Job deletes the other pods when one fails, so a deleted pod is the cause only if nothing else is.
    failures = [failure for pod in pods if (failure := _failure(pod, spec))]
    deleted = [pod for pod in pods if _is_deleted(pod)]
    missing = set() if reader else set(range(spec.size)) - set(map(node_of, pods))
    if failures:
        seen.failure = failures[0]
        seen.is_permanent |= not any(map(_is_lost, pods))
    elif verdict and not pods and KINDS[spec.kind].operator:
        seen.failure = f"The {job['kind']} has ended, and has no pods: {verdict.get('message')}. Run the job again."
    elif deleted or (missing and has_ended):
        gone = {node: f"The pod of node {node} was deleted or evicted" for node in missing}
        gone |= {node_of(pod): f"The pod {pod['metadata']['name']} was deleted" for pod in deleted}
        # Once the Job has deleted the others too, nothing tells which pod went first.
        text = next(iter(gone.values())) if len(gone) == 1 else "One of the job's pods was deleted or evicted"
        seen.failure = f"{text}. Run the job again."
    elif missing:
        seen.waiting, seen.failure = _not_created(told := events(job))
        seen.is_permanent = True
        if not (pods or status or told) and seen.waited_s > _OPERATOR_WAIT_S:
            operator = KINDS[spec.kind].operator or "the cluster's Job controller"
            seen.waiting = f"Nothing has taken up the {job['kind']}. Check that {operator} runs, or use --kind job"
    elif lead and seen.is_over:
        seen.outcome = remote.outcome(_state(lead).get("terminated", {}).get("exitCode"))
    else:
        waits = (_waiting(pod, events) for pod in pods if pod["status"]["phase"] == "Pending")
        seen.waiting = next(waits, "")
        if _NO_HANDLER.search(seen.waiting):
            return _without_handler(spec, seen.waiting)
    return seen


def may_be_in_holder(job: Manifest, pods: list[Manifest], *, is_reused: bool) -> bool:
    """Tell whether the first worker may have left its results with a holder. Its pod may since have gone with its node.

    A worker that `is_reused` and was lost may have run on after a deposit, which is then out of date.
    """
    if lead := lead_of(pods):
        return bool(remote.outcome(_state(lead).get("terminated", {}).get("exitCode")))
    return not is_reused or any(_condition(job, kind).get("status") == "True" for kind in ("Succeeded", "Complete"))


def has_moved(pods: list[Manifest]) -> bool:
    """Tell whether the first pod says that its results have gone to a holder."""
    lead = lead_of(pods)
    return bool(lead and _state(lead).get("terminated", {}).get("message", "").startswith(MOVED))


def _suspended(spec: JobSpec, *, is_up: bool) -> Observation:
    """Describe a suspended job. Kueue suspends one until it admits it, and again when it pre-empts it."""
    cause = f"The queue {spec.queue} pre-empted the job." if spec.queue else "The job was suspended on the cluster."
    advice = "" if spec.retries else " With --retries it would wait for its turn, and go on from its checkpoint."
    waiting = f"Queued{f' in {spec.queue}' if spec.queue else ''}, until the job is admitted"
    return Observation(is_up=is_up, is_queued=True, waiting=waiting, loss=cause + advice)


def _was_pre_empted(pod: Manifest, job: Manifest) -> bool:
    """Tell whether the pod is left over from before the job was pre-empted and admitted again."""
    if not _is_deleted(pod):
        return False
    suspended = _condition(job, "Suspended")
    if suspended.get("status") == "False":
        return bool(pod["metadata"]["creationTimestamp"] < suspended["lastTransitionTime"])
    # The condition stays true until the job's controller has noticed the admission.
    return suspended.get("status") == "True" and not _is_held(job)


def _is_held(job: Manifest) -> bool:
    return bool(job["spec"].get("runPolicy", job["spec"]).get("suspend"))


def _without_handler(spec: JobSpec, message: str) -> Observation:
    """Describe a job whose nodes lack its runtime class.

    On OpenShift, NVIDIA's operator up to 25.3 makes a runtime class that the nodes neither have nor need.
    """
    if spec.runtime_class or spec.pod_patch or spec.kind == "trainjob" or not spec.gpus:
        failure = f"The job's pods cannot start: {message}. Choose another --runtime-class, or none."
        return Observation(failure=failure, is_permanent=True)
    loss = "The nodes cannot run the runtime class nvidia, so the job goes on without it, as with --runtime-class none."
    return Observation(is_over=True, is_false_start=True, loss=loss)


def _seconds(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()


def _is_regrouping(
    job: Manifest, pods: list[Manifest], spec: JobSpec, seen: Observation, events: Events, now: float
) -> bool:
    """Tell whether the Job has lost a pod that it replaces by itself. If so, fill in `seen`."""
    lost = [pod for pod in pods if _is_lost(pod)]
    if not (
        lost
        or job.get("status", {}).get("failed")
        or job.get("status", {}).get("uncountedTerminatedPods", {}).get("failed")
    ):
        return False
    lead, sound = lead_of(pods), [pod for pod in pods if pod not in lost]
    if lead in sound and _has_ended(lead):
        return False
    seen.is_up = _is_running(lead)
    seen.loss = next(filter(None, (_failure(pod, spec) for pod in reversed(lost))), "A pod of the job was deleted.")
    seen.failure = next(filter(None, (_failure(pod, spec) for pod in sound)), "")
    if not spec.storage and any(map(_has_ended, sound)) and not any(pod is lead and _is_running(pod) for pod in sound):
        seen.failure = "Its first pod was lost with its results, after the others had left. Run the job again."
    pending = [pod for pod in sound if pod["status"]["phase"] == "Pending"]
    seen.waited_s = min((now - _seconds(pod["metadata"]["creationTimestamp"]) for pod in pending), default=0)
    if pending or len(sound) < spec.size:
        seen.waiting = _waiting(pending[0], events) if pending else "Waiting for a lost pod to be replaced"
    return True


def _is_lost(pod: Manifest) -> bool:
    """Whether the pod was taken away or killed, unlike one that has failed by itself and would again."""
    code = _state(pod).get("terminated", {}).get("exitCode")
    is_taken = _is_deleted(pod) or _condition(pod, "DisruptionTarget").get("status") == "True"
    return is_taken or code in _KILLED or (code is None and pod["status"]["phase"] == "Failed")


def _state(pod: Manifest) -> Manifest:
    statuses = pod["status"].get("containerStatuses", [])
    status: Manifest = next((each for each in statuses if each["name"] == container_of(pod)["name"]), {"state": {}})
    # A TrainJob starts a failed container again, after ever longer pauses.
    is_between_starts = status["state"].get("waiting", {}).get("reason") == "CrashLoopBackOff"
    return dict(status["lastState" if is_between_starts else "state"])


def _admitted_at(job: Manifest) -> str | None:
    since: str | None = job.get("status", {}).get("startTime")
    return since or _condition(job, "Suspended").get("lastTransitionTime")


def _is_running(pod: Manifest | None) -> bool:
    return bool(pod and "running" in _state(pod))


def _is_deleted(pod: Manifest) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def _has_ended(pod: Manifest) -> bool:
    return "terminated" in _state(pod) or pod["status"]["phase"] in ("Succeeded", "Failed")


def _condition(of: Manifest, kind: str) -> Manifest:
    return next((each for each in of.get("status", {}).get("conditions", []) if each["type"] == kind), {})


def _failure(pod: Manifest, spec: JobSpec) -> str | None:
    name, status, state = pod["metadata"]["name"], pod["status"], _state(pod)
    image = container_of(pod)["image"]
    ended, waiting = state.get("terminated", {}), state.get("waiting", {})
    disruption = _condition(pod, "DisruptionTarget")
    if status.get("reason") == "Evicted" or disruption.get("status") == "True":
        why = (status.get("message") or disruption.get("message", "")).strip().rstrip(".")
        if _OUT_OF_SCRATCH.search(why):
            return f"The pod {name} was evicted: {why}. Ask for more scratch space with --disk."
        return f"The pod {name} was evicted: {why}. Run the job again; --storage keeps what it has saved."
    if ended.get("reason") == "OOMKilled" and not remote.outcome(ended["exitCode"]):
        return describe_out_of_memory(remote.size_text(spec.memory))
    if remote.NO_PYTHON.search(ended.get("message", "") + waiting.get("message", "")):
        return remote.no_python(image)
    if ended and not remote.outcome(ended["exitCode"]) and not _is_deleted(pod):
        return remote.ended_early(f"The pod {name}", ended["exitCode"], ended.get("message", ""))
    if failure := _init_failure(pod):
        return failure
    if status["phase"] == "Failed" and not ended:
        why = (status.get("message") or status.get("reason") or "the cluster gives no reason").rstrip(".")
        return f"The pod {name} failed: {why}. Run the job again."
    reason, message = waiting.get("reason", ""), waiting.get("message", "").rstrip(".")
    if _cannot_pull(waiting, image):
        return f"The image {image} was not found or cannot be pulled: {message}. Check --image and --image-pull-secret."
    if reason in ("CreateContainerConfigError", "CreateContainerError") and _FINAL_CREATION_TROUBLE.search(message):
        return f"The pod {name} cannot start: {message}. Check --image and --pod-patch."
    if re.search(
        r'persistentvolumeclaim ".*" not found', unscheduled := _condition(pod, "PodScheduled").get("message", "")
    ):
        return f"The pod {name} cannot start: {unscheduled} Check --data and --storage."
    return None


def _cannot_pull(waiting: Manifest, image: str) -> bool:
    """Tell whether an image's pull has failed for good. Before 1.32, only the first try's message says why."""
    reason, message = waiting.get("reason"), waiting.get("message", "").replace(image, "")
    if reason in ("ErrImagePull", "ImagePullBackOff"):
        return bool(_FINAL_PULL_TROUBLE.search(message))
    return reason in ("InvalidImageName", "ErrImageNeverPull")


def _init_failure(pod: Manifest) -> str | None:
    """Describe the failure of an init container, which an operator, a runtime or a patch may have added."""
    if _is_deleted(pod):
        return None
    for each in pod["status"].get("initContainerStatuses", ()):
        what = f"The init container {each['name']} of the pod {pod['metadata']['name']}"
        advice = "Check --pod-patch, or what the cluster adds to its pods."
        if (ended := each["state"].get("terminated", {})).get("exitCode") and pod["status"]["phase"] == "Failed":
            words = last_line(ended.get("message", "")) or ended.get("reason", "no reason is given")
            return f"{what} ended with code {ended['exitCode']}: {words.rstrip('.')}. {advice}"
        if _cannot_pull(each["state"].get("waiting", {}), each["image"]):
            return f"{what} cannot have its image {each['image']}. {advice}"
    return None


def refusals(events: list[Manifest]) -> list[str]:
    """Find the reasons for which a job's pods were not created."""
    return [
        event["message"].removeprefix("Error creating: ")
        for event in events
        if event.get("reason", "").startswith(_REFUSALS)
    ]


def _not_created(events: list[Manifest]) -> tuple[str, str]:
    """Explain why a job lacks pods, as the `waiting` and the `failure` of an observation."""
    if not (refused := refusals(events)):
        return "Waiting for its pods to be created", ""
    message = refused[-1].rstrip(".")
    if "exceeded quota" in message:
        return (
            "Waiting for room in the namespace's quota "
            f"({message[message.index('exceeded quota') :]}). Ask for less, or end other jobs",
            "",
        )
    advice = next((advice for sign, advice in _NEVER_ADMITTED.items() if sign in message), None)
    return ("", f"The job's pods cannot be created: {message}. {advice}") if advice else (f"Waiting: {message}", "")


def _waiting(pod: Manifest, events: Events) -> str:
    scheduling = _condition(pod, "PodScheduled")
    if scheduling.get("status") != "True":
        why = re.split(r"\s*(?:no new claims|preemption:)", scheduling.get("message", ""))[0].rstrip(". ,")
        advice = ". Ask for less, or wait for other jobs to end" if "Insufficient" in why else ""
        return f"Waiting for a node: {why}{advice}" if why else "Waiting for a node"
    waiting = _state(pod).get("waiting", {})
    if waiting.get("message"):
        return (
            f"Waiting for the {'image' if 'Image' in waiting.get('reason', '') else 'container'}: {waiting['message']}"
        )
    if running := [each["name"] for each in pod["status"].get("initContainerStatuses", ()) if not each.get("ready")]:
        latest = [event["message"] for event in events(pod) if event.get("type") == "Warning"][-1:]
        return ": ".join([f"Waiting for the init container {running[0]}", *latest])
    # The job's Secret is made just after its pods, which may briefly miss it.
    latest = [event for event in events(pod) if "trainer-boot" not in event.get("message", "")][-1:]
    is_news = latest and (latest[0].get("reason") == "Pulling" or latest[0].get("type") == "Warning")
    return str(latest[0]["message"]) if is_news else "Starting its pods"


def fills_quota(waiting: str, pods: int) -> bool:
    """Tell from a quota's refusal whether that many such pods would leave no room for one small pod."""
    if not (found := re.search(r"requested: (\S+), used: \S+, limited: ([^\s)]+)", waiting)):
        return False
    from kubernetes.utils import parse_quantity

    asked, limits = (dict(pair.split("=") for pair in each.split(",")) for each in found.groups())
    small = {"pods": 1, "cpu": remote.SMALL_CORES, "memory": remote.SMALL_BYTES}
    return any(
        pods * float(parse_quantity(amount)) + small[kind] > parse_quantity(limits[name])
        for name, amount in asked.items()
        if name in limits and (kind := name.rpartition(".")[2]) in small
    )
