"""Workers that belong to no one job, such as a sweep's dealer. To its backend, each is one long job."""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .. import console
from ..backends import backend_class, backend_of, covers, environment, remote
from ..errors import TrainerError
from ..jobs import home
from ..jobs.diagnostics import catching_faults
from ..jobs.folder import JobFolder, Record
from ..options.spec import JobSpec, all_options, names_in
from ..runtime.folder import disk
from ..runtime.folder.layout import save
from ..runtime.folder.plan import Plan, Remote
from ..version import __version__
from . import connections

_LOOK_S = 0.02


def store(
    folder: JobFolder, plan: Plan, options: dict[str, Any], notebook_folder: Path | str, secret: str, job_id: str = ""
) -> None:
    """Fill a worker's empty folder, so that a backend can start it."""
    plan.name = name = folder.name
    folder.secret.write_text(secret)
    save(folder.plan, plan)
    record = Record(name, name, "pool", time.time(), str(notebook_folder), options, release=__version__)
    record.id = job_id or secrets.token_hex(8)
    folder.write_record(record)


def options_beside(options: dict[str, Any], *also: str) -> dict[str, Any]:
    """Give the options of one small instance in the same place as a job with those, of which it `also` has some."""
    spec = JobSpec.of(options)
    same = names_in("Where", "Placement") - {"kind", "runtime", "queue"} | {"start_timeout", "image_pull_policy", *also}
    # Of several machines, the first will do.
    extra = {name: value[:1] if all_options()[name].implies else value for name, value in spec.extra.items()}
    small = {
        "image": spec.groups[0].image or (remote.DEFAULT_IMAGE if spec.runtime else None),
        "cpu": spec.cpu and min(spec.cpu, remote.SMALL_CORES),
        "memory": min(spec.memory or remote.SMALL_BYTES, remote.SMALL_BYTES),
    }
    honoured = {key: value for key, value in small.items() if value and key in backend_class(spec.backend).honours}
    return {key: value for key, value in options.items() if key in same} | extra | honoured


def await_start(
    folder: JobFolder, pause: Callable[[float], None], show: Callable[[str], None] = lambda text: None
) -> None:
    """Wait until the worker answers. Raises `TrainerError` if it never will, or has been put in a queue."""
    began, backend = time.monotonic(), backend_of(folder)
    while True:
        with suppress(OSError), catching_faults(folder):  # It is not listening yet, or the link is cut.
            seen = backend.inspect(folder)
            if seen.is_over or seen.failure or seen.is_queued:
                raise TrainerError(seen.failure or seen.waiting or "it has ended")
            if seen.is_up:
                return connections.call(folder).close()
            show(seen.waiting)
        if (waited_s := time.monotonic() - began) > folder.spec.start_timeout:
            raise TrainerError("it has not started in time")
        pause(min(_LOOK_S + waited_s / 10, 2))


@contextmanager
def left_files_server(job: JobFolder, claim: str, hold_s: float) -> Iterator[JobFolder]:
    """Have a worker that hands over the files that `--leave` has kept on a claim run where that job did."""
    folder = JobFolder(home.private_folder("lenders") / home.fresh_name(f"{job.name[:35]}-data"))
    folder.path.mkdir(mode=0o700)
    plan = Plan("", is_pool=True, remote=asdict(Remote(hold_s=hold_s, lends=True)))
    with folder.lock():
        options = options_beside(job.spec.chosen()) | {"storage": claim}
        store(folder, plan, options, job.record.folder, secrets.token_hex(32))
        try:
            with catching_faults(folder):
                backend_of(folder).start(folder, environment.capture(backend_of(folder)))
            await_start(folder, time.sleep)
            yield folder
        finally:
            with suppress(OSError, TrainerError):  # It ends after its hold, and `clean` tries again.
                _remove(folder)


def _remove(server: JobFolder) -> None:
    if server.exists:
        connections.close(server)
        with catching_faults(server):
            backend_of(server).remove(server)
    disk.remove_tree(server.path)


def remove_abandoned(backend: str | None) -> None:
    """Remove the servers of files on that backend, or on all, whose process has ended."""
    for server in map(JobFolder, (home.home() / "lenders").glob("*")):
        try:
            if not server.is_locked() and (not server.exists or covers(backend, server.spec.backend)):
                _remove(server)
        except (OSError, TrainerError) as error:
            console.warn(f"The instance {server.name}, which handed over files, stays. {error}")
