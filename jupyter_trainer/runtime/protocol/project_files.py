"""Asking for the project's files while a job runs: a node asks its lead, and the lead asks the notebook."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ...errors import TrainerError
from ..folder.listings import Entries
from . import messages, sync
from .wire import Channel, Message


def ask_entries(channel: Channel, folder: str) -> Entries:
    channel.send(messages.GetEntries(folder).encode())
    return dict(json.loads(_answer_on(channel)[1]))


def send_entries(channel: Channel, entries: Entries) -> None:
    channel.send({}, json.dumps(entries).encode())


def ask_files(channel: Channel, names: list[str], store: Path) -> None:
    """Put those files in the `store` under their names, with their dates, as far as the other side has them."""
    channel.send(messages.GetFiles(names).encode())
    offered: sync.Files = _answer_on(channel)[0]["files"]
    if not offered.keys() <= set(names):
        raise ConnectionError("the other side offered a file that was not asked for")
    # After a cut, a file goes on from where it was only if it has not changed since.
    keys = {name: hashlib.sha256(ascii([name, facts]).encode()).hexdigest() for name, facts in offered.items()}
    partials = {name: store / f".{key}.arriving" for name, key in keys.items()}
    for name in sync.receive(channel, offered, partials):
        os.utime(partials[name], ns=(offered[name][1],) * 2)
        (store / name).parent.mkdir(parents=True, exist_ok=True)
        partials[name].replace(store / name)


def send_files(channel: Channel, root: Path, names: list[str], may_send: Callable[[str], bool]) -> None:
    offered: sync.Files = {}
    for name in filter(may_send, names):
        with suppress(OSError):  # The other side says that it is missing.
            facts = (root / name).stat()
            offered[name] = [facts.st_size, facts.st_mtime_ns]
    sync.send(channel, root, offered)


def _answer_on(channel: Channel) -> tuple[Message, bytes]:
    message, body = channel.receive()
    if "problem" in message:
        raise TrainerError(message["problem"])
    return message, body
