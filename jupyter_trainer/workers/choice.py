"""Chooses between a worker of a job's own and one that outlasts it."""

import sys
from pathlib import Path

from .. import backends
from ..backends import Backend
from ..jobs.folder import JobFolder
from ..options.spec import JobSpec
from ..runtime.protocol.wire import Channel
from . import connections, releases
from .dealing.backend import TrialBackend
from .pools import PooledBackend
from .reuse import ReusingBackend
from .sessions import SessionBackend

_KEEP_WARM_HERE_S = 300


def keep_warm_s(backend: Backend) -> float:
    """Tell how long the worker of a job outside any session waits for another."""
    spec = backend.spec
    if backend.is_remote:
        return spec.keep_warm or 0
    # Only Linux can fork ranks ahead. And a local worker of the job's own survives the loss of another.
    if sys.platform != "linux" or spec.retries:
        return 0
    return _KEEP_WARM_HERE_S if spec.keep_warm is None else spec.keep_warm


def backend_for(spec: JobSpec, notebook_folder: Path | None = None) -> Backend:
    """Make the backend that runs a job with those options, as the job's supervisor sees it."""
    return _with_reuse(backends.backend_for(spec, notebook_folder))


def backend_of(folder: JobFolder) -> Backend:
    """Make the backend of a stored job, as its supervisor sees it."""
    backend = backends.backend_of(folder)
    if folder.dealer.exists():
        return TrialBackend(backend)
    # Another release's local job is in no pool of ours.
    return _with_reuse(backend) if backend.is_remote or folder.spec.session or releases.is_ours(folder) else backend


def _with_reuse(backend: Backend) -> Backend:
    if backend.spec.session:
        return SessionBackend(backend)
    return PooledBackend(backend, seconds) if (seconds := keep_warm_s(backend)) else backend


def worker_of(folder: JobFolder, backend: Backend) -> JobFolder:
    """Find the folder of the job's worker, which for a cold job is its own."""
    return backend.worker_of(folder) if isinstance(backend, ReusingBackend) else folder


def call(folder: JobFolder, backend: Backend) -> Channel:
    """Open a channel for requests about a job that its worker has. Raises `OSError` or `TrainerError`."""
    if not isinstance(backend, ReusingBackend):
        return connections.call(folder)
    channel = backend.open_job(folder, brings_job=False)
    backend.await_admission(folder, channel)
    return channel
