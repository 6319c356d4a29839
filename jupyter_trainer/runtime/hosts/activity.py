"""Tells whether anyone is using this host, from what /proc and `nvidia-smi` show of all users' processes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...errors import TrainerError
from . import gpus

_WORKER, _HELPER = b"jupyter_trainer.runtime.worker.main", b"jupyter_trainer.runtime.hosts.helper"
_TRANSFER_THREAD = "trainer-copying"
_COPYING_PROGRAMS = ("scp", "sftp", "sftp-server", "rsync", "rclone")
_PSEUDO_TERMINALS = range(136, 144)
"""Linux's major device numbers of /dev/pts."""


@contextmanager
def transferring() -> Iterator[None]:
    """Have the host count as in use meanwhile. The sign is this thread's name, which other users can see too."""
    name, usual = Path("/proc/thread-self/comm"), ""
    with suppress(OSError):  # There is no /proc, and so nobody looks.
        usual = name.read_text().strip()
        name.write_text(_TRANSFER_THREAD)
    try:
        yield
    finally:
        with suppress(OSError):  # Likewise.
            name.write_text(usual)


def is_in_use() -> bool:
    """Whether there is a job, a transfer, a login terminal or a process on a GPU."""
    # A container that was started with a terminal has that for life.
    containers_terminal = 0
    with suppress(OSError):  # The first process is hidden.
        containers_terminal = _name_and_terminal(Path("/proc/1"))[1]
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # It has just ended.
            if _counts_as_use(process, containers_terminal):
                return True
    return _has_busy_gpu()


def _name_and_terminal(process: Path) -> tuple[str, int]:
    start, _, fields = (process / "stat").read_text(errors="replace").rpartition(")")
    return start.partition("(")[2], int(fields.split()[4]) if fields else 0


def _counts_as_use(process: Path, containers_terminal: int) -> bool:
    command, (name, terminal) = (process / "cmdline").read_bytes(), _name_and_terminal(process)
    if not command:  # It has ended, or is the kernel's.
        return False
    if _WORKER in command or name in _COPYING_PROGRAMS or b"@internal-sftp" in command:
        return True
    if _HELPER in command:
        return any(path.read_text().strip() == _TRANSFER_THREAD for path in process.glob("task/*/comm"))
    # A console's prompt for a login has a terminal too. Only a login shell's name begins with a dash.
    is_login = os.major(terminal) in _PSEUDO_TERMINALS or command.startswith(b"-")
    return terminal not in (0, containers_terminal) and is_login


def _has_busy_gpu() -> bool:
    try:
        # In a container, nvidia-smi may show the load but not the processes.
        return any(gpu["users"] or gpu["load"] for gpu in gpus.listing([]))
    except TrainerError:
        # After an upgrade of the driver it fails, while earlier processes go on.
        return Path("/dev/nvidia0").exists()
