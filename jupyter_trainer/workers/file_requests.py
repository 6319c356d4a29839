"""Answers a running job's requests for the project's files, beside the supervisor that copies its log."""

import logging
import threading
from pathlib import Path
from tempfile import TemporaryDirectory

from ..capture.files.known_packs import Settled, packer_for
from ..capture.files.listing import ProjectFiles
from ..jobs import home
from ..jobs.folder import JobFolder
from ..runtime.folder import packing
from ..runtime.folder.layout import Layout
from ..runtime.protocol import messages, project_files
from ..runtime.protocol.wire import Channel

_log = logging.getLogger(__name__)


def serve(folder: JobFolder, channel: Channel) -> threading.Thread:
    """Offer the files on that channel to the job's lead, in a thread that ends when the channel does."""
    here, spec = Path(folder.record.folder), folder.spec
    files = ProjectFiles(Path(spec.root or here), here, spec.unsent)
    channel.send(messages.OfferFiles().encode())
    thread = threading.Thread(target=_answer, args=(channel, files, folder), name="jupyter_trainer", daemon=True)
    thread.start()
    return thread


def _answer(channel: Channel, files: ProjectFiles, folder: JobFolder) -> None:
    try:
        while True:
            match request := messages.decode(channel.receive()[0]):
                case messages.GetEntries():
                    project_files.send_entries(channel, files.around(request.folder))
                case messages.GetFiles():
                    _send(channel, files, request.names, folder)
    except ConnectionError:  # The job has ended, or its lead will ask for another channel.
        pass
    except OSError as error:
        _log.info("A file could not be sent: %s", error)
        channel.refuse(error.strerror or str(error))
    finally:
        channel.close()


def _send(channel: Channel, files: ProjectFiles, names: list[str], folder: JobFolder) -> None:
    settled = Settled()
    with TemporaryDirectory(prefix="asked-", dir=folder.path, ignore_cleanup_errors=True) as path:
        scratch = Layout(Path(path))
        with packer_for(files.root, scratch.packs, settled) as packer:
            packing.write(scratch.sent_files, list(files.to_send(names)), packer)
        project_files.send_files(channel, [scratch.sent_files.read_bytes()], scratch.path)
    home.cache().trim(folder.spec.store_size)
