"""The pod without GPUs in which results wait, so that a job on Kubernetes can free its own."""

import json
import os
import signal
import time

import pytest

from jupyter_trainer.backends import backend_for
from jupyter_trainer.backends.kubernetes import api
from jupyter_trainer.backends.kubernetes.stream import ForwardStream
from jupyter_trainer.options.spec import JobSpec
from jupyter_trainer.runtime.protocol import network
from jupyter_trainer.runtime.worker.holder_link import QUIET_S
from tests.support.backends import configure, objects, selector
from tests.support.cluster import on_test_bed
from tests.support.events import WRITE, scalar
from tests.support.kernel import eventually

pytestmark = [pytest.mark.backends("kubernetes"), on_test_bed]
thorough = pytest.mark.thorough
GPU = "nvidia.com/gpu"
BEGUN = "import time; print('begun'); time.sleep(2)\n"
HOLDER = "jupyter-trainer/part=holder"


@pytest.fixture
def namespace(tenant, backend, home):
    """Jobs have a GPU, and an account with the manual's Role and no more."""
    configure(gpus=1, no_gpu_check=True, runtime_class="none")
    return tenant


@pytest.fixture
def train(namespace):
    return f"%%train --kubeconfig {namespace.path}"


def listed(namespace, kinds, label=""):
    return json.loads(namespace.admin("get", kinds, "--selector", label, "--output", "json"))["items"]


def gpu_phases(namespace):
    pods = listed(namespace, "pods")
    return [pod["status"]["phase"] for pod in pods if GPU in pod["spec"]["containers"][0]["resources"]["limits"]]


def await_free_gpus(namespace, pods=1):
    eventually(lambda: [each in ("Succeeded", "Failed") for each in gpu_phases(namespace)] == [True] * pods, 120)


def await_nothing_left(namespace):
    eventually(lambda: not listed(namespace, "jobs,pods,secrets,services", "app.kubernetes.io/managed-by"))


def abandon(kernel, cell):
    """Kill the kernel while the cell runs."""
    kernel.start(cell)
    kernel.until(lambda cell: "begun" in cell.stdout)
    kernel.kill()


def test_unfetched_job_frees_its_gpus_and_all_of_it_arrives_later(new_kernel, namespace, train, home, folder):
    namespace.admin("label", "namespace", namespace.name, "pod-security.kubernetes.io/enforce=restricted")
    first = new_kernel()
    first.run(f"items, data = [1], {scalar('loss', 1, 0.5)}")
    abandon(
        first,
        f"{train} --name left\n{WRITE}{BEGUN}write(data); items.append(2); large = os.urandom(1 << 20) * 20\n"
        "open('out', 'w').write('file'); (this_job.checkpoint_dir / 'last').write_text('weights')\n"
        "print('ended'); raise KeyError('late')",
    )
    await_free_gpus(namespace)
    # An autoscaler removes the free node, and so the pod.
    namespace.admin("delete", "pods", "--selector", "jupyter-trainer/id")
    (holder,) = listed(namespace, "pods")
    assert not any("projected" in volume for volume in holder["spec"]["volumes"])
    cluster = api.connect(api.choose(str(namespace.path), None, None))
    with pytest.raises(ConnectionError):
        network.connection_over(ForwardStream(cluster, holder["metadata"]["name"], 29400), b"another secret")

    second = new_kernel()
    cell = second.attempt("%train attach left")
    assert (cell.stdout, cell.error) == ("begun\nended\n", ("KeyError", "'late'"))
    assert second.value("[items, len(large), open('out').read()]") == [[1, 2], 20 << 20, "file"]
    assert (home / "jobs/left/checkpoints/last").read_text() == "weights"
    assert (home / "jobs/left/logs/r0/events.out.tfevents.1.host").read_bytes() == scalar("loss", 1, 0.5)
    await_nothing_left(namespace)


