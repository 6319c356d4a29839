"""`TrainerClient`, with the methods of the Kubeflow SDK's client."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from ..backends import backend_for
from ..backends.capabilities import Runtime
from ..backends.configs import SDK_DEFAULT, BackendConfig
from ..capture.inputs.payload import call_payload
from ..errors import OptionError, TrainerError, did_you_mean
from ..jobs import logs
from ..options import config
from ..options.values import as_job_name
from ..runtime.status import Status
from .configs import Annotations, CustomTrainer, Labels, Name
from .job import POLL_S, Event, Job
from .registry import all_jobs, find_job
from .results import delivery
from .submitting.submission import Submission


class TrainerClient:
    """Submits and finds jobs. Without a `backend_config`, they go to the configured backend, else to Kubernetes."""

    def __init__(self, backend_config: BackendConfig | None = None) -> None:
        if not isinstance(backend_config, BackendConfig | None):
            raise OptionError(
                f"backend_config cannot be a {type(backend_config).__name__}. Give LocalProcessBackendConfig(), say."
            )
        self._config = backend_config

    def _where(self) -> dict[str, Any]:
        return self._config.options() if self._config else {}

    def _where_jobs_go(self) -> dict[str, Any]:
        return {"backend": config.Files().options({}).get("backend", SDK_DEFAULT)} | self._where()

    def list_runtimes(self) -> list[Runtime]:
        """The cluster's training runtimes. Any other backend has the SDK's default one, which changes nothing there."""
        return backend_for(config.resolve(self._where_jobs_go())).runtimes()

    def get_runtime(self, name: str) -> Runtime:
        known = {runtime.name: runtime for runtime in self.list_runtimes()}
        if name not in known:
            advice = f" Choose from: {', '.join(known)}." if known else " Call train() without one."
            raise OptionError(f'There is no training runtime "{name}".{did_you_mean(name, known) or advice}')
        return known[name]

    def train(
        self,
        runtime: Any = None,
        initializer: None = None,
        trainer: CustomTrainer | None = None,
        options: Sequence[Name | Labels | Annotations] | None = None,
    ) -> str:
        """Start `trainer.func` as a job, and return the job's name without waiting."""
        if not isinstance(trainer, CustomTrainer) or not callable(trainer.func):
            raise OptionError("train() needs a function to run: train(trainer=CustomTrainer(func=...)).")
        if initializer is not None:
            raise OptionError("Initializers are not supported. Load the data and the model inside the function.")
        given = self._where_jobs_go() | trainer.options()
        if runtime is not None:
            given |= {"runtime": getattr(runtime, "name", runtime), "kind": "trainjob"}
        for option in options or ():
            if not isinstance(option, Name | Labels | Annotations):
                raise OptionError(f"options cannot hold a {type(option).__name__}. Give Name, Labels or Annotations.")
            given |= option.options()
        submission = Submission(
            config.resolve(given),
            as_job_name(getattr(trainer.func, "__name__", "")),
            # The SDK's local backend accepts these and sets no limit.
            also_noted=frozenset({"cpu", "memory"}),
            index_urls=trainer.pip_index_urls or (),
        )
        is_remote = submission.backend.is_remote
        submission.take_function(call_payload(trainer.func, trainer.func_args or {}, is_portable=is_remote))
        return submission.start().name

    def list_jobs(self, runtime: Any = None) -> list[Job]:
        """The jobs on this client's backend, or on all if it was given none."""
        jobs = all_jobs(self._where(), self._where().get("backend"))
        return [job for job in jobs if runtime is None or job.runtime == getattr(runtime, "name", runtime)]

    def get_job(self, name: str) -> Job:
        return find_job(name, self._where())

    def get_job_logs(self, name: str, step: str = "node-0", follow: bool = False) -> Iterator[str]:
        return logs.lines(self.get_job(name).log_text(follow, step))

    def get_job_events(self, name: str) -> list[Event]:
        return self.get_job(name).events()

    def wait_for_job_status(
        self,
        name: str,
        status: Collection[str] = frozenset({Status.COMPLETE}),
        timeout: float = 600,
        polling_interval: float = 2,
        callbacks: Sequence[Callable[[Job], Any]] | None = None,
    ) -> Job:
        """Raises `RuntimeError` if the job ends with another status, and `TimeoutError` after `timeout` seconds.

        `callbacks` are called every `polling_interval` seconds and at the end; the wait itself ends sooner.
        """
        wanted = {status} if isinstance(status, str) else set(status)
        if not wanted or not wanted <= set(Status):
            raise OptionError(f"status must be a set of: {', '.join(Status)}.")
        job = self.get_job(name)
        began, next_call = time.monotonic(), 0.0
        while True:
            state, now = job.awaited_state(began), time.monotonic()
            # A short job may run and end between two looks.
            is_reached = state.status in wanted or (state.status is Status.COMPLETE and Status.RUNNING in wanted)
            if is_reached or state.status.is_final or now >= next_call:
                next_call = now + polling_interval
                for callback in callbacks or ():
                    callback(job)
            if state.status.is_final and job.folder.record.work == "function":
                delivery.bring_files(job.folder)
            if is_reached:
                return job
            if state.status.is_final:
                raise TrainerError(f"Job {job.name} has ended as {state.status}. {state.reason}".strip())
            if now - began >= timeout:
                raise TimeoutError(f"Job {job.name} is still {state.status} after {timeout:g} s.")
            time.sleep(POLL_S)

    def delete_job(self, name: str) -> None:
        find_job(name, self._where(), is_strict=True).delete()
