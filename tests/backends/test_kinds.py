"""Kubeflow's job kinds, and roles. The cluster needs their CRDs, and operators or stand-ins for them."""

import json
import os
from pathlib import Path

import pytest

from jupyter_trainer.backends.kubernetes.diagnosis import diagnose
from jupyter_trainer.options.spec import JobSpec
from tests.sessions.test_sessions import labels
from tests.support.backends import ADMIN, kubectl, leftovers, objects, selector
from tests.support.editor import Editor
from tests.support.events import WRITE, scalar
from tests.support.kernel import eventually
from tests.watching.test_debug import offered

cluster = pytest.mark.backends("kubernetes")
KINDS = ["trainjob", "tfjob", "pytorchjob"]
CRDS = os.environ.get("TEST_CRDS")
# Every instance listens at its own address in TF_CONFIG, and the first calls them all.
ROLL_CALL = """
import json, os, socket, time
from jupyter_trainer import this_job
config = json.loads(os.environ["TF_CONFIG"])
role, index = config["task"]["type"], config["task"]["index"]
def split(address): return address.rpartition(":")[0], int(address.rpartition(":")[2])
print(this_job.role, index, os.environ.get("NVIDIA_VISIBLE_DEVICES"))
if this_job.rank:
    with socket.create_server(("", split(config["cluster"][role][index])[1])) as server:
        server.accept()[0].sendall(f"{role}-{index}".encode())
    time.sleep(600 if role == "ps" or "chief" in config["cluster"] else 0)
answers = []
for address in [each for addresses in config["cluster"].values() for each in addresses] * (not this_job.rank):
    while address != config["cluster"][role][0]:
        try: answers.append(socket.create_connection(split(address)).recv(99).decode()); break
        except OSError: time.sleep(0.2)
"""


@pytest.fixture
def kind(request, crds):
    with crds if request.param == "trainjob" else open(os.devnull):
        yield request.param


@cluster
@pytest.mark.parametrize("kind", KINDS, indirect=True)
def test_cell_has_logs_results_errors_events_and_a_debugger(kernel, kind, home):
    kernel.run(f"data = {scalar('loss', 1, 0.5)}")
    cell = kernel.start(
        f"%%train --kind {kind} --nodes 2 --name both --debug --debug-rank 1 -e GREETING=hi --data training-data:/mnt"
        f"{WRITE}write(data); print(os.environ['GREETING'], os.environ['RANK'], os.path.ismount('/mnt')); kept = 1\n"
        "breakpoint()\nif this_job.rank: raise KeyError(kept)\ntime.sleep(600)"
    )
    editor = Editor(offered(kernel)[0])
    editor.stopped()
    label = selector(home, "both")
    assert [each["kind"].lower() for each in objects(f"{kind}s", label)] == [kind]
    kernel.until(lambda cell: cell.stdout.count("\n") == 2)
    editor.evaluate("kept = 2")
    editor.go()
    assert kernel.finish().error == ("KeyError", "2")
    assert sorted(cell.stdout.splitlines()) == ["[rank 0] hi 0 True", "[rank 1] hi 1 True"]
    assert kernel.value("kept") == 1
    assert len(list((home / "jobs/both/logs").rglob("*tfevents*"))) == 2
    eventually(lambda: not leftovers("kubernetes", label) and not objects(f"{kind}s", label))


