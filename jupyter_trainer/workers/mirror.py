"""Copies a remote job between its folder here and its worker, over one channel."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from .. import console
from ..backends.base import Backend
from ..jobs import home
from ..jobs.folder import JobFolder
from ..runtime.folder.journal import Journal
from ..runtime.folder.layout import from_fields, load_if_there, save
from ..runtime.folder.state import State
from ..runtime.protocol import ahead, checkpoints, event_files, messages, transfer
from ..runtime.protocol.wire import Channel, Message
from ..runtime.status import Status
from . import connections, file_requests
from .choice import call
from .reuse import ReusingBackend

_EVENTS_EVERY_S, _CHECKPOINTS_EVERY_S = 1, 2
_SKEW_S = 5
"""Clocks that differ by less count as alike, as a message's way takes time too."""
Progress = Callable[[str, int, int], None]
"""Called with what is being done, the bytes done and the total. Without the first, it is only a sign of life."""


@dataclass
class _Source:
    """`source.json`: the lead whose journal is being copied."""

    lead: str = ""
    base: int = 0
    """Where that journal begins in ours, which has those of lost leads before it."""
    attempt: int = 0


class Mirror:
    def __init__(self, folder: JobFolder, backend: Backend, progress: Progress) -> None:
        self._folder, self._backend, self._progress = folder, backend, progress
        self._source = load_if_there(folder.source, _Source) or _Source()
        self._news = messages.News()
        self._skew_s: float | None = None
        self._events_at = self._checkpoints_at = time.monotonic()
        self._small_results: tuple[Message, bytes] | None = None
        self._file_channel: Channel | None = None
        self._file_server: threading.Thread | None = None
        self._reusing = backend if isinstance(backend, ReusingBackend) else None
        self._awaits_admission = bool(self._reusing)
        """Whether the worker's answer to `Enter` is still to be read."""
        self._channel = self._reusing.open_job(folder, brings_job=True) if self._reusing else connections.call(folder)

    def close(self) -> None:
        self._channel.close()
        if self._file_channel:
            self._file_channel.close()

    @property
    def has_payload(self) -> bool:
        return self._news.has_payload

    @property
    def has_new_lead(self) -> bool:
        """Whether the lead is another than the one whose journal has been copied. Then `adopt` must come next."""
        return self._news.lead not in ("", self._source.lead)

    def sync(self, before: State, *, collects: bool) -> State | None:
        """Wait a moment for news, and copy the journal. Returns the lead's state once the copy is that far."""
        journal, source = self._folder.journal, self._source
        offset = (journal.stat().st_size if journal.exists() else 0) - source.base
        lingers = self._awaits_admission and not self._folder.entered.exists()
        is_serving = bool(self._file_server and self._file_server.is_alive())
        may_offer_files = not (is_serving or self._folder.record.is_adopted)
        self._ask(messages.Sync(source.lead, offset, self._news.version, collects, lingers, may_offer_files))
        if self._reusing and self._awaits_admission:
            self._awaits_admission = False
            self._reusing.await_admission(self._folder, self._channel)
        news, records = transfer.receive_past_chunks(
            self._channel, self._folder.path, home.cache(), self._reporting("")
        )
        self._news = from_fields(news, messages.News)
        self._small_results = self._channel.receive() if self._news.brings_results else None
        if self.has_new_lead:
            # Whether a trial goes on after a loss is for its dealer to say.
            if source.lead and before.started and not self._folder.dealer.exists():
                return None
            self.adopt(before.attempt)
        with self._folder.journal.open("ab") as file:
            file.write(records)
        if self._news.wants_files and may_offer_files:
            self._file_channel = call(self._folder, self._backend)
            self._file_server = file_requests.serve(self._folder, self._file_channel)
        return None if self._news.is_behind else self._state()

    def _state(self) -> State:
        """The lead's state, with its times by this machine's clock."""
        if self._skew_s is None:
            skew_s = self._news.now - time.time()
            self._skew_s = skew_s if abs(skew_s) > _SKEW_S else 0
        state = from_fields(self._news.state, State)
        return replace(
            state,
            attempt=max(state.attempt, self._source.attempt),
            started=state.started and state.started - self._skew_s,
            ended=state.ended and state.ended - self._skew_s,
        )

    def adopt(self, attempt: int, note: str = "") -> None:
        """Copy the new lead's journal from now on, as that attempt, and drop what an earlier lead has begun to send."""
        folder = self._folder
        with Journal(folder.journal) as journal:
            if note:
                journal.append({"kind": "note", "text": note})
        for path in (folder.results, folder.error, *map(folder.returned_by, range(folder.spec.size))):
            for outdated in (path, path.with_name(f"{path.name}.arriving")):
                outdated.unlink(missing_ok=True)
        attempt = max(attempt, self._source.attempt)
        self._source = _Source(self._news.lead, base=folder.journal.stat().st_size, attempt=attempt)
        save(folder.source, self._source)

    def deliver(self) -> None:
        """Send the payload, and to a new lead the checkpoints."""
        folder, channel = self._folder, self._channel
        self._ask(messages.Put(attempt=self._source.attempt))
        if self._source.attempt:
            checkpoints.send(channel, folder.checkpoints, self._reporting("Sending checkpoints"))
        size = ahead.send_while(folder.storing, channel, self._reporting(""))
        size += transfer.send(channel, folder.path, self._reporting("Sending"))
        if folder.spec.keep_warm or folder.spec.session or self._backend.has_storage:
            folder.write_record(replace(folder.record, bytes_sent=size))

    def keep_up(self, state: State, *, with_checkpoints: bool) -> None:
        """Copy what grows beside the journal: now and then, and at the end of an attempt."""
        is_last, began = state.status.is_final or state.is_restarting, time.monotonic()
        if self._news.has_event_files and (is_last or (state.started and began - self._events_at > _EVENTS_EVERY_S)):
            self._copy_events()
            self._events_at = time.monotonic()
        may_have_some = state.status is Status.RUNNING or (state.status is Status.CREATED and state.attempt > 0)
        if with_checkpoints and (state.is_restarting or (may_have_some and began > self._checkpoints_at)):
            self._copy_checkpoints(self._reporting(""))
            # The log waits meanwhile, so it gets at least as much of the time.
            self._checkpoints_at = time.monotonic() + max(_CHECKPOINTS_EVERY_S, time.monotonic() - began)

    def _copy_events(self) -> None:
        self._ask(messages.GetEventFiles())
        event_files.receive(self._channel, self._folder.logdir, self._reporting(""))

    def _copy_checkpoints(self, progress: Callable[[int, int], None]) -> None:
        # A new lead has none of ours until it has its payload, and must not be taken to have deleted them.
        if self._news.has_checkpoints and self.has_payload:
            self._ask(messages.GetCheckpoints())
            checkpoints.receive(self._channel, self._folder.checkpoints, progress)

    def fetch_results(self, on_wait: Callable[[], None]) -> None:
        """Fetch all that the job has made. `on_wait` is called first, unless the job will be over in an instant."""
        is_here = bool(self._small_results and transfer.take_results(*self._small_results, self._folder.path))
        if self._news.has_checkpoints or not (is_here and self._reusing):
            on_wait()
        self._copy_checkpoints(self._reporting("Fetching checkpoints"))
        if not is_here:
            self._ask(messages.Get())
            transfer.receive(self._channel, self._folder.path, home.cache(), self._reporting("Fetching"))
        if self._folder.has_chunks:
            home.cache().trim(self._folder.spec.store_size)

    def release(self) -> bool:
        """Let the worker forget the job. Returns whether it has been told."""
        try:
            self._ask(messages.Release())
            # A cell need not wait for a warm worker to hear it, but a script may end at once, and its link with it.
            if not (self._reusing and console.has_front_end()):
                self._channel.receive()
        except OSError:
            return False
        return True

    def _ask(self, request: messages.Typed) -> None:
        self._channel.send(request.encode())

    def _reporting(self, verb: str) -> Callable[[int, int], None]:
        return lambda done, total: self._progress(verb, done, total)
