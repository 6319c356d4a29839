"""The instances that wait for a next job, on all backends."""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from .. import backends, console
from ..backends import pooled
from ..backends.capabilities import IdleWorker, KeepsWorkers
from ..errors import TrainerError
from ..options.spec import JobSpec


def idle(backend: str | None = None) -> list[dict[str, Any]]:
    """Describe each with its `name`, `backend`, `nodes`, `gpus`, what it `has`, and `ends_in_s`."""
    rows = [_row(name, worker) for name, keeper in _keepers(backend) for worker in keeper.idle_workers()]
    for pool in pooled.pools():
        with suppress(TrainerError, OSError):  # It is being removed.
            spec, until = pool.spec, pool.lease.idle_until
            if until and until > time.time() and backends.covers(backend, spec.backend):
                has, gpus = spec.groups[0].image or "Python", spec.total_gpus
                rows.append(_row(spec.backend, IdleWorker(pool.name, has, until, nodes=spec.size, gpus=gpus)))
    return rows


def _keepers(backend: str | None) -> Iterator[tuple[str, KeepsWorkers]]:
    return (each for each in backends.each_with(KeepsWorkers, JobSpec()) if backends.covers(backend, each[0]))


def _row(backend: str, worker: IdleWorker) -> dict[str, Any]:
    return {
        "name": worker.name,
        "backend": backend,
        "nodes": worker.nodes,
        "gpus": worker.gpus,
        "has": worker.has,
        "ends_in_s": max(0, round(worker.idle_until - time.time())),
    }


def end_idle(backend: str | None = None) -> int:
    """End them now. Returns how many there were."""
    count = len(idle(backend))
    for _, keeper in _keepers(backend):
        keeper.end_idle_workers()
    pooled.free_abandoned()
    for pool in pooled.pools():
        try:
            if backends.covers(backend, pool.spec.backend):
                pool.end_if_idle()
        except (TrainerError, OSError) as error:
            console.warn(f"The warm instances {pool.name} stay until they are idle for long enough. {error}")
    return count


def remove_ended() -> None:
    """Remove the containers and objects of the instances that have ended by themselves."""
    for pool in pooled.pools():
        with suppress(TrainerError, OSError):  # `clean` says why.
            pool.end_if_idle(time.time())
