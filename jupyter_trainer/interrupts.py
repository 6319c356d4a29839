"""Decides where an interrupt may strike, so that it never falls between making a thing and knowing of it.

Signals reach only the main thread. In any other, all of this does nothing.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

Result = TypeVar("Result")
_LOOK_S = 0.05


@dataclass
class _Handler:
    is_installed: bool = False
    may_raise: bool = False
    receiver: Callable[[], None] | None = None
    waiting: int = 0

    def __call__(self, *signal_details: object) -> None:
        if self.may_raise:
            self.may_raise = False  # What cleans up after this one is safe from the next.
            raise KeyboardInterrupt
        if self.receiver:
            self.receiver()
        else:
            self.waiting += 1

    def catch_up(self) -> None:
        """Deal with those that have been held."""
        while self.waiting:
            self.waiting -= 1
            self()


_handler = _Handler()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def held() -> Iterator[None]:
    """Interrupts wait for `allowed` or `forwarded`. One that neither has taken is raised when the block ends."""
    if not _is_main_thread():
        yield
        return
    if _handler.is_installed:
        could_raise, _handler.may_raise = _handler.may_raise, False
        try:
            yield
        finally:
            _handler.may_raise = could_raise
        if could_raise:
            _handler.catch_up()
        return
    previous = signal.signal(signal.SIGINT, _handler)
    _handler.is_installed = True
    try:
        yield
    finally:
        _handler.is_installed = False
        signal.signal(signal.SIGINT, previous)
        was_interrupted, _handler.waiting = _handler.waiting > 0, 0
    if was_interrupted:
        signal.raise_signal(signal.SIGINT)


def allowed(action: Callable[[], Result]) -> Result:
    """Within `held`, call `action` so that one interrupt raises `KeyboardInterrupt` in it."""
    if not _is_main_thread():
        return action()
    try:
        _handler.may_raise = True
        _handler.catch_up()
        return action()
    finally:
        _handler.may_raise = False


def is_done_soon(future: Future[Any]) -> bool:
    """Wait only a moment, as on Windows an interrupt does not end a wait for another thread."""
    with suppress(TimeoutError):  # It is not.
        future.exception(_LOOK_S)
    return future.done()


def error_of(future: Future[Any]) -> BaseException | None:
    """Wait until it is done, with interrupts `allowed`."""
    while not allowed(lambda: is_done_soon(future)):
        pass
    return future.exception()


@contextmanager
def forwarded(receiver: Callable[[], None]) -> Iterator[None]:
    """Call `receiver` for each interrupt, and for those that have been held. It must not block."""
    with held():
        if not _is_main_thread():
            yield
            return
        _handler.receiver = receiver
        try:
            _handler.catch_up()
            yield
        finally:
            _handler.receiver = None
