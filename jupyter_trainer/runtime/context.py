"""`this_job`: what code can know about, and tell, the job that it runs in."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

from .folder.layout import Layout
from .rank import link


def _number(variable: str, default: int) -> int:
    return int(os.environ.get(variable, default)) if link.in_job() else default


class ThisJob:
    """The running job. In a plain cell it is rank 0 of 1, its folders are temporary, and `report` keeps nothing."""

    def __init__(self) -> None:
        self.read_environment()

    def read_environment(self) -> None:
        self.rank = link.rank
        self.world_size = _number("WORLD_SIZE", 1)
        self.local_rank = _number("LOCAL_RANK", 0)
        self.attempt = _number("TORCHELASTIC_RESTART_COUNT", 0)
        self.role = os.environ.get(link.ROLE, "worker")
        self._next_step = 0

    @property
    def logdir(self) -> Path:
        """A folder for TensorBoard's event files, which are kept with the job. `--logdir` chooses it."""
        folder = Path(os.environ[link.LOGDIR]) if link.in_job() else self._layout.logdir
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    @property
    def checkpoint_dir(self) -> Path:
        """A folder for checkpoints, kept with the job and between its attempts."""
        folder = Path(os.environ[link.CHECKPOINTS]) if link.in_job() else self._layout.checkpoints
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def report(self, step: int | None = None, **metrics: Any) -> None:
        """Record numbers for `Job.metrics()`. Without `step`, the one after the last is taken."""
        number = self._next_step if step is None else _plain("step", step)
        values = {name: _plain(name, value) for name, value in metrics.items()}
        self._next_step = number + 1
        if link.in_job():
            link.tell_soon({"kind": "metrics", "step": number, "values": values})

    @cached_property
    def _layout(self) -> Layout:
        import tempfile

        return Layout(Path(tempfile.mkdtemp(prefix="this-job-")))

    def __reduce__(self) -> str:
        return "this_job"

    def __repr__(self) -> str:
        return f"<this_job: rank {self.rank} of {self.world_size}>" if link.in_job() else "<this_job: not in a job>"


def _plain(name: str, value: Any) -> Any:
    if value is None or isinstance(value, (int, float, str)):
        return value
    try:
        number = value.item() if hasattr(value, "item") else value
        return number if isinstance(number, int) else float(number)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"report() takes single numbers, but {name} is a {type(value).__name__}") from None


this_job = ThisJob()
