"""Lists and ends the warm instances that wait for a next job, on all backends."""

import time
from contextlib import suppress
from typing import Any

from .. import backends, console
from ..errors import TrainerError
from ..workers import pools


def idle(backend: str | None = None) -> list[dict[str, Any]]:
    """Describe each idle pool with its `name`, `backend`, `nodes`, `gpus`, what it `has`, and `ends_in_s`."""
    rows = []
    for pool in pools.pools():
        with suppress(TrainerError, OSError):  # It is being removed.
            spec, lease = pool.spec, pool.lease
            if (left_s := (lease.idle_until or 0) - time.time()) > 0 and backends.covers(backend, spec.backend):
                row = {"name": pool.name, "backend": spec.backend, "nodes": spec.size, "gpus": spec.total_gpus}
                rows.append(
                    row | {"has": spec.groups[0].image or lease.libraries or "Python", "ends_in_s": round(left_s)}
                )
    return rows


def end_idle(backend: str | None = None) -> int:
    """End the idle pools now. Returns how many there were."""
    count = len(idle(backend))
    pools.free_abandoned()
    for pool in pools.pools():
        try:
            if backends.covers(backend, pool.spec.backend):
                pool.end_if_idle()
        except (TrainerError, OSError) as error:
            console.warn(f"The warm instances {pool.name} stay until they are idle for long enough. {error}")
    return count


def remove_ended() -> None:
    """Remove the containers and objects of the instances that have ended by themselves."""
    for pool in pools.pools():
        with suppress(TrainerError, OSError):  # `clean` says why.
            pool.end_if_idle(time.time())
