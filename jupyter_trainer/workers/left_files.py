"""Reaches the files that `--leave` has kept on a host or a claim, when the job that wrote them is gone."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from ..backends import Backend, backend_of
from ..backends.hosts.backend import HostBackend
from ..jobs import home
from ..jobs.folder import JobFolder
from ..runtime.folder.layout import from_fields, load
from ..runtime.folder.plan import Plan, Project
from ..runtime.protocol.wire import Channel
from . import connections, side_workers, waking

_HOLD_S = 6 * 3600
"""How long the worker that hands files over lives, should this process be killed meanwhile."""


def folder_for(root: Path, backend: Backend) -> str:
    """Name a project's folder among the left files. A claim may have several users, whose projects have one path."""
    path = "/".join(part.strip("/\\:") for part in root.parts).strip("/")
    if backend.layout.is_on_users_disk:
        return path
    owner = home.private_folder("projects") / "owner"
    with home.creating(), suppress(FileExistsError), owner.open("x") as file:  # An earlier job has made it.
        file.write(secrets.token_hex(8))
    return f"{owner.read_text()}/{path}"


def project_of(job: JobFolder) -> Project:
    return from_fields(load(job.plan, Plan).project or {}, Project)


@contextmanager
def reaching(job: JobFolder) -> Iterator[Callable[[], Channel]]:
    """Yield a way to open channels for `GetLeft`. A host's helper answers that; for a claim, a small worker starts."""
    if isinstance(backend := backend_of(job), HostBackend):
        waking.wake(job)
        yield lambda: backend.link().begin("left")
    else:
        with side_workers.left_files_server(job, project_of(job).claim, _HOLD_S) as worker:
            yield partial(connections.call, worker)