@cluster
@pytest.mark.parametrize("kind", KINDS, indirect=True)
def test_queued_job_is_labelled_and_waits(kernel, kind, home):
    kernel.run(f"%%train --kind {kind} --queue night --name late --background\n1")
    eventually(lambda: "Queued in night" in kernel.command("get")["reason"])
    (made,) = objects(f"{kind}s", selector(home, "late"))
    assert made["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "night"
    kernel.run("%train delete")


@cluster
@pytest.mark.parametrize("kind", ["trainjob"], indirect=True)
def test_failed_trainjob_is_not_run_again_and_never_looks_complete(kernel, kind, home):
    cell = kernel.attempt(f"%%train --kind {kind} --name once --keep-instances\nprint('ran'); 1 / 0")
    assert (cell.stdout, cell.error[0]) == ("ran\n", "ZeroDivisionError")

    def restarted():
        (pod,) = objects("pods", selector(home, "once"))
        (status,) = pod["status"]["containerStatuses"]
        return status["restartCount"] and "running" not in status["state"] and (pod["metadata"]["name"], status)

    name, status = eventually(restarted)
    assert (status["lastState"]["terminated"]["exitCode"], kubectl("logs", name)) == (70, "")
    assert "Complete" not in json.dumps(objects("trainjobs", selector(home, "once"))[0].get("status"))


@cluster
@pytest.mark.skipif(not CRDS, reason="TEST_CRDS does not name a folder with the CRDs of older TrainJobs")
@pytest.mark.parametrize("kind", ["trainjob"], indirect=True)
@pytest.mark.thorough
def test_older_trainjobs_are_told_apart_and_a_missing_crd_is_named(kernel, kind, home):
    def install(name, field):
        kubectl("replace", "-f", str(Path(CRDS, name)), config=ADMIN)
        trial = {"apiVersion": "trainer.kubeflow.org/v1alpha1", "kind": "TrainJob", "metadata": {"name": "probe"}}
        trial["spec"] = {"runtimeRef": {"name": "torch-distributed"}, field: []}
        eventually(lambda: succeeds("create", "--dry-run=server", "-f", "-", manifest=trial))

    def succeeds(*words, **options):
        try:
            return kubectl(*words, **options)
        except AssertionError:
            return False

    try:
        for release, field in (("2.1", "podTemplateOverrides"), ("2.0", "podSpecOverrides")):
            install(f"trainjobs-{release}.yaml", field)
            name = f"shape-{release[-1]}"
            kernel.run(f"%%train --kind {kind} --name {name} --keep-instances\nanswer = {release}")
            assert kernel.value("answer") == float(release)
            assert field in objects("trainjobs", selector(home, name))[0]["spec"]
            kernel.run("%train delete")
        assert "Trainer 2.0 cannot carry --label" in kernel.refusal(f"%%train --kind {kind} --label a=b\n1")
        unserved = '[{"op": "replace", "path": "/spec/versions/0/served", "value": false}]'
        kubectl("patch", "crd", "trainjobs.trainer.kubeflow.org", "--type=json", "-p", unserved, config=ADMIN)
        eventually(lambda: "trainjobs" not in kubectl("get", "--raw", "/apis/trainer.kubeflow.org/v1alpha1"))
        assert "no TrainJobs: they need Kubeflow Trainer" in kernel.refusal(f"%%train --kind {kind}\n1")
    finally:
        install("trainjobs.crd.yaml", "runtimePatches")


@cluster
@pytest.mark.parametrize("kind", ["trainjob"], indirect=True)
@pytest.mark.usefixtures("usual_runtime_class")
def test_what_a_trainjob_cannot_carry_is_refused_with_the_way_out(kernel, kind):
    line = f"%%train --kind {kind}"
    assert "cannot carry --runtime-class. Use --kind job" in kernel.refusal(f"{line} --runtime-class nvidia\n1")
    assert "Use --kind tfjob" in kernel.refusal(f"{line} --ps 1\n1")
    assert "Did you mean torch-distributed?" in kernel.refusal(f"{line} --runtime torch-distribute\n1")
    cell = kernel.run(f"{line} --runtime torch-distributed --image python:3.11-slim --gpus 1 --no-gpu-check\n1")
    assert "runtime class nvidia, which a TrainJob cannot set" in cell.warnings


def test_object_that_no_operator_takes_up_says_so():
    made = {"kind": "TFJob", "metadata": {"creationTimestamp": "2026-01-01T00:00:00Z"}, "spec": {}}
    seen = diagnose(made, [], JobSpec(kind="tfjob"), lambda about: [], now=1_767_225_660)
    assert seen.waiting.startswith("Nothing has taken up the TFJob. Check that Kubeflow's Training Operator v1")


def roll_call(kernel, options, first, others):
    kernel.run(f"%%train --name roles {options}{ROLL_CALL}")
    assert sorted(kernel.value("answers")) == others
    instances = {each["name"]: each["status"] for each in kernel.command("get")["instances"]}
    assert sorted(instances) == sorted(f"roles-{name}" for name in [first, *others])
    assert (instances[f"roles-{first}"], instances["roles-ps-0"]) == ("Complete", "Stopped")
    assert kernel.run("%train logs -i roles-ps-0").stdout.startswith("ps 0 ")


@pytest.mark.backends("local", "podman")
def test_job_ends_with_its_workers_and_stops_its_parameter_servers(kernel):
    roll_call(kernel, "--workers 2 --ps 1", "worker-0", ["ps-0", "worker-1"])


@pytest.mark.backends("local", "docker")
def test_job_ends_with_its_chief(kernel):
    roll_call(kernel, "--chief --ps 1 --ps-image python:3.11-slim", "chief-0", ["ps-0", "worker-0"])
    assert "Drop --nproc" in kernel.refusal("%%train --ps 1 --nproc 2\n1")


@cluster
@pytest.mark.parametrize("kind", ["job", pytest.param("tfjob", marks=pytest.mark.thorough)], indirect=True)
@pytest.mark.usefixtures("usual_runtime_class")
def test_only_workers_get_gpus_and_each_role_its_image(kernel, kind, home):
    options = f"--kind {kind} --chief --ps 1 --gpus 1 --no-gpu-check --ps-image python:3.12-slim --keep-instances"
    roll_call(kernel, options, "chief-0", ["ps-0", "worker-0"])
    found = [
        (container["image"], "nvidia.com/gpu" in container["resources"].get("limits", {}))
        for pod in objects("pods", selector(home, "roles"))
        for container in pod["spec"]["containers"]
    ]
    assert sorted(found) == [("python:3.11-slim", False), ("python:3.11-slim", True), ("python:3.12-slim", False)]


@cluster
@pytest.mark.parametrize(
    "kind", [KINDS[0], *(pytest.param(kind, marks=pytest.mark.thorough) for kind in KINDS[1:])], indirect=True
)
@pytest.mark.thorough
def test_session_lasts_and_is_saved(kernel, kind, home):
    kernel.run(
        f"%%train --session s --keep-above 1k --kind {kind} --nodes 2\n"
        "from jupyter_trainer import this_job; big = [this_job.rank] * 900"
    )
    assert sorted(kernel.run("%%train --session s\nprint(big[0])").stdout.splitlines()) == ["[rank 0] 0", "[rank 1] 1"]
    (label,) = labels(home)
    kernel.run("%train end s")
    eventually(lambda: not leftovers("kubernetes", label))
    assert kernel.value("len(big)") == 900
