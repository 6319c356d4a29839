"""Answers `GetWritten`, about the files that a job has written so far."""

import json
import re
from pathlib import Path

from ...protocol import messages, sync
from ...protocol.wire import Channel
from .project_copy import ProjectCopy


def answer(request: messages.GetWritten, copy: ProjectCopy | None, folder: Path, channel: Channel) -> None:
    """`copy` is None once the job's code has ended. `folder` is the job's."""
    if not copy or (written := copy.written_so_far()) is None:
        return channel.send({"is_over": True})
    if not re.fullmatch(r"part-[0-9a-f]+\.zip", request.archive):
        return channel.send({}, json.dumps(written).encode())
    archive = folder / request.archive
    try:
        # After a cut, the same archive goes on from where it was.
        still_open = [] if archive.exists() else copy.pack_some(sorted(written.keys() & request.names), archive)
    except OSError as error:
        return channel.send({"problem": error.strerror or str(error)})
    sync.send(channel, folder, {archive.name: [archive.stat().st_size]}, open=still_open)
    channel.receive()
    return archive.unlink()
