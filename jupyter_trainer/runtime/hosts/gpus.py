"""A host's GPUs, from `nvidia-smi`, and those that the user's jobs have claimed."""

import json
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from ...errors import TrainerError, last_line
from ..system import is_locked
from . import folders, machine


class Wish(TypedDict):
    count: int | None
    is_optional: bool
    job: str
    shell: list[str]
    """What runs a program with the job's `PATH`."""


def _ask(shell: list[str], *arguments: str) -> str:
    command = ["nvidia-smi", *arguments]
    try:
        done = subprocess.run(
            command if shutil.which(command[0]) else [*shell, *command],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=30,
        )
    except FileNotFoundError:
        raise TrainerError("it has no nvidia-smi") from None
    except subprocess.TimeoutExpired:
        raise TrainerError("its nvidia-smi does not answer") from None
    if done.returncode:
        raise TrainerError(f"its nvidia-smi fails ({last_line(done.stderr or done.stdout)})")
    return done.stdout


def _query(shell: list[str], what: str, fields: str) -> list[list[str]]:
    lines = _ask(shell, f"--query-{what}={fields}", "--format=csv,noheader,nounits").splitlines()
    return [row for line in lines if len(row := line.split(", ")) == fields.count(",") + 1]


def _with_slices(shell: list[str], rows: list[list[str]]) -> list[list[str]]:
    """Put MIG slices in place of their GPUs, numbered after all of those. Such a GPU does not tell its load."""
    if all(row[-1].isdigit() for row in rows):
        return rows
    blocks = re.split(r"(?m)^GPU ", _ask(shell, "-L"))
    wholes: list[list[str]] = []
    slices: list[list[str]] = []
    for row in rows:
        block = next((each for each in blocks if f"(UUID: {row[1]})" in each), "")
        parts = re.findall(r"(MIG \S+) .*\(UUID: (\S+)\)", block)
        wholes += [] if parts else [row]
        for profile, uuid in parts:
            slices.append([str(len(rows) + len(slices)), uuid, f"{row[2]} {profile}", "", "", ""])
    return wholes + slices


def _by_uuid(shell: list[str]) -> dict[str, dict[str, Any]]:
    rows = _with_slices(shell, _query(shell, "gpu", "index,uuid,name,memory.used,memory.total,utilization.gpu"))
    processes = _query(shell, "compute-apps", "gpu_uuid,pid")
    claims: dict[str, str] = {}
    for root in (path.parent for path in folders.BASE.glob("jobs/*/*/gpus.json")):
        claims |= claimed_in(root) if machine.has(root) and is_locked(root / "lock") else {}
    return {
        uuid: {
            "index": int(index),
            "model": model,
            "memory_used": int(used) << 20 if used.isdigit() else None,
            "memory_total": int(total) << 20 if total.isdigit() else None,
            "load": int(load) if load.isdigit() else None,
            "users": [claims[index]]
            if index in claims
            else [f"process {pid}" for gpu, pid in processes if gpu == uuid],
        }
        for index, uuid, model, used, total, load in rows
    }


def listing(shell: list[str]) -> list[dict[str, Any]]:
    """Each GPU with the fields of the notebook's `Device`. Raises `TrainerError` if there is no driver."""
    return list(_by_uuid(shell).values())


def claimed_in(root: Path) -> dict[str, str]:
    """The holder of each GPU that the node with that folder has picked, by its index."""
    with suppress(OSError, ValueError):  # It has none.
        return dict(json.loads((root / "gpus.json").read_text()))
    return {}


def claim(root: Path, wish: Wish) -> dict[str, str]:
    """Pick free GPUs for a node, and return the variables that give it those. Call it while `changing`."""
    (root / "gpus.json").unlink(missing_ok=True)
    if not (count := wish["count"]):
        return {} if count is None else {"CUDA_VISIBLE_DEVICES": ""}
    try:
        free = _free(_by_uuid(wish["shell"]), count)
    except TrainerError as error:
        if wish["is_optional"]:
            return {}
        raise TrainerError(
            f"The job needs {count} GPU{'s' * (count > 1)} there, but {error}. "
            "Ask for fewer, wait, or add --no-gpu-check to run without them."
        ) from None
    (root / "gpus.json").write_text(json.dumps(dict.fromkeys(free.values(), wish["job"])))
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(free)}


def _free(gpus: dict[str, dict[str, Any]], count: int) -> dict[str, str]:
    """Pick `count` free GPUs, and return their indices by their UUIDs."""
    free = [uuid for uuid, gpu in gpus.items() if not gpu["users"]]
    if len(free) < count:
        busy = [f"; GPU {gpu['index']} is used by {', '.join(gpu['users'])}" for gpu in gpus.values() if gpu["users"]]
        raise TrainerError(f"{len(free)} of {len(gpus)} are free{''.join(busy)}")
    if count > 1 and free[count - 1].startswith("MIG-"):
        raise TrainerError("a process can use only one MIG slice")
    return {uuid: str(gpus[uuid]["index"]) for uuid in free[:count]}
