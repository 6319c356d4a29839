"""The main function that makes a job's environment ahead of it, on an SSH host or a login node.

Its standard input is a channel to the notebook. A job that has waited in a queue then needs no notebook, and no index.
"""

import socket
import sys
import tempfile
from pathlib import Path

from ...errors import TrainerError
from ..folder.cache import Cache
from ..folder.layout import Layout, from_json
from ..folder.plan import Plan
from ..protocol.wire import Channel
from ..worker import packages
from ..worker.files.sources import OverChannel


def main() -> None:
    base, notebook = Path(sys.argv[1]), Channel(socket.socket(fileno=0))
    plan, cache = from_json(notebook.receive()[1], Plan), Cache(base / "data")
    (environments := base / "environments").mkdir(exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=environments) as scratch:
            source = OverChannel(Layout(Path(scratch)), cache, notebook)
            packages.environment(
                environments, plan, lambda line: notebook.send({"kind": "setup", "text": line, "node": 0}), source
            )
    except TrainerError as error:
        notebook.send({"kind": "problem", "text": str(error)})
    cache.trim(plan.store_bytes)
