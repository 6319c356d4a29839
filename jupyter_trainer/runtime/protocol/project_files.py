"""Asking for the project's files while a job runs: a node asks its lead, and the lead asks the notebook."""

import json
from pathlib import Path

from ...errors import TrainerError
from ..folder.cache import Cache
from ..folder.layout import Layout
from ..folder.listings import Entries
from ..folder.members import Archive
from . import messages, transfer
from .sync import Progress, unreported
from .wire import Channel, Message


def ask_entries(channel: Channel, folder: str) -> dict[str, Entries]:
    """Returns those of that folder, and of some near it."""
    channel.send(messages.GetEntries(folder).encode())
    return dict(json.loads(_answer_on(channel)[1]))


def send_entries(channel: Channel, folders: dict[str, Entries]) -> None:
    channel.send({}, json.dumps(folders).encode())


def ask_files(channel: Channel, request: messages.AskNotebook, folder: Path, cache: Cache) -> list[bytes]:
    """Get archives with those files, as far as the other side has them. Their chunks arrive in the `folder`."""
    channel.send(request.encode())
    about, _ = _answer_on(channel)
    archives = [channel.receive()[1] for _ in range(about["archives"])]
    if about["has_chunks"]:
        folder.mkdir(parents=True, exist_ok=True)
        transfer.receive(channel, folder, cache)
    return archives


def send_files(channel: Channel, archives: list[bytes], folder: Path, progress: Progress = unreported) -> None:
    """Send archives whose chunks are in the `folder`."""
    chunks = {f"packs/{name}" for each in archives for name in Archive(each, Layout(folder).packs).chunks}
    channel.send({"archives": len(archives), "has_chunks": bool(chunks)})
    for each in archives:
        channel.send({}, each)
    if chunks:
        transfer.send(channel, folder, progress, chunks)


def _answer_on(channel: Channel) -> tuple[Message, bytes]:
    message, body = channel.receive()
    if "problem" in message:
        raise TrainerError(message["problem"])
    return message, body
