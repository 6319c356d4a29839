"""What a supervisor is to do next. Nothing here reads a file or a clock, or calls a backend."""

from dataclasses import dataclass
from enum import Enum, auto

from ..backends.base import Observation
from ..runtime.folder.state import State
from ..runtime.retries import RetryPolicy
from ..runtime.status import Status
from .phase import EndRequest, Phase

QUIET_S = 3
"""A lead that has only just started is not listening yet, which is no news."""
OUT_OF_TOUCH = "Out of touch with the job, and trying again"
CONFIRM_S = 2
"""For how long a permanent error must repeat before it is believed."""
DOOMED_S = 90
"""A pod on a machine that has died is deleted, yet goes on looking as if it ran."""


class NewLead(Enum):
    """A lead with an empty folder has taken the place of one whose job had started."""

    AWAITS_INPUTS = auto()
    HAS_BEGUN = auto()


@dataclass(frozen=True, kw_only=True)
class OtherRelease:
    """What is known of a job that another release has started. This one never ends it while it runs, or retries it."""

    explanation: str
    explanation_of_loss: str
    results_will_come: bool = False
    is_newer: bool = False
    is_revived: bool = False
    """Whether a worker of this release has taken the place of one that had ended."""


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What is known of a job, besides what its backend and its lead say."""

    phase: Phase
    policy: RetryPolicy
    start_timeout_s: float
    hold_s: float
    shares_files: bool = False
    """Whether the lead writes into the job's folder itself, so that there is nothing to copy."""
    is_adopted: bool = False
    """Whether it was submitted from another machine, which alone has its inputs."""
    is_visit: bool = False
    """Whether it is only looked at, and its results and instances are left for that machine."""
    has_storage: bool = False
    """Whether the lead's folder outlives its instance."""
    is_past_hold: bool = False
    has_sweep: bool = False
    """Whether it has a dealer, or the kernel that is sending its sweep still lives."""
    lacks_inputs: bool = False
    """Whether the process that launched it has ended before it had stored them all."""
    end_request: EndRequest | None = None
    restarts: int = 0
    has_been_reached: bool = False
    is_unwatched: bool = False
    """Whether it has all that it needs to run, and was not just seen to start. Then it may have trained for hours."""
    is_connected: bool = False
    new_lead: NewLead | None = None
    can_revive: bool = False
    has_revived: bool = False
    cause_of_death: str = ""
    """The first failure that the backend told of, when the lead was gone."""
    other_release: OtherRelease | None = None


@dataclass(frozen=True, kw_only=True)
class Waited:
    """Seconds, by the supervisor's own steady clock."""

    for_lead: float = 0
    """Since the lead was last heard, not counting the time in a queue or with the backend out of reach."""
    in_silence: float = 0
    """Since the lead was last heard."""
    with_failure: float = 0
    """Between the first and the latest of the observations that all had a failure."""
    in_trouble: float = 0


class Cause(Enum):
    PASSING = auto()
    PERMANENT = auto()
    """Trying again is of no use. A fault of our own counts too."""
    DISK_FULL = auto()
    NOT_HERE = auto()
    """This process cannot start the job again, though another may."""


@dataclass(frozen=True)
class Trouble:
    """An error in looking at the job, or in the last action."""

    cause: Cause
    text: str
    is_fault: bool = False
    """Whether it is a bug in this package or in the backend."""


@dataclass(frozen=True)
class Wait:
    reason: str | None = None
    """None leaves what is shown as it is."""
    is_disk_full: bool = False


@dataclass(frozen=True)
class StandAside:
    """Show the reason, and give another process the chance to supervise the job."""

    reason: str
    is_stuck: bool = True


@dataclass(frozen=True)
class End:
    status: Status
    reason: str


class Step(Enum):
    SYNC = auto()
    """Copy the lead's news here, and give it what it lacks."""
    RESUME = auto()
    """Begin the next attempt with the new lead."""
    REQUEUE = auto()
    """Forget a lead whose instances a queue has taken back before the job began."""
    RESTART = auto()
    """Have the backend replace the instances."""
    REVIVE = auto()
    """Have the backend start a worker that hands over what an ended lead has left."""
    COLLECT = auto()
    """Fetch the results, and end the job as its lead says."""
    FINISH = auto()
    """Remove the instances, and make the stored verdict the job's state."""
    SWEEP_UP = auto()
    """Remove what a killed worker has left, and leave."""
    LEAVE = auto()


