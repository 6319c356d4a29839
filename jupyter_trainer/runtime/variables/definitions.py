"""Functions and classes that cannot be imported, and so travel by value.

A notebook's functions arrive bound to the namespace of the other side, not to a copy of their globals.
"""

from __future__ import annotations

import builtins
import functools
import linecache
import marshal
import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from importlib import import_module
from types import CellType, CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from .. import link
from . import names
from .reducing import THE_UNPACKER, Outbound, Reduction
from .store import digest

if TYPE_CHECKING:
    from .unpacking import Unpacker

FUNCTION_FIELDS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
_RUN_BY_UNPICKLING = {"__setstate__", "__new__", "__hash__", "__eq__", "__setattr__", "__setitem__"}

# A definition that comes back to a process that still has it is that same object again.
_PROCESS = os.urandom(8).hex()
_tokens: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_by_token: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def _token(definition: Any) -> str:
    if definition not in _tokens:
        _remember(definition, _PROCESS + os.urandom(8).hex())
    return _tokens[definition]


def _remember(definition: Any, token: str) -> None:
    _tokens.setdefault(definition, token)
    _by_token[token] = definition


def is_definition(obj: Any) -> bool:
    return issubclass(type(obj), (type, FunctionType, ModuleType, functools._lru_cache_wrapper))


def is_importable(definition: Any) -> bool:
    module = getattr(definition, "__module__", None)
    found: Any = None if module in (None, "__main__") else sys.modules.get(module)
    for name in getattr(definition, "__qualname__", "?").split("."):
        found = getattr(found, name, None)
    return found is definition


def reduce_code(code: CodeType, out: Outbound) -> Reduction:
    """cloudpickle drops the file name, which tracebacks and `inspect.getsource` need."""
    filename = code.co_filename
    if filename not in out.sources and filename in linecache.cache:
        entry: Any = linecache.cache[filename]
        is_cell = len(entry) == 4 and entry[1] is None
        if is_cell:
            out.sources[filename] = "".join(entry[2])
    return rebuild_code, (THE_UNPACKER, marshal.dumps(code, 2))


def rebuild_code(unpacker: Unpacker, bytecode: bytes) -> CodeType:
    code: CodeType = marshal.loads(bytecode)
    return code


def remember_source(filename: str, source: str) -> None:
    """Make a cell's source known to tracebacks. An entry without a time is never checked against disk."""
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)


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
        needed = {
            n: scope[n] for n in names.reads(code) if n in scope and (needs_all or is_definition(scope[n]))
        }
        home, needed = (
            scope,
            {name: value for name, value in needed.items() if not is_shells_own(name, value)},
        )
    elif is_importable(function):
        return None
    elif (
        scope.get("__name__") != "__main__"
        and getattr(sys.modules.get(scope.get("__name__", "")), "__dict__", None) is scope
    ):
        home, needed = scope["__name__"], {}
    else:
        home = out.loose_globals.setdefault(id(scope), {})
        needed = {name: scope[name] for name in ("__name__", *names.reads(code)) if name in scope}
    # A closure has state of its own, so a second load must not find the first one's function.
    token = None if function.__closure__ else _token(function)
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


def is_shells_own(name: str, value: Any) -> bool:
    """Whether IPython, not the user, put this in the namespace. A job has its own of each."""
    if name == "open":
        return getattr(getattr(value, "__code__", None), "co_name", None) == "_modified_open"
    return (
        name in ("get_ipython", "__builtins__", "__name__")
        or type(value).__module__ == "IPython.core.autocall"
    )


def rebuild_function(
    unpacker: Unpacker, token: str | None, code: CodeType, home: dict[str, Any] | str, closure: Any
) -> Any:
    if token and (live := _by_token.get(token)) and live.__globals__ is home:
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
    if token and token not in _by_token:
        _remember(function, token)


def reduce_class(cls: type, by_cloudpickle: Any) -> Reduction:
    """Wrap cloudpickle's reduction, which would overwrite a class that the other side already has."""
    make, arguments, state, _, _, fill = by_cloudpickle
    if "__slots__" in vars(cls) and not issubclass(cls, (tuple, Enum)):
        # Slots take effect only when the class is made.
        arguments[3]["__slots__"] = vars(cls)["__slots__"]
    token = _token(cls)
    identity = (token, cls.__qualname__, _outline(cls), cls.__bases__)
    return (
        rebuild_class,
        (THE_UNPACKER, *identity, make, arguments),
        (THE_UNPACKER, token, fill, state),
        None,
        None,
        restore_class,
    )


def _outline(cls: type) -> str:
    """A hash of a class's code and constants, by which a new kernel recognises it once it is defined again."""
    facts: list[Any] = [base.__qualname__ for base in cls.__bases__]
    for name, member in sorted(vars(cls).items()):
        if name in ("__slotnames__", "__firstlineno__", "__annotations__"):
            continue
        member = member.fget if isinstance(member, property) else member
        member = member.__func__ if isinstance(member, (classmethod, staticmethod)) else member
        member = member.value if isinstance(member, Enum) else member
        facts.append(name)
        if isinstance(member, FunctionType):
            for code in names.nested(member.__code__):
                constants = [c for c in code.co_consts if not isinstance(c, (CodeType, frozenset))]
                facts += [code.co_code, code.co_names, constants]
            facts += [d for d in member.__defaults__ or () if isinstance(d, (int, float, str))]
        elif isinstance(member, (int, float, str)):
            facts.append(member)
    return digest(ascii(facts).encode())


def rebuild_class(
    unpacker: Unpacker,
    token: str,
    name: str,
    outline: str,
    bases: tuple[type, ...],
    make: Any,
    arguments: Any,
) -> Any:
    live = _by_token.get(token)
    if live is None and not token.startswith(_PROCESS) and not link.in_job():
        namesake = unpacker.namespace.get(name, getattr(sys.modules["__main__"], name, None))
        if isinstance(namesake, type) and _outline(namesake) == outline and namesake.__bases__ == bases:
            live = namesake
    if live is not None:
        unpacker.reused.add(id(live))
    else:
        with _without_subclass_hooks(bases):
            live = make(*arguments)
        live.__qualname__ = name
    unpacker.classes.append(live)
    return live


@contextmanager
def _without_subclass_hooks(bases: tuple[type, ...]) -> Iterator[None]:
    """A notebook's `__init_subclass__` has run once, on the whole class; it must not run on the empty shell."""
    hooks = {
        cls: vars(cls)["__init_subclass__"]
        for base in bases
        for cls in base.__mro__
        if cls in _tokens and "__init_subclass__" in vars(cls)
    }
    for cls in hooks:
        type.__setattr__(cls, "__init_subclass__", classmethod(lambda cls, **options: None))
    try:
        yield
    finally:
        for cls, hook in hooks.items():
            type.__setattr__(cls, "__init_subclass__", hook)


def restore_class(cls: type, state: tuple[Unpacker, str, Any, Any]) -> None:
    unpacker, token, fill, content = state
    if id(cls) not in unpacker.reused:
        fill(cls, content)
        unpacker.built.append(cls)
        _remember(cls, token)


def reduce_cache(cache: Any, out: Outbound) -> Reduction | None:
    """An `lru_cache` arrives empty."""
    return None if is_importable(cache) else (rebuild_cache, (cache.__wrapped__, cache.cache_parameters()))


def rebuild_cache(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def reduce_cached_property(descriptor: Any, out: Outbound) -> Reduction:
    """Up to Python 3.11 it holds a lock."""
    return type(descriptor), (descriptor.func,), {"attrname": descriptor.attrname}
