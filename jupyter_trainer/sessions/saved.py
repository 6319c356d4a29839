"""The values that a session has saved as it ended."""

from collections.abc import Container, Sequence
from dataclasses import asdict
from typing import Any

from .. import console
from ..capture.session import free_memory
from ..capture.session import replica as replicas
from ..capture.session.placeholder import placeholders, replace_everywhere
from ..capture.session.receiving import placeholder_for
from ..errors import TrainerError
from ..jobs.sessions import SessionFolder, this_kernel
from ..options.spec import OPTIONS
from ..runtime import libraries
from ..runtime.folder import disk
from ..runtime.session.kept import too_large
from ..runtime.session.saving import SavedValues
from ..runtime.variables.ledger import Ledger
from ..runtime.variables.packing import Package
from ..runtime.variables.store import Store
from ..workers import session_workers
from . import upkeep


def package_of(session: SessionFolder) -> Package:
    """Bring it to this machine's disk, if it is not there yet."""
    shown = console.LiveText("status")

    def progress(done: int, total: int) -> None:
        shown.show_status(f"Fetching what session {session.title} has saved {console.progress_bar(done, total)}")

    if session.about.ending:
        upkeep.await_last_jobs(session)
    try:
        session_workers.bring_saved(session, progress)
    except (TrainerError, OSError) as error:
        if disk.is_full(error):
            raise
        raise TrainerError(
            f"What session {session.title} has saved cannot be reached: {error}. Try again, or give it up with "
            f"{console.command(f'end {session.title} --discard')}."
        ) from None
    shown.show("")
    if not session.results.exists():
        with session.changing() as about:
            about.ending, about.is_lost = f"{about.ending or 'it has ended'}, and it could not save", True
        raise TrainerError(upkeep.account_of_loss(session))
    if session.about.ending and not session.released.exists():
        session_workers.release(session)
    package = Package.from_bytes(session.results.read_bytes())
    if session.about.unreported and (tables := package.about.get("session")):
        with session.changing() as about:
            unseen = {name: facts for name, facts in tables["copied"].items() if facts["job"] in about.unreported}
            about.kept, about.unreported = tables["kept"] | unseen, []
            session.note_copied(tables["copied"])
    return package


def is_known_here(session: SessionFolder) -> bool:
    """Whether this kernel has had the session's variables, so that it lacks only those that it has deleted."""
    return session.about.kernel == this_kernel()


def common_ledger(session: SessionFolder) -> Ledger:
    """The objects that this kernel has in common with what the session has saved. Another's numbers mean nothing."""
    replica = replicas.existing(session.path)
    return replica.agreed.shared.ledger if replica and replica.id == session.about.tie else Ledger()


def small_variables(session: SessionFolder, but: Container[str]) -> list[str]:
    """Name the saved variables that a live session would send without being asked."""
    names, most = (
        package_of(session).about["sizes"],
        session.about.options.get("keep_above", OPTIONS["keep_above"].default),
    )
    large = {name for name, facts in (session.copied | session.kept).items() if facts.has_stayed or facts.bytes > most}
    return [name for name in names if name not in large and name not in but]


def mark_unsaved(session: SessionFolder, unsaved: dict[str, str], namespace: dict[str, Any]) -> None:
    for where in placeholders(namespace).values():
        if where.folder == session.path and where.name in unsaved:
            where.loss = f"Session {session.title} could not save it when it ended, as {unsaved[where.name]}."


def fetch(session: SessionFolder, names: Sequence[str], namespace: dict[str, Any]) -> dict[str, str]:
    """Bind those variables. Returns why each of the others cannot be."""
    package, replica = package_of(session), replicas.existing(session.path)
    refused = {name: package.about["unsaved"].get(name, "it was not saved") for name in names}
    if not replica:
        replicas.keep(replica := replicas.Replica(namespace, session))
    # One for all fetches, so that values keep the parts that they have in common.
    replica.saved = replica.saved or SavedValues(package, Store(session.data), namespace, common_ledger(session))
    everything = session.copied | (kept := session.kept)
    if not is_known_here(session):
        kept |= {name: facts for name, facts in everything.items() if name not in namespace}
        namespace |= {name: placeholder_for(name, kept[name], session) for name in kept if name not in namespace}
    mark_unsaved(session, package.about["unsaved"], namespace)
    replicas.note_displaced(names, session.path, namespace)
    arrived = []
    for name in (name for name in names if name in package.about["sizes"]):
        size = max(package.about["sizes"][name], everything[name].bytes if name in everything else 0)
        if size > (free := free_memory.free_bytes()):
            refused[name] = too_large(size, free)
        elif problem := replica.saved.problem(value := replica.saved.value(name)):
            refused[name] = f"it cannot be loaded here: {problem}"
        else:
            del refused[name]
            arrived.append((namespace.get(name), value))
            namespace[name] = value
    replace_everywhere(arrived, session.path, namespace)
    _settle(replica.saved, has_ranks=session.spec.world_size > 1)
    with session.changing() as about:
        about.kept = {name: asdict(facts) for name, facts in kept.items() if name not in names or name in refused}
        about.kernel = this_kernel()
        session.note_copied({name: asdict(facts) for name, facts in everything.items() if name not in about.kept})
    if not upkeep.has_values(session):
        replicas.forget(session.path)
    return refused


def _settle(values: SavedValues, *, has_ranks: bool) -> None:
    for library in libraries.imported():
        if library.settle:
            library.settle(list(values.ledger.objects.values()), libraries.Arrival(False, has_ranks))
    for note in dict.fromkeys(values.notes):
        console.note(f"Fetched values: {note}.")
    values.notes.clear()
