"""Defines the pickler, which takes each kind of object apart in the way that keeps most of it."""

from __future__ import annotations

import functools
import io
import os
import pickle
import sys
import traceback
import weakref
from enum import Enum
from importlib import import_module
from pathlib import PurePath
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import IO, TYPE_CHECKING, Any

import cloudpickle

from .. import libraries, system
from ..imports import loaded
from ..libraries import Library
from . import bytecode, caches, classes, exceptions, functions, left_out, passwords, paths, singletons
from .bulk import CONTAINERS
from .definitions import is_importable
from .ledger import ENVIRON, NAMESPACE, STDERR, STDOUT, UNPACKER, Ledger
from .memory import Span
from .plain_data import MANY, Bundler
from .reducing import PICKLING_HOOKS, THE_UNPACKER, Outbound, Reducer, Reduction, rebuild_same
from .references import attributes

if TYPE_CHECKING:
    from .unpacking import Unpacker

PROTOCOL = 5
HEAP_TYPE = 1 << 9
_SAFE_DEPTH = 10_000
"""Levels of recursion for which a stack of 8 MB has ample room."""


def has_plain_state(cls: type) -> bool:
    """Tell whether pickle would take the attributes of such objects as they are."""
    return all(getattr(cls, hook, None) is getattr(object, hook, None) for hook in PICKLING_HOOKS)


def pickles_itself(cls: type) -> bool:
    """Tell whether such objects choose what is pickled of them, in a way that we know nothing of."""
    return not has_plain_state(cls) and _reducers_for(cls, libraries.imported()) in ((), (left_out.reduce_whole,))


def set_attribute(obj: Any, name: str, value: Any) -> None:
    """Store an attribute as it is, past any `__setattr__` or property."""
    if isinstance(obj, type):
        type.__setattr__(obj, name, value)
    elif type(obj) in (FunctionType, CellType) or isinstance(getattr(type(obj), name, None), MemberDescriptorType):
        object.__setattr__(obj, name, value)
    else:
        vars(obj)[name] = value


def flatten_state(state: Any) -> dict[str, Any]:
    """Pickle's default state, a `__dict__` or that and the slots, as one dict."""
    return {
        name: value for part in (state if type(state) is tuple else [state]) if part for name, value in part.items()
    }


def restore_attributes(obj: Any, state: Any) -> None:
    for name, value in flatten_state(state).items():
        set_attribute(obj, name, value)


def restore_shared_dict(obj: Any, state: dict[str, Any]) -> None:
    object.__setattr__(obj, "__dict__", state)


def _dict_references(obj: Any) -> int:
    return sys.getrefcount(obj.__dict__)


_UNSHARED = _dict_references(type("Probe", (), {})())


def _default_reduction(obj: Any) -> Reduction:
    """Before Python 3.11, pickle asks the object itself for `__getstate__`, and a dict's `__getattr__` may say None."""
    if type(obj).__new__ is dict.__new__ and hasattr(type(obj), "__getattr__") and not hasattr(object, "__getstate__"):
        return dict.__new__, (type(obj),), attributes(obj) or None, None, iter(dict.items(obj))
    reduction: Reduction = obj.__reduce_ex__(PROTOCOL)
    return reduction


def _reduce_plain(obj: Any, out: Outbound) -> Reduction | None:
    cls = type(obj)
    # After `config = vars(args)`, or `self.__dict__ = self`, the `__dict__` is a value in its own right.
    is_shared = cls.__dictoffset__ and _dict_references(obj) > _UNSHARED and not hasattr(cls, "__slots__")
    # Pickle asks a half-built object for `__setstate__`, which a `__getattr__` seldom survives.
    if not is_shared and not hasattr(cls, "__getattr__"):
        return None
    make, arguments, state, items, pairs = _default_reduction(obj)
    if is_shared and is_importable(cls) and (name := singletons.shared_with_class(obj)):
        setter = singletons.restore_changed_class_state if out.is_reply else singletons.restore_class_state
        return make, arguments, (name, dict(obj.__dict__)), items, pairs, setter
    if is_shared:
        return make, arguments, obj.__dict__, items, pairs, restore_shared_dict
    return make, arguments, state, items, pairs, restore_attributes


