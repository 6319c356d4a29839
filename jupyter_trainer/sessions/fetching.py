"""Brings kept values into the notebook: on request, or ahead of code that can reach them."""

import ast
import time
from collections.abc import Container, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from humanize import naturalsize

from .. import console, interrupts
from ..capture.inputs.source import FIRST_LINE, Source
from ..capture.results.variables import Results
from ..capture.session import reach
from ..capture.session import replica as replicas
from ..capture.session.placeholder import Kept, Whereabouts, placeholders
from ..capture.spread import receiving
from ..client.job import POLL_S, Job
from ..client.results import delivery
from ..errors import OptionError, TrainerError, did_you_mean
from ..jobs import sessions
from ..jobs.sessions import SessionFolder
from ..options import config
from ..options.spec import OPTIONS, names_in
from ..runtime.status import Status
from ..runtime.variables.inputs import Needs
from ..runtime.variables.packing import Package
from ..runtime.variables.store import CHUNK_BYTES
from ..workers import waking
from . import closing, replies, saved, submission, upkeep

_NO_CODE = Source(FIRST_LINE, ast.Module([], []), {})
_CHOOSE_VARIABLES = ("inputs", "outputs", "no_return", "scatter", "gather")
_PLAIN = {
    name: OPTIONS[name].default
    for name in (*names_in("Watching"), *_CHOOSE_VARIABLES, "background", "dry_run", "name", "timeout", "notify")
}
"""An empty cell does without the defaults that the user has set for these."""


def fetch_for(needs: Needs, namespace: dict[str, Any], but_of: str | None = None) -> None:
    """Fetch what the code can reach, except from the session `but_of`. Raises if it surely needs what cannot come."""
    tried: set[str] = set()
    while kept := placeholders(namespace):
        reached = reach.kept_within_reach([*needs.certain, *needs.possible], namespace, needs.literals)
        # A value that stays where the code runs may hold functions, which read other variables.
        if folders := {kept[name].folder for name in reached if kept[name].session == but_of}:
            later = [name for folder in folders for name in SessionFolder(folder).about.later_reads]
            reached += reach.kept_within_reach(later, namespace)
        wanted = {name: kept[name] for name in reached if name in kept and name not in tried}
        wanted = {name: where for name, where in wanted.items() if where.session != but_of or where.loss}
        if not wanted:
            return
        tried |= wanted.keys()
        problems = _fetch(wanted, namespace)
        _raise_first(problems, reach.kept_within_reach(needs.certain, namespace, needs.literals))


def fetch_spread(options: dict[str, Any], source: Source, namespace: dict[str, Any]) -> None:
    """Fetch the kept values that a cell is to scatter, or to add to and gather, as the notebook cuts and joins."""
    if options.get("scatter") or options.get("gather"):
        read = reach.needs_of_job(source.tree).certain
        gathered = [name for name in options.get("gather", ()) if name in read]
        fetch_for(Needs(certain=[*options.get("scatter", ()), *gathered]), namespace)


def fetch(names: Sequence[str], namespace: dict[str, Any], title: str | None = None) -> list[str]:
    """Fetch those values, or all that the notebook has placeholders for. Returns the names that have come.

    With the `title` of a session, the values are that one's, whatever their names mean in the notebook now.
    """
    for replica in replicas.all_replicas():
        is_wanted = (
            replica.session.title == title if title else set(names) - placeholders(namespace).keys() or not names
        )
        if is_wanted:
            if replica.pending:
                waking.for_session(replica.session)
            replies.catch_up(replica)
    wanted = _kept_by(title, names, namespace) if title else _kept_anywhere(names, namespace)
    before = {name: namespace[name] for name in wanted if name in namespace and type(namespace[name]) is not Kept}
    problems = _fetch(wanted, namespace)
    if replaced := {name: value for name, value in before.items() if namespace.get(name) is not value}:
        namespace[delivery.BEFORE_PULL] = replaced
        console.warn(
            f"Replacing the notebook's {', '.join(replaced)}. The dict {delivery.BEFORE_PULL} keeps what was there."
        )
    _raise_first(problems, wanted)
    return list(wanted)


