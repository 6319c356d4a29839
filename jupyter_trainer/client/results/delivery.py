"""Brings a finished job's variables into the notebook, and its failure too."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from humanize import naturalsize

from ... import console
from ...capture.environment.packages import missing_module_advice
from ...capture.files import returned
from ...capture.files.written import Written
from ...capture.results import exceptions, stale_settings, variables
from ...capture.results.variables import Results
from ...capture.spread import receiving, sending
from ...errors import OptionError, TrainerError, did_you_mean
from ...jobs import home_size
from ...jobs.folder import JobFolder
from ...jobs.sessions import session_of
from ...runtime.folder import archives, disk
from ...runtime.folder.state import State
from ...runtime.imports import loaded
from ...runtime.libraries import state as library_state
from ...runtime.status import Status
from ...runtime.variables import own_modules
from ...runtime.variables.ledger import Ledger
from ...runtime.variables.models import NOT_ALL_HERE
from ...runtime.variables.packing import Package
from . import bindings
from .library_orders import Orders

BEFORE_PULL = variables.BEFORE_PULL


@contextmanager
def reading(folder: JobFolder) -> Iterator[None]:
    home_size.require_data(folder)
    if folder.record.is_loaded and folder.spec.session:
        raise TrainerError(
            f"Job {folder.name} ran in a session, so its file has no variables. Its logs and metrics are here."
        )
    try:
        yield
    except OSError as error:
        raise TrainerError(f"The results of job {folder.name} cannot be read: {error}. Run the job again.") from None


def bring_files(folder: JobFolder) -> list[str]:
    """Returns the names of those written, with a folder in place of several files in it."""
    with reading(folder):
        outcome = returned.bring_files(folder)
    if outcome.is_partial:
        folder.has_last_copies.touch()
    return _tell_of(folder, outcome)


def bring_some_files(folder: JobFolder, made: Written, names: Iterable[str]) -> list[str]:
    with reading(folder):
        return _tell_of(folder, returned.bring_some(folder, made, names))


def _tell_of(folder: JobFolder, outcome: returned.Returned) -> list[str]:
    for warning in outcome.warnings:
        console.warn(warning)
    if outcome.deleted:
        names = archives.listing(outcome.deleted)
        console.note(f"The job has deleted {names}. {folder.deleted_files} keeps that until the job is deleted.")
    if outcome.left:
        size, pull = sum(size for size, _ in outcome.left.values()), console.command(f"pull {folder.name} --file PATH")
        console.note(
            f"With --leave, {archives.listing(sorted(outcome.left))} ({naturalsize(size)}) stays where the job ran, "
            f"for the project's later jobs. {pull} brings a copy."
        )
    by_entry: dict[str, list[str]] = defaultdict(list)
    for name in outcome.written:
        by_entry[re.split(r"(?<=[^.])/", name, maxsplit=1)[0]].append(name)
    return [f"{entry}/ ({len(names)} files)" if names[1:] else names[0] for entry, names in by_entry.items()]


def listing(names: Sequence[str]) -> str:
    shown = [name for name in names if not name.startswith("_")]
    return ", ".join(shown[:8]) + (f" and {len(shown) - 8} more" if shown[8:] else "")


def to_waiting_cell(folder: JobFolder, namespace: dict[str, Any], ledger: Ledger) -> Results:
    with reading(folder):
        brought = variables.in_place(folder, namespace, ledger)
        receiving.receive(folder, namespace, brought, sending.sent_beside.pop(ledger, None))
    take_over(folder, namespace, brought)
    return brought


def take_over(folder: JobFolder, namespace: dict[str, Any], brought: Results) -> None:
    """Make the notebook as the job has left its own process."""
    library_state.restore(brought.settings)
    variables.set_environment(brought.environment)
    _bind(folder, namespace, brought)
    note_arrival(folder, brought)


def note_arrival(folder: JobFolder, brought: Results) -> None:
    """If nothing of the job's is left only in its folder, let `--home-size` take that."""
    if not brought.failures and not brought.is_partial:
        home_size.note_arrival(folder)
        home_size.enforce(folder.spec.home_size)


