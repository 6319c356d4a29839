"""`--notify` on the notebook's side: stores a notice, and posts one that the job's own side has not."""

import logging
import os
import secrets
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from filelock import FileLock

from .. import console
from ..errors import JobNotFoundError
from ..jobs import home
from ..jobs.folder import JobFolder
from ..runtime import notices
from ..runtime.folder import disk
from ..runtime.folder.layout import load_if_there, save
from ..runtime.notices import Notice

_log = logging.getLogger(__name__)


def store(folders: list[JobFolder], url: str, sweep: str = "") -> None:
    """Give a job, or all trials of a sweep, their one notice."""
    first, names = folders[0], [folder.name for folder in folders]
    save(first.notice, Notice(url, _is_for_loopback(url), secrets.token_hex(8), names, sweep))
    for folder in folders[1:]:
        folder.link_from(first, [first.notice.name])


def _is_for_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    with suppress(ValueError):  # It is a name.
        return ip_address(host).is_loopback or ip_address(host).is_unspecified
    return host.rpartition(".")[2] == "localhost"


def see_to(folder: JobFolder) -> None:
    """Post the job's notice if all that it is about has ended, unless that has been done."""
    with suppress(JobNotFoundError, OSError):  # It has been deleted, or this process may only read.
        if not (folder.notice.exists() and (ended := _all_if_ended(folder))):
            return
        # Whoever else sees the end waits here, so that no process exits while its other thread is posting.
        with FileLock(home.home() / "notices.lock"):
            notice = load_if_there(folder.notice, Notice)
            if notice and not any(each.state().is_notified for each in ended):
                _post(notice, ended)
            for each in ended:
                disk.remove_file(each.notice)


def _all_if_ended(folder: JobFolder) -> list[JobFolder]:
    """List the jobs that share this one's notice, or none if one of them has not ended."""
    notice = load_if_there(folder.notice, Notice)
    if not (notice and folder.state().status.is_final):
        return []
    ended = []
    for each in map(JobFolder, (folder.path.with_name(name) for name in reversed(notice.jobs))):
        with suppress(JobNotFoundError):  # That trial has been deleted.
            if load_if_there(each.notice, Notice) == notice:
                if not each.state().status.is_final:
                    return []
                ended.append(each)
    return ended


def _post(notice: Notice, ended: list[JobFolder]) -> None:
    hidden = [os.environ.get(name, "") for name in ended[0].spec.secret_env]
    outcomes = [notices.outcome_of(each, each.name, each.state(), hidden) for each in ended]
    if problem := notices.post(notice.url, notices.text_of(notice, outcomes)):
        subject = f"sweep {notice.sweep}" if notice.sweep else f"job {ended[0].name}"
        text = f"The notice about {subject} was not posted, as {problem}. Check the URL of --notify."
        _log.warning("%s", text)
        console.warn(text)
