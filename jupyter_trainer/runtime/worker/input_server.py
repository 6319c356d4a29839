"""A worker that runs no ranks. It is sent a sweep's inputs once, and the trials copy them from there.

With a claim, it hands over the files that `--leave` has kept there.
"""

import os
import signal
import socket
import threading
from pathlib import Path

from ..folder import disk
from ..folder.cache import Cache
from ..folder.layout import Layout
from ..folder.plan import Plan, Remote
from ..protocol import messages, network, transfer
from ..protocol.wire import Channel
from ..status import TERMINATED
from .arguments import WorkerArgs
from .files import left_files


def serve_inputs(args: WorkerArgs, layout: Layout, plan: Plan) -> int:
    """Serve until the notebook removes this instance, or the plan's hold is over. Returns the exit code."""

    def answer(channel: Channel) -> None:
        match request := messages.decode(channel.receive()[0]):
            case messages.Put():
                transfer.receive(channel, layout.path, Cache())
            case messages.Get():
                transfer.send(channel, layout.path)
            case messages.GetLeft() if args.left:
                left_files.send(request, Path(args.left), channel)
            case messages.GetAddress():
                host = socket.gethostbyname(socket.gethostname()) if args.has_other_machines else network.LOOPBACK
                channel.send({"host": host, "port": listener.getsockname()[1]})
            case _:
                channel.refuse("An input server does not know that request.")

    if args.storage:  # It is sent nothing, and is to leave nothing there.
        disk.remove_tree(layout.path)
    signal.signal(signal.SIGTERM, lambda *details: os._exit(TERMINATED))
    listener = args.listen(is_shared=True)
    network.serve(listener, layout.secret.read_bytes(), answer)
    threading.Event().wait(Remote(**plan.remote or {}).hold_s)
    return 0
