"""`Sweep`: one cell, run once for each combination of some variables' values."""

import math
import re
import time
from collections.abc import Sequence
from typing import Any

from .. import console
from ..client.job import Job
from ..errors import OptionError, TrainerError, did_you_mean
from ..jobs import summaries
from ..runtime.status import Status

_POLL_S = 0.05
_LOWER_IS_BETTER = {"loss", "err", "error", "mse", "mae", "rmse", "nll", "perplexity", "ppl", "wer", "cer", "fid"}
_HIGHER_IS_BETTER = {"acc", "accuracy", "f1", "auc", "auroc", "precision", "recall", "score", "reward", "r2", "iou"}
_HIGHER_IS_BETTER |= {"dice", "bleu", "rouge", "rouge1", "rouge2", "psnr", "ssim", "top1", "top5"}


class Sweep:
    """A sweep, whose trials are ordinary `jobs`. Nothing in the notebook changes until one of them is pulled."""

    def __init__(self, name: str, jobs: Sequence[Job], parameters: Sequence[dict[str, Any]]) -> None:
        self.name, self.jobs = name, list(jobs)
        self._parameters = dict(zip(jobs, parameters, strict=True))

    def __repr__(self) -> str:
        statuses = [job.status for job in self._existing()]
        counts = ", ".join(f"{statuses.count(status)} {status}" for status in Status if status in statuses)
        return f"<Sweep {self.name}: {counts or 'deleted'}>"

    def _existing(self) -> list[Job]:
        return [job for job in self.jobs if job.folder.exists]

    @property
    def has_ended(self) -> bool:
        return all(job.status.is_final for job in self._existing())

    def wait(self, timeout: float | None = None) -> None:
        """Wait for all trials to end, in whatever way. Raises `TimeoutError` after `timeout` seconds."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while not self.has_ended:
            if time.monotonic() >= deadline:
                raise TimeoutError(f"Sweep {self.name} still runs after {timeout:g} s.")
            time.sleep(_POLL_S)

    def stop(self) -> None:
        """Stop all trials. Those that wait go first, so that none starts in the place of another."""
        for job in sorted(self._existing(), key=lambda job: not job.folder.queued.exists()):
            job.stop()

    def table(self) -> list[dict[str, Any]]:
        """For each trial: `name`, its parameters, `status`, rank 0's last metrics, and its results that are scalars."""
        return [_row(job, self._parameters[job]) for job in self._existing()]

    def best(self, name: str, mode: str | None = None) -> Job:
        """Find the best complete trial, by a metric or a result. Without a `mode`, the name decides the direction."""
        if mode not in ("min", "max", None):
            raise OptionError(f'mode must be "min" or "max", not {mode!r}.')
        rows = {job: _row(job, self._parameters[job]) for job in self._existing() if job.status is Status.COMPLETE}
        if not rows:
            raise TrainerError(f"No trial of sweep {self.name} is complete. Call wait(), or see table().")
        scores = {job: row[name] for job, row in rows.items() if _is_number(row.get(name))}
        if not scores:
            known = sorted({key for row in rows.values() for key, value in row.items() if _is_number(value)})
            advice = did_you_mean(name, known) or f" They have: {', '.join(known) or 'none'}."
            raise OptionError(f'No complete trial has a number called "{name}".{advice}')
        if not (mode := mode or mode_for(name)):
            console.note(f'The lowest {name} is taken as the best. For the highest, give mode="max".')
        return (max if mode == "max" else min)(scores, key=scores.__getitem__)


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and value == value


def mode_for(name: str) -> str | None:
    """Whether the best of a number with that name is the "min" or the "max", if the name says."""
    words = set(re.findall(r"[a-z]+[0-9]*", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))
    return "min" if words & _LOWER_IS_BETTER else "max" if words & _HIGHER_IS_BETTER else None


def _row(job: Job, parameters: dict[str, Any]) -> dict[str, Any]:
    status = job.status
    metrics, results = summaries.last_metrics(job.folder), summaries.results_of(job.folder)
    given = {f"{key}_" if key in ("name", "status") else key: value for key, value in parameters.items()}
    head = {"name": job.name, **given, "status": status}
    return head | {key: value for key, value in (metrics | results | metrics).items() if key not in head}
