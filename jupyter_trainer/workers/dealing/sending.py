"""Makes the deals for some trials, and starts their dealers and lanes."""

import logging
import os
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from filelock import BaseFileLock

from ... import console
from ...backends import Backend, backend_of, environment
from ...backends.capabilities import HasPlaces, Introduces, Place
from ...backends.resuming import resuming
from ...errors import PermanentError, TrainerError
from ...jobs import home
from ...jobs.diagnostics import catching_faults
from ...jobs.folder import JobFolder
from ...runtime.folder.layout import from_fields, load, save
from ...runtime.folder.plan import Plan, Remote
from ...runtime.protocol import messages, sync, transfer
from ...runtime.sweep import requests
from .. import connections, side_workers
from .deal import Deal, Terms, changing, remove_lane, trials_request

CANNOT_REACH = "its instances cannot reach each other"
NO_ROOM = "one trial fills the quota"
_ADMISSION_S = 2
_MOST_QUEUED_LANES = _MOST_REPLACEMENTS = 100
_IN_A_QUEUE_S = 7 * 86400
"""How long a dealer waits for lanes that a cluster has no room for."""
_NOT_FOR_LANES = ("name", "timeout", "retries", "keep_warm")
_log = logging.getLogger(__name__)


class NoDealerError(TrainerError):
    """A dealer cannot be started here, or its lanes cannot reach it."""


