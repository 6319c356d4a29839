"""Spreads a large payload from node to node, so that none sends it more than twice.

Nodes take places in a binary tree in the order in which they ask the lead, which is its root. Whatever a node
fails to get from its parent, it then gets from the lead.
"""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...folder.cache import Cache
from ...folder.layout import Layout
from ...folder.plan import Plan
from ...protocol import messages, network, transfer
from ...protocol.sync import Progress, unreported
from ...protocol.wire import Channel
from ..ranks import numbers_on

LARGE_BYTES = 8 << 20
_CHILDREN = 2

Wanted = Callable[[str], bool]
"""Tells by its name whether a file is needed."""


def is_worthwhile(nodes: int) -> bool:
    return nodes > 1 + _CHILDREN


@dataclass
class Place:
    """How a node reaches its lead, and how its children reach it."""

    address: str
    secret: bytes
    call_lead: Callable[[], Channel]


class Tree:
    """The lead's list of who has asked."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._placing = folder, threading.Lock()
        self._places = [messages.Source()]

    def parent_of(self, node: messages.Source) -> messages.Source:
        """Give the node the next place. A parent without a port is the lead."""
        if sum(transfer.listing(self._folder).values()) < LARGE_BYTES:
            return messages.Source()
        with self._placing:
            self._places.append(node)
            return self._places[(len(self._places) - 2) // _CHILDREN]


def fetch(layout: Layout, cache: Cache, listener: socket.socket, place: Place, is_wanted: Wanted) -> None:
    """Get the payload, and pass it on to the children that call on `listener`."""
    has_tried = threading.Event()

    def pass_on(child: Channel) -> None:
        child.receive()
        has_tried.wait()
        transfer.send(child, layout.path)

    network.serve(listener, place.secret, pass_on)
    try:
        with place.call_lead() as lead:
            lead.send(messages.Source(place.address, listener.getsockname()[1]).encode())
            parent = messages.decode(lead.receive()[0])
        if isinstance(parent, messages.Source) and parent.port:
            with suppress(OSError), network.dial(parent.host, parent.port, place.secret) as source:  # The lead has it.
                fetch_from(source.open(), layout, cache, is_wanted=is_wanted)
        with place.call_lead() as lead:
            fetch_from(lead, layout, cache, is_wanted=is_wanted)
    finally:
        has_tried.set()


def choose(layout: Layout, plan: Plan, node: int, call_lead: Callable[[], Channel]) -> Wanted:
    """Find out which files of the payload a node needs: all but other nodes' parts of what is scattered."""
    if not plan.scatter:
        return lambda name: True
    from ...variables.parts import Parts

    with call_lead() as lead:
        fetch_from(lead, layout, Cache(), is_wanted=lambda name: name == layout.inputs.name)
    others = Parts.of(layout).chunks_of_others(numbers_on(node, plan))
    return lambda name: name.removeprefix("data/") not in others


def fetch_from(
    source: Channel,
    layout: Layout,
    cache: Cache,
    progress: Progress = unreported,
    is_wanted: Wanted = lambda name: True,
) -> None:
    source.send(messages.Get(payload=True).encode())
    transfer.receive(source, layout.path, cache, progress, is_wanted=is_wanted)
