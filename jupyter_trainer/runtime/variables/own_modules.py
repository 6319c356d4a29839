"""The globals of the user's own modules are notebook state. What differs from a fresh import travels, both ways.

So each such module is looked at right after it is imported. Sending all its globals instead would replace those that
it computes from its surroundings, such as its own folder.
"""

import functools
import hashlib
import os
import pickle
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from ..imports import after_each_import, when_imported
from .definitions import is_definition

STATE = "__modules__"
"""The prefix of each variable that carries a module's global, as in "__modules__settings:Config.rate"."""

_INSTALLED = {"site-packages", "dist-packages", "debugpy"}
"""The last is wherever a job has been sent it."""
_NOT_OWN = {*sys.stdlib_module_names, "__main__", "__mp_main__", "jupyter_trainer", "cloudpickle", "sitecustomize"}
_MOST_MODULES = 300
"""The most modules to watch. More than that are a library that is installed from its source."""
_MOST_BYTES = 1 << 20
"""A larger global counts as changed only if it is replaced, or its length changes."""

Look = tuple[Any, Any]
"""A value, and what tells whether its contents have changed."""


class Deleted:
    """This class travels as the value of a global that has been deleted."""


@dataclass
class _Import:
    module: ModuleType
    source: bytes
    looks: dict[str, Look]


_imports: dict[str, _Import] = {}
_notebooks_texts: dict[str, bytes] = {}


def watch() -> None:
    """Note the state of each of the user's modules, now or when it is imported. It may be called again."""
    after_each_import(_is_own, _remember)
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if name not in _imports and _is_own(name, file):
            _remember(module)


def _is_own(name: str, file: Any) -> bool:
    is_source = type(file) is str and file.endswith(".py") and name.partition(".")[0] not in _NOT_OWN
    return is_source and _INSTALLED.isdisjoint(file.split(os.sep)) and not file.startswith(sys.base_prefix + "/lib/")


def is_users(module: str) -> bool:
    """Tell whether that is the name of the notebook, or of one of the user's own modules."""
    return module == "__main__" or module in _imports


def is_users_class(cls: type) -> bool:
    return is_users(cls.__module__)


def _remember(module: ModuleType) -> None:
    if len(_imports) < _MOST_MODULES or module.__name__ in _imports:
        looks = {path: (value, _contents_of(value)) for path, value in _globals_of(module)}
        _imports[module.__name__] = _Import(module, source_of(module), looks)


def settle() -> None:
    """Count all modules as fresh in their present state."""
    for each in _current():
        _remember(each.module)
        _imports[each.module.__name__].source = each.source


def _current() -> list[_Import]:
    return [each for name, each in list(_imports.items()) if sys.modules.get(name) is each.module]


def _globals_of(module: ModuleType) -> Iterator[tuple[str, Any]]:
    """Yield a module's globals and its classes' attributes, but not Python's own."""
    for name, value in list(vars(module).items()):
        if name.startswith("__"):
            continue
        yield name, value
        if issubclass(type(value), type) and value.__module__ == module.__name__:
            yield from ((f"{name}.{key}", inner) for key, inner in vars(value).items() if not key.startswith("_"))


class _Digest:
    """A file that hashes what is written to it, and refuses too much."""

    def __init__(self) -> None:
        self.hash, self._size = hashlib.sha256(), 0

    def write(self, data: Any) -> None:
        self._size += memoryview(data).nbytes
        if self._size > _MOST_BYTES:
            raise OverflowError
        self.hash.update(data)


class _Pickler(pickle.Pickler):
    def persistent_id(self, obj: Any) -> Any:
        """A function that pickle cannot look up still has an identity. Equal texts would differ by having one."""
        return id(obj) if is_definition(obj) else hash(obj) if type(obj) is str else None


def _contents_of(value: Any) -> Any:
    if type(value) is functools._lru_cache_wrapper:
        return value.cache_info()
    if is_definition(value) or type(value) in (str, bytes, int, float, bool, type(None)):
        return None
    file = _Digest()
    try:
        _Pickler(file, 5).dump(value)
    except Exception:
        return len(value) if type(value) in (list, dict, set) else None
    return file.hash.digest()


def source_of(module: ModuleType) -> bytes:
    """Give the text that an import would run now."""
    with suppress(OSError):  # It has been removed, which the job's import will say.
        return _notebooks_texts.get(module.__name__) or Path(module.__file__ or "").read_bytes()
    return b""


def imported_text(module: str) -> bytes:
    return _imports[module].source


@contextmanager
def as_in_notebook(texts: dict[str, str]) -> Iterator[None]:
    """Import those modules from these texts, which the notebook has imported, and not from their edited files."""
    loader: Any = SourceFileLoader
    from_file = loader.get_code

    def get_code(self: SourceFileLoader, name: str) -> Any:
        text = _notebooks_texts.get(name)
        return self.source_to_code(text, self.path) if text is not None else from_file(self, name)

    # Each character stands for a byte, so that the file's own encoding holds.
    _notebooks_texts.update({name: text.encode("latin-1") for name, text in texts.items()})
    loader.get_code = get_code
    try:
        yield
    finally:
        loader.get_code = from_file
        _notebooks_texts.clear()


