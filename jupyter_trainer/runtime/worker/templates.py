"""Quick starts for the ranks of a warm worker, by forking a *template*: a process that has imported their libraries.

A template runs no code of the user's. `template_main.py` is its side. Only Linux has them, as macOS's system libraries
do not survive a fork.
"""

import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

from ..folder.plan import Plan
from ..processes import RUNTIME_ROOT, python_command
from ..protocol.wire import Channel, Message
from . import frameworks

MOST_TEMPLATES = 4
_UNFIT_S = 3600
"""For how long libraries that could not be imported ahead are left alone."""
_SET_ON_IMPORT = {
    "KMP_DUPLICATE_LIB_OK": "True",
    "KMP_INIT_AT_FORK": "FALSE",
    "TORCHINDUCTOR_CACHE_DIR": ".*/torchinductor_[^/]*",
    "PYTEST_CURRENT_TEST": ".*",
}
"""With such values, these appear in a kernel's environment by themselves, and are no reason for another template."""


class ForkedRank:
    """A fork of a template that waits to be told its environment. It is this process's child."""

    def __init__(self, pid: int, line: socket.socket) -> None:
        self.pid, self._line = pid, line

    def launch(self, env: dict[str, str], stdout: int, stderr: int) -> "ForkedRank":
        """Let the rank run, with that environment and output, in this process's working folder."""
        with Channel(self._line) as channel:
            socket.send_fds(self._line, [b"."], [stdout, stderr])
            channel.send({"env": env, "folder": os.getcwd()})
        return self

    def wait(self) -> int:
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

    @property
    def has_died(self) -> bool:
        """Raises `OSError` if this process has not adopted it, as in a sandbox that does not let it."""
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def dismiss(self) -> None:
        self._line.close()
        with suppress(OSError):  # It has died, and has been waited for.
            if not self.has_died:
                os.kill(self.pid, signal.SIGKILL)
            self.wait()


class _Template:
    """One template's process. The methods raise `OSError` if that has died."""

    def __init__(self, python: str, env: dict[str, str], folder: str, log_folder: Path) -> None:
        self._line, theirs = socket.socketpair()
        self._channel = Channel(self._line)
        self._spares: list[ForkedRank] = []
        with theirs, TemporaryFile(dir=log_folder) as log:
            self._process = subprocess.Popen(
                [*python_command(python, RUNTIME_ROOT, "template"), str(theirs.fileno())],
                env=env,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    @property
    def pids(self) -> set[int]:
        return {self._process.pid, *(spare.pid for spare in self._spares)}

    def begin_loading(self, preload: list[str]) -> None:
        self._channel.send({"preload": preload})

    def finish_loading(self) -> Message:
        """Wait for the imports. Returns whether the template `is_stale`, or else whether it `is_fit` to fork."""
        answer = self._channel.receive()[0]
        if answer.get("has_grown"):
            self.dismiss_spares()
        return answer

    def find_shadow(self, sys_path: list[str]) -> str:
        self._channel.send({"sys_path": sys_path, "folder": os.getcwd()})
        return str(self._channel.receive()[0]["shadow"])

    def fork_spares(self, count: int, *, has_time: bool = False) -> None:
        """Fork ranks until there are that many. If they have time before their job, they get ready for it."""
        if len(self._spares) > count or any(spare.has_died for spare in self._spares):
            self.dismiss_spares()
        while len(self._spares) < count:
            ours, theirs = socket.socketpair()
            with theirs:
                self._channel.send({"has_time": has_time})
                socket.send_fds(self._line, [b"."], [theirs.fileno()])
            self._spares.append(ForkedRank(self._channel.receive()[0]["pid"], ours))

    def take(self, count: int) -> list[ForkedRank]:
        self.fork_spares(count)
        if any(spare.has_died for spare in self._spares):
            raise ConnectionError("a rank has died before its start")
        ranks, self._spares = self._spares, []
        return ranks

    def dismiss_spares(self) -> None:
        while self._spares:
            self._spares.pop().dismiss()

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.dismiss_spares()
        self.kill()
        self._process.wait()
        self._channel.close()


class Templates:
    """A worker's templates, one for each kind of job. For a job, call `begin` and then `take`, from one thread."""

    def __init__(self, log_folder: Path) -> None:
        self._log_folder = log_folder
        self._templates: dict[Hashable, _Template] = {}
        """The latest comes last."""
        self._unfit_until: dict[Hashable, float] = {}
        self._loading: Hashable | None = None
        self._count, self._is_trial = 0, False

    @property
    def pids(self) -> set[int]:
        return {pid for template in list(self._templates.values()) for pid in template.pids}

    def begin(self, plan: Plan, python: str) -> None:
        """Have the job's libraries imported, without waiting for that."""
        env = frameworks.for_interpreter(plan, dict(os.environ), python, RUNTIME_ROOT)
        # A relative working folder is another for each job.
        folder = plan.working_dir if os.path.isabs(plan.working_dir) and os.access(plan.working_dir, os.X_OK) else "/"
        key = (python, folder, tuple(plan.libraries), frozenset(_chosen(env).items()))
        if time.monotonic() < self._unfit_until.get(key, 0):
            return
        with suppress(OSError):  # It has died, which `take` finds out.
            template = self._templates.pop(key, None) or _Template(python, env, folder, self._log_folder)
            self._templates[key], self._loading = template, key
            template.begin_loading(plan.preload)
        while len(self._templates) > MOST_TEMPLATES:
            self._drop(next(iter(self._templates)))

    def take(self, plan: Plan, python: str) -> tuple[list[ForkedRank], str]:
        """Return the job's ranks; or else none, and why."""
        unfit = f"importing {', '.join(plan.libraries)} fails, prints, starts a thread or starts CUDA"
        if (key := self._loading) is None:
            return [], unfit
        template = self._templates[key]
        try:
            if (answer := template.finish_loading()).get("is_stale"):
                self._drop(key)
                self.begin(plan, python)
                return self.take(plan, python)
            if not answer["is_fit"]:
                self._unfit_until[key] = time.monotonic() + _UNFIT_S
                self._drop(key)
                return [], unfit
            if shadow := template.find_shadow(plan.sys_path):
                return [], f"{shadow} has the name of one of their modules"
            self._count, self._is_trial = plan.nproc, bool(plan.trial)
            return template.take(plan.nproc), ""
        except OSError:
            self._drop(key)
            return [], "the process that had them has ended"
        finally:
            self._loading = None

    def call_off(self) -> None:
        """From another thread: have a `take` that waits for the imports return."""
        if template := self._templates.get(self._loading):
            template.kill()

    def fork_ahead(self) -> None:
        """Between jobs, fork the ranks for another job like the last."""
        if self._loading is not None:  # That job has ended before its `take`.
            self._drop(self._loading)
            self._loading = None
        for key in list(self._templates)[-1:]:
            try:
                self._templates[key].fork_spares(self._count, has_time=not self._is_trial)
            except OSError:
                self._drop(key)

    def close(self) -> None:
        for key in list(self._templates):
            self._drop(key)

    def _drop(self, key: Hashable) -> None:
        if template := self._templates.pop(key, None):
            template.close()


def _chosen(env: dict[str, str]) -> dict[str, str]:
    def is_set_on_import(name: str) -> bool:
        return name in _SET_ON_IMPORT and bool(re.fullmatch(_SET_ON_IMPORT[name], env[name]))

    return {name: value for name, value in env.items() if not is_set_on_import(name)}
