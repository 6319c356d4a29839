"""Numba: the generators of its compiled code, and the globals that it has frozen into that. Checked with 0.68."""

import ctypes
from importlib import import_module
from typing import Any

from ..imports import loaded
from ..variables import names
from ..variables.reducing import Outbound, Reduction
from . import Library, Setting

_DISPATCHER = "numba.core.registry.CPUDispatcher"


class _Generator(ctypes.Structure):
    """Numba's `rnd_state_t`. Its own accessors leave out the normal deviate that is waiting."""

    _fields_ = (
        ("index", ctypes.c_int),
        ("words", ctypes.c_uint * 624),
        ("has_gauss", ctypes.c_int),
        ("gauss", ctypes.c_double),
        ("is_initialized", ctypes.c_int),
    )


def _generators(helpers: Any) -> list[_Generator]:
    """Give this thread's generators: the one behind `random`, and the one behind `numpy.random`."""
    return [_Generator.from_address(each) for each in (helpers.rnd_get_py_state_ptr(), helpers.rnd_get_np_state_ptr())]


def _read(helpers: Any) -> list[tuple[Any, ...]]:
    return [(each.index, list(each.words), each.has_gauss, each.gauss) for each in _generators(helpers)]


def _write(helpers: Any, states: list[tuple[Any, ...]]) -> None:
    for each, state in zip(_generators(helpers), states, strict=True):
        each.index, each.words[:], each.has_gauss, each.gauss = state


def _reduce_function(function: Any, out: Outbound) -> Reduction | None:
    """Numba would pickle it with a copy of its globals, and compile it anew with the values that they have by now."""
    if function.py_func.__globals__ is not out.namespace:
        return None
    frozen = []
    for result in function.overloads.values():
        found = _globals_in(result)
        # Compiling takes time, so what has no data frozen into it waits for its first call if it can.
        if not function._can_compile or not all(map(_is_code, found.values())):
            frozen.append((result.signature, _code_below(function, {}) | found))
    parts = function._reduce_states() | {"can_compile": True, "sigs": ()}
    return rebuild_function, (type(function), parts), (frozen, function._can_compile), None, None, restore_function


def _globals_in(result: Any) -> dict[str, Any]:
    """Code from the cache on disk has no blocks, and the job finds it there too."""
    ir, blocks = import_module("numba.core.ir"), getattr(result.type_annotation, "blocks", {})
    values = (getattr(statement, "value", None) for block in blocks.values() for statement in block.body)
    return {value.name: value.value for value in values if isinstance(value, ir.Global)}


def _is_code(value: Any) -> bool:
    return callable(value) or type(value).__name__ == "module"


def _code_below(function: Any, found: dict[str, Any]) -> dict[str, Any]:
    """Find the compiled functions that it calls, at any depth. Their variables may arrive only after it."""
    scope = function.py_func.__globals__
    for name in names.reads(function.py_func.__code__):
        if name not in found and isinstance(callee := scope.get(name), loaded(_DISPATCHER)):
            found[name] = callee
            if callee.py_func.__globals__ is scope:
                _code_below(callee, found)
    return found


def rebuild_function(cls: Any, parts: dict[str, Any]) -> Any:
    return cls._rebuild(**parts)


def restore_function(function: Any, state: tuple[list[tuple[Any, dict[str, Any]]], bool]) -> None:
    scope, (compiled, can_compile) = function.py_func.__globals__, state
    for signature, frozen in compiled:
        if signature.args not in function.overloads:
            before = {name: scope[name] for name in frozen if name in scope}
            scope.update(frozen)
            try:
                function.compile(signature)
            finally:
                for name in frozen:
                    del scope[name]
                scope.update(before)
    function._can_compile = can_compile


LIBRARY = Library(
    settings={"numba's generators": Setting("numba._helperlib", _read, _write)},
    reducers={_DISPATCHER: _reduce_function},
)
