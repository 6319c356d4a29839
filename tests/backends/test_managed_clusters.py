"""What managed clusters do to a job: security levels, small disks, queues, and operators' own ways."""

import json
import os

import pytest
from filelock import FileLock

from jupyter_trainer.backends import backend_of
from jupyter_trainer.backends.kubernetes import manifests, security
from jupyter_trainer.backends.kubernetes.api import ApiError
from jupyter_trainer.backends.kubernetes.diagnosis import diagnose
from jupyter_trainer.backends.kubernetes.handle import Handle
from jupyter_trainer.backends.kubernetes.kinds import KINDS
from jupyter_trainer.jobs.folder import JobFolder
from jupyter_trainer.options.spec import JobSpec
from tests.faults.test_retries import MODEL, TRAINING
from tests.support.backends import ADMIN, kubectl, objects, selector
from tests.support.cluster import await_quota, nvidia_class, on_test_bed
from tests.support.kernel import eventually

cluster = pytest.mark.backends("kubernetes")
SLEEP = "\nimport time; print('in'); time.sleep(600)"
WHO = "\nimport os; open('out', 'w').close(); print(os.getuid())"
NAMESPACE = "team"
LEVEL = "pod-security.kubernetes.io"


def grant(tenant, verbs, *resources):
    name = f"more-{os.urandom(2).hex()}"
    tenant.admin("create", "role", name, f"--verb={verbs}", f"--resource={','.join(resources)}")
    tenant.admin("create", "rolebinding", name, f"--role={name}", f"--serviceaccount={tenant.name}:user")


@pytest.fixture
def trainjobs(tenant, tmp_path_factory):
    with FileLock(tmp_path_factory.getbasetemp().parent / "crds.lock"):
        grant(tenant, "create,get,list,delete", "trainjobs", "trainingruntimes")
        yield f"%%train --kubeconfig {tenant.path} --kind trainjob"


@cluster
def test_restricted_namespace_just_works_and_one_that_only_warns_is_left_alone(kernel, tenant, trainjobs):
    line = f"%%train --kubeconfig {tenant.path}"
    tenant.admin("label", "namespace", tenant.name, f"{LEVEL}/enforce=restricted")
    cell = kernel.run(f"{line} --packages six\nimport six{WHO}")
    assert (cell.stdout, "runs as user 1000" in cell.said("note")) == ("1000\n", True)
    assert kernel.run(trainjobs + WHO).stdout == "1000\n"
    tenant.admin(
        "label", "namespace", tenant.name, "--overwrite", f"{LEVEL}/enforce=baseline", f"{LEVEL}/warn=restricted"
    )
    grant(tenant, "create", "pods")
    assert kernel.run(line + WHO).stdout == "0\n"


def test_openshift_is_left_to_choose_the_user():
    class OpenShift:
        def dry_run(self, resource, body):
            if resource == "pods":
                raise ApiError("", 403, 'User "ada" cannot create resource "pods"')
            return '299 - "would violate PodSecurity "restricted:v1.24": allowPrivilegeEscalation != false"'

        def find(self, path):
            return {"groupVersion": "security.openshift.io/v1"} if "openshift" in path else None

    launch = security.adapted(OpenShift(), manifests.Launch(JobSpec(), "job", "0" * 6, "image"))
    context = manifests.pod(launch, launch.spec.groups[0], "")["spec"]["securityContext"]
    assert context == {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}


@cluster
@pytest.mark.thorough
def test_pod_that_outgrows_its_disk_is_told_to_ask_for_more(kernel):
    message = kernel.refusal(f"%%train --disk 20Mi\nopen('/tmp/big', 'wb').write(b'x' * 10**8){SLEEP}")
    assert "Ask for more scratch space with --disk" in message


@cluster
@on_test_bed
def test_claim_that_the_jobs_user_cannot_write_to_names_the_group(kernel, tenant, folder):
    size = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
    place = {"hostPath": {"path": f"/run/{tenant.name}", "type": "DirectoryOrCreate"}, "capacity": {"storage": "1Gi"}}
    wish = {"volumeName": tenant.name, "resources": {"requests": {"storage": "1Gi"}}}
    for kind, body in (("PersistentVolume", place), ("PersistentVolumeClaim", wish)):
        head = {"apiVersion": "v1", "kind": kind, "metadata": {"name": tenant.name}}
        tenant.admin("create", "--filename", "-", manifest=head | {"spec": size | body})
    (folder / "user.yaml").write_text("securityContext: {runAsUser: 1000}")
    try:
        message = kernel.refusal(f"%%train --kubeconfig {tenant.path} --storage {tenant.name} --pod-patch user.yaml\n1")
    finally:
        tenant.admin("delete", "persistentvolume", tenant.name, "--wait=false")
    assert "user 1000 may not write to its --storage" in message
    assert "fsGroup" in message


