"""The names of `posix.py`, for Windows."""

import _winapi
import ctypes
import functools
import hashlib
import hmac
import locale
import msvcrt
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NoReturn, TypeVar

import pywintypes
import win32api
import win32event
import win32file
import win32job
import win32pipe
import winerror

assert sys.platform == "win32"  # So a type checker on another system passes over the rest.

Result = TypeVar("Result")

IS_WINDOWS = True
SIGKILL, NUDGE = 9, signal.SIGBREAK
OWN_GROUP: dict[str, Any] = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW}
LOOPBACK_INTERFACE = ""
PYTHON, PACKAGES = "Scripts/python.exe", "Lib/site-packages"
IGNORES_CASE = True
HAS_CHANGE_TIMES = False
SHELL_ENCODING = locale.getpreferredencoding(False)
PIP_CONFIG = "pip.ini"
SHORT_TEMPORARY = None

_PATIENCE_S, _LOOK_S = 20, 0.01
_PIPE_BYTES, _TOKEN_BYTES = 1 << 20, 32
_UNFIT = re.compile(r'[<>:"|?*\0-\x1f]|[. ]$|^(?P<device>con|prn|aux|nul|com\d|lpt\d)(?=\.|$)', re.IGNORECASE)
_interrupts: dict[int, Any] = {}
"""The event of each rank that has been interrupted. It exists only while some process has it open."""
_kept: list[Any] = []


# Files


def patiently(action: Callable[..., Result], *arguments: Any, **options: Any) -> Result:
    """Windows neither replaces nor removes what is open, be it only for a virus scanner."""
    deadline, pause_s = time.monotonic() + _PATIENCE_S, _LOOK_S / 10
    while True:
        try:
            return action(*arguments, **options)
        except PermissionError:
            if time.monotonic() > deadline:
                raise
        time.sleep(pause_s := min(2 * pause_s, 10 * _LOOK_S))


def lock_for(folder: Path) -> Path:
    """An open file would keep its folder there. A later folder of the same name has another number."""
    number = 0
    with suppress(OSError):  # It is gone.
        number = folder.stat().st_ino
    key = hashlib.sha256(os.fsencode(f"{os.path.normcase(folder)} {number}")).hexdigest()[:32]
    return Path(os.environ.get("LOCALAPPDATA") or tempfile.gettempdir(), "jupyter-trainer", f"{key}.lock")


def _open_unless_written(path: Path, access: int, creation: int) -> Any:
    """A lock is held by having its file open for writing, as that lasts in a child, and a locked region does not."""
    sharing = win32file.FILE_SHARE_READ | win32file.FILE_SHARE_DELETE
    try:
        return win32file.CreateFile(str(path), access, sharing, None, creation, 0, None)
    except pywintypes.error as error:
        if error.winerror != winerror.ERROR_SHARING_VIOLATION:
            raise ctypes.WinError(error.winerror) from None
    return None


def hold_lock(path: Path) -> IO[str]:
    while not (handle := _open_unless_written(path, win32file.GENERIC_WRITE, win32file.OPEN_ALWAYS)):
        time.sleep(_LOOK_S)
    lock = open(msvcrt.open_osfhandle(handle.Detach(), os.O_WRONLY | os.O_NOINHERIT), "w")  # noqa: SIM115
    lock.truncate(0)
    return lock


def is_locked(path: Path, *, wait: bool = False) -> bool:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):  # It is gone, or is being removed.
        while not (handle := _open_unless_written(path, win32file.GENERIC_READ, win32file.OPEN_EXISTING)):
            if not wait:
                return True
            time.sleep(_LOOK_S)
        handle.Close()
    return False


def fitting_name(name: str) -> str:
    """A name that has had to change gets a mark, so that it is no other file's."""

    def fitting(part: str) -> str:
        if part in (".", "..") or not _UNFIT.search(part):
            return part
        stem, suffix = os.path.splitext(_UNFIT.sub(lambda found: f"{found['device'] or ''}_", part))
        return f"{stem}~{zlib.crc32(part.encode(errors='replace')):08x}{suffix}"

    return "/".join(map(fitting, name.replace("\\", "/").split("/")))


def keep_appending(file: IO[str]) -> None:
    """A handle's mode is fixed, so one that appends takes its place."""
    file.flush()
    appending = os.open(file.name, os.O_WRONLY | os.O_APPEND | os.O_BINARY)
    os.dup2(appending, file.fileno(), inheritable=False)
    os.close(appending)


def link_folder(link: Path, target: Path) -> None:
    """A symbolic link would need an administrator."""
    _winapi.CreateJunction(str(target), str(link))


def create_environment(folder: Path) -> None:
    import venv

    venv.create(folder)


# Starting processes


def descriptor_of(file: IO[str]) -> int:
    return msvcrt.get_osfhandle(file.fileno())


def hand_over(listener: socket.socket) -> int | None:
    """Winsock does not promise that an inherited socket works."""
    listener.close()
    return None


def inheriting(descriptors: Collection[int]) -> dict[str, Any]:
    for handle in descriptors:
        os.set_handle_inheritable(handle, True)
    return {"startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": list(descriptors)})}


