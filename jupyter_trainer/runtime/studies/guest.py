"""Runs, in a rank other than 0, the trials that rank 0 deals it. `sharing.py` has the whole picture."""

import gc
import os
import pickle
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import optuna

from ...errors import TrainerError
from ..processes import unseen_thread
from ..rank import link, lone_ranks, mail

JOIN = "optuna"


@dataclass
class Call:
    """One rank's call of `optimize`. The same call in another rank has the same `key`."""

    key: str
    line: str
    rank: int
    arguments: dict[str, Any]

    @property
    def threads(self) -> int:
        return int(self.arguments["n_jobs"] if self.arguments["n_jobs"] > 0 else os.cpu_count() or 1)

    @property
    def caught(self) -> tuple[type[Exception], ...]:
        catch = self.arguments["catch"]
        return tuple(catch) if isinstance(catch, Iterable) else (catch,)

    def objective(self, trial: Any) -> Any:
        value = self.arguments["func"](trial)
        if lone_ranks.were_joined():
            raise TrainerError(
                "The objective has made a process group, although each rank runs trials of its own. "
                "To train each trial on all ranks, call init_process_group() before study.optimize()."
            )
        return value


def sendable(error: BaseException) -> BaseException:
    """Give the exception, or one with its text if another rank could not load it."""
    try:
        pickle.loads(mail.pack(error))
    except Exception:
        return RuntimeError(repr(error))
    return error


class Guest:
    def __init__(self, study: Any, call: Call) -> None:
        self._study, self._call, self._storage = study, call, study._storage
        self._errors: list[BaseException] = []
        self._own = threading.local()
        self._latest: Callable[..., Any]

    def run(self) -> bool:
        """Run trials until the search is over. Returns False at once if rank 0 does not make this call."""
        call, study = self._call, self._study
        mail.send(0, JOIN, (call.key, call.line, call.rank, call.threads))
        try:
            if not mail.box.receive(0, call.key):
                return False
        except mail.RankGoneError:
            return False
        study._storage, study._stop_flag = _Storage(self._ask_storage), False
        try:
            for index in range(1, call.threads):
                unseen_thread(self._work, f"{call.key}/{index}").start()
            self._work(f"{call.key}/0")
        finally:
            study._storage = self._storage
        error, *content = mail.box.receive(0, call.key)
        self._take_over(*content)
        if error:
            raise next(iter(self._errors), error)
        return True

    def _work(self, topic: str) -> None:
        lock = threading.Lock()

        def ask(target: str, name: str, /, *arguments: Any, **options: Any) -> Any:
            if os.getpid() != link.process:
                raise TrainerError("Use a trial in the process that runs the objective, and not in a child of that.")
            with lock:
                mail.send(0, topic, ("call", (target, name, arguments, options)))
                answer, error = mail.box.receive(0, f"{topic} answer")
            if error:
                raise error
            return answer

        self._own.ask = self._latest = ask
        self._study._thread_local.in_optimize_loop = True
        try:
            while (trial_id := mail.box.receive(0, topic)) is not None:
                outcome = self._run_trial(_Trial(self._study, trial_id, partial(ask, "trial")))
                if self._study._stop_flag:
                    ask("study", "stop")
                mail.send(0, topic, outcome)
        except (Exception, KeyboardInterrupt) as error:
            self._errors.append(error)
            mail.send(0, topic, ("error", sendable(error)))
        finally:
            self._study._thread_local.in_optimize_loop = False

    def _run_trial(self, trial: Any) -> tuple[str, Any]:
        try:
            value = self._call.objective(trial)
        except optuna.TrialPruned as error:
            return "pruned", str(error)
        except self._call.caught as error:
            return "caught", repr(error)
        finally:
            if self._call.arguments["gc_after_trial"]:
                gc.collect()
        return "value", list(map(_number, value)) if isinstance(value, Sequence) else _number(value)

    def _ask_storage(self, name: str, /, *arguments: Any, **options: Any) -> Any:
        return getattr(self._own, "ask", self._latest)("storage", name, *arguments, **options)

    def _take_over(self, trials: list[Any], user_attrs: dict[str, Any], system_attrs: dict[str, Any]) -> None:
        """Give this rank's study rank 0's trials. A database is not written twice: the cell goes on with a copy."""
        study = self._study
        if not isinstance(self._storage, optuna.storages.InMemoryStorage):
            study._storage = optuna.storages.InMemoryStorage()
            study._storage._max_study_id = study._study_id - 1  # So that the copy gets the same id.
            verbosity = optuna.logging.get_verbosity()
            optuna.logging.set_verbosity(optuna.logging.WARNING)
            study._storage.create_new_study(study.directions, study.study_name)
            optuna.logging.set_verbosity(verbosity)
        storage, own = study._storage, study._storage._studies[study._study_id]
        for trial in trials:
            if trial.number >= len(own.trials):
                storage.create_new_trial(study._study_id, trial)
            elif not own.trials[trial.number].state.is_finished():
                trial._trial_id = own.trials[trial.number]._trial_id
                own.trials[trial.number] = trial
                storage._update_cache(trial._trial_id, study._study_id)
        own.user_attrs, own.system_attrs = user_attrs, system_attrs


def _number(value: Any) -> Any:
    """Convert what Optuna would, as a tensor may be on this rank's GPU. Optuna names anything else."""
    with suppress(TypeError, ValueError):
        return float(value)
    return None if value is None else Unfit(repr(value))


@dataclass(repr=False)
class Unfit:
    """Stands for an objective's value that is no number."""

    text: str

    def __repr__(self) -> str:
        return self.text


class _Storage:
    """Stands for rank 0's storage while trials run, so that an objective sees the shared study."""

    def __init__(self, ask: Callable[..., Any]) -> None:
        self._ask = ask

    def __getattr__(self, name: str) -> Any:
        return partial(self._ask, name)


class _Trial(optuna.Trial):  # type: ignore[misc]
    """Stands for a trial that rank 0 has."""

    def __init__(self, study: Any, trial_id: int, ask: Callable[..., Any]) -> None:
        self.study, self.storage, self._trial_id, self._ask = study, study._storage, trial_id, ask

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(optuna.Trial, name):
            return super().__getattribute__(name)
        is_property = isinstance(getattr(optuna.Trial, name), property)
        return self._ask("__getattribute__", name) if is_property else partial(self._ask, name)
