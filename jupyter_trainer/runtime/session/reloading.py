"""Has a session's ranks reload the user's modules when the notebook has, and in the same way.

`importlib.reload` runs a module again, and leaves the old functions, classes and objects as they are. `%autoreload`
also gives those the new code. From IPython 9 on it *patches* a module where it can: only changed statements run.
"""

import __future__

import ast
import gc
import importlib
import linecache
import sys
import weakref
from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import CellType, FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

from ..imports import after_each_import
from ..variables import own_modules

_OF_A_FUNCTION = ("__code__", "__defaults__", "__kwdefaults__", "__doc__", "__annotations__", "__dict__")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_WRAPPERS = {classmethod: ["__func__"], staticmethod: ["__func__"], property: ["fget", "fset", "fdel"]}


@dataclass
class Reloads:
    """What the notebook says of its own modules, with each cell."""

    runs: dict[str, str] = field(default_factory=dict)
    """For each, a name that changes whenever its whole code is run again."""
    is_automatic: bool = False
    """Whether `%autoreload` is on."""
    followed: list[str] = field(default_factory=list)
    """Those that it has kept up to date."""
    patched: list[str] = field(default_factory=list)
    """Those of them that it has patched since they were last run."""
    failed: list[str] = field(default_factory=list)
    """Those whose new code it could not run, so that they keep the old."""


class Reloader:
    """Make it before any of the user's modules is imported."""

    def __init__(self) -> None:
        self._texts: dict[str, bytes] = {}
        self._runs: dict[str, str] = {}
        self._earlier: dict[tuple[str, str], weakref.WeakSet[Any]] = defaultdict(weakref.WeakSet)
        """The functions and classes that each module has had under each name."""
        after_each_import(own_modules._is_own, self._remember)

    def _remember(self, module: ModuleType) -> None:
        self._texts[module.__name__] = own_modules.source_of(module)

    def follow(self, notebook: Reloads, *, is_same_kernel: bool) -> None:
        earlier, self._runs = self._runs if is_same_kernel else {}, notebook.runs
        for name in own_modules.imported():
            module, run = sys.modules[name], notebook.runs.get(name)
            is_rerun = run is not None and earlier.get(name, run) != run
            text = own_modules.source_of(module)
            if name in notebook.failed or not text or (text == self._texts.get(name, text) and not is_rerun):
                continue
            linecache.checkcache(module.__file__)
            if name in notebook.patched and not is_rerun:
                _patch(module, ast.parse(self._texts[name]), ast.parse(text))
                self._texts[name] = text
            elif name in notebook.followed or (run is None and notebook.is_automatic):
                self._reload_and_upgrade(module)
            else:
                importlib.reload(module)

    def _reload_and_upgrade(self, module: ModuleType) -> None:
        scope, before = vars(module), dict(vars(module))
        for name, value in before.items():
            if issubclass(type(value), (type, FunctionType)) and value.__module__ == module.__name__:
                self._earlier[module.__name__, name].add(value)
            if not name.startswith("__"):
                del scope[name]
        try:
            importlib.reload(module)
        except BaseException:
            scope.update(before)
            raise
        for name, new in list(scope.items()):
            for old in list(self._earlier.get((module.__name__, name), ())):
                _upgrade(old, new, is_patch=False)


def _patch(module: ModuleType, before: ast.Module, now: ast.Module) -> None:
    """Run the statements that have changed. The module keeps its data, and its functions and classes their identity."""
    scope, known = vars(module), set(map(ast.dump, before.body))
    classes = {node.name: node for node in before.body if isinstance(node, ast.ClassDef)}
    flags = __future__.annotations.compiler_flag if scope.get("annotations") is __future__.annotations else 0
    changed: set[str] = set()
    for node in now.body:
        if ast.dump(node) in known and changed.isdisjoint(_decorators_in(node)):
            continue
        earlier = {name: scope[name] for name in _defined_by(node) if name in scope}
        exec(compile(ast.Module([node], []), module.__file__ or "", "exec", flags, dont_inherit=True), scope)
        changed.update(_defined_by(node))
        for name, old in earlier.items():
            same = _same_attributes(classes[name], node) if name in classes and isinstance(node, ast.ClassDef) else ()
            if _upgrade(old, scope.get(name), is_patch=True, spared=same):
                scope[name] = old
    for name in {*_defined_by(before)} - {*_defined_by(now)}:
        scope.pop(name, None)


def _defined_by(node: ast.AST) -> Iterator[str]:
    """Return the functions and classes that a statement defines in its own scope."""
    if isinstance(node, _DEFINITIONS):
        yield node.name
    else:
        for inner in ast.iter_child_nodes(node):
            yield from _defined_by(inner)


def _decorators_in(node: ast.AST) -> set[str]:
    decorators = (each for inner in ast.walk(node) for each in getattr(inner, "decorator_list", ()))
    return {name.id for each in decorators for name in ast.walk(each) if isinstance(name, ast.Name)}


def _same_attributes(before: ast.ClassDef, now: ast.ClassDef) -> set[str]:
    """Return the attributes that both versions of a class assign alike. They keep what they have come to hold."""
    known = set(map(ast.dump, before.body))
    same = (node for node in now.body if ast.dump(node) in known and not isinstance(node, _DEFINITIONS))
    return {each.id for node in same for each in ast.walk(node) if isinstance(each, ast.Name)}


def _upgrade(old: Any, new: Any, *, is_patch: bool, spared: Container[str] = ()) -> bool:
    """Give a function or class the code of its successor. Returns whether it can stand for that now."""
    if old is new:
        return True
    if issubclass(type(old), type) and issubclass(type(new), type):
        _upgrade_class(old, new, is_patch, spared)
        return True
    if type(old) is not type(new):
        return False
    if type(old) in _WRAPPERS:
        parts = [(getattr(old, name), getattr(new, name)) for name in _WRAPPERS[type(old)]]
        return sum(_upgrade(*pair, is_patch=is_patch) for pair in parts) == len(parts)
    if type(old) is not FunctionType or old.__code__.co_freevars != new.__code__.co_freevars:
        return False
    for name in _OF_A_FUNCTION:
        setattr(old, name, getattr(new, name))
    for name, cell in _cells_of(new).items() if is_patch else ():  # A decorator's wrapper has the function there.
        with suppress(ValueError):  # It is empty.
            _cells_of(old)[name].cell_contents = cell.cell_contents
    return True


def _cells_of(function: FunctionType) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _upgrade_class(old: type, new: type, is_patch: bool, spared: Container[str]) -> None:
    if is_patch:  # The old class stays, so `super()` in the new methods must mean that one.
        for cell in gc.get_referrers(new):
            if type(cell) is CellType:
                cell.cell_contents = old
    for name, member in list(vars(new).items()):
        is_bound_to_class = isinstance(member, (GetSetDescriptorType, MemberDescriptorType)) or name == "_abc_impl"
        if is_bound_to_class or (name in spared and name in vars(old)):
            continue
        if name not in vars(old) or not _upgrade(vars(old)[name], member, is_patch=is_patch):
            with suppress(AttributeError, TypeError):  # It cannot be set, as the member of an enum.
                setattr(old, name, member)
    for name, member in list(vars(old).items()):
        if not hasattr(new, name) and (not is_patch or type(member) in (FunctionType, *_WRAPPERS)):
            with suppress(AttributeError, TypeError):  # Likewise.
                delattr(old, name)
    for instance in () if is_patch else gc.get_referrers(old):
        if type(instance) is old:
            with suppress(TypeError):  # Its slots have changed. It has the new methods all the same.
                object.__setattr__(instance, "__class__", new)
