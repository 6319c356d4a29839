"""How long a supervisor has waited for each thing. One steady clock measures all, so no machine's date matters."""

import time

from ..backends.base import Observation
from .decide import Waited

_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S, _LONGEST_CHEAP_PAUSE_S = 0.05, 2, 0.25
_BACK_OFF = 0.1


class Stopwatches:
    def __init__(self) -> None:
        self._heard_at = self._expected_at = self._changed_at = self._looked_at = time.monotonic()
        self._failing_at: float | None = None
        self._troubled_at: float | None = None
        self._was_up = False

    def note_contact(self, *, is_news: bool = True) -> None:
        """Note that the lead has been heard, or that new instances have been made."""
        self._heard_at = self._expected_at = time.monotonic()
        if is_news:
            self._changed_at = self._heard_at

    def note_look(self, seen: Observation | None) -> None:
        """Note a look at the backend. `seen` is None if that has not answered."""
        self._looked_at = now = time.monotonic()
        if not seen or seen.is_queued:
            self._expected_at = now
        self._failing_at = (self._failing_at or now) if seen and seen.failure else None
        if seen and seen.is_up != self._was_up:
            self._was_up, self._changed_at = seen.is_up, now

    def note_trouble(self) -> None:
        self._troubled_at = self._troubled_at or time.monotonic()

    def end_trouble(self) -> None:
        self._troubled_at = None

    def since_look(self) -> float:
        return time.monotonic() - self._looked_at

    def pause_s(self, *, is_cheap: bool) -> float:
        """How long to wait before the next look: ever longer while nothing changes."""
        longest_s = _LONGEST_CHEAP_PAUSE_S if is_cheap else _LONGEST_PAUSE_S
        return min(max(_SHORTEST_PAUSE_S, (time.monotonic() - self._changed_at) * _BACK_OFF), longest_s)

    def read(self) -> Waited:
        now = time.monotonic()
        return Waited(
            for_lead=now - self._expected_at,
            in_silence=now - self._heard_at,
            with_failure=self._looked_at - (self._failing_at or self._looked_at),
            in_trouble=now - (self._troubled_at or now),
        )
