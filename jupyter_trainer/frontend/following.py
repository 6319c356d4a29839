"""Follows a job as if its cell were running here: output, interrupts, results and errors."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NoReturn

from .. import console, interrupts
from ..capture.inputs.source import cache_in
from ..capture.results.variables import Results
from ..capture.session.stand_in import StandIn
from ..client.job import POLL_S, Job
from ..client.results import delivery
from ..client.results.library_orders import Orders
from ..errors import TrainerError
from ..jobs.logs import Interleaver, rank_prefix
from ..runtime.folder.journal import JournalReader
from ..runtime.folder.state import State
from ..runtime.libraries import relay
from ..runtime.protocol.wire import Message
from ..runtime.status import Status
from ..runtime.variables.ledger import Ledger
from ..sessions import fetching, replies
from ..workers import supervision, waking
from .cards import Card, is_over_at_once
from .debugging.cell_debugger import Offer
from .links import announce_tensorboard
from .prompts import Prompter
from .streams import BoundedStreams

_FIRST_POLL_S, _QUIET_POLL_S = 0.003, 0.05
_UNSEEN_S = 0.1
"""A status that lasts no longer could not be read, and showing it would hold up a short job."""
_BACKLOG_S = 0.2
_ROOM_WAIT_S = 3
"""After the user has made room, the job needs a moment to notice."""


def follow(job: Job, ledger: Ledger | None = None, *, is_new: bool = False) -> Any:
    """Show the job to its end, and return the cell's last expression.

    With the `ledger` of the inputs, changes are made in place.
    """
    supervision.claim(job.folder)
    if not is_new:
        waking.for_job(job.folder)
    forwarder = _InterruptForwarder(job)
    # Interrupts go to the job, and none can leave the results half applied.
    with interrupts.forwarded(forwarder.forward):
        card, offer = Card(job, is_awaited=True, has_widget=not (is_new and is_over_at_once(job))), Offer(job)
        try:
            return _follow(job, ledger, _View(job, card, offer, forwarder), forwarder)
        finally:
            card.release()
            offer.close()


def _follow(job: Job, ledger: Ledger | None, view: "_View", forwarder: "_InterruptForwarder") -> Any:
    shell = console.shell()
    has_variables = shell is not None and job.folder.record.work == "cell"
    brought = Results()
    state = view.run()
    is_in_session = bool(job.folder.spec.session)
    if forwarder.was_too_late and not (ledger or is_in_session):
        raise KeyboardInterrupt
    written = delivery.bring_files(job.folder)
    if has_variables and is_in_session:
        has_results = job.folder.results.exists()
        brought = fetching.bring_results(job, shell.user_ns) if has_results else replies.take(job.folder) or brought
    elif has_variables and ledger:
        brought = delivery.to_waiting_cell(job.folder, shell.user_ns, ledger)
    elif has_variables and job.folder.results.exists():
        brought = delivery.pull(job.folder, shell.user_ns)
    if has_variables and not is_in_session:
        state = delivery.state_after(job.folder, brought)
    view.conclude(state, [*brought.changed, *brought.variables, *written], brought.kept)
    if is_in_session and state.status is not Status.COMPLETE and (loss := replies.loss_after(job.folder, state)):
        if state.error is None:
            raise TrainerError(loss)
        console.warn(loss)
    if forwarder.was_too_late and state.status is Status.COMPLETE:
        raise KeyboardInterrupt
    if state.status is Status.COMPLETE and state.reason:
        console.warn(state.reason)
    if not has_variables:
        if state.status is not Status.COMPLETE:
            raise delivery.trouble(job.folder, state)
        return None
    if state.started and not (job.folder.results.exists() or job.folder.spec.no_return or is_in_session):
        console.warn("No variables came back, as rank 0 ended before it could save them.")
    delivery.require_whole(job.folder, brought)
    cell_name = cache_in(shell, job.folder.cell.read_text(encoding="utf-8")) if state.error else None
    if error := delivery.failure(job.folder, state, shell.user_ns, brought.ledger, cell_name):
        raise error
    return _Rendered(brought.shown) if brought.value is None and brought.shown else brought.value


class _Rendered(StandIn):
    """A value that stayed in the job, as it was shown there."""

    _bundle: dict[str, Any]

    def __init__(self, bundle: dict[str, Any]) -> None:
        object.__setattr__(self, "_bundle", bundle)

    def _describe(self) -> str:
        return str(self._bundle["data"].get("text/plain", ""))

    def _repr_mimebundle_(self, **options: Any) -> tuple[Any, Any]:
        return self._bundle["data"], self._bundle["metadata"]

    def _refuse(self) -> NoReturn:
        raise TrainerError(
            "The last expression of that %%train cell was only shown, and its value did not come back. "
            "Assign it to a name in that cell, and use the name."
        )


class _InterruptForwarder:
    """Passes the first interrupt on to the job, and kills it at any further one."""

    def __init__(self, job: Job) -> None:
        self._job, self._actions = job, iter([job.interrupt])
        self.troubles: list[TrainerError] = []
        self.was_too_late = False
        """Whether the first came when the job's code had ended, so that the cell must raise it itself."""
        self.first_at: float | None = None
        self.backlog_end = 0
        """How long the journal was at the first."""

    def forward(self) -> None:
        if self.first_at is None:
            self.first_at = time.monotonic()
            with suppress(OSError, TrainerError):  # There is no journal yet, or the job has been deleted.
                state = self._job.folder.state()
                self.was_too_late = state.status.is_final or state.is_fetching
                self.backlog_end = self._job.folder.journal.stat().st_size
        threading.Thread(target=self._act, args=(next(self._actions, self._job.kill),), daemon=True).start()

    def _act(self, action: Callable[[], None]) -> None:
        name = self._job.name
        try:
            if console.is_shutting_down():
                self.troubles.append(TrainerError(f"The kernel is ending. Job {name} goes on without it."))
            else:
                action()
        except TrainerError as error:
            # Only the waiting can end, then.
            self.troubles.append(TrainerError(f"Job {name} could not be stopped, and may still run. {error}"))


