"""The requests that only a sweep's workers know. Each is answered with an empty message, unless it says otherwise."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ..protocol.messages import Typed

# From the notebook to a dealer, besides `Put` for the payload, and `Enter` for anything about one trial.


@dataclass
class GetAddress(Typed, kind="address"):
    """Answered with the `Address` at which lanes find the dealer."""


@dataclass
class Address(Typed, kind="dealer's address"):
    """The notebook also sends this to a lane that must call the dealer by another name than its plan has."""

    host: str
    port: int


@dataclass
class AddTrials(Typed, kind="trials"):
    """Queue those that are new. Each has the fields of a `Trial`, and the body is the plan that they share."""

    trials: list[dict[str, Any]]


@dataclass
class DropTrials(Typed, kind="drop trials"):
    """Forget them, and kill those that run. With `only_waiting`, it is answered with the others, as `begun`."""

    ids: list[str]
    only_waiting: bool = False


@dataclass
class FindTrial(Typed, kind="find trial"):
    """Answered with whether it `has_begun`, and once it has ended with its `last_lane`."""

    id: str


@dataclass
class GetProgress(Typed, kind="progress?"):
    """Answered with `Progress`, once that differs from this `version` or after `wait_s`."""

    version: int = -1
    offset: int = 0
    """How many begun trials the caller has heard of."""
    wait_s: float = 0


@dataclass
class Progress(Typed, kind="progress"):
    version: int = -1
    begun: list[str] = field(default_factory=list)
    waiting: int = 0
    lanes: list[str] = field(default_factory=list)
    """The ids of the lanes that are there now."""
    past_lanes: list[str] = field(default_factory=list)


# From a lane to its dealer.


@dataclass
class JoinAsLane(Typed, kind="lane"):
    """From now on, each message says that the lane is free.

    It is answered with the `job` and `folder` of an `Enter`, which a copy of a remote trial follows; or emptily.
    """

    lane: str


@dataclass
class OfferPort(Typed, kind="lane's port"):
    """From now on, the channel is a tunnel to the lane's own port, through which the dealer passes requests on."""

    lane: str


@dataclass
class Tally(Typed, kind="tally"):
    """Has the arguments of a `notices.Tally`, and is answered with its `outcomes`."""

    notice_id: str
    trials: int
    outcome: dict[str, str]


@dataclass
class HandIn(Typed, kind="hand in"):
    """Answered with whether the trial `is_wanted`. If so, a copy of it follows, or one of its checkpoints alone."""

    id: str
    only_checkpoints: bool = False
