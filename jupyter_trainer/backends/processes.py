"""Workers that are processes of this machine. Each holds a file's lock while it lives, and that file has its id.

Unlike a process id, a lock cannot outlive its owner or be reused.
"""

import os
import time
from contextlib import suppress
from glob import glob
from pathlib import Path

from ..errors import TrainerError
from ..runtime import system
from ..runtime.folder.scratch import Scratch
from ..runtime.processes import INSTANCE_MARK, pid_in, unseen_by_debugger
from ..runtime.system import detach, hold_lock, is_locked

__all__ = ["end_instance", "end_strays", "end_worker", "is_locked", "start_agent"]

_DEATH_S = 30


def start_agent(command: list[str], env: dict[str, str], root: Path) -> None:
    """Run a worker in the folder `root`, with its `lock` and its `log` there. It outlives the caller."""
    with hold_lock(root / "lock") as lock, (root / "log").open("ab") as log, unseen_by_debugger():
        detach(command, env | {INSTANCE_MARK: str(root)}, root, log, lock)


def end_instance(root: Path) -> None:
    """Kill the worker that `start_agent` has run there, and every process that it has led to."""
    _kill_marked(str(root))
    for folder in (root / "run", *root.glob("run/jobs*/*")):
        end_strays(folder)


def end_worker(lock: Path) -> None:
    """Kill the worker that holds that lock, and wait until it is gone."""
    deadline = time.monotonic() + _DEATH_S
    while is_locked(lock):
        # While its lock is held the process lives, so the id cannot have passed to another.
        if pid := pid_in(lock):
            with suppress(OSError):  # It has just ended.
                os.kill(pid, system.SIGKILL)
        if time.monotonic() > deadline:
            raise TrainerError(f"The process that holds {lock} does not end. Try again later.")
        time.sleep(0.01)


def end_strays(workers_folder: Path) -> None:
    """Remove the processes and shared memory of the killed workers that had this folder."""
    for scratch in Scratch.left_in(workers_folder):
        _kill_marked(scratch.socket, held=scratch.mark)
        scratch.remove()


def _kill_marked(path: str, held: str | None = None) -> None:
    """Kill the processes that have `path` in a variable of ours or `held` open, and their descendants."""
    import psutil

    def is_marked(process: psutil.Process) -> bool:
        ours = {value for name, value in process.environ().items() if name.startswith("JUPYTER_TRAINER_")}
        return path in ours or (held is not None and held in _open_paths(process.pid))

    killed: set[psutil.Process] = set()
    while True:  # One may fork while the others are being found.
        found: set[psutil.Process] = set()
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):  # It has ended, or is another user's.
                if process not in killed and process.pid != os.getpid() and is_marked(process):
                    found |= {process, *process.children(recursive=True)}
        if not found:
            return
        for process in found:
            with suppress(psutil.Error):  # It has just ended.
                process.kill()
        killed |= found


def _open_paths(pid: int) -> set[str]:
    paths = set()
    for descriptor in glob(f"/proc/{pid}/fd/*"):
        with suppress(OSError):  # It has just been closed.
            paths.add(os.readlink(descriptor))
    return paths
