"""Pickles classes that cannot be imported. They go out by value, and come back as themselves."""

from __future__ import annotations

import collections
import dataclasses
import inspect
import reprlib
import sys
import typing
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from types import CodeType, FunctionType, MemberDescriptorType
from typing import TYPE_CHECKING, Any

from .. import libraries
from ..imports import loaded
from . import names
from .definitions import THIS_PROCESS, by_token, remember, token_of, tokens
from .reducing import THE_UNPACKER, Outbound, Reduction
from .store import digest

if TYPE_CHECKING:
    from .unpacking import Unpacker

_DATACLASS_OPTIONS = ("init", "repr", "eq", "order", "unsafe_hash", "frozen")
_FIELD_OPTIONS = ("default", "default_factory", "init", "repr", "hash", "compare", "kw_only")


def reduce_class(cls: type, by_cloudpickle: Any, out: Outbound) -> Reduction:
    """Wrap cloudpickle's reduction, which would overwrite a class that the other side already has."""
    make, arguments, state, _, _, fill = by_cloudpickle
    if "__slots__" in vars(cls) and not issubclass(cls, (tuple, Enum)):
        # Slots take effect only when the class is made.
        arguments[3]["__slots__"] = vars(cls)["__slots__"]
    if "_fields" in vars(cls) and issubclass(cls, tuple) and "_make" in vars(cls):
        make, arguments, state = _as_named_tuple(cls, state)
    elif "__dataclass_params__" in vars(cls) and out.is_portable and not _has_wrapped_methods(cls):
        state, fill = _as_dataclass(cls, state, fill), fill_dataclass
    elif issubclass(cls, Enum):
        # cloudpickle leaves out aliases, among which are the flags that have several bits.
        arguments[3].update({name: member.value for name, member in cls.__members__.items()})
        state, fill = _as_enum(cls, state, fill), fill_enum
    elif "_is_protocol" in vars(cls) and out.is_portable:
        state, fill = _as_protocol(state, fill), fill_protocol
    if calls := [call for each in out.libraries if each.registrations for call in each.registrations(cls)]:
        state, fill = (fill, state, calls), fill_and_register
    out.classes.append(cls)
    token = token_of(cls)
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
    """Return a hash of a class's code and constants, by which a new kernel recognises it once it is defined again."""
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
            facts += [_constants(member.__defaults__), _constants(member.__kwdefaults__)]
        elif not name.startswith("_"):
            facts.append(_constants(member))
    return digest(ascii(facts).encode())


def _constants(value: Any, depth: int = 4) -> Any:
    if type(value) in (list, tuple, dict) and depth:
        return [_constants(item, depth - 1) for item in (value.items() if type(value) is dict else value)]
    return value if isinstance(value, (int, float, str)) else type(value).__name__


