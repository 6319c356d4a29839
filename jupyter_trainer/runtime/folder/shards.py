"""The files in which the first worker keeps what the other ranks send to rank 0, after a cell or for a save."""

import shutil

from ..protocol.wire import Message
from .layout import Layout


def append(layout: Layout, record: Message, piece: bytes) -> None:
    """Write the piece that has come with a `shard` record. A file gets its name only when it is whole."""
    layout.shards.mkdir(exist_ok=True)
    arriving = layout.shards / f"{record['name']}.arriving"
    with arriving.open("ab") as file:
        file.write(piece)
    if record["is_last"]:
        arriving.rename(layout.shards / record["name"])


def remove(layout: Layout) -> None:
    shutil.rmtree(layout.shards, ignore_errors=True)
