"""The lead's view of debugging: which rank a debugger should go to, and which ranks need wait no longer."""

from collections.abc import Callable

from .plan import Plan
from .status import State
from .wire import Message

EVENTS = {"held", "unheld", "listening", "attached", "detached"}
_PLACES = {"start": "before its first line", "breakpoint": "at breakpoint() in {}", "error": "where it raised {}"}


class Holds:
    """Keeps the `held` and `debuggers` of a state."""

    def __init__(self, plan: Plan, release: Callable[[int], None], say: Callable[[str], None]) -> None:
        self._plan, self._release, self._say = plan, release, say
        self._held: dict[int, Message] = {}
        self._attached: set[int] = set()
        self._has_started = False

    def take(self, event: Message, state: State) -> str:
        """Returns the job's reason from now on."""
        kind, rank = event["kind"], event["rank"]
        if kind == "held":
            self._held[rank] = {"rank": rank, "why": event["why"], "where": event["where"]}
        elif kind == "listening":
            state.debuggers[str(rank)] = event["facts"]
        elif kind == "attached":
            self._attached.add(rank)
            self._has_started = True
        elif kind == "detached":
            self._attached.discard(rank)
        elif self._held.pop(rank, None) == state.held and event["is_late"]:
            self._say(f"No debugger came within the --debug-timeout of {self._plan.debug_timeout_s:g} s.")
        self._release_bystanders()
        waiting = [each for each in self._held.values() if each["rank"] not in self._attached]
        # Before the first line, all ranks wait for the one that was chosen.
        waiting = [each for each in waiting if each["why"] != "start" or each["rank"] == self._plan.debug_rank]
        state.held = min(waiting, key=lambda each: each["rank"] != self._plan.debug_rank, default=None)
        return self._reason(state.held)

    def _release_bystanders(self) -> None:
        """Ranks run the same code, so those without the debugger go on to their next collective."""
        for rank, hold in list(self._held.items()):
            is_needless = self._has_started if hold["why"] == "start" else self._attached and hold["why"] != "error"
            if is_needless and rank not in self._attached:
                del self._held[rank]
                self._release(rank)

    def _reason(self, held: Message | None) -> str:
        has_ranks = self._plan.world_size > 1
        if self._attached:
            return f"A debugger is attached{f' to rank {min(self._attached)}' * has_ranks}"
        if not held:
            return ""
        who = f"Rank {held['rank']} waits" if has_ranks else "Waiting"
        seconds, place = self._plan.debug_timeout_s, _PLACES[held["why"]].format(held["where"])
        limit = f"{seconds:g} s" if seconds % 60 else f"{seconds // 60:g} min"
        return f"{who} for a debugger {place}, for up to {limit}"