def _forgets_attributes(cls: type) -> bool:
    """Tell whether it has, from a base in the standard library, a way of pickling that leaves out its attributes."""
    owner = next(base for base in cls.__mro__ if not vars(base).keys().isdisjoint(PICKLING_HOOKS))
    return any(owner is loaded(name) for name in _FORGETFUL) and (cls is not owner or bool(cls.__dictoffset__))


def _reduce_with_attributes(obj: Any, out: Outbound) -> Reduction | None:
    if not (named := attributes(obj)):
        return None
    make, arguments, state, items, pairs = (*obj.__reduce_ex__(PROTOCOL), None, None, None)[:5]
    return None if state else (make, arguments, named, items, pairs, restore_attributes)


def _reduce_path(path: PurePath, out: Outbound) -> Reduction | None:
    """Reduce a path with the attributes of its subclass, which pickle would leave out."""
    reduction = paths.reduce_path(path, out)
    if type(path).__reduce__ is not PurePath.__reduce__ or not (named := getattr(path, "__dict__", None)):
        return reduction
    return *(reduction or path.__reduce__()), dict(named), None, None, restore_attributes


def _reduce_generator(generator: Any, out: Outbound) -> Reduction | None:
    """Reduce a `random.Random` with its attributes, unless its class has a state of its own making."""
    if reduction := singletons.reduce_global(generator, out):
        return reduction
    hooks = (*PICKLING_HOOKS, "getstate", "setstate")
    is_plain = all(getattr(type(generator), hook) is getattr(loaded("random.Random"), hook) for hook in hooks)
    named = {name: value for name, value in attributes(generator).items() if name != "gauss_next"}
    if not (is_plain and named):
        return None
    return type(generator), (), (generator.getstate(), named), None, None, restore_generator


def restore_generator(generator: Any, state: tuple[Any, dict[str, Any]]) -> None:
    generator.setstate(state[0])
    restore_attributes(generator, state[1])


def _reduce_file(file: Any, out: Outbound) -> None:
    """cloudpickle would turn a readable file into a `StringIO`, and the two would drift apart."""
    raise pickle.PicklingError("files cannot travel")


def _reduce_temporary_folder(folder: Any, out: Outbound) -> None:
    if out.is_reply:
        raise pickle.PicklingError("its folder ends with the job")


def _reduce_weak(reference: weakref.ref[Any], out: Outbound) -> Reduction:
    return rebuild_weak, (THE_UNPACKER, reference())


def rebuild_weak(unpacker: Unpacker, target: Any) -> weakref.ref[Any]:
    unpacker.weakly_held.append(target)
    return weakref.ref(set() if target is None else target)


def _reduce_method(method: MethodType, out: Outbound) -> Reduction | None:
    """In a kernel, `from getpass import getpass` gives one of the kernel's own."""
    is_kernels = isinstance(method.__self__, loaded("ipykernel.kernelbase.Kernel"))
    return (getattr, (sys.modules["getpass"], "getpass")) if is_kernels and method.__name__ == "getpass" else None


def _reduce_module(module: ModuleType, out: Outbound) -> Reduction | None:
    """A module of a class of its own, such as the lazy `transformers`, would arrive as a copy."""
    return (import_module, (module.__name__,)) if sys.modules.get(module.__name__) is module else None


_BY_TYPE: dict[type, Reducer] = {
    MethodType: _reduce_method,
    FunctionType: functions.reduce_function,
    CodeType: bytecode.reduce_code,
    CellType: functions.reduce_cell,
    functools._lru_cache_wrapper: caches.reduce_cache,
    functools.cached_property: functions.reduce_cached_property,
    io.TextIOWrapper: _reduce_file,
    weakref.ref: _reduce_weak,
}
_FORGETFUL = (
    *("collections.Counter", "collections.defaultdict", "decimal.Decimal", "fractions.Fraction"),
    *("datetime.date", "datetime.datetime", "datetime.time", "datetime.timedelta"),
)
_BY_BASE: dict[str, Reducer] = {
    "builtins.BaseException": exceptions.reduce_exception,
    "pathlib.PurePath": _reduce_path,
    "random.Random": _reduce_generator,
    "tempfile.TemporaryDirectory": _reduce_temporary_folder,
    "types.ModuleType": _reduce_module,
}


