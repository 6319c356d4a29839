"""What a submitter does while the supervisor's thread launches its job. Call these with interrupts held."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress

from ... import console, interrupts
from ...backends import asking
from ...errors import TrainerError
from ...jobs import home
from ...jobs.folder import JobFolder
from ...runtime.folder import disk
from ...runtime.folder.journal import JournalReader
from ...runtime.status import Status
from ...workers import supervision
from ...workers.phase import EndRequest
from ...workers.supervisor import NOT_REMOVED
from ..job import Job


@contextmanager
def discarding_on_error(folder: JobFolder, launched: Future[None]) -> Iterator[None]:
    """If the block fails or is interrupted, leave nothing of the job. Another interrupt cuts that short."""
    try:
        yield
    except BaseException:
        asking.leave()
        supervision.request_end(folder, EndRequest(Status.STOPPED, "Its inputs could not all be stored"))
        if not interrupts.error_of(launched):
            interrupts.allowed(Job(folder).wait)
        notes = (record["text"] for record in JournalReader(folder.journal).read() if record["kind"] == "note")
        if warning := next((text for text in notes if text.startswith(NOT_REMOVED)), None):
            console.warn(warning)
        # The folder says where any instances are that remain.
        disk.remove_tree(folder.data) if warning else home.discard(folder)
        raise


def ending_if_interrupted(folder: JobFolder, wait: Callable[[], None]) -> None:
    """After an interrupt, wait for the job to have ended. A second one leaves that to its supervisor."""
    try:
        interrupts.allowed(wait)
    except KeyboardInterrupt:
        with suppress(TrainerError):  # Its launch has failed anyway. The interrupt is the news.
            supervision.request_end(folder, EndRequest(Status.STOPPED, "Interrupted"))
            interrupts.allowed(wait)
            interrupts.allowed(Job(folder).wait)
        raise


def wait_for_upload(job: Job) -> None:
    """Wait until the job has its payload, as a script or a shell command may end at once."""
    shown, began = console.LiveText("status"), time.monotonic()
    while not (state := job.awaited_state(began)).status.is_final and not job.folder.delivered.exists():
        shown.show_status(state.reason)
        time.sleep(0.05)
