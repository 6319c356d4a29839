"""The commands that start, show and end jobs."""

import json
import os
import shlex
import shutil
import sys
from collections import deque
from itertools import islice
from pathlib import Path
from typing import Any

import humanize

from ... import cleaning, console, interrupts
from ...backends import orphans
from ...backends.configs import arena_options
from ...client import warm
from ...client.job import Job
from ...client.registry import all_jobs
from ...client.results import delivery
from ...client.results.written_files import works_in_place
from ...client.submitting import rerun
from ...client.submitting.submission import Submission
from ...errors import OptionError, TrainerError
from ...jobs import logs
from ...options import config, values
from ...options.spec import OPTIONS, names_in
from ...runtime.status import Status
from ...sweeps import finding
from ...sweeps.sweep import Sweep
from .. import dry_run, sweeps, tables
from ..following import follow
from ..links import announce_tensorboard
from .dispatch import WHERE, Call, command


@command("list", "json")
def _list(call: Call) -> None:
    """Show the jobs on all backends."""
    jobs = all_jobs(call.options, call.chosen_backend())
    if call.arguments.json:
        console.answer(json.dumps([tables.with_metrics(job) for job in jobs], indent=2))
    else:
        console.answer(tables.list_text(jobs) if jobs else "No jobs yet. Put %%train on a cell to start one.")


@command("get", "job", "json")
def _get(call: Call) -> None:
    """Show a job's details, instances and events, or a sweep's trials."""
    if isinstance(found := call.job_or_sweep(), Sweep):
        facts = sweeps.details(found)
        call.answer(facts, lambda: sweeps.details_text(facts))
    else:
        facts = tables.details(found)
        call.answer(facts, lambda: tables.details_text(facts))


@command("logs", "job", "follow", "tail", "instance")
def _logs(call: Call) -> None:
    """Print a job's full log."""
    job, tail = call.job(), call.value("--tail", values.at_least(0))
    instance = call.value("--instance", str)
    pieces = job.log_text(call.arguments.follow, instance)
    if tail is not None:
        so_far = islice(pieces, sum(1 for _ in job.log_text(False, instance)))
        sys.stdout.writelines(deque(logs.lines(so_far, keep_ends=True), maxlen=tail))
    for piece in pieces:
        sys.stdout.write(piece)
        sys.stdout.flush()


@command("attach", "job", options=WHERE | {"bind_as"})
def _attach(call: Call) -> Any:
    """Follow a job or a sweep as if its cell were running here, and bring a job's results."""
    _refuse_binding_in_a_shell(call)
    _bind(call, found := call.job_or_sweep())
    if isinstance(found, Job):
        return follow(found)
    finding.claim(found)
    with interrupts.held():
        sweeps.follow(found)
    return console.note(sweeps.how_to_pull(found, call.options.get("bind_as"))) if console.shell() else None


def _refuse_binding_in_a_shell(call: Call) -> None:
    if "bind_as" in call.options and not console.shell():
        raise OptionError("--as binds a notebook variable, and a shell has none. Use --name.")


def _bind(call: Call, value: Job | Sweep) -> None:
    if name := call.options.get("bind_as"):
        console.shell().user_ns[name] = value


@command("wait", "awaited")
def _wait(call: Call) -> None:
    """Wait until jobs or sweeps have ended, and fail unless all are Complete."""
    names: list[str | None] = [*call.names(call.arguments.awaited)]
    awaited = [finding.find(name, call.options) for name in names or [None]]
    for found in awaited:
        finding.claim(found)
    for found in awaited:
        found.wait()
        console.answer(_outcome(found))
    jobs = [job for found in awaited for job in finding.jobs_of(found) if job.folder.exists]
    if unfinished := [job for job in jobs if job.status is not Status.COMPLETE]:
        others = f" {_counted(len(unfinished) - 1, 'other job')} did not complete either." if unfinished[1:] else ""
        raise TrainerError(f"{delivery.trouble(unfinished[0].folder, unfinished[0].state())}{others}")


def _outcome(found: Job | Sweep) -> str:
    return (
        f"Sweep {found.name}: {found.counts()}." if isinstance(found, Sweep) else f"Job {found.name} is {found.status}."
    )


@command("rerun", "job", options=frozenset(OPTIONS) - rerun.SETTLED)
def _rerun(call: Call) -> None:
    """Run a job's stored cell and inputs again in the background; of a sweep, the trials that are not Complete."""
    _refuse_binding_in_a_shell(call)
    found, options = call.job_or_sweep(), {name: value for name, value in call.options.items() if name != "bind_as"}
    with interrupts.held():
        if isinstance(found, Sweep):
            before = set(found.jobs)
            started = [job for job in found.rerun_with(options).jobs if job not in before]
            told = f"Sweep {found.name} runs {_counted(len(started), 'trial')} again."
        else:
            started = [found := rerun.Rerun(found.folder, options).start()]
            told = f"Job {found.name} is submitted."
        _bind(call, found)
        if started:
            console.answer(f"{told} {console.command(f'attach {found.name}')} follows it.")
    if started and options.get("tensorboard") and console.shell():
        announce_tensorboard(*started)


