"""Makes a job's environment on a host, before anything else of the job is sent there."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from ... import console
from ...capture.files.requests import Requests
from ...errors import PermanentError, TrainerError
from ...jobs.folder import JobFolder
from ...runtime.folder.journal import Journal
from ...runtime.folder.layout import load
from ...runtime.folder.plan import Plan
from ...runtime.protocol import messages
from ...runtime.protocol.connection import ChannelStream
from ...runtime.protocol.wire import Channel, Message
from ...runtime.worker import package_sources
from .. import bundle, orphans
from . import pythons
from .link import Link

_LOOK_S = 0.2
_made: set[str] = set()
"""The environments that this process has seen to. If one has gone since, the job makes it again itself."""


class OtherPythonError(PermanentError):
    """The notebook's packages could not be installed for a Python of another version."""


def install(
    link: Link, folder: JobFolder, command: list[str], env: dict[str, str], where: str | None, about: dict[str, Any]
) -> None:
    """`command` runs the runtime's `install`, which is told `about`.

    `where` is the job's working folder, if the host has that already.
    """
    plan = load(folder.plan, Plan)
    wish = [plan.requirements, plan.distributions, plan.wants_gpu_builds, about["gpu_guess"]]
    key = ascii([link.host, command, dict(folder.spec.env), wish])
    names_files = package_sources.names_files(plan.requirements)
    if not plan.requirements or key in _made or (names_files and not where):
        return
    oldest_python = _oldest_python(plan) if about["is_strict"] else 0
    shown, meter, problem = console.LiveText("status"), console.Transfer(), Message()

    def show(done: int, total: int) -> None:
        _check_wanted(folder)
        if meter.is_due(done, total):
            shown.show_status(meter.text("Sending packages", done, total))

    # A job that runs in another's worker has no folder of its own there.
    is_own = not (folder.spec.session or folder.spec.keep_warm)
    job = {"job_id": folder.record.id, "mark": orphans.home_mark()} if is_own else None
    shown.show_status(f"Installing packages on {link.host.title}, unless it has them")
    try:
        with link.begin("talk", key=bundle.key(), job=job, command=command, env=env, folder=where or "/") as channel:
            link.reply(channel)
            program, requests = Channel(stream := ChannelStream(channel)), Requests(folder, show)
            with suppress(ConnectionError), Journal(folder.journal) as journal:  # It has ended.
                program.send(about | {"oldest_python": oldest_python}, folder.plan.read_bytes())
                while message := _next_message(program, stream, folder):
                    if request := messages.decode(message):
                        shown.show_status(f"Gathering packages here for {link.host.title}")
                        requests.answer(request, program)
                    elif message["kind"] == "problem":
                        problem = message
                    else:
                        journal.append(message)
            link.reply(channel)
    finally:
        shown.show("")
    if problem:
        python, text = problem["python"], problem["text"]
        if plan.distributions and python != sys.version_info.minor:
            raise OtherPythonError(f"On {link.host.title}, with Python 3.{python}: {text}")
        raise PermanentError(f"On {link.host.title}: {text}")
    if not names_files:
        _made.add(key)


def _oldest_python(plan: Plan) -> int:
    """Find the oldest minor version that all of the notebook's distributions take."""
    from ...capture.environment import installed, targets

    found = list(filter(None, (installed.at(Path(each["folder"])) for each in plan.distributions)))
    minors = range(pythons.OLDEST_MINOR, own := sys.version_info.minor)
    return next((minor for minor in minors if all(targets.takes_python(each, f"3.{minor}.99") for each in found)), own)


def _next_message(program: Channel, stream: ChannelStream, folder: JobFolder) -> Message:
    """Wait for one, but not past an interrupt. pip may be silent for minutes."""
    _check_wanted(folder)
    while not stream.wait(_LOOK_S):
        _check_wanted(folder)
    return program.receive()[0]


def _check_wanted(folder: JobFolder) -> None:
    if folder.end_request.exists():
        raise TrainerError("The installation was interrupted.")
