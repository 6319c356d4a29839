"""This process's one connection to each worker. A *worker's folder* is that of a cold job, a pool or a session."""

import os
import threading
import time
from dataclasses import dataclass, field

from ..backends import backend_of
from ..errors import PermanentError
from ..jobs.diagnostics import catching_faults
from ..jobs.folder import JobFolder
from ..jobs.sessions import SessionFolder
from ..runtime.protocol import network
from ..runtime.protocol.connection import PING_S, Connection
from ..runtime.protocol.wire import Channel
from ..version import __version__

_IDLE_S = 900
_TRUSTED_S = 2 * PING_S + 1
"""A connection that has been silent for longer, as after the laptop's sleep, may have died unnoticed."""


class OtherReleaseError(PermanentError):
    """A worker serves only the release that has started it."""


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
    if not runs_this_release(worker):
        raise OtherReleaseError(explain_other_release(worker))
    with catching_faults(worker):
        stream = backend_of(worker).connect(worker)
    connection = network.connection_over(stream, worker.secret.read_bytes())
    connection.idle_s = _IDLE_S
    return connection


def runs_this_release(worker: JobFolder) -> bool:
    return worker.record.release == __version__ or worker.reopened.exists()


def explain_other_release(worker: JobFolder) -> str:
    record = worker.record
    what = f"Session {record.family}" if isinstance(worker, SessionFolder) else "The job"
    which = f"release {record.release}" if record.release else "an earlier release"
    return (
        f"{what} was started by {which} of jupyter-trainer, and still runs that release's code, which this one cannot "
        f"talk to. It has been left as it is. To get its results now, install {record.release or '0.1.0'} again in "
        "any environment, and `attach` or `pull` the job, or `end` the session, from there."
    )


def close(worker: JobFolder) -> None:
    """Hang up, as the worker is about to be removed. That may take a round trip, which nobody need wait for."""
    if (slot := _slots.pop(_key(worker), None)) and slot.connection:
        threading.Thread(target=slot.connection.close, name="jupyter_trainer", daemon=True).start()
