"""matplotlib."""

from contextlib import suppress
from typing import Any

from ..variables import singletons
from . import Library, Setting


def _read_matplotlib(matplotlib: Any) -> dict[str, Any]:
    # Read as plain dicts, since asking for the backend would choose one.
    present, defaults = dict.items(matplotlib.rcParams), dict(dict.items(matplotlib.rcParamsDefault))
    changed = {key: value for key, value in present if value != defaults.get(key)}
    return {key: value for key, value in changed.items() if not key.startswith(("backend", "interactive"))}


def _write_matplotlib(matplotlib: Any, settings: dict[str, Any]) -> None:
    for key, value in settings.items():
        with suppress(KeyError, ValueError):  # Another release of matplotlib.
            matplotlib.rcParams[key] = value


def _difference(matplotlib: Any, before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    return {key: matplotlib.rcParams[key] for key in before | after if before.get(key) != after.get(key)}


LIBRARY = Library(
    reducers={"matplotlib.RcParams": singletons.reduce_global},
    settings={"matplotlib": Setting("matplotlib", _read_matplotlib, _write_matplotlib, difference=_difference)},
)
