"""`Sweep`: one cell, run once for each combination of some variables' values."""

import math
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from .. import console
from ..client import stopping
from ..client.job import Job
from ..client.submitting import rerun
from ..client.submitting.submission import Submission
from ..errors import JobNotFoundError, OptionError, TrainerError, did_you_mean
from ..jobs import summaries
from ..jobs.folder import JobFolder
from ..runtime.folder.layout import load
from ..runtime.folder.plan import Plan
from ..runtime.status import Status
from ..workers import waking
from . import membership, starting
from .choices import combinations

_AT_ONCE = 16
_LOWER_IS_BETTER = {"loss", "err", "error", "mse", "mae", "rmse", "nll", "perplexity", "ppl", "wer", "cer", "fid"}
_HIGHER_IS_BETTER = {"acc", "accuracy", "f1", "auc", "auroc", "precision", "recall", "score", "reward", "r2", "iou"}
_HIGHER_IS_BETTER |= {"dice", "bleu", "rouge", "rouge1", "rouge2", "psnr", "ssim", "top1", "top5"}


class Sweep:
    """A sweep, whose trials are ordinary `jobs`. Nothing in the notebook changes until one of them is pulled."""

    def __init__(self, name: str, jobs: Sequence[Job], parameters: Sequence[dict[str, Any]] = ()) -> None:
        """Without `parameters`, each trial has those that were stored, where a large value is only described."""
        self.name, self.jobs = name, list(jobs)
        self._parameters = dict(zip(jobs, parameters, strict=False))

    @staticmethod
    def named(name: str) -> "Sweep":
        """Find the latest sweep of that name, whichever process has started it."""
        from .finding import find_sweep  # It makes a `Sweep`.

        if not (sweep := find_sweep(name)):
            raise JobNotFoundError(f'There is no sweep "{name}". {console.command("list")} shows the trials of all.')
        return sweep

    def __repr__(self) -> str:
        return f"<Sweep {self.name}: {self.counts()}>"

    def counts(self) -> str:
        """Say how many trials have each status, as in "2 Running, 10 Complete"."""
        statuses = [job.status for job in self._existing()]
        return ", ".join(f"{statuses.count(each)} {each}" for each in Status if each in statuses) or "deleted"

    def _existing(self) -> list[Job]:
        return [job for job in self.jobs if job.folder.exists]

    @property
    def has_ended(self) -> bool:
        return all(job.status.is_final for job in self._existing())

    def wait(self, timeout: float | None = None) -> None:
        """Wait for all trials to end, in whatever way. Raises `TimeoutError` after `timeout` seconds."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        for job in self._existing():
            if not job.folder.dealer.exists():  # It has no watcher to see to its supervisor.
                job.state()
        # Once the last has ended, few others need more than one look.
        for job in reversed(self.jobs):
            try:
                job.wait(None if timeout is None else max(0, deadline - time.monotonic()))
            except JobNotFoundError:
                continue
            except TimeoutError:
                raise TimeoutError(f"Sweep {self.name} still runs after {timeout:g} s.") from None

    def stop(self) -> None:
        """Stop all trials. Those that wait go first, so that none starts in the place of another."""
        self._end_all(Job.stop)

    def delete(self, *, here_only: bool = False) -> None:
        """Kill the trials that run, and remove all that is kept of the sweep; with `here_only`, just its folders."""
        if not here_only:
            self._end_all(Job.kill)
        ours = {member.id for job in self._existing() if (member := membership.of(job.folder))}
        for member, folder in membership.trials_near(self.name):
            if member.id in ours:
                Job(folder).delete(here_only=here_only)

    def _end_all(self, end: Callable[[Job], None]) -> None:
        unfinished = [job for job in self._existing() if not job.folder.state().status.is_final]
        for job in unfinished[-1:]:
            waking.log_in(job.folder)
            job.state()  # This starts a dealer again that has left.
        stopping.withdraw([job.folder for job in unfinished])
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            for are_running in (False, True):
                list(threads.map(end, [job for job in unfinished if (job.status is Status.RUNNING) == are_running]))

    def rerun(self, **options: Any) -> "Sweep":
        """Run the trials that are not Complete again, in their places. `options` replace their own, as `gpus=2`."""
        return self.rerun_with(rerun.checked(options))

    def rerun_with(self, options: dict[str, Any]) -> "Sweep":
        """Do as `rerun` does, with options that have been checked."""
        if "name" in options:
            raise OptionError(f"The trials of a rerun stay in sweep {self.name}, so it takes no --name.")
        if not self.has_ended:
            ways = f"{console.command(f'wait {self.name}')} or {console.command(f'stop {self.name}')}"
            raise TrainerError(f"Sweep {self.name} has not ended. First {ways}.")
        earlier = [job for job in self._existing() if job.status is not Status.COMPLETE]
        if not earlier:
            console.note(f"All trials of sweep {self.name} are Complete, so none is run again.")
            return self
        starter = rerun.Rerun(earlier[0].folder, options, is_of_sweep=True)
        later = dict(zip(earlier, starting.start(starter, [_again(job.folder) for job in earlier]), strict=True))
        self._parameters = {later.get(job, job): given for job, given in self._parameters.items()}
        self.jobs = [later.get(job, job) for job in self.jobs]
        return self

    def _row(self, job: Job) -> dict[str, Any]:
        if job in self._parameters:
            return _row(job, self._parameters[job])
        stored = (summaries.inputs_of(job.folder) or summaries.InputSummary()).params
        swept = job.folder.spec.sweep
        return _row(job, {key: value for key, value in stored.items() if re.split(r"[.\[]", key)[0] in swept})

    def table(self) -> list[dict[str, Any]]:
        """For each trial: `name`, its parameters, `status`, rank 0's last metrics, and its results that are scalars."""
        return [self._row(job) for job in self._existing()]

    def best(self, name: str, mode: str | None = None) -> Job:
        """Find the best complete trial, by a metric or a result. Without a `mode`, the name decides the direction."""
        if mode not in ("min", "max", None):
            raise OptionError(f'mode must be "min" or "max", not {mode!r}.')
        rows = {job: self._row(job) for job in self._existing() if job.status is Status.COMPLETE}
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


def start(submission: Submission, choices: dict[str, list[Any]]) -> Sweep:
    """Send a cell's trials. If that fails or is interrupted, nothing of the sweep is left."""
    assert submission.payload
    sweep, picks = membership.new(submission.name, is_fresh=submission.has_fresh_name), combinations(choices)
    trials = [
        starting.Trial(replace(sweep, number=number), pick, submission.payload.summary(pick))
        for number, pick in enumerate(picks, 1)
    ]
    parameters = [{name: choices[name][index] for name, index in pick.items()} for pick in picks]
    return Sweep(sweep.name, starting.start(submission, trials), parameters)


def _again(trial: JobFolder) -> starting.Trial:
    member = membership.of(trial)
    assert member
    return starting.Trial(member, load(trial.plan, Plan).trial, summaries.inputs_of(trial))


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
