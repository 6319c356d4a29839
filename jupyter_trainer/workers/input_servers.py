"""A sweep's input server: a small worker beside its trials, so that their inputs cross the notebook's link once.

To its backend it is one long job, whose folder is under `lenders/` in the home. If anything goes wrong with it, it is
removed, and the trials are sent their inputs directly.
"""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict

from filelock import BaseFileLock

from .. import console
from ..backends import Backend, backend_class, backend_of, covers, environment, remote
from ..backends.resuming import resuming
from ..errors import TrainerError
from ..jobs import home
from ..jobs.diagnostics import catching_faults
from ..jobs.folder import JobFolder, Record
from ..options.spec import JobSpec, names_in
from ..runtime.folder import disk
from ..runtime.folder.layout import save
from ..runtime.folder.plan import Plan, Remote
from ..runtime.protocol import messages, sync, transfer
from ..version import __version__
from . import connections

_LOOK_S = 0.1
_log = logging.getLogger(__name__)


class InputServer:
    """Making one stores it, with the inputs of `trial`. A thread then starts it, fills it, and removes it."""

    def __init__(self, trial: JobFolder, backend: Backend, sweep: str) -> None:
        self._is_over = threading.Event()
        folder, lock = _store(sweep, trial, _options_beside(backend.spec), backend.hold_s)
        self.folder = folder
        folder.link_payload_of(trial)
        variables = environment.capture(backend_of(folder))
        threading.Thread(target=self._run, args=(lock, variables), name=folder.name, daemon=True).start()

    def end(self) -> None:
        """Have it removed, without waiting for that."""
        self._is_over.set()

    def _run(self, lock: BaseFileLock, variables: dict[str, str]) -> None:
        try:
            with console.collected(), catching_faults(self.folder):
                backend_of(self.folder).start(self.folder, variables)
                _await_worker(self.folder, self._pause)
                resuming(self._send, self._check)
            self.folder.delivered.touch()
            self._is_over.wait()
        except (OSError, TrainerError) as error:
            _log.info("The sweep's input server is given up: %s", error)
        finally:
            _remove_own(self.folder, lock)

    def _pause(self, seconds: float) -> None:
        self._is_over.wait(seconds)
        self._check(0, 0)

    def _send(self, progress: sync.Progress) -> None:
        progress(0, 0)
        with connections.call(self.folder) as worker:
            worker.send(messages.Put().encode())
            transfer.send(worker, self.folder.path, progress)

    def _check(self, done: int, total: int) -> None:
        if self._is_over.is_set():
            raise TrainerError("its sweep has ended")


@contextmanager
def for_a_while(job: JobFolder, hold_s: float, **options: object) -> Iterator[JobFolder]:
    """Have such a worker, without inputs, run where that job did."""
    folder, lock = _store(job.name, job, _options_beside(job.spec) | options, hold_s)
    try:
        with catching_faults(folder):
            backend_of(folder).start(folder, environment.capture(backend_of(folder)))
            _await_worker(folder, time.sleep)
        yield folder
    finally:
        _remove_own(folder, lock)


def _store(stem: str, job: JobFolder, options: dict[str, object], hold_s: float) -> tuple[JobFolder, BaseFileLock]:
    """Make a worker's folder, and return it with its lock, which is held."""
    folder = JobFolder(home.private_folder("lenders") / home.fresh_name(f"{stem[:35]}-data"))
    folder.path.mkdir(mode=0o700)
    (lock := folder.lock()).acquire(timeout=-1)
    folder.secret.write_text(secrets.token_hex(32))
    save(folder.plan, Plan(folder.name, is_pool=True, remote=asdict(Remote(hold_s=hold_s, lends=True))))
    record = Record(
        name=folder.name,
        family=folder.name,
        work="pool",
        created=time.time(),
        folder=job.record.folder,
        options=options,
        id=secrets.token_hex(8),
        release=__version__,
    )
    folder.write_record(record)
    return folder, lock


def _await_worker(folder: JobFolder, pause: Callable[[float], None]) -> None:
    began, backend = time.monotonic(), backend_of(folder)
    while True:
        with suppress(OSError):  # It is not listening yet, or the link is cut.
            seen = backend.inspect(folder)
            if seen.is_over or seen.failure:
                raise TrainerError(seen.failure or "it has ended")
            if seen.is_up:
                return connections.call(folder).close()
        if (waited_s := time.monotonic() - began) > folder.spec.start_timeout:
            raise TrainerError("it has not started in time")
        pause(min(_LOOK_S + waited_s / 10, 2))


def _remove_own(folder: JobFolder, lock: BaseFileLock) -> None:
    with suppress(OSError, TrainerError):  # It ends after its hold, and `clean` tries again.
        _remove(folder)
    lock.release()


def _options_beside(spec: JobSpec) -> dict[str, object]:
    """Give the options of a small instance in the same place as a job with that `spec`."""
    same = (names_in("Where", "Placement") | spec.extra.keys() | {"start_timeout"}) - {"kind", "runtime", "queue"}
    image = spec.groups[0].image or (remote.DEFAULT_IMAGE if spec.runtime else None)
    small = {"image": image, "cpu": 0.25, "memory": 512 << 20}
    honoured = {key: value for key, value in small.items() if value and key in backend_class(spec.backend).honours}
    return {key: value for key, value in spec.chosen().items() if key in same} | honoured


def of(trial: JobFolder) -> JobFolder:
    """Find a trial's input server, which may since have been removed."""
    return JobFolder(home.home() / "lenders" / trial.input_server.read_text())


def is_being_filled(server: JobFolder) -> bool:
    return server.exists and not server.delivered.exists() and server.is_locked()


def _remove(server: JobFolder) -> None:
    if server.exists:
        connections.close(server)
        with catching_faults(server):
            backend_of(server).remove(server)
    disk.remove_tree(server.path)


def remove_abandoned(backend: str | None) -> None:
    """Remove those of that backend, or of all, whose kernel has ended."""
    for server in map(JobFolder, (home.home() / "lenders").glob("*")):
        try:
            if not server.is_locked() and (not server.exists or covers(backend, server.spec.backend)):
                _remove(server)
        except (OSError, TrainerError) as error:
            console.warn(f"The instance {server.name}, which had a sweep's inputs, stays. {error}")
