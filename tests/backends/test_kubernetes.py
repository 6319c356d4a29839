"""Kubernetes, with the account that is confined to one namespace unless a test sets up another."""

import base64
import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from jupyter_trainer import TrainerClient
from jupyter_trainer.backends import backend_for
from jupyter_trainer.runtime.protocol import network
from tests.support.backends import ADMIN, kubectl, leftovers, objects, selector
from tests.support.cluster import PATCH, flat_config, nvidia_class, on_test_bed
from tests.support.kernel import eventually

pytestmark = pytest.mark.backends("kubernetes")
SLEEP = "\nimport time; print('in'); time.sleep(600)"


def pods(home, job, **options):
    return objects("pods", selector(home, job), **options)


@pytest.mark.thorough
def test_no_port_forward_of_many_is_lost_in_its_handshake(kernel):
    kernel.start(f"%%train --name busy{SLEEP}")
    kernel.until(lambda cell: cell.stdout)
    folder = TrainerClient().get_job("busy").folder

    backend = backend_for(folder.spec)

    def fetch_cell(_):
        with network.connection_over(backend.connect(folder), folder.secret.read_bytes()) as connection:
            channel = connection.open()
            channel.send({"kind": "cell"})
            return channel.receive()[1]

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(fetch_cell, range(150))) == {folder.cell.read_bytes()}
    kernel.interrupt()
    kernel.finish()