def shares(backend: Backend, count: int) -> list[tuple[Place, int]]:
    """Choose where that many trials are to run, and with how many lanes in each place."""
    spec, layout = backend.spec, backend.layout
    if isinstance(backend, HasPlaces):
        places = backend.places()
    elif layout.has_queue:
        places = [Place({}, _MOST_QUEUED_LANES)]
    else:
        is_alone = spec.gpus and not layout.picks_free_gpus
        places = [Place({}, 1 if is_alone else max(1, (os.cpu_count() or 1) // spec.world_size))]
    places = [place for place in places if place.room] or places[:1]
    lanes = [0] * len(places)
    for _ in range(min(count, spec.max_parallel or sum(place.room for place in places) or 1)):
        lanes[min(range(len(places)), key=lambda index: lanes[index] / max(places[index].room, 1))] += 1
    return [(place, number) for place, number in zip(places, lanes, strict=True) if number]


def store(backend: Backend, terms: Terms, variables: dict[str, str]) -> tuple[Deal, BaseFileLock]:
    """Store a deal without trials. Returns it with its lock, which is held. `backend` is that of the trials."""
    spec, layout = backend.spec, backend.layout
    plan = Plan("", is_pool=True, is_dealer=True, store_bytes=spec.store_size)
    plan.start_timeout_s = _IN_A_QUEUE_S if layout.has_queue else spec.start_timeout
    if backend.is_remote:
        hold_s = layout.longest_hold_s if spec.hold is None else spec.hold
        plan.remote = asdict(Remote(hold_s=0 if backend.has_storage else hold_s))
    options = side_workers.options_beside(terms.lane_options, "storage", "env", "sweep")
    with changing():
        deal = Deal(home.private_folder("dealers") / home.fresh_name(f"{terms.sweep[:30]}-dealer"))
        deal.path.mkdir(mode=0o700)
        (lock := deal.lock()).acquire()
        save(deal.terms_file, terms)
        side_workers.store(deal, plan, options, backend.notebook_folder, secrets.token_hex(32))
    environment.remember(deal, backend_of(deal), variables)
    return deal, lock


def lane_options(backend: Backend, place: Place) -> dict[str, Any]:
    spec = backend.spec
    options = {name: value for name, value in spec.chosen().items() if name not in _NOT_FOR_LANES}
    # A cluster then replaces a lane that is lost, with no notebook there.
    is_replaced = backend.layout.has_queue and "retries" in backend.honours and spec.size == 1
    return options | place.options | {"hold": 0} | ({"retries": _MOST_REPLACEMENTS} if is_replaced else {})


def start_dealer(deal: Deal) -> None:
    """Have the backend start it, without waiting. Raises `NoDealerError` if that is refused."""
    backend, variables = backend_of(deal), environment.recall(deal)
    with catching_faults(deal):
        try:
            backend.start(deal, variables if backend.layout.inherits_environment else {})
        except TrainerError as error:
            raise NoDealerError(str(error)) from None


def send(deal: Deal) -> None:
    """Give a dealer that has been started its trials and lanes. From then on, it needs no notebook."""

    def pause(seconds: float) -> None:
        if deal.end_request.exists():
            raise PermanentError("The sweep was interrupted.")
        time.sleep(seconds)

    shown = console.LiveText("status")
    try:
        try:
            side_workers.await_start(deal, pause, shown.show_status)
        except TrainerError as error:
            raise NoDealerError(str(error)) from None
        trials = list(deal.unfinished())
        if trials:
            pause(0)
            first = start_lane(deal, trials[0])  # Before the upload, as it may not be able to have its packages.
            if backend_of(deal).is_remote:
                _send_payload(deal, trials[0], pause, shown)
                _await_lane(deal, first, pause)
            tell_of(deal, trials)
            for _ in trials[1 : deal.terms.lanes]:
                pause(0)
                if not _start_further_lane(deal, trials[0]):
                    break
        deal.sent.touch()
    finally:
        shown.show("")


def tell_of(deal: Deal, trials: list[JobFolder]) -> None:
    """Give the dealer those of the trials that it does not know yet."""
    if trials := [trial for trial in trials if not trial.end_request.exists()]:
        deal.ask(trials_request(trials, is_remote=backend_of(deal).is_remote), trials[0].plan.read_bytes())


def _send_payload(deal: Deal, trial: JobFolder, pause: Callable[[float], None], shown: console.LiveText) -> None:
    meter = console.Transfer()

    def show(done: int, total: int) -> None:
        pause(0)
        if total and meter.is_due(done, total):
            shown.show_status(meter.text("Sending", done, total))

    def attempt(progress: sync.Progress) -> int:
        with connections.call(deal) as dealer:
            dealer.send(messages.Put().encode())
            return transfer.send(dealer, trial.path, progress, only=trial.payload_names())

    trial.write_record(replace(trial.record, bytes_sent=resuming(attempt, show)))


def start_lane(deal: Deal, trial: JobFolder) -> JobFolder:
    """Start a lane for trials like that one. If that fails, nothing of it is left."""
    lane = JobFolder(deal.path / "lanes" / home.fresh_name(f"{deal.terms.sweep[:30]}-lane"))
    address, lane_id = from_fields(deal.ask(requests.GetAddress()), requests.Address), secrets.token_hex(8)
    plan = replace(load(trial.plan, Plan), is_pool=True, retries=0, lane={"id": lane_id, **asdict(address)})
    lane.path.parent.mkdir(exist_ok=True)
    lane.path.mkdir(mode=0o700)
    side_workers.store(lane, plan, deal.terms.lane_options, deal.record.folder, deal.secret.read_text(), lane_id)
    backend = backend_of(lane)
    try:
        with catching_faults(lane), lane.lock():
            lane.launching.touch()  # Its GPUs count as taken from here on.
            backend.start(lane, environment.recall(deal))
            lane.launching.unlink()
            if isinstance(backend, Introduces) and (host := backend.introduce(lane, deal)):
                side_workers.await_start(lane, time.sleep)
                with connections.call(lane) as channel:
                    channel.send(requests.Address(host, address.port).encode())
                    channel.receive()
    except BaseException:
        with suppress(OSError, TrainerError):  # It is removed with its deal.
            remove_lane(lane)
        raise
    return lane


def _start_further_lane(deal: Deal, trial: JobFolder) -> bool:
    try:
        start_lane(deal, trial)
    except (OSError, TrainerError) as error:  # As when no more GPUs are free. A watcher tries again.
        _log.info("Sweep %s has fewer lanes than it may: %s", deal.terms.sweep, error)
        return False
    return True


def _await_lane(deal: Deal, lane: JobFolder, pause: Callable[[float], None]) -> None:
    """Wait until the lane has reached its dealer; only for a moment, if it may have to wait for room first."""
    backend, progress, began = backend_of(lane), requests.Progress(), time.monotonic()
    while not (backend.layout.has_queue and time.monotonic() - began > _ADMISSION_S):
        progress = from_fields(deal.ask(requests.GetProgress(progress.version, wait_s=0.5)), requests.Progress)
        if progress.lanes or progress.past_lanes:
            return
        with catching_faults(lane):
            seen = backend.inspect(lane)
        if seen.leaves_no_room:
            raise NoDealerError(NO_ROOM)
        if seen.outcome:
            raise NoDealerError(CANNOT_REACH)
        if seen.is_over or seen.failure:
            raise TrainerError(seen.failure)
        pause(0)
