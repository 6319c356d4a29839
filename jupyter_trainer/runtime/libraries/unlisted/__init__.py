"""Carries the settings that no library's file lists.

The text of the cells says where to look (`uses`, `effects`), and what is found there travels by its present value
(`places`). It goes as a variable does, since it may hold the notebook's own functions.
"""

from __future__ import annotations

import re
import sys
import warnings
from contextlib import suppress
from functools import partial
from typing import Any

from ....errors import TrainerError
from ...imports import when_imported
from ...variables import placement
from . import known
from .effects import effects_of
from .places import MARK, are_same, place_named, value_at
from .uses import Use

_CREDENTIAL = re.compile(r"(key|token|secret|password|passwd|credentials?)\W*$", re.IGNORECASE)
_UNSET = object()

to_watch: list[Use] = []
"""What the next job's code may set. In a job, what its present cell may."""
arrived: dict[str, None] = {}
"""The places that the other side has set."""
_values: dict[str, Any] = {}
"""Each place's value when it was last written, or last read for sending."""
_watched: set[Use] = set()


def label(name: str) -> str:
    """Spell a place as the user would."""
    return name.replace(MARK, ".", 1).removesuffix("[:]").removesuffix("()")


def is_credential(name: str, value: Any) -> bool:
    return type(value) is str and bool(_CREDENTIAL.search(name))


def _read(name: str) -> Any:
    with warnings.catch_warnings(), suppress(Exception):  # It has not been set, or its getter needs a device.
        warnings.simplefilter("ignore")
        return place_named(name).read()
    return _UNSET


def present(names: list[str]) -> dict[str, Any]:
    """Read those places. An unchanged one gives the very same object again, so that a session is not sent it twice."""
    for name in names:
        value = _read(name)
        is_copy = name.endswith((")", "[:]")) or type(value) in (int, float, str)
        if not is_copy or not are_same(value, _values.get(name, _UNSET)):
            _values[name] = value
    return {name: _values[name] for name in names if _values.get(name, _UNSET) is not _UNSET}


def apply(name: str, value: Any) -> None:
    """Set a place as soon as its module is imported, and the package around that is whole."""
    module = name.partition(MARK)[0]
    when_imported(module.partition(".")[0], lambda _: when_imported(module, partial(_write, name, value)))


def _write(name: str, value: Any, module: Any) -> None:
    try:
        place_named(name).write(value)
    except Exception as error:
        problem = f"{label(name)} cannot be set as it was ({type(error).__name__}: {error})."
        if not placement.is_job():
            warnings.warn(f"{problem} The job has changed it: repeat that in a plain cell.", stacklevel=1)
        elif not known.changes_no_result(name) and not any(_is_near(use, name) for use in to_watch):
            raise TrainerError(f"In the job, {problem} Set it inside the cell.") from None
    else:
        _values[name], arrived[name] = value, None


def _is_near(use: Use, name: str) -> bool:
    """Tell whether the cell sets something in the same library, and so may be seeing to that place itself."""
    return not use.owner and use.library == re.split(r"\W", name)[0]


def watch(uses: list[tuple[Any, ...]]) -> None:
    """In a job, note each place that those may set, before the cell can."""
    to_watch[:] = [Use(*fields) for fields in uses]
    for use in to_watch:
        if use not in _watched:
            _watched.add(use)
            when_imported(use.library, partial(_watch_below, use))


def _watch_below(use: Use, module: Any) -> None:
    """The path may lead through a submodule that has yet to be imported."""
    steps = use.path.partition("[")[0].split(".")[:-1]
    for parent in (".".join(steps[:length]) for length in range(2, len(steps) + 1)):
        try:
            sys.modules.get(parent) or value_at(parent)
        except Exception:
            when_imported(parent, partial(_watch_below, use))
            return
    _values.update({name: _read(name) for name in effects_of(use).places if name not in _values})


def settle() -> None:
    """In a job, count the present values as those from before the cell."""
    _values.update({name: _read(name) for name in _values})


def changes() -> dict[str, Any]:
    """Give the places that the job's cell has changed. A credential is never stored."""
    now = {name: _read(name) for name in _values}
    changed = {name: value for name, value in now.items() if value is not _UNSET and not are_same(value, _values[name])}
    return {name: value for name, value in changed.items() if not is_credential(name, value)}


def hidden_calls() -> list[str]:
    """Name the setters in the job's cell whose effect cannot come back."""
    calls = (use for use in to_watch if not (use.owner or use.subject or use.path.endswith(".init")))
    return [use.path for use in calls if not known.changes_no_result(use.path) and effects_of(use).hidden]
