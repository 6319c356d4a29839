"""Decides when a backend may ask the user for something, such as a password.

Only the main thread asks, as only it can be interrupted, and only while a cell or a terminal waits for it. A launch
runs in another thread, so it hands that work to the main thread, which does it in `wait`.
"""

import getpass
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from .. import console, interrupts
from ..errors import PermanentError
from ..runtime import system

Result = TypeVar("Result")


class _Requests:
    """The work that other threads have handed to the main thread."""

    def __init__(self) -> None:
        self.waiting = SimpleQueue[tuple[Callable[[], Any], Future[Any]]]()
        self.is_open = True


_requests: ContextVar[_Requests | None] = ContextVar("requests", default=None)


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def is_possible() -> bool:
    """Tell whether `run` would reach a person now."""
    if not is_main_thread():
        return bool((requests := _requests.get()) and requests.is_open)
    if not console.can_ask():
        return False
    if console.in_kernel():
        # ipykernel (checked on 7.4) replaces `getpass` only while a cell runs, and not for a widget's callback.
        return getattr(getpass.getpass, "__self__", None) is console.shell().kernel
    return not _is_serving() and system.is_in_foreground()


def _is_serving() -> bool:
    """Whether an event loop runs here. Jupyter's server has a terminal too, at which nobody looks."""
    from asyncio import get_running_loop

    try:
        return bool(get_running_loop())
    except RuntimeError:
        return False


@contextmanager
def attended() -> Iterator[None]:
    """Until the block ends, threads that get a copy of its context may ask. The block must `wait` for them."""
    if not (is_main_thread() and is_possible()):
        yield
        return
    token = _requests.set(_Requests())
    try:
        yield
    finally:
        leave()
        _requests.reset(token)


def leave() -> None:
    """End the asking before the `attended` block does."""
    if is_main_thread() and (requests := _requests.get()):
        requests.is_open = False


def run(work: Callable[[], Result]) -> Result:
    """Have the main thread do work that asks. Call it only if that `is_possible`."""
    if is_main_thread():
        return work()
    requests, done = _requests.get(), Future[Result]()
    assert requests
    requests.waiting.put((work, done))
    while not interrupts.is_done_soon(done):
        if not requests.is_open:
            raise PermanentError("The login was interrupted. Run it again.")
    return done.result()


def serve() -> None:
    """In the main thread, do the work that other threads have handed over."""
    if not (is_main_thread() and (requests := _requests.get()) and requests.is_open):
        return
    try:
        work, done = requests.waiting.get_nowait()
    except Empty:
        return
    try:
        done.set_result(work())
    except Exception as error:
        done.set_exception(error)


def wait(future: Future[Result]) -> Result:
    """Wait for another thread's result, and ask for it meanwhile. After an interrupt nothing more is asked."""
    try:
        while not interrupts.is_done_soon(future):
            serve()
    except BaseException:
        leave()
        raise
    return future.result()
