"""How far a job has come. The public `Status` follows from it."""

import json
from dataclasses import dataclass
from enum import Enum

from ..jobs.folder import JobFolder
from ..runtime.folder import disk
from ..runtime.folder.layout import from_fields, save
from ..runtime.folder.state import State
from ..runtime.status import Status
from .dealing.deal import deal_of


class Phase(Enum):
    QUEUED = "Queued"
    """A trial waits for its turn in its sweep."""
    LAUNCHING = "Launching"
    """The backend is making the instances."""
    STARTING = "Starting"
    """The instances exist, and wait for room, an image, packages, the inputs or each other."""
    RUNNING = "Running"
    RESTARTING = "Restarting"
    """The backend is replacing lost instances."""
    FETCHING = "Fetching"
    """The job's code has ended, and its results are on their way here."""
    REMOVING = "Removing"
    """The outcome is known, and the instances are being removed."""
    ENDED = "Ended"

    def status(self, state: State) -> Status:
        if self in (Phase.ENDED, Phase.REMOVING):
            return state.status
        return Status.RUNNING if self in (Phase.RUNNING, Phase.FETCHING) else Status.CREATED


def phase_of(folder: JobFolder, state: State) -> Phase:
    """Tell which phase a job's folder shows, where `state` has just been read."""
    if state.status.is_final:
        return Phase.ENDED
    if folder.verdict.exists():
        return Phase.REMOVING
    if folder.restarting.exists():
        return Phase.RESTARTING
    if folder.launching.exists():
        return Phase.LAUNCHING
    if folder.queued.exists():
        return Phase.QUEUED
    if state.is_fetching:
        return Phase.FETCHING
    return Phase.RUNNING if state.status is Status.RUNNING else Phase.STARTING


def awaits_its_turn(folder: JobFolder) -> bool:
    """Whether the job is a trial that its sweep is still going to start."""
    try:
        lock = folder.queued.read_text()
        # Twice, as it may have been dealt and the lock let go in between.
        return _is_dealt(folder) or folder.is_locked(lock) or _is_dealt(folder)
    except FileNotFoundError:
        return False


def _is_dealt(trial: JobFolder) -> bool:
    return (deal := deal_of(trial)) is not None and deal.exists


@dataclass
class EndRequest:
    """How a job is to end, without its lead's help."""

    status: Status = Status.STOPPED
    reason: str = "Stopped on request"

    def write(self, folder: JobFolder) -> None:
        try:
            save(folder.end_request, self)
        except OSError as error:
            if not disk.is_full(error):
                raise
            folder.end_request.touch()

    @classmethod
    def read(cls, folder: JobFolder) -> "EndRequest | None":
        try:
            request = from_fields(json.loads(folder.end_request.read_bytes() or b"{}"), cls)
        except FileNotFoundError:
            return None
        return cls(Status(request.status), request.reason)
