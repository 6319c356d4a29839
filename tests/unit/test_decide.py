"""What a supervisor does next, for each situation that a job can be in."""

from dataclasses import replace

import pytest

from jupyter_trainer.backends import Observation
from jupyter_trainer.runtime.folder.state import State
from jupyter_trainer.runtime.retries import RetryPolicy
from jupyter_trainer.runtime.status import Status
from jupyter_trainer.workers.decide import (
    Cause,
    End,
    Facts,
    NewLead,
    OtherRelease,
    StandAside,
    Step,
    Trouble,
    Wait,
    Waited,
    decide,
)
from jupyter_trainer.workers.phase import EndRequest, Phase

STARTING = Facts(phase=Phase.STARTING, policy=RetryPolicy(0, 2), start_timeout_s=100, hold_s=1000)
RUNNING = replace(STARTING, phase=Phase.RUNNING, has_been_reached=True)
RESTARTING = replace(RUNNING, phase=Phase.RESTARTING, policy=RetryPolicy(1, 2))
RETRIES, HERE, CONNECTED = {"policy": RetryPolicy(1, 2)}, {"shares_files": True}, {"is_connected": True}
UNWATCHED = {"is_unwatched": True}

UP, PENDING = Observation(is_up=True), Observation(waiting="No room")
GONE, LIMPING = Observation(is_over=True, failure="Killed."), Observation(is_up=True, failure="Node 1 died.")
LEFT = Observation(is_over=True, outcome=Status.COMPLETE)

NEW, BEGUN = State(), State(Status.RUNNING, started=1)
RETRIED, BETWEEN = replace(BEGUN, attempt=1), State(attempt=1)
DONE = State(Status.COMPLETE, started=1, ended=2)

PASSING, PERMANENT = Trouble(Cause.PASSING, "Refused"), Trouble(Cause.PERMANENT, "Forbidden")
NOT_HERE = Trouble(Cause.NOT_HERE, "It lacks TOKEN.")

EARLIER = OtherRelease(explanation="Not ours.", explanation_of_loss="Not ours to retry.")
THEIRS, THEIRS_TO_RETRY = StandAside("Not ours."), StandAside("Not ours to retry.")
OLD, ON_HOST, NEWER, REVIVED = (
    {"other_release": replace(EARLIER, **facts), "can_revive": True}
    for facts in ({}, {"results_will_come": True}, {"is_newer": True}, {"is_revived": True})
)


def row(name, expected, job, seen=None, lead=NEW, waited=None, trouble=None, **facts):
    situation = (replace(job, **facts), seen, lead, Waited(**waited or {}), trouble)
    return pytest.param(situation, expected, id=name)


def failed(words):
    return End(Status.FAILED, words)


def stopped(words):
    return End(Status.STOPPED, words)


