"""Moves the trials of a host that is lost to the other hosts of its pool."""

import logging
from contextlib import suppress
from dataclasses import replace

from filelock import BaseFileLock

from ...backends import backend_of, environment
from ...backends.capabilities import HasPlaces
from ...errors import TrainerError
from ...runtime.folder.journal import Journal
from . import sending
from .deal import Deal, all_deals, changing

_log = logging.getLogger(__name__)


def move_trials(lost: Deal) -> list[tuple[Deal, BaseFileLock | None]]:
    """Give its unfinished trials to deals on hosts that answer, if there are any. Returns those, to be watched.

    A deal that is new comes with its lock, which is held.
    """
    trials = list(lost.unfinished())
    # A host that has switched itself off is not lost. It has results, and `attach` starts it.
    if not trials or lost.spec.extra.get("power_off") or not isinstance(backend := backend_of(trials[0]), HasPlaces):
        return []
    try:
        places = [place for place in backend.places() if not _is_in(lost, place.options)]
    except TrainerError:  # No host answers, so the trouble may well be on this side.
        return []
    if not places:
        return []
    takers: list[tuple[Deal, BaseFileLock | None]] = []
    with changing():
        for deal in all_deals():
            if deal.terms.group == lost.terms.group and any(_is_in(deal, place.options) for place in places):
                takers.append((deal, None))
        if not takers:
            lanes = min(lost.terms.lanes, places[0].room or 1) if backend.spec.gpus else lost.terms.lanes
            terms = replace(lost.terms, lanes=lanes, lane_options=sending.lane_options(backend, places[0]))
            takers.append(sending.store(backend, terms, environment.recall(lost)))
        for index, (deal, _) in enumerate(takers):
            deal.take(trials[index :: len(takers)])
    _log.info("The host is lost, and %d trials have moved.", len(trials))
    for trial in (each for each in trials if not each.queued.exists()):
        with suppress(OSError), Journal(trial.journal) as journal:  # It has just been deleted.
            journal.append({"kind": "note", "text": "Its host was lost, so the trial starts again on another."})
    return takers


def _is_in(deal: Deal, place: dict[str, list[str]]) -> bool:
    """Tell whether the deal's dealer is on one of the machines of that place."""
    return all(deal.terms.lane_options[name][0] in machines for name, machines in place.items())
