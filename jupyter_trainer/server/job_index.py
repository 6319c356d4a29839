"""The jobs in the home, as the server keeps them in view. It never unpickles anything of theirs."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

from .. import console
from ..client import warm
from ..client.comparison import Run
from ..client.job import Job
from ..errors import JobNotFoundError, TrainerError
from ..frontend import tables
from ..frontend.views import JobView
from ..jobs import home
from ..jobs.folder import JobFolder
from ..runtime.status import Status
from ..sessions import upkeep

_ROUND_S, _VIEWS, _RUNS = 2, 32, 2000
_ROUNDS_PER_SURVEY = 15
"""How many rounds pass before the backends are asked about sessions, so that a lost one's instances are freed."""


class JobIndex:
    """The server's cached summaries, views and runs of the stored jobs. It may be asked from any thread."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._ended: dict[Path, tuple[int, dict[str, Any]]] = {}
        self._view_of = lru_cache(_VIEWS)(lambda name, job_id: JobView(Job(home.exactly(name, job_id))))
        self._run_of = lru_cache(_RUNS)(lambda name, job_id: Run(Job(home.exactly(name, job_id))))
        self._lock = threading.Lock()

    def start(self) -> None:
        """Look at all jobs from a thread. A look supervises a job that nobody does, as when its kernel has died."""
        threading.Thread(target=self._look_for_ever, name="jupyter-trainer", daemon=True).start()

    def _look_for_ever(self) -> None:
        for turn in count():
            try:
                self.summaries()
                warm.remove_ended()
                if not turn % _ROUNDS_PER_SURVEY:
                    with console.collected():
                        upkeep.listing()
            except Exception:
                self._log.exception("jupyter-trainer cannot look after its jobs")
                time.sleep(60)
            time.sleep(_ROUND_S)

    def summaries(self) -> list[dict[str, Any]]:
        """Summarize all jobs, newest first. A job that cannot be read is left out; `list` says why."""
        return sorted(self._each_summary(), key=lambda each: each["created_s"], reverse=True)

    def _each_summary(self) -> Iterator[dict[str, Any]]:
        for record in (home.home() / "jobs").glob("[a-z]*/job.json"):
            with suppress(TrainerError, OSError):  # `list` says why.
                yield self._summary(JobFolder(record.parent))

    def _summary(self, folder: JobFolder) -> dict[str, Any]:
        """Summarize a job. One that has ended is read only once."""
        written = folder.status.stat().st_mtime_ns if folder.status.exists() else 0
        if (kept := self._ended.get(folder.path)) and kept[0] == written:
            return kept[1]
        summary: dict[str, Any] = {**tables.summary(Job(folder)), "created_s": folder.record.created}
        if Status(summary["status"]).is_final and written:
            self._ended[folder.path] = (written, summary)
        return summary

    def runs(self, references: list[tuple[str, str]]) -> list[Run]:
        """Find the runs of the jobs with these names and ids that still exist."""
        runs = []
        for name, job_id in references:
            with suppress(JobNotFoundError), self._lock:  # It has been deleted.
                home.exactly(name, job_id)  # This raises also for a job whose run is cached.
                runs.append(self._run_of(name, job_id))
        return runs

    def view(self, name: str, job_id: str | None = None) -> JobView:
        """Return a job's view. `job_id` tells the job from a later one that has taken its name."""
        folder = home.exactly(name, job_id)
        with self._lock:
            return self._view_of(name, folder.record.id)
