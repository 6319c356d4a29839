"""How far a job has come, as its lead worker writes it to `status.json`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ..status import Status


@dataclass
class State:
    status: Status = Status.CREATED
    reason: str = ""
    started: float | None = None
    ended: float | None = None
    error: dict[str, Any] | None = None
    """The exception that ended the job's code, as `failures.describe` gives it, with its `rank`."""
    lost_node: int | None = None
    """The node that was first taken from the job. The backend may know why."""
    has_lost_rank: bool = False
    """Whether a process has ended that a session was to keep."""
    failed_device: str = ""
    """Which device a session's process can no longer use, and why."""
    attempt: int = 0
    is_restarting: bool = False
    """Whether an attempt has been given up, and `attempt` counts the next one already."""
    lead: str = ""
    """Random. It tells the lead's folder from the empty one of an instance in its place."""
    is_disk_full: bool = False
    """Whether the job waits for room in the home, as `reason` says."""
    is_stuck: bool = False
    """Whether waiting for the job is of no use until the trouble in `reason` is mended. The job itself may run on."""
    is_installing: bool = False
    """Whether the first node is at its packages, and needs no payload for that."""
    is_fetching: bool = False
    """Whether the job's code has ended, and its results are on their way here."""
    is_notified: bool = False
    """Whether its lead has posted the notice of `--notify`."""
    progress: float | None = None
    """The share of a transfer that is done, while one is under way."""
    held: dict[str, Any] | None = None
    """The `rank` that waits for a debugger, with `why` and `where`."""
    question: dict[str, Any] | None = None
    """The fields of the `Asks` of a rank that waits for the user."""
    debuggers: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By rank: debugpy's `port` and the paths of its `cell` and `work`, or the `problem` that it had."""
    nodes: dict[str, dict[str, str]] = field(default_factory=dict)
    """The `status` and `host` of each node that has joined, by its number."""

    def __post_init__(self) -> None:
        self.status = Status(self.status)
