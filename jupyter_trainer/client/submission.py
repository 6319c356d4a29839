"""From options and some work to a started job."""

import os
import secrets
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from .. import console
from ..backends import backend_class
from ..capture.payload import RESULT, Payload, portable_path
from ..errors import OptionError, TrainerError
from ..jobs import home
from ..jobs.folder import JobFolder, Record
from ..options.requirements import requirements_text
from ..options.spec import JobSpec
from ..runtime.layout import save
from ..runtime.plan import Plan
from .job import Job


class Submission:
    """Checks the options when it is made, which is cheap, so that this comes before any pickling."""

    def __init__(
        self,
        spec: JobSpec,
        stem: str = "train",
        *,
        also_noted: frozenset[str] = frozenset(),
        index_urls: Sequence[str] = (),
    ) -> None:
        self.spec = spec
        self.name = spec.name or home.fresh_name(stem)
        self.backend = backend_class(spec.backend)(spec)
        self._notes = self.backend.review(also_noted)
        for name in spec.secret_env:
            if name not in os.environ:
                raise OptionError(
                    f"--secret-env {name}: there is no such environment variable here. Set it first."
                )
        for path in spec.include:
            if not Path(path).expanduser().exists():
                raise OptionError(f"--include {path}: there is no such file or folder in {Path.cwd()}.")
        requirements = requirements_text(spec)
        indexes = "".join(f"--{'extra-' * bool(i)}index-url {url}\n" for i, url in enumerate(index_urls))
        self.plan = Plan(
            self.name,
            nodes=spec.nodes,
            nproc=spec.processes_per_node,
            working_dir=self.backend.working_dir(),
            timeout_s=spec.timeout,
            start_timeout_s=spec.start_timeout,
            requirements=requirements and indexes + requirements,
            own_env=[*spec.env, *spec.secret_env],
        )
        for note in self._notes:
            console.note(note)

    def start_command(self, command: str) -> Job:
        self.plan.command = command
        return self._start("command", None)

    def start_function(self, payload: Payload) -> Job:
        self.plan.only = [RESULT]
        return self._start("function", payload)

    def start_cell(self, payload: Payload) -> Job:
        source, plan = payload.source, self.plan
        plan.future_flags, plan.shows_value, plan.timed = (
            source.future_flags,
            source.shows_value,
            source.timed,
        )
        plan.only = [] if self.spec.no_return else list(self.spec.outputs) or None
        return self._start("cell", payload)

    def _start(self, work: str, payload: Payload | None) -> Job:
        """If this fails or is interrupted, nothing of the job is left."""
        folder = home.create(self.name)
        try:
            with folder.lock():
                self._fill(folder, work, payload)
                self.backend.start(folder, {name: os.environ[name] for name in self.spec.secret_env})
        except BaseException as error:
            self.backend.remove(folder)
            shutil.rmtree(folder.path, ignore_errors=True)
            if isinstance(error, OSError):
                raise TrainerError(
                    f"The job could not be started in {folder.path}: {error}. Try {console.command('doctor')}."
                ) from None
            raise
        return Job(folder)

    def _fill(self, folder: JobFolder, work: str, payload: Payload | None) -> None:
        self.plan.name, self.plan.sys_path = folder.name, portable_path()
        folder.secret.write_text(secrets.token_hex(32))
        size = payload.write(folder) if payload else 0
        save(folder.plan, self.plan)
        folder.write_record(
            Record(folder.name, self.name, work, time.time(), os.getcwd(), self.spec.chosen(), size)
        )
