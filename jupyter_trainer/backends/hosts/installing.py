"""Makes a job's environment on a host, before anything else of the job is sent there."""

import sys
from contextlib import suppress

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
from .link import Link

_LOOK_S = 0.2
_made: set[str] = set()
"""The environments that this process has seen to. If one has gone since, the job makes it again itself."""


class OtherPythonError(PermanentError):
    """The notebook's packages could not be installed for a Python of another version."""


def install(
    link: Link, folder: JobFolder, command: list[str], env: dict[str, str], where: str | None, gpu_guess: bool | None
) -> None:
    """`command` runs the runtime's `install`. `where` is the job's working folder, if the host has that already.

    `gpu_guess` is whether the job will have GPUs, if it is to run on other machines.
    """
    plan = load(folder.plan, Plan)
    key, names_files = (
        ascii(
            [
                link.host,
                command,
                dict(folder.spec.env),
                gpu_guess,
                plan.wants_gpu_builds,
                plan.requirements,
                plan.distributions,
            ]
        ),
        package_sources.names_files(plan.requirements),
    )
    if not plan.requirements or key in _made or (names_files and not where):
        return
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
                program.send({"gpu_guess": gpu_guess}, folder.plan.read_bytes())
                while message := _next_message(program, stream, folder):
                    if request := messages.decode(message):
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


def _next_message(program: Channel, stream: ChannelStream, folder: JobFolder) -> Message:
    """Wait for one, but not past an interrupt. pip may be silent for minutes."""
    _check_wanted(folder)
    while not stream.wait(_LOOK_S):
        _check_wanted(folder)
    return program.receive()[0]


def _check_wanted(folder: JobFolder) -> None:
    if folder.end_request.exists():
        raise TrainerError("The installation was interrupted.")
