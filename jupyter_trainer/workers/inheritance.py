"""What a new process would inherit from this one. A local warm worker serves only callers that agree in all of it."""

import os
import socket
import sys
from pathlib import Path

_INHERITED = (b"Umask", b"Uid", b"Gid", b"Groups", b"Cpus_allowed", b"Mems_allowed", b"NoNewPrivs", b"Seccomp")


def describe() -> str:
    """List all but the environment variables, which come with each job. It works only on Linux."""
    status = [line for line in Path("/proc/self/status").read_bytes().splitlines() if line.startswith(_INHERITED)]
    limits, priority = Path("/proc/self/limits").read_bytes(), os.getpriority(os.PRIO_PROCESS, 0)
    return ascii([socket.gethostname(), sys.executable, status, limits, priority, sorted(os.sched_getaffinity(0))])
