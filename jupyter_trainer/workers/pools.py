"""`--keep-warm`: jobs take turns in the workers of a pool, and a lease says whose turn it is.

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
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..backends import Backend, Observation, backend_of, bundle
from ..backends.capabilities import Introduces
from ..errors import OptionError, TrainerError
from ..jobs import home
from ..jobs.diagnostics import catching_faults
from ..jobs.folder import JobFolder, Record
from ..options.spec import OPTIONS, JobSpec, names_in
from ..runtime.folder.layout import load, save
from ..runtime.folder.plan import Plan, Project
from ..version import __version__
from . import connections, inheritance
from .reuse import ReusingBackend

_PER_JOB = names_in("Variables", "Watching", "Running") - {"hold"} | {
    *("name", "profile", "nproc", "packages", "requirements", "include", "exclude", "no_send", "leave"),
    *("sync_mode", "sync_source", "sync_ref"),
}
_OF_LOCAL_WORKERS = ("backend", "nodes", "ps", "chief")
"""The only options that a local worker is started with. All others come with each job."""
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
    local_job: str = ""
    """A local tenant's name. Its lease ends when it does, as it needs nothing more of the worker, and may have no
    supervisor to say so."""
    keep_warm_s: float = 0
    libraries: str = ""
    """The libraries that were imported ahead for its last job."""


class Pool(JobFolder):
    @property
    def lease(self) -> Lease:
        lease = load(path := self.path / "lease.json", Lease)
        if lease.local_job:
            try:
                ended = home.exactly(lease.local_job, lease.tenant).state().ended
            except TrainerError:  # It has been deleted.
                ended = path.stat().st_mtime
            if ended:
                return replace(lease, tenant="", local_job="", idle_until=ended + lease.keep_warm_s)
        return lease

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
        connections.close(self)
        with catching_faults(self):
            self.backend.remove(self)
        shutil.rmtree(self.path, ignore_errors=True)


def pools() -> list[Pool]:
    return [Pool(folder.path) for folder in home.pool_folders()]


def _leasing() -> FileLock:
    return FileLock(home.private_folder("pools") / "leasing.lock")


class PooledBackend(ReusingBackend):
    """Runs a job in a pool of warm workers, which then wait `keep_warm_s` for another."""

    def __init__(self, inner: Backend, keep_warm_s: float) -> None:
        super().__init__(inner)
        self.keep_warm_s = keep_warm_s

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
        if not self.layout.shares_files:
            folder.entered.unlink(missing_ok=True)
            self._lease(folder, secrets)
            self._inner.prepare(folder, secrets)
            return
        environments = self._inner.prepare(folder, secrets)  # First, as it raises if no GPU is free.
        while True:
            pool, is_new = self._lease(folder, secrets)
            try:
                self._queue_here(folder, environments)
                return
            except ConnectionError as error:
                if is_new:
                    raise TrainerError(pool.backend.inspect(pool).failure or str(error)) from None
                pool.remove()  # Its worker has ended unseen.

    def _lease(self, folder: JobFolder, secrets: dict[str, str]) -> tuple[Pool, bool]:
        """Take an idle pool, or start one. Returns it, and whether it is new."""
        plan, (options, shape) = load(folder.plan, Plan), self._shape(secrets)
        lease = Lease("", folder.record.id, keep_warm_s=self.keep_warm_s, libraries=", ".join(plan.libraries))
        lease.local_job = folder.name if self.layout.shares_files else ""
        if pool := _take_idle_pool(folder, plan, shape, lease):
            return pool, False
        self._install_ahead(folder, secrets)
        make_room(self.spec)
        with _leasing():
            pool = _new_pool(folder, plan, options, shape, lease)
        pool.backend.start(pool, secrets)
        return pool, True

    def _shape(self, secrets: dict[str, str]) -> tuple[dict[str, Any], str]:
        """Return the options of a pool for this job, and a text that another job must match to use that pool."""
        chosen = self.spec.chosen()
        if self.layout.shares_files:
            options = {name: value for name, value in chosen.items() if name in _OF_LOCAL_WORKERS}
            return options, json.dumps([self.spec.backend, self.spec.size, bundle.key(), inheritance.describe()])
        options = {name: value for name, value in chosen.items() if name not in _PER_JOB}
        patch = self._inner.notebook_folder / os.path.expanduser(self.spec.pod_patch) if self.spec.pod_patch else None
        facts = [options | {"root": None}, secrets, self.layout.working_dir, self.place(), bundle.key()]
        return options, json.dumps([*facts, patch and patch.exists() and patch.read_bytes().hex()], sort_keys=True)

    def worker_of(self, folder: JobFolder) -> JobFolder:
        if not (pool := _pool_of(folder)):
            raise ConnectionError("the job has no instances")
        return pool

    def inspect(self, folder: JobFolder) -> Observation:
        if self.layout.shares_files:
            return self._inner.inspect(folder)
        if not (pool := _pool_of(folder)):
            return Observation(is_over=True, failure="The job's warm instances have been removed. Run it again.")
        seen = self._inspect_worker(pool, folder)
        # A pool may have ended, unseen, before the job got into it.
        seen.is_false_start |= not folder.entered.exists() and bool(pool.lease.is_second_hand or seen.outcome)
        return seen

    def revive(self, folder: JobFolder) -> bool:
        pool = _pool_of(folder)
        return bool(pool and folder.entered.exists() and pool.backend.revive(pool))

    def introduce(self, folder: JobFolder, other: JobFolder) -> str | None:
        pool = _pool_of(folder)
        return backend.introduce(pool, other) if pool and isinstance(backend := pool.backend, Introduces) else None

    def release(self, folder: JobFolder) -> None:
        if pool := _pool_of(folder):
            pool.lease = replace(pool.lease, tenant="", idle_until=time.time() + self.keep_warm_s)

    def remove(self, folder: JobFolder) -> None:
        if pool := _pool_of(folder):
            pool.remove()
        if self.layout.shares_files and (pool or folder.state().lost_node is not None):
            self._inner.remove(folder)


def _take_idle_pool(folder: JobFolder, plan: Plan, shape: str, wanted: Lease) -> Pool | None:
    """Lease a pool of that shape, and if there is a choice one that has imported the job's libraries."""
    with _leasing():
        idle = [(pool, lease) for pool in pools() if ((lease := pool.lease).idle_until or 0) > time.time() + _MARGIN_S]
        for pool, lease in sorted(idle, key=lambda each: each[1].libraries != wanted.libraries):
            if lease.shape == _hashed(pool, shape) and _tidies_all_of(pool, plan):
                folder.pool.write_text(pool.name)
                pool.lease = replace(wanted, shape=lease.shape, is_second_hand=True)
                return pool
    return None


