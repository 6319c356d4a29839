"""The commands, for both `%train COMMAND` and `jupyter trainer COMMAND`."""

import json
import shlex
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import humanize

from .. import backends, console
from ..backends.base import Finding
from ..client import cleaning
from ..client.job import Job
from ..client.registry import all_jobs, find_job
from ..client.submission import Submission
from ..errors import OptionError, TrainerError, did_you_mean
from ..jobs import logs
from ..options import config, values
from ..options.parser import HelpRequested, Parser, given_options
from ..options.spec import OPTIONS, JobSpec, names_in
from . import dry_run, tables
from .following import follow

_WHERE = names_in("Where") - {"name"}
_ARGUMENTS: dict[str, tuple[tuple[str, ...], dict[str, Any]]] = {
    "job": (("job",), {"nargs": "?", "metavar": "NAME", "help": "the job (default: the latest)"}),
    "json": (("--json",), {"action": "store_true", "help": "print JSON"}),
    "follow": (("-f", "--follow"), {"action": "store_true", "help": "go on until the job ends"}),
    "tail": (("-t", "--tail"), {"metavar": "N", "help": "only the last N lines"}),
    "instance": (("-i", "--instance"), {"default": "0", "help": "a rank, an instance, or all (default: rank 0)"}),
    "names": (("names",), {"nargs": "*", "metavar": "VAR", "help": "only these variables"}),
    "age": (("--older-than",), {"default": "7d", "metavar": "DURATION", "help": "since it ended (default 7d)"}),
    "all": (("--all",), {"action": "store_true", "help": "every job that has ended"}),
    "command": (("command",), {"nargs": "+", "metavar": "COMMAND", "help": "a shell command, in quotes"}),
    "here": (("--here-only",), {"action": "store_true", "help": "only forget it, as when its cluster is gone"}),
    "reset": (("--reset",), {"action": "store_true", "help": "forget this kernel's defaults"}),
}


@dataclass(frozen=True)
class Call:
    """One use of a command."""

    arguments: Namespace
    options: dict[str, Any]
    expand: Callable[[str], str]
    verbatim: Callable[[str], str]

    def job(self) -> Job:
        return find_job(self.arguments.job and self.expand(self.arguments.job), self.options)

    def value(self, flag: str, read: Callable[[Any], Any]) -> Any:
        given = getattr(self.arguments, flag[2:].replace("-", "_"))
        try:
            return None if given is None else read(self.expand(given))
        except ValueError as expected:
            raise OptionError(f"{flag} {expected}.") from None

    def chosen_backend(self) -> str | None:
        """The backend that the line itself chooses, for commands that otherwise cover all."""
        if not self.options.keys() & {"backend", "profile"}:
            return None
        name = config.resolve(self.options).backend
        backends.backend_class(name)
        return name

    def answer(self, facts: Any, text: Callable[[], str]) -> None:
        console.answer(json.dumps(facts, indent=2) if self.arguments.json else text())


@dataclass(frozen=True)
class Command:
    run: Callable[[Call], Any]
    arguments: tuple[str, ...]
    options: frozenset[str]

    @property
    def summary(self) -> str:
        return self.run.__doc__ or ""


COMMANDS: dict[str, Command] = {}


def _command(name: str, *arguments: str, options: frozenset[str] = _WHERE) -> Callable[[Callable[[Call], Any]], None]:
    return lambda run: COMMANDS.update({name: Command(run, arguments, options)})


def _program() -> str:
    return "%train" if console.shell() else "jupyter trainer"


def parser_for(name: str) -> Parser:
    command = COMMANDS[name]
    parser = Parser(f"{_program()} {name}", command.summary)
    for flags, settings in map(_ARGUMENTS.__getitem__, command.arguments):
        parser.add_argument(*flags, **settings)
    parser.add_options(command.options)
    return parser


def overview() -> str:
    listing = tables.table([], [(f"  {name}", command.summary) for name, command in COMMANDS.items()])
    return f"{_program()} COMMAND [--help]\n\n{listing}"


def run(words: Sequence[str], expand: Callable[[str], str] = str, verbatim: Callable[[str], str] = str) -> Any:
    """Returns what the cell is to show, if anything."""
    if not words or words[0] in ("help", "-h", "--help"):
        return console.answer(overview())
    name = verbatim(words[0])
    if name not in COMMANDS:
        advice = " To run a cell as a job, write %%train." if name.startswith("-") and console.shell() else ""
        advice = advice or did_you_mean(name, COMMANDS) or f" Choose from: {', '.join(COMMANDS)}."
        raise OptionError(f'There is no command "{name}".{advice}')
    try:
        arguments = parser_for(name).read(words[1:], verbatim)
    except HelpRequested as text:
        return console.answer(str(text))
    return COMMANDS[name].run(Call(arguments, given_options(arguments, expand, verbatim), expand, verbatim))


@_command("list", "json")
def _list(call: Call) -> None:
    """Show the jobs on all backends."""
    jobs = all_jobs(call.options, call.chosen_backend())
    if call.arguments.json:
        console.answer(json.dumps([tables.summary(job) for job in jobs], indent=2))
    else:
        console.answer(tables.list_text(jobs) if jobs else "No jobs yet. Put %%train on a cell to start one.")


