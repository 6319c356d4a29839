"""Keeps a watched deal's lanes in order: removes those that have ended, and starts others while trials wait."""

import time
from contextlib import suppress

from ...backends import Observation, backend_of, environment
from ...errors import TrainerError
from ...jobs.diagnostics import catching_faults
from ...jobs.folder import JobFolder
from ...runtime.sweep.requests import Progress
from . import sending
from .deal import Deal, remove_lane

_LOOK_S, _TRY_AGAIN_S = 1, 10


class Lanes:
    def __init__(self, deal: Deal) -> None:
        self._deal = deal
        self._served_at, self._looked_at, self._may_start_at = time.monotonic(), 0.0, 0.0
        self._stranded_at: float | None = None
        self._failure = ""
        """Why a lane could not start, so that no other will."""
        self.why_none = ""
        """Why no lane takes the trials that wait."""

    def mend(self, progress: Progress) -> str:
        """Act on the dealer's news. Returns why the trials that wait can never run, if so."""
        now = time.monotonic()
        if progress.lanes or not progress.waiting:
            self._served_at, self._stranded_at, self.why_none = now, None, ""
        if now - self._looked_at < _LOOK_S:
            return ""
        self._looked_at = now
        kept = [lane for lane in self._deal.lanes() if self._counts(lane, progress)]
        if not progress.waiting:
            return ""
        if len(kept) < min(self._deal.terms.lanes, len(progress.lanes) + progress.waiting):
            self._start_another(is_needed=not kept)
        if now - self._served_at > (limit_s := self._deal.spec.start_timeout):
            return f"It did not start within its --start-timeout of {limit_s:g} s. {self.why_none}".strip()
        return "" if kept else self._failure

    def has_been_stranded(self, seconds: float) -> bool:
        """Tell, once in each such time, whether trials have waited that long with no lane that could be started."""
        if self._stranded_at is None or time.monotonic() - self._stranded_at < seconds:
            return False
        self._stranded_at = None
        return True

    def _counts(self, lane: JobFolder, progress: Progress) -> bool:
        try:
            return lane.record.id in progress.lanes or self._keeps(lane, progress)
        except sending.NoDealerError:
            raise
        except (TrainerError, OSError):  # One of its machines is out of reach, and a later look may find it.
            return lane.record.id not in progress.past_lanes

    def _keeps(self, lane: JobFolder, progress: Progress) -> bool:
        """Look at a lane that is not with the dealer. Returns whether it may yet come, and else removes it."""
        if lane.released.exists():
            return False
        seen = _inspect(lane)
        if seen.leaves_no_room and not (progress.lanes or progress.past_lanes):
            raise sending.NoDealerError(sending.NO_ROOM)
        has_served = lane.record.id in progress.past_lanes
        if has_served and (loss := seen.loss or ("" if seen.outcome else seen.failure)):
            self._deal.note_loss(lane, loss)
        if not (seen.is_over or (seen.failure and not seen.is_up)) and (progress.waiting or seen.is_up):
            if seen.is_queued:
                self._served_at = time.monotonic()
            if not progress.lanes:
                self.why_none = seen.waiting
            return True
        if progress.waiting and not (has_served or seen.is_false_start or lane.launching.exists()):
            if seen.outcome and not (progress.lanes or progress.past_lanes):
                raise sending.NoDealerError(sending.CANNOT_REACH)
            self._failure = seen.failure or f"Its sweep could not go on, as {sending.CANNOT_REACH}."
        if lane.spec.keep_instances and has_served:
            lane.released.touch()
        else:
            remove_lane(lane)
        return False

    def _start_another(self, *, is_needed: bool) -> None:
        if self._failure or time.monotonic() < self._may_start_at:
            return
        try:
            environment.check_place(self._deal, backend_of(self._deal))
            if trial := next(self._deal.unfinished(), None):
                sending.start_lane(self._deal, trial)
        except (TrainerError, OSError) as error:
            if is_needed and isinstance(error, environment.NotHereError):
                raise
            self._failure = str(error) if getattr(error, "is_permanent", False) else ""
            self._may_start_at = time.monotonic() + _TRY_AGAIN_S
            if is_needed:
                self.why_none, self._stranded_at = str(error), self._stranded_at or time.monotonic()

    def remove_all(self) -> None:
        """Remove the lanes of a dealer that has ended, as they cannot find another."""
        for lane in self._deal.lanes():
            with suppress(TrainerError, OSError):  # One of its machines is out of reach.
                if (seen := _inspect(lane)).failure and not seen.outcome:
                    self._deal.note_loss(lane, seen.failure)
                remove_lane(lane)


def _inspect(lane: JobFolder) -> Observation:
    with catching_faults(lane):
        return backend_of(lane).inspect(lane)
