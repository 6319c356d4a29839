"""The Kubernetes backend, which runs each node as a pod and needs rights in only one namespace."""

import base64
import json
from dataclasses import asdict, replace
from functools import cached_property
from secrets import token_hex
from typing import Any

from ...errors import OptionError, TrainerError, did_you_mean
from ...jobs.folder import JobFolder, Record
from ...options.spec import names_in
from ...runtime.folder.layout import from_json
from ...runtime.protocol.wire import Stream
from ...runtime.status import Status
from ...runtime.worker.files.workdir import BOOT_SECRET
from ...runtime.worker.holder_link import QUIET_S
from ...version import __version__
from .. import orphans, remote
from ..base import MASK, Backend, Finding, Observation
from ..capabilities import DiscoveredJob, Runtime
from ..capacity import Capacity
from ..instance_layout import InstanceLayout
from . import api as cluster
from . import diagnosis, earlier_release, holder_manifests, holders, kueue, manifests, poll, preflight, runtimes
from .api import Api, ApiError
from .capacity import Census
from .handle import Handle
from .kinds import KINDS, PART_LABEL, Kind, TrainJob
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


class KubernetesBackend(Backend):
    honours = (
        remote.HONOURS
        | names_in("Placement")
        | {"kind", "runtime", "namespace", "context", "kubeconfig", "gpu_resource", "storage", "disk"}
    )

    @property
    def _kind(self) -> Kind:
        return KINDS[self.spec.kind]

    @cached_property
    def layout(self) -> InstanceLayout:
        spec = self.spec
        return replace(
            manifests.IN_POD,
            working_dir=remote.working_dir(self.spec, self.notebook_folder),
            disposable_mounts=self._disposable_mounts(),
            # A TFJob's operator writes a TF_CONFIG of its own.
            own_variables=("TF_CONFIG",) if self.spec.kind == "tfjob" else (),
            has_queue=True,
            has_holder=bool(spec.gpus) and not spec.storage and manifests.holders_hold_s(spec) > QUIET_S,
            default_hold_s=manifests.IN_POD.default_hold_s if spec.gpus or spec.storage else manifests.WEEK_S,
            longest_hold_s=manifests.WEEK_S,
            starts_early=True,
            gpu_advice="If the cluster's GPU pods need a runtime class, name it with --runtime-class.",
        )

    def _disposable_mounts(self) -> tuple[str, ...]:
        if not (self.spec.keep_warm or self.spec.sweep or self.spec.root):
            return ()
        try:
            return manifests.disposable_mounts(self._dry_launch("warm"))
        except OptionError:  # `start` says what is wrong with the options.
            return ()

    def review(self, also_noted: frozenset[str] = frozenset()) -> list[str]:
        remote.review_working_dir(self.spec)
        self._kind.review(self.spec)
        return super().review(also_noted)

    def _api(self) -> Api:
        return cluster.connect(cluster.choose(self.spec.kubeconfig, self.spec.context, self.spec.namespace))

    @cached_property
    def _pods_api(self) -> Api:
        """The client for `--pod`. It is kept, so that a tunnel stays with its cluster when the context changes."""
        return self._api()

    def _dry_launch(self, name: str) -> Launch:
        """Describe a launch from the options alone, without asking the cluster."""
        return Launch(
            self.spec,
            name,
            id="000000",
            image=remote.DEFAULT_IMAGE,
            runtime_class=self.spec.named_runtime_class,
            notebook_folder=self.notebook_folder,
        )

    def render(self, name: str) -> list[dict[str, Any]]:
        launch = self._dry_launch(name)
        if self.layout.has_holder:
            launch = replace(launch, holder=holder_manifests.name_for(name, launch.id))
        self._kind.review_launch(launch)
        secret = manifests.secret(launch, {}) | {"data": dict.fromkeys([BOOT_SECRET, *self.spec.secret_env], MASK)}
        main, *others = self._kind.objects(launch)
        if launch.holder:
            job, its_secret, service = holder_manifests.objects(launch, "")
            others += [job, its_secret | {"data": {BOOT_SECRET: MASK}}, service]
        return [main, secret, *others]

    def start(self, folder: JobFolder, secrets: dict[str, str]) -> None:
        api = self._api()
        _refuse_while_leaving(folder)
        launch = preflight.launch_on(api, self.spec, folder.name, folder.record.id, self.notebook_folder)
        files = remote.boot_files(folder, secrets) | {_RECORD: json.dumps(asdict(folder.record)).encode()}
        if not self.layout.has_holder:
            self._create(api, folder, launch, files)
            return
        holder = holders.Holder(holder_manifests.name_for(folder.name, token_hex(3)), token_hex(32))
        launch = replace(launch, holder=holder.name, home=orphans.home_mark())
        made = self._create(api, folder, launch, files | holder.boot_files(launch))
        handle = Handle(asdict(api.target), made["metadata"]["name"])
        holders.start(api, holder, launch, made, lambda: len(handle.current_pods(folder)) >= self.spec.size)

    def _create(self, api: Api, folder: JobFolder, launch: Launch, files: dict[str, bytes]) -> Manifest:
        """Make the job's own objects. Returns the one that stands for it."""
        spec, kind = self.spec, self._kind
        # Someone else's job may have the plain name.
        for name in (launch.name, launch.short_name):
            launch = replace(launch, name=name, home=orphans.home_mark())
            main, *others = kind.objects(launch)
            handle = Handle(asdict(api.target), name, launch.kueue, launch.holder)
            handle.save_in(folder)
            try:
                made: Manifest = api.call("POST", kind.plural, main, fieldValidation="Strict")
                break
            except ApiError as error:
                if error.status < 500:  # Otherwise it may have been made after all.
                    Handle.path_in(folder).unlink()
                if spec.pod_patch and error.status in (400, 422):
                    raise OptionError(f"{error} Check --pod-patch {spec.pod_patch}.") from None
                if error.reason != "AlreadyExists" or name != folder.name:
                    raise
        for manifest in (manifests.secret(launch, files), *others):
            api.call("POST", f"{manifest['kind'].lower()}s", manifests.owned_by(made, manifest))
        poll.of(handle.api).note_change()
        return made

    def inspect(self, folder: JobFolder) -> Observation:
        handle = Handle.of(folder)
        job = handle and (handle.polled_job(folder) or handle.current_job(folder))
        if not handle or not job:
            failure = "The job was deleted from the cluster, or another machine has fetched its results. Run it again."
            return Observation(is_over=True, failure=failure, is_permanent=True)
        shared, pods = poll.of(handle.api), handle.polled_pods(folder)

        def events(about: Manifest) -> list[Manifest]:
            if about is job:
                return shared.events(job, self._kind.title, self._kind.parts(job, self.spec))
            return shared.events(about, "Pod")

        seen = diagnosis.diagnose(job, pods, self.spec, events, handle.api.now())
        if seen.failure and _has_changed(handle, folder, job):
            # The pods were listed later. If the job was suspended in between, they are leaving for that reason.
            shared.note_change()
            return self.inspect(folder)
        if handle.holder and seen.is_over and diagnosis.may_be_in_holder(job, pods, is_reused=_is_reused(folder)):
            return self._inspect_holder(handle, folder, pods) or seen
        if handle.holder and "exceeded quota" in seen.waiting and self.spec.gpu_resource not in seen.waiting:
            holders.give_way(handle.api, handle.holder)
        seen.leaves_no_room = diagnosis.fills_quota(seen.waiting, self.spec.size)
        if seen.is_false_start:
            preflight.note_lacking_handler(handle.api)
        if seen.is_queued and handle.kueue and (why := kueue.why_held(handle.api, handle.kueue, job, folder.record.id)):
            seen.waiting += f": {why}"
        return seen

    def _inspect_holder(self, handle: Handle, folder: JobFolder, pods: list[Manifest]) -> Observation | None:
        """Look for the results of a first worker that has ended. Returns None if it is not known to have left any."""
        if found := holders.locate(handle.api, handle.holder, folder.record.id):
            if _is_answered_by_holder(handle, folder):
                return Observation(is_up=True)
            return Observation(
                is_over=True, is_in_holder=True, outcome=Status(found[1].status), failure=found[1].reason
            )
        if not diagnosis.has_moved(pods):
            return None
        failure = (
            f"Its results were moved to a pod of the Job {handle.holder}, and are lost: that pod was taken away, or "
            f"nobody came within the --hold of {manifests.holders_hold_s(self.spec):g} s. With --storage, results "
            "wait on a claim."
        )
        return Observation(is_over=True, failure=failure, is_permanent=True)

    def revive(self, folder: JobFolder) -> bool:
        handle = Handle.of(folder)
        if handle and handle.holder and self.inspect(folder).is_in_holder:
            replace(handle, is_revived=True).save_in(folder)
            return True
        if not self.spec.storage or not handle or not (job := handle.current_job(folder)):
            return False
        reader = manifests.reader(job, self._kind.first_pod(job, self.spec), self.spec)
        if folder.record.release != __version__:
            earlier_release.give_this_runtime(handle.api, job, reader)
        handle.api.call("POST", "pods", manifests.owned_by(job, reader))
        poll.of(handle.api).note_change()
        return True

    def connect(self, folder: JobFolder) -> Stream:
        handle = Handle.of(folder)
        lead = handle and diagnosis.lead_of(handle.current_pods(folder))
        if handle and lead and lead["status"]["phase"] == "Running" and not diagnosis.has_moved([lead]):
            return ForwardStream(handle.api, lead["metadata"]["name"], remote.PORT)
        is_asked = handle and _is_answered_by_holder(handle, folder)
        if handle and is_asked and (found := holders.locate(handle.api, handle.holder, folder.record.id)):
            return ForwardStream(handle.api, found[0], found[1].port)
        raise ConnectionError("the job's first pod is not running")

    def remove(self, folder: JobFolder) -> None:
        if handle := Handle.of(folder):
            if job := handle.current_job(folder):
                _delete(handle.api, self._kind, job)
                poll.of(handle.api).note_change()
            if handle.holder:
                holders.remove_if_unused(handle.api, handle.holder, self._kind)
            remote.drop_handle(folder, Handle.path_in(folder))

    def labelled_jobs(self, mark: str) -> set[str]:
        found = _jobs_of_all_kinds(self._api(), f"{remote.HOME_LABEL}={mark}")
        return {job["metadata"]["labels"][remote.ID_LABEL] for _, job in found}

    def remove_labelled(self, job_id: str) -> None:
        api = self._api()
        for kind, job in _jobs_of_all_kinds(api, f"{remote.ID_LABEL}={job_id}"):
            _delete(api, kind, job)
            if holder := job["metadata"]["labels"].get(manifests.HOLDER_LABEL):
                holders.remove_if_unused(api, holder, kind)

    def is_configured(self) -> bool:
        return bool(self.spec.kubeconfig or cluster.default_kubeconfig() or cluster.in_cluster())

    def discover(self, name: str | None = None) -> list[DiscoveredJob]:
        api = self._api()
        managed = ",".join(f"{key}={value}" for key, value in manifests.MANAGED.items())
        found = [job for _, job in _jobs_of_all_kinds(api, managed)]
        owner = preflight.owner(api) if found else ""
        return [
            _discovered(api, job["metadata"]["name"], job["metadata"]["labels"])
            for job in found
            if (job["metadata"]["labels"].get(manifests.OWNER_LABEL) == owner or job["metadata"]["name"] == name)
            and "deletionTimestamp" not in job["metadata"]
        ]

    def volumes(self) -> list[dict[str, Any]]:
        return [
            {
                "name": claim["metadata"]["name"],
                "status": claim["status"].get("phase"),
                "size": claim["status"].get("capacity", {}).get("storage"),
                "access": ",".join(claim["spec"].get("accessModes", ())),
                **{key: claim["metadata"].get("annotations", {}).get(key) for key in ("description", "owner")},
            }
            for claim in self._api().items("persistentvolumeclaims")
        ]

    def runtimes(self) -> list[Runtime]:
        known, is_partial = runtimes.listing(self._api())
        found = [Runtime(name, each["kind"]) for name, each in known.items()]
        default = TrainJob.default_runtime
        return found + ([Runtime(default)] if is_partial and default not in known else [])

    def flags_elsewhere(self, folder: JobFolder) -> list[str]:
        """Give the namespace but not the context, whose name is each machine's own."""
        return ["--namespace", handle.target["namespace"]] if (handle := Handle.of(folder)) else []

    def find_pod(self, name: str) -> list[str]:
        api = self._pods_api
        phases = {each["metadata"]["name"]: each["status"]["phase"] for each in api.items("pods")}
        if name not in phases:
            advice = did_you_mean(name, phases) or " Check the name and --namespace."
            raise TrainerError(f'There is no pod "{name}" in the namespace "{api.target.namespace}".{advice}')
        if phases[name] not in ("Pending", "Running"):
            raise TrainerError(f"The pod {name} has ended, so it has no ports any more. Run it again.")
        if not api.may("get", "pods/portforward"):
            raise api.refusal(403, " cannot ", "get and create", "pods/portforward")
        return ["--namespace", api.target.namespace]

    def connect_to_pod(self, name: str, port: int) -> Stream:
        return ForwardStream(self._pods_api, name, port, silence_s=None)

    def place(self) -> str:
        target = self._api().target
        return f"{target.server}, context {target.context}, namespace {target.namespace}"

    def capacity(self) -> Capacity:
        return Census(self._api(), self.spec.gpu_resource).take()

    def check(self) -> list[Finding]:
        api = self._api()
        version, namespace = api.call("GET", "/version", wait_s=5)["gitVersion"], api.target.namespace
        rights = {self._kind.plural if kind == "jobs" else kind: verbs for kind, verbs in _RIGHTS.items()}
        lacking = [f"{verb} {kind}" for kind, verbs in rights.items() for verb in verbs if not api.may(verb, kind)]
        verdict = Finding(f'all rights needed in the namespace "{namespace}"')
        if lacking:
            remedy = "Choose another --namespace, or ask for the Role in the manual."
            verdict = Finding(f'in the namespace "{namespace}" you may not {", ".join(lacking)}', remedy)
        return [Finding(f"Kubernetes {version} at {api.target.server}"), verdict]


