"""Names the processes that a cell has started and left running, as they end with its job."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from textwrap import shorten
from typing import Any

from .. import system
from ..imports import when_imported
from ..processes import descendants
from . import callers, link

_STARTING_UNSEEN = {"system", "getoutput", "fork", "posix_spawn"}
"""Calls that may leave a process which no `Popen` of the user's stands for."""
_started: dict[int, str] = {}
"""What to call each process that the user's code has started, by its id."""


def install() -> None:
    callers.watch(subprocess.Popen, "__init__", _note, may_be_indirect=True)
    when_imported(
        "multiprocessing.process", lambda m: callers.watch(m.BaseProcess, "start", _note, may_be_indirect=False)
    )


def _note(process: Any, result: None) -> None:
    _started[process.pid] = getattr(process, "name", "")


def report(words: set[str]) -> None:
    """Warn of the processes that still run after the cell. `words` are those of its code and its functions."""
    if not (_started or words & _STARTING_UNSEEN) or os.getpid() != link.process:
        return
    if names := [shorten(name, 80, placeholder=" ...") for name in map(_name_of, _still_running()) if name]:
        text = (
            f"The cell has left processes running, and they end with the job: {', '.join(names[:5])}. "
            "Wait for them in the cell, or run it in a --session, where they go on."
        )
        link.tell({"kind": "note", "text": text, "is_warning": True})


def _still_running() -> list[int]:
    if sys.platform != "linux":
        return list(filter(system.is_running_child, _started))
    # A shell's background commands have lost their parent. The worker adopts them, and they stay in our group.
    worker, me = os.getppid(), os.getpid()
    return [
        process
        for process, (state, parent, group, *_) in descendants(worker).items()
        if state != b"Z" and process != me
        if (process in _started and int(parent) == me) or (int(parent) == worker and int(group) == me)
    ]


def _name_of(process: int) -> str:
    with suppress(OSError):  # There is no /proc.
        command = Path(f"/proc/{process}/cmdline").read_bytes().replace(b"\0", b" ").decode(errors="replace")
        return _started.get(process) or command
    return _started.get(process) or f"process {process}"
