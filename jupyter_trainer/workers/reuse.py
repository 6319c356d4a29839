"""The base of the backends that run a job in a worker that outlasts it: a warm pool's, or a session's."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

from ..backends import Backend, Finding, InstanceLayout, Observation, backend_of, remote
from ..backends.capabilities import InstallsAhead
from ..jobs.folder import JobFolder
from ..runtime.protocol import messages
from ..runtime.protocol.wire import Channel, GoneError, Stream
from . import connections

_hosts: dict[str, dict[int, str]] = {}
"""Where each worker's instances were at the last look."""


class ReusingBackend(Backend):
    """Stands in for the backend underneath, for one job. To that backend, the worker is one long job."""

    def __init__(self, inner: Backend) -> None:
        super().__init__(inner.spec)
        self._inner = inner

    @abstractmethod
    def worker_of(self, folder: JobFolder) -> JobFolder:
        """Find the folder of the job's worker. Raises `ConnectionError` if it has none."""

    @cached_property
    def layout(self) -> InstanceLayout:
        return self._inner.layout

    @property
    def has_storage(self) -> bool:
        """The worker removes each job's folder."""
        return False

    def wake(self, is_called_off: Callable[[], bool] = lambda: False) -> None:
        self._inner.wake(is_called_off)

    def place(self) -> str:
        return self._inner.place()

    def render(self, name: str) -> list[dict[str, Any]]:
        return self._inner.render(name)

    def check(self) -> list[Finding]:
        return self._inner.check()

    def connect(self, folder: JobFolder) -> Stream:
        worker = self.worker_of(folder)
        return backend_of(worker).connect(worker)

    def _install_ahead(self, folder: JobFolder, secrets: dict[str, str]) -> None:
        if isinstance(self._inner, InstallsAhead):
            self._inner.install_ahead(folder, secrets)

    def _queue_here(self, folder: JobFolder, environments: list[dict[str, str]] | None) -> None:
        """Give a local job to its worker. A remote one is brought there by its supervisor."""
        with connections.call(self.worker_of(folder)) as channel:
            channel.send(messages.Enter(folder.record.id, str(folder.path), environments or []).encode())
            channel.receive()

    def open_job(self, folder: JobFolder, *, brings_job: bool) -> Channel:
        """Open a channel to the job. Requests may follow at once, but `await_admission` comes before their answers."""
        channel, archive = connections.call(self.worker_of(folder)), b""
        try:
            if brings_job and not folder.entered.exists():
                archive, is_carried = remote.job_archive(folder)
                if is_carried:
                    folder.delivered.touch()
            channel.send(messages.Enter(folder.record.id).encode(), archive)
        except BaseException:
            channel.close()
            raise
        return channel

    def await_admission(self, folder: JobFolder, channel: Channel) -> None:
        try:
            channel.receive()
        except BaseException as error:
            channel.close()
            if isinstance(error, GoneError):
                folder.turned_away.touch()
            raise
        folder.entered.touch()

    def _inspect_worker(self, worker: JobFolder, folder: JobFolder) -> Observation:
        """Ask the backend about the worker, unless the job is yet to enter and the worker has just been heard."""
        if worker.name in _hosts and connections.is_live(worker) and not folder.entered.exists():
            return Observation(is_up=True, gpus=worker.spec.total_gpus, hosts=_hosts[worker.name])
        seen = backend_of(worker).inspect(worker)
        _hosts[worker.name] = seen.hosts
        return seen
