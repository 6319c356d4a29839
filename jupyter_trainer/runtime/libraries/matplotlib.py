"""matplotlib."""

from contextlib import suppress
from typing import Any

from ..variables import singletons
from . import Library, Setting


def _read_matplotlib(matplotlib: Any) -> dict[str, Any]:
    # Asking for the backend would choose one.
    keys = [key for key in matplotlib.rcParams if not key.startswith(("backend", "interactive"))]
    return {
        key: matplotlib.rcParams[key] for key in keys if matplotlib.rcParams[key] != matplotlib.rcParamsDefault.get(key)
    }


def _write_matplotlib(matplotlib: Any, settings: dict[str, Any]) -> None:
    for key, value in settings.items():
        with suppress(KeyError, ValueError):  # Another release of matplotlib.
            matplotlib.rcParams[key] = value


def _difference(matplotlib: Any, before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    return {key: matplotlib.rcParams[key] for key in before | after if before.get(key) != after.get(key)}


LIBRARY = Library(
    reducers={"matplotlib.RcParams": singletons.reduce_options},
    settings={
        "matplotlib": Setting(
            "matplotlib", _read_matplotlib, _write_matplotlib, comes_back=True, difference=_difference
        )
    },
)
