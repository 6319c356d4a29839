"""tqdm's notebook bars. In a job each is a line of the log, which the notebook draws, so it needs no ipywidgets."""

import os
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any
from weakref import proxy

from ..imports import loaded, when_imported
from ..rank import displays, link, live
from ..variables.reducing import Outbound, Reduction
from . import Library
from .ipywidgets import open_widgets

_OF_ONE_PROCESS = {"fp", "sp", "disp", "container", "displayed", "gui", "pos", "ncols", "nrows", "dynamic_ncols"}
_NEVER_S = 1e9


class JobBar:
    """A mix-in that draws a bar through the job's log. It goes ahead of `tqdm` among a class's bases."""

    def __init__(self: Any, *arguments: Any, display: bool = True, **options: Any) -> None:
        self.bar_id, self.bar_style, self.displayed = os.urandom(16).hex(), "", False
        super().__init__(*arguments, **options | {"gui": True, "disable": bool(options.get("disable"))})
        if not self.disable and self.delay <= 0:
            self.display()

    def display(self: Any, msg: Any = None, pos: Any = None) -> None:
        (live.soon if self.displayed else live.now)(self.bar_id, partial(_send, self))
        self.displayed = True

    def clear(self, *arguments: Any, **options: Any) -> None:
        """Do nothing, as a widget is not in the way of printed lines."""

    def close(self: Any) -> None:
        if getattr(self, "disable", True):
            return
        super().close()  # type: ignore[misc]
        is_short = self.total and self.n < self.total
        self.bar_style = "danger" if is_short else "success" if self.leave else "closed"
        if self.displayed:
            live.now(self.bar_id, partial(_send, self))


def _send(bar: Any) -> None:
    facts = bar.format_dict | {"ncols": None, "colour": None}
    layout = (facts["bar_format"] or "{l_bar}<bar/>{r_bar}").replace("{bar}", "<bar/>")
    left, mark, right = bar.format_meter(**facts | {"bar_format": layout}).partition("<bar/>")
    left, right = (left.removesuffix("|"), right.removeprefix("|")) if mark else ("", left)
    shown = {"id": bar.bar_id, "left": left, "right": right, "style": bar.bar_style, "colour": bar.colour}
    shown |= {"n": float(bar.n), "total": float(bar.total or 0)}
    text = f"\r{bar.format_meter(**facts)}" + ("\n" if bar.bar_style in ("danger", "success") else "")
    link.tell({"kind": "output", "stream": "stderr", "text": text, "bar": shown})


def _replace_bars() -> None:
    text_bar = sys.modules["tqdm.std"].tqdm

    def replace(name: str, base: type, module: Any) -> None:
        # It has the name of the class in the notebook, for which it stands in a pickle.
        is_drawn = displays.is_for_kernel
        bar = type(name, (JobBar, base), {"__module__": module.__name__}) if is_drawn else base
        vars(module).update({name: bar, "tqdm": bar})

    when_imported("tqdm.notebook", partial(replace, "tqdm_notebook", text_bar))
    when_imported("tqdm.auto", lambda module: replace("tqdm", module.asyncio_tqdm, module))


def _reduce_bar(bar: Any, out: Outbound) -> Reduction | None:
    if not issubclass(type(bar), (JobBar, loaded("tqdm.notebook.tqdm_notebook"))):
        return None
    state = {name: value for name, value in vars(bar).items() if name not in _OF_ONE_PROCESS}
    if bar.disable and isinstance(state.get("iterable"), Iterator):
        # It is used up, and seldom pickles.
        state = {name: None if name.startswith("iterable") else value for name, value in state.items()}
    comm = getattr(getattr(bar, "container", None), "comm", None)
    identity = state.pop("bar_id", None) or (comm and comm.comm_id)
    return rebuild_bar, (type(bar), identity), state, None, None, restore_bar


def rebuild_bar(cls: Any, identity: str | None) -> Any:
    """Make a bar that draws on the widget with that id, and shows nothing new."""
    bar = cls.__new__(cls)
    next(base for base in cls.__mro__ if base.__module__.startswith("tqdm.")).__init__(bar, delay=_NEVER_S)
    widgets = open_widgets() if "ipywidgets" in sys.modules else {}
    if isinstance(bar, JobBar):
        vars(bar).update(bar_id=identity or vars(bar)["bar_id"], displayed=bool(identity))
    elif hasattr(bar, "container") and identity in widgets:
        bar.container.close()
        bar.container, bar.displayed = widgets[identity], True
        vars(bar.container).setdefault("pbar", proxy(bar))
    return bar


def restore_bar(bar: Any, state: dict[str, Any]) -> None:
    vars(bar).update(state)


LIBRARY = Library(reducers={"tqdm.std.tqdm": _reduce_bar}, in_job=_replace_bars)
