"""The lead's view of the ranks that wait for the user: which one is served first, and which need wait no longer."""

from collections.abc import Callable

from ..folder.plan import Plan
from ..folder.state import State
from ..protocol import messages
from ..protocol.wire import Message

_PLACES = {"start": "before its first line", "breakpoint": "at breakpoint() in {}", "error": "where it raised {}"}


class DebugCoordinator:
    """Keeps the `held`, `question` and `debuggers` of a state."""

    def __init__(self, plan: Plan, order: Callable[[Message], None], say: Callable[[str], None]) -> None:
        self._plan, self._order, self._say = plan, order, say
        self._held: dict[int, Message] = {}
        self._questions: dict[int, Message] = {}
        self._attached: set[int] = set()
        self._in_pdb: set[int] = set()
        self._examined: set[int] = set()
        self._places_seen: set[str] = set()
        self._has_had_client = False

    def take(self, event: messages.DebugEvent, state: State) -> str:
        """Update the state, and return the job's reason from now on."""
        rank = event.rank
        match event:
            case messages.Held():
                self._held[rank] = {"rank": rank, "why": event.why, "where": event.where}
                if event.is_in_pdb:
                    self._in_pdb.add(rank)
                    self._has_had_client = True
            case messages.Asks():
                self._questions[rank] = vars(event)
            case messages.Answered():
                self._questions.pop(rank, None)
            case messages.Listening():
                state.debuggers[str(rank)] = event.facts
            case messages.Attached():
                self._attached.add(rank)
                self._in_pdb.discard(rank)
                self._has_had_client = True
            case messages.ShowsError():
                self._examined.add(rank)
            case messages.Detached():
                self._attached.discard(rank)
                self._examined.discard(rank)
            case messages.Unheld():
                if self._held.pop(rank, None) == state.held and event.is_late:
                    self._say(f"No debugger came within the --debug-timeout of {self._plan.debug_timeout_s:g} s.")
        self._direct_the_others()
        waiting = [each for each in self._held.values() if each["rank"] not in self._attached]
        # Before the first line, all ranks wait for the one that was chosen.
        waiting = [each for each in waiting if each["why"] != "start" or each["rank"] == self._plan.debug_rank]
        state.held = min(waiting, key=self._priority, default=None)
        if state.held:
            self._places_seen.add(state.held["where"])
        state.question = next(iter(self._questions.values()), None)
        return self._reason(state)

    def _priority(self, hold: Message) -> tuple[bool, bool]:
        return hold["rank"] not in self._in_pdb, hold["rank"] != self._plan.debug_rank

    def _direct_the_others(self) -> None:
        """Let ranks without a debugger go on once one has come. A failed one would end the job, so it stays."""
        for rank, hold in list(self._held.items()):
            if hold["why"] == "error":
                is_another_examined = bool(self._examined or self._in_pdb - {rank})
                self._order({"kind": "stay", "rank": rank, "is_on": is_another_examined})
            elif self._has_had_client and rank not in self._attached | self._in_pdb:
                del self._held[rank]
                self._order({"kind": "release", "rank": rank})
                if hold["why"] == "breakpoint" and hold["where"] not in self._places_seen:
                    self._places_seen.add(hold["where"])
                    self._say(f"breakpoint() in {hold['where']} is passed over in rank {rank}, which has no debugger.")

    def _reason(self, state: State) -> str:
        has_ranks, held, parts = self._plan.world_size > 1, state.held, []
        if self._attached:
            whom = f" to rank {min(self._attached)}" if has_ranks else ""
            parts.append(f"A debugger is attached{whom}")
        if held:
            who = f"Rank {held['rank']} waits" if has_ranks else "Waiting"
            seconds, place = self._plan.debug_timeout_s, _PLACES[held["why"]].format(held["where"])
            limit = f"{seconds:g} s" if seconds % 60 else f"{seconds // 60:g} min"
            then = "fails" if held["why"] == "error" else "goes on"
            parts.append(f"{who} for a debugger {place}, for up to {limit}; then it {then}")
        if state.question and state.question["number"] is not None:
            parts.append(f"Waiting for input, which `%train attach {self._plan.name}` asks for")
        return ". ".join(parts)
