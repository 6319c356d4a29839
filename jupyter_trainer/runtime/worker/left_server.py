"""A worker that runs no ranks, and only hands over the files that `--leave` has kept on a claim."""

import os
import signal
import threading
from pathlib import Path

from ..folder import disk
from ..folder.layout import Layout
from ..folder.plan import Plan, Remote
from ..protocol import messages, network
from ..protocol.wire import Channel
from ..status import TERMINATED
from .arguments import WorkerArgs
from .files import left_files


def serve_left_files(args: WorkerArgs, layout: Layout, plan: Plan) -> int:
    """Serve until the notebook removes this instance, or the plan's hold is over. Returns the exit code."""

    def answer(channel: Channel) -> None:
        if isinstance(request := messages.decode(channel.receive()[0]), messages.GetLeft) and args.left:
            left_files.send(request, Path(args.left), channel)
        else:
            channel.refuse("This worker only hands over left files.")

    if args.storage:  # It is to leave nothing there.
        disk.remove_tree(layout.path)
    signal.signal(signal.SIGTERM, lambda *details: os._exit(TERMINATED))
    network.serve(args.listen(is_shared=False), layout.secret.read_bytes(), answer)
    threading.Event().wait(Remote(**plan.remote or {}).hold_s)
    return 0