def pull(folder: JobFolder, namespace: dict[str, Any], names: Sequence[str] = ()) -> Results:
    """Rebind names to complete values; all that the job has changed, or only `names`."""
    before = dict(namespace)
    with reading(folder):
        Orders(folder).carry_out()
        brought = variables.on_a_copy(folder, namespace, patch_definitions=True)
    for name in names:
        if name not in brought.values and name not in brought.deleted:
            report(brought)
            require_whole(folder, brought)
            advice = did_you_mean(name, brought.values) or f" It has: {', '.join(brought.values) or 'none'}."
            raise OptionError(f'Job {folder.name} has no result "{name}".{advice}')
    if names:
        brought.module_state, brought.stale, brought.unsent, brought.unloaded = {}, {}, [], {}
        brought.values = {name: brought.values[name] for name in names if name in brought.values}
        brought.deleted = [name for name in brought.deleted if name in names]
    unchanged = bindings.of(folder.path)
    _warn_before_replacing(folder, namespace, before, brought)
    if unchanged is None:
        # A new kernel lacks the classes, imports and globals that the results rely on.
        of_helpers = Package.from_bytes(folder.inputs.read_bytes()).about["of_helpers"]
        for name, value in brought.inputs.items():
            if not names or name in of_helpers or isinstance(value, type):
                namespace.setdefault(name, value)
    _bind(folder, namespace, brought)
    if not names:
        note_arrival(folder, brought)
    return brought


def _warn_before_replacing(
    folder: JobFolder, namespace: dict[str, Any], before: dict[str, Any], brought: Results
) -> None:
    unchanged = bindings.of(folder.path) or {}
    old = {name: before[name] for name in [*brought.values, *brought.deleted] if name in before and name != "_"}
    newer = {
        name: value
        for name, value in old.items()
        if not _same(value, brought.values.get(name, brought))
        if unchanged.get(name, brought) is not value
        or (name in brought.edited and variables.differs(value, brought.values.get(name)))
    }
    if newer:
        console.warn(
            f"Replacing {', '.join(newer)}, "
            f"which the notebook has rebound or changed since job {folder.name} was sent. "
            f"The dict {BEFORE_PULL} keeps what was there."
        )
        namespace[BEFORE_PULL] = newer
    models = {name: value for name, value in old.items() if isinstance(value, loaded("torch.nn.Module"))}
    for name, optimizer in before.items():
        if isinstance(optimizer, loaded("torch.optim.Optimizer")) and name not in old:
            trained = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
            for model in (model for model, value in models.items() if trained & set(map(id, value.parameters()))):
                console.warn(f"{name} still trains the {model} from before this pull. Make it again for the new one.")


def _same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in (int, float, str) and old == new)


def _bind(folder: JobFolder, namespace: dict[str, Any], brought: Results) -> None:
    own_modules.apply(brought.module_state, brought.refilled)
    _assign(namespace, brought)
    if (unchanged := bindings.of(folder.path)) is not None:
        unchanged.update(brought.values)
        variables.unbind_outdated(brought, namespace, unchanged)
    stale_settings.note(brought.stale, folder.name, session_of(folder).path if folder.spec.session else None)
    report(brought)


def _assign(namespace: dict[str, Any], brought: Results) -> None:
    namespace.update(brought.values)
    for name in brought.deleted:
        namespace.pop(name, None)


def bind_values(namespace: dict[str, Any], brought: Results) -> None:
    """Bind results that are no more than values, and say what there is to say of them."""
    _assign(namespace, brought)
    report(brought)


def report(brought: Results) -> None:
    for note in brought.notes:
        console.note(note)
    for warning in brought.warnings:
        console.warn(warning)


def lacks_only_results(state: State) -> bool:
    """Tell whether the job's code has run to its end, and it counts as failed for what did not come back."""
    return state.status is Status.FAILED and state.error is None and NOT_ALL_HERE in state.reason


