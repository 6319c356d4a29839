"""Files, processes and pipes on Linux and macOS."""

import ctypes
import fcntl
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NoReturn, TypeVar

Result = TypeVar("Result")

IS_WINDOWS = False
"""For its forms of paths and addresses. Whatever else differs has a name of its own here."""
SIGKILL = signal.SIGKILL
NUDGE = signal.SIGURG
"""Nobody else sends this signal. Its handler is how another thread has code run in the main one."""
OWN_GROUP: dict[str, Any] = {"start_new_session": True}
"""With these options for `Popen`, a process gets none of its parent's interrupts."""
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
PYTHON, PACKAGES = "bin/python", "lib/*/site-packages"
"""Where a virtual environment has them."""
IGNORES_CASE = sys.platform == "darwin"
"""Whether its usual disks take names that differ only in case for the same."""
HAS_CHANGE_TIMES = True
"""Whether `st_ctime` tells when a file was last changed, and not when it was made."""
SHELL_ENCODING = "utf-8"
PIP_CONFIG = "pip.conf"
SHORT_TEMPORARY = "/tmp" if os.access("/tmp", os.W_OK) else None
"""The temporary folder for sockets, whose paths may have only about 100 bytes."""


# Files


def patiently(action: Callable[..., Result], *arguments: Any, **options: Any) -> Result:
    """Open, replace or remove a file or folder that another thread or process may be using just now."""
    return action(*arguments, **options)


def lock_for(folder: Path) -> Path:
    """Give the path for a lock on that folder, which may be held while the folder is removed."""
    return folder / "lock"


def hold_lock(path: Path) -> IO[str]:
    """Lock a file until the returned one is closed, here and in each process that has been given it."""
    lock = path.open("a")
    fcntl.flock(lock, fcntl.LOCK_EX)
    lock.truncate(0)
    return lock


def is_locked(path: Path, *, wait: bool = False) -> bool:
    """Whether a process holds that file's lock; with `wait`, False once none does."""
    try:
        with path.open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return True
    except (FileNotFoundError, NotADirectoryError):
        pass
    return False


def fitting_name(name: str) -> str:
    """Give the relative path under which this system can have a file that a job has written."""
    return name


def keep_appending(file: IO[str]) -> None:
    """A file that was opened with "w" would be written at its old end, over another process's lines."""
    fcntl.fcntl(file, fcntl.F_SETFL, fcntl.fcntl(file, fcntl.F_GETFL) | os.O_APPEND)


def link_folder(link: Path, target: Path) -> None:
    link.symlink_to(target)


def create_environment(folder: Path) -> None:
    """Make an empty virtual environment. A host may lack `venv`, of which little is needed."""
    python, name = os.path.realpath(sys.executable), "python{}.{}".format(*sys.version_info)
    (folder / "lib" / f"{name}{sys.abiflags.replace('d', '')}" / "site-packages").mkdir(parents=True)
    (folder / "lib64").symlink_to("lib")
    (folder / "bin").mkdir()
    for each in ("python", "python3", name):
        (folder / "bin" / each).symlink_to(python)
    (folder / "pyvenv.cfg").write_text(f"home = {os.path.dirname(python)}\ninclude-system-site-packages = false\n")


# Starting processes


def descriptor_of(file: IO[str]) -> int:
    """Give the number by which a child knows a file that it inherits."""
    return file.fileno()


def hand_over(listener: socket.socket) -> int | None:
    """Give that number for a socket. With None, its port has been freed, and the child must listen by itself."""
    return listener.fileno()


def inheriting(descriptors: Collection[int]) -> dict[str, Any]:
    """Give the options for `Popen` with which a child has those."""
    return {"pass_fds": descriptors}


def detach(
    command: list[str], env: dict[str, str], folder: Path | str, log: IO[bytes], lock: IO[str], *inherited: int
) -> None:
    """Start a process that outlives this one. It holds `lock` while it lives, and its id is written there."""
    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
    process = subprocess.Popen(
        command, env=env, cwd=folder, **streams, **inheriting({lock.fileno(), *inherited}), **OWN_GROUP
    )
    threading.Thread(target=process.wait, daemon=True).start()
    os.write(lock.fileno(), b"%d\n" % process.pid)


def sign_lock(descriptor: int) -> None:
    """In a detached process, put its id in its lock, unless the process that has started it has."""
    if not os.fstat(descriptor).st_size:
        os.write(descriptor, b"%d\n" % os.getpid())


def run_anew(command: list[str], descriptors: Collection[int]) -> NoReturn:
    """Have that command take this process's place, with those of its descriptors."""
    for descriptor in descriptors:
        os.set_inheritable(descriptor, True)
    os.execv(command[0], command)


def shell() -> str | None:
    """Find the program that IPython would give a `!` line to. With None, that is the one that `Popen` takes."""
    return shutil.which(os.environ.get("SHELL") or "sh")


def open_terminal() -> tuple[int, int]:
    """Return the end to read from, and the end for a `!` line to write to."""
    return os.openpty()


def nudge() -> None:
    """Send the main thread a `NUDGE`, which ends its wait for input."""
    signal.pthread_kill(threading.main_thread().ident or 0, NUDGE)


def is_in_foreground() -> bool:
    """A shell suspends a background command that reads from its terminal."""
    try:
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except OSError:  # It is not this process's own terminal.
        return False


def after_fork(action: Callable[[], object]) -> None:
    os.register_at_fork(after_in_child=action)


# A rank's process


def begin_rank() -> None:
    """See to it that what this process prints and starts is treated as on Linux."""


def signal_group(leader: int, number: int) -> None:
    """Signal a rank, and the processes that it has started."""
    with suppress(ProcessLookupError, PermissionError):  # The group has ended.
        os.killpg(leader, number)


def is_running_child(process: int) -> bool:
    with suppress(ChildProcessError):  # It has been waited for.
        return os.waitpid(process, os.WNOHANG) == (0, 0)
    return False


def kill_own_group() -> None:
    os.killpg(0, signal.SIGKILL)


def hold_interrupts() -> None:
    """Have an interrupt of a rank that this process starts wait until that calls `allow_interrupts`."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})


def allow_interrupts() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})


def flush_c_streams() -> None:
    ctypes.CDLL(None).fflush(None)


# Pipes and sockets


def make_pipe() -> tuple[int, int]:
    """Return the end for `read_now`, and the end to write to."""
    ours, theirs = os.pipe()
    os.set_blocking(ours, False)
    return ours, theirs


def read_now(pipe: int, size: int) -> bytes:
    """Raises `BlockingIOError` if nothing has been written."""
    return os.read(pipe, size)


def await_pipes(pipes: list[int], timeout_s: float | None) -> None:
    """Wait until one of them may have something to read."""
    select.select(pipes, [], [], timeout_s)


def listen_at(path: str) -> socket.socket:
    """Listen for those who can enter that path's folder. `admit` must see each caller first."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen(128)
    return listener


def admit(caller: socket.socket, path: str) -> None:
    """Raises `OSError` unless the caller has used `dial_at`."""


def dial_at(path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(path)
    return connection