@cluster
@on_test_bed
@pytest.mark.parametrize(
    "options", ["", *(pytest.param(each, marks=pytest.mark.thorough) for each in ("--keep-warm 1m", "--session s"))]
)
@pytest.mark.thorough
def test_runtime_class_without_a_handler_is_dropped(new_kernel, tmp_path_factory, options):
    kernel, line = new_kernel(), "%%train --gpus 1 --no-gpu-check"
    with nvidia_class(tmp_path_factory, "missing"):
        assert "Choose another --runtime-class, or none" in kernel.refusal(f"{line} --runtime-class nvidia\n1")
        cell = kernel.run(f"{line} {options}\nprint('ran')")
    assert (cell.stdout, "goes on without it" in cell.said()) == ("ran\n", True)


def admit(home, job, is_admitted=True):
    """As Kueue does, and undoes. It admits a job again only once the Job's controller has taken its pods away."""
    (made,) = eventually(lambda: (home / "jobs" / job / "job.json").exists() and objects("jobs", selector(home, job)))
    if is_admitted:
        eventually(lambda: not objects("jobs", selector(home, job))[0]["status"].get("active"))
    patch = json.dumps({"spec": {"suspend": not is_admitted}})
    kubectl(
        "patch", "job", made["metadata"]["name"], "--patch", patch, "-n", made["metadata"]["namespace"], config=ADMIN
    )


@pytest.fixture
def priority():
    """A class of which the test bed's namespace may have one pod."""
    name = f"scarce-{os.urandom(3).hex()}"
    scope = {"matchExpressions": [{"scopeName": "PriorityClass", "operator": "In", "values": [name]}]}
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": name, "namespace": NAMESPACE}}
    kubectl("create", "priorityclass", name, config=ADMIN)
    kubectl("create", "-f", "-", config=ADMIN, manifest=quota | {"spec": {"hard": {"pods": 1}, "scopeSelector": scope}})
    await_quota(NAMESPACE, name)
    yield name
    kubectl("delete", "priorityclass,quota", name, "--namespace", NAMESPACE, "--ignore-not-found", config=ADMIN)


@cluster
@on_test_bed
@pytest.mark.parametrize("options", ["", "--storage training-data"])
@pytest.mark.thorough
def test_job_that_is_pre_empted_before_its_cell_is_queued_again(kernel, home, priority, options):
    """A quota keeps its second node back, so the cell cannot have begun."""
    kernel.start(f"%%train --queue team --name late --nodes 2 --priority {priority} {options}\nprint('ran')")
    admit(home, "late")
    kernel.until(lambda cell: "quota" in cell.said("status") and (home / "jobs/late/source.json").exists())
    admit(home, "late", False)
    kernel.until(lambda cell: "Queued in team" in cell.said("status"))
    kubectl("delete", "quota", priority, "--namespace", NAMESPACE, config=ADMIN)
    admit(home, "late")
    cell = kernel.finish()
    assert (cell.error, "ran" in cell.stdout, "retry" in cell.said()) == (None, True, False)


@cluster
@on_test_bed
def test_pre_emption_between_reading_the_job_and_its_pods_is_no_loss(kernel, home, priority, monkeypatch):
    kernel.start(f"%%train --queue team --name late --nodes 2 --priority {priority}\nprint('ran')")
    admit(home, "late")
    kernel.until(lambda cell: "quota" in cell.said("status") and (home / "jobs/late/source.json").exists())
    (pod,) = objects("pods", selector(home, "late"))
    list_pods = Handle.polled_pods

    def set_finalizers(finalizers):
        patch = json.dumps({"metadata": {"finalizers": finalizers}})
        kubectl("patch", "pod", pod["metadata"]["name"], "--type=merge", "-p", patch, "-n", NAMESPACE, config=ADMIN)

    def pre_empt_first(*arguments):
        admit(home, "late", False)
        eventually(lambda: "deletionTimestamp" in objects("pods", selector(home, "late"))[0]["metadata"])
        return list_pods(*arguments)

    monkeypatch.setattr(Handle, "polled_pods", pre_empt_first)
    job = JobFolder(home / "jobs/late")
    set_finalizers([*pod["metadata"]["finalizers"], "example.com/slow-to-leave"])
    try:
        seen = backend_of(job).inspect(job)
    finally:
        monkeypatch.setattr(Handle, "polled_pods", list_pods)
        set_finalizers(None)
    assert (seen.failure, seen.is_over) == ("", False)
    kernel.until(lambda cell: "Queued in team" in cell.said("status"))


