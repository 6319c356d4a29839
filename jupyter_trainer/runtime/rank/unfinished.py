"""Waits for the threads and tasks that a cell has started, so that what they do comes back with its results.

Only what the user's own code starts counts. A library's threads, and a pool's idle workers, may run for ever.
"""

import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

from ...errors import TrainerError
from ..imports import when_imported
from . import callers, event_loop, link

WAIT_S = 300
_WAIT_AFTER_ERROR_S = 10
"""The work may be waiting for something that the failed cell was to do."""
_UNMENTIONED_S, _POLL_S = 0.5, 0.01
_WAITING_MODULES = {"threading", "queue", "selectors", "socket", "multiprocessing.connection"}
_WAITING_CALLS = {"sleep", "select", "poll", "accept", "recv"}


@dataclass(frozen=True)
class _Kind:
    """How one kind of work is started, and how to tell that it still runs."""

    module: str
    cls: str
    method: str
    describe: Callable[[Any], str]
    is_running: Callable[[Any], bool]
    is_returned: bool = False
    """Whether the method returns the work. Otherwise the work is its `self`."""
    may_be_indirect: bool = True
    """Whether it counts if the standard library starts it for the user. Pools start their workers that way."""


def _is_alive(worker: Any) -> bool:
    with suppress(ValueError):  # The process has been closed.
        return bool(worker.is_alive() and not worker.daemon)
    return False


def _is_pending(future: Any) -> bool:
    return not future.done()


def _is_in_live_pool(result: Any) -> bool:
    return not result.ready() and getattr(getattr(result, "_pool", None), "_state", "") != "TERMINATE"


def _describe_task(task: Any) -> str:
    return f"the task {getattr(task.get_coro(), '__qualname__', task.get_name())}()"


def _describe_call(future: Any) -> str:
    return "a call in a pool"


_TASK = _Kind("asyncio.base_events", "BaseEventLoop", "create_task", _describe_task, event_loop.can_go_on, True)
_KINDS = (
    _Kind("threading", "Thread", "start", lambda each: f"the thread {each.name}", _is_alive, False, False),
    _Kind("multiprocessing.process", "BaseProcess", "start", lambda each: each.name, _is_alive, False, False),
    _Kind("concurrent.futures.thread", "ThreadPoolExecutor", "submit", _describe_call, _is_pending, True),
    _Kind("concurrent.futures.process", "ProcessPoolExecutor", "submit", _describe_call, _is_pending, True),
    _Kind("multiprocessing.pool", "ApplyResult", "__init__", _describe_call, _is_in_live_pool),
    _TASK,
)
_started: weakref.WeakKeyDictionary[Any, _Kind] = weakref.WeakKeyDictionary()


def install() -> None:
    for kind in _KINDS:
        when_imported(kind.module, partial(_watch, kind))


def _watch(kind: _Kind, module: Any) -> None:
    def note(obj: Any, result: Any) -> None:
        _started[result if kind.is_returned else obj] = kind

    callers.watch(getattr(module, kind.cls), kind.method, note, may_be_indirect=kind.may_be_indirect)


def _running() -> list[tuple[Any, _Kind]]:
    works = [work for reference in _started.keyrefs() if (work := reference()) is not None]
    return [(work, _started[work]) for work in works if _started[work].is_running(work)]


def _names() -> str:
    names = list(dict.fromkeys(kind.describe(work) for work, kind in _running()))
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")


@contextmanager
def awaited(*, is_lasting: bool) -> Iterator[None]:
    """Run the cell's code in this. Raises `TrainerError` if its work does not end in time.

    A process that `is_lasting` runs further cells, which may wake a task that is now waiting for them.
    """
    _started.clear()
    try:
        yield
    except BaseException as error:
        if not _wait(_WAIT_AFTER_ERROR_S if isinstance(error, Exception) else 0, is_lasting):
            text = f"The results lack whatever {_names()} had yet to do when the cell ended."
            link.tell({"kind": "note", "text": text, "is_warning": True})
        raise
    if not _wait(WAIT_S, is_lasting):
        raise TrainerError(
            f"{WAIT_S:g} s after the cell's last line, this work of its own still ran: {_names()}. The variables came "
            "back as they were then. Join, await or cancel it in the cell, or start a thread with daemon=True."
        )


def _wait(seconds: float, is_lasting: bool) -> bool:
    """Wait that long at most, and return whether the work has ended."""
    began, has_said = time.monotonic(), False
    while (running := _running()) and os.getpid() == link.process:  # A forked child has no such work.
        loops = {work.get_loop() for work, kind in running if kind is _TASK}
        if is_lasting and all(kind is _TASK for _, kind in running) and all(map(event_loop.is_idle, loops)):
            break
        if (waited := time.monotonic() - began) >= seconds:
            return False
        if waited > _UNMENTIONED_S and not has_said:
            has_said = True
            link.tell({"kind": "note", "text": f"The cell has ended. Waiting up to {seconds:g} s for {_names()}."})
        event_loop.pause(loops, _POLL_S)
    return True


def end_threads() -> None:
    """Let pools and busy threads finish before the process ends. Python itself would wait for idle ones too."""
    for finish_pools in reversed(threading._threading_atexits) if not _running() else ():  # type: ignore[attr-defined]
        finish_pools()
    while any(map(_is_busy, _frames_of_libraries())):
        time.sleep(_POLL_S)


def _frames_of_libraries() -> list[FrameType]:
    frames = sys._current_frames()
    others = (each for each in threading.enumerate() if each is not threading.current_thread() and each not in _started)
    return [frames[each.ident] for each in others if not each.daemon and each.ident in frames]


def _is_busy(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") not in _WAITING_MODULES and _WAITING_CALLS.isdisjoint(frame.f_code.co_names)