def test_idle_session_frees_its_gpus_and_keeps_its_values_and_an_unfetched_cell(new_kernel, namespace, train):
    first = new_kernel()
    cell = first.run(f"{train} --session s --keep-above 1k --keep-warm 5s\nbig, small = [0] * 900, [1]")
    assert "moves to a small pod without GPUs" in cell.said()
    abandon(first, f"%%train --session s --name last\n{BEGUN}big[0] = 7; print('ended'); open('out', 'w').close()")
    await_free_gpus(namespace)
    second = new_kernel()
    assert second.run("%train attach last").stdout == "begun\nended\n"
    second.run("%train fetch big")
    assert second.value("[big[0], small, open('out').read()]") == [7, [1], ""]
    await_nothing_left(namespace)


def test_job_takes_a_quotas_last_room_and_says_that_it_has_no_holder(new_kernel, namespace, train):
    namespace.limit("tight", "pods=1")
    cell = new_kernel().run(f"{train}\nprint('ran')")
    assert cell.stdout == "ran\n"
    assert "exceeded quota: tight" in cell.said("note")
    assert "the first pod keeps them, and its GPUs" in cell.said("note")
    await_nothing_left(namespace)


def test_manifests_of_a_holder_lack_the_jobs_queue_gpus_and_claims():
    options = {"gpus": 1, "queue": "team", "data": ("claim:/mnt",), "selector": {"pool": "gpu"}}
    labels = {"kueue.x-k8s.io/priority-class": "high", "team": "ml"}
    job, _, *holder = backend_for(JobSpec(backend="kubernetes", label=labels, **options)).render("job")
    assert [each["kind"] for each in holder] == ["Job", "Secret", "Service"]
    assert not any(word in json.dumps(holder) for word in ("kueue", "suspend", GPU, "claim", "pool"))
    assert holder[0]["spec"]["template"]["metadata"]["labels"]["team"] == "ml"
    assert job["spec"]["ttlSecondsAfterFinished"] == 14 * 86400


@pytest.mark.parametrize(
    ("options", "has_holder", "own_hold_s"),
    [
        ({"gpus": 1}, True, 12 * 3600),
        ({"gpus": 1, "hold": 600}, True, 600),
        ({"gpus": 1, "hold": 0}, False, 0),
        ({"gpus": 1, "storage": "claim"}, False, 12 * 3600),
        ({}, False, 7 * 86400),
        ({"hold": 12 * 3600}, False, 12 * 3600),
    ],
)
def test_only_a_pod_without_gpus_waits_for_a_week(options, has_holder, own_hold_s):
    backend = backend_for(JobSpec(backend="kubernetes", **options))
    assert (backend.layout.has_holder, backend.hold_s) == (has_holder, own_hold_s)


@thorough
def test_warm_job_moves_too_and_the_next_gets_new_pods(new_kernel, namespace, train):
    first = new_kernel()
    first.run(f"{train} --keep-warm 5m --hold 720h\nx = 1")
    abandon(first, f"{train} --keep-warm 5m --hold 720h --name warm\n{BEGUN}y = x + 1")
    await_free_gpus(namespace)
    (job,) = listed(namespace, "jobs", "jupyter-trainer/id")
    assert job["spec"]["ttlSecondsAfterFinished"] > 720 * 3600
    second = new_kernel()
    second.run("%train attach warm")
    await_nothing_left(namespace)
    assert second.run(f"{train} --keep-warm 1s\ny + 1").result == "3"
    eventually(lambda: not listed(namespace, "pods", HOLDER))


@thorough
def test_trials_take_turns_on_a_gpu_with_no_kernel_and_then_free_it(new_kernel, namespace, train):
    namespace.limit("tight", f"requests.{GPU}=1")
    first = new_kernel()
    first.run(f"{train} --name tried --sweep x=[1,2] --background\nimport time; time.sleep(3); y = 10 * x")
    first.kill()
    await_free_gpus(namespace, pods=2)
    assert not listed(namespace, "pods", HOLDER)
    second = new_kernel()
    for number in (1, 2):
        second.run(f"%train attach tried-t{number}")
        assert second.value("y") == 10 * number
    await_nothing_left(namespace)


