"""Accounts on the cluster, for the tests that need their own."""

import json
import os
import re
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml
from filelock import FileLock

from tests.support.backends import ADMIN, KUBECONFIG, kubectl

on_test_bed = pytest.mark.skipif(
    "TESTBED_NOTEBOOK_KUBECONFIG" not in os.environ, reason="needs the test bed's GPUs, claim or runtime class"
)

MANUAL = (Path(__file__).parents[2] / "docs/kubernetes.md").read_text()
ROLE, PATCH = re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)


def flat_config(path=KUBECONFIG):
    return json.loads(kubectl("config", "view", "--flatten", "--minify", "--output", "json", config=path))


@contextmanager
def nvidia_class(tmp_path_factory, handler):
    """The runtime class `nvidia` has that handler meanwhile, or does not exist."""

    def put(handler):
        kubectl("delete", "runtimeclass", "nvidia", "--ignore-not-found", config=ADMIN)
        if handler:
            head = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}}
            kubectl("create", "--filename", "-", config=ADMIN, manifest=head | {"handler": handler})

    with FileLock(tmp_path_factory.getbasetemp().parent / "runtime-class.lock"):
        if handler == "nvidia":
            yield
            return
        put(handler)
        try:
            yield
        finally:
            put("nvidia")


class Tenant:
    """A namespace of its own, and an account there with the manual's Role and no more."""

    def __init__(self, path):
        self.name, self.path, self.config = f"trainer-test-{os.urandom(3).hex()}", path, flat_config(ADMIN)
        self.config["contexts"][0]["context"]["namespace"] = self.name
        self.admin("create", "namespace", self.name)
        self.admin("create", "serviceaccount", "user")
        self.admin("create", "--filename", "-", manifest=yaml.safe_load(ROLE))
        self.admin("create", "rolebinding", "user", "--role=jupyter-trainer", f"--serviceaccount={self.name}:user")
        self.log_in("first")

    def admin(self, *words, **options):
        return kubectl("--namespace", self.name, *words, config=ADMIN, **options)

    def limit(self, name, hard):
        self.admin("create", "quota", name, f"--hard={hard}")
        await_quota(self.name, name)

    def log_in(self, key):
        """The token is good until the Secret `key` is deleted."""
        self.admin("create", "secret", "generic", key)
        token = self.admin("create", "token", "user", "--bound-object-kind=Secret", f"--bound-object-name={key}")
        self.config["users"][0]["user"] = {"token": token.strip()}
        self.save()

    def save(self):
        self.path.write_text(json.dumps(self.config))

    def remove(self):
        self.admin("delete", "namespace", self.name, "--wait=false")


def await_quota(namespace, name):
    """A new quota refuses nothing until its controller has given it a status."""
    kubectl("wait", f"quota/{name}", "--for=jsonpath={.status.hard}", "--namespace", namespace, config=ADMIN)