def state_after(folder: JobFolder, brought: Results) -> State:
    """Record and give the job's state. If its model cannot be loaded here it is Failed, until a later try succeeds."""
    before = state = folder.state()
    has_run = state.status is Status.COMPLETE or lacks_only_results(state)
    if has_run and not (brought.losses or brought.unread or folder.spec.session):
        if brought.failures:
            state = replace(state, status=Status.FAILED, reason=f"{NOT_ALL_HERE} {brought.failures[0]}")
        elif state.status is Status.FAILED and brought.ledger:
            state = replace(state, status=Status.COMPLETE, reason="")
    if state is not before:
        disk.save_state(folder.status, state)
    return state


def require_whole(folder: JobFolder, brought: Results) -> None:
    """Raise if a model or a change did not arrive. Where the job has failed and raises its own error, only say so."""
    problems, state = [*brought.failures, *brought.losses], state_after(folder, brought)
    if state.status is not Status.COMPLETE and not lacks_only_results(state):
        for problem in problems:
            console.warn(problem)
        if brought.unread:
            console.note(brought.unread)
        return
    problems += filter(None, [brought.unread])
    if not problems:
        return
    if brought.failures:
        pull = console.command(f"pull {folder.name}")
        advice = f"The job's folder keeps the results: once that is mended, {pull} brings them."
    elif brought.losses:
        advice = "Mend that and run the cell again; or, if you do not need what is named, `del` it at the cell's end."
    else:
        advice = "--env CUDA_LAUNCH_BLOCKING=1 shows the line that made it fail."
    more = f" There are {len(problems) - 3} more." if problems[3:] else ""
    raise TrainerError(
        f"Job {folder.name} ran, but its results are not all here. {' '.join(problems[:3])}{more} {advice}"
    )


def failure(
    folder: JobFolder, state: State, namespace: dict[str, Any], ledger: Ledger | None, cell_name: str | None = None
) -> BaseException | None:
    """Return the exception that an ended job is to raise, if any."""
    if state.error is None:
        state = folder.state() if lacks_only_results(state) else state  # They may have arrived since.
        return None if state.status is Status.COMPLETE else trouble(folder, state)
    error = exceptions.job_exception(folder, state.error, namespace, ledger, cell_name)
    shell = console.shell()
    notes = [exceptions.hint(error, folder, shell.user_ns if shell else namespace, is_remote=folder.source.exists())]
    if folder.spec.world_size > 1:
        notes.insert(0, f"Raised in rank {state.error['rank']} of job {folder.name}.")
    for note in filter(None, notes):
        vars(error).setdefault("__notes__", []).append(note)
        if shell and sys.modules["IPython"].version_info < (8,):  # Its tracebacks leave notes out.
            console.note(note)
    if shell:
        exceptions.show_only_jobs_frames(error, shell)
    return error


def waits_for_room(folder: JobFolder, state: State) -> TrainerError:
    return TrainerError(
        f"{state.reason}. Job {folder.name} goes on, and keeps its results for its --hold. "
        f"Make room, and then {console.command(f'attach {folder.name}')} brings them."
    )


def trouble(folder: JobFolder, state: State) -> TrainerError:
    if folder.deleting.exists() or not folder.exists:
        return TrainerError(f"Job {folder.name} has been deleted.")
    ending = "was stopped" if state.status is Status.STOPPED else "failed"
    reason = state.reason if state.reason.endswith((".", "?")) else f"{state.reason}."
    if state.reason == "Stopped on request":
        ending, reason = "was stopped on request", ""
    if missing := re.search(r"cannot load .*No module named '([\w.]+)'", reason):
        reason = f"{reason[: missing.end()]}. {missing_module_advice(missing[1])}"
    told = f"Job {folder.name} {ending}. {reason}".rstrip()
    if not folder.journal.exists() or not (state.started or "pip could not" in reason):
        return TrainerError(told)
    return TrainerError(f"{told} {console.command(f'logs {folder.name} -i all')} has its output.")
