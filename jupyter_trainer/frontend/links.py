"""Tells the user where something is served."""

import sys
import time

from .. import console
from ..client.job import Job
from ..client.ports.tunnels import Opened
from ..errors import TrainerError


def hand_over(opened: Opened, text: str = "") -> None:
    """Show a port's address. A kernel keeps the port open; a shell waits until it closes or Ctrl-C is pressed."""
    if console.shell():
        html = opened._repr_html_()
        return console.display({"text/plain": text or repr(opened)} | ({"text/html": html} if html else {}), "answer")
    with opened:
        print(text or opened, flush=True)
        print("Press Ctrl-C to close it.", file=sys.stderr)
        while opened.is_open:
            time.sleep(0.2)
    return print(opened, file=sys.stderr)


def announce_tensorboard(job: Job, *others: Job) -> None:
    """Start TensorBoard and show its link. A notebook's cell goes on meanwhile, and trouble never fails the job."""
    line = console.LiveText("tensorboard")

    def start() -> None:
        try:
            board = job.tensorboard(*others)
            line.show(repr(board), board._repr_html_() or "", lasting=True)
        except TrainerError as error:
            line.show(f"Warning: {error}", lasting=True)

    if console.in_kernel():
        line.show("TensorBoard is starting.")
        console.start_thread(start)
    else:
        start()
