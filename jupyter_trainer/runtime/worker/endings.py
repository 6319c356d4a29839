"""The reasons for a job not to be Complete, in the user's words, and which of several is the one to tell."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..folder.plan import Plan
from ..processes import describe_exit
from ..protocol import messages
from ..status import Status

_CRASH_HINTS = {
    -9: " It probably ran out of memory: try a smaller batch or more memory.",
    -7: " Shared memory may be full: try fewer loader workers or a larger --shm.",
    -11: " The fault is in compiled code; --env PYTHONFAULTHANDLER=1 shows where.",
}


@dataclass
class Ending:
    status: Status
    reason: str
    error: dict[str, Any] | None = None
    pickled: bytes = b""
    lost_node: int | None = None

    @property
    def is_echo(self) -> bool:
        """Whether it is the error of a rank that has only lost a peer."""
        return bool(self.error and self.error["lost_peer"])


def first_cause(endings: list[Ending]) -> Ending | None:
    """Choose the earliest that is no echo, as an echo may well arrive before its cause."""
    return next(iter([each for each in endings if not each.is_echo] or endings), None)


def of_code(event: messages.Ended, pickled: bytes, plan: Plan) -> Ending | None:
    """Describe how a rank's code has ended. Returns None if that was without an exception."""
    where = f"Rank {event.rank}: " if plan.world_size > 1 else ""
    if event.problem:
        return Ending(Status.FAILED, where + event.problem)
    if not (error := event.error):
        return None
    summary = ": ".join(filter(None, [error["type"], error["message"].partition("\n")[0][:300]]))
    return Ending(Status.FAILED, where + summary, {**error, "rank": event.rank}, pickled)


def of_crash(event: messages.Exited, plan: Plan) -> Ending:
    who = f"Rank {event.rank}" if plan.world_size > 1 else "The job's process"
    hint = _CRASH_HINTS.get(event.code, " Its log may say why.")
    if event.code == -9 and event.out_of_memory:
        hint = f" {event.out_of_memory}"
    return Ending(Status.FAILED, f"{who} {describe_exit(event.code)} before it had finished.{hint}")


def of_lost_node(node: int) -> Ending:
    return Ending(Status.FAILED, f"Node {node} was lost: its worker has ended. Run the job again.", lost_node=node)


def of_lost_lead() -> Ending:
    return Ending(Status.FAILED, "The job's first instance ended before the job did.", lost_node=0)


def of_sigterm(node: int) -> Ending:
    return Ending(Status.FAILED, "The job's worker was told to end (SIGTERM). Run the job again.", lost_node=node)


def of_late_start(plan: Plan, missing_nodes: str) -> Ending:
    cause = f"node {missing_nodes} never joined" if missing_nodes else "its packages or inputs had not all arrived"
    reason = f"The job did not start within {plan.start_timeout_s:g} s: {cause}. Raise --start-timeout."
    return Ending(Status.FAILED, reason)


def of_timeout(plan: Plan, stuck_in: str = "") -> Ending:
    """`stuck_in` names the value whose pickling has kept the job from ending."""
    reason = f"The job was stopped at its --timeout of {plan.timeout_s:g} s"
    if stuck_in:
        advice = "Delete that at the end of the cell, or leave it out with --out."
        return Ending(Status.FAILED, f"{reason}, as pickling {stuck_in} did not end. {advice}")
    return Ending(Status.FAILED, f"{reason}. Raise it to run longer.")