@cluster
def test_pre_emption_is_named_and_with_retries_the_job_resumes(kernel, home):
    kernel.start(f"%%train --queue team --name once{SLEEP}")
    admit(home, "once")
    kernel.until(lambda cell: cell.stdout)
    admit(home, "once", False)
    assert "The queue team pre-empted the job. With --retries it would wait" in kernel.finish().error[1]

    kernel.run(MODEL)
    kernel.start(f"%%train --queue team --name again --retries 1{TRAINING}")
    admit(home, "again")
    kernel.until(lambda cell: "waiting" in cell.stdout)
    admit(home, "again", False)
    kernel.until(lambda cell: "Queued in team" in cell.said("status"))
    admit(home, "again")
    assert not kernel.finish().error
    assert kernel.value("[resumed[0], model.steps]") == [1, 30]


@pytest.fixture
def kueue(tenant):
    """Its two kinds, without their schemas and without its controller."""
    names = []
    for kind in ("LocalQueue", "Workload"):
        plural, schema = f"{kind.lower()}s", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        version = {"name": "v1beta2", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
        body = {"group": "kueue.x-k8s.io", "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
        head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
        head["metadata"] = {
            "name": f"{plural}.kueue.x-k8s.io",
            "annotations": {"api-approved.kubernetes.io": "unapproved"},
        }
        names.append(head["metadata"]["name"])
        tenant.admin("apply", "--filename", "-", manifest=head | {"spec": body | {"versions": [version]}})
    tenant.admin("wait", "--for=condition=Established", "crd", *names)
    grant(tenant, "list", *names)

    def create(kind, metadata, **rest):
        manifest = {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": kind, "metadata": metadata, **rest}
        tenant.admin("create", "--filename", "-", manifest=manifest)

    yield create
    tenant.admin("delete", "crd", *names)


@cluster
@on_test_bed
def test_queue_is_checked_and_its_reason_is_shown(kernel, tenant, kueue, home):
    line = f"%%train --kubeconfig {tenant.path} --queue"
    kueue("LocalQueue", {"name": "nightly"})
    assert "Did you mean nightly?" in kernel.refusal(f"{line} nighty\n1")
    assert "Add --kind tfjob, which is admitted whole" in kernel.refusal(f"{line} nightly --ps 1\n1")
    kernel.run(f"{line} nightly --name held --background\n1")
    (job,) = objects("jobs", selector(home, "held"), config=tenant.path)
    why = "couldn't assign flavors to pod set main: insufficient unused quota for cpu in flavor default, 1 more needed"
    condition = {"type": "QuotaReserved", "status": "False", "reason": "Pending", "message": why}
    labels = {"kueue.x-k8s.io/job-uid": job["metadata"]["uid"]}
    kueue("Workload", {"name": "job-held", "labels": labels}, status={"conditions": [condition]})
    eventually(lambda: why in kernel.command("get held")["reason"])


def test_reader_has_no_scheduling_gates():
    spec = JobSpec(storage="claim")
    (made,) = KINDS["job"].objects(manifests.Launch(spec, "job", "0" * 6, "image"))
    made["spec"]["template"]["spec"]["schedulingGates"] = [{"name": "kueue.x-k8s.io/topology"}]
    assert "schedulingGates" not in manifests.reader(made, KINDS["job"].first_pod(made, spec), spec)["spec"]


@cluster
def test_quota_on_a_trainjobs_child_is_shown(kernel, tenant, trainjobs):
    tenant.limit("none", "pods=0")
    kernel.start(f"{trainjobs}\n1")
    kernel.until(lambda cell: "room in the namespace's quota (exceeded quota: none" in cell.said("status"))
    kernel.interrupt()
    assert "was stopped" in kernel.finish().error[1]


@cluster
def test_trainjob_keeps_its_runtimes_tolerations_takes_a_patch_and_refuses_mpi(kernel, tenant, trainjobs, folder, home):
    theirs = {"key": "pool", "operator": "Exists"}
    pod = {"containers": [{"name": "node", "image": "python:3.11-slim"}], "tolerations": [theirs]}
    jobs = {"spec": {"replicatedJobs": [{"name": "node", "template": {"spec": {"template": {"spec": pod}}}}]}}
    for policy in ("torch", "mpi"):
        head = {"apiVersion": KINDS["trainjob"].api_version, "kind": "TrainingRuntime", "metadata": {"name": policy}}
        tenant.admin(
            "create", "--filename", "-", manifest=head | {"spec": {"mlPolicy": {policy: {}}, "template": jobs}}
        )
    assert "uses MPI" in kernel.refusal(f"{trainjobs} --runtime mpi\n1")
    line = f"{trainjobs} --runtime torch --toleration team --pod-patch patch.yaml"
    (folder / "patch.yaml").write_text("securityContext: {runAsUser: 7}\nhostIPC: true\ncontainers: [{tty: true}]")
    assert "fields of --pod-patch: containers.tty, hostIPC. Use --kind job" in kernel.refusal(f"{line}\n1")
    (folder / "patch.yaml").write_text("securityContext: {runAsUser: 7}")
    assert kernel.run(f"{line} --name patched --keep-instances{WHO}").stdout == "7\n"
    (made,) = objects("pods", selector(home, "patched"), config=tenant.path)
    assert made["spec"]["tolerations"][:2] == [theirs, {"key": "team", "operator": "Exists"}]


def test_pytorchjob_of_several_nodes_has_no_master_to_wait_for():
    (made,) = KINDS["pytorchjob"].objects(
        manifests.Launch(JobSpec(kind="pytorchjob", nodes=3), "job", "0" * 6, "image")
    )
    assert {role: each["replicas"] for role, each in made["spec"]["pytorchReplicaSpecs"].items()} == {"Worker": 3}


def waiting(reason, message):
    state = {"waiting": {"reason": reason, "message": message}}
    return {"phase": "Pending", "containerStatuses": [{"name": "trainer", "state": state}]}


PULL = 'failed to pull and unpack image "denied/torch:1": failed to resolve reference "denied/torch:1": '
FAILED_INIT = {"name": "init-pytorch", "image": "alpine", "state": {"terminated": {"exitCode": 1, "reason": "Error"}}}
OUTGROWN = "Pod ephemeral local storage usage exceeds the total limit of containers 1Gi. "


@pytest.mark.parametrize(
    ("status", "failure", "wait"),
    [
        (waiting("ErrImagePull", PULL + "unexpected status from HEAD request: 429 Too Many Requests"), "", "429"),
        (waiting("ErrImagePull", PULL + "something that no registry has said before"), "", "Waiting for the image"),
        (waiting("ErrImagePull", PULL + "denied/torch:1: not found"), "Check --image", ""),
        (waiting("ErrImagePull", PULL + "pull access denied, repository does not exist"), "Check --image", ""),
        (waiting("ImagePullBackOff", 'Back-off pulling image "denied/torch:1"'), "", "Back-off"),
        (waiting("CreateContainerError", "context deadline exceeded"), "", "Waiting for the container"),
        (waiting("CreateContainerConfigError", 'secret "key" not found'), "cannot start", ""),
        ({"phase": "Failed", "initContainerStatuses": [FAILED_INIT]}, "init container init-pytorch of the pod", ""),
        ({"phase": "Failed", "reason": "Evicted", "message": OUTGROWN}, "with --disk", ""),
    ],
)
def test_only_final_trouble_fails_a_pod(status, failure, wait):
    metadata = {"name": "pod", "labels": {}, "creationTimestamp": "2026-01-01T00:00:00Z"}
    pod = {"metadata": metadata, "spec": {"containers": [{"name": "trainer", "image": "denied/torch:1"}]}}
    pod["status"] = status | {"conditions": [{"type": "PodScheduled", "status": "True"}]}
    seen = diagnose({"kind": "Job", "metadata": metadata, "spec": {}}, [pod], JobSpec(), lambda about: [], now=0)
    assert (failure in seen.failure, bool(seen.failure), wait in seen.waiting) == (True, bool(failure), True)


@pytest.mark.parametrize(("is_suspended", "has_failed"), [("True", False), ("False", True)])
def test_leaving_pod_is_no_loss_while_the_controller_has_yet_to_notice_an_admission(is_suspended, has_failed):
    admitted, made = "2026-01-01T00:00:00Z", "2026-01-01T00:00:05Z"
    condition = {"type": "Suspended", "status": is_suspended, "lastTransitionTime": admitted}
    job = {"kind": "Job", "metadata": {"creationTimestamp": admitted}, "spec": {"suspend": False}}
    metadata = {"name": "late-0", "creationTimestamp": made, "deletionTimestamp": made, "labels": {}, "annotations": {}}
    pod = {
        "metadata": metadata,
        "spec": {"containers": [{"name": "node", "image": "python"}]},
        "status": {"phase": "Running"},
    }
    seen = diagnose(job | {"status": {"conditions": [condition]}}, [pod], JobSpec(nodes=2), lambda about: [], now=0)
    assert seen.failure == ("One of the job's pods was deleted or evicted. Run the job again." if has_failed else "")
