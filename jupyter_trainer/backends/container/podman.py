"""Creates containers through Podman's own API, where its Docker-compatible one cannot ask for GPUs."""

from typing import Any


def takes_gpu_requests(version: str) -> bool:
    """Whether the compatible API passes CDI devices on. Before 5.4 it garbles or drops them."""
    return tuple(int(part) for part in version.split(".")[:2]) >= (5, 4)


def create_container(api: Any, request: dict[str, Any], name: str) -> str:
    """Make what a request of `requests.container` describes, and return its id."""
    import docker

    reply = api.post(f"{api.base_url}/v4.0.0/libpod/containers/create", json=_spec(request, name), timeout=api.timeout)
    if not reply.ok:
        raise docker.errors.APIError(reply.reason, reply, explanation=reply.json().get("message"))
    return str(reply.json()["Id"])


def _spec(request: dict[str, Any], name: str) -> dict[str, Any]:
    host = request["HostConfig"]
    mounts = [(each, ["ro" if each["ReadOnly"] else "rw"]) for each in host.get("Mounts", ())]
    limits = {}
    if "Memory" in host:
        limits["memory"] = {"limit": host["Memory"], "swap": host["MemorySwap"]}
    if "CpuQuota" in host:
        limits["cpu"] = {"quota": host["CpuQuota"], "period": host["CpuPeriod"]}
    return {
        "name": name,
        "image": request["Image"],
        "entrypoint": request["Entrypoint"],
        "command": request["Cmd"],
        "env": dict(text.split("=", 1) for text in request.get("Env", ())),
        "httpproxy": True,
        "labels": request["Labels"],
        "user": request.get("User", ""),
        "stop_timeout": request["StopTimeout"],
        "shm_size": host["ShmSize"],
        "resource_limits": limits or None,
        "mounts": [
            {"type": "bind", "source": each["Source"], "destination": each["Target"], "options": ["rbind", *options]}
            for each, options in mounts
            if each["Type"] == "bind"
        ],
        "volumes": [
            {"Name": each["Source"], "Dest": each["Target"], "Options": options}
            for each, options in mounts
            if each["Type"] == "volume"
        ],
        "netns": {"nsmode": "bridge"},
        "Networks": {host["NetworkMode"]: {}} if "NetworkMode" in host else None,
        "selinux_opts": ["disable"] if "SecurityOpt" in host else None,
        "devices": [{"path": device} for each in host["DeviceRequests"] for device in each["DeviceIDs"]],
    }
