"""Declares, parses and calls the commands."""

import json
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ... import backends, console
from ...client.job import Job
from ...errors import OptionError, did_you_mean
from ...options import config
from ...options.parser import HelpRequested, Parser, given_options
from ...options.spec import names_in
from ...sweeps import finding
from ...sweeps.sweep import Sweep

WHERE = names_in("Where") - {"name"}
_ARGUMENTS: dict[str, tuple[tuple[str, ...], dict[str, Any]]] = {
    "job": (("job",), {"nargs": "?", "metavar": "NAME", "help": "the job (default: the latest)"}),
    "json": (("--json",), {"action": "store_true", "help": "print JSON"}),
    "follow": (("-f", "--follow"), {"action": "store_true", "help": "go on until the job ends"}),
    "tail": (("-t", "--tail"), {"metavar": "N", "help": "only the last N lines"}),
    "instance": (("-i", "--instance"), {"default": "0", "help": "a rank, an instance, or all (default: rank 0)"}),
    "names": (("names",), {"nargs": "*", "metavar": "VAR", "help": "only these variables"}),
    "paths": (("--file",), {"action": "append", "default": [], "metavar": "PATH", "help": "only this file or folder"}),
    "age": (("--older-than",), {"default": "7d", "metavar": "DURATION", "help": "since it ended (default 7d)"}),
    "all": (("--all",), {"action": "store_true", "help": "every job that has ended"}),
    "command": (("command",), {"nargs": "+", "metavar": "COMMAND", "help": "a shell command in quotes, or FILE.ipynb"}),
    "parameters": (("--param",), {"action": "append", "default": [], "metavar": "K=V", "help": "of a notebook"}),
    "notebook": (("-o", "--output"), {"metavar": "FILE", "help": "where a notebook comes back with its outputs"}),
    "here": (("--here-only",), {"action": "store_true", "help": "only forget it, as when its cluster is gone"}),
    "jobs": (("jobs",), {"nargs": "*", "metavar": "NAME", "help": "the jobs to compare (default: the latest)"}),
    "runs": (("runs",), {"nargs": "*", "metavar": "NAME", "help": "the jobs (default: this notebook's latest ten)"}),
    "awaited": (
        ("awaited",),
        {"nargs": "*", "metavar": "NAME", "help": "the jobs or sweeps (default: the latest job)"},
    ),
    "first": (("first",), {"metavar": "A", "help": "a job"}),
    "second": (("second",), {"metavar": "B", "help": "another"}),
    "saved": (("saved",), {"metavar": "FILE", "help": "a file that `save` has written"}),
    "subject": (("subject",), {"nargs": "?", "default": "node", "metavar": "node|job", "help": "(default: node)"}),
    "port": (("port",), {"metavar": "[LOCAL:]PORT", "help": "the job's port, and the one here (default: a free one)"}),
    "node": (("-i", "--instance"), {"default": "0", "help": "a rank or an instance (default: rank 0)"}),
    "pod": (("--pod",), {"help": "any pod, in place of a job"}),
    "rank": (("--rank",), {"metavar": "N", "help": "(default: the one that waits for a debugger, or --debug-rank)"}),
    "debugpy": (("--port",), {"metavar": "[LOCAL:]PORT", "help": "a pod's debugpy (default 5678); for a job, LOCAL"}),
    "vscode": (("--vscode",), {"action": "store_true", "help": "add it to .vscode/launch.json"}),
    "file": (("file",), {"metavar": "FILE", "help": "the workflow's YAML"}),
    "output": (("-o", "--output"), {"required": True, "metavar": "PATH", "help": "the file to write"}),
    "format": (("--format",), {"default": "script", "metavar": "script|yaml|kfp|flyte", "help": "(default: script)"}),
    "param": (("--param",), {"action": "append", "default": [], "metavar": "VAR", "help": "make it a parameter"}),
    "verb": (("verb",), {"nargs": "?", "choices": ["list"]}),
    "session": (("session",), {"metavar": "NAME", "help": "the session"}),
    "discard": (("--discard",), {"action": "store_true", "help": "give up what it keeps"}),
    "run": (("--run",), {"action": "store_true", "help": "also run a tiny job, with the options given"}),
    "reset": (("--reset",), {"action": "store_true", "help": "forget this kernel's defaults"}),
}


@dataclass(frozen=True)
class Call:
    """One use of a command."""

    arguments: Namespace
    options: dict[str, Any]
    expand: Callable[[str], str]
    verbatim: Callable[[str], str]

    def job(self, *, of_anyone: bool = False) -> Job:
        name = self.arguments.job and self.expand(self.arguments.job)
        found = finding.find(name, self.options, of_anyone=of_anyone)
        if isinstance(found, Sweep):
            raise OptionError(f"{name} is a sweep. Name one of its trials, such as {found.jobs[0].name}.")
        return found

    def job_or_sweep(self, *, is_strict: bool = False) -> Job | Sweep:
        name = self.arguments.job and self.expand(self.arguments.job)
        return finding.find(name, self.options, is_strict=is_strict)

    def names(self, words: Sequence[str]) -> list[str]:
        """Expand the words, each of which may hold several names between commas."""
        return [name for word in words for name in self.expand(word).split(",") if name]

    def value(self, flag: str, read: Callable[[Any], Any], label: str = "") -> Any:
        given = getattr(self.arguments, flag[2:].replace("-", "_"))
        try:
            return None if given is None else read(self.expand(given))
        except ValueError as expected:
            raise OptionError(f"{label or flag} {expected}.") from None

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


def command(name: str, *arguments: str, options: frozenset[str] = WHERE) -> Callable[[Callable[[Call], Any]], None]:
    return lambda run: COMMANDS.update({name: Command(run, arguments, options)})


def _program() -> str:
    return "%train" if console.shell() else "jupyter trainer"


def parser_for(name: str) -> Parser:
    entry = COMMANDS[name]
    parser = Parser(f"{_program()} {name}", entry.summary)
    for flags, settings in map(_ARGUMENTS.__getitem__, entry.arguments):
        parser.add_argument(*flags, **settings)
    parser.add_options(entry.options)
    return parser


def overview() -> str:
    # Not by `tables`, as `%load_ext` asks for this, and importing tabulate would make it a tenth slower.
    width = max(map(len, COMMANDS))
    listing = "\n".join(f"  {name:{width}}  {entry.summary}" for name, entry in COMMANDS.items())
    return f"{_program()} COMMAND [--help]\n\n{listing}"


def run(words: Sequence[str], expand: Callable[[str], str] = str, verbatim: Callable[[str], str] = str) -> Any:
    """Run the command that the words give. Returns what the cell is to show, if anything."""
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
