"""`--keep-warm` away from this machine: jobs take turns in the instances of a pool.

To the backend underneath, a pool is one long job, whose folder is under `pools/` in the home.
"""

import hmac
import json
import math
import os
import secrets
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..errors import OptionError, TrainerError
from ..jobs import home
from ..jobs.diagnostics import catching_faults
from ..jobs.folder import JobFolder, Record
from ..options.spec import OPTIONS, JobSpec, names_in
from ..runtime.folder.layout import load, save
from ..runtime.folder.plan import Plan, Project
from ..runtime.protocol.wire import Stream
from . import backend_of, bundle, standby
from .base import Backend, Observation
from .capabilities import Introduces, Revives, prepare
from .entering import entered
from .hosted import HostedBackend

_PER_JOB = names_in("Variables", "Watching", "Running") | {
    *("name", "profile", "nproc", "packages", "requirements", "include", "exclude", "no_send"),
    *("sync_mode", "sync_source", "sync_ref"),
}
_MARGIN_S = 2


@dataclass
class Lease:
    """A pool's `lease.json`."""

    shape: str
    """A hash of all that its instances were started with."""
    tenant: str = ""
    """The id of the job that has it."""
    idle_until: float | None = None
    is_second_hand: bool = False


class Pool(JobFolder):
    @property
    def lease(self) -> Lease:
        return load(self.path / "lease.json", Lease)

    @lease.setter
    def lease(self, lease: Lease) -> None:
        save(self.path / "lease.json", lease)

    @property
    def backend(self) -> Backend:
        return backend_of(self)

    def end_if_idle(self, by: float = math.inf) -> bool:
        """Remove its instances, if no job has them and they would have left `by` then."""
        with _leasing():
            if not self.exists or (lease := self.lease).idle_until is None or lease.idle_until > by:
                return False
            self.lease = Lease("", idle_until=0)
        self.remove()
        return True

    def remove(self) -> None:
        standby.close(self)
        with catching_faults(self):
            self.backend.remove(self)
        shutil.rmtree(self.path, ignore_errors=True)


def pools() -> list[Pool]:
    return [Pool(path.parent) for path in sorted((home.home() / "pools").glob("*/job.json"))]


def _leasing() -> FileLock:
    return FileLock(home.private_folder("pools") / "leasing.lock")


class PooledBackend(HostedBackend):
    """Runs a job in a pool of warm instances."""

    def review(self, also_noted: frozenset[str] = frozenset()) -> list[str]:
        notes, chosen = self._inner.review(also_noted), self.spec.chosen()
        own = {"kind", "storage", "keep_instances"} & self._inner.honours & chosen.keys()
        if own:
            raise OptionError(
                f"A job with {', '.join(sorted(OPTIONS[name].flag for name in own))} needs instances of its own, "
                "so they cannot be kept warm. Give --keep-warm 0."
            )
        return notes

    def start(self, folder: JobFolder, secrets: dict[str, str]) -> None:
        """Take a pool, or start one. The job itself begins with the first `connect`."""
        options = {name: value for name, value in self.spec.chosen().items() if name not in _PER_JOB}
        patch = self._inner.notebook_folder / os.path.expanduser(self.spec.pod_patch) if self.spec.pod_patch else None
        facts = [options, secrets, self.layout.working_dir, self.place(), bundle.key()]
        root = options.pop("root", None)
        shape = json.dumps([*facts, patch and patch.exists() and patch.read_bytes().hex()], sort_keys=True)
        entered(folder).unlink(missing_ok=True)
        with _leasing():
            for pool in pools():
                lease = pool.lease
                is_free = (lease.idle_until or 0) > time.time() + _MARGIN_S
                if is_free and lease.shape == _hashed(pool, shape) and _tidies_all_of(pool, folder):
                    folder.pool.write_text(pool.name)
                    pool.lease = Lease(lease.shape, tenant=folder.record.id, is_second_hand=True)
                    return prepare(self._inner, folder, secrets)
        make_room(self.spec)
        with _leasing():
            pool = _new_pool(folder, options | ({"root": root} if root else {}), shape)
        pool.backend.start(pool, secrets)
        return prepare(self._inner, folder, secrets)

    def inspect(self, folder: JobFolder) -> Observation:
        if not (pool := _pool_of(folder)):
            return Observation(is_over=True, failure="The job's warm instances have been removed. Run it again.")
        seen = standby.inspect(pool, folder)
        # A pool may have ended, unseen, before the job got into it.
        seen.is_false_start |= not entered(folder).exists() and bool(pool.lease.is_second_hand or seen.outcome)
        return seen

    def connect(self, folder: JobFolder) -> Stream:
        if not (pool := _pool_of(folder)):
            raise ConnectionError("the job has no instances")
        return standby.connect(pool, folder)

    def revive(self, folder: JobFolder) -> bool:
        pool = _pool_of(folder)
        if not pool or not entered(folder).exists() or not isinstance(backend := pool.backend, Revives):
            return False
        return backend.revive(pool)

    def introduce(self, folder: JobFolder, other: JobFolder) -> str | None:
        pool = _pool_of(folder)
        return backend.introduce(pool, other) if pool and isinstance(backend := pool.backend, Introduces) else None

    def release(self, folder: JobFolder) -> None:
        if pool := _pool_of(folder):
            pool.lease = Lease(pool.lease.shape, idle_until=time.time() + (self.spec.keep_warm or 0))
            standby.open_for(pool)

    def remove(self, folder: JobFolder) -> None:
        if pool := _pool_of(folder):
            pool.remove()


