"""A job on its first worker: runs its lead and its first node, answers requests about it, and holds its results."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from ..folder import disk
from ..folder.cache import Cache
from ..folder.layout import from_fields
from ..folder.plan import Project
from ..notices import Notifier, tally_in
from ..protocol import ahead, checkpoints, event_files, messages, network, transfer
from ..protocol.connection import SharedChannel
from ..protocol.tunnels import Switchboard
from ..protocol.wire import Channel, GoneError, Message
from ..status import Status
from .files import payload_tree, so_far
from .files.sources import FromNotebook
from .instance import Instance, Task
from .lead import Lead
from .node import Node

HEARTBEAT_S = 1
_JOURNAL_BYTES = 4 << 20
_LINGER_S = 0.1
_CHUNKS_S = 0.02
_LAST_CALL_S = 8
"""How long a worker that has to leave waits for a notebook that was following it, should their connection break."""


class Job:
    """Unless the job `may_run`, only what is in its folder is handed over."""

    def __init__(self, task: Task, *, may_run: bool, on_call_off: Callable[[], None]) -> None:
        self.task, self._layout, self._on_call_off = task, task.layout, on_call_off
        # The trials of a job array have only their host's disk in common.
        self.notifier = Notifier(
            task.layout, partial(tally_in, Path(task.args.home)) if task.args.home else None, task.env
        )
        self._cache, self._lead = Cache(task.args.cache), Lead(task.layout, task.plan, self.notifier)
        self.is_over = not self._lead.take_over(may_retry=may_run)
        """Whether its lead has had the last word on this attempt."""
        self.is_called_off = self.is_released = self._is_leaving = False
        self._changed = threading.Condition()
        self._collectors: set[Channel] = set()
        self._collected_at = -math.inf
        self._nodes: set[Channel] = set()
        self._tunnels: set[Channel] = set()
        self._tree, self._switchboard = payload_tree.Tree(task.layout.path), Switchboard(self._lead.order_one)
        patience_s, lead = from_fields(task.plan.project or {}, Project).patience_s, self._lead
        self._files = FromNotebook(task.layout, self._cache, patience_s, lead.post, lead.announce)
        self._taking_files = threading.Lock()
        self._node: Node | None = None
        self._new_chunks: ahead.NewChunks | None = None

    @property
    def status(self) -> Status:
        return self._lead.state.status

    @property
    def is_restarting(self) -> bool:
        return self._lead.state.is_restarting

    def _note_change(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def run(self, instance: Instance) -> Node:
        """Run the job to its end. Returns its node, which is closed."""
        node = Node(instance, self.task, self._lead.post, self._await_payload, self._files, self.task.args.lead_host)
        self._node = node
        self._lead.admit(0, node.obey)
        node.prepare()
        self._conclude(node.close)
        return node

    def refuse(self, problem: str) -> None:
        """End the job without running it. Without a `problem`, it has been called off."""
        if problem:
            self._lead.notify(messages.Unfit(0, problem))
        self._conclude(lambda: None)

    def _conclude(self, end_processes: Callable[[], None]) -> None:
        try:
            try:
                self._lead.run()
            finally:
                self._files.close()
                end_processes()
            self._lead.conclude()
        finally:
            with self._changed:
                self.is_over = True
                self._changed.notify_all()
                nodes = [] if self.is_restarting else list(self._nodes)
            for node in nodes:
                _dismiss(node)
        if self._layout.has_chunks or self._layout.fetched_files.exists():
            self._cache.trim(self.task.plan.store_bytes)

    def tell(self, event: messages.Typed) -> None:
        """Pass on a reason to end. A job that waits for its turn ends at once."""
        self._lead.notify(event)
        self.is_called_off = True
        self._on_call_off()

    def terminate(self) -> None:
        """Act on SIGTERM. The ranks get time to save a checkpoint, and the results wait only for a notebook."""
        self._is_leaving = True
        self.tell(messages.Terminated(node=0))
        self._note_change()

    def release(self) -> None:
        self.is_released = True
        self._note_change()

    def is_being_fetched(self, patience_s: float) -> bool:
        """Tell whether a caller that takes the results has been heard within that time."""
        heard = (each.connection.heard_at for each in list(self._collectors) if isinstance(each, SharedChannel))
        return time.monotonic() - self._collected_at < patience_s or any(time.time() - at < patience_s for at in heard)

    def await_release(self, seconds: float) -> bool:
        """Wait for at most that long. Returns whether the job has been released, or its worker told to leave."""
        with self._changed:
            return self._changed.wait_for(lambda: self.is_released or self._is_leaving, seconds)

    def hold(self, seconds: float, patience_s: float = math.inf) -> None:
        """Stay until released. Past `seconds`, or once told to leave, a caller that collects gets `patience_s` more."""
        deadline = time.monotonic() + seconds
        with self._changed:
            while not self.is_released and (now := time.monotonic()) < deadline + patience_s:
                has_work_to_lose = self.is_restarting or (self._is_leaving and self._lead.state.started)
                may_call_again = has_work_to_lose and now < self._collected_at + _LAST_CALL_S
                if (now >= deadline or self._is_leaving) and not (self._collectors or may_call_again):
                    return
                self._changed.wait(min(deadline - now, HEARTBEAT_S) if now < deadline else 0.1)

    def close(self) -> None:
        """Cut the tunnels to its ports, which a session's next job must not inherit."""
        for tunnel in list(self._tunnels):
            tunnel.close()
        self._lead.close()

    def _await_payload(self, *, is_whole: bool = False) -> None:
        """Wait until it has arrived; unless it must be whole, only until ranks can begin to load it."""
        plan, layout = self.task.plan, self._layout
        # A command waits for no chunk, and a session's ranks would be lost with an upload that is interrupted.
        marks = [layout.delivered, *([] if is_whole or plan.command or plan.session else [layout.loadable])]
        with self._changed:
            while not any(mark.exists() for mark in marks):
                if self.is_over:
                    raise GoneError("the job has ended")
                self._changed.wait(HEARTBEAT_S)

    def serve(self, request: Message, channel: Channel) -> None:
        """Answer this request and all that follow on the channel."""
        self._note_change()  # A host's helper may just have put the payload in place.
        try:
            while not self.is_released:
                self._answer(request, channel)
                request, _ = channel.receive()
            # Its folder is being removed, and a copy of that would lose what it has.
            raise GoneError("the job has left its worker")
        except OSError as error:
            if disk.is_full(error):
                problem = "The job's disk is full before its inputs have all arrived. Send less, or give it more disk."
                self._lead.notify(messages.Unfit(node=0, problem=problem))
            raise
        finally:
            if channel in self._collectors:
                self._collected_at = time.monotonic()
                self._collectors.discard(channel)
                self._note_change()

    def _answer(self, message: Message, channel: Channel) -> None:
        layout = self._layout
        match request := messages.decode(message):
            case messages.Sync():
                self._sync(request, channel)
            case messages.Interrupt() | messages.Stop() | messages.Kill():
                self.tell(request)
                channel.send({})
            case messages.Drop():
                self.tell(messages.Kill())
                self.release()
                with self._changed:
                    self._changed.wait_for(lambda: self.is_over)
                channel.send({})
            case messages.Release():
                with suppress(OSError):  # Not every caller waits for the answer.
                    channel.send({})
                self.release()
            case messages.Put():
                self._receive_payload(request, channel)
            case messages.Get():
                if request.payload:
                    self._await_payload(is_whole=True)
                transfer.send(channel, layout.path)
            case messages.Source():
                self._await_payload(is_whole=True)
                channel.send(self._tree.parent_of(request).encode())
            case messages.OfferFiles():
                self._files.attend(channel)
            case messages.GetEntries() | messages.GetFiles() | messages.GetDistributions() | messages.GetFromHub():
                self._files.pass_on(request, channel)
            case messages.PutWritten():
                self._take_written(channel)
            case messages.GetCheckpoints():
                checkpoints.send(channel, layout.checkpoints)
            case messages.GetEventFiles():
                event_files.send(channel, layout.logdir)
            case messages.GetWritten():
                so_far.answer(request, self._node.project if self._node else None, layout.path, channel)
            case messages.GetCell():
                channel.send({}, layout.cell.read_bytes())
            case messages.ToRank():
                self._lead.order_rank(request)
                channel.send({})
            case messages.Forward():
                self._tunnels.add(channel)
                with channel:
                    self._switchboard.forward(request, channel)
                self._tunnels.discard(channel)
            case messages.Answer():
                with channel:
                    self._switchboard.answer(request, channel)
            case messages.Joined():
                self._hear_node(request.node, channel)
            case _:
                channel.refuse(f"The job's runtime does not know the request {message.get('kind')!r}.")

    def _hear_node(self, node: int, channel: Channel) -> None:
        network.bear_silence(channel)
        with self._changed:
            self._nodes.add(channel)
            is_late = self.is_over and not self.is_restarting
        if is_late:
            _dismiss(channel)
        self._lead.admit(node, lambda order: channel.send(order.encode()))
        try:
            while (said := channel.receive())[0]["kind"] != messages.Leave.kind:
                self._lead.post(*said)
        finally:
            channel.close()
            self._lead.notify(messages.Lost(node))

    def _receive_payload(self, request: messages.Put, channel: Channel) -> None:
        def note_loadable() -> None:
            self._layout.loadable.touch()
            self._note_change()

        if request.attempt:
            self._lead.notify(request)
            checkpoints.receive(channel, self._layout.checkpoints)
        transfer.receive(channel, self._layout.path, self._cache, on_lacking_only_chunks=note_loadable)
        self._lead.notify(messages.Delivered(node=0))  # Before a rank can go on, and have news of its own.
        self._layout.delivered.touch()
        self._note_change()

    def _take_written(self, node: Channel) -> None:
        """Take one node's files at a time, as several may have the same."""
        try:
            with self._taking_files:
                transfer.receive(node, self._layout.path, self._cache)
        except OSError as error:
            raise ConnectionError(str(error)) from None  # That node reports it, whatever the cause.

    def _sync(self, request: messages.Sync, channel: Channel) -> None:
        """Wait a moment for news, then send the state and the journal from the caller's offset."""
        layout, lead = self._layout, self._lead
        if request.collects:
            self._collectors.add(channel)
        # An offset into the journal of a lost instance means nothing here.
        offset = request.offset if request.lead == lead.state.lead else 0
        lingers = request.lingers and layout.delivered.exists()
        deadline = time.monotonic() + (_LINGER_S if lingers else HEARTBEAT_S)

        def is_quiet() -> bool:
            version, state = lead.published
            is_newer = version != request.version or layout.journal.stat().st_size > offset
            has_news = _has_ended(state) if lingers else is_newer and bool(state)
            is_needed = request.may_offer_files and self._files.is_waiting
            return not (has_news or is_needed) and time.monotonic() < deadline

        while is_quiet():
            if request.collects and lead.has_code_ended and self._send_new_chunks(channel, is_quiet):
                continue
            with lead.news:
                if is_quiet():
                    lead.news.wait(_CHUNKS_S if lead.has_code_ended else deadline - time.monotonic())
        # In this order, a final state never comes with less than the whole journal.
        (version, state), size = lead.published, layout.journal.stat().st_size
        with layout.journal.open("rb") as journal:
            journal.seek(offset)
            data = journal.read(min(_JOURNAL_BYTES, max(0, size - offset)))
        news = messages.News(
            lead=lead.state.lead,
            state=state,
            version=version,
            is_behind=offset + len(data) < size,
            has_payload=layout.delivered.exists(),
            has_checkpoints=layout.checkpoints.exists(),
            has_event_files=layout.logdir.exists(),
            wants_files=self._files.is_waiting,
            now=time.time(),
        )
        news.brings_results = request.collects and _has_ended(state) and not news.is_behind
        channel.send(news.encode(), data)
        if news.brings_results:
            transfer.send_results(channel, layout.path)

    def _send_new_chunks(self, channel: Channel, goes_on: Callable[[], bool]) -> bool:
        """Send some of those that rank 0 has stored so far. Returns whether there were any."""
        self._new_chunks = self._new_chunks or ahead.NewChunks(self._layout.path, skips_present=True)
        return self._new_chunks.send(channel, goes_on)


def _dismiss(node: Channel) -> None:
    with suppress(OSError):  # It has left by itself.
        node.send(messages.Leave().encode())


def _has_ended(state: Message) -> bool:
    return Status(state.get("status", Status.CREATED)).is_final