def imported() -> dict[str, Path]:
    """Return the file of each of the user's imported modules, by the module's name."""
    return {each.module.__name__: Path(os.path.abspath(each.module.__file__ or "")) for each in _current()}


def edited(modules: Iterable[str]) -> list[str]:
    """Return those of the modules whose files are no longer what was imported."""
    return [name for name in modules if name in _imports and source_of(_imports[name].module) != _imports[name].source]


def changes(modules: Iterable[str]) -> dict[str, Any]:
    """Return the globals of those modules that differ from what the import left, as variables."""
    found = {}
    for name in modules:
        looks, now = _imports[name].looks, dict(_globals_of(_imports[name].module))
        for path in looks:
            cls = path.rpartition(".")[0]
            if path not in now and (not cls or now.get(cls) is looks[cls][0]):
                found[variable_for(name, path)] = Deleted
        for path, value in now.items():
            if _has_changed(looks.get(path), value):
                found[variable_for(name, path)] = value
    return found


def _has_changed(look: Look | None, value: Any) -> bool:
    if look is None:  # A package gains each submodule that is imported, and the other side imports its own.
        return not issubclass(type(value), ModuleType)
    return look[0] is not value or look[1] != _contents_of(value)


def variable_for(module: str, path: str) -> str:
    return f"{STATE}{module}:{path}"


def is_state(variable: str) -> bool:
    return variable.startswith(STATE)


def current(variable: str, default: Any, *, may_be_deleted: bool = False) -> Any:
    """Return the value that such a variable's global has now. One that is gone is `Deleted`, if it may be."""
    module, _, path = variable.removeprefix(STATE).partition(":")
    if module not in _imports or module not in sys.modules:
        return default
    found: Any = sys.modules[module]
    for name in path.split("."):
        found = getattr(found, "__dict__", {}).get(name, Deleted)
    return default if found is Deleted and not may_be_deleted else found


def sendable(state: dict[str, Any], objection: Callable[[Any], Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split the result of `changes` into what travels, and the objections to the public globals that cannot.

    Private globals are mostly made when a module first needs them, as a connection is with its flag. If one cannot
    travel, the other side makes them all anew.
    """
    objections = {name: found for name, value in state.items() if (found := objection(value))}
    modules = {name.partition(":")[0] for name in objections if ":_" in name}
    stay = {name for name in state if name in objections or (":_" in name and name.partition(":")[0] in modules)}
    public = {name: found for name, found in objections.items() if ":_" not in name}
    return {name: value for name, value in state.items() if name not in stay}, public


def label(variable: str) -> str:
    """Spell the variable's global as the user would write it."""
    return variable.removeprefix(STATE).replace("::", ":").replace(":", ".")


def take_from(variables: dict[str, Any]) -> dict[str, Any]:
    """Remove and return those that carry a module's global."""
    return {name: variables.pop(name) for name in list(variables) if name.startswith(STATE)}


def import_all(modules: Iterable[str]) -> None:
    """Import them ahead of their state, so that each takes from the others what it did in the notebook."""
    for name in modules:
        with suppress(ImportError):  # If the cell needs it, its own import says so.
            import_module(name)


def apply(variables: dict[str, Any], in_place: Container[str] = ()) -> None:
    """Set each global, once its module is imported. For those `in_place`, a list, dict or set keeps its identity."""
    from ..libraries import unlisted  # It imports this module.

    for variable, value in variables.items():
        module, _, path = variable.removeprefix(STATE).partition(":")
        if path.startswith(":"):  # A library's setting.
            unlisted.apply(f"{module}:{path}", value)
        else:
            when_imported(module, partial(_put, path, value, variable in in_place))


def _put(path: str, value: Any, in_place: bool, module: ModuleType) -> None:
    *owners, name = path.split(".")
    owner: Any = module
    for inner in owners:
        owner = getattr(owner, inner, None)
    old: Any = getattr(owner, name, None) if in_place else None
    if value is Deleted:
        with suppress(AttributeError):  # This side has never had it.
            delattr(owner, name)
    elif isinstance(owner, dict):
        owner[name] = value
    elif in_place and old is not value and type(old) is type(value) and type(old) in (list, dict, set):
        old.clear()
        (old.extend if type(old) is list else old.update)(value)
    elif owner is not None:
        setattr(owner, name, value)


def is_changed_in_place(variable: str, value: Any) -> bool:
    """Tell whether a global that `changes` has found is still the same object."""
    module, _, path = variable.removeprefix(STATE).partition(":")
    looks = _imports[module].looks
    return path in looks and looks[path][0] is value