@_command("get", "job", "json")
def _get(call: Call) -> None:
    """Show a job's details, instances and events."""
    facts = tables.details(call.job())
    call.answer(facts, lambda: tables.details_text(facts))


@_command("logs", "job", "follow", "tail", "instance")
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


@_command("attach", "job")
def _attach(call: Call) -> Any:
    """Follow a job from its start as if its cell were running here, and bring its results."""
    return follow(call.job())


@_command("pull", "job", "names")
def _pull(call: Call) -> None:
    """Bring the results of a job that has ended."""
    call.job().pull(*(name for word in call.arguments.names for name in call.expand(word).split(",") if name))


@_command("stop", "job")
def _stop(call: Call) -> None:
    """End a job, and keep its log and its variables so far."""
    job = call.job()
    job.stop()
    console.answer(f"Job {job.name} is {job.status}.")


@_command("delete", "job", "here")
def _delete(call: Call) -> None:
    """End a job and remove everything of it."""
    job = call.job()
    job.delete(here_only=call.arguments.here_only)
    console.answer(f"Job {job.name} is deleted.")


@_command("clean", "age", "all")
def _clean(call: Call) -> None:
    """Remove old jobs and unused package environments."""
    age_s = 0 if call.arguments.all else call.value("--older-than", values.duration)
    removed, freed = cleaning.clean(age_s, call.chosen_backend())
    rest = f" Jobs that ended in the last {call.arguments.older_than} stay; --all removes those too." if age_s else ""
    console.answer(
        f"Removed {len(removed)} job{'s' * (len(removed) != 1)} and freed {humanize.naturalsize(freed)}.{rest}"
    )


@_command("submit", "command", options=frozenset(OPTIONS) - names_in("Variables"))
def _submit(call: Call) -> None:
    """Run a shell command as a background job."""
    words, options = [call.verbatim(word) for word in call.arguments.command], call.options
    if words[0] in ("tf", "pytorch") and words[1:]:
        options = {"backend": "kubernetes", "kind": f"{words.pop(0)}job"} | options
    command = shlex.join(words) if words[1:] else words[0]
    if not command.strip():
        raise OptionError('submit needs a command, such as "python train.py".')
    if "bind_as" in options and not console.shell():
        raise OptionError("--as binds a notebook variable, and a shell has none. Use --name.")
    submission = Submission(config.resolve(options), "run")
    submission.take_command(command)
    if submission.spec.dry_run:
        return console.answer(dry_run.describe(submission))
    job = submission.start()
    if submission.spec.bind_as and console.shell():
        console.shell().user_ns[submission.spec.bind_as] = job
    return console.answer(f"Job {job.name} is submitted. {console.command(f'logs {job.name} -f')} follows it.")


@_command("config", "json", "reset", options=frozenset(OPTIONS))
def _config(call: Call) -> None:
    """Show the defaults, or set some for this kernel."""
    if call.options.keys() - {"profile"} and not console.shell():
        places = " or ".join(map(str, config.config_files()))
        raise OptionError(f"A shell has no kernel to keep defaults for. Write them in {places}.")
    if call.arguments.reset:
        config.kernel_defaults.clear()
    if call.options:
        backends.backend_class(config.resolve(call.options).backend)
        stack = [config.Layer("", config.kernel_defaults), config.Layer("", call.options)]
        config.kernel_defaults = config.merge(stack)
    layers = config.layers({})
    merged = {"backend": JobSpec().backend} | config.merge(layers)
    sources = {name: layer.source for layer in layers for name in layer.options}
    rows = [
        (OPTIONS[name].flag, json.dumps(value, ensure_ascii=False).strip('"'), sources.get(name, "default"))
        for name, value in merged.items()
    ]
    facts = {OPTIONS[name].flag[2:]: value for name, value in merged.items()}
    call.answer(facts, lambda: tables.table(["OPTION", "VALUE", "FROM"], rows))


@_command("doctor", "json")
def _doctor(call: Call) -> None:
    """Check each backend, and say how to mend it."""
    spec = config.resolve(call.options)
    rows = []
    # `container` is one of the two engines.
    everywhere = [name for name in backends.names() if name != "container" or name == spec.backend]
    for name in [spec.backend] if call.chosen_backend() else everywhere:
        try:
            findings = backends.backend_class(name)(replace(spec, backend=name)).check()
        except TrainerError as error:
            findings = [Finding("cannot be used", str(error))]
        rows += [
            {"backend": name, "ok": not each.remedy, "finding": each.text, "remedy": each.remedy} for each in findings
        ]
    lines = [
        (row["backend"], "ok" if row["ok"] else "FAULT", f"{row['finding']}\n{row['remedy']}".strip()) for row in rows
    ]
    call.answer(rows, lambda: tables.table(["BACKEND", "STATE", "FINDING"], lines))
    if any(row["backend"] == spec.backend and not row["ok"] for row in rows):
        raise TrainerError(f"Jobs would go to the {spec.backend} backend, which has a fault. Mend it as shown above.")
