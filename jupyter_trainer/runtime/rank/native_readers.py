"""Gets the project's files for compiled code and other programs, which open them without Python's functions."""

import os
import pathlib
import re
import subprocess
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial, wraps
from typing import Any

from ...errors import TrainerError
from ..folder.listings import is_secret
from ..imports import when_imported
from ..variables import scans
from . import callers, file_questions, windows_paths
from .file_questions import ask_about, before, open_as
from .wrapping import Around, Call, wrap

_H5F_ACC_TRUNC = 2
_WORD = re.compile(r"""'([^']+)'|"([^"]+)"|([^\s=;&|<>()'"]+)""")


def watch() -> None:
    for module, arounds in _COMPILED_READERS.items():
        when_imported(module, partial(wrap, arounds=windows_paths.over(arounds)))
    wrap(os, {"system": _run_in_shell})
    subprocess.Popen.__init__ = _bringing_arguments(subprocess.Popen.__init__)  # type: ignore[method-assign]


def refresh_tables() -> None:
    """A session's tables would miss the files that the notebook has added since its last cell."""
    for source in list(scans.in_use):
        with suppress(TrainerError):  # The worker warns of it, and this cell may not need that table.
            _bring(source)


def _run_in_shell(call: Call) -> Any:
    _bring_named(call.argument(0, "command"), None)
    return call.run()


def _bringing_arguments(start: Callable[..., None]) -> Callable[..., None]:
    @wraps(start)
    def bring_and_start(self: Any, args: Any, *others: Any, **options: Any) -> None:
        self._child_created = False  # `__del__` reads this, also if a file cannot be had.
        _bring_named(args, options.get("cwd"))
        start(self, args, *others, **options)

    return bring_and_start


def _bring_named(command: Any, folder: Any) -> None:
    """Get the files that a command names. A library's, such as `git config`, may name a folder only by chance."""
    texts = [
        os.fsdecode(each)
        for each in (command if isinstance(command, list | tuple) else [command])
        if isinstance(each, str | bytes | os.PathLike)
    ]
    words = {*texts, *("".join(found) for text in texts for found in _WORD.findall(text))}
    is_users, here = callers.is_users_call(True, (__package__,)), os.path.join(os.getcwd(), "")
    for word in filter(str.isprintable, words):
        path = os.path.abspath(os.path.join(os.fsdecode(folder or ""), word))
        if not word or not path.startswith(file_questions.root):
            continue
        if os.path.isfile(path):
            _fetch([path])
        elif is_users and any(map(str.isalnum, word)) and not here.startswith(os.path.join(path, "")):
            with suppress(OSError):  # Not every word can be a path.
                _fetch(each for each in scans.files_of(path) if not is_secret(each.removeprefix(file_questions.root)))


def _fetch(paths: Iterable[str]) -> None:
    for path in paths:
        with suppress(OSError):  # The reader will say so in its own way.
            os.close(os.open(path, os.O_RDONLY))


def _create_hdf5(call: Call) -> Any:
    return open_as(call, may_create=True, truncates=call.argument(1, "flags", default=_H5F_ACC_TRUNC) == _H5F_ACC_TRUNC)


def _read_table(call: Call, *, is_lazy: bool = False) -> Any:
    for each in call.path if isinstance(call.path, list | tuple) else [call.path]:
        if isinstance(each, str | pathlib.PurePath) and each and "://" not in str(each):
            _bring(source := os.path.abspath(os.path.expanduser(each)))
            if is_lazy:
                scans.in_use.add(source)
    return call.run()


def _bring(source: str) -> None:
    """Get all the files of a table's source."""
    if not f"{source}/".startswith(file_questions.root):
        return
    if os.path.isdir(source):
        ask_about("move", source, None, True)
    else:
        _fetch(scans.files_of(source))


_read_first = partial(before, action="read")
_SCANNED_BY_POLARS = ("csv", "ipc", "lines", "ndjson", "parquet")
_COMPILED_READERS: dict[str, dict[str, Around]] = {
    "sqlite3": {"connect": _read_first},
    "cv2": dict.fromkeys(("imread", "imreadmulti", "VideoCapture"), _read_first),
    "h5py.h5f": {"open": _read_first, "is_hdf5": _read_first, "create": _create_hdf5},
    "safetensors": {"safe_open": _read_first},
    "polars": {
        **{f"read_{kind}": _read_table for kind in (*_SCANNED_BY_POLARS, "parquet_metadata", "parquet_schema")},
        **{f"scan_{kind}": partial(_read_table, is_lazy=True) for kind in _SCANNED_BY_POLARS},
    },
    "pyarrow.dataset": {"dataset": _read_table},
    "pyarrow.csv": dict.fromkeys(("read_csv", "open_csv"), _read_first),
}
"""Compiled code gets no hook. Without a file, it fails, or goes on without a word. These are given theirs first."""
