"""`%%train` and `%train`."""

import traceback
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

from IPython.core.error import TryNext
from IPython.core.magic import no_var_expand

from .. import backends, console, interrupts
from ..capture.environment.pip_lines import with_packages_of
from ..capture.inputs.payload import Payload
from ..capture.inputs.source import Source, cell_source
from ..capture.results.exceptions import show_syntax_error_plainly
from ..capture.session.placeholder import placeholders
from ..capture.session.reach import needs_of_job
from ..client.job import Job
from ..client.results import bindings
from ..client.submitting.submission import Submission
from ..jobs import sessions
from ..options import config
from ..options.line import Line
from ..options.parser import HelpRequested, Parser, given_options
from ..options.spec import OPTIONS, JobSpec
from ..runtime.folder.plan import CHOICES
from ..runtime.libraries import in_notebook
from ..runtime.variables import own_modules
from ..runtime.variables.ledger import Ledger
from ..sessions import fetching, shape
from ..sessions.submission import SessionSubmission, catch_up
from ..sweeps import finding
from ..sweeps.choices import choices_of
from ..sweeps.sweep import Sweep
from ..sweeps.sweep import start as start_sweep
from ..workers import waking
from . import cards, commands, dry_run, fetch_on_use, letting_go, sweeps
from .debugging.bridge import Bridge
from .debugging.cell_debugger import remember_cell, with_gutter_breakpoints
from .following import follow
from .links import announce_tensorboard


def register(shell: Any) -> None:
    @no_var_expand
    def train_cell(line: str, cell: str) -> Any:
        try:
            return _run_cell(shell, line, cell)
        except BaseException as error:
            # IPython keeps the last traceback, and our frames in it would keep the inputs alive.
            traceback.clear_frames(error.__traceback__)
            raise

    @no_var_expand
    def train_line(line: str) -> Any:
        words = Line(line, shell.user_ns)
        return commands.run(words.words, words.expand, words.verbatim)

    train_cell.__doc__ = cell_parser().format_help()
    train_line.__doc__ = commands.overview()
    shell.register_magic_function(train_cell, "cell", "train")
    shell.register_magic_function(train_line, "line", "train")
    for key in ("%%train", "%train"):
        shell.set_hook("complete_command", _complete, str_key=key)
    if hasattr(shell, "kernel"):
        cards.register(shell)
        shell.display_formatter.ipython_display_formatter.for_type(Sweep, sweeps.show)
        Bridge.of(shell)  # From now on, it hears of breakpoints with their conditions.
    own_modules.watch()
    in_notebook.prepare()
    fetch_on_use.register(shell)
    letting_go.register(shell)


@cache
def cell_parser() -> Parser:
    parser = Parser(
        "%%train",
        "Run this cell as a job. It gets the variables that it needs, and its changes come back.",
        stray_hint=" The first line takes only options; code goes below it, and commands follow a single %.",
    )
    parser.usage = "%(prog)s [options]"
    parser.add_options(OPTIONS)
    return parser


def _run_cell(shell: Any, line: str, cell: str) -> Any:
    namespace = shell.user_ns
    words = Line(line, namespace)
    try:
        arguments = cell_parser().read(words.words, words.verbatim)
    except HelpRequested as text:
        return console.answer(str(text))
    given, files = given_options(arguments, words.expand, words.verbatim), config.Files()
    if title := shape.title_for(given, files):
        return _run_in_session(title, given, files, _source_of(cell, shell), shell)
    spec, source = JobSpec.of(files.options(given)), _source_of(cell, shell)
    submission = Submission(_fitted(spec, source, shell))
    _fetch_for(source, (*spec.inputs, *spec.scatter), namespace)
    choices = choices_of(spec, namespace)
    also, extra = ([*spec.inputs, CHOICES], {CHOICES: choices}) if choices else (list(spec.inputs), None)
    payload = Payload(source, namespace, also, extra, is_portable=submission.backend.is_remote, spec=spec)
    if unread := [name for name in choices if name not in {*payload.needs.certain, *payload.needs.possible}]:
        console.warn(f"The cell never reads the {', '.join(unread)} that --sweep sets, so its trials may all be alike.")
    submission.take_cell(payload)
    if spec.dry_run:
        return console.answer(dry_run.describe(submission))
    # From here on there may be a job, which an interrupt must never leave running unannounced.
    with interrupts.held():
        if choices:
            return _run_sweep(submission, choices, namespace)
        job = submission.start()
        bindings.remember(job.folder.path, namespace)
        return _see_through(job, submission, payload.packer.ledger, shell)


