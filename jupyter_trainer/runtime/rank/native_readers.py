"""Gets the project's files for compiled code and other programs, which open them without Python's functions."""

import os
import pathlib
import re
import subprocess
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial, wraps
from glob import glob
from itertools import chain, islice
from types import ModuleType
from typing import Any

from ...errors import TrainerError
from ..folder import archives
from ..folder.listings import is_secret
from ..imports import when_imported
from ..variables import scans
from . import callers, file_questions, link, windows_paths
from .file_questions import ask_about, before, open_as
from .wrapping import Around, Call, wrap

_H5F_ACC_TRUNC = 2
_WORD = re.compile(r"""'([^']+)'|"([^"]+)"|([^\s=;&|<>()'"]+)""")
_BARE_LISTER = re.compile(r"(^|[;&|(]|-c )\s*(ls|find|du|tree)(\s+-\S+)*\s*($|[;&|>)])")
"""Without a path, these look at the working folder."""
_IN_SQL = re.compile(r"""read_\w+\(\s*'([^']+)'|'([^']*)'|"([^"]*)\"""")
_QUERIES = ("sql", "query", "from_query", "execute", "read_csv", "read_json", "read_parquet", "from_parquet")
_MOST_PARAMETERS = 1000
_warned_of: set[str] = set()
"""The folders that a command of this cell has looked at as a whole."""


def watch() -> None:
    for module, arounds in _COMPILED_READERS.items():
        when_imported(module, partial(wrap, arounds=windows_paths.over(arounds)))
    when_imported("duckdb", _watch_queries)
    wrap(os, {"system": _run_in_shell})
    subprocess.Popen.__init__ = _bringing_arguments(subprocess.Popen.__init__)  # type: ignore[method-assign]


def begin_cell() -> None:
    """A session's tables would miss the files that the notebook has added since its last cell."""
    _warned_of.clear()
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
    place, is_users = os.path.abspath(os.fsdecode(folder or "")), callers.is_users_call(True, (__package__,))
    _bring_words(words, place, takes_many=is_users)
    looks_at_all = words & {".", "./", "*", "./*", place} or _BARE_LISTER.search(" ".join(texts))
    if is_users and looks_at_all and "cd" not in words and place not in _warned_of:
        _warned_of.add(place)
        _warn_of_absent(place)


def _bring_words(words: Iterable[str], folder: str, *, takes_many: bool) -> None:
    """Get the files that they name; if it `takes_many`, also by a folder or a pattern."""
    here, files = os.path.join(os.getcwd(), ""), list[str]()
    for word in filter(str.isprintable, words):
        path = os.path.abspath(os.path.join(folder, word))
        if not word or not path.startswith(file_questions.root):
            continue
        if os.path.isfile(path):
            files.append(path)
        elif takes_many and any(map(str.isalnum, word)) and not here.startswith(os.path.join(path, "")):
            with suppress(OSError):  # Not every word can be a path.
                files += [each for each in scans.files_of(path) if not _is_secret(each)]
    _fetch(files)


def _is_secret(path: str) -> bool:
    return is_secret(path.removeprefix(file_questions.root))


def _warn_of_absent(top: str) -> None:
    """Tell of a command that looks at a whole working folder, which does not leave the notebook unasked."""
    pending = [top] if f"{top}/".startswith(file_questions.root) else []
    for folder in pending:
        absent = (f"{folder}/{name}" for name in ask_about("list", folder, None, True).get("entries") or ())
        if names := sorted(os.path.relpath(path) for path in absent if not _is_secret(path)):
            text = (
                f"A command that looks at the whole folder does not see {archives.listing(names)}, as the job has not "
                f"been sent that. Give --include {os.path.relpath(top)} or name what it needs in the command."
            )
            return link.tell({"kind": "note", "text": text, "is_warning": True})
        with suppress(OSError):  # The command cannot look there either.
            pending += [each.path for each in os.scandir(folder) if each.is_dir(follow_symlinks=False)]
    return None


def _watch_queries(duckdb: ModuleType) -> None:
    def as_method(original: Callable[..., Any]) -> Callable[..., Any]:
        return wraps(original)(lambda *arguments, **options: _query(Call(original, arguments, options)))

    wrap(duckdb, dict.fromkeys(_QUERIES, _query))
    for name in _QUERIES:
        if original := getattr(duckdb.DuckDBPyConnection, name, None):
            setattr(duckdb.DuckDBPyConnection, name, as_method(original))


def _query(call: Call) -> Any:
    """Get the files that DuckDB is told of: in a query's quotes, as its parameters, or as a reader's paths."""
    lists = (
        each.values() if type(each) is dict else each if type(each) in (list, tuple) else [each] for each in call.values
    )
    texts = [str(each) for each in islice(chain(*lists), _MOST_PARAMETERS) if isinstance(each, str | pathlib.PurePath)]
    quoted = [found for text in texts for found in _IN_SQL.findall(text)]
    # A value such as 'train' may be a folder's name by chance.
    others = (each for each in (*texts, *(one or two for _, one, two in quoted)) if not set("./*").isdisjoint(each))
    _bring_words({*others, *(read for read, *_ in quoted)}, os.getcwd(), takes_many=True)
    return call.run_from(sys._getframe(2))  # A query may name its caller's data frames.


def _open_duckdb(call: Call) -> Any:
    """It would make an empty database in the place of one that is absent."""
    if isinstance(call.path, str | pathlib.PurePath):
        _fetch([str(call.path), f"{call.path}.wal"])
    return call.run()


def _match_for_tensorflow(call: Call) -> Any:
    """The pattern may be a tensor, of one or of several. A checkpoint is found by its index, and needs its data."""
    given = sys.modules["tensorflow"].get_static_value(call.argument(0, "pattern"))
    for pattern in map(os.fsdecode, sys.modules["numpy"].ravel([] if given is None else given)):
        for each in {pattern, re.sub(r"\.index$", ".data-*", pattern)}:
            if os.path.abspath(each).startswith(file_questions.root):
                _fetch(path for path in glob(each) if os.path.isfile(path))
    return call.run()


def _list_for_tensorflow(call: Call) -> Any:
    absent = ask_about("list", call.path, None, True).get("entries") or ()
    return [*call.run(), *map(os.fsencode, absent)]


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
    "duckdb": {"connect": _open_duckdb},
    "cv2": dict.fromkeys(("imread", "imreadmulti", "VideoCapture"), _read_first),
    "h5py.h5f": {"open": _read_first, "is_hdf5": _read_first, "create": _create_hdf5},
    "safetensors": {"safe_open": _read_first},
    # Private, as its public functions have other names in each module. Checked with 2.22.
    "tensorflow.python.lib.io._pywrap_file_io": {
        **dict.fromkeys(("FileExists", "Stat", "BufferedInputStream", "CopyFile", "DeleteFile"), _read_first),
        "IsDirectory": partial(before, action="look"),
        "GetChildren": _list_for_tensorflow,
        "GetMatchingFiles": _match_for_tensorflow,
    },
    "tensorflow.python.ops.gen_io_ops": {"matching_files": _match_for_tensorflow},
    "polars": {
        **{f"read_{kind}": _read_table for kind in (*_SCANNED_BY_POLARS, "parquet_metadata", "parquet_schema")},
        **{f"scan_{kind}": partial(_read_table, is_lazy=True) for kind in _SCANNED_BY_POLARS},
    },
    "pyarrow.dataset": {"dataset": _read_table},
    "pyarrow.csv": dict.fromkeys(("read_csv", "open_csv"), _read_first),
}
"""Compiled code gets no hook. Without a file, it fails, or goes on without a word. These are given theirs first."""