def _kept_by(title: str, names: Sequence[str], namespace: dict[str, Any]) -> dict[str, Whereabouts]:
    session = upkeep.named(title)[-1]
    known = _values_of(session, with_copied=bool(names))
    known |= {name: where for name, where in placeholders(namespace).items() if where.folder == session.path}
    for name in names:
        if name not in known:
            advice = did_you_mean(name, known) or f" {console.command('sessions')} shows what it keeps."
            raise OptionError(f'Session {title} keeps no "{name}".{advice}')
    replica = replicas.existing(session.path)
    bound = replica.agreed.shared.bound if replica and replica.id == session.about.tie else {}
    here = {name for name, value in bound.items() if namespace.get(name, bound) is value and type(value) is not Kept}
    return {name: where for name, where in known.items() if (name in names or not names) and name not in here}


def _kept_anywhere(names: Sequence[str], namespace: dict[str, Any]) -> dict[str, Whereabouts]:
    """Find values among the notebook's placeholders, and then in sessions, which after a restart keep more."""
    known = placeholders(namespace)
    for session in sessions.all_sessions() if set(names) - namespace.keys() or not (names or known) else ():
        is_deleted_here = saved.is_known_here(session) and not session.about.ending
        for name, where in {} if is_deleted_here else _values_of(session, with_copied=bool(names)).items():
            if name in namespace or (names and name not in names):
                continue
            if name in known and known[name].session != session.title:
                raise OptionError(
                    f'Sessions {known[name].session} and {session.title} both keep a "{name}". '
                    f"Choose one, as in {console.command(f'fetch {name} --session {session.title}')}."
                )
            known[name] = where
    for name in names:
        if name not in known and name not in namespace:
            advice = did_you_mean(name, known) or f" {console.command('sessions')} shows what they keep."
            raise OptionError(f'No session keeps a "{name}".{advice}')
    return {name: where for name, where in known.items() if name in names or not names}


def _values_of(session: SessionFolder, *, with_copied: bool) -> dict[str, Whereabouts]:
    if upkeep.running_jobs(session) or session.about.unreported:
        waking.for_session(session)
        upkeep.survey(session)
        if session.about.ending and not session.about.is_lost and upkeep.has_values(session):
            saved.package_of(session)  # Only that tells what it has.
    values = (session.copied if with_copied else {}) | session.kept
    return {name: Whereabouts(name, session.title, session.path, session.spec.backend, values[name]) for name in values}


def _raise_first(problems: dict[str, TrainerError], needed: Container[str]) -> None:
    if errors := [str(error) for name, error in problems.items() if name in needed]:
        raise TrainerError(" ".join(errors[:3]))


def _fetch(wanted: dict[str, Whereabouts], namespace: dict[str, Any]) -> dict[str, TrainerError]:
    """Returns why each of those that have not come has not."""
    problems: dict[str, TrainerError] = {}
    for folder in dict.fromkeys(where.folder for where in wanted.values()):
        own = {name: where for name, where in wanted.items() if where.folder == folder}
        with upkeep.naming_a_full_disk(next(iter(own.values())).session):
            refused = _fetch_from(folder, [where for where in own.values() if not where.loss], namespace)
        for name, where in own.items():
            if where.loss:
                problems[name] = where.lost(where.loss)
            elif where.name in refused:
                problems[name] = TrainerError(
                    f'"{name}" ({where.description}) cannot be fetched from session {where.session}, as '
                    f"{refused[where.name]}. Use it there, in a cell with `%%train --session {where.session}`."
                )
    return problems


def _fetch_from(folder: Path, wanted: list[Whereabouts], namespace: dict[str, Any]) -> dict[str, str]:
    session, replica = SessionFolder(folder), replicas.existing(folder)
    before = {where.name: namespace.get(where.name) for where in wanted}
    if wanted:
        waking.for_session(session)
    if replica:
        replies.catch_up(replica)
    # A cell that was ahead may have brought a value, or deleted it.
    names = [name for name, old in before.items() if (now := namespace.get(name)) is old or type(now) is Kept]
    if names and session.exists:
        upkeep.survey(session)
        closing.make_ready(session)
    if names and (not session.exists or session.about.is_lost):
        for where in wanted:
            where.loss = upkeep.loss_of(session) if session.exists else f"Session {where.session} has been removed."
        return {}
    if not names:
        return {}
    if session.about.ending:
        return _fetch_saved(session, names, namespace)
    size = sum(where.facts.bytes - where.facts.shared_bytes * (where.facts.shared_with in names) for where in wanted)
    return synchronize(session.title, namespace, names, size).refused


