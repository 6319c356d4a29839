"""Puts wrappers in the place of a module's functions, such that they pass for the originals."""

import glob
import pathlib
import sys
from collections.abc import Callable
from functools import partial, update_wrapper
from types import FrameType, ModuleType
from typing import Any

_ALIASES = {"_builtin_open", "bltn_open"}
"""Other names under which the standard library keeps `open`."""
_NAMES_OF_PATHS = (("path", "file", "src", "database", "source", "filename", "input_file"), ("dst", "start"))


class Call:
    """One call of a wrapped function."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self._function, self._arguments, self.options = function, arguments, options

    def run(self, **changes: Any) -> Any:
        return self._function(*self._arguments, **self.options | changes)

    def run_from(self, caller: FrameType) -> Any:
        """Run a function that looks for variables in its caller's frame."""
        own = {"__call": partial(self._function, *self._arguments, **self.options)}
        return eval(compile("__call()", __file__, "eval"), caller.f_globals, {**caller.f_locals, **own})

    @property
    def values(self) -> list[Any]:
        return [*self._arguments, *self.options.values()]

    def argument(self, index: int, *names: str, default: Any = None) -> Any:
        if index < len(self._arguments):
            return self._arguments[index]
        return next((self.options[name] for name in names if name in self.options), default)

    @property
    def path(self) -> Any:
        return self.argument(0, *_NAMES_OF_PATHS[0])

    def with_argument(self, index: int, name: str, value: Any) -> "Call":
        if index >= len(self._arguments):
            return Call(self._function, self._arguments, self.options | {name: value})
        return Call(self._function, (*self._arguments[:index], value, *self._arguments[index + 1 :]), self.options)

    def with_paths(self, change: Callable[[str], str], count: int) -> "Call":
        """Make the same call with its first paths changed."""
        call = self
        for index, names in enumerate(_NAMES_OF_PATHS[:count]):
            path = self.argument(index, *names)
            if isinstance(path, str | pathlib.PurePath) and (changed := change(str(path))) != str(path):
                call = call.with_argument(index, next((name for name in names if name in self.options), ""), changed)
        return call


Around = Callable[[Call], Any]


class _Wrapper:
    """Like a built-in, it is no method of a class that holds it. It equals its original, and pickles as that."""

    __wrapped__: Callable[..., Any]
    __qualname__: str

    def __init__(self, function: Callable[..., Any], around: Around) -> None:
        update_wrapper(self, function, updated=())
        self._around = around

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._around(Call(self.__wrapped__, arguments, options))

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> str:
        return self.__qualname__


class _ClassWrapper(_Wrapper):
    """Stands for a compiled class, whose constructor cannot be replaced: in checks, annotations and lists of bases."""

    __wrapped__: type

    def __init__(self, cls: type, around: Around, module: ModuleType) -> None:
        super().__init__(cls, around)
        self.__module__ = module.__name__  # For pickle. A class from Rust says "builtins".

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __instancecheck__(self, obj: object) -> bool:
        return isinstance(obj, self.__wrapped__)

    def __subclasscheck__(self, cls: type) -> bool:
        return issubclass(cls, self.__wrapped__)

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (self.__wrapped__,)

    def __or__(self, other: Any) -> Any:
        return self.__wrapped__ | other

    __ror__ = __or__


def wrap(module: ModuleType, arounds: dict[str, Around]) -> None:
    """Wrap those functions of a module, there and wherever a module has imported them so far."""
    originals = {name: function for name in arounds if (function := getattr(module, name, None))}
    wrappers = {
        id(old): _ClassWrapper(old, arounds[name], module) if isinstance(old, type) else _Wrapper(old, arounds[name])
        for name, old in originals.items()
    }
    names = {*arounds, *_ALIASES}
    for each in list(sys.modules.values()):
        # Not `vars`, which would load a lazy module.
        fields = object.__getattribute__(each, "__dict__") if issubclass(type(each), ModuleType) else {}
        fields.update({name: wrappers[key] for name in fields.keys() & names if (key := id(fields[name])) in wrappers})
    # Python 3.10's pathlib and 3.13's glob keep some in a class.
    for cls in (getattr(pathlib, "_NormalAccessor", None), getattr(glob, "_StringGlobber", None)):
        for name in names:
            if wrapper := wrappers.get(id(getattr(cls, name, None))):
                setattr(cls, name, wrapper)
