"""The public status of a job, and the exit codes that stand for it."""

from enum import Enum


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


EXIT_CODES = {Status.COMPLETE: 0, Status.FAILED: 70, Status.STOPPED: 71}
"""A remote worker leaves with one of these when all has gone in order, so that `kubectl` shows how the job went."""
TERMINATED = 143
"""A worker leaves with this code after SIGTERM, for its backend to start another."""
