"""Answers a running job's requests for files, beside the supervisor that copies its log."""

import logging
import threading

from ..capture.files.requests import Requests
from ..jobs.folder import JobFolder
from ..runtime.protocol import messages
from ..runtime.protocol.wire import Channel

_log = logging.getLogger(__name__)


def serve(folder: JobFolder, channel: Channel) -> threading.Thread:
    """Offer the files on that channel to the job's lead, in a thread that ends when the channel does."""
    channel.send(messages.OfferFiles().encode())
    thread = threading.Thread(target=_answer, args=(channel, Requests(folder)), name="jupyter_trainer", daemon=True)
    thread.start()
    return thread


def _answer(channel: Channel, requests: Requests) -> None:
    try:
        while True:
            requests.answer(messages.decode(channel.receive()[0]), channel)
    except ConnectionError:  # The job has ended, or its lead will ask for another channel.
        pass
    except OSError as error:
        _log.info("A file could not be sent: %s", error)
        channel.refuse(error.strerror or str(error))
    finally:
        channel.close()