@on_test_bed
def test_placement_and_ownership(kernel, home, folder):
    (folder / "patch.yaml").write_text(PATCH)
    kernel.run("import os; os.environ['TOKEN'] = 'hunter' + '2'")
    kernel.start(
        "%%train --name placed --nodes 2 --selector kubernetes.io/os=linux --toleration team=ml:NoSchedule "
        "--service-account default-editor --image-pull-secret key --label a=b --annotation "
        "'note=$(x) y' --packages six "
        "--priority system-cluster-critical --pod-patch patch.yaml --secret-env TOKEN\n"
        "import six, tempfile; tempfile.TemporaryFile(); open('out', "
        "'w').write(f'{os.getuid()} {os.access(\"/\", os.W_OK)}')" + SLEEP
    )
    kernel.until(lambda cell: cell.stdout.count("in") == 2)
    made = {each["kind"]: each for each in leftovers("kubernetes", selector(home, "placed"))}
    pod, metadata = made["Pod"]["spec"], made["Pod"]["metadata"]
    assert (pod["nodeSelector"], pod["serviceAccountName"]) == ({"kubernetes.io/os": "linux"}, "default-editor")
    assert (pod["priorityClassName"], pod["imagePullSecrets"]) == ("system-cluster-critical", [{"name": "key"}])
    assert {"key": "team", "operator": "Equal", "value": "ml", "effect": "NoSchedule"} in pod["tolerations"]
    assert (metadata["labels"]["a"], metadata["labels"]["sidecar.istio.io/inject"]) == ("b", "false")
    assert metadata["annotations"]["note"] == "$(x) y"
    assert metadata["annotations"]["karpenter.sh/do-not-disrupt"] == "true"
    assert metadata["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false"
    for kind in ("Pod", "Secret", "Service"):
        assert made[kind]["metadata"]["ownerReferences"][0]["uid"] == made["Job"]["metadata"]["uid"]
    assert "hunter2" not in json.dumps(made)
    assert b"hunter2" in base64.b64decode(made["Secret"]["data"]["secret-env.json"])
    assert kubectl("logs", metadata["name"]).endswith("in\n")
    kernel.interrupt()
    assert kernel.finish().error[0] == "KeyboardInterrupt"
    assert (folder / "out").read_text() == "1000 False"


@on_test_bed
@pytest.mark.thorough
def test_gpu_job_gets_the_runtime_class_only_where_it_exists(kernel, home, tmp_path_factory):
    def placed(options=""):
        cell = kernel.run(f"%%train --gpus 1 --no-gpu-check --keep-instances --as job {options}\n1")
        (pod,) = pods(home, kernel.value("job.name"))
        assert "unknown" not in cell.said()
        kernel.run("job.delete()")
        return pod["spec"]

    with nvidia_class(tmp_path_factory, "nvidia"):
        pod = placed()
        assert "runtimeClassName" not in placed("--runtime-class none")
    assert (pod["runtimeClassName"], pod["containers"][0]["resources"]["limits"]) == ("nvidia", {"nvidia.com/gpu": "1"})
    assert {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"} in pod["tolerations"]
    with nvidia_class(tmp_path_factory, None):
        assert "runtimeClassName" not in placed()


def test_job_that_lacks_room_waits_with_its_reason_until_the_deadline(kernel):
    message = kernel.refusal("%%train --gpus 999 --runtime-class none --start-timeout 5s\n1")
    assert any("Insufficient nvidia.com/gpu" in text for text in kernel.cell.statuses)
    assert re.search("--start-timeout of 5 s.*Insufficient nvidia.com/gpu", message)


def test_queued_job_waits_past_its_deadline_and_can_be_interrupted(kernel, home):
    kernel.run("%%train --name queued --queue team --start-timeout 1s --background --as job\nprint('ran')")
    assert "TimeoutError" in kernel.attempt("job.wait(3)").error
    assert "Queued in team" in kernel.command("get queued")["reason"]
    (job,) = objects("jobs", selector(home, "queued"))
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "team"
    kernel.start("%train attach queued")
    kernel.until(lambda cell: cell.statuses)
    kernel.interrupt()
    assert "was stopped. Interrupted" in kernel.finish().error[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--data missing:/mnt", 'There is no claim "missing"'),
        ("--data ./folder:/mnt", "is not the name of a claim"),
        ("--service-account missing", "not found. Check --service-account"),
        ("--priority missing", "Check --priority"),
        ("--runtime-class missing", "Check --runtime-class"),
        ("--label 'a b=c'", "is invalid"),
        ("--context missing", 'has no context "missing"'),
        ("--runtime torch-distributed", "Add --kind trainjob"),
        pytest.param("-n default", 'may not create jobs in the namespace "default"', marks=on_test_bed),
        pytest.param("--image testbed/pause:1", "has no python3", marks=on_test_bed),
    ],
)
def test_job_that_can_never_start_fails_at_once(kernel, options, message):
    assert message in kernel.refusal(f"%%train {options}\n1")


def test_unconfigured_or_unreachable_cluster(kernel, folder, cli):
    Path(os.environ["JUPYTER_CONFIG_DIR"], "jupyter_trainer.toml").unlink()
    assert "No cluster is configured" in kernel.refusal("%%train -b k8s\n1")
    config = flat_config()
    config["clusters"][0]["cluster"]["server"] = "https://127.0.0.1:1"
    (folder / "dead").write_text(json.dumps(config))
    assert "127.0.0.1:1 cannot be reached: Connection refused" in kernel.refusal("%%train -b k8s --kubeconfig dead\n1")
    assert "has a fault" in cli("doctor", "-b", "k8s", "--kubeconfig", "dead", code=1)
    assert kernel.command("list") == []


def test_least_role_is_enough_and_a_quota_makes_the_job_wait(kernel, tenant):
    line = f"%%train --kubeconfig {tenant.path}"
    assert kernel.run(f"{line} --nodes 2\nprint(1)").stdout.count("] 1\n") == 2
    assert re.search('"missing" not found.*--data', kernel.refusal(f"{line} --data missing:/mnt\n1"))
    tenant.limit("tight", "requests.nvidia.com/gpu=0")
    kernel.start(f"{line} --gpus 1\n1")
    kernel.until(lambda cell: "room in the namespace's quota (exceeded quota: tight" in cell.said("status"))
    assert "unknown whether GPU pods need --runtime-class" in kernel.cell.said("note")
    kernel.interrupt()
    assert "was stopped" in kernel.finish().error[1]


@pytest.mark.parametrize(("node", "how"), [(0, "deleted"), (1, "deleted"), (1, "evicted")])
def test_pod_that_is_taken_away_is_named(kernel, home, node, how):
    kernel.start("%%train --name lost --nodes 2" + SLEEP)
    kernel.until(lambda cell: cell.stdout.count("in") == 2)
    metadata = sorted((pod["metadata"] for pod in pods(home, "lost")), key=lambda each: each["name"])[node]
    if how == "deleted":
        kubectl("delete", "pod", metadata["name"], "--wait=false")
    else:
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": metadata["name"]}}
        path = f"/api/v1/namespaces/{metadata['namespace']}/pods/{metadata['name']}/eviction"
        kubectl("create", "--raw", path, "--filename", "-", config=ADMIN, manifest=eviction)
    causes = f"pod {metadata['name']} was {how}|(node {node}|One of the job's pods) was deleted or evicted"
    assert re.search(causes, kernel.finish().error[1])


def test_missing_right_to_forward_ports_fails_at_once(kernel, tenant, home):
    tenant.admin("patch", "role", "jupyter-trainer", "--type=json", "-p", '[{"op": "remove", "path": "/rules/2"}]')
    message = kernel.refusal(f"%%train --name barred --kubeconfig {tenant.path}{SLEEP}")
    assert "may not get and create pods/portforward" in message
    assert not objects("jobs", selector(home, "barred"), config=tenant.path)


@pytest.mark.timeout(400)
@pytest.mark.thorough
@pytest.mark.parametrize("count", [20, 100])
def test_many_pending_jobs_cost_the_api_little_more_than_one(new_kernel, tenant, count):
    """Requests are counted for as long as it takes the first job's supervisor to look five times."""
    tenant.limit("none", "pods=0")
    kernel = new_kernel()
    kernel.run(
        "import time\nfrom jupyter_trainer.backends.kubernetes import api, backend\n"
        "requests, looks, send, inspect = [], [], api.Api._request, backend.KubernetesBackend.inspect\n"
        "api.Api._request = lambda *details: requests.append(1) or send(*details)\n"
        "backend.KubernetesBackend.inspect = lambda self, job: looks.append(job.name) or inspect(self, job)\n"
        "def submit(name):\n"
        f"    get_ipython().run_line_magic('train', f'submit --name {{name}} --kubeconfig {tenant.path} true')\n"
        "def cost():\n"
        "    time.sleep(20); requests.clear(); looks.clear()\n"
        "    while looks.count('first') < 5: time.sleep(0.01)\n"
        "    return len(requests)"
    )
    alone = kernel.value("submit('first') or cost()")
    kernel.run(f"for number in range(1, {count}): submit(f'other{{number}}')")
    assert 0 < kernel.value("cost()") <= 3 * alone
    assert kernel.value("len(set(looks))") == count
    # The list also has the jobs that other tests run on the cluster.
    own = set(kernel.value("looks"))
    eventually(lambda: own <= {job["name"] for job in kernel.command("list") if "exceeded quota" in job["reason"]})


def ended(home, job):
    found = pods(home, job)
    return found and all(pod["status"]["phase"] == "Succeeded" for pod in found)


def test_results_are_lost_after_the_hold_and_the_user_is_told(cli, home):
    cli("submit", "--name", "late", "--hold", "0", "sleep 2")
    eventually(lambda: ended(home, "late"))
    assert "within its --hold of 0 s" in cli("attach", "late", code=1)


@on_test_bed
def test_results_on_storage_are_fetched_after_all_pods_have_ended(new_kernel, home):
    first = new_kernel()
    first.run("items = [1]")
    first.start(
        "%%train --name stored --nodes 2 --storage training-data --data training-data:/mnt:ro\n"
        "import os, time; print('one'); time.sleep(3); items.append(2); open('out', 'w').close(); "
        "during = os.listdir('/mnt')"
    )
    first.until(lambda cell: cell.stdout)
    first.kill()
    eventually(lambda: ended(home, "stored"))
    label, second = selector(home, "stored"), new_kernel()
    assert second.run("%train attach stored").stdout.count("one") == 2
    folder = f"jupyter-trainer-{label.partition('=')[2]}"
    assert second.value(f"[items, os.path.exists('out'), {folder!r} in during]") == [[1, 2], True, True]
    assert folder not in second.run("%%train --data training-data:/mnt\nprint(os.listdir('/mnt'))").stdout
    eventually(lambda: not leftovers("kubernetes", label))


@on_test_bed
@pytest.mark.thorough
def test_short_job_on_storage_stays_long_enough_to_be_reached_and_then_ends(cli, home):
    cli("submit", "--name", "brief", "--storage", "training-data", "echo done")
    eventually(lambda: ended(home, "brief"))
    (pod,) = pods(home, "brief")
    times = pod["status"]["containerStatuses"][0]["state"]["terminated"]
    began, finished = (datetime.strptime(times[key], "%Y-%m-%dT%H:%M:%S%z") for key in ("startedAt", "finishedAt"))
    assert (finished - began).total_seconds() >= 4
    assert "done" in cli("attach", "brief")


@on_test_bed
def test_packages_are_installed_once_on_storage(kernel):
    # pip's settings tell one environment from another, and the claim outlives the test.
    cell = f"%%train --storage training-data -e PIP_TIMEOUT={time.time()} --packages six\nimport six; print(six.PY3)"
    for is_first in (True, False):
        assert kernel.run(cell).stdout == "True\n"
        assert ("Successfully installed" in kernel.run("%train logs").stdout) == is_first


def test_another_machine_lists_the_job_and_then_takes_its_results(new_kernel, tenant, home, tmp_path):
    first = new_kernel()
    first.run("class Model: pass\nmodel = Model(); data = bytes(10**6)")
    first.start(
        f"%%train --name shared --kubeconfig {tenant.path}\nimport time; print('one'); time.sleep(3); "
        "model.size = len(data)"
    )
    first.until(lambda cell: cell.stdout)
    first.kill()
    (tmp_path / "there").mkdir()
    other = {name: str(tmp_path / "there") for name in ("JUPYTER_TRAINER_HOME", "JUPYTER_CONFIG_DIR")}
    second = new_kernel(tmp_path / "there", KUBECONFIG=str(tenant.path), **other)
    eventually(lambda: [(job["name"], job["status"]) for job in second.command("list")] == [("shared", "Complete")])
    assert objects("jobs", selector(home, "shared"), config=tenant.path)
    assert second.run("%train attach").stdout == "one\n"
    assert second.value("[model.size, type(model) is Model]") == [10**6, True]
    assert "another machine has fetched its results" in new_kernel().refusal("%train attach shared")


@on_test_bed
def test_notebook_pod_uses_its_own_credentials_and_image(new_kernel, tmp_path):
    """The kernel is outside the cluster, with the files and variables that the notebook's pod would have."""
    config, name = flat_config(), f"notebook-{os.urandom(3).hex()}"
    cluster, server = config["clusters"][0]["cluster"], urlsplit(config["clusters"][0]["cluster"]["server"])
    (tmp_path / "token").write_text(config["users"][0]["user"]["token"])
    (tmp_path / "ca.crt").write_bytes(base64.b64decode(cluster["certificate-authority-data"]))
    (tmp_path / "namespace").write_text(config["contexts"][0]["context"]["namespace"])
    Path(os.environ["JUPYTER_CONFIG_DIR"], "jupyter_trainer.toml").unlink()
    group = json.dumps({"spec": {"securityContext": {"fsGroup": 100}}})
    kubectl("run", name, "--image=python:3.12-slim", "--restart=Never", f"--overrides={group}")
    try:
        service = {"KUBERNETES_SERVICE_HOST": server.hostname, "KUBERNETES_SERVICE_PORT": str(server.port or 443)}
        kernel = new_kernel(HOSTNAME=name, NB_PREFIX=f"/notebook/team/{name}", **service)
        kernel.run(
            "import pathlib, jupyter_trainer.backends.kubernetes.api as api; "
            f"api.SERVICE_ACCOUNT = pathlib.Path('{tmp_path}')"
        )
        cell = kernel.run("%%train -b kubernetes\nimport os, sys; print(sys.version_info[:2], 100 in os.getgroups())")
    finally:
        kubectl("delete", "pod", name, "--wait=false")
    assert (cell.stdout, cell.said("note")) == (
        "(3, 12) True\n",
        "The job uses this notebook's image, python:3.12-slim.",
    )


@pytest.mark.slow
def test_pings_on_the_stream_leave_the_notebooks_random_numbers_alone(new_kernel):
    kernel = new_kernel()
    kernel.run(
        "import functools, random, time; from websockets.sync import client\n"
        "client.connect = functools.partial(client.connect, ping_interval=0.01)\n"
        "random.seed(0); state = random.getstate()"
    )
    kernel.run("%%train\ntime.sleep(0.5)")
    assert kernel.value("random.getstate() == state")