@thorough
def test_trial_that_fills_the_quota_runs_without_a_dealer(kernel, namespace, train):
    namespace.limit("tight", "pods=1")
    cell = kernel.run(f"{train} --gpus 0 --as sweep --sweep x=[1,2] --max-parallel 1\ny = 10 * x")
    assert "one trial fills the quota" in cell.warnings
    assert kernel.value("[row['y'] for row in sweep.table()]") == [10, 20]


@thorough
def test_another_machine_reads_the_log_and_takes_the_results(new_kernel, namespace, train, tmp_path):
    abandon(new_kernel(), f"{train} --name shared --nodes 2\n{BEGUN}x = 5")
    await_free_gpus(namespace, pods=2)
    (there := tmp_path / "there").mkdir()
    other = dict.fromkeys(("JUPYTER_TRAINER_HOME", "JUPYTER_CONFIG_DIR"), str(there))
    second = new_kernel(there, KUBECONFIG=str(namespace.path), **other)
    eventually(lambda: [(job["name"], job["status"]) for job in second.command("list")] == [("shared", "Complete")])
    assert second.run("%train logs shared").stdout == "begun\n"
    second.run("%train attach shared")
    assert second.value("x") == 5
    await_nothing_left(namespace)


@thorough
@pytest.mark.parametrize("kind", ["trainjob", "pytorchjob"])
def test_failed_job_of_an_operator_frees_its_gpus(new_kernel, home, crds, kind):
    first = new_kernel()
    with crds:
        abandon(first, f"%%train --gpus 1 --no-gpu-check --runtime-class none --kind {kind} --name op\n{BEGUN}1 / 0")
        label = (
            "jupyter-trainer/holder="
            + objects(f"{kind}s", selector(home, "op"))[0]["metadata"]["labels"]["jupyter-trainer/holder"]
        )
        theirs = f"{label},!jupyter-trainer/part"
        eventually(lambda: [pod["status"]["phase"] for pod in objects("pods", theirs)] in (["Succeeded"], ["Failed"]))
        assert new_kernel().attempt("%train attach op").error[0] == "ZeroDivisionError"
    eventually(lambda: not objects("jobs,pods,secrets,services", label))


@thorough
@pytest.mark.parametrize("trouble", ["absent", "full"])
def test_job_keeps_its_results_while_its_holder_cannot(new_kernel, namespace, train, trouble):
    abandon(new_kernel(), f"{train} --name kept --disk 100Mi\n{BEGUN}import os; large = os.urandom(30 << 20)")
    if trouble == "absent":
        namespace.admin("delete", "jobs", "--selector", HOLDER)
    else:
        (holder,) = eventually(lambda: [p for p in listed(namespace, "pods", HOLDER) if p["status"].get("podIP")])
        fill = "open('/jupyter-trainer/run/deposits/filler', 'wb').write(bytes(70 << 20))"
        namespace.admin("exec", holder["metadata"]["name"], "--", "python3", "-c", fill)
    time.sleep(2 * QUIET_S)
    assert gpu_phases(namespace) == ["Running"]
    second = new_kernel()
    second.run("%train attach kept")
    assert second.value("len(large)") == 30 << 20


@thorough
@pytest.mark.parametrize("is_cut_off", [False, True])
def test_notebook_that_comes_during_the_move_loses_nothing(new_kernel, namespace, train, home, is_cut_off):
    made = "import os, zlib; large = os.urandom(300 << 20); check = zlib.crc32(large)"
    abandon(new_kernel(), f"{train} --name met\n{BEGUN}{made}")
    kernel = new_kernel()
    (holder,) = eventually(lambda: [pod for pod in listed(namespace, "pods", HOLDER) if pod["status"].get("podIP")])
    wait = "import glob, time\nwhile not glob.glob('/jupyter-trainer/run/deposits/*/data/*'): time.sleep(0.01)"
    namespace.admin("exec", holder["metadata"]["name"], "--", "python3", "-c", wait)
    kernel.start("%train attach met")
    if is_cut_off:
        eventually(lambda: any((home / "jobs/met/data").glob("*")))
        kernel.kill()
        await_free_gpus(namespace)
        (kernel := new_kernel()).start("%train attach met")
    assert not kernel.finish().error
    assert kernel.value("[len(large), zlib.crc32(large) == check]") == [300 << 20, True]
    await_nothing_left(namespace)


