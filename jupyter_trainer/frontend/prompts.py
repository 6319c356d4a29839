"""Puts a job's questions to the user, with the `input` and `getpass` of the cell that follows it."""

import getpass
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from .. import console
from ..client.job import Job
from ..errors import TrainerError
from ..runtime import system
from ..runtime.folder.state import State
from ..runtime.protocol.wire import Message
from ..runtime.variables import passwords
from . import card_answers

_LOOK_S = 0.1


class _WithdrawnError(BaseException):
    """The job no longer waits for the answer. A kernel's `input` would swallow an ordinary exception."""


class Prompter:
    """Asks the user a job's questions. Call `look` with each new state, once the output so far has been shown."""

    def __init__(self, job: Job, report: Callable[[State], None]) -> None:
        """`report` is given the job's state while a prompt holds the cell up."""
        self._job, self._report = job, report
        self._answered = ""
        self._answers: dict[object, str | None] = {}
        """Ranks that ask the same in the same turn get one answer, as the plain cell would ask once."""

    def look(self, state: State) -> None:
        question = state.question
        if not question or question["ticket"] == self._answered or not console.can_ask():
            return
        key = question["ticket"] if question["number"] is None else (question["number"], question["text"])

        def keep(answer: str | None) -> None:
            answer = self._answers.setdefault(key, answer)
            if question["is_password"]:
                passwords.remember(question["ticket"], answer or "")

        with suppress(_WithdrawnError, OSError):  # If the lead was out of reach, the next look sends it again.
            if key not in self._answers:
                with card_answers.listening(self._job.folder, question["ticket"], keep):
                    keep(self._ask(question))
            keep(self._answers[key])
            self._job.answer(question, self._answers[key])
            self._answered = question["ticket"]

    def _ask(self, question: Message) -> str | None:
        """Ask the user. Returns the answer, or None at the end of input."""
        is_of_one_rank = question["number"] is None and self._job.folder.spec.world_size > 1
        text = f"[rank {question['rank']}] {question['text']}" if is_of_one_rank else question["text"]
        try:
            with _withdrawn_unless(lambda: self._is_open(question)):
                return getpass.getpass(text) if question["is_password"] else input(text)
        except EOFError:
            return None

    def _is_open(self, question: Message) -> bool:
        try:
            state = self._job.state()
        except TrainerError:  # It has been deleted.
            return False
        is_open = state.question == question and not state.status.is_final and not state.is_stuck
        if is_open and console.in_kernel():  # In a terminal it would be written over the prompt.
            self._report(state)
        return is_open


def answer(job: Job, ticket: str, text: str) -> None:
    """Give a job the answer that was typed into its card. A cell that asks the same then withdraws its prompt."""
    question = job.state().question
    if not question or question["ticket"] != ticket:
        raise TrainerError(f"Job {job.name} no longer asks that, so it was not given the answer.")
    card_answers.tell(job.folder, ticket, text)
    try:
        job.answer(question, text)
    except OSError as error:
        raise TrainerError(f"Job {job.name} could not be given the answer: {error}. Try again.") from None


@contextmanager
def _withdrawn_unless(is_wanted: Callable[[], bool]) -> Iterator[None]:
    """Raise `_WithdrawnError` in the block once it is not wanted. Only a signal ends a wait for input."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    is_over = threading.Event()

    def withdraw(*signal_details: object) -> None:
        if not is_over.is_set():
            is_over.set()
            raise _WithdrawnError

    def watch() -> None:
        while not is_over.wait(_LOOK_S):
            if not is_wanted():
                system.nudge()

    previous = signal.signal(system.NUDGE, withdraw)
    try:
        console.start_thread(watch, name="prompt")
        yield
    finally:
        is_over.set()
        signal.signal(system.NUDGE, previous)
