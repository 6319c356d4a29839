"""Tells a waiting cell what was typed into its job's card, which Jupyter's server takes in another process.

The cell needs the answer for further ranks that ask the same. It also needs a password, to put it back into the
variables that hold it: the results have only its number. So the answer goes over loopback, and never to disk.
"""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..jobs.folder import JobFolder
from ..runtime.folder.layout import write_atomically
from ..runtime.protocol import network
from ..runtime.protocol.wire import Channel


@contextmanager
def listening(folder: JobFolder, ticket: str, take: Callable[[str], None]) -> Iterator[None]:
    """Give `take` the answer to that question, if a card gets it meanwhile."""

    def hear(channel: Channel) -> None:
        take(channel.receive()[0]["text"])
        channel.send({})

    path, secret = _address(folder, ticket), os.urandom(32)
    with ExitStack() as stack:
        with suppress(OSError):  # The cell's own prompt must still work, as on a full disk.
            listener = network.listen(0, is_shared=False)
            stack.callback(network.stop_serving, listener)
            network.serve(listener, secret, hear)
            write_atomically(path, json.dumps([listener.getsockname()[1], secret.hex()]).encode())
            stack.callback(path.unlink, missing_ok=True)
        yield


def tell(folder: JobFolder, ticket: str, text: str) -> None:
    with suppress(OSError):  # No cell waits for it.
        port, secret = json.loads(_address(folder, ticket).read_bytes())
        with network.dial(network.LOOPBACK, port, bytes.fromhex(secret)) as connection, connection.open() as channel:
            channel.send({"text": text})
            channel.receive()


def _address(folder: JobFolder, ticket: str) -> Path:
    return folder.path / f"asking-{ticket}.json"
