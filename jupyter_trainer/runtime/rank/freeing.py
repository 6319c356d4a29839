"""Chooses the moments at which a rank frees the inputs that its cell has dropped.

Those are the end of a statement, `gc.collect()`, and the calls in which torch drops tensors.
"""

import ast
import builtins
import functools
import gc
import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from ..imports import when_imported
from ..libraries.pytorch import lifetimes
from ..variables import drops
from ..variables.ledger import SCALARS
from ..variables.releasing import Releaser
from . import link

_AFTER_STATEMENT, _IN_LOOP = "#release", "#release in a loop"
"""Built-in names that no code can have."""
_lock = threading.Lock()
_releaser: Releaser | None = None


@dataclass
class _Moment:
    """One kind of moment to look. Looking in vain may take `free_s`, and after that a `share` of the time."""

    free_s: float
    share: float = 0.005
    with_cycles: bool = False
    _rest_until: float = -math.inf

    def __call__(self) -> None:
        began = time.monotonic()
        if began < self._rest_until or os.getpid() != link.process or not _lock.acquire(blocking=False):
            return
        try:
            if _releaser and not _releaser.release(with_cycles=self.with_cycles):
                rested = max(self._rest_until, began - self.free_s / self.share)
                self._rest_until = rested + (time.monotonic() - began) / self.share
        finally:
            _lock.release()


def prepare(tree: ast.Module, namespace: dict[str, Any]) -> None:
    """Add the looks to a cell's code. A tight loop would feel them, so there they follow only a likely drop."""
    inputs = {name for name, value in namespace.items() if type(value) not in SCALARS}

    def look_after(statement: ast.stmt, is_repeated: bool) -> ast.expr | None:
        match statement:
            case ast.ImportFrom() | ast.Expr(ast.Constant()):  # Nothing may come before `from __future__`.
                return None
            case _ if not is_repeated:
                return _call_of(_AFTER_STATEMENT)
            case ast.Delete():
                return _call_of(_IN_LOOP)
            case ast.Assign([ast.Name(name)]) if name in inputs:
                return _call_of(_IN_LOOP)
        return None

    drops.follow_statements(tree, look_after)


def _call_of(name: str) -> ast.expr:
    return ast.Call(ast.Name(name, ast.Load()), [], [])


@contextmanager
def during_cell(releaser: Releaser | None) -> Iterator[None]:
    global _releaser
    if releaser:
        _install()
    _releaser = releaser
    try:
        yield
    finally:
        with _lock:
            _releaser = None


@cache
def _install() -> None:
    vars(builtins).update({_AFTER_STATEMENT: _Moment(10), _IN_LOOP: _Moment(0.05)})
    # A debugger's user would step into them.
    when_imported("debugpy", lambda _: vars(builtins).update({_AFTER_STATEMENT: bool, _IN_LOOP: bool}))
    lifetimes.after_dropping_tensors(partial(_Moment, 0.05))
    collect, before, after = gc.collect, _Moment(1, share=0.1, with_cycles=True), _Moment(1, share=0.1)

    @functools.wraps(collect)
    def look_and_collect(*arguments: Any, **options: Any) -> int:
        before()
        collected = collect(*arguments, **options)
        after()  # The memory of what has just been collected is free only now.
        return collected

    gc.collect = look_and_collect
