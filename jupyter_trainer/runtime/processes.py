"""Starts the runtime's processes, and ends every process that descends from them."""

import ctypes
import os
import signal
import stat
import sys
import threading
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext, suppress
from glob import glob
from pathlib import Path
from typing import Any

from .system import is_locked

_PR_SET_CHILD_SUBREAPER = 36
_PROGRAMS = {
    "worker": "worker.main",
    "rank": "rank.main",
    "lasting rank": "session.rank",
    "install": "hosts.install",
    "power off": "hosts.power_off",
    "template": "worker.template_main",
}
RUNTIME_ROOT = str(Path(__file__).parents[2])
INSTANCE_MARK = "JUPYTER_TRAINER_INSTANCE"
"""The environment variable that names an instance's folder, so that all of its processes can be found."""


def python_command(python: str, root: str, program: str) -> list[str]:
    """Run one of `_PROGRAMS` from the copy of the runtime in `root`, and leave `__main__` empty.

    `root` takes the place of the working folder on `sys.path`, so no file there shadows the runtime.
    """
    path = "__import__('sys').path"
    start = (
        f"{path}.__setitem__(slice(0, '' in {path}[:1]), [__import__('os').path.abspath({root!r})]); "
        f"__import__('jupyter_trainer.runtime.{_PROGRAMS[program]}', fromlist=['main']).main()"
    )
    return [python, "-u", "-c", start]


def unseen_thread(target: Any, *arguments: Any) -> threading.Thread:
    """Make a thread that a debugger neither lists nor pauses."""
    thread = threading.Thread(target=target, args=arguments, name="jupyter_trainer", daemon=True)
    vars(thread).update(is_pydev_daemon_thread=True, pydev_do_not_trace=True)
    return thread


def unseen_by_debugger() -> AbstractContextManager[Any]:
    """Hide the children that are started from JupyterLab's debugger, which would take them over so that they hang."""
    skip = getattr(sys.modules.get("pydevd"), "skip_subprocess_arg_patch", nullcontext)
    return skip()


def describe_exit(code: int) -> str:
    """Put an exit code in words, such as "exited with code 3" or "was killed by SIGKILL (signal 9)"."""
    if code >= 0:
        return f"exited with code {code}"
    name = next((known.name for known in signal.Signals if known == -code), "a signal")
    return f"was killed by {name} (signal {-code})"


def adopt_orphans() -> None:
    """On Linux, keep even the descendants that detach themselves within reach of `kill_descendants`."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants(of: int = 0) -> dict[int, list[bytes]]:
    """Read the fields that follow the name in each descendant's /proc/ID/stat, by id. Parents come first."""
    children: dict[int, list[tuple[int, list[bytes]]]] = {}
    for name in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with suppress(OSError, IndexError):  # It has just ended.
            facts = Path("/proc", name, "stat").read_bytes().rpartition(b")")[2].split()
            children.setdefault(int(facts[1]), []).append((int(name), facts))
    family = children.get(of or os.getpid(), [])
    for process, _ in family:
        family += children.get(process, [])
    return dict(family)


def files_being_written() -> set[str]:
    """The paths that descendants have open for writing."""
    found = set()
    for process in descendants():
        for descriptor in glob(f"/proc/{process}/fd/*"):
            with suppress(OSError):  # It has just been closed.
                if os.lstat(descriptor).st_mode & stat.S_IWUSR:
                    found.add(os.readlink(descriptor))
    return found


def catches(process: int, number: int) -> bool:
    """Whether it has a handler for that signal. Without /proc, never."""
    with suppress(OSError, IndexError):  # It has ended, or there is no /proc.
        caught = Path(f"/proc/{process}/status").read_text().partition("SigCgt:")[2].split()[0]
        return bool(int(caught, 16) >> (number - 1) & 1)
    return False


def pid_in(lock: Path) -> int | None:
    """Read the id of the process that holds the lock."""
    first, is_whole, _ = lock.read_text().partition("\n") if is_locked(lock) else ("", "", "")
    return int(first) if is_whole else None


def children() -> set[int]:
    """Find this process's children, on most systems without a look at every process of the machine."""
    me = os.getpid()
    if not os.path.exists(f"/proc/{me}/task/{me}/children"):
        return {process for process, facts in descendants().items() if int(facts[1]) == me}
    found: set[int] = set()
    for thread in os.listdir(f"/proc/{me}/task"):
        with suppress(OSError), open(f"/proc/{me}/task/{thread}/children", "rb", buffering=0) as file:  # It has ended.
            found.update(map(int, file.read().split()))
    return found


def kill_descendants(but: Collection[int] = ()) -> None:
    if children().difference(but):
        _kill(descendants().keys() - but)


def kill_helpers() -> None:
    """Kill the descendants, such as pip, that are in this process's own group. Ranks have groups of their own."""
    _kill([process for process, facts in descendants().items() if int(facts[2]) == os.getpgrp()])


def _kill(processes: Collection[int]) -> None:
    for process in processes:
        with suppress(ProcessLookupError, PermissionError):  # It has ended, or has become another user's.
            os.kill(process, signal.SIGKILL)


def reap_orphans(but: Collection[int]) -> None:
    """Let go of the adopted children that have ended. Those in `but` are waited for elsewhere."""
    for child in children().difference(but):
        with suppress(ChildProcessError):  # Another thread was first.
            os.waitpid(child, os.WNOHANG)
