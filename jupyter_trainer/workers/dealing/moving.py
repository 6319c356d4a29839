"""Moves the trials of a host that is lost to the other hosts of its pool."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from filelock import BaseFileLock

from ...backends import Backend, backend_of, environment
from ...backends.capabilities import HasPlaces, Place
from ...errors import TrainerError
from ...jobs.folder import JobFolder
from ...runtime.folder.journal import Journal
from ...runtime.sweep import requests
from . import sending
from .deal import Deal, all_deals, changing

_log = logging.getLogger(__name__)


def move_trials(
    lost: Deal, give_up: Callable[[list[JobFolder]], list[JobFolder]]
) -> list[tuple[Deal, BaseFileLock | None]]:
    """Give trials to deals on other hosts, if any answers. Returns those, to be watched; a new one with its lock.

    `give_up` is called with the deal's unfinished trials, and returns those that are to move.
    """
    trials = list(lost.unfinished())
    # A host that has switched itself off is not lost. It has results, and `attach` starts it.
    if not trials or lost.spec.extra.get("power_off"):
        return []
    backend = backend_of(trials[0])
    others = [deal for deal in all_deals() if deal.terms.group == lost.terms.group and deal.path != lost.path]
    others = list(filter(_has_lanes, others))
    place = None if others else _other_place(backend, lost)
    with changing():
        takers: list[tuple[Deal, BaseFileLock | None]] = [(deal, None) for deal in others if _is_open(deal)]
        if place:
            lanes = min(lost.terms.lanes, place.room) if backend.spec.gpus else lost.terms.lanes
            terms = replace(lost.terms, lanes=lanes, lane_options=sending.lane_options(backend, place))
            takers.append(sending.store(backend, terms, environment.recall(lost)))
        trials = give_up(trials) if takers else []
        for index, (deal, _) in enumerate(takers):
            _log.info("Trials move to %s.", deal.name)
            deal.take(trials[index :: len(takers)])
    for trial in (each for each in trials if not each.queued.exists()):
        with suppress(OSError), Journal(trial.journal) as journal:  # It has just been deleted.
            journal.append({"kind": "note", "text": "Its host was lost, so the trial starts again on another."})
    return takers


def _has_lanes(deal: Deal) -> bool:
    with suppress(OSError, TrainerError):  # It has ended, or is lost too.
        return bool(deal.ask(requests.GetProgress())["lanes"])
    return False


def _is_open(deal: Deal) -> bool:
    return deal.exists and not deal.closed.exists()


def _other_place(backend: Backend, lost: Deal) -> Place | None:
    """Find other machines that answer and have room. If none does, the trouble may well be on this side."""
    with suppress(TrainerError):  # None answers.
        for place in backend.places() if isinstance(backend, HasPlaces) else ():
            is_same = all(set(lost.terms.lane_options[name]) == set(each) for name, each in place.options.items())
            if place.room and not is_same:
                return place
    return None
