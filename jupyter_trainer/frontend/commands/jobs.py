"""The commands that start, show and end jobs."""

import json
import shlex
import sys
from collections import deque
from itertools import islice
from typing import Any

import humanize

from ... import cleaning, console, interrupts
from ...backends import orphans
from ...backends.configs import arena_options
from ...client import warm
from ...client.registry import all_jobs
from ...client.results.written_files import works_in_place
from ...client.submitting.submission import Submission
from ...errors import OptionError
from ...jobs import logs
from ...options import config, values
from ...options.spec import OPTIONS, names_in
from .. import dry_run, tables
from ..following import follow
from ..links import announce_tensorboard
from .dispatch import Call, command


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
    """Show a job's details, instances and events."""
    facts = tables.details(call.job())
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


@command("attach", "job")
def _attach(call: Call) -> Any:
    """Follow a job from its start as if its cell were running here, and bring its results."""
    return follow(call.job())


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
    """End a job, and keep its log and its variables so far."""
    job = call.job(is_strict=True)
    job.stop()
    console.answer(f"Job {job.name} is {job.status}.")


@command("delete", "job", "here")
def _delete(call: Call) -> None:
    """End a job and remove everything of it."""
    job = call.job(is_strict=True)
    job.delete(here_only=call.arguments.here_only)
    console.answer(f"Job {job.name} is deleted.")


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


@command("submit", "command", options=frozenset(OPTIONS) - names_in("Variables"))
def _submit(call: Call) -> None:
    """Run a shell command as a background job."""
    words, options = [call.verbatim(word) for word in call.arguments.command], call.options
    if words[1:] and (arenas := arena_options(words[0])):
        words, options = words[1:], arenas | options
    line = shlex.join(words) if words[1:] else words[0]
    if not line.strip():
        raise OptionError('submit needs a command, such as "python train.py".')
    if "bind_as" in options and not console.shell():
        raise OptionError("--as binds a notebook variable, and a shell has none. Use --name.")
    submission = Submission(config.resolve(options), "run")
    submission.take_command(line)
    if submission.spec.dry_run:
        return console.answer(dry_run.describe(submission))
    with interrupts.held():
        job = submission.start()
        if submission.spec.bind_as and console.shell():
            console.shell().user_ns[submission.spec.bind_as] = job
        console.answer(f"Job {job.name} is submitted. {console.command(f'logs {job.name} -f')} follows it.")
    if not submission.spec.tensorboard:
        return None
    if console.shell():
        return announce_tensorboard(job)
    return console.note(f"{console.command(f'tensorboard {job.name}')} serves its TensorBoard.")
