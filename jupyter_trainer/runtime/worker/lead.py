"""Node 0's part: keeps the journal, starts all ranks together, and decides how the job has ended."""

import math
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from functools import partial

from ..folder import disk, notebooks, shards
from ..folder.journal import Journal
from ..folder.layout import Layout, load, write_atomically
from ..folder.plan import Plan
from ..folder.state import State
from ..notices import Notifier
from ..protocol import event_files, letters, messages
from ..protocol.network import reserve_port
from ..protocol.wire import Message
from ..status import Status
from . import endings
from .debug_coordinator import DebugCoordinator
from .endings import Ending
from .package_sources import names_files
from .ranks import numbers_on

STOP_GRACE_S = 10
"""How long the cell gets to end, after `stop` or a timeout has interrupted it."""
TERM_GRACE_S = 20
"""How long the cell gets to end after SIGTERM. With the hand-over, it fits the 30 s that Kubernetes gives a pod."""
_FAILURE_GRACE_S = 1.2
_SESSION_GRACE_S = 30
"""How long a session's ranks get to end after a failure, as killing them costs all that the session keeps."""
_CAUSE_WAIT_S = 0.3
_PICKLING_GRACE_S = 5
"""How long the pickling code of one object may take, once a timeout's grace is over."""
_SAVING_GRACE_S = 600
"""How long all results may take to save after a timeout."""

Send = Callable[[messages.Typed], None]
"""Gives a node an order. Raises `OSError` if it cannot be reached."""


