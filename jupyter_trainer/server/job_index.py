"""The jobs in the home, as the server keeps them in view. It never unpickles anything of theirs."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from pathlib import Path

from .. import console
from ..client import warm
from ..client.comparison import Run
from ..client.job import Job
from ..client.registry import is_a_fetch
from ..errors import JobNotFoundError, TrainerError
from ..frontend import views
from ..frontend.views import JobView
from ..jobs import home, summaries
from ..jobs.code import Code
from ..jobs.folder import JobFolder
from ..jobs.json_types import RunValues, Summary
from ..runtime.protocol import event_files
from ..sessions import upkeep

_ROUND_S, _VIEWS, _RUNS = 2, 32, 2000
_ROUNDS_PER_SURVEY = 15
"""How many rounds pass before the backends are asked about sessions, so that a lost one's instances are freed."""


@dataclass
class _Ended:
    """What has been read of a job that has ended. It holds while its status file is the one `written` then."""

    written: int
    summary: Summary
    values: RunValues | None = None


class JobIndex:
    """The server's cached summaries, views and runs of the stored jobs. It may be asked from any thread."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._ended: dict[str, _Ended] = {}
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

    def summaries(self) -> list[Summary]:
        """Summarize all jobs, newest first. A job that cannot be read is left out; `list` says why."""
        return sorted(self._each_summary(), key=lambda each: each["created_s"], reverse=True)

    def _each_summary(self) -> Iterator[Summary]:
        jobs, names = home.home() / "jobs", set()
        with suppress(OSError):  # No job has been stored yet.
            names = {name for name in os.listdir(jobs) if "a" <= name[0] <= "z"}
        for name in self._ended.copy().keys() - names:
            self._ended.pop(name, None)
        for name in names:
            with suppress(TrainerError, OSError):  # `list` says why, unless it is not yet a job.
                if summary := self._summary(jobs, name):
                    yield summary

    def _summary(self, jobs: Path, name: str) -> Summary | None:
        """Summarize a job. One that has ended is read only once, and then costs one `stat`."""
        written = 0
        with suppress(FileNotFoundError):  # Its worker has yet to begin.
            written = os.stat(f"{jobs}/{name}/status.json").st_mtime_ns
        if (kept := self._ended.get(name)) and kept.written == written:
            return kept.summary
        job = Job(JobFolder(jobs / name))
        summary = views.summary(job, job.state())
        if is_a_fetch(job.folder):
            return None
        if summary["status"].is_final and written:
            self._ended[name] = _Ended(written, summary)
        return summary

    def values(self, references: list[tuple[str, str]]) -> list[RunValues]:
        """Return the inputs, metrics and results of the jobs with these names and ids, for the table of runs."""
        found = []
        for name, job_id in references:
            kept = self._ended.get(name)
            with suppress(TrainerError, OSError, ValueError):  # It is deleted or damaged, and the others still count.
                if not kept or kept.summary["id"] != job_id:
                    found.append(self._values(name, job_id))
                else:
                    kept.values = kept.values or self._values(name, job_id)
                    found.append(kept.values)
        return found

    def _values(self, name: str, job_id: str) -> RunValues:
        folder = home.exactly(name, job_id)
        # First, so that a final status never comes with less than the last metrics.
        status, inputs = Job(folder).status, summaries.inputs_of(folder)
        if not event_files.sizes(folder.logdir):
            metrics = summaries.last_metrics(folder)
        else:  # A run reads those too. Its curves are worth keeping only while there is more to come.
            metrics = (Run(Job(folder)) if status.is_final else self._run_of(name, job_id)).metrics()
        return {
            "name": name,
            "id": job_id,
            "status": status,
            "code": Code.of(folder, inputs).fingerprint,
            "params": summaries.for_json(inputs.params if inputs else {}),
            "metrics": summaries.for_json(metrics),
            "results": summaries.for_json(summaries.results_of(folder)),
        }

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