Action = Wait | StandAside | End | Step


def decide(job: Facts, seen: Observation | None, lead: State, waited: Waited, trouble: Trouble | None = None) -> Action:
    """Choose the supervisor's next action.

    `lead` is the lead's latest state. `seen` is None if the backend has not answered, or the phase needs no look.
    """
    if job.phase is Phase.ENDED:
        return Step.SWEEP_UP if job.shares_files and lead.lost_node is not None else Step.LEAVE
    if job.phase is Phase.REMOVING:
        return Step.FINISH
    if job.end_request:
        return End(job.end_request.status, job.end_request.reason)
    if job.other_release and (action := _leave_alone(job, job.other_release, None if trouble else seen, lead)):
        return action
    if trouble:
        return _after_trouble(job, seen, lead, waited, trouble)
    if job.phase is Phase.QUEUED:
        return (
            Step.LEAVE if job.has_sweep else End(Status.STOPPED, "The kernel that ran its sweep ended before its turn")
        )
    if job.phase is Phase.LAUNCHING or job.lacks_inputs:
        return End(Status.FAILED, "The process that was starting it ended first. Run the job again.")
    if job.phase is Phase.RESTARTING:
        return Step.RESTART
    if seen is None:
        return Wait()
    if seen.is_queued and not (lead.started or seen.failure or seen.is_over):
        return Step.REQUEUE if job.is_connected or lead.status.is_final else _before_lead_is_up(job, seen, lead, waited)
    if seen.is_over or (seen.is_up and min(waited.with_failure, waited.in_silence) > DOOMED_S):
        return _after_lead_is_gone(job, seen, lead)
    if seen.is_up:
        return _while_lead_is_up(job, seen, lead, waited)
    return _before_lead_is_up(job, seen, lead, waited)


def _leave_alone(job: Facts, other: OtherRelease, seen: Observation | None, lead: State) -> Action | None:
    """Returns None where another release's job is treated like any other."""
    if job.phase is Phase.RESTARTING:
        return StandAside(other.explanation_of_loss)
    if seen is None or other.is_revived:
        return None
    if not seen.is_over or (other.is_newer and not job.shares_files):
        return StandAside(other.explanation, is_stuck=not other.results_will_come)
    if not job.is_visit and _needs_new_instances(job, seen, lead):
        return StandAside(other.explanation_of_loss)
    return None


def _needs_new_instances(job: Facts, seen: Observation, lead: State) -> bool:
    return seen.is_false_start or (not seen.outcome and _may_restart(job, seen, lead))


def _while_lead_is_up(job: Facts, seen: Observation, lead: State, waited: Waited) -> Action:
    if job.new_lead:
        if job.new_lead is NewLead.AWAITS_INPUTS and job.policy.allows(lead.attempt) and not job.is_adopted:
            return Step.RESUME
        failure = job.policy.explain("Its first instance was lost, with all that was in it.", lead.attempt)
        return End(Status.FAILED, f"{failure} Run the job again.")
    if not (job.is_connected or job.shares_files):
        return Step.SYNC
    if lead.status.is_final and not job.shares_files:
        return Step.COLLECT
    # Once the job runs, its lead notices a loss by itself. Until then it would only wait. The second look is for a
    # lead that has just dismissed its nodes, and is about to say why.
    if lead.status is Status.CREATED and seen.failure and waited.with_failure > 0:
        return _after_failure(job, seen, lead)
    return Wait("") if job.shares_files else Step.SYNC


def _before_lead_is_up(job: Facts, seen: Observation, lead: State, waited: Waited) -> Action:
    if job.has_revived:
        reason = f"Its results are safe, and are being fetched. {seen.failure or seen.waiting}"
        return StandAside(reason) if waited.for_lead > job.start_timeout_s else Wait(reason)
    if seen.failure:
        return _after_failure(job, seen, lead)
    # A lead that finds its folder again counts the attempts itself.
    if seen.loss and lead.started and not job.has_storage and not job.policy.allows(lead.attempt):
        return End(Status.FAILED, job.policy.explain(seen.loss, lead.attempt))
    if not seen.is_queued and not job.shares_files and max(seen.waited_s, waited.for_lead) > job.start_timeout_s:
        return _too_late(job, seen.waiting)
    return Wait(seen.waiting)