def _fetch_saved(session: SessionFolder, names: list[str], namespace: dict[str, Any]) -> dict[str, str]:
    """Load values that an ended session has saved. A new kernel gets the small variables too."""
    small = [] if saved.is_known_here(session) else saved.small_variables(session, but={*namespace, *names})
    sizes = {name: facts.bytes for name, facts in (session.copied | session.kept).items()}
    refused = saved.fetch(session, [*small, *names], namespace)
    text = _fetched({name: sizes.get(name, 0) for name in names if name not in refused}, session.title)
    console.LiveText("status").show(text, lasting=True)
    return refused


def _fetched(sizes: dict[str, int], title: str) -> str:
    return f"Fetched {', '.join(sizes)} ({naturalsize(sum(sizes.values()))}) from session {title}." if sizes else ""


def synchronize(title: str, namespace: dict[str, Any], fetched: Sequence[str] = (), size: int = 0) -> Results:
    """Run an empty cell in a live session, so that each side has the other's changes, and leave no job of it."""
    submission.catch_up(title)
    with interrupts.held():
        with sessions.turn(title):
            empty = submission.SessionSubmission(title, _PLAIN, config.Files(), namespace, stem="fetch")
            with console.collected():
                interrupts.allowed(lambda: empty.take_source(_NO_CODE, fetched))
            job = empty.start()
        what = f"Fetching {delivery.listing(fetched)} from session {title}" if fetched else ""
        shown = console.LiveText("status")
        try:
            interrupts.allowed(lambda: _await(job, shown, what, size))
        except KeyboardInterrupt:
            empty.leave_running()
            shown.show(f"{what} goes on in the background." if what else "", lasting=True)
            raise
        except TrainerError:
            empty.leave_running()
            shown.show("")
            raise
        state = job.state()
        delivery.bring_files(job.folder)
        brought = replies.take(job.folder) or Results()
        if state.status is not Status.COMPLETE:
            loss = replies.loss_after(job.folder, state)
            raise TrainerError(loss) if loss else delivery.trouble(job.folder, state)
        delivery.require_whole(job.folder, brought)
        job.delete()
    arrived = {name: brought.sizes.get(name, 0) for name in fetched if name not in brought.refused}
    shown.show(_fetched(arrived, title), lasting=True)
    return brought


def _await(job: Job, shown: console.LiveText, what: str, size: int) -> None:
    began = time.monotonic()
    while not (state := replies.awaited_state(job, began)).status.is_final:
        if what and (console.BAR in state.reason or state.status is Status.CREATED):
            shown.show_status(f"{what}: {state.reason}" if state.reason else f"{what} {console.progress_bar(0, size)}")
        elif what:
            with suppress(OSError):  # Nothing has been written yet.
                done = min(size, CHUNK_BYTES * sum(1 for _ in job.folder.data.iterdir()))
                shown.show_status(f"{what} {console.progress_bar(done, size)}")
        time.sleep(POLL_S if time.monotonic() - began < 1 else 10 * POLL_S)


def bring_results(job: Job, namespace: dict[str, Any]) -> Results:
    """Bind an ended job's results. A kernel that cannot take its reply gets the session's variables as they are."""
    if brought := replies.take(job.folder):
        return brought
    session, replica = sessions.session_of(job.folder), replicas.existing(sessions.session_of(job.folder).path)
    if replica and replica.agreed.last_package and job.folder.pulled.exists():
        return replica.arrived.get(job.folder.path) or Results()
    if session.exists:
        upkeep.survey(session)
    if not session.exists or session.about.is_lost or (session.about.ending and not upkeep.has_values(session)):
        raise TrainerError(
            f"The variables of job {job.name} were those of session {job.folder.spec.session}, which has ended. "
            "Run the cell again."
        )
    console.note(f"These are the variables of session {session.title} as they are now, after any later cells.")
    if session.about.ending:
        names = saved.small_variables(session, but=namespace)
        saved.fetch(session, names, namespace)
        brought = Results(values={name: namespace[name] for name in names if name in namespace})
    else:
        brought = synchronize(session.title, namespace)
    _take_parts(job, namespace, brought)
    job.folder.pulled.touch()
    return brought


def _take_parts(job: Job, namespace: dict[str, Any], brought: Results) -> None:
    """Add what the job has scattered and gathered, which is in its folder and not in the session."""
    if not (job.folder.spec.scatter or job.folder.spec.gather):
        return
    joined = Results(answers=Package.from_bytes(job.folder.results.read_bytes()).about.get("answers", []))
    with delivery.reading(job.folder):
        receiving.receive(job.folder, namespace, joined, None)
    delivery.bind_values(namespace, joined)
    brought.values |= joined.values
    brought.losses += [*joined.failures, *joined.losses]
