"""The way to a job's lead: proving its secret, and passing through the first host of its pool or session."""

from collections.abc import Callable
from pathlib import Path

from ..errors import PermanentError
from ..jobs.diagnostics import catching_faults
from ..jobs.folder import JobFolder
from ..runtime.protocol import messages
from ..runtime.protocol.wire import VERSION, Channel, Message, Stream
from . import backend_of, remote


def call_host(pool: JobFolder) -> Channel:
    """Open a channel to the first host of a pool or a session. Raises `OSError` or `TrainerError`."""
    with catching_faults(pool):
        stream = backend_of(pool).connect(pool)
    return authenticated(stream, pool)


def authenticated(stream: Stream, folder: JobFolder) -> Channel:
    """Prove the folder's secret on a new stream, unless a host does. If that fails, the stream is closed."""
    channel = Channel(stream)
    try:
        if not isinstance(stream, Vouched):
            channel.authenticate(folder.secret.read_bytes(), dialled=True)
        if channel.peer_version > VERSION:
            raise PermanentError(f"Job {folder.name} was started by a newer jupyter-trainer. Upgrade to follow it.")
    except BaseException:
        channel.close()
        raise
    return channel


class Vouched:
    """A stream to a lead, to which the host proves the job's secret. Requests need not wait for that."""

    def __init__(self, channel: Channel, on_answer: Callable[[Message], None]) -> None:
        self._channel = channel
        self._on_answer: Callable[[Message], None] | None = on_answer

    def sendall(self, data: bytes) -> None:
        self._channel.stream.sendall(data)

    def recv(self, size: int) -> bytes:
        if on_answer := self._on_answer:
            self._on_answer = None
            on_answer(self._channel.receive()[0])
        return self._channel.stream.recv(size)

    def close(self) -> None:
        self._channel.close()


def enter(channel: Channel, folder: JobFolder, *, host_vouches: bool = False) -> Stream:
    """Turn a channel to a host into a stream to the job's lead. The host starts the job if it is new.

    With a host that vouches, a new job costs no round trip, where otherwise it costs four.
    """
    is_carried = False

    def note(answer: Message) -> None:
        if answer.get("is_over"):
            turned_away(folder).touch()
            raise ConnectionError("the job's agent has ended")
        if is_carried:
            folder.delivered.touch()
        entered(folder).touch()

    try:
        if host_vouches and not entered(folder).exists():
            archive, is_carried = remote.job_archive(folder, with_secret=True)
            channel.send(messages.Enter(folder.record.id, folder.secret.read_text()).encode(), archive)
            return Vouched(channel, note)
        channel.send(messages.Enter(folder.record.id).encode())
        if (answer := channel.receive()[0]).get("is_new"):
            archive, is_carried = remote.job_archive(folder, with_secret=True)
            channel.send({}, archive)
            answer = channel.receive()[0]
        note(answer)
    except BaseException:
        channel.close()
        raise
    return channel.stream


def entered(folder: JobFolder) -> Path:
    return folder.path / "entered"


def turned_away(folder: JobFolder) -> Path:
    """Exists once a session's host has said that the job's agent has ended."""
    return folder.path / "turned-away"
