"""Runs a cell in an IPython shell that is killed just before one of the steps that change something outside it.

Each line of the input is the number of such a step, or 0 for none. Each line of the output is the step at which that
shell was killed, or else `done` or its error. The shells are forks of this process, which saves their imports.
"""

import importlib
import itertools
import os
import pkgutil
import signal
import sys

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import jupyter_trainer

CHANGES = {
    *("os.rename", "os.rmdir", "os.link", "socket.connect"),
    *("subprocess.Popen", "_thread.start_new_thread", "_thread.start_joinable_thread"),
}


def is_step(event, details):
    """Some do not count, as being killed there leaves the same as at the next, or as they change nothing."""
    if event == "open":
        path, _, flags = details
        is_passing = "__pycache__" in str(path) or str(path).endswith(".partial")
        return bool(flags & os.O_CREAT) and not is_passing and not os.path.exists(path)
    if event in ("os.mkdir", "os.remove"):
        return os.path.exists(details[0]) == (event == "os.remove")
    return event in CHANGES


def run(shell, cell, fatal, report):
    steps = itertools.count(1)

    def count(event, details):
        if is_step(event, details) and next(steps) == fatal:
            print(event, repr(details[0]), file=report, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    error = shell.run_cell(cell).error_in_exec
    print(repr(error) if error else "done", file=report, flush=True)


def main(cell):
    for module in pkgutil.walk_packages(jupyter_trainer.__path__, "jupyter_trainer."):
        if module.name.split(".")[1] in ("capture", "client", "frontend", "sessions"):
            importlib.import_module(module.name)
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    shell.run_cell("%load_ext jupyter_trainer\ndata = list(range(1000))").raise_error()
    report = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        if not (child := os.fork()):
            run(shell, cell, int(line), report)
            os._exit(0)
        os.waitpid(child, 0)


if __name__ == "__main__":
    main(sys.argv[1])
