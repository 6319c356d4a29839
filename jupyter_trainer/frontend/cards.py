"""A job's card: a live widget, and below it one line of text that is saved with the notebook.

The widget hides that line while it lives. Otherwise the JupyterLab extension turns the line into a card. A job
that is over before anyone could watch it gets only the line.
"""

import threading
import time
from contextlib import suppress
from html import escape
from importlib import import_module
from typing import Any

from .. import console
from ..backends import backend_of
from ..client.debugging import shared_session
from ..client.job import Job
from ..client.ports import tensorboards
from ..client.ports.tensorboard_link import TensorBoardLink
from ..errors import JobNotFoundError, TrainerError
from ..jobs import home
from ..jobs.json_types import CardFacts
from ..runtime.folder.state import State
from ..workers import supervision
from . import file_lists
from .tables import elapsed
from .views import JobView

_UNSEEN_S, _LOOK_S = 0.1, 0.0005
_PUSH_S, _PUSHED_LINES, _SAVED_METRICS = 0.5, 200, 6


def register(shell: Any) -> None:
    """Have a `Job` display as its card."""
    shell.display_formatter.ipython_display_formatter.for_type(Job, show)


def show(job: Job) -> None:
    if not job.folder.exists:
        return console.answer(repr(job))
    return Card(job, is_awaited=False).keep_live()


def pull_for_button(name: str, job_id: str) -> None:
    """Pull a job and print the notes about it. JupyterLab's Pull button has a kernel run this."""
    folder = home.exactly(name, job_id)
    with console.collected() as said:
        Job(folder).pull()
    print("\n".join(said))


def run_for_button(line: str) -> None:
    """Run a `%train` command and print the notes about it. JupyterLab's Fetch button has a kernel run this."""
    with console.collected() as said:
        console.shell().run_line_magic("train", line)
    print("\n".join(said))


def is_over_at_once(job: Job) -> bool:
    """Give a job that has just been started a moment to end."""
    if console.has_front_end():  # ipywidgets is slow to import, and a kernel's first job is slow to start.
        import_module(".widgets", __package__)
    deadline = time.monotonic() + _UNSEEN_S
    # A remote job's supervisor says when it has ended, while a local job's worker writes that itself.
    look_s = _UNSEEN_S if backend_of(job.folder).is_remote else _LOOK_S
    while not job.folder.state().status.is_final:
        if time.monotonic() > deadline:
            return False
        supervision.pause(job.folder, look_s)
    return True


class Card:
    """A job's card, shown when made. While it `is_awaited`, its cell shows the output and the kernel hears no click."""

    def __init__(self, job: Job, *, is_awaited: bool, has_widget: bool = True) -> None:
        self._job, self._view, self._is_awaited = job, JobView(job), is_awaited
        self._line = console.LiveText("status")
        self._widget: Any = None
        self._was_awaited = is_awaited
        self._pushing = threading.Lock()
        self._is_cleared = False
        self._link: TensorBoardLink | None = None
        if has_widget and console.has_front_end():
            from .widgets import Action, Widget

            actions: dict[str, Action] = {
                "stop": job.stop,
                "pull": job.pull,
                "tensorboard": lambda: {"port": job.tensorboard().port},
                "files": lambda search: file_lists.page(job, search),
                "fetch": lambda path: file_lists.fetch(job, path),
                "continue": job.resume,
                "debug": lambda: shared_session.facts_of(job),
                "vscode": lambda: {"path": str(shared_session.add_to_vscode(job))},
            }
            self._widget = Widget("card", dict(self._facts()), actions)
            self._widget.show()

    def keep_live(self) -> None:
        """Update the card from a thread until the job ends. Its displays stay with this cell."""
        state = self._job.state()
        if not self._is_awaited:
            self._describe(state)
        elif console.in_kernel() and not state.status.is_final:
            self.report(state)  # So that the line comes straight after the widget.
        if self._widget:
            if tensorboards.is_installed() and not state.status.is_final:
                self._link = TensorBoardLink(self._job.tensorboard)
            console.start_thread(self._push_until_over, name="card")

    def report(self, state: State) -> None:
        """Show the state of a job that has not ended."""
        if not self._is_cleared:
            text = self._headline(state) + (f": {state.reason}" if state.reason else "")
            self._line.show_status(text, self._html(text, is_unfinished=self._is_awaited))

    def conclude(self, state: State, brought: str = "", kept: str = "") -> None:
        outcome = " ".join(filter(None, [brought and f"Brought back {brought}.", kept and f"Kept {kept}."]))
        self._is_awaited, text = False, f"{self._headline(state)} after {elapsed(self._job, state)}."
        if self._widget:
            self._push(outcome)
            if self._is_cleared:
                self._widget.show()
        text += f" {outcome}" if outcome else ""
        self._line.show(text, self._html(text, self._last_metrics()), lasting=True)

    def release(self) -> None:
        """Note that the cell no longer waits, though the job may go on."""
        self._is_awaited = False

    def was_cleared(self) -> None:
        """Note the job's `clear_output`. The card returns at the end, as showing it sooner would undo `wait=True`."""
        self._is_cleared = True
        self._line.was_cleared()

    def _describe(self, state: State) -> None:
        return self.conclude(state) if state.status.is_final else self.report(state)

    def _push_until_over(self) -> None:
        with suppress(TrainerError):  # The job has been deleted, which the card is told below.
            while True:
                began, state = time.monotonic(), self._job.state()
                if not self._was_awaited:
                    self._describe(state)
                if state.status.is_final and not self._is_awaited:
                    self._withdraw_link()
                    return self._push()
                self._push()
                time.sleep(max(_PUSH_S, 4 * (time.monotonic() - began)))
        self._withdraw_link()
        self._widget.facts = self._widget.facts | {"is_deleted": not self._job.folder.exists}
        return None

    def _withdraw_link(self) -> None:
        link, self._link = self._link, None
        if link:
            link.withdraw()

    def _push(self, outcome: str = "") -> None:
        with self._pushing, suppress(JobNotFoundError):  # The card keeps what it showed last.
            self._widget.facts = self._widget.facts | self._facts() | ({"outcome": outcome} if outcome else {})

    def _facts(self) -> CardFacts:
        return {
            "job": self._view.facts(),
            "log": self._view.log(size=_PUSHED_LINES),
            "is_awaited": self._is_awaited,
            "is_followed": self._was_awaited,
            "tensorboard_link": {"port": link.port, "key": link.key} if (link := self._link) else None,
        }

    def _headline(self, state: State) -> str:
        return f"Job {self._job.name} ({self._job.backend}): {state.status}"

    def _last_metrics(self) -> str:
        charts = self._view.charts() if console.in_kernel() else []
        return ", ".join(f"{chart['name'][:40]} {chart['lines'][0]['last']}" for chart in charts[:_SAVED_METRICS])

    def _html(self, text: str, metrics: str = "", *, is_unfinished: bool = False) -> str:
        """Write the line. One that `is_unfinished` and is seen in a notebook shows that the cell lacks its end."""
        job, classes = self._job, f"mathjax_ignore tex2jax_ignore {self._widget.stand_in if self._widget else ''}"
        body = escape(text) + (metrics and f"<br><small>{escape(metrics)}</small>")
        marks = f'data-name="{job.name}" data-id="{escape(job.folder.record.id)}"'
        marks += " data-is-unfinished" * is_unfinished
        return f'<div class="{classes}"><jupyter-trainer-job {marks}>{body}</jupyter-trainer-job></div>'