@thorough
def test_cell_of_a_sleeping_laptop_frees_its_gpus_and_ends_when_that_wakes(new_kernel, namespace, train):
    kernel = new_kernel()
    kernel.start(f"{train}\n{BEGUN}print('ended'); 6 * 7")
    kernel.until(lambda cell: cell.stdout)
    os.killpg(kernel.manager.provisioner.pgid, signal.SIGSTOP)
    try:
        await_free_gpus(namespace)
    finally:
        os.killpg(kernel.manager.provisioner.pgid, signal.SIGCONT)
    assert (kernel.finish().stdout, kernel.cell.result) == ("begun\nended\n", "42")
    await_nothing_left(namespace)


@thorough
def test_living_kernel_fetches_from_the_holder_and_ends_one_that_has_nothing_for_it(new_kernel, namespace, train):
    kernel = new_kernel()
    kernel.run("log = []")
    kernel.run(f"{train} --session s --keep-above 1k --keep-warm 2s\nbig = [log] * 900")
    await_free_gpus(namespace)
    assert kernel.value("big[0] is log")
    await_nothing_left(namespace)
    kernel.run(f"{train} --session t --keep-warm 2s\nlog.append(1)")
    await_nothing_left(namespace)
    assert kernel.run("%%train --session t\nlog").result == "[1]"


@thorough
def test_session_without_a_holder_stays_with_its_small_values(new_kernel, namespace, train):
    namespace.limit("tight", "pods=1")
    first = new_kernel()
    assert "exceeded quota" in first.run(f"{train} --session s --keep-warm 2s\nsmall = [1]").said("note")
    first.kill()
    time.sleep(QUIET_S)
    assert new_kernel().run("%%train --session s\nsmall").result == "[1]"


@thorough
def test_session_begins_again_with_what_its_holder_has(new_kernel, namespace, train):
    first = new_kernel()
    first.run(f"{train} --session s --nodes 2 --keep-warm 2s\nsmall = [1]")
    first.kill()
    await_free_gpus(namespace, pods=2)
    namespace.admin("delete", "pods", "--selector", "jupyter-trainer/id")
    second = new_kernel()
    assert [(each["status"], each["gpus"]) for each in second.command("sessions")] == [("Saved", 0)]
    assert second.run("%%train --session s\nsmall + [2]").result == "[1, 2]"
    await_nothing_left(namespace)


@thorough
def test_cell_that_has_cost_a_session_its_process_frees_the_gpus_and_is_explained(new_kernel, namespace, train):
    abandon(new_kernel(), f"{train} --session s --name crash\n{BEGUN}print('last words'); import os; os.abort()")
    await_free_gpus(namespace)
    cell = new_kernel().attempt("%train attach crash")
    assert "last words" in cell.stdout
    assert "Session s was lost" in cell.error[1]


@thorough
@pytest.mark.parametrize("loss", ["expiry", "deletion"])
def test_loss_in_the_holder_is_named(new_kernel, namespace, train, loss):
    abandon(new_kernel(), f"{train} --name late --hold {'15s' if loss == 'expiry' else '1h'}\n{BEGUN}")
    await_free_gpus(namespace)
    if loss == "expiry":
        eventually(lambda: not listed(namespace, "jobs,pods", HOLDER))
    else:
        namespace.admin("delete", "pods", "--selector", HOLDER)
    assert "were moved to a pod of the Job holder-late" in new_kernel().refusal("%train attach late")


@thorough
def test_holder_gives_way_to_a_job_that_leaves_its_queue(new_kernel, namespace, train):
    namespace.limit("tight", "pods=1")
    kernel = new_kernel()
    kernel.start(f"{train} --name queued --queue team\nprint('ran')")
    eventually(lambda: listed(namespace, "pods", HOLDER))
    namespace.admin("patch", "job", "queued", "--patch", '{"spec": {"suspend": false}}')
    cell = kernel.finish()
    assert (cell.stdout, "the job needs its room in the quota" in cell.said("note")) == ("ran\n", True)
