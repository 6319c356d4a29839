"""Counts free GPUs, as JSON. All kernels and servers that watch one place share one poll, through a file."""

import hashlib
import json
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from filelock import FileLock

from ..backends import backend_for
from ..backends.capacity import Capacity, Machine
from ..errors import TrainerError
from ..jobs import home
from ..options.spec import JobSpec
from ..runtime.folder.layout import write_atomically

FRESH_S = 4
_REST = 10
"""A large cluster is left alone for this many times as long as it took to count."""
_COUNTS = ("total", "allocated", "free")


def measure(spec: JobSpec) -> dict[str, Any]:
    """Have the backend count its GPUs now. Raises `TrainerError` if it is out of reach."""
    return _facts(backend_for(spec).capacity())


def shared(spec: JobSpec) -> dict[str, Any]:
    """Return any process's recent count of the GPUs, or make a new one. After an error the counts are unknown."""
    backend = backend_for(spec)
    try:
        key = hashlib.sha256(f"{backend.place()} {spec.gpu_resource}".encode()).hexdigest()[:16]
    except TrainerError as error:
        return _facts(Capacity(spec.backend, None, [str(error)]))
    path = home.private_folder("gpus") / f"{key}.json"
    with FileLock(path.with_suffix(".lock")):
        with suppress(OSError, ValueError, KeyError):  # Then it is counted anew.
            kept = json.loads(path.read_bytes())
            if 0 <= time.time() - kept["time"] < kept["fresh_s"]:
                return dict(kept["facts"])
        began = time.monotonic()
        try:
            facts = _facts(backend.capacity())
        except TrainerError as error:
            facts = _facts(Capacity(spec.context or spec.backend, None, [str(error)]))
        fresh_s = min(max(FRESH_S, _REST * (time.monotonic() - began)), 60)
        write_atomically(path, json.dumps({"time": time.time(), "fresh_s": fresh_s, "facts": facts}).encode())
        return facts


def _sum(counts: Iterable[int | None]) -> int | None:
    known = list(counts)
    return None if None in known else sum(filter(None, known))


def _node(machine: Machine) -> dict[str, Any]:
    return asdict(machine) | {f"gpus_{key}": _sum(getattr(pool, key) for pool in machine.pools) for key in _COUNTS}


def _facts(capacity: Capacity) -> dict[str, Any]:
    nodes = [_node(machine) for machine in capacity.machines or ()]
    # One node that hides its GPUs has a note of its own, and leaves the others' sum standing.
    counted = [node for node in nodes if node["gpus_total"] is not None]
    is_known = capacity.machines is not None and (counted == nodes or any(node["gpus_total"] for node in counted))
    return {
        "place": capacity.place,
        "nodes": nodes,
        **{f"gpus_{key}": _sum(node[f"gpus_{key}"] for node in counted) if is_known else None for key in _COUNTS},
        "quotas": [asdict(quota) for quota in capacity.quotas],
        "own_use": capacity.own_use,
        "notes": capacity.notes,
    }
