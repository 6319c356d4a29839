"""A rank's asyncio loop. A session's cells share it, so that their tasks and connections go on working."""

from __future__ import annotations

import inspect
import time
from collections.abc import Collection, Coroutine
from types import CodeType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_NEEDING_A_LOOP = {"create_task", "ensure_future", "get_event_loop", "get_running_loop"}
_RUNNING_A_LOOP = {"run", "run_until_complete", "run_forever", "Runner", "new_event_loop"}
_loops: list[AbstractEventLoop] = []


def run(code: CodeType, namespace: dict[str, Any], words: set[str]) -> None:
    """Run a cell whose code and functions have those `words`.

    A kernel runs every cell inside its loop. That would stop `asyncio.run`, so a job does it only where it is needed.
    """
    has_await = code.co_flags & inspect.CO_COROUTINE

    async def inside() -> None:
        outcome = eval(code, namespace)
        if has_await:
            await outcome

    if has_await or (words & _NEEDING_A_LOOP and not words & _RUNNING_A_LOOP):
        _complete(inside())
        return
    if words & _NEEDING_A_LOOP:
        _own_loop()
    eval(code, namespace)


def _own_loop() -> AbstractEventLoop:
    import asyncio

    if not _loops or _loops[0].is_closed():
        _loops[:] = [asyncio.new_event_loop()]
    asyncio.set_event_loop(_loops[0])
    return _loops[0]


def _complete(coroutine: Coroutine[Any, Any, None]) -> None:
    loop = _own_loop()
    task = loop.create_task(coroutine)
    try:
        loop.run_until_complete(task)
    finally:
        task.cancel()  # An interrupted cell must not go on during the next.


def can_go_on(task: Any) -> bool:
    return not task.done() and not task.get_loop().is_closed()


def is_idle(loop: Any) -> bool:
    """Tell whether the loop waits for no timer and no connection, so that only other code could wake its tasks."""
    has_connections = len(loop._selector.get_map()) > 1  # One is the loop's own.
    return not (loop._ready or has_connections or any(not timer.cancelled() for timer in loop._scheduled))


def pause(loops: Collection[AbstractEventLoop], seconds: float) -> None:
    """Let that time pass, during which those loops run."""
    stopped = [loop for loop in loops if not loop.is_running()]
    for loop in stopped:
        timer = loop.call_later(seconds, loop.stop)
        try:
            loop.run_forever()
        finally:
            timer.cancel()
    if not stopped:
        time.sleep(seconds)
