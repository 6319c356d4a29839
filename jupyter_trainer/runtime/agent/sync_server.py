"""What a remote lead offers its callers: the payload in, the journal and the results out."""

import json
import math
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from ..folder import disk
from ..folder.cache import Cache
from ..folder.layout import Layout
from ..protocol import ahead, checkpoints, event_files, messages, network, transfer
from ..protocol.wire import Channel, Message
from ..status import Status
from .lead import Lead
from .payload_tree import Tree
from .workdir import wait_for

HEARTBEAT_S = 1
_JOURNAL_BYTES = 4 << 20
_LINGER_S = 0.1


class SyncServer:
    """Answers the requests that copy a job, and keeps its lead there until the results are safe."""

    def __init__(self, layout: Layout, cache: Cache, lead: Lead, *, has_other_machines: bool) -> None:
        self._has_other_machines = has_other_machines
        self._layout, self._cache, self._lead = layout, cache, lead
        self._collectors: set[Channel] = set()
        self._tree = Tree(layout.path)
        self._new_chunks: ahead.NewChunks | None = None
        self.is_released = False
        self.is_leaving = False

    def serve(self, request: Message, channel: Channel, port: int) -> None:
        """Answer this request and all that follow. They have come in on `port`."""
        try:
            while True:
                self._answer(request, channel, port)
                request, _ = channel.receive()
        except OSError as error:
            if disk.is_full(error):
                problem = "The job's disk is full before its inputs have all arrived. Send less, or give it more disk."
                self._lead.notify(messages.Unfit(node=0, problem=problem))
            raise
        finally:
            self._collectors.discard(channel)

    def _answer(self, message: Message, channel: Channel, port: int) -> None:
        layout = self._layout
        match request := messages.decode(message):
            case messages.Sync():
                self._sync(request, channel)
            case messages.GetEventFiles():
                for piece, data in event_files.pieces(layout.logdir, request.have):
                    channel.send(piece, data)
                channel.send({})
            case messages.GetCell():
                channel.send({}, layout.cell.read_bytes())
            case messages.GetAddress():
                channel.send({"host": self._own_address(), "port": port})
            case messages.Borrow():
                self._borrow(request, channel)
            case messages.Put():
                if request.attempt:
                    self._lead.notify(request)
                    checkpoints.receive(channel, layout.checkpoints)
                transfer.receive(channel, layout.path, self._cache, on_lacking_only_chunks=layout.loadable.touch)
                self._lead.notify(messages.Delivered(node=0))  # Before a rank can go on, and have news of its own.
                layout.delivered.touch()
            case messages.Get():
                if request.payload:
                    wait_for(layout.delivered)
                transfer.send(channel, layout.path)
            case messages.Source():
                wait_for(layout.delivered)
                channel.send(self._tree.parent_of(request).encode())
            case messages.GetCheckpoints():
                checkpoints.send(channel, layout.checkpoints)
            case messages.Release():
                channel.send({})
                self.is_released = True
            case _:
                channel.refuse(f"The job's runtime does not know the request {message.get('kind')!r}.")

    def _own_address(self) -> str:
        return socket.gethostbyname(socket.gethostname()) if self._has_other_machines else network.LOOPBACK

    def _borrow(self, request: messages.Borrow, caller: Channel) -> None:
        def report(done: int, total: int) -> None:
            caller.send({"done": done, "total": total})

        # What this fails to bring, the caller's `Put` does.
        with suppress(OSError), Channel(socket.create_connection((request.host, request.port), 10)) as lender:
            lender.authenticate(request.secret.encode(), dialled=True)
            lender.send(messages.Get(payload=True).encode())
            transfer.receive(lender, self._layout.path, self._cache, report)
        caller.send({})

    def _sync(self, request: messages.Sync, channel: Channel) -> None:
        """Wait a moment for news, then send the state and the journal from the caller's offset."""
        layout = self._layout
        if request.collects:
            self._collectors.add(channel)
        # An offset into the journal of a lost instance means nothing here.
        offset = request.offset if request.lead == self._lead.state.lead else 0
        lingers = request.lingers and layout.delivered.exists()
        deadline = time.monotonic() + (_LINGER_S if lingers else HEARTBEAT_S)

        def is_quiet() -> bool:
            state, size = self._state(), layout.journal.stat().st_size
            has_news = _has_ended(state) if lingers else size > offset or state != request.state
            return not has_news and time.monotonic() < deadline

        while is_quiet():
            if not (request.takes_chunks and self._send_new_chunks(channel, is_quiet)):
                time.sleep(0.002 if lingers else 0.004)
        # In this order, a final state never comes with less than the whole journal.
        state, size = self._state(), layout.journal.stat().st_size
        with layout.journal.open("rb") as journal:
            journal.seek(offset)
            data = journal.read(_JOURNAL_BYTES)
        news = messages.News(
            lead=self._lead.state.lead,
            state=state,
            is_behind=offset + len(data) < size,
            has_payload=layout.delivered.exists(),
            has_checkpoints=layout.checkpoints.exists(),
            has_event_files=layout.logdir.exists(),
            now=time.time(),
        )
        news.brings_results = request.takes_results and _has_ended(state) and not news.is_behind
        channel.send(news.encode(), data)
        if news.brings_results:
            transfer.send_results(channel, layout.path)

    def _send_new_chunks(self, channel: Channel, goes_on: Callable[[], bool]) -> bool:
        """Send some of those that rank 0 has stored so far. Returns whether there were any."""
        if not self._lead.has_code_ended:
            return False
        self._new_chunks = self._new_chunks or ahead.NewChunks(self._layout.path, skips_present=True)
        return self._new_chunks.send(channel, goes_on)

    def _state(self) -> Message:
        with suppress(FileNotFoundError):  # The lead has only just started.
            state: Message = json.loads(self._layout.status.read_bytes())
            return state
        return {}

    def hold(self, seconds: float, patience_s: float = math.inf) -> None:
        """Stay until released. Past `seconds`, or once told to leave, a caller that collects gets `patience_s` more."""
        deadline = time.monotonic() + seconds
        while not self.is_released and time.monotonic() < deadline + patience_s:
            if (time.monotonic() > deadline or self.is_leaving) and not self._collectors:
                return
            time.sleep(0.005)


def _has_ended(state: Message) -> bool:
    return Status(state.get("status", Status.CREATED)).is_final
