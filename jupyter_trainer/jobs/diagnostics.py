"""Our own log. What concerns a job goes to `trainer.log` in its folder, and the rest to that file in the home."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from logging.handlers import RotatingFileHandler
from pathlib import Path

from ..errors import PermanentError, TrainerError, last_line
from . import home
from .folder import JobFolder

_MOST_BYTES = 1 << 20
_FORMAT = logging.Formatter("%(asctime)s %(process)d %(levelname)s %(name)s: %(message)s")
_job: ContextVar[JobFolder | None] = ContextVar("job", default=None)
_log = logging.getLogger(__name__)


class FaultError(PermanentError):
    """Stands for an exception that no code expected, and names the log that has its traceback."""


def path() -> Path:
    """The file that records now go to."""
    folder = _job.get()
    return folder.diagnostics if folder and folder.exists else home.home() / "trainer.log"


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError, TrainerError):  # A log that cannot be written must not stop the work.
            file = RotatingFileHandler(path(), maxBytes=_MOST_BYTES, backupCount=1, encoding="utf-8")
            try:
                file.setFormatter(_FORMAT)
                if file.shouldRollover(record):
                    file.doRollover()
                print(file.format(record), file=file.stream)
            finally:
                file.close()


_package = logging.getLogger("jupyter_trainer")
_package.addHandler(_Handler())
_package.setLevel(_package.level or logging.INFO)
# A notebook's `logging.basicConfig()` would put our records among its cells' output.
_package.propagate = False


@contextmanager
def about(folder: JobFolder) -> Iterator[None]:
    """Send what this thread logs to that job's folder."""
    token = _job.set(folder)
    try:
        yield
    finally:
        _job.reset(token)


def describe_fault(error: BaseException) -> str:
    """Tell the user of an unexpected exception, whose traceback has been logged."""
    summary = f"{type(error).__name__}: {last_line(str(error))}"
    return f"jupyter-trainer or its backend has a fault ({summary}). Report it, with {path()}."


@contextmanager
def catching_faults(folder: JobFolder | None = None) -> Iterator[None]:
    """Log an exception that no code expected, and raise `FaultError` in its place."""
    token = _job.set(folder or _job.get())
    try:
        yield
    except (TrainerError, OSError):
        raise
    except Exception as error:
        home.private_folder("jobs")
        _log.exception("Unexpected error")
        raise FaultError(describe_fault(error)) from None
    finally:
        _job.reset(token)
