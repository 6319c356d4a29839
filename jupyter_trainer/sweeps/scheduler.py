"""Starts a sweep: stores all its trials, on one copy of the inputs, and starts them in turn from a thread."""

import itertools
import math
import os
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from .. import console, interrupts
from ..backends import InstanceLayout
from ..backends.capabilities import StartsSweeps
from ..client.job import Job
from ..client.submitting.submission import Submission
from ..errors import OptionError, TrainerError
from ..jobs import home
from ..jobs.folder import JobFolder
from ..options import values
from ..options.spec import JobSpec
from ..runtime import limits
from ..runtime.status import Status
from ..workers import supervision
from ..workers.input_servers import InputServer
from ..workers.phase import EndRequest
from .sweep import Sweep

_TURN_S = 0.1
_LENT_BYTES = 1 << 20


def choices_of(spec: JobSpec, namespace: dict[str, Any]) -> dict[str, list[Any]]:
    """Evaluate each `--sweep` in the notebook's namespace, and return its values by name."""
    choices = {}
    for name, text in spec.sweep.items():
        try:
            given = eval(text, dict(namespace))
            values.variable(name)
        except Exception as error:
            raise OptionError(f"--sweep {name}={text}: {error}. Write it like lr=[0.1, 0.01].") from None
        is_list = isinstance(given, Iterable) and not isinstance(given, (str, bytes, dict))
        choices[name] = list(itertools.islice(given, limits.TRIALS + 1)) if is_list else []
        if not choices[name]:
            raise OptionError(f"--sweep {name}={text} needs a list with at least one value, such as [0.1, 0.01].")
    if math.prod(map(len, choices.values())) > limits.TRIALS:
        longest = max(choices, key=lambda name: len(choices[name]))
        raise OptionError(f"A sweep may have at most {limits.TRIALS} trials. Give --sweep {longest} fewer values.")
    return choices


def start(submission: Submission, choices: dict[str, list[Any]]) -> Sweep:
    """Store all trials and start the first. If that fails or is interrupted, nothing of the sweep is left."""
    combinations = itertools.product(*(range(len(each)) for each in choices.values()))
    picks = [dict(zip(choices, combination, strict=True)) for combination in combinations]
    lock = FileLock(home.private_folder("sweeps") / os.urandom(8).hex(), thread_local=False)
    folders: list[JobFolder] = []
    with interrupts.held():
        lock.acquire()
        try:
            for number, pick in enumerate(picks, 1):
                submission.plan.trial = pick
                name = f"{submission.name[:42].rstrip('-')}-t{number}"
                folder = home.create(name, is_fresh=submission.has_fresh_name)
                folder.queued.write_text(lock.lock_file)
                if folders:
                    folder.link_payload_of(folders[0])
                record = folders[0].record if folders else submission.write_inputs(folder)
                submission.complete(folder, replace(record, family=name), submission.summary())
                folders.append(folder)
            if is_queued := isinstance(submission.backend, StartsSweeps):
                interrupts.allowed(
                    lambda: submission.backend.start_sweep(folders, submission.name, submission.variables)
                )
            most = limits.TRIALS if is_queued else _parallel(submission.spec, submission.backend.layout)
            scheduler = _Scheduler(submission, folders, lock, most)
            # Trouble that all trials would have is raised in the cell.
            scheduler.start_next()
        except BaseException:
            for folder in folders:
                with suppress(TrainerError):  # It stays, and `clean` says why.
                    Job(folder).delete()
            _remove(lock)
            raise
        threading.Thread(target=scheduler.run, name=f"sweep {submission.name}", daemon=True).start()
    parameters = [{name: choices[name][index] for name, index in pick.items()} for pick in picks]
    return Sweep(submission.name, list(map(Job, folders)), parameters)


def _remove(lock: BaseFileLock) -> None:
    lock.release()
    Path(lock.lock_file).unlink(missing_ok=True)


def _parallel(spec: JobSpec, layout: InstanceLayout) -> int:
    """How many trials may run at a time."""
    if spec.max_parallel or layout.has_queue:
        return spec.max_parallel or limits.TRIALS
    if spec.gpus and not layout.picks_free_gpus:
        return 1
    return max(1, (os.cpu_count() or 1) // spec.world_size)


class _Scheduler:
    """Starts a sweep's trials in turn. While it holds `lock`, those that wait know that their turn will come."""

    def __init__(self, submission: Submission, folders: list[JobFolder], lock: BaseFileLock, most: int) -> None:
        self._submission, self._waiting, self._lock, self._most = submission, list(folders), lock, most
        self._running: list[Job] = []
        self._input_server: InputServer | None = None

    def run(self) -> None:
        try:
            with console.collected():
                while self._waiting or (self._input_server and self._still_running()):
                    if self._waiting and self._still_running() < self._most:
                        self._start_or_fail()
                    else:
                        time.sleep(_TURN_S)
        finally:
            _remove(self._lock)
            self._drop_input_server()

    def start_next(self) -> None:
        folder = self._waiting[0]
        if len(self._waiting) > 1 and not self._running and not self._input_server:
            self._input_server = self._start_input_server(folder)
        try:
            self._launch(folder)
        except BaseException:
            if not self._running:
                self._drop_input_server()
            raise

    def _launch(self, folder: JobFolder) -> None:
        with suppress(Timeout), (lock := folder.lock()):  # Someone is stopping it, and the next turn sees that.
            if self._input_server:
                folder.input_server.write_text(self._input_server.folder.name)
            self._submission._launch(folder, lock)
            self._running.append(Job(folder))
            self._waiting.remove(folder)

    def _start_or_fail(self) -> None:
        folder, submission = self._waiting[0], self._submission
        try:
            if folder.exists:
                return self._launch(folder)
        except (TrainerError, OSError) as error:
            if submission.spec.gpus and submission.backend.layout.picks_free_gpus and self._running:
                return time.sleep(1)  # Its GPUs will be free when another trial ends.
            with suppress(TrainerError, OSError):  # It has been deleted.
                supervision.request_end(folder, EndRequest(Status.FAILED, str(error)))
        return self._waiting.remove(folder)

    def _still_running(self) -> int:
        with suppress(TrainerError):  # One has just been deleted, and the next count leaves it out.
            self._running = [job for job in self._running if job.folder.exists and not job.status.is_final]
        return len(self._running)

    def _start_input_server(self, first: JobFolder) -> InputServer | None:
        """Start a worker that serves the inputs, if they are large and each trial would have to be sent them."""
        backend = self._submission.backend
        if not backend.is_remote or backend.layout.is_on_users_disk or first.record.bytes_sent < _LENT_BYTES:
            return None
        return InputServer(first, backend, self._submission.name)

    def _drop_input_server(self) -> None:
        server, self._input_server = self._input_server, None
        if server:
            server.end()
