"""Ends a job: through its lead where that answers, so that its variables are saved, and otherwise without it."""

import time
from contextlib import suppress

from .. import console
from ..errors import TrainerError
from ..jobs.diagnostics import catching_faults
from ..jobs.folder import JobFolder
from ..runtime.protocol import messages
from ..runtime.status import Status
from ..workers import releases, supervision
from ..workers.choice import call
from ..workers.dealing import deal
from ..workers.phase import EndRequest, Phase
from .lead_calls import LeadCalls

_POLL_S = 0.01
_STOP_WAIT_S, _KILL_WAIT_S = 60, 15
_ANSWER_WAIT_S, _KILL_ANSWER_WAIT_S = 45, 5
"""How long to wait for a lead that is up but does not answer. Giving up on it costs the job's variables."""
_SUPERVISOR_WAIT_S, _HELP_AFTER_S = 120, 3
_BEFORE_ITS_TURN = "Stopped before its turn"
_WITHOUT_LEAD = (Phase.QUEUED, Phase.LAUNCHING, Phase.RESTARTING)


def interrupt(lead: LeadCalls) -> None:
    _refuse_for_another_release(lead)
    if _withdraws(lead) or _tell(lead, messages.Interrupt(), _ANSWER_WAIT_S):
        return None
    phase, state = supervision.current(lead.folder)
    if state.status is Status.CREATED:
        _abandon(lead, "Interrupted")
    elif phase is Phase.RUNNING and not (seen := lead.inspect()).is_over:
        if not seen.is_up:  # It is between two attempts.
            return _abandon(lead, "Interrupted")
        stop = console.command(f"stop {lead.folder.name}")
        raise TrainerError(f"The worker of job {lead.folder.name} does not answer. {stop} ends the job without it.")
    return None


def stop(lead: LeadCalls) -> None:
    _refuse_for_another_release(lead)
    if not _withdraws(lead):
        _await_end(lead, _tell(lead, messages.Stop(), _ANSWER_WAIT_S), _STOP_WAIT_S, lets_results_arrive=True)


def kill(lead: LeadCalls) -> None:
    if lead.folder.spec.session:  # Only the session's worker can end one of its jobs.
        _refuse_for_another_release(lead)
    if not _withdraws(lead):
        _await_end(lead, _tell(lead, messages.Kill(), _KILL_ANSWER_WAIT_S), _KILL_WAIT_S, lets_results_arrive=False)


def withdraw(trials: list[JobFolder]) -> None:
    """End those of the trials that still wait for their dealer to give them a turn."""
    deal.withdraw(trials, Status.STOPPED, _BEFORE_ITS_TURN)


def _withdraws(lead: LeadCalls) -> bool:
    """End the job if it is such a trial, and return whether it was."""
    withdraw([lead.folder])
    return lead.folder.dealer.exists() and lead.is_over()


def remove(lead: LeadCalls) -> None:
    """End the job, and remove its instances."""
    folder = lead.folder
    if folder.spec.session and not lead.is_over():
        stop(lead)  # Killing its ranks would cost the session all that it keeps.
    if folder.spec.storage or lead.backend.layout.shares_files:
        # Only a lead can empty the job's folder on its claim, which it does once that is fetched.
        supervision.claim(folder)
        if not lead.is_over():
            kill(lead)
    elif not folder.state().status.is_final:
        _abandon(lead, "Deleted")
    lead.remove_instances()


def _refuse_for_another_release(lead: LeadCalls) -> None:
    """Raise if the job's worker cannot be told to stop, since going on without it would cost the job's results."""
    if releases.can_call(lead.folder):
        return
    phase, state = supervision.current(lead.folder)
    if phase not in (Phase.QUEUED, Phase.ENDED) and (state.is_stuck or not lead.inspect().is_over):
        raise releases.refusal_to_stop(lead.folder)


def _tell(lead: LeadCalls, request: messages.Typed, wait_s: float) -> bool:
    """Send the lead a request. Returns whether it has heard. Raises `TrainerError` if the backend is out of reach."""
    folder = lead.folder
    if supervision.current(folder)[0] in _WITHOUT_LEAD or not releases.can_call(folder):
        return False
    if lead.backend.is_remote and not (folder.delivered.exists() or folder.record.is_adopted):
        return False  # It cannot have started, and its upload need not be waited for.
    deadline = time.monotonic() + wait_s
    while lead.inspect().is_up:
        # It may not be listening yet.
        with suppress(OSError, TrainerError), catching_faults(folder), call(folder, lead.backend) as channel:
            channel.send(request.encode())
            channel.receive()
            return True
        if time.monotonic() > deadline:
            break
        time.sleep(0.1)
    return False


def _await_end(lead: LeadCalls, is_heard: bool, wait_s: float, *, lets_results_arrive: bool) -> None:
    """Give the job that long to end by itself, if it may, and then abandon it."""
    phase, state = supervision.current(lead.folder)
    # Results that are waiting on a claim are worth the start of a pod.
    has_results = phase not in _WITHOUT_LEAD and bool(lead.backend.has_storage or state.started)
    deadline = time.monotonic() + (wait_s if is_heard or (has_results and lead.inspect().is_over) else 0)
    attempt = state.attempt
    while phase is not Phase.ENDED:
        is_arriving = lets_results_arrive and phase is Phase.FETCHING and not state.is_stuck
        has_begun_again = state.attempt > attempt and not is_heard and phase is not Phase.FETCHING
        if phase in _WITHOUT_LEAD or has_begun_again or (time.monotonic() >= deadline and not is_arriving):
            return _abandon(lead, _BEFORE_ITS_TURN if phase is Phase.QUEUED else "Killed on request")
        time.sleep(_POLL_S)
        phase, state = supervision.current(lead.folder)
    return None


def _abandon(lead: LeadCalls, reason: str) -> None:
    """Have the job's supervisor end it without its lead's help, and wait for that."""
    folder = lead.folder
    if supervision.current(folder)[0] not in _WITHOUT_LEAD:
        # This raises if the backend is out of reach, in which case the job may well run on.
        lead.inspect()
    supervision.request_end(folder, EndRequest(Status.STOPPED, reason))
    began, has_helped = time.monotonic(), False
    while (phase := supervision.current(folder)[0]) is not Phase.ENDED:
        waited_s = time.monotonic() - began
        if waited_s > _HELP_AFTER_S and not has_helped and phase in (Phase.STARTING, Phase.RUNNING, Phase.FETCHING):
            has_helped = True
            lead.remove_instances()  # The supervisor is waiting on a silent stream, which this breaks.
        if waited_s > _SUPERVISOR_WAIT_S:
            raise TrainerError(
                f"Job {folder.name} has been asked to end, but the process that supervises it has not done so yet. "
                "If that is suspended, resume or end it."
            )
        time.sleep(_POLL_S)