def _tidies_all_of(pool: Pool, job: Plan) -> bool:
    """Whether the job's root lies in that of the pool's first job, which is what its instances tidy between jobs."""
    if not job.remote:
        return True
    plans = (load(pool.plan, Plan), job)
    pools_root, jobs_root = (Project(**plan.project or {}).root_around(Path(plan.working_dir)) for plan in plans)
    return jobs_root.is_relative_to(pools_root)


def _new_pool(folder: JobFolder, job: Plan, options: dict[str, Any], shape: str, lease: Lease) -> Pool:
    """Store a pool that the job has. Its instances are yet to be started."""
    pool = Pool(home.private_folder("pools") / home.fresh_name("warm"))
    folder.pool.write_text(pool.name)
    pool.path.mkdir(mode=0o700)
    pool.secret.write_text(secrets.token_hex(32))
    pool.lease = replace(lease, shape=_hashed(pool, shape))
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
        release=__version__,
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
    """Find the job's pool, for as long as the job has it."""
    with suppress(FileNotFoundError):  # It has none, or that has been removed.
        pool = Pool(home.home() / "pools" / folder.pool.read_text())
        lease = pool.lease
        # A copy of a job's folder has its id too, but no say over its processes.
        is_tenant = lease.tenant == folder.record.id and lease.local_job in ("", folder.name)
        return pool if is_tenant and pool.exists else None  # Without its record, it has no instances.
    return None
