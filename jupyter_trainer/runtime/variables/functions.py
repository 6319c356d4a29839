"""Pickles functions that cannot be imported, by value.

A notebook's functions arrive bound to the namespace of the other side, not to a copy of their globals.
"""

from __future__ import annotations

import builtins
import functools
import sys
from importlib import import_module
from types import CellType, CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from . import names
from .definitions import by_token, is_definition, is_importable, is_shells_own, remember, token_of
from .reducing import THE_UNPACKER, Outbound, Reduction

if TYPE_CHECKING:
    from .unpacking import Unpacker

FUNCTION_FIELDS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
_RUN_BY_UNPICKLING = {"__setstate__", "__new__", "__hash__", "__eq__", "__setattr__", "__setitem__"}


def reduce_cell(cell: CellType, out: Outbound) -> Reduction:
    try:
        return rebuild_cell, (), (cell.cell_contents,), None, None, restore_cell
    except ValueError:
        return rebuild_cell, ()


def rebuild_cell() -> CellType:
    return CellType()


def restore_cell(cell: CellType, state: tuple[Any]) -> None:
    (cell.cell_contents,) = state


def reduce_function(function: FunctionType, out: Outbound) -> Reduction | None:
    scope, code = function.__globals__, function.__code__
    home: dict[str, Any] | str
    if scope is out.namespace:
        out.functions.append(function)
        # The globals that it reads travel as variables. Those that loading may need come first, here.
        needs_all = function.__name__ in _RUN_BY_UNPICKLING and not out.is_reply
        read = {
            name: scope[name] for name in names.reads(code) if name in scope and not is_shells_own(name, scope[name])
        }
        home, needed = (scope, {name: value for name, value in read.items() if needs_all or is_definition(value)})
    elif is_importable(function):
        return None
    elif _is_of_imported_module(scope):
        home, needed = scope["__name__"], {}
    else:
        home = out.loose_globals.setdefault(id(scope), {})
        needed = {name: scope[name] for name in ("__name__", *names.reads(code)) if name in scope}
    # A closure has state of its own, so a second load must not find the first one's function.
    token = None if function.__closure__ else token_of(function)
    fields = {name: getattr(function, name) for name in (*FUNCTION_FIELDS, "__annotations__")}
    state = (THE_UNPACKER, token, fields | vars(function), needed)
    return (
        rebuild_function,
        (THE_UNPACKER, token, code, home, function.__closure__),
        state,
        None,
        None,
        restore_function,
    )


def _is_of_imported_module(scope: dict[str, Any]) -> bool:
    name = scope.get("__name__", "__main__")
    return name != "__main__" and getattr(sys.modules.get(name), "__dict__", None) is scope


def rebuild_function(
    unpacker: Unpacker, token: str | None, code: CodeType, home: dict[str, Any] | str, closure: Any
) -> Any:
    if token and (live := by_token.get(token)) and live.__globals__ is home:
        unpacker.reused.add(id(live))
        return live
    scope = vars(import_module(home)) if isinstance(home, str) else home
    scope.setdefault("__builtins__", builtins)
    return FunctionType(code, scope, closure=closure)


def restore_function(
    function: FunctionType, state: tuple[Unpacker, str | None, dict[str, Any], dict[str, Any]]
) -> None:
    unpacker, token, fields, needed = state
    if id(function) in unpacker.reused:
        return
    for name, value in fields.items():
        setattr(function, name, value)
    for name, value in needed.items():
        if id(value) not in unpacker.broken:
            function.__globals__.setdefault(name, value)
    unpacker.built.append(function)
    if token and token not in by_token:
        remember(function, token)


def rebuild_cache(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def reduce_cached_property(descriptor: Any, out: Outbound) -> Reduction:
    """Up to Python 3.11 it holds a lock."""
    return type(descriptor), (descriptor.func,), {"attrname": descriptor.attrname}
