"""What a node's ranks use of its CPUs, memory and GPUs."""

import os
import shutil
import subprocess
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ..processes import descendants
from ..protocol.wire import Message

_GPU_QUERY = ["--query-gpu=index,uuid,utilization.gpu,memory.used,memory.total", "--format=csv,noheader,nounits"]


class Meter:
    """`has_gpus` is false for a job that was given none, whatever its machine has."""

    def __init__(self, has_gpus: bool, others: Collection[int], *, is_first_job: bool) -> None:
        """`others` are children that are no part of the job. Only a first job is charged the ranks' time so far."""
        self._others, self._has_begun = others, is_first_job
        self._nvidia_smi = shutil.which("nvidia-smi") if has_gpus else None
        self._cpu_s, self._read_at = 0.0, time.monotonic()

    def sample(self) -> Message:
        """Measure `cpu` in cores since the last sample, `memory` in bytes, and `gpus`. The first two need /proc."""
        processes = {process: stat for process, stat in descendants().items() if process not in self._others}
        now = time.monotonic()
        record: Message = {"kind": "usage"}
        if processes:
            # With the times of the children that each has waited for, so that ended workers still count.
            cpu_s = sum(int(ticks) for stat in processes.values() for ticks in stat[11:15]) / os.sysconf("SC_CLK_TCK")
            if self._has_begun:
                record["cpu"] = round(max(0.0, cpu_s - self._cpu_s) / (now - self._read_at), 2)
            record["memory"] = sum(_memory(process, stat) for process, stat in processes.items())
            self._cpu_s, self._read_at, self._has_begun = cpu_s, now, True
        return record | {"gpus": self._gpus()}

    def _gpus(self) -> list[Message]:
        if not self._nvidia_smi:
            return []
        try:
            text = subprocess.run([self._nvidia_smi, *_GPU_QUERY], capture_output=True, text=True, timeout=10).stdout
        except (OSError, subprocess.TimeoutExpired):
            return []
        rows = [row for line in text.splitlines() if len(row := line.split(", ")) == 5]
        # nvidia-smi measures only whole GPUs.
        slices = os.environ.get("CUDA_VISIBLE_DEVICES", "").count("MIG-")
        return [dict.fromkeys(("load", "memory", "memory_total"))] * slices + [
            {"load": _number(load), "memory": _number(used, 1 << 20), "memory_total": _number(total, 1 << 20)}
            for index, uuid, load, used, total in rows
            if is_visible(index, uuid)
        ]


def is_visible(index: str, uuid: str) -> bool:
    """Whether `CUDA_VISIBLE_DEVICES` leaves that GPU to this process."""
    allowed = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", index).split(",")]
    return any(name == index or uuid.startswith(name) for name in allowed if name)


def _number(text: str, unit: int = 1) -> int | None:
    """Read one of nvidia-smi's figures. A partitioned GPU answers "[N/A]"."""
    return int(text) * unit if text.isdigit() else None


def _memory(process: int, stat: list[bytes]) -> int:
    """Measure a process's share of its pages, as forked loader workers have most of theirs in common."""
    with suppress(OSError, IndexError):  # Older kernels lack this file.
        return int(Path(f"/proc/{process}/smaps_rollup").read_text().partition("\nPss:")[2].split()[0]) << 10
    return int(stat[21]) * os.sysconf("SC_PAGE_SIZE")
