"""A remote job behind a proxy, and the things that can be done to it."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from docker.errors import APIError, NotFound

from jupyter_trainer.backends.container import engines
from jupyter_trainer.backends.remote import SCRATCH
from tests.support.backends import ADMIN, engine, kubectl, leftovers, objects, selector
from tests.support.cluster import Tenant, flat_config
from tests.support.kernel import eventually
from tests.support.proxy import Proxy

DISK_MB = 200
KILL_AGENT = """
import glob, os
for path in glob.glob('/proc/[0-9]*/cmdline'):
    if b'runtime.' + b'worker.main' in open(path, 'rb').read():
        os.kill(int(path.split('/')[2]), 9)
        break
"""


def small_disk(path, stack):
    """Mounts one there until the stack ends."""
    path.mkdir(exist_ok=True)
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", f"size={DISK_MB}m", "tmpfs", path], capture_output=True
    ).returncode:
        pytest.skip("a small disk cannot be mounted without root")
    stack.callback(subprocess.run, ["umount", "--lazy", path], check=True)


def fill(folder):
    """Returns the file that takes up all that was free."""
    with (filler := folder / "filler").open("ab", buffering=0) as file, suppress(OSError):
        while True:
            file.write(bytes(1 << 20))
    return filler


class Stage(ExitStack):
    """`options` send the job `name` through `proxy`, to an instance with a small disk if it `is_cramped`."""

    name = "victim"

    def __init__(self, home, tmp_path):
        super().__init__()
        self.home, self.tmp_path = home, tmp_path

    @property
    def label(self):
        return selector(self.home, self.name)


class Containers(Stage):
    def set_up(self, backend, is_cramped, has_tokens):
        self.backend, self.api = backend, engine(backend)
        url = engines.find(backend, None).address.url
        if not url.startswith("unix://"):
            pytest.skip("the engine has no Unix socket")
        folder = Path(tempfile.mkdtemp())
        self.callback(shutil.rmtree, folder)
        self.proxy = Proxy(url.removeprefix("unix://"), folder / "engine")
        self.callback(self.proxy.close)
        self.options = f"--container-host {folder}/engine"
        if is_cramped:
            # Podman would take a `size` for a quota.
            settings = {"type": "tmpfs", "device": "tmpfs", "o": f"nr_blocks={DISK_MB * 256}"}
            volume = self.api.create_volume(f"trainer-test-{os.urandom(3).hex()}", driver_opts=settings)["Name"]
            self.callback(self.api.remove_volume, volume)
            self.options += f" --data {volume}:{SCRATCH}"

    def leftovers(self):
        return leftovers(self.backend, self.label)

    def run(self, *command):
        self.api.exec_start(self.api.exec_create(self.leftovers()[0]["Id"], list(command)))

    def kill_agent(self):
        with suppress(APIError):  # Podman sees no end of a container while its output is held up.
            self.api.kill(self.leftovers()[0]["Id"])

    def delete_instance(self):
        victim = self.leftovers()[0]["Id"]
        try:
            self.api.remove_container(victim, force=True)
        except APIError:  # Likewise.
            self.proxy.cut()
            with suppress(NotFound):
                self.api.remove_container(victim, force=True)


class Pods(Stage):
    def set_up(self, backend, is_cramped, has_tokens):
        path = self.tmp_path / "kubeconfig"
        self.tenant = Tenant(path) if has_tokens else None
        if self.tenant:
            self.callback(self.tenant.remove)
        config = self.tenant.config if self.tenant else flat_config()
        self.direct = self.tmp_path / "direct"
        self.direct.write_text(json.dumps(config))
        self.namespace = ("--namespace", config["contexts"][0]["context"].get("namespace", "default"))
        cluster = config["clusters"][0]["cluster"]
        server = urlsplit(cluster["server"])
        self.proxy = Proxy((server.hostname, server.port or 443))
        self.callback(self.proxy.close)
        cluster |= {"server": f"https://127.0.0.1:{self.proxy.port}", "tls-server-name": "kubernetes.default.svc"}
        path.write_text(json.dumps(config))
        # The first process of a container cannot be killed from inside it.
        patch = {"shareProcessNamespace": True}
        if is_cramped:
            patch["volumes"] = [{"name": "trainer-run", "emptyDir": {"medium": "Memory", "sizeLimit": f"{DISK_MB}Mi"}}]
        (self.tmp_path / "patch.json").write_text(json.dumps(patch))
        self.options = f"--kubeconfig {path} --pod-patch {self.tmp_path}/patch.json"

    def leftovers(self):
        return objects("jobs,pods,secrets", self.label, *self.namespace, config=ADMIN)

    def _pod(self):
        return next(each["metadata"]["name"] for each in self.leftovers() if each["kind"] == "Pod")

    def run(self, *command):
        words = ["kubectl", "--kubeconfig", ADMIN, *self.namespace, "exec", self._pod(), "--", *command]
        subprocess.run(words, capture_output=True, check=False)

    def kill_agent(self):
        self.run("python3", "-c", KILL_AGENT)

    def delete_instance(self):
        kubectl(*self.namespace, "delete", "pod", self._pod(), "--grace-period=1", config=ADMIN)

    def rotate_token(self):
        self.tenant.log_in("second")
        self.tenant.admin("delete", "secret", "first")
        probe = ["kubectl", "--kubeconfig", self.direct, "get", "pods"]
        eventually(lambda: subprocess.run(probe, capture_output=True, check=False).returncode)