def _fitted(spec: JobSpec, source: Source, shell: Any) -> JobSpec:
    """Add what the cell and the debugger ask for besides the first line."""
    return with_gutter_breakpoints(with_packages_of(source.pip_lines, spec), shell)


def _source_of(cell: str, shell: Any) -> Source:
    try:
        return cell_source(cell, shell)
    except SyntaxError:
        show_syntax_error_plainly(shell)
        raise


def _fetch_for(source: Source, also: Sequence[str], namespace: dict[str, Any], session: str | None = None) -> None:
    """Fetch the kept values that the cell needs, unless it is to run where they are."""
    if any(where.session != session or where.loss for where in placeholders(namespace).values()):
        needs = needs_of_job(source.tree)
        needs.certain += also
        fetching.fetch_for(needs, namespace, but_of=session)


def _run_in_session(title: str, given: dict[str, Any], files: config.Files, source: Source, shell: Any) -> Any:
    options, namespace = files.options(given), shell.user_ns
    for session in () if options.get("dry_run") else sessions.named(title)[-1:]:
        waking.for_session(session)
    if not (options.get("background") or options.get("dry_run")):
        catch_up(title)
    fetching.fetch_spread(options, source, namespace)
    with ExitStack() as turn:
        turn.enter_context(sessions.turn(title))
        submission = SessionSubmission(title, given, files, namespace, lambda spec: _fitted(spec, source, shell))
        _fetch_for(source, submission.spec.inputs, namespace, title)
        submission.take_source(source)
        if submission.spec.dry_run:
            return console.answer(dry_run.describe(submission))
        with interrupts.held():
            job = submission.start()
            turn.close()
            try:
                return _see_through(job, submission, None, shell)
            finally:
                submission.leave_running()


def _see_through(job: Job, submission: Submission, ledger: Ledger | None, shell: Any) -> Any:
    spec, namespace = submission.spec, shell.user_ns
    remember_cell(job, shell)
    if spec.bind_as:
        namespace[spec.bind_as] = job
    if not spec.background:
        return follow(job, ledger, is_new=True)
    if hasattr(shell, "kernel"):
        cards.show(job)
    if spec.tensorboard:
        announce_tensorboard(job)
    backend = submission.backend
    if backend.is_remote and spec.gpus and not (backend.has_storage or backend.layout.has_holder or spec.session):
        console.note("If no kernel is there to fetch its results, its first node keeps its GPUs for up to --hold.")
    return console.note(
        f"`%train attach {job.name}` follows this background job, and `%train pull {job.name}` brings its results."
    )


def _run_sweep(submission: Submission, choices: dict[str, list[Any]], namespace: dict[str, Any]) -> None:
    spec, sweep = submission.spec, start_sweep(submission, choices)
    for job in sweep.jobs:
        bindings.remember(job.folder.path, namespace)
    if spec.bind_as:
        namespace[spec.bind_as] = sweep
    if spec.tensorboard:
        announce_tensorboard(*sweep.jobs)
    (sweeps.show if spec.background else sweeps.follow)(sweep)
    console.note(sweeps.how_to_pull(sweep, spec.bind_as))


def _complete(shell: Any, event: Any) -> list[str]:
    before = event.text_until_cursor.split()
    magic, *done = before[:-1] if event.symbol else before
    command = done[0] if done and magic == "%train" else None
    if done[-1:] in (["-b"], ["--backend"]):
        return backends.names()
    if magic == "%%train":
        return cell_parser().flags
    if command is None:
        return list(commands.COMMANDS)
    if command not in commands.COMMANDS:
        raise TryNext
    if command in ("end", "fetch") and not event.symbol.startswith("-"):
        return [each.title for each in sessions.all_sessions()] if command == "end" else [*placeholders(shell.user_ns)]
    if command == "top" and not event.symbol.startswith("-"):
        return ["node", "job"]
    takes_job = {"job", "jobs", "runs", "first", "awaited"} & {
        *commands.COMMANDS[command].arguments
    } and not event.symbol.startswith("-")
    return finding.names() if takes_job else commands.parser_for(command).flags
