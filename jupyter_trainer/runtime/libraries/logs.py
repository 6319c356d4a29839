"""The standard library's logging: levels, and handlers for the console and for files."""

import logging
import os
import sys
from typing import Any, NamedTuple

from .. import system
from ..rank import link
from . import Setting, relay


class _Handler(NamedTuple):
    console: str | None
    file: str | None
    level: int
    layout: tuple[Any, ...]


class _NotebooksFile(logging.Handler):
    """Stands for a file handler whose file is on the notebook's machine."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.baseFilename = path

    def emit(self, record: logging.LogRecord) -> None:
        relay.send("random", (self.baseFilename, self.format(record)))


def append_line(order: tuple[str, str]) -> None:
    path, line = order
    with open(path, "a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(f"{line}\n")


def _describe(handler: Any) -> _Handler | None:
    console = {id(sys.stdout): "stdout", id(sys.stderr): "stderr"}.get(id(getattr(handler, "stream", None)))
    file = getattr(handler, "baseFilename", None)
    if not file and not (console and type(handler) is logging.StreamHandler):
        return None
    if file and getattr(handler, "stream", None) and not link.in_job():
        system.keep_appending(handler.stream)
    if file and link.is_remote and type(handler) is not _NotebooksFile:
        file = os.path.relpath(file)  # It comes back with the job's other files.
    style = {logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}
    formatter = handler.formatter or logging.Formatter()
    layout = (formatter._fmt, formatter.datefmt, style.get(type(formatter._style), "%"))
    return _Handler(console, file, handler.level, layout)


def _read(module: Any) -> dict[str, Any]:
    """Read all levels, and the handlers of the user's own loggers. A library sets up its own when it is imported."""
    root = logging.getLogger()
    loggers = {name: each for name, each in list(root.manager.loggerDict.items()) if isinstance(each, logging.Logger)}
    users = {
        name: each for name, each in loggers.items() if name == "__main__" or name.partition(".")[0] not in sys.modules
    }
    return {
        "levels": {name: each.level for name, each in {"": root, **loggers}.items() if each.level or not name},
        "handlers": {
            name: (each.propagate, handlers)
            for name, each in {"": root, **users}.items()
            if (handlers := [tuple(found) for found in map(_describe, each.handlers) if found])
        },
    }


def _write(module: Any, state: dict[str, Any]) -> None:
    for name, level in state["levels"].items():
        logging.getLogger(name).setLevel(level)
    for name, (propagates, handlers) in state["handlers"].items():
        logging.getLogger(name).propagate = propagates
        for fields in handlers:
            logging.getLogger(name).addHandler(_make(_Handler(*fields)))


def _make(described: _Handler) -> logging.Handler:
    handler: logging.Handler
    if described.file is None:
        handler = logging.StreamHandler(getattr(sys, str(described.console)))
    elif link.is_remote:
        handler = _NotebooksFile(described.file)
    else:
        handler = logging.FileHandler(described.file, encoding="utf-8", delay=True)
    handler.setLevel(described.level)
    handler.setFormatter(logging.Formatter(*described.layout))
    return handler


def _additions(module: Any, before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """Return the levels that the cell has changed, and the handlers that it has added."""
    handlers = {}
    for name, (propagates, now) in after["handlers"].items():
        _, earlier = before["handlers"].get(name, (True, []))
        known = {(each[0], each[1] and os.path.basename(each[1])) for each in earlier}
        if new := [each for each in now if (each[0], each[1] and os.path.basename(each[1])) not in known]:
            handlers[name] = (propagates, new)
    levels = {name: level for name, level in after["levels"].items() if before["levels"].get(name) != level}
    return {"levels": levels, "handlers": handlers}


SETTING = Setting("logging", _read, _write, difference=_additions)
