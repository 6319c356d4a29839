"""Turns what a supervisor finds in a job's folder, and the errors that it meets, into the inputs of `decide`."""

import time

from ..backends import environment
from ..backends.base import Backend
from ..errors import TrainerError
from ..jobs import diagnostics, home
from ..jobs.folder import JobFolder
from ..runtime.folder import disk
from ..runtime.folder.state import State
from ..runtime.protocol.wire import RefusedError
from ..runtime.retries import RetryPolicy
from . import releases
from .decide import Cause, Facts, OtherRelease, Trouble
from .phase import EndRequest, Phase, awaits_its_turn, phase_of


def stored_facts(
    folder: JobFolder, backend: Backend, state: State, *, has_launched: bool, has_just_started: bool
) -> Facts:
    """Read all facts but those of the connection. `has_launched` is whether this very process has launched the job."""
    spec, record, phase = folder.spec, folder.record, phase_of(folder, state)
    return Facts(
        phase=phase,
        policy=RetryPolicy(spec.retries, spec.size),
        start_timeout_s=spec.start_timeout,
        hold_s=backend.hold_s,
        shares_files=backend.layout.shares_files,
        is_adopted=record.is_adopted,
        has_storage=backend.has_storage,
        # An adopted job's time is another machine's.
        is_past_hold=not record.is_adopted and time.time() - record.created > backend.hold_s,
        has_sweep=phase is Phase.QUEUED and awaits_its_turn(folder),
        lacks_inputs=not has_launched and folder.storing.exists(),
        end_request=EndRequest.read(folder),
        restarts=folder.restarts.stat().st_size if folder.restarts.exists() else 0,
        has_been_reached=folder.source.exists(),
        is_unwatched=record.is_adopted or (folder.delivered.exists() and not has_just_started),
        other_release=_other_release(folder, backend),
    )


def _other_release(folder: JobFolder, backend: Backend) -> OtherRelease | None:
    if releases.is_ours(folder):
        return None
    return OtherRelease(
        explanation=releases.explain_job(folder, backend),
        explanation_of_loss=releases.explain_lost_instance(folder),
        results_will_come=releases.results_will_come(folder, backend),
        is_newer=releases.is_newer(folder),
        is_revived=releases.can_call(folder),
    )


def trouble_of(error: Exception) -> Trouble:
    if isinstance(error, RefusedError) or not isinstance(error, (TrainerError, OSError)):
        return Trouble(Cause.PERMANENT, diagnostics.describe_fault(error), is_fault=True)
    if disk.is_full(error):
        return Trouble(Cause.DISK_FULL, f"The disk of {home.home()} is full")
    if isinstance(error, environment.NotHereError):
        return Trouble(Cause.NOT_HERE, str(error))
    return Trouble(Cause.PERMANENT if getattr(error, "is_permanent", False) else Cause.PASSING, str(error))