class _View:
    def __init__(self, job: Job, card: Card, offer: Offer, forwarder: _InterruptForwarder) -> None:
        self._job, self._card, self._offer, self._shell = job, card, offer, console.shell()
        self._forwarder, self._prompter = forwarder, Prompter(job, card.report)
        self._has_ranks = job.folder.spec.world_size > 1
        self._streams = BoundedStreams(job.name)
        self._merged: dict[str, Interleaver] = defaultdict(Interleaver)
        self._bars: set[str] = set()
        self._trailing: list[Message] = []
        self._orders = Orders(job.folder) if self._shell else None
        self._can_update = console.in_kernel()

    def run(self) -> State:
        reader = JournalReader(self._job.folder.journal)
        self._card.keep_live()
        if self._job.folder.spec.tensorboard:
            announce_tensorboard(self._job)
        began, pause_s = time.monotonic(), _FIRST_POLL_S
        while True:
            state, pause_s = self._job.awaited_state(began), min(pause_s * 1.05, _QUIET_POLL_S)
            is_news = not state.status.is_final and time.monotonic() - began > _UNSEEN_S
            if is_news and (state.reason or self._can_update):
                self._card.report(state)
            has_orders = False
            for record in self._unless_interrupted(reader):
                self._show(record)
                has_orders |= record["kind"] == relay.KIND
                pause_s = pause_s if record["kind"] in ("usage", "metrics") else min(pause_s, POLL_S)
                self._streams.refresh()
            if self._orders and (has_orders or (state.status.is_final and self._forwarder.first_at)):
                self._orders.carry_out()
            if state.status.is_final:
                self._streams.finish()
                return state
            self._offer.look(state)
            self._prompter.look(state)
            if state.is_disk_full and time.monotonic() - began > _ROOM_WAIT_S:
                raise delivery.waits_for_room(self._job.folder, state)
            if self._forwarder.troubles:
                raise self._forwarder.troubles[0]
            self._streams.refresh()
            supervision.pause(self._job.folder, pause_s)

    def _unless_interrupted(self, reader: JournalReader) -> Iterator[Message]:
        """Yield the new records. Any that are still to be replayed a moment after an interrupt are passed over."""
        forwarder = self._forwarder
        for record in reader.read():
            yield record
            is_overdue = forwarder.first_at is not None and time.monotonic() - forwarder.first_at > _BACKLOG_S
            if is_overdue and reader.skip_to(forwarder.backlog_end):
                attach = console.command(f"attach {self._job.name}")
                console.note(f"After the interrupt, earlier output was passed over. {attach} shows all of it.")
                yield from reader.read()
                return

    def conclude(self, state: State, names: list[str], kept: list[str]) -> None:
        self._card.conclude(state, delivery.listing(names), delivery.listing(kept))
        if self._trailing and self._shell:
            self._shell.events.register("post_execute", self._show_trailing)

    def _show_trailing(self) -> None:
        """Show the figures, which in a plain cell come after its last expression."""
        self._shell.events.unregister("post_execute", self._show_trailing)
        for record in self._trailing:
            self._display(record)

    def _show(self, record: Message) -> None:
        kind = record["kind"]
        # A notebook raises a cell's exception itself.
        is_raised_here = self._shell and self._job.folder.record.work == "cell"
        if self._can_update and (kind == "widget" or "bar" in record):
            self._draw(record)
        elif kind == "output" or (kind == "traceback" and not is_raised_here):
            stream = record.get("stream", "stderr")
            prefix = rank_prefix(record) if self._has_ranks else ""
            self._streams.write(stream, self._merged[stream].add(record["rank"], record["text"], prefix))
        elif kind == "note":
            (console.warn if record.get("is_warning") else console.note)(record["text"])
        elif kind == "display" and record["trailing"] and self._shell:
            self._trailing.append(record)
        elif kind == "display":
            self._display(record)
        elif kind == "clear" and self._shell:
            self._shell.display_pub.clear_output(wait=record["wait"])
            self._streams.start_over()
            self._card.was_cleared()

    def _draw(self, record: Message) -> None:
        from . import job_widgets  # ipywidgets is slow to import.

        if record["kind"] == "widget":
            job_widgets.draw_widget(record)
        else:
            job_widgets.draw_bar(record["bar"], record["text"], self._bars)

    def _display(self, record: Message) -> None:
        if not self._shell:
            self._streams.write("stdout", f"{record['data'].get('text/plain', '')}\n")
            return
        transient = {"display_id": record["display_id"]} if record["display_id"] else None
        self._shell.display_pub.publish(
            record["data"], record["metadata"], transient=transient, update=record["update"]
        )
