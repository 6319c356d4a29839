"""The commands that compare jobs, and hand them to someone else."""

import os
from pathlib import Path

from humanize import naturalsize

from ... import console
from ...client import comparison
from ...client.job import Job
from ...client.registry import find_jobs, stored_jobs
from ...client.results import saved_jobs
from ...errors import JobNotFoundError
from ...sweeps import finding
from ..comparisons import Board, text_of
from .dispatch import Call, command

_RECENT = 10


@command("compare", "runs", "json")
def _compare(call: Call) -> None:
    """Show runs side by side: the inputs that differ, last metrics, small results and curves."""
    names = call.names(call.arguments.runs)
    jobs = finding.find_all(names, call.options) if names else _recent()
    if console.shell() and not call.arguments.json:
        return Board("Comparison", jobs, "answer").show()
    rows = comparison.compare([comparison.Run(job) for job in jobs])
    return call.answer(rows, lambda: text_of(rows))


def _recent() -> list[Job]:
    """List this notebook's latest jobs; or this folder's, in a shell or a kernel that does not know its notebook."""
    notebook = Path(os.environ.get("JPY_SESSION_NAME", ""))
    jobs = [job for job in stored_jobs() if job.folder.record.folder == os.getcwd()]
    if console.shell() and notebook.suffix == ".ipynb":
        jobs = [job for job in jobs if job.folder.record.notebook == notebook.name]
    if not jobs:
        raise JobNotFoundError(f"No job was started from here. Name some; {console.command('list')} shows all.")
    return jobs[-_RECENT:]


@command("diff", "first", "second")
def _diff(call: Call) -> None:
    """Show what differs in two jobs' cells, helpers, small inputs and options."""
    one, other = find_jobs([call.expand(name) for name in (call.arguments.first, call.arguments.second)], call.options)
    console.answer(comparison.diff(one.folder, other.folder))


@command("save", "job", "output")
def _save(call: Call) -> None:
    """Write a job that has ended to one file, for `load`."""
    job, path = call.job(), Path(call.expand(call.arguments.output)).expanduser()
    saved_jobs.save(job, path)
    has = (
        "cell and output; its variables stay with its session"
        if job.folder.spec.session
        else "cell, output and variables"
    )
    console.answer(f"Job {job.name} is in {path} ({naturalsize(path.stat().st_size)}), with its {has}.")


@command("load", "saved")
def _load(call: Call) -> None:
    """Store a job from a file that `save` has written."""
    job = saved_jobs.load(Path(call.expand(call.arguments.saved)).expanduser())
    console.answer(
        f"Job {job.name} is loaded. `get`, `logs`, `compare` and `diff` only read it. Pulling it or attaching to it "
        "runs its code, so do that only if you trust whoever saved it."
    )
