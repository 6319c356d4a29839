"""GPUs by node, partition and type, from `sinfo`."""

import re
from collections import Counter
from typing import Any

from ..capacity import Capacity, GpuCount, Machine

SINFO = [
    "sinfo",
    "--noheader",
    "--Node",
    "--Format=NodeList:200|,Partition:200|,StateLong:40|,Time:40|,Gres:400|,GresUsed:400",
]
_TAKES_JOBS = ("idle", "mixed", "allocated", "completing", "planned")


def _rows(text: str) -> list[list[str]]:
    """Split the output of `sinfo` into rows, one for each node in each of its partitions."""
    return [row for line in text.splitlines() if len(row := [field.strip() for field in line.split("|")]) == 6]


def _gpus_in(gres: str) -> Counter[str]:
    """Count GPUs by type, from such text as "gpu:a100:2(IDX:0-1),gpu:4"."""
    found: Counter[str] = Counter()
    for kind, count in re.findall(r"(?:^|,)gpu:(?:([^:,]+):)?(\d+)(?=,|$)", re.sub(r"\((?!null).*?\)", "", gres)):
        found["" if kind == "(null)" else kind] += int(count)
    return found


def partitions(text: str) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for _, name, _, limit, gres, _ in _rows(text):
        found.setdefault(name.rstrip("*"), {"limit": limit, "gpus": set()})["gpus"] |= _gpus_in(gres).keys()
    return found


def capacity(text: str, place: str) -> Capacity:
    machines: dict[str, Machine] = {}
    for name, partition, state, _, gres, used in _rows(text):
        if name in machines:
            machines[name].role += f",{partition.rstrip('*')}"
            continue
        total, busy, is_up = _gpus_in(gres), _gpus_in(used), state.rstrip("~#-+") in _TAKES_JOBS
        pools = [
            GpuCount("nvidia.com/gpu" if len(total) == 1 else kind, count, busy[kind], (count - busy[kind]) * is_up)
            for kind, count in total.items()
        ]
        status = "Ready" if is_up else state.capitalize()
        machines[name] = Machine(
            name, role=partition.rstrip("*"), status=status, gpu_model=", ".join(total), pools=pools
        )
    return Capacity(place, list(machines.values()), ["ROLE lists each node's partitions."])
