"""Draws a job's bars and widgets in the notebook, from the records of its journal."""

import base64
import logging
from html import escape
from typing import Any

import ipywidgets
from ipywidgets.widgets.widget import _put_buffers

from .. import console
from ..runtime.libraries.ipywidgets import open_widgets
from ..runtime.protocol.wire import Message

_log = logging.getLogger(__name__)


class StandIn(ipywidgets.Widget):  # type: ignore[misc]
    """A widget that lives in a job. Only its state is here, so its class need not be installed."""

    def __init__(self, identity: str, state: dict[str, Any]) -> None:
        self._state = state
        for name in ("_model_name", "_model_module", "_model_module_version"):
            self.set_trait(name, state[name])
        super().__init__(model_id=identity)

    def get_state(self, key: Any = None, drop_defaults: bool = False) -> dict[str, Any]:
        return {name: self._state[name] for name in key or self._state}

    def set_state(self, sync_data: dict[str, Any]) -> None:
        self._state.update(sync_data)
        self.send_state(list(sync_data))


def draw_widget(record: Message) -> None:
    state, widget = record["state"], open_widgets().get(record["id"])
    _put_buffers(state, record["paths"], [base64.b64decode(each) for each in record["buffers"]])
    if widget is None:
        if record["action"] == "open":
            StandIn(record["id"], state)
    elif record["action"] == "close":
        widget.close()
    elif record["action"] == "custom":
        widget.send(state["content"], state["buffers"])
    elif isinstance(widget, StandIn):
        widget.set_state(state)
    else:
        _update(widget, state)


def _update(widget: Any, state: dict[str, Any]) -> None:
    """Change one of the notebook's own widgets, whose observers hear of it."""
    try:
        with widget.hold_trait_notifications():
            for name, value in state.items():
                widget.set_trait(name, widget.trait_metadata(name, "from_json", lambda x, _: x)(value, widget))
    except Exception:  # It may need a value that is not drawn, which comes with the job's results.
        _log.debug("A change to a widget could not be shown.", exc_info=True)


def draw_bar(bar: Message, text: str, shown: set[str]) -> None:
    """Draw a tqdm bar. `shown` has the ids of those that this cell has displayed."""
    if bar["style"] == "closed" and bar["id"] not in open_widgets():
        return
    box = open_widgets().get(bar["id"]) or ipywidgets.HBox(
        [ipywidgets.HTML(), ipywidgets.FloatProgress(), ipywidgets.HTML()], model_id=bar["id"]
    )
    # One that tqdm has made here is shown by its own cell.
    if type(box) is ipywidgets.HBox and bar["id"] not in shown:
        shown.add(bar["id"])
        view = {"application/vnd.jupyter.widget-view+json": box.get_view_spec()}
        console.shell().display_pub.publish({"text/plain": text.strip()} | view)
    if bar["style"] == "closed":
        box.layout.display = "none"
        box.close()
        return
    left, progress, right = box.children
    progress.max, progress.value = (bar["total"], bar["n"]) if bar["total"] > 0 else (1, 1)
    progress.bar_style = bar["style"] or ("" if bar["total"] else "info")
    progress.layout.width = None if bar["total"] else "20px"
    progress.style.bar_color = bar["colour"]
    # Figure spaces keep tqdm's padding in HTML.
    left.value, right.value = (escape(bar[side].replace(" ", "\u2007")) for side in ("left", "right"))
