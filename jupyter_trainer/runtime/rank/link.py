"""A job process's connection to the worker of its node."""

import os
import socket
import threading
import time
from collections import deque
from typing import TYPE_CHECKING

from .. import system
from ..protocol.wire import Channel, Message

if TYPE_CHECKING:
    from ..protocol.messages import RankEvent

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

_BATCH_S = 0.1
_batch: deque[Message] = deque()
_is_batching, _is_awake = False, threading.Event()


def read_environment() -> None:
    """Note the variables as the process begins, so that the cell may change its environment."""
    global _address, rank, process, is_remote
    _address, rank, process = os.environ.get(ADDRESS, ""), int(os.environ.get(RANK, 0)), os.getpid()
    is_remote = bool(os.environ.get(REMOTE))
    if _address:
        system.after_fork(_forget_parents)


def in_job() -> bool:
    return bool(_address)


def scratch() -> str:
    """A private folder that goes with the job."""
    return os.path.dirname(_address)


def dial() -> socket.socket:
    """The socket lies in a folder that only the job's user can enter."""
    return system.dial_at(_address)


def tell(record: "Message | RankEvent", body: bytes = b"", *, in_order: bool = True) -> None:
    """Send an event, or a record for the journal. `in_order` waits until it has arrived, behind all output so far."""
    with _lock:
        _send_batch()
        _send(record if isinstance(record, dict) else record.encode(), body, in_order)


def tell_soon(record: Message) -> None:
    """Send a record with the next batch. Waking the worker in every step of a loop would slow that down."""
    if _is_batching and _is_awake.is_set():
        _batch.append(record)
    else:
        tell(record, in_order=False)
        _is_awake.set()


def send_batches() -> None:
    """Send batches for ever, in a thread of the rank. Its children may end without notice, so they batch nothing."""
    global _is_batching
    _is_batching = True
    while _is_awake.wait():
        time.sleep(_BATCH_S)
        if not _batch:
            _is_awake.clear()
            time.sleep(_BATCH_S)  # For a record that has just missed this.
        with _lock:
            _send_batch()


def _send_batch() -> None:
    if _batch:
        _send({"kind": "batch", "records": [_batch.popleft() for _ in range(len(_batch))]}, b"", False)


def _send(record: Message, body: bytes, in_order: bool) -> None:
    global _channel
    message = {**record, "rank": rank, "in_order": in_order}
    _channel = _channel or Channel(dial())
    _channel.send(message, body)
    if in_order:
        _channel.receive()


def _forget_parents() -> None:
    global _channel, _lock, _is_batching, _is_awake
    _channel, _lock, _is_batching, _is_awake = None, threading.Lock(), False, threading.Event()
    _batch.clear()


read_environment()