def detach(
    command: list[str], env: dict[str, str], folder: Path | str, log: IO[bytes], lock: IO[str], *inherited: int
) -> None:
    """A kernel ends all of its descendants when it shuts down, so a process in between starts it, and leaves."""
    relay = "import subprocess, sys; subprocess.Popen(sys.argv[1:], close_fds=False, stdin=0, stdout=1, stderr=2)"
    streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
    options = streams | inheriting({descriptor_of(lock), *inherited}) | OWN_GROUP
    subprocess.run([sys._base_executable, "-I", "-S", "-c", relay, *command], env=env, cwd=folder, **options)


def sign_lock(descriptor: int) -> None:
    win32file.SetFilePointer(descriptor, 0, win32file.FILE_BEGIN)
    win32file.WriteFile(descriptor, b"%d\n" % os.getpid())


def run_anew(command: list[str], descriptors: Collection[int]) -> NoReturn:
    subprocess.Popen(command, stdin=0, stdout=1, stderr=2, **inheriting(descriptors))
    os._exit(0)


def shell() -> str | None:
    return None


def open_terminal() -> tuple[int, int]:
    return os.pipe()


def nudge() -> None:
    """A kernel waits for input only a moment at a time."""
    signal.raise_signal(NUDGE)


def is_in_foreground() -> bool:
    return True


def after_fork(action: Callable[[], object]) -> None:
    """Windows cannot fork."""


# A rank's process


def begin_rank() -> None:
    """Lines end as they do in a kernel. Its descendants end with it, as they are all in one job object."""
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(newline="\n")
    _kept.append(family := win32job.CreateJobObject(None, ""))
    limits = win32job.QueryInformationJobObject(family, win32job.JobObjectExtendedLimitInformation)
    limits["BasicLimitInformation"]["LimitFlags"] = win32job.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
    win32job.SetInformationJobObject(family, win32job.JobObjectExtendedLimitInformation, limits)
    win32job.AssignProcessToJobObject(family, win32api.GetCurrentProcess())


def _interrupt_of(rank: int) -> Any:
    return win32event.CreateEvent(None, False, False, f"Local\\jupyter-trainer-interrupt-{rank}")


def signal_group(leader: int, number: int) -> None:
    """An interrupt is an event, as it is for a kernel. Any other signal kills."""
    if number == signal.SIGINT:
        win32event.SetEvent(_interrupts.setdefault(leader, _interrupt_of(leader)))
        return
    _interrupts.pop(leader, None)
    with suppress(OSError):  # It has ended.
        os.kill(leader, SIGKILL)


def is_running_child(process: int) -> bool:
    import psutil

    return any(child.pid == process for child in psutil.Process().children())


def kill_own_group() -> None:
    os._exit(SIGKILL)


def hold_interrupts() -> None:
    """An event stays set until its rank waits for it."""


@functools.cache
def allow_interrupts() -> None:
    from ..processes import unseen_thread  # It imports this module.

    def relay() -> None:
        while win32event.WaitForSingleObject(event, win32event.INFINITE) == win32event.WAIT_OBJECT_0:
            signal.raise_signal(signal.SIGINT)

    # In a virtual environment, the worker knows only the launcher that has started this Python.
    event = _interrupt_of(os.getpid() if sys.executable == sys._base_executable else os.getppid())
    unseen_thread(relay).start()


def flush_c_streams() -> None:
    ctypes.cdll.ucrtbase.fflush(None)


# Pipes and sockets


def make_pipe() -> tuple[int, int]:
    ours, theirs = (each.Detach() for each in win32pipe.CreatePipe(None, _PIPE_BYTES))
    return msvcrt.open_osfhandle(ours, os.O_RDONLY | os.O_NOINHERIT), msvcrt.open_osfhandle(theirs, os.O_NOINHERIT)


def read_now(pipe: int, size: int) -> bytes:
    try:
        waiting = win32pipe.PeekNamedPipe(msvcrt.get_osfhandle(pipe), 0)[1]
    except pywintypes.error:  # All who write to it have closed it.
        return b""
    if not waiting:
        raise BlockingIOError
    return os.read(pipe, min(size, waiting))


def await_pipes(pipes: list[int], timeout_s: float | None) -> None:
    """`select` takes only sockets."""
    time.sleep(_LOOK_S)


def listen_at(path: str) -> socket.socket:
    """Python has no Unix sockets here. The file has a port on loopback, and a token that each caller must send."""
    listener = socket.create_server(("127.0.0.1", 0), backlog=128)
    Path(path).write_bytes(os.urandom(_TOKEN_BYTES) + b"%d" % listener.getsockname()[1])
    return listener


def admit(caller: socket.socket, path: str) -> None:
    caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if not hmac.compare_digest(caller.recv(_TOKEN_BYTES, socket.MSG_WAITALL), Path(path).read_bytes()[:_TOKEN_BYTES]):
        raise ConnectionError("the caller is no process of the job")


def dial_at(path: str) -> socket.socket:
    """Unlike `create_connection`, this imports nothing, so it works whatever the cell has done to `sys.path`."""
    address, connection = Path(path).read_bytes(), socket.socket()
    connection.connect(("127.0.0.1", int(address[_TOKEN_BYTES:])))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.sendall(address[:_TOKEN_BYTES])
    return connection
