"""Describes the machine that a job runs on, as far as that decides which builds of its packages it needs.

This imports nothing of ours, as `doctor` has a host's Python run the text of this file.
"""

import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from glob import glob
from pathlib import Path


@dataclass(frozen=True)
class Machine:
    python: str
    """Its release, such as "3.11.2"."""
    system: str = "linux"
    architecture: str = "x86_64"
    glibc: int = 28
    """The minor version of its C library, or 0 if that is another one."""
    has_gpu: bool = False
    """Whether the job can see one of NVIDIA's."""
    driver: int = 0
    """The major version of their driver, or 0 if that is not known."""
    capabilities: list[float] = field(default_factory=list)
    """Their compute capabilities, if those are known."""

    @property
    def minor(self) -> int:
        return int(self.python.split(".")[1])


@cache
def without_gpus() -> Machine:
    library, version = platform.libc_ver()
    glibc = int(version.split(".")[1]) if library == "glibc" else 0
    return Machine(".".join(map(str, sys.version_info[:3])), sys.platform, platform.machine(), glibc)


@cache
def with_gpus() -> Machine:
    """Describe this machine with the GPUs that this process can see, if any."""
    said = _ask_driver("driver_version")
    if not said and any(map(_can_open, glob("/dev/nvidia[0-9]*"))):  # A container may have no nvidia-smi.
        with suppress(OSError):  # These are only files of that name.
            said = re.findall(r" (\d{3}\.\d+)", Path("/proc/driver/nvidia/version").read_text())
    if not said or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return without_gpus()
    capabilities = sorted(set(map(float, _ask_driver("compute_cap"))))
    return replace(without_gpus(), has_gpu=True, driver=int(float(said[0])), capabilities=capabilities)


def _ask_driver(what: str) -> list[str]:
    """Return that number for each GPU. Drivers before 510 do not know `compute_cap`."""
    command = ["nvidia-smi", f"--query-gpu={what}", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [] if done.returncode else re.findall(r"^\d+\.\d+", done.stdout, re.MULTILINE)


def _can_open(device: str) -> bool:
    """Slurm leaves the files of other jobs' GPUs in sight."""
    try:
        os.close(os.open(device, os.O_RDONLY))
    except OSError:
        return False
    return True
