"""ipywidgets. A widget is known by its model's id on both sides, and what a job does to it is drawn in the notebook."""

import base64
import json
import re
import sys
import threading
import traceback
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any

from ..protocol.wire import Message
from ..rank import displays, link, live
from ..variables.reducing import Outbound, Reduction
from . import Library

_OF_ONE_PROCESS = {"comm", "log", "_property_lock", "_states_to_send", "_holding_sync", "_model_id", "pbar"}
_OF_ONE_PROCESS |= {"_trait_values", "_trait_notifiers", "_trait_validators", "_cross_validation_lock"}
_OF_ONE_PROCESS |= {"notify_change", "_repr_mimebundle_"}
_IS_SPARED = "_jupyter_trainer_is_spared"
_REFERENCE = re.compile(r'"IPY_MODEL_(\w+)"')

_drawn: set[str] = set()
"""The ids of a job's widgets that the notebook has, and whose changes it is told."""
_changed: dict[str, set[str]] = {}
_captures = threading.local()


def _core() -> Any:
    return sys.modules["ipywidgets.widgets.widget"]


def open_widgets() -> dict[str, Any]:
    """Return this process's widgets by id. ipywidgets 7.7 and 8.1 each have that table in a place of their own."""
    table: dict[str, Any] = _core()._instances if hasattr(_core(), "_instances") else _core().Widget.widgets
    return table


# Drawing


def _draw_in_the_notebook() -> None:
    if not displays.is_for_kernel:
        return
    widget, output = _core().Widget, sys.modules["ipywidgets"].Output
    close = widget.close

    @wraps(close)
    def close_there_too(self: Any) -> None:
        if self.comm is not None and (identity := self.model_id) in _drawn:
            _drawn.discard(identity)
            live.now(identity, partial(_tell, identity, "close", {}))
        close(self)

    def notify_change(self: Any, change: Any) -> None:
        if self.comm is not None and change["name"] in self.keys:
            self.send_state(change["name"])
        super(widget, self).notify_change(change)

    if sys.modules["ipywidgets"].__version__.startswith("7."):  # Its own sends nothing from a process without a kernel.
        widget.notify_change = notify_change
    widget.close, widget.send_state, widget.send = close_there_too, _send_state, _send_custom
    output.__enter__, output.__exit__, output.append_display_data = _enter_output, _exit_output, _append_display
    displays.announce_widget = _announce


def _announce(identity: str) -> None:
    """Have the notebook draw a widget of the job's, if it does not yet."""
    if identity not in _drawn and (widget := open_widgets().get(identity)):
        _drawn.add(identity)
        _tell(identity, "open", widget.get_state())


def _send_state(widget: Any, key: Any = None) -> None:
    if widget.comm is not None and widget.model_id in _drawn:
        keys = widget.keys if key is None else [key] if isinstance(key, str) else key
        _changed.setdefault(widget.model_id, set()).update(keys)
        live.soon(widget.model_id, partial(_send_changes, widget, widget.model_id))


def _send_changes(widget: Any, identity: str) -> None:
    if keys := _changed.pop(identity, None):
        _tell(identity, "update", widget.get_state(list(keys)))


def _send_custom(widget: Any, content: Any, buffers: Any = None) -> None:
    if widget.comm is not None and widget.model_id in _drawn:
        live.now(widget.model_id, partial(_send_changes, widget, widget.model_id))
        _tell(widget.model_id, "custom", {"content": content, "buffers": list(map(bytes, buffers or ()))})


def _tell(identity: str, action: str, state: dict[str, Any]) -> None:
    state, paths, buffers = _core()._remove_buffers(state)
    text = json.dumps(state, default=_as_plain)
    for other in _REFERENCE.findall(text):
        _announce(other)
    encoded = [base64.b64encode(each).decode() for each in buffers]
    record = {"kind": "widget", "id": identity, "action": action, "state": json.loads(text)}
    displays.tell_if_it_fits(record | {"paths": paths, "buffers": encoded}, "a widget")


