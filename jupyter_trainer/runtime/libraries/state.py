"""Carries the libraries' settings to a job, and back those that its cell has changed."""

import pickle
import sys
import warnings
from collections.abc import Callable, Container
from functools import cache, partial
from typing import Any

from ..imports import when_imported
from . import Library, Setting, imported, once_imported, unlisted

States = dict[str, bytes]
"""Each setting's value by its name. They are pickled apart, to be loaded only if their library is."""

_IS_DIFFERENCE = b"+"
"""This mark follows the pickle of a state that adds to earlier ones, and does not replace them."""

_unwritten: dict[bool, dict[str, list[bytes]]] = {True: {}, False: {}}
"""The states that wait for their module's import: those for the early pass, and those for the other."""
_before: dict[str, tuple[Setting, bytes | None]] = {}
"""Each setting that comes back, as it was before the job's cell."""


def capture(history: str, but: Container[str] = ()) -> States:
    """Read the settings of the libraries that are imported, in a notebook whose cells have had that text."""
    wanted = {name: each for name, each in _present().items() if name not in but and each.only_after in history}
    return {name: state for name, setting in wanted.items() if (state := _read(name, setting))}


def news(before: States, now: States) -> States:
    """Give what brings a process that has the settings `before` up to date."""
    changed, settings = {name: state for name, state in now.items() if before.get(name) != state}, _present()
    return {name: _difference(settings[name], before.get(name), state) for name, state in changed.items()}


def _difference(setting: Setting, before: bytes | None, now: bytes) -> bytes:
    if not (setting.difference and before):
        return now
    difference = setting.difference(sys.modules[setting.module], pickle.loads(before), pickle.loads(now))
    return pickle.dumps(difference, 5) + _IS_DIFFERENCE


def restore(states: States, *, only_early: bool = False) -> None:
    """Set each as soon as its module is imported. The early ones are those that loading the inputs depends on."""
    unwritten = _unwritten[only_early]
    for name, state in states.items():
        unwritten[name] = [*unwritten.get(name, ()), state] if state.endswith(_IS_DIFFERENCE) else [state]
    action = _write_early if only_early else _write
    if unwritten:
        _follow_imports(action)
        for name, setting in _present().items():
            action(name, setting)


def begin_cell(states: States) -> None:
    """In a job, restore the notebook's settings, and note them so that `changes` can tell what the cell has done."""
    _follow_imports(_write)
    restore(states)
    # Apart from writing them, as one setting may show in another.
    _follow_imports(_watch)
    for name, setting in _present().items():
        _watch(name, setting)
    unlisted.settle()


def changes() -> States:
    """Give the settings that have changed since `begin_cell`."""
    changed = {}
    for name, (setting, before) in list(_before.items()):
        if (now := _read(name, setting)) and before and now != before:
            changed[name] = _difference(setting, before, now)
    return changed


def _present() -> dict[str, Setting]:
    settings = (pair for each in imported() for pair in each.settings.items())
    return {name: setting for name, setting in settings if sys.modules.get(setting.module)}


@cache
def _follow_imports(action: Callable[[str, Setting], None]) -> None:
    """Have `action` called with each setting when its module is imported later on."""
    present = _present()

    def on_setting(name: str, setting: Setting, module: Any) -> None:
        action(name, setting)

    def on_library(library: Library) -> None:
        for name, setting in library.settings.items():
            if name not in present:
                when_imported(setting.module, partial(on_setting, name, setting))

    once_imported(on_library)


def _watch(name: str, setting: Setting) -> None:
    if setting.comes_back:
        _before[name] = (setting, _read(name, setting))


def _read(name: str, setting: Setting) -> bytes | None:
    try:
        return pickle.dumps(setting.read(sys.modules[setting.module]), 5)
    except Exception as error:
        _warn(name, error)
        return None


def _write_early(name: str, setting: Setting) -> None:
    _write(name, setting, only_early=True)


def _write(name: str, setting: Setting, *, only_early: bool = False) -> None:
    for state in _unwritten[only_early].pop(name, ()):
        try:
            if setting.is_early or not only_early:
                setting.write(sys.modules[setting.module], pickle.loads(state))
        except Exception as error:
            _warn(name, error)


def _warn(name: str, error: Exception) -> None:
    warnings.warn(f"The state of {name} could not be carried over: {error}", stacklevel=1)
