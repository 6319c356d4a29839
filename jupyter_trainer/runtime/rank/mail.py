"""Lets rank 0 and each other rank exchange Python objects, with no process group."""

import base64
import pickle
import threading
from typing import Any

import cloudpickle

from ..context import this_job
from ..protocol.letters import GONE, Letter
from ..protocol.wire import Message
from . import link


class RankGoneError(RuntimeError):
    """The rank has ended, and has sent no more."""


class Mailbox:
    """Holds one job's letters to this rank until some thread asks for them."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._letters: list[tuple[int, str, bytes]] = []
        self._gone: set[int] = set()

    def deliver(self, order: Message) -> None:
        self.put(order["sender"], order["topic"], base64.b64decode(order["body"]))

    def put(self, sender: int, topic: str, body: bytes) -> None:
        with self._changed:
            if topic == GONE:
                self._gone.add(sender)
            else:
                self._letters.append((sender, topic, body))
            self._changed.notify_all()

    def receive(self, sender: int | None, topic: str) -> Any:
        """Wait for the next letter on that topic from `sender`, or from any rank but 0. Raises `RankGoneError`."""
        senders = set(range(1, this_job.world_size)) if sender is None else {sender}
        with self._changed:
            while not (
                found := next((each for each in self._letters if each[0] in senders and each[1] == topic), None)
            ):
                if senders <= self._gone:
                    raise RankGoneError(f"Rank {sender} has ended.")
                self._changed.wait()
            self._letters.remove(found)
        return pickle.loads(found[2])


box = Mailbox()


def begin_job() -> None:
    """Give a session's rank an empty mailbox for its next job."""
    global box
    box = Mailbox()


def pack(content: Any) -> bytes:
    """Pickle the notebook's classes by name where that works, as each rank has its own."""
    try:
        return pickle.dumps(content)
    except (pickle.PicklingError, AttributeError):
        return bytes(cloudpickle.dumps(content))


def send(to: int, topic: str, content: Any) -> None:
    link.tell(Letter(to, topic), pack(content), in_order=False)
