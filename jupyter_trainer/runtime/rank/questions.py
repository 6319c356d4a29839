"""`input()` and `getpass()` in a job. An open question is part of the job's state; an answer is not stored.

A record in the journal would be asked again by `attach`.
"""

import builtins
import os
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

from ..folder.plan import Plan
from ..imports import when_imported
from ..protocol import messages
from ..protocol.wire import Message
from ..variables import passwords
from . import link, live

_LOOK_S = 0.05
_LONGEST = 10_000


class Questions:
    """Asks the questions of one job in one rank, one at a time."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._answers: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._turn = threading.Lock()
        self._numbers = count()

    def install(self) -> None:
        """Have `input` and `getpass` ask the notebook."""
        global _current
        _current = self
        vars(builtins)["input"] = _input
        when_imported("getpass", _replace_getpass)

    def take(self, order: Message) -> None:
        self._answers.put(order)

    def ask(self, text: str, *, is_password: bool) -> str:
        """Return the answer, or raise what the plain cell would where nobody can answer."""
        if self._plan.trial:
            raise EOFError("a sweep's trial cannot ask for input. Ask in an earlier cell")
        if os.getpid() != link.process:
            raise EOFError("a child process cannot ask for input")
        if not self._plan.may_ask:
            raise _without_front_end(is_password) if self._plan.is_of_kernel else EOFError("EOF when reading a line")
        answer = self._wait(text, is_password, next(self._numbers), lambda: False)
        assert answer is not None
        return answer

    def ask_for_pdb(self, text: str, is_given_up: Callable[[], bool]) -> str | None:
        """Return the answer, or None if the question was given up before one came."""
        return self._wait(text, False, None, is_given_up)

    def _wait(self, text: str, is_password: bool, number: int | None, is_given_up: Callable[[], bool]) -> str | None:
        with self._turn:
            live.flush()
            ticket = os.urandom(8).hex()
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
            try:
                link.tell(messages.Asks(ticket, text[-_LONGEST:], is_password, number))
                while not is_given_up():
                    with suppress(queue.Empty):  # None has come yet.
                        if (answer := self._answers.get(timeout=_LOOK_S))["ticket"] != ticket:
                            continue
                        if answer["text"] is None:
                            raise EOFError
                        if is_password:
                            passwords.remember(ticket, answer["text"])
                        return str(answer["text"])
                return None
            finally:
                link.tell(messages.Answered())


_current: Questions


def _replace_getpass(module: Any) -> None:
    module.getpass = _getpass


def _input(prompt: Any = "") -> str:
    return _current.ask(str(prompt), is_password=False)


def _getpass(prompt: str = "Password: ", stream: Any = None, **options: Any) -> str:
    return _current.ask(prompt, is_password=True)


# Pickled as the notebook's own, should the cell import one and so send it back.
_input.__module__, _input.__name__, _input.__qualname__ = "builtins", "input", "input"
_getpass.__module__, _getpass.__name__, _getpass.__qualname__ = "getpass", "getpass", "getpass"


def _without_front_end(is_password: bool) -> Exception:
    """Return the error that ipykernel raises where its front end takes no input."""
    text = f"{'getpass' if is_password else 'raw_input'} was called, but this frontend does not support input requests."
    try:
        from IPython.core.error import StdinNotImplementedError
    except ImportError:
        return NotImplementedError(text)
    return StdinNotImplementedError(text)