def _jobs_of_all_kinds(api: Api, selector: str) -> list[tuple[Kind, Manifest]]:
    """List the main objects of the jobs that match the selector, without the further Jobs that those own."""
    found = []
    for kind in KINDS.values():
        try:
            items = api.call("GET", kind.plural, labelSelector=f"{selector},!{PART_LABEL}", wait_s=3)["items"]
        except ApiError as error:
            if not kind.operator or error.status not in (403, 404):
                raise
        else:
            found += [(kind, each) for each in items]
    return found


def _delete(api: Api, kind: Kind, job: Manifest) -> None:
    """Delete that very object, if it is still there, and with it all that it owns."""
    options = {"propagationPolicy": "Background", "preconditions": {"uid": job["metadata"]["uid"]}}
    try:
        api.call("DELETE", f"{kind.plural}/{job['metadata']['name']}", options)
    except ApiError as error:
        if error.status != 404:
            raise


def _discovered(api: Api, name: str, labels: dict[str, str]) -> DiscoveredJob:
    job_id, handle = labels[remote.ID_LABEL], Handle(asdict(api.target), name)
    handle.holder = labels.get(manifests.HOLDER_LABEL, "")

    def record() -> tuple[Record, bytes] | None:
        if not (secret := api.find(f"secrets/{handle.secret_name(job_id)}")):
            return None
        found = from_json(base64.b64decode(secret["data"][_RECORD]), Record)
        return None if found.work == "pool" else (found, base64.b64decode(secret["data"][BOOT_SECRET]))

    return DiscoveredJob(job_id, record, handle.save_in)


def _is_reused(folder: JobFolder) -> bool:
    return folder.record.work == "pool"


def _is_answered_by_holder(handle: Handle, folder: JobFolder) -> bool:
    """Tell whether calls go to the holder. A pool or session must first be seen to end, or it would get more jobs."""
    return bool(handle.holder) and (handle.is_revived or not _is_reused(folder))


def _has_changed(handle: Handle, folder: JobFolder, job: Manifest) -> bool:
    """Whether the job's spec is no longer the one in `job`."""
    latest = handle.current_job(folder)
    return latest is not None and latest["metadata"]["generation"] != job["metadata"]["generation"]


def _refuse_while_leaving(folder: JobFolder) -> None:
    """Raise while the last attempt's objects exist. The next has their names, and two leads must not share a folder."""
    if (handle := Handle.of(folder)) and (
        handle.current_pods(folder) or handle.api.find(f"secrets/{handle.secret_name(folder.record.id)}")
    ):
        raise TrainerError("Its earlier pods are still ending.")
