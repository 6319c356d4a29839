"""Runs, in rank 0, one search that other ranks may join. `sharing.py` has the whole picture."""

import math
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import optuna
from optuna.progress_bar import _ProgressBar
from optuna.study._optimize import _optimize_sequential

from ..processes import unseen_thread
from ..rank import link, mail
from .guest import Call, sendable

_INTERRUPT_S = 0.5
"""How long the other ranks get to end their trials after an interrupt."""


class FailedInAnotherRank(Exception):
    """An objective has raised one of the exceptions that `optimize` was told to catch."""


class Search:
    def __init__(self, study: Any, call: Call) -> None:
        self._study, self.call, self._box, options = study, call, mail.box, call.arguments
        self._left = math.inf if options["n_trials"] is None else options["n_trials"]
        self._began, self._timeout_s = time.monotonic(), math.inf if options["timeout"] is None else options["timeout"]
        self._bar = _ProgressBar(options["show_progress_bar"], options["n_trials"], options["timeout"])
        self._callbacks = [self._report, *(options["callbacks"] or ())]
        self._changed, self._running, self._errors = threading.Condition(), 0, list[BaseException]()
        self._guests: list[tuple[int, str]] = []
        self._unreported: list[dict[str, Any]] = []
        self._ended = 0
        self.is_over = False
        study._stop_flag = False

    def run(self) -> None:
        """Run trials here too, wait for those of the other ranks, and raise the first error of any."""
        try:
            for _ in range(1, self.call.threads):
                unseen_thread(self._work, self.call.objective).start()
            self._work(self.call.objective)
            if not any(isinstance(error, KeyboardInterrupt) for error in self._errors):
                self._wait(None)
        except KeyboardInterrupt as error:
            self._errors.append(error)
        finally:
            self._end()
        if self._errors:
            raise self._errors[0]

    def _wait(self, seconds: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._running, seconds)

    def _end(self) -> None:
        """Have the trials that still run fail, so that the study has none that runs for ever."""
        self._left = 0
        if not self._wait(_INTERRUPT_S):
            for rank, topic in self._guests:
                self._box.put(rank, topic, mail.pack(("error", KeyboardInterrupt())))
            self._wait(_INTERRUPT_S)
        self._bar.close()
        with self._changed:
            self.is_over = True
            self._changed.notify_all()

    def serve(self, rank: int, threads: int) -> None:
        """Deal trials to another rank's threads, and give it the study once the search is over."""
        for topic in (f"{self.call.key}/{index}" for index in range(threads)):
            self._guests.append((rank, topic))
            unseen_thread(self._deal, rank, topic).start()
        with self._changed:
            self._send_reports()
            self._changed.wait_for(lambda: self.is_over)
        study, error = self._study, sendable(self._errors[0]) if self._errors else None
        system_attrs = study._storage.get_study_system_attrs(study._study_id)
        mail.send(rank, self.call.key, (error, study.get_trials(deepcopy=False), study.user_attrs, system_attrs))

    def _deal(self, rank: int, topic: str) -> None:
        self._work(partial(self._run_there, rank, topic))
        mail.send(rank, topic, None)

    def _work(self, objective: Callable[[Any], Any]) -> None:
        study, catch = self._study, (*self.call.caught, FailedInAnotherRank)
        collects = self.call.arguments["gc_after_trial"]
        while self._take_turn():
            try:
                _optimize_sequential(study, objective, 1, None, catch, self._callbacks, collects, False, None, None)
                self._bar.update(time.monotonic() - self._began, study)
            except BaseException as error:
                self._errors.append(error)
            finally:
                study._thread_local.in_optimize_loop = False
                with self._changed:
                    self._running -= 1
                    self._changed.notify_all()

    def _take_turn(self) -> bool:
        with self._changed:
            is_late = time.monotonic() - self._began >= self._timeout_s
            if self._left <= 0 or is_late or self._errors or self._study._stop_flag:
                return False
            self._left, self._running = self._left - 1, self._running + 1
            return True

    def _run_there(self, rank: int, topic: str, trial: Any) -> Any:
        """Be the objective for a trial that another rank runs."""
        targets = {"trial": trial, "study": self._study, "storage": self._study._storage}
        mail.send(rank, topic, trial._trial_id)
        while (letter := self._box.receive(rank, topic))[0] == "call":
            target, name, arguments, options = letter[1]
            try:
                mail.send(rank, f"{topic} answer", (getattr(targets[target], name)(*arguments, **options), None))
            except Exception as error:
                mail.send(rank, f"{topic} answer", (None, sendable(error)))
        kind, content = letter
        if kind == "value":
            return content
        raise content if kind == "error" else (optuna.TrialPruned if kind == "pruned" else FailedInAnotherRank)(content)

    def _report(self, study: Any, trial: Any) -> None:
        """Record an ended trial as metrics, which the card draws."""
        values = {"trial": trial.number}
        if trial.state == optuna.trial.TrialState.COMPLETE:
            numbered = [f"value_{index}" for index in range(len(trial.values))]
            names = study.metric_names or (numbered if trial.values[1:] else ["value"])
            values |= dict(zip(names, trial.values, strict=True))
            if not trial.values[1:]:
                values[f"best_{names[0]}"] = study._storage.get_best_trial(study._study_id).value
        with self._changed:
            self._unreported.append({"kind": "metrics", "step": self._ended, "values": values})
            self._ended += 1
            self._send_reports()

    def _send_reports(self) -> None:
        """Send them once another rank has joined. Until then, this may be a search of rank 0 alone."""
        while self._guests and self._unreported:
            link.tell(self._unreported.pop(0), in_order=False)