def rebuild_class(
    unpacker: Unpacker, token: str, name: str, outline: str, bases: tuple[type, ...], make: Any, arguments: Any
) -> Any:
    live = by_token.get(token)
    if live is None and unpacker.takes_namesakes and not token.startswith(THIS_PROCESS):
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
    """A notebook's `__init_subclass__` has run once, on the whole class; it must not run on the empty shell.

    Nor must those that a library's file names.
    """
    early = [loaded(name) for each in libraries.imported() for name in each.early_hooks]
    hooks = {
        cls: vars(cls)["__init_subclass__"]
        for base in bases
        for cls in base.__mro__
        if (cls in tokens or cls in early) and "__init_subclass__" in vars(cls)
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
        remember(cls, token)


def fill_and_register(cls: type, content: tuple[Any, ...]) -> None:
    fill, state, calls = content
    fill(cls, state)
    for call in calls:
        call()


def _is_generated(member: Any, by: str) -> bool:
    """Tell whether a class has this member from the standard library's module `by`, not from its own source."""
    function = getattr(member, "__func__", member)
    filename = function.__code__.co_filename if isinstance(function, FunctionType) else ""
    return filename in ("<string>", sys.modules[by].__file__) or (
        hasattr(function, "__wrapped__") and _is_generated(function.__wrapped__, by)
    )


def _as_named_tuple(cls: Any, state: Any) -> tuple[Any, ...]:
    """Leave out a named tuple's methods, which have no source. The other side generates its own."""
    members = {n: m for n, m in state[0].items() if not _is_generated(m, "collections") and n not in cls._fields}
    members.pop("__orig_bases__", None)
    return rebuild_named_tuple, (cls.__name__, cls._fields, cls.__new__.__defaults__), (members, state[1])


def rebuild_named_tuple(name: str, fields: tuple[str, ...], defaults: Any) -> type:
    return collections.namedtuple(name, fields, defaults=defaults, rename=True)


def _has_wrapped_methods(cls: type) -> bool:
    """Tell whether someone has wrapped a method that `@dataclass` made, which making it anew would undo."""
    return any(
        isinstance(member, FunctionType)
        and _is_generated(member, "dataclasses")
        and member.__code__.co_filename not in ("<string>", dataclasses.__file__, reprlib.__file__)
        for member in vars(cls).values()
    )


def _as_dataclass(cls: Any, state: Any, fill: Any) -> tuple[Any, ...]:
    """Describe the class as it was before `@dataclass`, whose work differs between Pythons."""
    members = {
        name: member
        for name, member in state[0].items()
        if name in ("__getstate__", "__setstate__")
        or not (_is_generated(member, "dataclasses") or name.startswith("__dataclass_"))
    }
    if members.get("__hash__", ...) is None:
        del members["__hash__"]
    fields = {}
    for name, field in cls.__dataclass_fields__.items():
        if name in inspect.get_annotations(cls):
            options = {
                key: value for key in _FIELD_OPTIONS if (value := getattr(field, key)) is not dataclasses.MISSING
            }
            fields[name] = (field._field_type.name, field.type, options | {"metadata": dict(field.metadata)})
    return (
        fill,
        (members, state[1]),
        fields,
        {key: getattr(cls.__dataclass_params__, key) for key in _DATACLASS_OPTIONS},
    )


def fill_dataclass(cls: Any, content: tuple[Any, ...]) -> None:
    fill, state, fields, options = content
    fill(cls, state)
    slots = {name: slot for name, slot in vars(cls).items() if isinstance(slot, MemberDescriptorType)}
    # An annotation that is only text means nothing without the notebook's imports.
    markers = {"_FIELD_CLASSVAR": typing.ClassVar, "_FIELD_INITVAR": dataclasses.InitVar}
    cls.__annotations__ = {name: markers.get(kind, annotation) for name, (kind, annotation, _) in fields.items()}
    for name, (kind, _, field) in fields.items():
        if kind != "_FIELD_CLASSVAR":
            setattr(cls, name, dataclasses.field(**field))
    dataclasses.dataclass(**options)(cls)
    cls.__annotations__ = {name: annotation for name, (_, annotation, _) in fields.items()}
    for name, slot in slots.items():
        setattr(cls, name, slot)


def _as_enum(cls: Any, state: Any, fill: Any) -> tuple[Any, ...]:
    """cloudpickle leaves out what an `__init__` has given the members."""
    own = {member.name: {k: v for k, v in vars(member).items() if not (k[0] == k[-1] == "_")} for member in cls}
    return fill, ({name: value for name, value in state[0].items() if name not in cls.__members__}, state[1]), own


def fill_enum(cls: Any, content: tuple[Any, ...]) -> None:
    fill, state, own = content
    fill(cls, state)
    for name, attributes in own.items():
        vars(cls[name]).update(attributes)


def _as_protocol(state: Any, fill: Any) -> tuple[Any, ...]:
    """Leave out what `typing` adds to a protocol and its subclasses, as that differs between Pythons."""
    members = {
        n: m
        for n, m in state[0].items()
        if not _is_generated(m, "typing") and not (n.startswith("__") and "proto" in n)
    }
    return fill, (members, state[1])


def fill_protocol(cls: Any, content: tuple[Any, ...]) -> None:
    fill, state = content
    fill(cls, state)
    # From Python 3.12, these two take stock of the members.
    type(cls).__init__(cls, cls.__name__, cls.__bases__, dict(vars(cls)))
    if vars(cls).get("_is_runtime_protocol"):
        typing.runtime_checkable(cls)
