"""Pickles exceptions with their tracebacks."""

from __future__ import annotations

import ast
import os
import sys
import traceback
from collections.abc import Iterable, Sequence
from types import CodeType, FrameType, TracebackType
from typing import TYPE_CHECKING, Any

from .reducing import THE_UNPACKER, Outbound, Reduction
from .references import attributes

if TYPE_CHECKING:
    from .unpacking import Unpacker

_RUNTIME = os.path.dirname(os.path.dirname(__file__)) + os.sep


def builtin_base(cls: type) -> Any:
    return next(base for base in cls.__mro__ if base.__module__ == "builtins")


def frames(error: BaseException) -> list[tuple[str, int, str]]:
    """(file, line, function) from the user's first frame on, without the runtime's own."""
    steps = [(f.f_code.co_filename, line, f.f_code.co_name) for f, line in traceback.walk_tb(error.__traceback__)]
    first = next((i for i, step in enumerate(steps) if step[2] == "<module>"), 0)
    # An interrupt finds a paused job inside its debugger.
    last = next((i for i, step in enumerate(steps) if "pydevd" in step[0]), None)
    return [(file, line or 1, name) for file, line, name in steps[first:last] if not file.startswith(_RUNTIME)]


def traceback_of(steps: Iterable[Sequence[Any]], aliases: dict[str, str]) -> TracebackType | None:
    """Return a real traceback through stand-in frames, so that every tool can show it."""
    result = None
    for filename, line, function in reversed(list(steps)):
        tree = ast.parse("here()", mode="eval")
        # Only the expressions: the tree's `Load` node is shared with every other tree in the process.
        for node in (each for each in ast.walk(tree) if isinstance(each, ast.expr)):
            # Without columns, as the stand-in's would underline the wrong text.
            vars(node).update(lineno=line, end_lineno=line, col_offset=-1, end_col_offset=-1)
        code = compile(tree, aliases.get(filename, filename), "eval")
        frame = _frame_of(code.replace(co_name=function))
        result = TracebackType(result, frame, frame.f_lasti, line)
    return result


def _frame_of(code: CodeType) -> FrameType:
    """A frame keeps its callers alive, with their variables. A suspended generator has no caller."""
    scope: dict[str, Any] = {"here": sys._getframe}
    scope["caller"] = (eval(each, scope) for each in [code])
    frame: FrameType = next(scope["caller"])
    return frame


def reduce_exception(error: BaseException, out: Outbound) -> Reduction:
    """Pickle calls the class with `args`, which fails when its `__init__` takes other arguments."""
    cls, base = type(error), builtin_base(type(error))
    _, arguments, *fields = base.__reduce__(error)
    held = (fields[0] or {} if fields else {}) | attributes(error)
    held.pop("_render_traceback_", None)
    chain = (error.__cause__, error.__context__, error.__suppress_context__)
    state = (THE_UNPACKER, held, chain, frames(error))
    make: Any = (rebuild_exception, (cls, arguments))
    if cls.__reduce__ is not base.__reduce__:
        make = error.__reduce__()
    return *make[:2], state, None, None, restore_exception


def rebuild_exception(cls: type, arguments: tuple[Any, ...]) -> BaseException:
    base = builtin_base(cls)
    error: BaseException = base.__new__(cls, *arguments)
    base.__init__(error, *arguments)
    return error


def restore_exception(error: BaseException, state: tuple[Unpacker, dict[str, Any], tuple[Any, ...], Any]) -> None:
    unpacker, held, chain, steps = state
    links = dict(zip(("__cause__", "__context__", "__suppress_context__"), chain, strict=True))
    for name, value in (held | links).items():
        BaseException.__setattr__(error, name, value)
    BaseException.with_traceback(error, traceback_of(steps, unpacker.aliases))
