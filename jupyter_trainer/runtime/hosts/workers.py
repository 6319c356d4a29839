"""Workers that are processes of this host. Each holds the `lock` in its node's folder while it lives."""

import json
import os
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...errors import TrainerError
from ..folder import disk
from ..folder.layout import Layout
from ..folder.scratch import Scratch
from ..processes import INSTANCE_MARK, descendants, pid_in
from ..protocol import network
from ..system import detach, hold_lock, is_locked
from . import folders, gpus, machine

_DEATH_S = 10
_listeners: dict[str, socket.socket] = {}


def listen(job_id: str, *, is_shared: bool) -> dict[str, Any]:
    """Open the lead's port ahead of it. Returns that, and the names under which other hosts may find this one."""
    _listeners[job_id] = listener = network.listen(0, is_shared=is_shared)
    names = [socket.gethostname(), socket.getfqdn(), *_own_addresses()] if is_shared else []
    return {"port": listener.getsockname()[1], "names": list(dict.fromkeys(names))}


def _own_addresses() -> list[str]:
    with suppress(OSError):  # Its names must do.
        return subprocess.run(["hostname", "-I"], capture_output=True, text=True).stdout.split()
    return []


def reach(names: list[str], port: int) -> str | None:
    """Return the address of the first of the named hosts that has the port open."""
    for name in names:
        with suppress(OSError), socket.create_connection((name, port), timeout=3) as connection:  # The next may.
            if not (address := str(connection.getpeername()[0])).startswith(("127.", "::1")):
                return address
    return None


def interface_towards(address: str) -> str | None:
    """Name this host's interface to that address. Gloo would go by the host's name, which is often loopback."""
    import fcntl

    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:  # Then Gloo chooses.
        probe.connect((address, 9))
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # It has no address.
                found = fcntl.ioctl(probe, 0x8915, name.encode().ljust(256, b"\0"))[20:24]  # SIOCGIFADDR
                if socket.inet_ntoa(found) == probe.getsockname()[0]:
                    return name
    return None


def spawn(
    job_id: str, node: int, command: list[str], args: dict[str, Any], env: dict[str, str], wish: gpus.Wish
) -> None:
    """Run `command` with the worker's `args` after it. It outlives this helper."""
    root = folders.job_folder(job_id) / str(node)
    listener = None if node else _listeners.pop(job_id)
    Layout(Path(args["folder"])).exit_code.unlink(missing_ok=True)
    interface = "lo" if args["lead_host"] == network.LOOPBACK else interface_towards(args["lead_host"])
    usual = dict(os.environ) | ({"GLOO_SOCKET_IFNAME": interface} if interface and Path("/proc").exists() else {})
    try:
        machine.sign(root)
        with folders.changing(), hold_lock(root / "lock") as lock, (root / "log").open("wb") as log:
            env = usual | gpus.claim(root, wish) | env | {INSTANCE_MARK: str(root)}
            args = args | {"lock": lock.fileno(), "listener": listener and listener.fileno()}
            if listener:
                (root / "port").write_text(str(listener.getsockname()[1]))
            detach([*command, json.dumps(args)], env, root, log, lock, *([listener.fileno()] if listener else []))
    finally:
        if listener:
            listener.close()


def look(job_id: str, node: int) -> dict[str, Any]:
    """Whether the node's worker `lives`; and if not, whether it `exists` and `has_run`, its `code` and its `log`."""
    root = folders.job_folder(job_id) / str(node)
    if is_locked(root / "lock"):
        return {"lives": True, "gpus": len(gpus.claimed_in(root))}
    code = text_of(Layout(root / "run").exit_code)
    facts = {"exists": root.exists(), "has_run": has_run(job_id), "code": int(code) if code else None}
    return {"lives": False, "log": text_of(root / "log"), **facts}


def room(shell: list[str], counts_gpus: bool) -> dict[str, int]:
    """Count the host's `cores` and `free_gpus`, and the user's `workers` that run here."""
    locks = (lock for lock in folders.BASE.glob("jobs/*/*/lock") if machine.has(lock.parent))
    free_gpus = 0
    with suppress(TrainerError):  # It has no driver.
        free_gpus = sum(not gpu["users"] for gpu in gpus.listing(shell)) if counts_gpus else 0
    return {"cores": os.cpu_count() or 1, "workers": sum(map(is_locked, locks)), "free_gpus": free_gpus}


def has_run(job_id: str) -> bool:
    """Whether a lead has begun, and so has left something to hand over."""
    job = folders.job_folder(job_id)
    return any(
        path.exists() for path in (Layout(job / "lead").status, Layout(job / "0/run").status, job / "0/run/jobs")
    )


def text_of(path: Path) -> str:
    """Read the end of a file. A missing file is empty."""
    with suppress(OSError), path.open("rb") as file:  # There is none.
        file.seek(max(0, os.fstat(file.fileno()).st_size - 4000))
        return file.read().decode(errors="replace")
    return ""


def port_of(job_id: str) -> int:
    return int((folders.job_folder(job_id) / "0" / "port").read_text())


def end(job_id: str) -> None:
    """Kill the job's workers on this host, and every process that they have led to."""
    job, deadline = folders.job_folder(job_id), time.monotonic() + _DEATH_S
    roots = [path.parent for path in job.glob("*/lock") if machine.has(path.parent)]
    # Another host that shares the folder may have removed it already.
    while (roots or not job.exists()) and time.monotonic() < deadline:
        found = {pid for root in roots if (pid := pid_in(root / "lock"))} | _marked(job)
        if not found:
            break
        for pid in found | {child for parent in found for child in descendants(parent)}:
            with suppress(OSError):  # It has just ended.
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)
    for folder in (each for root in roots for each in (root / "run", *root.glob("run/jobs*/*"))):
        for scratch in Scratch.left_in(folder):
            scratch.remove()


def _marked(job: Path) -> set[int]:
    found, mark = set(), os.fsencode(f"\0{INSTANCE_MARK}={job}/")
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):  # It has ended, or is another user's.
            if mark in b"\0" + path.read_bytes():
                found.add(int(path.parent.name))
    return found


def remove(job_id: str) -> None:
    """End the job here, and remove its folder. If a worker on another host still uses that, it is left to that host."""
    if listener := _listeners.pop(job_id, None):
        listener.close()
    end(job_id)
    job = folders.job_folder(job_id)
    if not any(is_locked(lock) for lock in job.glob("*/lock") if not machine.has(lock.parent)):
        disk.remove_tree(job)
