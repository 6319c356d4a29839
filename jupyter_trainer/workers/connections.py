"""This process's one connection to each worker. A *worker's folder* is that of a cold job, a pool or a session."""

import os
import threading
import time
from dataclasses import dataclass, field

from ..backends import backend_of
from ..jobs.diagnostics import catching_faults
from ..jobs.folder import JobFolder
from ..runtime.protocol import network
from ..runtime.protocol.connection import PING_S, Connection
from ..runtime.protocol.wire import Channel
from . import releases

_IDLE_S = 900
_TRUSTED_S = 2 * PING_S + 1
"""A connection that has been silent for longer, as after the laptop's sleep, may have died unnoticed."""


@dataclass
class _Slot:
    lock: threading.Lock = field(default_factory=threading.Lock)
    connection: Connection | None = None

    @property
    def is_live(self) -> bool:
        connection = self.connection
        return bool(connection and not connection.is_over.is_set() and time.time() - connection.heard_at < _TRUSTED_S)


_slots: dict[tuple[int, str, str], _Slot] = {}


def _key(worker: JobFolder) -> tuple[int, str, str]:
    return os.getpid(), str(worker.path), worker.record.id


def is_live(worker: JobFolder) -> bool:
    """Whether the worker has been heard a moment ago."""
    return (slot := _slots.get(_key(worker))) is not None and slot.is_live


def call(worker: JobFolder) -> Channel:
    """Open a channel to the first worker, and connect if need be. Raises `OSError` or `TrainerError`."""
    slot = _slots.setdefault(_key(worker), _Slot())
    with slot.lock:
        if not slot.is_live:
            if slot.connection:  # Those who still use it find out whether it lives.
                slot.connection.idle_s = 0
            slot.connection = _connect(worker)
        assert slot.connection
        return slot.connection.open()


def _connect(worker: JobFolder) -> Connection:
    if not releases.can_call(worker):
        raise releases.refusal_to_call(worker)
    with catching_faults(worker):
        stream = backend_of(worker).connect(worker)
    connection = network.connection_over(stream, worker.secret.read_bytes())
    connection.idle_s = _IDLE_S
    return connection


def close(worker: JobFolder) -> None:
    """Hang up, as the worker is about to be removed. That may take a round trip, which nobody need wait for."""
    if (slot := _slots.pop(_key(worker), None)) and slot.connection:
        threading.Thread(target=slot.connection.close, name="jupyter_trainer", daemon=True).start()
