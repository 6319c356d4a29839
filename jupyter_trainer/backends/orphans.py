"""Finds the instances that this home has made and that no job's folder leads to any more."""

import hashlib
import json
import logging
import socket
from contextlib import suppress
from pathlib import Path

from ..errors import TrainerError
from ..jobs import home, sessions
from ..jobs.diagnostics import catching_faults
from ..options.spec import JobSpec, names_in
from ..runtime.folder.layout import write_atomically
from . import backend_class, backend_for, covers
from .capabilities import LabelsInstances

_log = logging.getLogger(__name__)


def home_mark() -> str:
    """Give the label value of this home's instances. A copy of the home has another, and so leaves them alone."""
    anchor = home.private_folder("places") / "anchor"
    with suppress(FileExistsError), anchor.open("x"):  # An earlier job has made it.
        pass
    facts = anchor.stat()
    identity = f"{socket.gethostname()} {anchor} {facts.st_ino} {facts.st_ctime_ns}"
    return hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:16]


def note_place(spec: JobSpec) -> None:
    """Remember where a job is about to go, so that only engines and clusters that were used are ever searched."""
    if issubclass(backend_class(spec.backend), LabelsInstances):
        where = names_in("Where") - {"name", "profile", "kind", "runtime"} | spec.extra.keys()
        text = json.dumps({name: value for name, value in spec.chosen().items() if name in where}, sort_keys=True)
        path = home.private_folder("places") / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.json"
        if not path.exists():
            write_atomically(path, text.encode())


def spare(job_id: str) -> None:
    """Leave the instances of a job that the user has only had forgotten. Another machine may take it over."""
    if _places().exists():
        (_places() / f"{job_id}.spared").touch()


def remove_all(asked: str | None, older_than_s: float = 0) -> None:
    """Remove orphaned instances and old caches wherever jobs have gone, on the backend `asked` or on all."""
    for path in _places().glob("*.json"):
        try:
            spec = JobSpec.of(json.loads(path.read_bytes()))
            with catching_faults():
                if covers(asked, spec.backend) and not _remove_in(spec, older_than_s):
                    path.unlink(missing_ok=True)
        except (TrainerError, OSError, ValueError) as error:
            _log.info("Stray instances were not looked for in %s: %s", path, error)


def _remove_in(spec: JobSpec, older_than_s: float) -> bool:
    """Clean one engine, cluster or host. Returns whether this home may still have anything there."""
    backend = backend_for(spec)
    assert isinstance(backend, LabelsInstances)
    found = backend.labelled_jobs(home_mark())
    # Only now, as a job is stored before its instances are made. A record that cannot be read raises.
    stored = [*home.folders(), *home.pool_folders(), *home.side_worker_folders(), *sessions.all_sessions()]
    known = {each.record.id for each in stored} | {path.stem for path in _places().glob("*.spared")}
    for job_id in found - known:
        backend.remove_labelled(job_id)
    has_caches = backend.tidy(older_than_s)
    return has_caches or any(each.spec.backend == spec.backend for each in stored)


def _places() -> Path:
    return home.home() / "places"
