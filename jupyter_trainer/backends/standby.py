"""A channel to the host of a pool or a session that is opened ahead of the next job, which then asks no backend."""

import threading
import time
from contextlib import suppress

from ..errors import TrainerError
from ..jobs.folder import JobFolder
from ..runtime.protocol import messages
from ..runtime.protocol.wire import Channel, Stream
from . import backend_of, entering
from .base import Observation

_HEARTBEAT_S = 3
_TRUSTED_S = 5
"""A channel that has been silent for longer, as after the laptop's sleep, may have died unnoticed."""
_OPENING_S = 1
"""For one that is still being opened. That is further along than a new one would be."""
_LONGEST_S = 900


class _Standby:
    def __init__(self, pool: JobFolder) -> None:
        self._pool = pool
        self._channel: Channel | None = None
        self._using, self._is_taken, self._heard_at = threading.Lock(), threading.Event(), 0.0
        self.has_tried = threading.Event()
        self.host_vouches = False
        threading.Thread(target=self._keep_open, name=f"standby for {pool.name}", daemon=True).start()

    def _keep_open(self) -> None:
        deadline = time.monotonic() + _LONGEST_S
        with suppress(OSError, TrainerError):  # The next job calls by itself, and hears why.
            self._channel = channel = entering.call_host(self._pool)
            while time.monotonic() < deadline:
                with self._using:
                    if self._is_taken.is_set():
                        break
                    channel.send(messages.Standby().encode())
                    self.host_vouches = channel.receive()[0].get("vouches", False)
                    self._heard_at = time.time()
                self.has_tried.set()
                self._is_taken.wait(_HEARTBEAT_S)
        with self._using:
            untaken, self._channel, self._heard_at = self._channel, None, 0
        self.has_tried.set()
        if untaken:
            with suppress(OSError):  # It is broken already.
                untaken.close()

    @property
    def is_live(self) -> bool:
        return 0 <= time.time() - self._heard_at < _TRUSTED_S

    def take(self) -> Channel | None:
        channel = None
        if self.is_live and self._using.acquire(timeout=1):
            channel, self._channel = self._channel, None
            self._is_taken.set()
            self._using.release()
        self._is_taken.set()
        return channel

    def give_up(self) -> None:
        self._is_taken.set()


_standbys: dict[str, _Standby] = {}
_hosts: dict[str, dict[int, str]] = {}
"""Where each pool's instances were at the last look."""


def open_for(pool: JobFolder) -> None:
    standby = _standbys.get(pool.name)
    if not standby or (standby.has_tried.is_set() and not standby.is_live):
        close(pool)
        _standbys[pool.name] = _Standby(pool)


def close(pool: JobFolder) -> None:
    if standby := _standbys.pop(pool.name, None):
        standby.give_up()


def inspect(pool: JobFolder, folder: JobFolder) -> Observation:
    """Look at the pool for one of its jobs. For a new job it is enough that the host has answered a moment ago."""
    standby = None if entering.entered(folder).exists() else _standbys.get(pool.name)
    if standby and pool.name in _hosts and standby.has_tried.wait(_OPENING_S) and standby.is_live:
        return Observation(is_up=True, gpus=pool.spec.total_gpus, hosts=_hosts[pool.name])
    seen = backend_of(pool).inspect(pool)
    _hosts[pool.name] = seen.hosts
    return seen


def connect(pool: JobFolder, folder: JobFolder) -> Stream:
    """Open a stream to the lead of a job in that pool, on the channel that stands by if there is a live one."""
    if (standby := _standbys.pop(pool.name, None)) and (channel := standby.take()):
        stream = entering.enter(channel, folder, host_vouches=standby.host_vouches)
        open_for(pool)  # While the job runs, as the next cell may follow at once.
        return stream
    return entering.enter(entering.call_host(pool), folder)
