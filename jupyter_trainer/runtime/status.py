"""How far a job has come, as its lead agent writes it to `status.json`."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import Any


class Status(str, Enum):
    """Equal to the plain strings that the Kubeflow SDK uses."""

    CREATED = "Created"
    RUNNING = "Running"
    COMPLETE = "Complete"
    FAILED = "Failed"
    STOPPED = "Stopped"

    def __str__(self) -> str:
        return self.value

    def __repr__(self) -> str:
        return repr(self.value)

    @property
    def is_final(self) -> bool:
        return self not in (Status.CREATED, Status.RUNNING)


@dataclass
class State:
    status: Status = Status.CREATED
    reason: str = ""
    started: float | None = None
    ended: float | None = None
    error: dict[str, Any] | None = None
    """The exception that ended the job's code, as `failures.describe` gives it, with its `rank`."""
    nodes: dict[str, dict[str, str]] = field(default_factory=dict)
    """The `status` and `host` of each node that has joined, by its number."""

    def __post_init__(self) -> None:
        self.status = Status(self.status)
