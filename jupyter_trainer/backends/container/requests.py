"""Builds the requests that create a job's containers. Nothing here calls the engine."""

import io
import os
import tarfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...errors import OptionError
from ...options.spec import JobSpec
from ...runtime import system
from ...runtime.worker.lead import TERM_GRACE_S
from .. import remote

GPUS_LABEL = "jupyter-trainer/gpus"


@dataclass(frozen=True)
class Host:
    """The facts about the engine and its machine that a request depends on."""

    is_podman: bool = False
    is_here: bool = True
    is_rootless: bool = False
    has_selinux: bool = False
    memory: int = 16 << 30
    proxies: dict[str, str] = field(default_factory=dict)
    """The variables that `docker run` would set."""
    notebook_folder: Path = field(default_factory=Path.cwd)
    """The folder that relative paths of `--data` start from."""


def container_name(spec: JobSpec, name: str, job_id: str, node: int) -> str:
    """Name a node's container. That is also its name in DNS, where a label has at most 63 characters."""
    return f"{name[:45]}-{job_id[:6]}-{spec.instance_name(node)}"


def network_name(job_id: str) -> str:
    return f"jupyter-trainer-{job_id}"


def container(
    spec: JobSpec, name: str, job_id: str, node: int, host: Host, *, with_gpus: bool = True, packages: str = ""
) -> dict[str, Any]:
    """Build the request for one node's container. `packages` is the volume that keeps what the job installs."""
    mounts = [_mount(mount, host) for mount in remote.mounts(spec)]
    folders = [mount for mount in mounts if mount["Type"] == "bind"]
    group, layout = spec.group_of(node), remote.IN_CONTAINER
    image = group.image or remote.DEFAULT_IMAGE
    if packages:
        mounts.append(_mount(remote.Mount(packages, layout.packages, read_only=False), host))
    lead_host = container_name(spec, name, job_id, 0)
    command = layout.agent_command(node, lead_host, image=image, keeps_packages=bool(packages))
    # All nodes share the engine's machine, so each takes its own.
    count, index = group.gpus if with_gpus else 0, node - group.first
    gpus = [str(number) for number in range(index * count, (index + 1) * count)]
    settings: dict[str, Any] = {
        # It takes memory only as it is used.
        "ShmSize": spec.shm or spec.memory or host.memory // 2,
        "Memory": spec.memory,
        "MemorySwap": spec.memory,
        "CpuPeriod": spec.cpu and 100_000,
        "CpuQuota": spec.cpu and max(1000, int(spec.cpu * 100_000)),
        "Mounts": mounts,
        "NetworkMode": spec.size > 1 and network_name(job_id),
        # The other way to read a folder under SELinux would relabel the user's files, and a GPU has none.
        "SecurityOpt": ["label=disable"] if host.has_selinux and (folders or (gpus and host.is_podman)) else None,
        **(_gpus(gpus, host) if gpus else {}),
    }
    own = {variable.upper() for variable in (*spec.env, *spec.secret_env)}
    # Programs differ in the spelling that they prefer, so the user's must replace both.
    proxies = {variable: value for variable, value in host.proxies.items() if variable.upper() not in own}
    request = {
        "Image": image,
        "Entrypoint": command[:1],
        "Cmd": command[1:],
        "Env": [f"{key}={value}" for key, value in (proxies | remote.environment(spec, group)).items()],
        "Labels": {**spec.label, remote.ID_LABEL: job_id} | ({GPUS_LABEL: " ".join(gpus)} if gpus else {}),
        "User": _user([mount["Source"] for mount in folders if not mount["ReadOnly"]], host),
        "StopTimeout": TERM_GRACE_S + 10,
        "HostConfig": {key: value for key, value in settings.items() if value},
    }
    return {key: value for key, value in request.items() if value}


def _mount(mount: remote.Mount, host: Host) -> dict[str, Any]:
    source, is_folder = mount.source, remote.is_host_path(mount.source)
    if is_folder and host.is_here:
        source = str((host.notebook_folder / os.path.expanduser(source)).resolve())
        if not os.path.exists(source):
            raise OptionError(f"--data {mount.source}: there is no such folder. Create it, or name another.")
    elif is_folder and not source.startswith("/"):
        raise OptionError(f"--data {source}: the engine is on another machine. Give an absolute path on that one.")
    return {
        "Type": "bind" if is_folder else "volume",
        "Source": source,
        "Target": mount.path,
        "ReadOnly": mount.read_only,
    }


def _gpus(numbers: list[str], host: Host) -> dict[str, Any]:
    if host.is_podman:
        return {"DeviceRequests": [{"Driver": "cdi", "DeviceIDs": [f"nvidia.com/gpu={each}" for each in numbers]}]}
    return {"DeviceRequests": [{"DeviceIDs": numbers, "Capabilities": [["gpu"]]}]}


def _user(writable: list[str], host: Host) -> str | None:
    """Choose the container's user, so that the notebook's user owns what the job writes in a mounted folder."""
    if not writable or not host.is_here or system.IS_WINDOWS:
        return None
    if host.is_rootless:
        return "0:0"  # There, root in a container is the user outside.
    owner = os.stat(writable[0])
    return f"{os.getuid()}:{os.getgid()}" if os.getuid() else f"{owner.st_uid}:{owner.st_gid}"


def boot_archive(files: dict[str, bytes], open_folders: list[str]) -> bytes:
    """Pack the boot files to be copied in, which unlike a mount needs no shared disk and no SELinux label."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for folder in open_folders:
            entry = tarfile.TarInfo(folder.lstrip("/"))
            entry.type, entry.mode = tarfile.DIRTYPE, 0o777
            archive.addfile(entry)
        for name, content in files.items():
            entry = tarfile.TarInfo(f"{remote.BOOT}/{name}".lstrip("/"))
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
        end = data.tell()
    # Without the padding after the end mark, which an unpacker that stops there would leave in its pipe.
    return data.getvalue()[: end + 2 * tarfile.BLOCKSIZE]
