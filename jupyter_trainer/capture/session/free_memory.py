"""Measures how much more this kernel can hold, so that a fetch is refused before it runs out of memory."""

from contextlib import suppress
from pathlib import Path

import psutil

_GROUPS = (
    ("", "/sys/fs/cgroup", "memory.max", "anon"),
    ("memory", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
)
"""For each version of cgroups: the controller, its mount, the file of the limit, and what cannot be reclaimed."""


def free_bytes() -> int:
    """Return the least of what the machine, the container and the process's own limits leave, with a tenth to spare."""
    return max(0, min(psutil.virtual_memory().available, *_left_by_groups(), *_left_by_limits(), 1 << 62)) * 9 // 10


def _left_by_limits() -> list[int]:
    process, left = psutil.Process(), []
    for limit, used in (("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")) if psutil.LINUX else ():
        if (most := process.rlimit(getattr(psutil, limit))[0]) >= 0:
            left.append(most - getattr(process.memory_info(), used))
    return left


def _left_by_groups() -> list[int]:
    lines = Path("/proc/self/cgroup").read_text().splitlines() if psutil.LINUX else []
    own = {controller: Path(path) for _, controller, path in (line.split(":", 2) for line in lines)}
    left = []
    for controller, mount, limit, used in _GROUPS:
        for group in (own[controller], *own[controller].parents) if controller in own else ():
            with suppress(OSError, ValueError, KeyError):  # It has no limit, or is out of sight.
                usage = dict(map(str.split, Path(f"{mount}{group}", "memory.stat").read_text().splitlines()))
                left.append(int(Path(f"{mount}{group}", limit).read_text()) - int(usage[used]))
    return left
