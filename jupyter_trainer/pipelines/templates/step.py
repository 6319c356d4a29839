import base64
import io
import json
import os
import signal
import sys
import threading
import time
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from kubernetes import client, config


class _Step:
    """Makes a job's objects, prints their logs, takes the job's files, and removes the objects."""

    def __init__(self, packed: str, flags: list[str], choices: dict[str, str]) -> None:
        self.flags, self.choices = flags, choices
        self.namespace = self.connect()
        self.core, self.custom = client.CoreV1Api(), client.CustomObjectsApi()
        # The token stands for what makes each run's names its own.
        token, _, text = zlib.decompress(base64.b64decode(packed)).decode().partition(" ")
        self.plan = json.loads(text.replace(token, os.urandom(3).hex()), object_hook=self.fill)
        self.main, *self.others = self.plan["objects"]
        self.where = (*self.main["apiVersion"].split("/"), self.namespace, f"{self.main['kind'].lower()}s")
        self.name = self.main["metadata"]["name"]
        self.followers: dict[str, threading.Thread] = {}
        self.printed: dict[str, int] = {}

    def connect(self) -> str:
        own = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
        if own.exists() and "KUBECONFIG" not in os.environ:
            config.load_incluster_config()
            return self.choices["namespace"] or own.read_text()
        config.load_kube_config()
        context = config.list_kube_config_contexts()[1]["context"]
        return self.choices["namespace"] or str(context.get("namespace", "default"))

    def fill(self, part: dict[str, Any]) -> dict[str, Any]:
        if isinstance(part.get("command"), list) and "job.py" in "".join(part["command"][1:2]):
            # Kubernetes fills in dollar signs, those in this very source too.
            part["command"] += [flag.replace("\x24", "\x24" * 2) for flag in self.flags]
            part.update({"image": self.choices["image"]} if self.choices["image"] else {})
        if "restartPolicy" in part and "containers" in part and self.choices.get("runtime_class"):
            part["runtimeClassName"] = self.choices["runtime_class"]
        return part

    def run(self, folder: str) -> None:
        signal.signal(signal.SIGTERM, lambda *details: sys.exit(1))
        made = self.custom.create_namespaced_custom_object(*self.where, self.main, field_validation="Strict")
        try:
            owner = {key: (made | made["metadata"])[key] for key in ("apiVersion", "kind", "name", "uid")}
            for each in self.others:
                each["metadata"]["ownerReferences"] = [owner]
                getattr(self.core, f"create_namespaced_{each['kind'].lower()}")(self.namespace, each)
            trouble = self.wait()
            for follower in self.followers.values():
                follower.join(2)
            if trouble:
                raise RuntimeError(f"{self.main['kind']} {self.name} failed: {trouble}")
            first = next(pod for pod in self.followers if pod.startswith(self.plan["first_pod"]))
            pieces = [line[8:] for line in self.log(first).data.splitlines() if line.startswith(b"#output ")]
            zipfile.ZipFile(io.BytesIO(base64.b64decode(b"".join(pieces)))).extractall(folder)
        finally:
            self.custom.delete_namespaced_custom_object(*self.where, self.name, propagation_policy="Background")

    def wait(self) -> str:
        """Wait until the job has ended. Returns why it has failed, if it has."""
        waiting_since = heard_at = time.monotonic()
        while True:
            time.sleep(1)
            try:
                status = self.custom.get_namespaced_custom_object(*self.where, self.name).get("status", {})
                pods = self.core.list_namespaced_pod(self.namespace, label_selector=self.plan["selector"]).items
            except Exception as error:
                # A long job outlasts a restart of the API server.
                if getattr(error, "status", None) in (403, 404) or time.monotonic() - heard_at > 600:
                    raise
                continue
            heard_at = time.monotonic()
            holding = {each["type"]: each for each in status.get("conditions", ()) if each["status"] == "True"}
            if troubles := [trouble for pod in pods if (trouble := self.look_at(pod))]:
                return troubles[0]
            if holding.keys() & {"Complete", "Succeeded", "Failed"}:
                return str(holding["Failed"].get("message") or "its operator says so") if "Failed" in holding else ""
            if len(self.followers) >= self.plan["size"] or "Suspended" in holding:
                waiting_since = heard_at
            elif heard_at - waiting_since > self.plan["start_timeout_s"]:
                return f"not all its pods started within {self.plan['start_timeout_s']:g} s"

    def look_at(self, pod: Any) -> str:
        """Have its log printed, and say if it has failed, which a TrainJob admits only minutes later."""
        name, hopeless = pod.metadata.name, ("ImagePullBackOff", "InvalidImageName", "CreateContainerConfigError")
        for each in (each for each in pod.status.container_statuses or () if each.name == self.plan["container"]):
            is_new, ended = name not in self.followers, each.last_state.terminated or each.state.terminated
            if (is_new and ended) or (each.state.running and (is_new or not self.followers[name].is_alive())):
                options = {"previous": True} if each.restart_count else {"follow": True}
                self.followers[name] = threading.Thread(target=self.print_log, args=(name, options), daemon=True)
                self.followers[name].start()
            if ended and ended.exit_code:
                return f"the pod {name} ended with code {ended.exit_code} ({ended.reason})"
            if each.state.waiting and each.state.waiting.reason in hopeless:
                return str(each.state.waiting.message)
        return ""

    def log(self, pod: str, **options: Any) -> Any:
        read = self.core.read_namespaced_pod_log
        return read(pod, self.namespace, container=self.plan["container"], _preload_content=False, **options)

    def print_log(self, pod: str, options: dict[str, bool]) -> None:
        with suppress(Exception):  # The job's conditions say how it ends, and its log does not.
            for number, line in enumerate(self.log(pod, **options), 1):
                if number > self.printed.get(pod, 0) and line.strip() and not line.startswith(b"#output "):
                    self.printed[pod] = number
                    print(f"[{pod}] {line.decode(errors='replace').rstrip()}", flush=True)
