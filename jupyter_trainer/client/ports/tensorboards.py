"""Starts TensorBoard on this machine, for the event files in jobs' folders."""

import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from ...errors import TrainerError, last_line
from ...jobs.folder import JobFolder
from ...runtime import system
from ...runtime.processes import unseen_by_debugger
from .tunnels import Opened

INSTALL = 'Run `pip install "tensorboard>=2.21" jupyter-server-proxy`, which is the extra `tensorboard`'
MOST_BOARDS = 6
"""The most TensorBoards that one process runs. The one that was asked for longest ago makes room."""
_running: dict[frozenset[str], "TensorBoard"] = {}
_starting = threading.Lock()


def is_installed() -> bool:
    return bool(find_spec("tensorboard"))


def require() -> None:
    if not is_installed():
        raise TrainerError(f"TensorBoard is not installed for {sys.executable}. {INSTALL}.")


def serve(folders: Sequence[JobFolder]) -> "TensorBoard":
    """Return the TensorBoard that this process runs for those jobs, and start it if need be."""
    require()
    key = frozenset(folder.record.id for folder in folders)
    with _starting:
        board = _running.pop(key, None)
        _running[key] = board if board and board.is_open else TensorBoard(sorted({each.path for each in folders}))
        if len(_running) > MOST_BOARDS:
            _running.pop(next(iter(_running))).close()
        return _running[key]


class TensorBoard(Opened):
    """A running TensorBoard. Its process ends with this one, and when its jobs have been deleted."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.title = f"TensorBoard of {', '.join(path.name for path in paths)}"
        command = [sys.executable, "-P", "-m", "jupyter_trainer.client.ports.tensorboard_process", *map(str, paths)]
        with unseen_by_debugger(), tempfile.TemporaryFile() as log:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, **system.OWN_GROUP
            )
            assert self._process.stdout
            with self._process.stdout as announcement:
                line = announcement.readline()
            if not line:
                self.close()
                log.seek(0)
                last_words = last_line(log.read().decode(errors="replace"))
                raise TrainerError(f"TensorBoard did not start: {last_words.rstrip('.')}. {INSTALL}.")
        self.port = int(line)

    @property
    def is_open(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        assert self._process.stdin
        self._process.terminate()
        self._process.stdin.close()
        self._process.wait()
