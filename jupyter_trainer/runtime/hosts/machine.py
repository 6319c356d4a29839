"""Tells this host's workers from those of other hosts that share our folder, as a lab's servers share a home.

A process id or a GPU's number in a node's folder means something only on the host that has started its worker.
"""

import os
import socket
from functools import cache
from pathlib import Path

_FILE = "machine"


@cache
def identity() -> str:
    """Name this host until its next start. Its own name would not do: that may change, and clones have the same."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}-{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return socket.gethostname()


def sign(root: Path) -> None:
    """Note that the worker of the node with that folder runs on this host."""
    (root / _FILE).write_text(identity())


def has(root: Path) -> bool:
    """Whether the worker of the node with that folder was started on this host. Earlier releases have not said."""
    try:
        return (root / _FILE).read_text() == identity()
    except FileNotFoundError:
        return True