ASKED, TOO_LATE = EndRequest(Status.STOPPED, "Deleted"), failed("--start-timeout of 100 s")
TABLE = [
    # Phases that need no look.
    row("ended", Step.LEAVE, STARTING, lead=DONE, phase=Phase.ENDED),
    row("ended, and asked to", Step.LEAVE, STARTING, lead=DONE, phase=Phase.ENDED, end_request=ASKED),
    row("ended by a killed agent", Step.SWEEP_UP, STARTING, lead=replace(DONE, lost_node=1), phase=Phase.ENDED, **HERE),
    row("verdict outweighs a request", Step.FINISH, STARTING, phase=Phase.REMOVING, end_request=ASKED),
    row("request outweighs trouble", stopped("Deleted"), RUNNING, trouble=PASSING, end_request=ASKED),
    row("request outweighs a restart", stopped("Deleted"), RESTARTING, end_request=ASKED),
    row("queued", Step.LEAVE, STARTING, phase=Phase.QUEUED, has_sweep=True),
    row("queued by a dead kernel", stopped("before its turn"), STARTING, phase=Phase.QUEUED),
    row("launch was cut off", failed("was starting it ended first"), STARTING, phase=Phase.LAUNCHING, **RETRIES),
    row("storing was cut off", failed("was starting it ended first"), STARTING, UP, lacks_inputs=True, **RETRIES),
    row("restart was cut off", Step.RESTART, RESTARTING),
    # Before the lead is up.
    row("pending", Wait("No room"), STARTING, PENDING, waited={"for_lead": 99}),
    row("pending too long", failed("100 s. No room."), STARTING, PENDING, waited={"for_lead": 101}),
    row("too long by the backend's clock", TOO_LATE, STARTING, replace(PENDING, waited_s=101)),
    row("in a queue", Wait("No room"), STARTING, replace(PENDING, is_queued=True, waited_s=999)),
    row("can never start", failed("No image"), STARTING, Observation(failure="No image", is_permanent=True), **RETRIES),
    row("lost before its start", Step.RESTART, STARTING, Observation(failure="Evicted"), **RETRIES),
    row("cluster replaces a pod", Wait(""), RUNNING, Observation(loss="Evicted."), BEGUN, **RETRIES),
    row("once too often", failed("Evicted. It has used up"), RUNNING, Observation(loss="Evicted."), RETRIED, **RETRIES),
    row("lead on storage counts", Wait(""), RUNNING, Observation(loss="x"), RETRIED, has_storage=True, **RETRIES),
    row("reader waits", Wait("results are safe"), RUNNING, PENDING, DONE, has_revived=True),
    row("reader never comes", StandAside("safe"), RUNNING, PENDING, DONE, {"for_lead": 101}, has_revived=True),
    # While it is up.
    row("first contact", Step.SYNC, STARTING, UP),
    row("running", Step.SYNC, RUNNING, UP, BEGUN, **CONNECTED),
    row("running here", Wait(""), RUNNING, UP, BEGUN, **HERE),
    row("done", Step.COLLECT, RUNNING, UP, DONE, **CONNECTED),
    row("done, after a broken stream", Step.SYNC, RUNNING, UP, DONE),
    row("running lead sees to a loss", Step.SYNC, RUNNING, LIMPING, BEGUN, {"with_failure": 9}, **CONNECTED, **RETRIES),
    row("failure seen once", Step.SYNC, STARTING, LIMPING, **CONNECTED),
    row("failure seen twice", failed("Node 1 died."), STARTING, LIMPING, NEW, {"with_failure": 1}, **CONNECTED),
    row("lead is asked first", Step.SYNC, STARTING, LIMPING, NEW, {"with_failure": 1}, **RETRIES),
    row("between attempts", Step.RESTART, STARTING, LIMPING, BETWEEN, {"with_failure": 1}, **CONNECTED, **RETRIES),
    row("machine has died", failed("Node 1 died."), RUNNING, LIMPING, BEGUN, {"with_failure": 91, "in_silence": 91}),
    row("new lead", Step.RESUME, RUNNING, UP, BEGUN, new_lead=NewLead.AWAITS_INPUTS, **RETRIES),
    row("new lead, no retry", failed("all that was in it"), RUNNING, UP, BEGUN, new_lead=NewLead.AWAITS_INPUTS),
    row("new lead has begun", failed("all that was in it"), RUNNING, UP, BEGUN, new_lead=NewLead.HAS_BEGUN, **RETRIES),
    # When it is gone.
    row("lost", failed("Killed."), RUNNING, GONE, BEGUN),
    row("lost with a retry", Step.RESTART, RUNNING, GONE, BEGUN, **RETRIES),
    row("retries used up", failed("Killed. It has used up its --retries 1."), RUNNING, GONE, RETRIED, **RETRIES),
    row("failed start costs no retry", Step.RESTART, STARTING, GONE, BETWEEN, restarts=3, **RETRIES),
    row("loop of failed starts", failed("Killed."), STARTING, GONE, BETWEEN, restarts=4, **RETRIES),
    row("deleted on purpose", failed("Killed."), RUNNING, replace(GONE, is_permanent=True), BEGUN, **RETRIES),
    row("inputs are elsewhere", failed("Killed."), RUNNING, GONE, BEGUN, is_adopted=True, **RETRIES),
    row(
        "taken back by its queue before it began",
        Step.REQUEUE,
        replace(STARTING, is_connected=True),
        Observation(is_up=True, is_queued=True),
    ),
    row("spare instances had ended", Step.RESTART, STARTING, replace(LEFT, is_false_start=True)),
    row("only visited", End(Status.COMPLETE, "`attach` fetches"), RUNNING, LEFT, is_visit=True, can_revive=True),
    row("left in order", Step.REVIVE, RUNNING, LEFT, BEGUN, can_revive=True, has_revived=True, **RETRIES),
    row("killed, with its folder", Step.REVIVE, RUNNING, GONE, BEGUN, can_revive=True),
    row("killed again", failed("First"), RUNNING, GONE, can_revive=True, has_revived=True, cause_of_death="First"),
    row("nobody came", failed("--hold of 1000 s"), RUNNING, LEFT, BEGUN, is_past_hold=True, **RETRIES),
    row("lost in the download", failed("lost on their way here. Killed."), RUNNING, GONE, DONE),
    # Trouble.
    row("not listening yet", Wait(), STARTING, UP, trouble=PASSING),
    row("broken stream", Wait("Out of touch"), RUNNING, UP, BEGUN, {"in_trouble": 4, "for_lead": 999}, PASSING),
    row("backend out of reach", Wait("Out of touch"), RUNNING, None, BEGUN, {"in_trouble": 999}, PASSING),
    row("out of reach at the start", StandAside("Out of touch"), STARTING, None, NEW, {"in_trouble": 101}, PASSING),
    row("out of reach for good", StandAside("Out of touch"), RUNNING, None, BEGUN, {"in_trouble": 1001}, PASSING),
    row("up but frozen", failed("does not answer: Refused."), STARTING, UP, NEW, {"for_lead": 101}, PASSING),
    row("permanent, once", Wait(), STARTING, UP, trouble=PERMANENT),
    row("permanent", failed("Forbidden"), STARTING, UP, NEW, {"in_trouble": 2}, PERMANENT),
    row("login refused in a queue", StandAside("Forbidden"), STARTING, None, NEW, {"in_trouble": 2}, PERMANENT),
    row("permanent while it trains", StandAside("Forbidden"), RUNNING, UP, BEGUN, {"in_trouble": 2}, PERMANENT),
    row("permanent, unwatched", StandAside("Forbidden"), STARTING, UP, NEW, {"in_trouble": 2}, PERMANENT, **UNWATCHED),
    row("frozen, unwatched", Wait(), STARTING, UP, NEW, {"for_lead": 101}, PASSING, **UNWATCHED),
    row("permanent, local", StandAside("Forbidden"), STARTING, None, NEW, {"in_trouble": 2}, PERMANENT, **HERE),
    row("full disk", Wait("Full", is_disk_full=True), RUNNING, UP, BEGUN, trouble=Trouble(Cause.DISK_FULL, "Full")),
    row("another's environment", StandAside("It lacks TOKEN."), RESTARTING, trouble=NOT_HERE),
    row("nobody has it", TOO_LATE, RESTARTING, waited={"in_trouble": 101}, trouble=NOT_HERE),
    row("old pods are leaving", Wait("Starting again. Refused"), RESTARTING, trouble=PASSING),
    # Another release has started it.
    row("earlier, up", THEIRS, RUNNING, UP, BEGUN, **OLD),
    row("earlier, on a host", StandAside("Not ours.", is_stuck=False), RUNNING, UP, BEGUN, **ON_HOST),
    row("earlier, late", THEIRS, STARTING, PENDING, NEW, {"for_lead": 101}, **OLD),
    row("earlier, limping", THEIRS, RUNNING, LIMPING, BEGUN, {"with_failure": 99, "in_silence": 99}, **OLD),
    row("earlier, in trouble", StandAside("Forbidden"), STARTING, UP, NEW, {"in_trouble": 2}, PERMANENT, **OLD),
    row("earlier, ended", Step.REVIVE, RUNNING, LEFT, BEGUN, **OLD, **RETRIES),
    row("earlier, lost", THEIRS_TO_RETRY, RUNNING, GONE, BEGUN, **OLD, **RETRIES),
    row("earlier, restarting", THEIRS_TO_RETRY, RESTARTING, waited={"in_trouble": 101}, trouble=NOT_HERE, **OLD),
    row("earlier, deleted", End(Status.STOPPED, "Stopped on request"), RUNNING, end_request=EndRequest(), **OLD),
    row("earlier, revived", Step.SYNC, RUNNING, UP, BEGUN, **REVIVED),
    row("earlier, reader lost", Step.REVIVE, RUNNING, GONE, BEGUN, **REVIVED, **RETRIES),
    row("newer, ended", THEIRS, RUNNING, LEFT, BEGUN, **NEWER),
]


@pytest.mark.parametrize(("situation", "expected"), TABLE)
def test_decision(situation, expected):
    """An expected reason is a part of the real one."""
    action = decide(*situation)
    if getattr(expected, "reason", None):
        assert expected.reason in action.reason
        action = replace(action, reason=expected.reason)
    assert action == expected


@pytest.mark.parametrize(
    ("phase", "status"),
    [
        *((each, "Created") for each in (Phase.QUEUED, Phase.LAUNCHING, Phase.STARTING, Phase.RESTARTING)),
        *((each, "Running") for each in (Phase.RUNNING, Phase.FETCHING)),
    ],
)
def test_status_follows_from_the_phase(phase, status):
    assert (phase.status(NEW), phase.status(BEGUN)) == (status, status)
