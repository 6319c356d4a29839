"""`files` and `pull --file`: the project's files that a remote job has written, while it runs and afterwards."""

import hashlib
import json
import os
import posixpath
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from ... import console
from ...backends.resuming import resuming
from ...capture.files import returned, written
from ...errors import OptionError, TrainerError, did_you_mean
from ...jobs.folder import JobFolder
from ...runtime.folder import archives
from ...runtime.folder.layout import load_if_there
from ...runtime.folder.members import Member, on_disk
from ...runtime.folder.plan import Plan
from ...runtime.protocol import messages, sync
from ...workers import left_files
from ..lead_calls import LeadCalls
from . import delivery

Answer = TypeVar("Answer")


def works_in_place(folder: JobFolder) -> bool:
    """Whether the job has the notebook's own folder, so that no file of it travels."""
    plan = load_if_there(folder.plan, Plan)
    return bool(plan and not plan.project)


def listing(lead: LeadCalls, wait: Callable[[], object]) -> list[dict[str, Any]]:
    """Give each file's `path` and `bytes`, and whether it `is_here`. `wait` returns when the job has ended."""
    folder = lead.folder
    if works_in_place(folder) or not lead.state().started:
        return []
    if (so_far := _while_running(lead, lambda: _ask_for_names(lead))) is not None:
        return [_row(name, stamp[0], _stamp_here(folder, name) == stamp) for name, stamp in sorted(so_far.items())]
    wait()
    with delivery.reading(folder):
        made = written.by(folder)
    rows = {
        name: (each.size, _is_here(folder, name, each)) for name, each in made.in_project.items() if not each.is_folder
    }
    rows |= {name: (stamp[0], _stamp_here(folder, name) == stamp) for name, stamp in made.changes.left.items()}
    return [_row(name, *row) for name, row in sorted(rows.items())]


def _row(path: str, size: int, is_here: bool) -> dict[str, Any]:
    return {"path": path, "bytes": size, "is_here": is_here}


def _stamp_here(folder: JobFolder, name: str) -> list[int] | None:
    path = returned.folder_of(folder) / name
    return [path.stat().st_size, path.stat().st_mtime_ns] if path.is_file() else None


def _is_here(folder: JobFolder, name: str, member: Member) -> bool:
    if member.is_link:
        return (returned.folder_of(folder) / name).is_symlink()
    return _stamp_here(folder, name) == member.stamp or member.is_at(returned.folder_of(folder) / name)


def _while_running(lead: LeadCalls, ask: Callable[[], Answer | None]) -> Answer | None:
    """Returns None if the job's code has ended, so that its files come with its results."""

    def has_ended() -> bool:
        return (state := lead.state()).status.is_final or state.is_fetching

    try:
        return None if has_ended() else ask()
    except OSError as error:
        if has_ended():
            return None
        raise TrainerError(f"The files of job {lead.folder.name} cannot be had now: {error}. Try again.") from None


def _ask_for_names(lead: LeadCalls) -> dict[str, list[int]] | None:
    with lead.dial() as channel:
        channel.send(messages.GetWritten().encode())
        answer, body = channel.receive()
    return None if answer.get("is_over") else dict(json.loads(body))


def pull(lead: LeadCalls, wait: Callable[[], object], paths: Sequence[str]) -> list[str]:
    """Bring the files at and under those paths. Returns the names of those that were not here yet."""
    folder = lead.folder
    if works_in_place(folder):
        return []
    names, chosen = [row["path"] for row in listing(lead, wait)], set[str]()
    top = returned.folder_of(folder)
    for path in paths:
        wanted = os.path.normpath(top / os.path.expanduser(path))
        if not (found := [name for name in names if Path(os.path.normpath(top / name)).is_relative_to(wanted)]):
            advice = did_you_mean(path, names) or f" {console.command(f'files {folder.name}')} shows what it has."
            raise OptionError(f'Job {folder.name} has written no "{path}".{advice}')
        chosen.update(found)
    with TemporaryDirectory(prefix="part-", dir=folder.path, ignore_cleanup_errors=True) as scratch:
        archive = Path(scratch, f"part-{os.urandom(8).hex()}.zip")
        if _while_running(lead, lambda: _download(lead, sorted(chosen), archive)):
            return delivery.bring_some_files(folder, written.by(folder, {0: archive}), chosen)
        wait()
        with delivery.reading(folder):
            made = written.by(folder)
        if left := sorted(chosen & made.changes.left.keys()):
            made.members |= _download_left(folder, left, Path(scratch))
        return delivery.bring_some_files(folder, made, chosen)


def _download_left(folder: JobFolder, names: list[str], scratch: Path) -> dict[str, Member]:
    """Copy files that `--leave` has kept, as they are there now."""
    project = left_files.project_of(folder)
    within = Path(folder.record.folder).relative_to(project.root).as_posix()
    request = messages.GetLeft(posixpath.join(project.left_under, within), names)

    def fetch(progress: sync.Progress) -> dict[str, Member]:
        with dial() as channel:
            channel.send(request.encode())
            offered = {name: facts for name, facts in channel.receive()[0]["files"].items() if name in names}
            # After a cut, a file goes on from where it was only if it has not changed since.
            places = {
                name: scratch / hashlib.sha256(ascii((name, at)).encode()).hexdigest() for name, at in offered.items()
            }
            arrived = sync.receive(channel, offered, places, progress)
            return {f"work/{name}": on_disk(f"work/{name}", places[name], offered[name][1]) for name in arrived}

    try:
        with console.progress_of("Fetching") as progress, left_files.reaching(folder) as dial:
            members = resuming(fetch, progress)
    except OSError as error:
        raise TrainerError(
            f"The files that job {folder.name} has left cannot be had now: {error}. Try again."
        ) from None
    if gone := [name for name in names if f"work/{name}" not in members]:
        console.warn(f"{archives.listing(gone)} is no longer there. A later job has deleted that, or brought it here.")
    return members


def _download(lead: LeadCalls, names: list[str], archive: Path) -> bool:
    """Have the lead pack those files as they are now. Returns False if the job has ended meanwhile."""

    def fetch(progress: sync.Progress) -> dict[str, Any]:
        with lead.dial() as channel:
            channel.send(messages.GetWritten(names, archive.name).encode())
            if (offer := channel.receive()[0]).get("files"):
                list(sync.receive(channel, offer["files"], {archive.name: archive}, progress))
                channel.send({})
            return offer

    with console.progress_of("Fetching") as progress:
        offer = resuming(fetch, progress)
    if problem := offer.get("problem"):
        raise TrainerError(f"Job {lead.folder.name} cannot pack those files: {problem}. Ask for fewer.")
    if offer.get("open"):
        console.warn(f"The job is still writing {archives.listing(offer['open'])}, so that may be incomplete.")
    return not offer.get("is_over")
