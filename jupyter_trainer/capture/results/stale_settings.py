"""Keeps the notebook from going on with a setting that a job has changed and could not send back.

The first later cell that uses the library or module is refused. It passes once it repeats the setting, or is run again.
"""

import ast
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from ...errors import TrainerError
from ...runtime.libraries.unlisted.effects import path_of
from ...runtime.variables import names, own_modules
from ...runtime.variables.inputs import Needs
from ...runtime.variables.references import Walker
from ..inputs import module_settings

_MOST_WALKED = 20_000
"""The most objects to look at under one variable, for the libraries that they belong to."""


@dataclass
class _Setting:
    is_call: bool
    job: str
    session: Path | None
    """The folder of the session whose ranks do have it."""
    refused_cell: str = ""


_stale: dict[str, _Setting] = {}
"""The settings that the notebook lacks, each under its path, such as "sqlite3.register_adapter"."""
_waived: set[str] = set()


def note(paths: dict[str, bool], job: str, session: Path | None) -> None:
    """Record what a job has set. Each path comes with whether it was called, and not assigned."""
    _stale.update({path: _Setting(is_call, job, session) for path, is_call in paths.items() if path not in _waived})


def has_any() -> bool:
    return bool(_stale)


def check_job(cell: ast.Module, used: set[str], repeated: set[str], session: Path | None) -> None:
    """Raise `TrainerError` if a job that uses those libraries, and calls the `repeated` setters, would lack one."""
    lacking = [path for path, each in _stale.items() if not (session and each.session == session)]
    _refuse(cell, [path for path in lacking if path not in repeated], used)


def check_plain_cell(cell: ast.Module, needs: Needs, namespace: dict[str, Any]) -> None:
    """Raise `TrainerError` if the cell uses a library that lacks a setting, and does not repeat that."""
    used, words = _reached_by(needs, namespace)
    words |= {use.path.rpartition(".")[2] for use in module_settings.uses_behind(words, words, needs.imports)}
    for path, setting in list(_stale.items()):
        if setting.is_call and path.partition(".")[0] in used and path.rpartition(".")[2] in words:
            del _stale[path]
    _refuse(cell, list(_stale), used)


def _refuse(cell: ast.Module, paths: list[str], used: set[str]) -> None:
    text, problems = ast.dump(cell), []
    for path in (path for path in paths if path.partition(".")[0] in used):
        if (setting := _stale[path]).refused_cell == text:
            _waived.add(path)
            del _stale[path]
        else:
            setting.refused_cell = text
            problems.append(f"Job {setting.job} has {'called' if setting.is_call else 'set'} {path}.")
    if problems:
        raise TrainerError(
            f"{' '.join(problems)} That cannot come back from a job, so this cell would run without it. Repeat it at "
            "the top of this cell. If it does not matter here, run the cell again as it is."
        )


def _reached_by(needs: Needs, namespace: dict[str, Any]) -> tuple[set[str], set[str]]:
    """Give the top-level modules and the words that a cell uses, also through the notebook's values and functions."""
    modules, words, walker = set(needs.imports), set(needs.words), Walker(namespace, into_classes=True)
    pending = list(dict.fromkeys([*needs.certain, *needs.possible]))
    for name in pending:
        for obj, _ in islice(walker.walk(namespace.get(name) if name != "get_ipython" else None), _MOST_WALKED):
            cls: type = obj if issubclass(type(obj), type) else type(obj)
            modules.update(str(each.__module__) for each in cls.__mro__)
            if issubclass(type(obj), ModuleType) or type(obj).__name__.endswith(("function", "function_or_method")):
                modules.update(filter(None, [path_of(obj)]))
            if type(obj) is FunctionType and obj.__globals__ is namespace:
                pending += [each for each in names.reads(obj.__code__) if each not in pending]
                words |= names.words(obj.__code__)
                (inner := Needs()).notice(obj.__code__)
                modules |= inner.imports
    used = {module.partition(".")[0] for module in modules}
    return used | libraries_of(name for name in own_modules.imported() if name.partition(".")[0] in used), words


def libraries_of(modules: Iterable[str]) -> set[str]:
    """Give the libraries that those modules of the user's have imported."""
    paths = (path_of(value) for name in modules for value in list(vars(sys.modules[name]).values()))
    return {path.partition(".")[0] for path in paths if path}