def _tidies_all_of(pool: Pool, folder: JobFolder) -> bool:
    """Whether the job's root lies in that of the pool's first job, which is what its instances tidy between jobs."""
    plans = (load(each.plan, Plan) for each in (pool, folder))
    pools_root, jobs_root = (Project(**plan.project or {}).root_around(Path(plan.working_dir)) for plan in plans)
    return jobs_root.is_relative_to(pools_root)


def _new_pool(folder: JobFolder, options: dict[str, Any], shape: str) -> Pool:
    """Store a pool that the job has. Its instances are yet to be started."""
    pool, job = Pool(home.private_folder("pools") / home.fresh_name("warm")), load(folder.plan, Plan)
    folder.pool.write_text(pool.name)
    pool.path.mkdir(mode=0o700)
    pool.secret.write_text(secrets.token_hex(32))
    pool.lease = Lease(_hashed(pool, shape), tenant=folder.record.id)
    kept = ("nodes", "working_dir", "start_timeout_s", "remote", "project", "keep_warm_s")
    save(pool.plan, Plan(pool.name, is_pool=True, **{key: getattr(job, key) for key in kept}))
    record = Record(
        name=pool.name,
        family=pool.name,
        work="pool",
        created=time.time(),
        folder=folder.record.folder,
        options=options,
        id=secrets.token_hex(8),
    )
    pool.write_record(record)
    return pool


def free_abandoned() -> None:
    """Mark as ended the pools whose job has been forgotten, and drop those that were never stored whole."""
    if not (home.home() / "pools").exists():
        return
    with _leasing():
        for path in (home.home() / "pools").glob("warm-*"):
            if not (pool := Pool(path)).exists:
                shutil.rmtree(path, ignore_errors=True)
            elif pool.lease.tenant and not any(_names(folder, pool) for folder in home.folders()):
                pool.lease = Lease("", idle_until=0)


def _names(folder: JobFolder, pool: Pool) -> bool:
    try:
        return folder.pool.read_text() == pool.name and folder.record.id == pool.lease.tenant
    except FileNotFoundError:
        return False
    except TrainerError:  # Its record cannot be read, so it may well be the tenant.
        return True


def make_room(spec: JobSpec) -> None:
    """Remove the pools that have ended; and for a job that needs GPUs, the idle ones that hold some."""
    for pool in pools():
        with suppress(TrainerError, OSError):  # It ends by itself, and `clean` tries again.
            if pool.spec.backend == spec.backend:
                pool.end_if_idle(math.inf if spec.gpus and pool.spec.gpus else time.time())


def _hashed(pool: Pool, shape: str) -> str:
    """Hash a shape with the pool's key, as it has the values of `--secret-env`."""
    return hmac.new(pool.secret.read_bytes(), shape.encode(), "sha256").hexdigest()


def _pool_of(folder: JobFolder) -> Pool | None:
    """The job's pool, for as long as the job has it."""
    with suppress(FileNotFoundError):  # It has none, or that has been removed.
        pool = Pool(home.home() / "pools" / folder.pool.read_text())
        return pool if pool.lease.tenant == folder.record.id else None
    return None
