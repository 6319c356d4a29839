"""Carries the libraries' settings to a job, and back those that its cell has changed."""

import pickle
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..imports import when_imported
from . import Library, Setting, imported, once_imported, unlisted

States = dict[str, bytes]
"""Each setting's value by its name. They are pickled apart, to be loaded only if their library is."""


def capture(cells: Sequence[str]) -> States:
    """The settings of the libraries that are imported, in a notebook that has run those cells."""
    settings = {
        name: setting
        for each in imported()
        for name, setting in each.settings.items()
        if not setting.only_after or any(setting.only_after in cell for cell in cells)
    }
    states = {name: _read(name, setting) for name, setting in settings.items() if sys.modules.get(setting.module)}
    return {name: state for name, state in states.items() if state}


def news(before: States, now: States) -> States:
    """What brings a process that has the settings `before` up to date."""
    settings = {name: setting for each in imported() for name, setting in each.settings.items()}
    changed = {name: state for name, state in now.items() if before.get(name) != state}
    return {name: _difference(settings[name], before.get(name), state) for name, state in changed.items()}


def _difference(setting: Setting, before: bytes | None, now: bytes) -> bytes:
    if not (setting.difference and before):
        return now
    return pickle.dumps(setting.difference(sys.modules[setting.module], pickle.loads(before), pickle.loads(now)), 5)


def restore(states: States) -> None:
    """Set each as soon as its module is imported."""
    if states:
        _for_each_setting(lambda name, setting: _write(name, setting, states.get(name)))


def restore_early(states: States) -> None:
    """Set those that loading the inputs depends on."""
    _for_each_setting(lambda name, setting: _write(name, setting, states.get(name) if setting.is_early else None))


class Tracker:
    """Restores the notebook's settings in a job, and tells afterwards which of them the cell has changed."""

    def __init__(self, states: States) -> None:
        self._before: dict[str, tuple[Setting, bytes | None]] = {}
        restore(states)
        # Apart from writing them, as one setting may show in another.
        _for_each_setting(self._watch)
        unlisted.settle()

    def _watch(self, name: str, setting: Setting) -> None:
        if setting.comes_back:
            self._before[name] = (setting, _read(name, setting))

    def changes(self) -> States:
        changed = {}
        for name, (setting, before) in self._before.items():
            if (now := _read(name, setting)) and before and now != before:
                changed[name] = _difference(setting, before, now)
        return changed


def _for_each_setting(action: Callable[[str, Setting], None]) -> None:
    def on_setting(name: str, setting: Setting, module: Any) -> None:
        action(name, setting)

    def on_library(library: Library) -> None:
        for name, setting in library.settings.items():
            when_imported(setting.module, partial(on_setting, name, setting))

    once_imported(on_library)


def _read(name: str, setting: Setting) -> bytes | None:
    try:
        return pickle.dumps(setting.read(sys.modules[setting.module]), 5)
    except Exception as error:
        _warn(name, error)
        return None


def _write(name: str, setting: Setting, state: bytes | None) -> None:
    try:
        if state:
            setting.write(sys.modules[setting.module], pickle.loads(state))
    except Exception as error:
        _warn(name, error)


def _warn(name: str, error: Exception) -> None:
    warnings.warn(f"The state of {name} could not be carried over: {error}", stacklevel=1)
