"""Polars. Checked with 2.2.

A plan pickles the Python functions in it by itself, with copies of their globals. We take them out of it instead, so
that they travel as any other function does. It also holds the paths that it scans, in MessagePack. Polars has no
call that lists or changes those, so we find them in its bytes.
"""

import os
import pickle
import re
import threading
from collections.abc import Iterator
from typing import Any

from ..variables import paths, scans
from ..variables.reducers import PROTOCOL
from ..variables.reducing import Outbound, Reduction
from . import Library, Setting

_KEY = re.compile(rb"function-[0-9a-f]{32}")
_SOURCES = re.compile(rb"\xa7sources\x81\xa5Paths(?:[\x90-\x9f]|\xdc..|\xdd....)", re.DOTALL)
"""The beginning of a scan's list of paths."""
_PATH = re.compile(rb"\x81\xa5inner([\xa0-\xbf]|\xd9.|\xda..)", re.DOTALL)
"""The beginning of one path in that list, with the header that gives its length."""
_functions: dict[str, Any] = {}
"""The plans' functions by key. They are kept for good, as polars loads some only when it calls them."""
_keys: dict[int, str] = {}


class _Key(str):
    def __reduce__(self) -> Reduction:
        return rebuild_function, (str(self),)


def rebuild_function(key: str) -> Any:
    return _functions[key]


def _enter(key: str, function: Any) -> None:
    if _functions.setdefault(key, function) is function:
        _keys[id(function)] = key


def _reduce_plan(plan: Any, out: Outbound) -> Reduction:
    dumps, thread = pickle.dumps, threading.get_ident()

    def take_out(obj: Any, *arguments: Any, **options: Any) -> bytes:
        if threading.get_ident() != thread:
            return dumps(obj, *arguments, **options)
        if id(obj) not in _keys:
            _enter(f"function-{os.urandom(16).hex()}", obj)
        return dumps(_Key(_keys[id(obj)]))

    pickle.dumps = take_out
    try:
        reduction: Reduction = plan.__reduce_ex__(PROTOCOL)
    finally:
        pickle.dumps = dumps
    keys = dict.fromkeys(key.decode() for key in _KEY.findall(reduction[2])) if _functions else {}
    functions = tuple((key, _functions[key]) for key in keys if key in _functions)
    sources = tuple((start, end, scans.pack(path, out)) for start, end, path in _paths_in(reduction[2]))
    for folder in {os.path.dirname(place) for _, _, (_, place) in sources}:
        if "=" in folder and not out.is_reply:  # The names of Hive's folders are data, so a file must stay in them.
            paths.stands_on(out, folder)
    return (rebuild_plan, (*reduction[:3], functions, sources)) if functions or sources else reduction


def _paths_in(state: bytes) -> Iterator[tuple[int, int, str]]:
    """Find the local paths that a plan scans. Each comes with where its header starts and where its text ends."""
    for sources in _SOURCES.finditer(state):
        end = sources.end()
        while found := _PATH.match(state, end):
            header = found[1]
            end = found.end() + (int.from_bytes(header[1:], "big") if header[1:] else header[0] - 0xA0)
            if "://" not in (path := os.fsdecode(state[found.end() : end])):
                yield found.start(1), end, path


def rebuild_plan(
    make: Any,
    arguments: tuple[Any, ...],
    state: bytes,
    functions: tuple[tuple[str, Any], ...],
    sources: tuple[tuple[int, int, scans.Source], ...] = (),
) -> Any:
    for key, function in functions:
        _enter(key, function)
    pieces, done = [], 0
    for start, end, source in sources:
        path = os.fsencode(scans.unpack(source))
        pieces += [state[done:start], b"\xda", len(path).to_bytes(2, "big"), path]
        done = end
    (plan := make(*arguments)).__setstate__(b"".join([*pieces, state[done:]]))
    return plan


LIBRARY = Library(
    settings={
        "polars.Config": Setting(
            "polars", lambda m: m.Config.save(), lambda m, text: m.Config.load(text), only_after="Config"
        )
    },
    reducers={"polars.LazyFrame": _reduce_plan, "polars.Expr": _reduce_plan},
)
