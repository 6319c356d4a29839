"""Counting a cluster's GPUs, on a real API server. The nodes that these tests add have no machine behind them."""

import json
import secrets

import pytest

from jupyter_trainer.backends.kubernetes import api
from jupyter_trainer.client import gpu_counts
from jupyter_trainer.options.spec import JobSpec
from tests.support.backends import ADMIN, kubectl
from tests.support.kernel import eventually

pytestmark = pytest.mark.backends("kubernetes")
GPU, MIG = "nvidia.com/gpu", "nvidia.com/mig-1g.5gb"


class Cluster:
    def __init__(self):
        self.name, self.items = f"count-{secrets.token_hex(3)}", []
        self.add("Namespace", "")

    def add(self, kind, suffix, labels=None, **fields):
        metadata = {"name": self.name + suffix, "labels": {"test": self.name, **(labels or {})}}
        metadata |= {} if kind in ("Node", "Namespace") else {"namespace": self.name}
        self.items.append({"apiVersion": "v1", "kind": kind, "metadata": metadata, **fields})

    def node(self, suffix, capacity, allocatable=None, ready="True", labels=None, **spec):
        # Under the name of a GPU, the taint keeps other tests' pods away without showing in the status.
        taints = [{"key": "amd.com/gpu", "effect": "NoSchedule"}, *spec.pop("taints", ())]
        status = {"capacity": capacity, "allocatable": allocatable or capacity}
        status["conditions"] = [{"type": "Ready", "status": ready}]
        status["addresses"] = [{"type": "InternalIP", "address": "192.0.2.7"}]
        self.add("Node", suffix, labels, spec={"taints": taints, **spec}, status=status)

    def pod(self, node, *containers, init=()):
        def container(number, limits):
            sidecar = {"restartPolicy": "Always"} if limits.pop("sidecar", False) else {}
            return {"name": f"c{number}", "image": "none", "resources": {"limits": limits}, **sidecar}

        spec = {
            "containers": [container(*each) for each in enumerate(containers)],
            "initContainers": [container(*each) for each in enumerate(init, 10)],
            **({"nodeName": self.name + node} if node else {"schedulerName": "none"}),
        }
        self.add("Pod", suffix := f"-{len(self.items)}", spec=spec)
        return self.name + suffix

    def run(self, *words, **options):
        return kubectl(*words, "--namespace", self.name, config=ADMIN, **options)

    def create(self):
        self.run("create", "-f", "-", manifest={"apiVersion": "v1", "kind": "List", "items": self.items})
        self.items.clear()

    def account(self, tmp_path, *cluster_wide):
        """A kubeconfig for an account that may list its namespace's pods and quotas, and those kinds everywhere."""
        self.run("create", "role", "own", "--verb=list", "--resource=pods,resourcequotas")
        self.run("create", "rolebinding", "own", "--role=own", f"--serviceaccount={self.name}:default")
        for kind in cluster_wide:
            self.run("create", "clusterrole", self.name, "--verb=list", f"--resource={kind}")
            who = f"--serviceaccount={self.name}:default"
            self.run("create", "clusterrolebinding", self.name, f"--clusterrole={self.name}", who)
        config = json.loads(self.run("config", "view", "--minify", "--flatten", "-o", "json"))
        config["users"][0]["user"] = {"token": self.run("create", "token", "default").strip()}
        config["contexts"][0]["context"]["namespace"] = self.name
        (tmp_path / "account").write_text(json.dumps(config))
        return str(tmp_path / "account")


@pytest.fixture
def cluster():
    made = Cluster()
    made.create()
    eventually(lambda: "default" in made.run("get", "serviceaccounts"))
    yield made
    made.run("delete", "pods,nodes", "--selector", f"test={made.name}", "--force", "--wait=false")
    made.run("delete", "namespace,clusterrole,clusterrolebinding", made.name, "--ignore-not-found", "--wait=false")


def counts(facts, cluster):
    keys = ("status", "gpus_total", "gpus_allocated", "gpus_free")
    ours = (node for node in facts["nodes"] if node["name"].startswith(cluster.name))
    return {node["name"].removeprefix(f"{cluster.name}-"): tuple(node[key] for key in keys) for node in ours}


