from typing import Any


def _run_job(plan: dict[str, Any], flags: list[str], choices: dict[str, str], folder: str) -> None:
    """Make the job's objects, print their logs, unpack the job's files into `folder`, and remove the objects."""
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

    from kubernetes import client, config

    own_namespace = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
    if own_namespace.exists() and "KUBECONFIG" not in os.environ:
        config.load_incluster_config()
        namespace = choices["namespace"] or own_namespace.read_text()
    else:
        config.load_kube_config()
        namespace = choices["namespace"] or config.list_kube_config_contexts()[1]["context"].get("namespace", "default")
    core, custom = client.CoreV1Api(), client.CustomObjectsApi()

    def fill(part: Any) -> Any:
        if "command" in part:
            part["command"] += [flag.replace("$", "$$") for flag in flags]
            part.update({"image": choices["image"]} if choices["image"] else {})
        if "restartPolicy" in part and "containers" in part and choices["runtime_class"]:
            part["runtimeClassName"] = choices["runtime_class"]
        return part

    # The token stands for what makes each run's names its own.
    text = (
        zlib.decompress(base64.b64decode(plan["objects"])).decode().replace(plan["token"], run := os.urandom(3).hex())
    )
    main, *others = json.loads(text, object_hook=fill)
    where = (*main["apiVersion"].split("/"), namespace, f"{main['kind'].lower()}s")
    name, followers = main["metadata"]["name"], dict[str, threading.Thread]()

    deadline = time.monotonic() + plan["start_timeout_s"]

    def log_of(pod: str, **options: Any) -> Any:
        return core.read_namespaced_pod_log(
            pod, namespace, container=plan["container"], _preload_content=False, **options
        )

    def follow(pod: str) -> None:
        with suppress(Exception):  # The job's conditions say how it ends, and its log does not.
            for line in log_of(pod, follow=True):
                if line.strip() and not line.startswith(b"#output "):
                    print(f"[{pod}] {line.decode(errors='replace').rstrip()}", flush=True)

    def watch() -> tuple[bool, str]:
        """Whether it has ended, and why it has failed."""
        nonlocal deadline
        status = custom.get_namespaced_custom_object(*where, name).get("status", {})
        holding = {each["type"]: each for each in status.get("conditions", ()) if each["status"] == "True"}
        trouble = holding.get("Failed", {}).get("message", "")
        for pod in core.list_namespaced_pod(
            namespace, label_selector=plan["selector"].replace(plan["token"], run)
        ).items:
            for each in (each for each in pod.status.container_statuses or () if each.name == plan["container"]):
                if (each.state.running or each.state.terminated) and pod.metadata.name not in followers:
                    followers[pod.metadata.name] = threading.Thread(
                        target=follow, args=(pod.metadata.name,), daemon=True
                    )
                    followers[pod.metadata.name].start()
                if (ended := each.last_state.terminated or each.state.terminated) and ended.exit_code:
                    trouble = f"the pod {pod.metadata.name} ended with code {ended.exit_code} ({ended.reason})"
                elif each.state.waiting and each.state.waiting.reason in ("ImagePullBackOff", "InvalidImageName"):
                    trouble = each.state.waiting.message
        if followers or "Suspended" in holding:
            deadline = time.monotonic() + plan["start_timeout_s"]
        elif time.monotonic() > deadline:
            trouble = f"no pod started within {plan['start_timeout_s']:g} s"
        return bool(trouble or holding.keys() & {"Complete", "Succeeded", "Failed"}), trouble

    signal.signal(signal.SIGTERM, lambda *details: sys.exit(1))
    made = custom.create_namespaced_custom_object(*where, main, field_validation="Strict")
    try:
        for each in others:
            each["metadata"]["ownerReferences"] = [
                {k: (made | made["metadata"])[k] for k in ("apiVersion", "kind", "name", "uid")}
            ]
            getattr(core, f"create_namespaced_{each['kind'].lower()}")(namespace, each)
        while not (news := watch())[0]:
            time.sleep(1)
        for follower in followers.values():
            follower.join(2)
        if news[1]:
            raise RuntimeError(f"{main['kind']} {name} failed: {news[1]}")
        first = next(pod for pod in followers if pod.startswith(plan["first_pod"].replace(plan["token"], run)))
        pieces = [line[8:] for line in log_of(first).data.splitlines() if line.startswith(b"#output ")]
        with zipfile.ZipFile(io.BytesIO(base64.b64decode(b"".join(pieces)))) as archive:
            archive.extractall(folder)
    finally:
        custom.delete_namespaced_custom_object(*where, name, propagation_policy="Background")
