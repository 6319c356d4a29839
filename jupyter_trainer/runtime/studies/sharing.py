"""Makes one Optuna study of the calls that several ranks make to `study.optimize`. Checked with Optuna 5.1.

Rank 0 has the study, with its sampler, pruner and callbacks, and a thread for each other rank that runs Optuna's own
loop. That thread's objective has the other rank run the real one, and answers its calls to the trial. So a seeded
sampler deals each trial once, and the study comes back as any of rank 0's variables does.
"""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from inspect import currentframe, signature
from typing import Any

import optuna

from ..processes import unseen_thread
from ..rank import link, lone_ranks, mail
from ..variables.ledger import Ledger
from .guest import JOIN, Call, Guest
from .host import Search

_MAKE_GROUPS = {
    *("init_process_group", "init_device_mesh", "TorchDistributedTrial"),
    *("Accelerator", "PartialState", "TrainingArguments", "Seq2SeqTrainingArguments"),
}
"""Code with these words makes a process group, perhaps only inside its objective."""


class Studies:
    """Shares the notebook's studies for one cell. `words` are those of its code."""

    def __init__(self, inputs: Ledger, words: set[str]) -> None:
        self._numbers = {id(obj): number for number, obj in inputs.objects.items() if isinstance(obj, optuna.Study)}
        self._makes_group = not _MAKE_GROUPS.isdisjoint(words)
        self._calls: Counter[int] = Counter()
        self._searches: dict[str, Search] = {}
        self._storages: list[tuple[Any, Any]] = []
        self._changed, self._is_closed, self._box = threading.Condition(), False, mail.box
        self._reception = unseen_thread(self._admit_all)

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Share them while the cell's code runs."""
        original = optuna.Study.optimize

        @wraps(original)
        def optimize(*arguments: Any, **options: Any) -> None:
            given = signature(original).bind(*arguments, **options)
            given.apply_defaults()
            caller: Any = currentframe()
            if not self._optimize(given.arguments, f"{caller.f_back.f_code.co_name}:{caller.f_back.f_lineno}"):
                original(*arguments, **options)

        if self._numbers and not self._makes_group:
            optuna.Study.optimize = optimize
            if link.rank == 0:
                self._reception.start()
        try:
            yield
        finally:
            optuna.Study.optimize = original
            for study, storage in reversed(self._storages):
                study._storage = storage
            with self._changed:
                self._is_closed = True
                self._changed.notify_all()

    def wait_for_guests(self) -> None:
        """In rank 0, stay for ranks that come to a search after its end, or they would run it again."""
        if self._searches:
            self._reception.join()

    def _optimize(self, arguments: dict[str, Any], line: str) -> bool:
        """Take part in a search. Returns False if this call is the rank's own business."""
        study = arguments.pop("self")
        number = self._numbers.get(id(study))
        if number is None or study._thread_local.in_optimize_loop or lone_ranks.were_joined():
            return False
        self._calls[number] += 1
        call = Call(f"{number}.{self._calls[number]}", line, link.rank, arguments)
        if link.rank:
            self._storages.append((study, study._storage))
            return Guest(study, call).run()
        search = Search(study, call)
        with self._changed:
            self._searches[call.key] = search
            self._changed.notify_all()
        search.run()
        return True

    def _admit_all(self) -> None:
        with suppress(mail.RankGoneError):  # All other ranks have ended.
            while True:
                unseen_thread(self._admit, *self._box.receive(None, JOIN)).start()

    def _admit(self, key: str, line: str, rank: int, threads: int) -> None:
        """Wait until rank 0 makes the same call, has another study at that line, or has come to the cell's end."""

        def is_known() -> bool:
            has_another = any(each.call.line == line and not each.is_over for each in self._searches.values())
            return key in self._searches or has_another or self._is_closed

        with self._changed:
            self._changed.wait_for(is_known)
        mail.send(rank, key, key in self._searches)
        if key in self._searches:
            self._searches[key].serve(rank, threads)
