"""The ipywidgets. What they look like is in `labextension/src/widgets/`, built into `static/`."""

import os
import threading
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import Any

import anywidget
import traitlets

from .. import console
from ..errors import TrainerError

Action = Callable[..., Any]


@cache
def _static(name: str) -> str:
    return files(__package__).joinpath("static", name).read_text(encoding="utf-8")


class Widget(anywidget.AnyWidget):
    """Shows `facts` in the way that its `kind` names, and runs the `actions` that its buttons ask for."""

    _esm, _css = _static("widgets.js"), _static("widgets.css")
    kind = traitlets.Unicode().tag(sync=True)
    token = traitlets.Unicode().tag(sync=True)
    facts = traitlets.Dict().tag(sync=True)

    def __init__(self, kind: str, facts: dict[str, Any], actions: dict[str, Action]) -> None:
        super().__init__(kind=kind, facts=facts, token=os.urandom(6).hex())
        self._actions = actions
        self._acting = threading.Lock()
        self.on_msg(self._act)

    @property
    def stand_in(self) -> str:
        """The CSS classes for the display that must follow it, which is seen only where the widget is not."""
        return f"jt-stand-in jt-stand-in-{self.token}"

    def show(self) -> None:
        view = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        console.display({"text/plain": "", "application/vnd.jupyter.widget-view+json": view}, "widget")

    def _act(self, widget: Any, request: dict[str, Any], buffers: Any) -> None:
        reply: dict[str, Any] = {"ticket": request["ticket"]}
        with self._acting, console.collected() as said:
            try:
                reply["value"] = self._actions[request["action"]](*request.get("arguments", ()))
            except Exception as error:  # A click has no cell to raise in.
                reply["error"] = str(error) if isinstance(error, TrainerError) else f"{type(error).__name__}: {error}"
        self.send(reply | {"said": said})