class Lead:
    """Nodes and callers may tell it things from any thread; `run` handles them one at a time."""

    def __init__(self, layout: Layout, plan: Plan, notifier: Notifier) -> None:
        self._layout, self._plan, self._policy, self._notifier = layout, plan, plan.retry_policy, notifier
        self._journal = Journal(layout.journal)
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._nodes: dict[int, Send] = {}
        self._pending = set(range(plan.nodes))
        self._addresses: dict[int, str] = {}
        # The job is done when its chief is, or else its workers. The other roles only serve them.
        self._leading = {node for node in range(plan.nodes) if plan.role_of(node) == plan.role_of(0)}
        self._unended = set(self._leading)
        self._timers: list[tuple[float, Callable[[], None]]] = []
        self._endings: list[Ending] = []
        self._clean_exit: Ending | None = None
        self._is_interrupted = self._is_terminating = self._is_told_to_end = self._is_killed = False
        self._preparing = "Installing packages" if plan.requirements else "Starting"
        self._debugging = DebugCoordinator(plan, self._direct, self._note)
        self._is_retrying = self._is_delivered = False
        self._latecomers: list[Send] = []
        self._pickling = ""
        self._reserved = ExitStack()
        self.state = State(lead=os.urandom(8).hex())
        self.news = threading.Condition()
        """Notified when the journal has grown, the code has ended, or `published` has changed."""
        self.published: tuple[int, Message] = (0, {})
        """A number that counts the changes, and the state as it was last saved."""

    @property
    def has_code_ended(self) -> bool:
        """Whether it has on the first node, where the results are then stored."""
        return 0 not in self._unended

    def admit(self, node: int, send: Send) -> None:
        """Take in a node that has joined."""
        self._inbox.put(partial(self._on_joined, node, send))

    def post(self, record: Message, body: bytes = b"") -> None:
        """Take whatever a node emits: an event, a piece of an event file, or a record for the journal."""
        if event := messages.decode(record):
            self.notify(event, body)
        elif record["kind"] == "piece":
            event_files.write(self._layout.logdir, record, body)
        elif record["kind"] == "shard":
            shards.append(self._layout, record, body)
        else:
            self._record(record)

    def notify(self, event: messages.Typed, body: bytes = b"") -> None:
        self._inbox.put(partial(self._handle, event, body))

    def order_one(self, node: int, order: messages.Typed) -> None:
        """Send a node an order. Raises `OSError` if it cannot be reached."""
        if node not in self._nodes:
            raise ConnectionError(f"node {node} has not joined")
        self._nodes[node](order)

    def order_rank(self, request: messages.ToRank) -> None:
        """Send an order to the node that has its rank. Raises `OSError` if that cannot be reached."""
        self.order_one(request.order["rank"] // self._plan.nproc, request)

    def take_over(self, may_retry: bool) -> bool:
        """Go on from the state in the folder. False if the job has ended, or ends here as its lead was lost."""
        if not self._layout.status.exists() and may_retry:
            return True
        if self._layout.status.exists():
            self.state = load(self._layout.status, State)
            self.published = (1, asdict(self.state))
        was_cut_off = self.state.lost_node is not None or not self.state.status.is_final
        if self._plan.is_queued and may_retry and was_cut_off and not self.state.started:
            self.state = State(attempt=self.state.attempt, lead=self.state.lead)
            return True
        is_between_attempts = not self.state.started and self._policy.allows(self.state.attempt, has_started=False)
        if not (self.state.status.is_final or (is_between_attempts and may_retry)):
            self._endings.append(endings.of_lost_lead())
            self._is_retrying = may_retry and self._may_retry()
            self.conclude()
            self._endings, self._is_retrying = [], False
        if not self.state.started:
            self.state.nodes = {}
        self.state.is_restarting = False
        if self.published[1].get("is_restarting"):  # A supervisor that saw this would let the new attempt go.
            self._publish()
        return not self.state.status.is_final

    def run(self) -> None:
        """Returns when no rank is left. The job has ended only after `conclude`."""
        self.state.is_installing = bool(self._plan.requirements) and not names_files(self._plan.requirements)
        self._set(Status.CREATED, self._preparing)
        self._after(2, self._say_who_is_missing)
        self._after(self._plan.start_timeout_s, self._give_up_starting)
        while self._pending and (self.state.started or not self._endings):
            self._timers.sort(key=lambda timer: timer[0])
            wait_s = (self._timers[0][0] if self._timers else math.inf) - time.monotonic()
            if wait_s <= 0:
                self._timers.pop(0)[1]()
                continue
            with suppress(queue.Empty):  # A timer is due.
                self._inbox.get(timeout=min(wait_s, 3600))()
        if not self._is_retrying:
            self._nodes |= dict(enumerate(self._latecomers, self._plan.nodes))
            self._order(messages.Leave())

    def conclude(self) -> None:
        """End the job, or else only this attempt."""
        shards.remove(self._layout)
        if self._is_retrying:
            return self._give_up_attempt()
        cause = endings.first_cause(self._endings)
        ending = cause or self._clean_exit or Ending(Status.COMPLETE, "")
        if ending.pickled:
            with suppress(OSError):  # The state describes it too.
                write_atomically(self._layout.error, ending.pickled)
        self.state.lost_node, self.state.held, self.state.question = ending.lost_node, None, None
        self.state.error, self.state.ended = ending.error, time.time()
        for node in self.state.nodes.values():
            if not Status(node["status"]).is_final:
                node["status"] = Status.STOPPED if cause else Status.COMPLETE
        self.state.is_restarting = self.state.is_disk_full = False
        if not self._journal.flush():
            ending.reason = f"{ending.reason} The job's disk was full, so part of its log is missing.".lstrip()
        if ending.lost_node is not None:
            ending.reason = self._policy.explain(ending.reason, self.state.attempt)
        if self._plan.notebook_output and not self._plan.remote:
            notebooks.write_out(self._layout, self._journal, self._plan)
        self._post_notice(replace(self.state, status=ending.status, reason=ending.reason))
        return self._set(ending.status, ending.reason)

    def _post_notice(self, state: State) -> None:
        """It is left to the notebook if that may yet queue the job again, or may end it without hearing from here."""
        plan, is_remote = self._plan, bool(self._plan.remote)
        if not (is_remote and (self._is_killed or (state.lost_node is not None and not state.started))):
            self.state.is_notified = self._notifier.announce(plan.name, state, plan.secret_env, is_remote=is_remote)

    def close(self) -> None:
        self._reserved.close()
        self._journal.close()

    def _give_up_attempt(self) -> None:
        layout, node = self._layout, next(each.lost_node for each in self._endings if each.lost_node is not None)
        for outdated in (layout.results, *layout.returned_archives.values()):
            outdated.unlink(missing_ok=True)
        self.state = State(attempt=self.state.attempt + 1, is_restarting=True, lead=self.state.lead)
        self._note(self._policy.announce(node or 0, self.state.attempt))
        self._set(Status.CREATED, "Starting again")

    def _may_retry(self) -> bool:
        """Whether a loss begins another attempt. Not if the job has already failed by itself, or been told to end."""
        is_loss_alone = all(each.is_echo or each.lost_node is not None for each in self._endings)
        return self._policy.allows(self.state.attempt) and is_loss_alone and not self._is_told_to_end

    def _terminate(self, ending: Ending) -> None:
        """Give the ranks SIGTERM and time to save a checkpoint, as a node is lost or about to be."""
        if not self._is_terminating:
            self._is_retrying = self._may_retry()
            if self._is_retrying:
                self._timers.clear()  # A rank that has missed its peer may already have set off a shorter grace.
            if self._is_retrying or not self._is_interrupted:
                self._order(messages.Terminate(or_interrupt=not self._is_retrying))
            self._is_terminating = self._is_interrupted = True
            self._after(TERM_GRACE_S, lambda: self._order(messages.Kill(even_if_saving=self._is_retrying)))
        self._endings.append(ending)

    def _set(self, status: Status, reason: str) -> None:
        self.state.status, self.state.reason = status, reason
        self._journal.append({"kind": "event", "status": status, "text": reason})
        self._save()

    def _save(self) -> None:
        disk.save_state(self._layout.status, self.state)
        self._publish()

    def _publish(self) -> None:
        self.published = (self.published[0] + 1, asdict(self.state))
        self.announce()

    def _record(self, record: Message) -> None:
        self._journal.append(record)
        self.announce()

    def announce(self) -> None:
        """Wake those who wait for `news`."""
        with self.news:
            self.news.notify_all()

    def _note(self, text: str) -> None:
        self._record({"kind": "note", "text": text})

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        self._timers.append((time.monotonic() + seconds, action))

    def _order(self, order: messages.Typed) -> None:
        for send in self._nodes.values():
            with suppress(OSError):  # Its `Lost` event follows.
                send(order)

    def _missing(self) -> str:
        return ", ".join(str(node) for node in range(self._plan.nodes) if node not in self._nodes)

    def _say_who_is_missing(self) -> None:
        if not self.state.started and self._missing():
            self._set(Status.CREATED, f"Waiting for node {self._missing()} to start")

    def _give_up_starting(self) -> None:
        """An upload may take any time for as long as it gets on, so the timeout counts from its latest chunk."""
        if self.state.started:
            return
        if (left_s := self._layout.latest_chunk_at + self._plan.start_timeout_s - time.time()) > 0:
            self._after(left_s, self._give_up_starting)
        else:
            self._endings.append(endings.of_late_start(self._plan, self._missing()))

    def _end(self, ending: Ending, grace_s: float, wait_s: float = 0) -> None:
        """Interrupt the ranks, so that rank 0 can still save its variables, and kill those that go on."""
        self._endings.append(ending)
        self._after(wait_s, self._interrupt)
        self._after(wait_s + grace_s, lambda: self._order(messages.Kill()))

    def _interrupt(self) -> None:
        if not self._is_interrupted:
            self._is_interrupted = True
            self._order(messages.Interrupt())

    def _fail(self, node: int, ending: Ending) -> None:
        if node not in self._leading and not self._unended:
            return None  # Its work was done, and it has only lost those that it served.
        if self._is_terminating:
            return self._endings.append(ending)
        if not self._is_interrupted and not ending.is_echo and str(node) in self.state.nodes:
            self.state.nodes[str(node)]["status"] = Status.FAILED
        grace_s = _SESSION_GRACE_S if self._plan.session and not self.state.has_lost_rank else _FAILURE_GRACE_S
        return self._end(ending, grace_s, _CAUSE_WAIT_S if ending.is_echo else 0)

    def _handle(self, event: messages.Typed, body: bytes) -> None:
        match event:
            case messages.Ready():
                self._on_ready(event)
            case messages.Installed(node=0):
                self.state.is_installing = False
                self._save()
            case messages.Delivered():
                self._on_delivered()
            case messages.Unfit():
                self._on_unfit(event)
            case messages.Lost():
                self._on_lost(event)
            case messages.Terminated():
                self._on_terminated(event)
            case messages.Disk():
                self._on_disk(event)
            case messages.Pickling():
                self._on_pickling(event)
            case messages.DebugEvent():
                self._on_debugging(event)
            case messages.Put():
                self._on_resumed(event)
            case messages.Ended():
                self._on_ended(event, body)
            case messages.Exited():
                self._on_exited(event)
            case messages.Finished():
                self._on_finished(event)
            case letters.Letter():
                self._direct(event.as_order(body))
            case messages.Interrupt():
                self._on_interrupt()
            case messages.Stop():
                self._on_stop(event)
            case messages.Kill():
                self._on_kill()

    def _on_joined(self, node: int, send: Send) -> None:
        if self.state.started and self._plan.retries:  # It is early for the next attempt.
            self._latecomers.append(send)
            return
        if self.state.started:  # An operator has replaced a lost pod, which cannot catch up.
            with suppress(OSError):  # It has left by itself.
                send(messages.Leave())
            return
        self._nodes[node] = send
        if not self._missing() and self.state.reason != self._preparing:
            self._set(Status.CREATED, self._preparing)

    def _on_ready(self, event: messages.Ready) -> None:
        if self.state.started:
            return
        self._addresses[event.node] = event.address
        self.state.nodes[str(event.node)] = {"status": Status.RUNNING, "host": event.host}
        if len(self.state.nodes) < self._plan.nodes:
            return
        if self._is_delivered or not event.is_early:
            self._begin()
        addresses = [address for _, address in sorted(self._addresses.items())]
        port = reserve_port(self._reserved)
        self._order(messages.Start(master_port=port, addresses=addresses, attempt=self.state.attempt))

    def _on_delivered(self) -> None:
        self._is_delivered = True
        if not self.state.started and len(self.state.nodes) == self._plan.nodes:
            self._begin()

    def _begin(self) -> None:
        self.state.started = time.time()
        self._set(Status.RUNNING, "")
        if self._plan.timeout_s:
            self._after(self._plan.timeout_s, self._time_out)

    def _time_out(self) -> None:
        ending = endings.of_timeout(self._plan)
        self._end(ending, STOP_GRACE_S)
        deadline = time.monotonic() + _SAVING_GRACE_S
        self._after(STOP_GRACE_S, lambda: self._watch_saving(ending, deadline, ""))

    def _watch_saving(self, ending: Ending, deadline: float, pickling_before: str) -> None:
        """Large results may take their time after a timeout, but code that blocks in pickling one may not."""
        pickling = self._pickling
        if pickling and pickling == pickling_before:
            ending.reason = endings.of_timeout(self._plan, stuck_in=pickling).reason
        elif time.monotonic() < deadline:
            return self._after(_PICKLING_GRACE_S, lambda: self._watch_saving(ending, deadline, pickling))
        return self._order(messages.Kill(even_if_saving=True))

    def _on_debugging(self, event: messages.DebugEvent) -> None:
        self.state.reason = self._debugging.take(event, self.state)
        self._save()

    def _direct(self, order: Message) -> None:
        with suppress(OSError):  # Its node's `Lost` event follows.
            self.order_rank(messages.ToRank(order))

    def _note_gone(self, ranks: Iterable[int]) -> None:
        """Wake those who wait for a letter from these ranks."""
        for rank in ranks if self.state.started else ():
            for letter in letters.farewells(rank, self._plan.world_size):
                self._direct(letter.as_order())

    def _on_unfit(self, event: messages.Unfit) -> None:
        self._note_gone(numbers_on(event.node, self._plan))
        self._pending.discard(event.node)
        self._fail(event.node, Ending(Status.FAILED, event.problem))

    def _on_lost(self, event: messages.Lost) -> None:
        if event.node in self._pending:
            self._note_gone(numbers_on(event.node, self._plan))
            self._pending.discard(event.node)
            self.state.has_lost_rank |= bool(self._plan.session and self.state.started)
            ending = endings.of_lost_node(event.node)
            if self._may_retry() and self._unended:
                self._terminate(ending)
            else:
                self._fail(event.node, ending)

    def _on_terminated(self, event: messages.Terminated) -> None:
        if self._unended:  # Otherwise the work is done, and only its results are still being saved.
            self._terminate(endings.of_sigterm(event.node))

    def _on_disk(self, event: messages.Disk) -> None:
        if event.is_full != self.state.is_disk_full:
            self.state.is_disk_full = event.is_full
            self._set(Status.RUNNING, f"The disk of {self._layout.path.parents[1]} is full" if event.is_full else "")

    def _on_pickling(self, event: messages.Pickling) -> None:
        self._pickling = event.what
        self._set(Status.RUNNING, f"Still pickling {event.what}" if event.what else "")

    def _on_resumed(self, event: messages.Put) -> None:
        """Take the attempt's number from the supervisor, as this instance is in place of a lost one."""
        self.state.attempt = event.attempt
        self._save()

    def _on_ended(self, event: messages.Ended, body: bytes) -> None:
        self._unended.discard(event.node)
        self.announce()
        self.state.failed_device = self.state.failed_device or event.failed_device
        if not (ending := endings.of_code(event, body, self._plan)):
            return
        if event.is_clean_exit:
            if event.rank == 0:
                self._clean_exit = Ending(Status.COMPLETE, "", ending.error, body)
        elif self._is_interrupted and event.error and (ending.is_echo or event.error["type"] == "KeyboardInterrupt"):
            # The other ranks keep their time to handle the interrupt.
            ending.status, ending.reason = Status.STOPPED, "Interrupted"
            self._endings.append(ending)
        else:
            self._fail(event.node, ending)

    def _on_exited(self, event: messages.Exited) -> None:
        self._note_gone([event.rank])
        self.state.has_lost_rank |= event.is_loss
        if event.is_crash:
            if not self.state.started:  # It was loading ahead, and fails as it would have after a quicker upload.
                self._begin()
            self._fail(event.node, endings.of_crash(event, self._plan))

    def _on_finished(self, event: messages.Finished) -> None:
        self._pending.discard(event.node)
        node = self.state.nodes[str(event.node)]
        if not self._endings:
            node["status"] = (
                Status.COMPLETE if self._pending & self._leading or event.node in self._leading else Status.STOPPED
            )
            if self._pending:  # Otherwise the final state follows at once.
                self._save()
        if event.node in self._leading and not self._pending & self._leading:
            self._order(messages.Kill())

    def _on_interrupt(self) -> None:
        self._is_told_to_end = True
        if not self.state.started or self._plan.command or self._is_retrying:
            self._call_off_retry()
            self._end(Ending(Status.STOPPED, "Interrupted"), STOP_GRACE_S)
        else:
            self._is_interrupted = True
            self._order(messages.Interrupt())

    def _on_stop(self, event: messages.Stop) -> None:
        if event.failure:
            if self._unended:  # Otherwise the work is done, and only its results are still being saved.
                self._end(Ending(Status.FAILED, event.failure), _SESSION_GRACE_S)
            return
        self._call_off_retry()
        self._end(Ending(Status.STOPPED, "Stopped on request"), STOP_GRACE_S)
        if self.state.is_disk_full:
            self._order(messages.Kill(even_if_saving=True))

    def _on_kill(self) -> None:
        self._call_off_retry()
        self._is_killed = True
        self._endings.append(Ending(Status.STOPPED, "Killed on request"))
        self._order(messages.Kill(even_if_saving=True))

    def _call_off_retry(self) -> None:
        if self._is_retrying:
            self._endings.clear()
        self._is_told_to_end, self._is_retrying = True, False