def test_gpus_are_counted_as_the_scheduler_does(cluster, cli, monkeypatch):
    labels = {"nvidia.com/gpu.product": "A100", "node-role.kubernetes.io/worker": ""}
    cluster.node("-plain", {GPU: "16"}, labels=labels)
    cluster.node("-mixed", {GPU: "1", MIG: "7", "amd.com/gpu": "2", "gpu.intel.com/millicores": "1k"})
    cluster.node("-sliced", {f"{GPU}.shared": "1k"}, taints=[{"key": "team", "effect": "NoSchedule"}])
    cluster.node("-cordoned", {GPU: "4"}, unschedulable=True)
    cluster.node("-down", {GPU: "4"}, ready="False")
    cluster.node("-sick", {GPU: "4"}, {GPU: "3"})
    cluster.node("-hidden", {"cpu": "1"}, labels=labels)
    cluster.node("-cpu", {"cpu": "1"})
    cluster.pod("-plain", {GPU: 1}, {GPU: 1})
    cluster.pod("-plain", {GPU: 1}, init=[{GPU: 3}])
    cluster.pod("-plain", {GPU: 1}, init=[{GPU: 1, "sidecar": True}, {GPU: 3}, {GPU: 1, "sidecar": True}])
    finished, leaving = cluster.pod("-plain", {GPU: 5}), cluster.pod("-cordoned", {GPU: 1})
    cluster.pod("-mixed", {GPU: 1, MIG: 2})
    cluster.pod(None, {GPU: 8})
    cluster.create()
    cluster.run("patch", "pod", finished, "--subresource=status", "-p", '{"status": {"phase": "Succeeded"}}')
    cluster.run("delete", "pod", leaving, "--wait=false")
    monkeypatch.setattr(api, "PAGE_SIZE", 3)
    facts = gpu_counts.measure(JobSpec(backend="kubernetes", kubeconfig=ADMIN))
    assert counts(facts, cluster) == {
        "plain": ("Ready", 16, 2 + 3 + 4, 7),
        "mixed": ("Ready", 10, 3, 7),
        "sliced": ("Ready,Tainted", 1000, 0, 1000),
        "cordoned": ("Ready,SchedulingDisabled", 4, 1, 0),
        "down": ("NotReady", 4, 0, 0),
        "sick": ("Ready,1 unhealthy", 4, 0, 3),
        "hidden": ("Ready", None, None, None),
        "cpu": ("Ready", 0, 0, 0),
    }
    assert facts["gpus_total"] == sum(node["gpus_total"] or 0 for node in facts["nodes"])
    text = " ".join(cli("top", "node", "--kubeconfig", ADMIN).split())
    assert f"{cluster.name}-plain 192.0.2.7 worker Ready A100 16 9 7" in text
    assert f"{MIG}: 5 of 7 free" in text
    assert f"The GPUs of {cluster.name}-hidden are unknown" in text


def test_account_that_cannot_list_nodes_sees_its_quota_and_no_false_zero(cluster, cli, tmp_path):
    cluster.node("-a", {GPU: "4"})
    cluster.pod("-a", {GPU: 2})
    cluster.add("ResourceQuota", "", spec={"hard": {f"requests.{GPU}": "3", "pods": "9"}})
    cluster.create()
    account = cluster.account(tmp_path)
    eventually(lambda: "2/3" in cluster.run("get", "resourcequota"))
    facts = json.loads(cli("top", "node", "--json", "--kubeconfig", account))
    assert (facts["nodes"], facts["gpus_total"], facts["gpus_free"], facts["own_use"]) == ([], None, None, 2)
    text = cli("top", "node", "--kubeconfig", account)
    assert "GPUs unknown\nThe cluster's GPUs are unknown: your account may not list nodes." in text
    assert f"Quota for {GPU}: 2 of 3 used, 1 left." in text


def test_account_that_cannot_see_other_pods_knows_only_the_totals(cluster, tmp_path):
    cluster.node("-a", {GPU: "4"})
    cluster.create()
    spec = JobSpec(backend="kubernetes", kubeconfig=cluster.account(tmp_path, "nodes"))
    facts = gpu_counts.shared(spec)
    assert (counts(facts, cluster), facts["gpus_free"]) == ({"a": ("Ready", 4, None, None)}, None)
    assert "may not list the pods of other namespaces" in facts["notes"][0]


def test_watchers_share_one_poll(cluster, monkeypatch):
    monkeypatch.setattr(gpu_counts, "FRESH_S", 60)
    spec = JobSpec(backend="kubernetes", kubeconfig=ADMIN)
    before = gpu_counts.shared(spec)
    cluster.node("-new", {GPU: "4"})
    cluster.create()
    assert gpu_counts.shared(spec) == before
    assert counts(gpu_counts.measure(spec), cluster) == {"new": ("Ready", 4, 0, 4)}


@pytest.mark.usefixtures("usual_runtime_class")
def test_top_job_tells_requested_from_allocated(kernel):
    for name, gpus in (("held", 1), ("waits", 99)):
        kernel.run(f"%%train --background --name {name} --gpus {gpus} --no-gpu-check\nimport time; time.sleep(600)")

    def rows():
        return {
            job["name"]: (job["gpus_requested"], job["gpus_allocated"]) for job in kernel.command("top job")["jobs"]
        }

    eventually(lambda: rows().items() >= {"held": (1, 1), "waits": (99, 0)}.items())
