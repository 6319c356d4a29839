"""Answers a running job's requests for the project's files, beside the supervisor that copies its log."""

import logging
import threading
from pathlib import Path

from ..capture.files.listing import ProjectFiles
from ..jobs.folder import JobFolder
from ..runtime.protocol import messages, project_files
from ..runtime.protocol.wire import Channel

_log = logging.getLogger(__name__)


def serve(folder: JobFolder, channel: Channel) -> threading.Thread:
    """Offer the files on that channel to the job's lead, in a thread that ends when the channel does."""
    here, spec = Path(folder.record.folder), folder.spec
    files = ProjectFiles(Path(spec.root or here), here, spec.unsent)
    channel.send(messages.OfferFiles().encode())
    thread = threading.Thread(target=_answer, args=(channel, files), name="jupyter_trainer", daemon=True)
    thread.start()
    return thread


def _answer(channel: Channel, files: ProjectFiles) -> None:
    try:
        while True:
            match request := messages.decode(channel.receive()[0]):
                case messages.GetEntries():
                    project_files.send_entries(channel, files.entries(request.folder))
                case messages.GetFiles():
                    project_files.send_files(channel, files.root, request.names, files.may_send)
    except ConnectionError:  # The job has ended, or its lead will ask for another channel.
        pass
    except OSError as error:
        _log.info("A file could not be sent: %s", error)
        channel.refuse(error.strerror or str(error))
    finally:
        channel.close()