@command("files", "job", "json")
def _files(call: Call) -> None:
    """Show the files that a remote job has written so far."""
    rows = (job := call.job()).files()
    if works_in_place(job.folder):
        call.answer(rows, lambda: f"Job {job.name} works in the notebook's own folder, so all that it writes is here.")
    else:
        call.answer(rows, lambda: tables.files_text(rows) if rows else f"Job {job.name} has written no files.")


@command("pull", "job", "names", "paths")
def _pull(call: Call) -> None:
    """Bring the results of a job that has ended, or some files of one that runs."""
    call.job().pull(*call.names(call.arguments.names), files=list(map(call.expand, call.arguments.file)))


@command("stop", "job")
def _stop(call: Call) -> None:
    """End a job or a sweep, and keep its log and its variables so far."""
    (found := call.job_or_sweep(is_strict=True)).stop()
    console.answer(_outcome(found))


@command("delete", "job", "here")
def _delete(call: Call) -> None:
    """End a job or a sweep, and remove everything of it."""
    (found := call.job_or_sweep(is_strict=True)).delete(here_only=call.arguments.here_only)
    console.answer(f"{type(found).__name__} {found.name} is deleted.")


@command("clean", "age", "all")
def _clean(call: Call) -> None:
    """Remove old jobs, idle warm instances and unused data."""
    age_s = 0 if call.arguments.all else call.value("--older-than", values.duration)
    # The jobs first, as one that turns out to have ended leaves its instances idle.
    removed, freed = cleaning.clean(age_s, call.chosen_backend())
    ended = warm.end_idle(call.chosen_backend())
    if ended:  # They have kept the caches of their hosts in use.
        orphans.remove_all(call.chosen_backend(), age_s)
    rest = f" Jobs that ended in the last {call.arguments.older_than} stay; --all removes those too." if age_s else ""
    jobs = _counted(len(removed), "job")
    instances = f" Ended {_counted(ended, 'warm instance')}." if ended else ""
    console.answer(f"Removed {jobs} and freed {humanize.naturalsize(freed)}.{instances}{rest}")


def _counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


@command("submit", "command", "parameters", "notebook", options=frozenset(OPTIONS) - names_in("Variables"))
def _submit(call: Call) -> None:
    """Run a shell command or a notebook's file as a background job."""
    words, options = [call.verbatim(word) for word in call.arguments.command], call.options
    if words[1:] and (arenas := arena_options(words[0])):
        words, options = words[1:], arenas | options
    line = shlex.join(words) if words[1:] else words[0]
    if not line.strip():
        raise OptionError('submit needs a command, such as "python train.py".')
    _refuse_binding_in_a_shell(call)
    spec, output = config.resolve(options), call.value("--output", values.path)
    parameters = list(map(call.expand, call.arguments.param))
    if path := _notebook_in(call):
        from ...client.submitting.notebook_jobs import submission_of  # nbformat is slow to import.

        with submission_of(path, spec, parameters, output) as submission:
            return _start(submission)
    if parameters or output:
        raise OptionError("--param and -o are for a FILE.ipynb. Put a command in quotes, with all of its own options.")
    submission = Submission(spec, "run")
    submission.take_command(line)
    return _start(submission)


def _notebook_in(call: Call) -> Path | None:
    """Find the notebook that `submit` was given. A command, such as "papermill a.ipynb b.ipynb", may end like one."""
    first, *others = call.arguments.command
    if others or not call.verbatim(first).lower().endswith(".ipynb"):
        return None
    path = Path(call.verbatim(first)).expanduser()
    return path if os.path.exists(path) or not shutil.which(str(path).split()[0]) else None


def _start(submission: Submission) -> None:
    if submission.spec.dry_run:
        return console.answer(dry_run.describe(submission))
    with interrupts.held():
        job = submission.start()
        if submission.spec.bind_as and console.shell():
            console.shell().user_ns[submission.spec.bind_as] = job
        console.answer(f"Job {job.name} is submitted. {console.command(f'logs {job.name} -f')} follows it.")
        if output := submission.plan.notebook_output:
            console.note(f"The notebook with its outputs will be {output}.")
    if not submission.spec.tensorboard:
        return None
    if console.shell():
        return announce_tensorboard(job)
    return console.note(f"{console.command(f'tensorboard {job.name}')} serves its TensorBoard.")