def _as_plain(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else str(value)


# `with output:`, for which a notebook relies on its front end


def _enter_output(output: Any) -> None:
    stack = ExitStack()
    vars(_captures).setdefault("stacks", []).append(stack)
    stack.enter_context(displays.redirected(partial(_capture, output)))
    if threading.current_thread() is threading.main_thread():  # The streams are all threads'.
        for name, redirect in (("stdout", redirect_stdout), ("stderr", redirect_stderr)):
            write = partial(_capture_text, output, name)
            stream: Any = SimpleNamespace(write=write, flush=lambda: None, isatty=lambda: False, encoding="utf-8")
            stack.enter_context(redirect(stream))


def _exit_output(output: Any, cls: Any, error: Any, steps: Any) -> bool:
    """As in a notebook, an exception is shown in the widget and goes no further."""
    _captures.stacks.pop().close()
    if isinstance(error, Exception):
        _capture_text(output, "stderr", "".join(traceback.format_exception(cls, error, steps)))
    return isinstance(error, Exception)


def _append_display(output: Any, value: Any) -> None:
    with output:
        displays.display(value)


def _capture(output: Any, record: Message) -> None:
    if record["kind"] != "clear":
        _append(output, {"output_type": "display_data", "data": record["data"], "metadata": record["metadata"]})
    elif record["wait"]:
        vars(output)["_is_to_be_cleared"] = True
    else:
        output.outputs = ()


def _capture_text(output: Any, name: str, text: str) -> int:
    _append(output, {"output_type": "stream", "name": name, "text": text})
    return len(text)


def _append(output: Any, item: Message) -> None:
    earlier = () if vars(output).pop("_is_to_be_cleared", False) else output.outputs
    if earlier and "name" in item and earlier[-1].get("name") == item["name"]:
        earlier, item = earlier[:-1], item | {"text": earlier[-1]["text"] + item["text"]}
    output.outputs = (*earlier, item)


# Travelling


def _reduce_widget(widget: Any, out: Outbound) -> Reduction:
    """A notebook's callbacks stay there, and hear of the job's changes. Those made in a job join them."""
    traits = {name: getattr(widget, name) for name in widget.keys} | widget._trait_values
    parts = [
        {name: value for name, value in part.items() if name not in _OF_ONE_PROCESS} for part in (traits, vars(widget))
    ]
    dispatchers = [name for part in parts for name, value in part.items() if type(value) is _core().CallbackDispatcher]
    callbacks = {name: list(getattr(widget, name).callbacks) if out.is_reply else [] for name in dispatchers}
    traits, attributes = ({name: part[name] for name in sorted(part.keys() - callbacks.keys())} for part in parts)
    observers = [
        (handler, name, kind)
        for name, by_kind in widget._trait_notifiers.items()
        for kind, handlers in by_kind.items()
        for handler in handlers
        if out.is_reply and not isinstance(handler, sys.modules["traitlets"].EventHandler)
    ]
    state = (traits, attributes, callbacks, observers)
    return rebuild_widget, (type(widget), widget.comm and widget.model_id), state, None, None, restore_widget


def rebuild_widget(cls: Any, identity: str | None) -> Any:
    """Return the widget with that id. One that this process already has keeps its state."""
    if isinstance(existing := open_widgets().get(identity or ""), cls):
        vars(existing)[_IS_SPARED] = True
        return existing
    widget = cls.__new__(cls)
    widget._model_id = identity
    return widget


def restore_widget(widget: Any, state: Any) -> None:
    """Set a widget's state without its validators, which need the values in an order that only the class knows."""
    if vars(widget).pop(_IS_SPARED, False):
        return
    traits, attributes, callbacks, observers = state
    widget._trait_values.update(traits)
    vars(widget).update(attributes)
    for name, functions in callbacks.items():
        if getattr(widget, name, None) is None:
            setattr(widget, name, _core().CallbackDispatcher())
        for function in functions:
            getattr(widget, name).register_callback(function)
    for handler, name, kind in observers:
        widget.observe(handler, name, kind)
    if widget.comm is None and widget._model_id:
        _connect(widget)
    elif not link.in_job():
        widget.send_state()


def _connect(widget: Any) -> None:
    if stand_in := open_widgets().get(widget._model_id):  # It has drawn the widget while the job ran.
        widget.comm, stand_in.comm = stand_in.comm, None
        return
    widget.open()
    if link.in_job() and link.rank == 0:
        _drawn.add(widget.model_id)


LIBRARY = Library(reducers={"ipywidgets.Widget": _reduce_widget}, in_job=_draw_in_the_notebook)