@functools.lru_cache(maxsize=1024)
def _reducers_for(cls: type, known: tuple[Library, ...]) -> tuple[Reducer, ...]:
    """Return the reducers to try on objects of that class, the libraries' first."""
    found = [reducer for library in known for reducer in library.reducers_for(cls)]
    if cls in _BY_TYPE:
        found.append(_BY_TYPE[cls])
    elif cls not in cloudpickle.Pickler.dispatch_table:
        found += [reducer for base, reducer in _BY_BASE.items() if issubclass(cls, loaded(base))]
        if not found and has_plain_state(cls) and cls.__flags__ & HEAP_TYPE:
            found.append(_reduce_plain)
        elif not found and _forgets_attributes(cls):
            found.append(_reduce_with_attributes)
        elif not found and cls.__flags__ & HEAP_TYPE and cls.__dictoffset__ and not issubclass(cls, Enum):
            found.append(left_out.reduce_whole)
    return tuple(found)


def is_only_attributes(cls: type) -> bool:
    return _reducers_for(cls, libraries.imported()) == (_reduce_plain,)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Refers by number to the objects that the other side already has."""

    def __init__(self, file: IO[bytes], out: Outbound, ledger: Ledger) -> None:
        self.out = out
        self.ledger = ledger
        self.own = {id(out.namespace): NAMESPACE, id(THE_UNPACKER): UNPACKER}
        self.own |= {id(sys.stdout): STDOUT, id(sys.stderr): STDERR, id(os.environ): ENVIRON}
        if out.is_reply:
            self.own |= {id(password): number for number, password in passwords.typed.items()}
        self.latest: Any = None
        self.bundler: Bundler | None = None
        super().__init__(file, protocol=PROTOCOL)

    def dump(self, obj: Any) -> None:
        """Pickle recurses on the machine's stack, so under a very high recursion limit it would crash the process."""
        limit = sys.getrecursionlimit()
        if limit <= _SAFE_DEPTH:
            super().dump(obj)
            return
        sys.setrecursionlimit(min(limit, _SAFE_DEPTH + sum(1 for _ in traceback.walk_stack(None))))
        try:
            super().dump(obj)
        finally:
            sys.setrecursionlimit(limit)

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) is str and (paths.may_be_one(obj) or obj in self.out.files) and len(obj) < paths.LONGEST:
            return self.own.get(id(obj)) or (paths.in_notebook(obj) if self.out.is_reply else obj)
        key = id(obj)
        number = self.ledger.numbers.get(key, self.own.get(key))
        if number is not None or type(obj) not in CONTAINERS or (self.bundler and key in self.bundler.met):
            return number
        number = self.ledger.number_of(obj) if self.ledger.batches else None
        if number is not None or not self.bundler:
            return number
        self.bundler.met.add(key)
        is_large = type(obj) in (list, dict) and len(obj) >= MANY
        return self.bundler.bundle(obj, set(self.own), self._special_texts) if is_large else None

    def _special_texts(self, texts: list[str]) -> list[str]:
        """Return the texts that `persistent_id` may have a say on: paths and passwords."""
        if self.out.files or passwords.typed or system.IS_WINDOWS or "\0/" in "\0".join(["", *texts]):
            return [text for text in texts if paths.may_be_one(text) or text in self.out.files or id(text) in self.own]
        return []

    def reducer_override(self, obj: Any) -> Any:
        if Span in type(obj).__mro__:
            return rebuild_same, (self.out.claim(obj),)
        self.latest = obj
        if issubclass(type(obj), type):
            reduction = super().reducer_override(obj)
            by_value = reduction is not NotImplemented and len(reduction) == 6
            return classes.reduce_class(obj, reduction, self.out) if by_value else reduction
        cls: type = type(obj)
        for reducer in _reducers_for(cls, self.out.libraries):
            if reduction := reducer(obj, self.out):
                return reduction
        return NotImplemented

    def reduction(self, obj: Any) -> Reduction | None:
        """Return all six fields of how `obj` would be pickled, or None if it would be looked up by name."""
        found = self.reducer_override(obj)
        if found is NotImplemented:
            reducer = self.dispatch_table.get(type(obj))
            found = reducer(obj) if reducer else obj.__reduce_ex__(PROTOCOL)
        if isinstance(found, str):
            return None
        make, arguments, state, items, pairs, setter = (*found, None, None, None, None)[:6]
        return make, arguments, state, items and list(items), pairs and list(pairs), setter
