"""Finds the places that an assignment or a call sets, in a process that has imported the library."""

from __future__ import annotations

import ast
import inspect
import re
import sys
import textwrap
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ...variables import names, own_modules
from . import known, places
from .uses import Step, Use, resolved, steps_in

_SETTER = re.compile(
    r"set(?!default$|up).*|(enable|disable|use|register)([_A-Z].*)?|configure|update|init|autolog|(\w+_)?seed(_\w+)?"
)
_MAY_BE_SETTER = re.compile(r"_?add_\w+|_(set|register)_\w+")
"""What the source of such a function sets travels, but most set nothing."""
_REFILLS = {"append", "extend", "insert", "add", "update", "setdefault", "remove", "discard", "pop", "clear"}
_DEPTH = 4


@dataclass
class Effects:
    places: list[str] = field(default_factory=list)
    hidden: list[str] = field(default_factory=list)
    """The setters that keep what they are given where it cannot be read."""
    is_known: bool = False
    """Whether it sets something that a library's file carries, or that is not to travel."""


def may_set(use: Use) -> bool:
    """Tell from the names alone whether `effects_of` could find a place or a hidden setter."""
    return _looks_like_a_setting(use) and not _is_known(use.path)


def _looks_like_a_setting(use: Use) -> bool:
    last = use.path.rpartition(".")[2]
    is_setter = _SETTER.fullmatch(last) or _MAY_BE_SETTER.fullmatch(last) or places.is_irregular(use.path)
    return bool(use.kind in ("assign", "refill") or last in _REFILLS or is_setter)


def _is_known(path: str) -> bool:
    return known.is_carried(path) or known.is_of_the_process(path)


def _is_users(use: Use) -> bool:
    """Tell whether it is about the user's own module, whose globals travel whole."""
    return use.library in _own_packages(len(sys.modules))


@lru_cache(maxsize=1)
def _own_packages(modules_imported: int) -> set[str]:
    """Name the user's packages. The answer is cached, as each call in each cell asks and only an import changes it."""
    return {name.partition(".")[0] for name in own_modules.imported()}


def effects_of(use: Use, depth: int = _DEPTH) -> Effects:
    """Find what a use sets. A path that leads nowhere sets nothing, as its statement cannot have run."""
    if not _looks_like_a_setting(use) or use.library not in sys.modules or _is_users(use):
        return Effects()
    if _is_known(use.path):
        return Effects(is_known=True)
    try:
        # Such a getter may hand out a new object each time, which then is the notebook's own.
        getter = use.path.partition("()")[0] + "()"
        if "()" in use.path and places.value_at(getter) is not places.value_at(getter):
            return Effects()
        return _of_assignment(use) if use.kind in ("assign", "refill") else _of_call(use, depth)
    except Exception:
        return Effects()


def _name_of(path: str, ending: str = "") -> str:
    return places.MARK.join(places.split(path)) + ending


def _of_assignment(use: Use) -> Effects:
    if use.kind == "refill":
        is_container = isinstance(places.value_at(use.path), places.CONTAINERS)
        return Effects([_name_of(use.path, "[:]")] if is_container else [])
    places.place_named(name := _name_of(use.path))
    return Effects([name])


def _of_call(use: Use, depth: int) -> Effects:
    function, (whole, _, last) = places.value_at(use.path), use.path.rpartition(".")
    if last in _REFILLS and isinstance(getattr(function, "__self__", None), places.CONTAINERS):
        return Effects([_name_of(whole, "[:]")])
    if _is_known(f"{getattr(function, '__module__', '')}.{last}") or _is_known(f"{use.path}({use.key!r})"):
        return Effects(is_known=True)
    if _MAY_BE_SETTER.fullmatch(last):
        pair = _pair_for(use) if last.startswith("_set") else None
        return Effects([pair]) if pair else replace(_inside(function, whole, depth), hidden=[])
    if not _SETTER.fullmatch(last) and not places.is_irregular(use.path):
        return Effects()
    # Setting a seed again would rewind its generator.
    is_seed = "seed" in last.lower()
    if not is_seed and (pair := _pair_for(use)):
        return Effects([pair])
    if use.kind != "do":
        return Effects()
    found = Effects() if last == "init" else _inside(function, whole, depth)
    if found.hidden or not (found.is_known or (found.places and not is_seed)):
        is_deeper = found.hidden and all(each.partition(".")[0] != use.library for each in found.hidden)
        found.hidden = found.hidden if is_deeper else [use.path]
    return found


def _pair_for(use: Use) -> str | None:
    for name in (_name_of(use.path, "()"), *([_name_of(use.path, f"({use.key!r})")] if use.key else [])):
        try:
            places.place_named(name).read()
        except Exception:
            continue
        return name
    return None


def _inside(function: Any, whole: str, depth: int) -> Effects:
    """Read a function's source for what it sets. `whole` is the path of the object whose method it may be."""
    plain, found = inspect.unwrap(getattr(function, "__func__", function)), Effects()
    if type(plain) is not FunctionType or not depth:
        return found
    code, scope = plain.__code__, plain.__globals__
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    paths: dict[str, str | None] = dict.fromkeys(code.co_varnames)
    if inspect.ismethod(function) and parameters:
        paths[parameters[0]] = whole
    uses = [Use(f"{scope['__name__']}.{name}", "assign") for name in names.operands(code, "STORE_GLOBAL")]
    uses += resolved(_steps_of(code, scope.get("__package__") or ""), paths, partial(_path_in, scope))
    for use in uses:
        effects = effects_of(use, depth - 1)
        found.places += effects.places
        # A function that hands on a variable most likely has it changed, as a model by its weights.
        is_about_a_variable = use.subject and "seed" not in use.path.lower()
        found.hidden += [] if is_about_a_variable or known.changes_no_result(use.path) else effects.hidden
        found.is_known |= effects.is_known
    return found


@lru_cache(maxsize=512)
def _steps_of(code: CodeType, package: str) -> list[Step]:
    try:
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
        return [step for statement in definition.body for step in steps_in(statement, package=package)]
    except (OSError, SyntaxError, AttributeError):  # It has no source, or is a lambda.
        return []


def _path_in(scope: dict[str, Any], name: str) -> str | None:
    return path_of(scope[name]) or f"{scope['__name__']}.{name}" if name in scope else None


def path_of(value: Any) -> str | None:
    """Give the path of a module, or of a function or class that can be imported."""
    if issubclass(type(value), ModuleType):
        return str(value.__name__)
    if not issubclass(type(value), type) and type(value).__name__ not in ("function", "builtin_function_or_method"):
        return None
    is_there = getattr(sys.modules.get(value.__module__), "__dict__", {}).get(name := value.__name__) is value
    return f"{value.__module__}.{name}" if is_there else None
