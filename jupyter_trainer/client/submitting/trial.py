"""`doctor --run`: a tiny job, followed step by step."""

import time
from collections.abc import Callable
from dataclasses import replace

from ... import console
from ...backends import Finding
from ...capture.inputs.payload import call_payload
from ...errors import TrainerError
from ...options.spec import JobSpec
from ...runtime import driver
from ...workers.choice import backend_of
from ..job import Job
from .submission import Submission

_START_S, _STREAM_S = 180, 15
_PAUSE_S = 0.1


class _Trial(Submission):
    waits_for_upload = False


def run(spec: JobSpec) -> list[Finding]:
    """One finding for each step, up to the first that fails. Nothing of the job is left."""
    start_s = spec.start_timeout if "start_timeout" in spec.chosen() else _START_S
    spec = replace(spec, name=None, sweep={}, session=None, keep_warm=0, retries=0, dry_run=False, tensorboard=False)
    try:
        submission = _Trial(spec, "doctor")
        work = driver.count_gpus if spec.gpus and spec.gpu_resource.startswith("nvidia.com/") else time.time
        submission.take_function(call_payload(work, {}, is_portable=submission.backend.is_remote))
        job = submission.start()
    except TrainerError as error:
        return [Finding("a trial job cannot be submitted", str(error))]
    try:
        return [Finding("a trial job is submitted"), *_follow(job, start_s)]
    finally:
        job.delete()


def _follow(job: Job, start_s: float) -> list[Finding]:
    backend = backend_of(job.folder)

    def is_reached() -> bool:
        return job.folder.source.exists() or bool(job.state().started)

    steps = (
        (
            "its instances start",
            "its instances do not start",
            lambda: is_reached() or backend.inspect(job.folder).is_up,
        ),
        ("its stream opens", "its stream does not open", is_reached),
        ("its code starts", "its code does not start", lambda: bool(job.state().started)),
        ("it ends", "it does not end", lambda: job.state().status.is_final),
    )
    findings: list[Finding] = []
    for success, failure, has_happened in steps:
        if problem := _await(job, has_happened, _STREAM_S if has_happened is is_reached else start_s):
            return [*findings, Finding(failure, problem)]
        findings.append(Finding(success))
    try:
        result = job.result()
    except (TrainerError, OSError) as error:
        return [*findings, Finding("it gives no result", str(error))]
    seen = f": CUDA sees {result} GPU{'s' * (result != 1)}" if isinstance(result, int) else ""
    return [*findings, Finding(f"its result comes back{seen}")]


def _await(job: Job, has_happened: Callable[[], bool], limit_s: float) -> str:
    """Returns what has kept that from happening, if anything."""
    deadline, shown = time.monotonic() + limit_s, console.LiveText("status")
    while True:
        state = job.state()
        if has_happened():
            return ""
        if state.status.is_final or state.is_stuck:
            return state.reason or f"The job has ended as {state.status}."
        if time.monotonic() > deadline:
            return f"Not within {limit_s:g} s. {state.reason}".strip()
        if state.reason:
            shown.show_status(state.reason)
        time.sleep(_PAUSE_S)
