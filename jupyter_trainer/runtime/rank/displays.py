"""`display()` and matplotlib's figures in a job, sent to the notebook through the journal."""

import base64
import builtins
import io
import json
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from ..imports import loaded, when_imported
from ..protocol.wire import Message, OversizedError
from . import link

Bundle = tuple[dict[str, Any], dict[str, Any]]
"""Data and metadata, each by MIME type."""

_REPR_METHODS = {
    "html": "text/html",
    "markdown": "text/markdown",
    "latex": "text/latex",
    "svg": "image/svg+xml",
    "png": "image/png",
    "jpeg": "image/jpeg",
}


_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_receivers = threading.local()

is_for_kernel = False
"""Whether the job's cell is a Jupyter kernel's, which can draw widgets."""
announce_widget: Callable[[str], None] | None = None
"""This is given the id of each widget that is about to be displayed."""


def install() -> None:
    def replace_in_ipython(module: Any) -> None:
        module.display, module.clear_output, module.publish_display_data = display, clear_output, publish

    def replace_show(pyplot: Any) -> None:
        pyplot.show = lambda *args, **options: show_figures()

    vars(builtins)["display"] = display
    when_imported("IPython.core.display_functions", replace_in_ipython)
    when_imported("IPython.core.display", replace_in_ipython)  # IPython 7 has them here.
    when_imported("matplotlib.pyplot", replace_show)


def display(*objects: Any, raw: bool = False, metadata: Any = None, display_id: Any = None, **options: Any) -> Any:
    """Show objects in the notebook, as IPython's `display` does."""
    display_id = os.urandom(16).hex() if display_id is True else display_id
    if options.get("clear"):
        clear_output(wait=True)
    for obj in objects:
        data, own_metadata = (obj, {}) if raw else render(obj)
        if data:
            transient = {"display_id": display_id}
            publish(data, own_metadata | (metadata or {}), transient=transient, update=options.get("update", False))
    if display_id:
        with suppress(ImportError):  # Without IPython there is no handle to give.
            from IPython.display import DisplayHandle

            return DisplayHandle(display_id)
    return None


# Pickled as the notebook's own, should the cell import it and so send it back.
display.__module__ = "IPython.display"


def publish(data: Any, metadata: Any = None, *, transient: Any = None, update: bool = False, **options: Any) -> None:
    record = {"kind": "display", **as_json((data, metadata or {})), "trailing": options.get("trailing", False)}
    record |= {"display_id": (transient or {}).get("display_id"), "update": update}
    _show(record, str(data.get("text/plain", ", ".join(data)))[:60])


def clear_output(wait: bool = False) -> None:
    _show({"kind": "clear", "wait": wait}, "nothing")


def _show(record: Message, what: str) -> None:
    if receive := getattr(_receivers, "current", None):
        receive(record)
    else:
        tell_if_it_fits(record, what)


def tell_if_it_fits(record: Message, what: str) -> None:
    try:
        link.tell(record)
    except OversizedError as error:
        link.tell({"kind": "note", "text": f"The display of {what} is left out, as {error}. Save it to a file."})


@contextmanager
def redirected(receive: Callable[[Message], None]) -> Iterator[None]:
    """Give this thread's displays to `receive` in place of the notebook."""
    earlier, _receivers.current = getattr(_receivers, "current", None), receive
    try:
        yield
    finally:
        _receivers.current = earlier


clear_output.__module__ = display.__module__


def as_json(bundle: Bundle) -> dict[str, Any]:
    def encode(value: Any) -> str:
        return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)

    data = dict(bundle[0])
    if _WIDGET_VIEW in data and announce_widget:
        announce_widget(data[_WIDGET_VIEW]["model_id"])
    else:
        data.pop(_WIDGET_VIEW, None)
    encoded: dict[str, Any] = json.loads(json.dumps({"data": data, "metadata": bundle[1]}, default=encode))
    return encoded


def render(obj: Any) -> Bundle:
    if isinstance(obj, loaded("matplotlib.figure.Figure")):
        picture = io.BytesIO()
        obj.savefig(picture, format="png", bbox_inches="tight", dpi="figure")
        return {"text/plain": repr(obj), "image/png": picture.getvalue()}, {}
    if formatter := _ipythons_formatter():
        bundle: Bundle = formatter.format(obj)
        return bundle
    data = {"text/plain": repr(obj)}
    for name, kind in _REPR_METHODS.items():
        if hasattr(type(obj), f"_repr_{name}_") and (shown := getattr(obj, f"_repr_{name}_")()) is not None:
            data[kind] = shown[0] if isinstance(shown, tuple) else shown
    return data, {}


@cache
def _ipythons_formatter() -> Any:
    try:
        from IPython.core.formatters import DisplayFormatter
    except ImportError:
        return None
    return DisplayFormatter()


def show_figures(*, trailing: bool = False) -> None:
    """Show and close pyplot's figures. `trailing` ones follow the cell's last expression."""
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot:
        try:
            for figure in map(pyplot.figure, pyplot.get_fignums()):
                publish(*render(figure), trailing=trailing)
        finally:
            pyplot.close("all")
