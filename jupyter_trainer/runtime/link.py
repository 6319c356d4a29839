"""A job process's connection to the agent of its node."""

import os
import socket
import threading

from .wire import Channel, Message

ADDRESS = "JUPYTER_TRAINER_AGENT"
FOLDER = "JUPYTER_TRAINER_FOLDER"
LOGDIR = "JUPYTER_TRAINER_LOGDIR"
RANK = "JUPYTER_TRAINER_RANK"
ROLE = "JUPYTER_TRAINER_ROLE"
REMOTE = "JUPYTER_TRAINER_REMOTE"
CACHE = "JUPYTER_TRAINER_CACHE"
CHECKPOINTS = "JUPYTER_TRAINER_CHECKPOINTS"

_address, rank, process, is_remote = "", 0, 0, False
_channel: Channel | None = None
_lock = threading.Lock()


def read_environment() -> None:
    """Once, as the process begins, so that the cell may change its environment."""
    global _address, rank, process, is_remote
    _address, rank, process = os.environ.get(ADDRESS, ""), int(os.environ.get(RANK, 0)), os.getpid()
    is_remote = bool(os.environ.get(REMOTE))
    if _address:
        os.register_at_fork(after_in_child=_forget_parents)


def in_job() -> bool:
    return bool(_address)


def scratch() -> str:
    """A private folder that goes with the job."""
    return os.path.dirname(_address)


def dial() -> socket.socket:
    """The socket lies in a folder that only the job's user can enter."""
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(_address)
    return connection


def tell(record: Message, body: bytes = b"", *, in_order: bool = True) -> None:
    """Send a record. `in_order` waits until it is in the journal, behind all output so far."""
    global _channel
    with _lock:
        _channel = _channel or Channel(dial())
        _channel.send({**record, "rank": rank, "in_order": in_order}, body)
        if in_order:
            _channel.receive()


def _forget_parents() -> None:
    global _channel, _lock
    _channel, _lock = None, threading.Lock()


read_environment()
