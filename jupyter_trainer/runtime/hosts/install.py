"""The main function that makes a job's environment ahead of it, on an SSH host or a login node.

Its standard input is a channel to the notebook. A job that has waited in a queue then needs no notebook, and no index.
"""

import socket
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from ...errors import TrainerError
from ..folder.cache import Cache
from ..folder.layout import Layout, from_json
from ..folder.plan import Plan
from ..protocol.wire import Channel
from ..worker import packages
from ..worker.files.sources import OverChannel
from ..worker.packages import machines


def main() -> None:
    base, notebook = Path(sys.argv[1]), Channel(socket.socket(fileno=0))
    about, body = notebook.receive()
    plan, cache = from_json(body, Plan), Cache(base / "data")
    # A login node's own GPUs, if it has any, say nothing of the job's.
    machine = None if about["gpu_guess"] is None else replace(machines.without_gpus(), has_gpu=about["gpu_guess"])
    (environments := base / "environments").mkdir(exist_ok=True)

    def log(line: str) -> None:
        notebook.send({"kind": "setup", "text": line, "node": 0})

    try:
        if sys.version_info[1] < about["oldest_python"]:
            raise TrainerError(f"The notebook's packages need Python 3.{about['oldest_python']} or later.")
        with tempfile.TemporaryDirectory(dir=environments) as scratch:
            source = OverChannel(Layout(Path(scratch)), cache, notebook)
            packages.environment(environments, plan, log, source, machine)
    except TrainerError as error:
        notebook.send({"kind": "problem", "text": str(error), "python": sys.version_info[1]})
    cache.trim(plan.store_bytes)
