"""What another release has started. A worker serves only its own release, but reads what an earlier one has stored.

So such a worker is left alone while it runs. Once it has ended, a backend's `revive` starts one of this release on its
folder.
"""

import re
from contextlib import suppress

from .. import console
from ..backends import Backend
from ..errors import PermanentError
from ..jobs.folder import JobFolder
from ..jobs.sessions import SessionFolder
from ..version import __version__

_UNNUMBERED = "0.1.0"
"""The release of a record that names none."""


def is_ours(folder: JobFolder) -> bool:
    return folder.record.release == __version__


def is_newer(folder: JobFolder) -> bool:
    """Whether a later release has started it, which may store things that this one would leave behind."""
    theirs, ours = ([*map(int, re.findall(r"\d+", each))] for each in (folder.record.release, __version__))
    return theirs > ours


def can_call(folder: JobFolder) -> bool:
    """Whether this release has started its worker, at first or later to hand over what was left."""
    with suppress(FileNotFoundError):  # It has not been revived.
        return is_ours(folder) or folder.reopened.read_text() == __version__
    return False


def note_revived(*folders: JobFolder) -> None:
    for folder in folders:
        if not is_ours(folder):
            folder.reopened.write_text(__version__)


def starter_of(folder: JobFolder) -> str:
    """Name the release that has started it, as the subject of a sentence."""
    age = "A newer" if is_newer(folder) else "An earlier"
    return f"{age} release of jupyter-trainer ({folder.record.release or _UNNUMBERED})"


def results_will_come(folder: JobFolder, backend: Backend) -> bool:
    """Whether this release gets the job's results without any help from the other."""
    return backend.layout.shares_files or (backend.has_storage and not is_newer(folder))


def explain_job(folder: JobFolder, backend: Backend) -> str:
    """Say who has started the job, and how to get its results."""
    if backend.layout.shares_files:
        way = "It can be followed from here, and its results arrive as usual."
    elif results_will_come(folder, backend):
        way = "Its output and results come here once it has ended."
    else:
        way = f"Only that release can fetch its results: {_with_that_release(f'attach {folder.name}')}."
    return f"{starter_of(folder)} started this job, and it is left as it is. {way}"


def explain_lost_instance(folder: JobFolder) -> str:
    return (
        f"{starter_of(folder)} started this job, which has lost an instance. Only that release can try it again: "
        f"{_with_that_release(f'attach {folder.name}')}."
    )


def refusal_to_stop(folder: JobFolder) -> PermanentError:
    session = folder.spec.session
    removal = console.command(f"end {session} --discard" if session else f"delete {folder.name}")
    return PermanentError(
        f"{starter_of(folder)} started job {folder.name}, and only that release can stop it: "
        f"{_with_that_release(f'stop {folder.name}')}. {removal} ends it from here, without its results."
    )


def refusal_to_call(worker: JobFolder) -> PermanentError:
    if not isinstance(worker, SessionFolder):
        return PermanentError(f"{starter_of(worker)} started this job, and only that release can talk to it.")
    saves = not is_newer(worker) and worker.plan_of_hosts.can_save
    return PermanentError(
        f"{starter_of(worker)} started session {worker.title}, and it is left as it is. To have its values here, "
        f"{'wait until it has been idle and saved them, or ' if saves else ''}"
        f"{_with_that_release(f'end {worker.title}')}. "
        f"{console.command(f'end {worker.title} --discard')} gives them up."
    )


def _with_that_release(words: str) -> str:
    return f"install it in another environment, and run `jupyter trainer {words}` there"
