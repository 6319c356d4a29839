"""The messages by which a job's ranks write to each other. They go through the lead, so no rank listens on a port."""

import base64
from dataclasses import dataclass

from .messages import RankEvent
from .wire import Message

GONE = ""
"""The topic of the letter that the lead writes for a rank from which no more will come."""


@dataclass
class Letter(RankEvent, kind="letter"):
    """The body is for the rank `to`."""

    to: int
    topic: str

    def as_order(self, body: bytes = b"") -> Message:
        content = {"sender": self.rank, "topic": self.topic, "body": base64.b64encode(body).decode()}
        return {"kind": self.kind, "rank": self.to, **content}


def farewells(rank: int, world_size: int) -> list[Letter]:
    """Write the letters that say that a rank is gone. Rank 0 corresponds with all others, and they only with it."""
    return [Letter(to, GONE, rank=rank) for to in (range(1, world_size) if rank == 0 else [0])]
