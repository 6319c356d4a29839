"""`files` and `pull --file`: the project's files that a remote job has written, while it runs and afterwards."""

import json
import os
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ... import console
from ...backends.resuming import resuming
from ...capture.files import returned
from ...errors import OptionError, TrainerError, did_you_mean
from ...jobs.folder import JobFolder
from ...runtime.folder import archives
from ...runtime.folder.layout import load_if_there
from ...runtime.folder.plan import Plan
from ...runtime.protocol import messages, sync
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
        members = _returned(folder)
    return [_row(name, member.file_size, _is_here(folder, name, member)) for name, member in sorted(members.items())]


def _row(path: str, size: int, is_here: bool) -> dict[str, Any]:
    return {"path": path, "bytes": size, "is_here": is_here}


def _stamp_here(folder: JobFolder, name: str) -> list[int] | None:
    path = returned.folder_of(folder) / name
    return [path.stat().st_size, path.stat().st_mtime_ns] if path.is_file() else None


def _is_here(folder: JobFolder, name: str, member: zipfile.ZipInfo) -> bool:
    if archives.is_link(member):
        return (returned.folder_of(folder) / name).is_symlink()
    is_as_written = _stamp_here(folder, name) == [member.file_size, archives.date_of(member)]
    return is_as_written or archives.is_same(returned.folder_of(folder) / name, member)


def _returned(folder: JobFolder) -> dict[str, zipfile.ZipInfo]:
    if not folder.returned_files.exists():
        return {}
    with zipfile.ZipFile(folder.returned_files) as archive:
        members = [each for each in archive.infolist() if each.filename.startswith("work/") and not each.is_dir()]
    return {each.filename.removeprefix("work/"): each for each in members}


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
    archive = folder.path / f"part-{os.urandom(8).hex()}.zip"
    try:
        if _while_running(lead, lambda: _download(lead, sorted(chosen), archive)):
            return delivery.bring_some_files(folder, archive, chosen)
    finally:
        archive.unlink(missing_ok=True)
    wait()
    return delivery.bring_some_files(folder, folder.returned_files, chosen)


def _download(lead: LeadCalls, names: list[str], archive: Path) -> bool:
    """Have the lead pack those files as they are now. Returns False if the job has ended meanwhile."""
    shown = console.LiveText("status")

    def fetch(progress: sync.Progress) -> dict[str, Any]:
        with lead.dial() as channel:
            channel.send(messages.GetWritten(names, archive.name).encode())
            if (offer := channel.receive()[0]).get("files"):
                list(sync.receive(channel, offer["files"], {archive.name: archive}, progress))
                channel.send({})
            return offer

    try:
        offer = resuming(fetch, lambda done, total: shown.show_status(f"Fetching {console.progress_bar(done, total)}"))
    finally:
        shown.show("")
    if problem := offer.get("problem"):
        raise TrainerError(f"Job {lead.folder.name} cannot pack those files: {problem}. Ask for fewer.")
    if offer.get("open"):
        console.warn(f"The job is still writing {archives.listing(offer['open'])}, so that may be incomplete.")
    return not offer.get("is_over")