def _after_lead_is_gone(job: Facts, seen: Observation, lead: State) -> Action:
    if job.is_visit:
        return End(seen.outcome or Status.STOPPED, "Its instances have ended; `attach` fetches what is left.")
    if _needs_new_instances(job, seen, lead):
        return Step.RESTART
    # A worker that has left in good order can be started any number of times.
    if job.can_revive and (seen.outcome or not job.has_revived):
        return Step.REVIVE
    if seen.outcome and job.is_past_hold:
        return End(
            Status.FAILED,
            f"Nobody came for its results within its --hold of {job.hold_s:g} s, and they are lost. "
            "Raise --hold, or keep results on a claim with --storage.",
        )
    failure = job.cause_of_death or seen.failure or "Its first instance was told to end. Run the job again."
    if lead.status.is_final and lead.lost_node is None:
        return End(Status.FAILED, f"The job had ended, but its results were lost on their way here. {failure}")
    return End(Status.FAILED, job.policy.explain(failure, lead.attempt))


def _after_failure(job: Facts, seen: Observation, lead: State) -> Action:
    if _may_restart(job, seen, lead):
        return Step.RESTART
    return End(Status.FAILED, job.policy.explain(seen.failure, lead.attempt) if lead.started else seen.failure)


def _may_restart(job: Facts, seen: Observation, lead: State) -> bool:
    is_revived = job.other_release and job.other_release.is_revived
    if seen.is_permanent or job.is_adopted or is_revived or job.restarts >= job.policy.most_replacements:
        return False
    return job.policy.allows(lead.attempt, has_started=bool(lead.started))


def _after_trouble(job: Facts, seen: Observation | None, lead: State, waited: Waited, trouble: Trouble) -> Action:
    if trouble.cause is Cause.DISK_FULL:
        return Wait(trouble.text, is_disk_full=True)
    # Only a job that has nothing to lose is ended for trouble of ours. Any other may well be training.
    is_restarting = job.phase is Phase.RESTARTING
    is_unwatched = job.is_unwatched or bool(job.other_release)
    may_have_begun = job.has_been_reached or is_unwatched or job.shares_files
    # A job whose backend does not answer may hold a place in a queue. One whose backend has a fault cannot be run.
    may_be_ended = not seen.is_queued if seen else trouble.is_fault
    has_nothing_to_lose = is_restarting or (may_be_ended and not may_have_begun)
    if trouble.cause is Cause.PERMANENT:
        if waited.in_trouble < CONFIRM_S:
            return Wait()
        text = f"{job.cause_of_death} {trouble.text}".lstrip()
        return End(Status.FAILED, text) if has_nothing_to_lose else StandAside(text)
    if is_restarting and waited.in_trouble > job.start_timeout_s:
        return _too_late(job, f"It had lost an instance. {trouble.text}")
    if trouble.cause is Cause.NOT_HERE:
        return StandAside(f"It has lost an instance, and waits for a process that can start it again. {trouble.text}")
    if is_restarting:
        return Wait(f"Starting again. {trouble.text}")
    if seen and seen.is_up and not lead.started and not is_unwatched and waited.for_lead > job.start_timeout_s:
        return _too_late(job, f"Its first instance is up, but does not answer: {trouble.text}")
    if seen and seen.is_up and waited.in_trouble < QUIET_S:
        return Wait()
    reason = f"{OUT_OF_TOUCH}: {trouble.text}"
    patience_s = max(job.start_timeout_s, job.hold_s if lead.started else QUIET_S)
    return StandAside(reason) if waited.in_trouble > patience_s else Wait(reason)


def _too_late(job: Facts, why: str) -> End:
    reason = f"It did not start within its --start-timeout of {job.start_timeout_s:g} s."
    return End(Status.FAILED, f"{reason} {why.rstrip('.')}." if why else reason)
