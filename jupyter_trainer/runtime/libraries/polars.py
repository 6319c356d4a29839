"""Polars. Checked with 2.2.

A plan pickles the Python functions in it by itself, with copies of their globals. We take them out of it instead, so
that they travel as any other function does.
"""

import os
import pickle
import re
import threading
from typing import Any

from ..variables.reducers import PROTOCOL
from ..variables.reducing import Outbound, Reduction
from . import Library, Setting

_KEY = re.compile(rb"function-[0-9a-f]{32}")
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
    return (rebuild_plan, (*reduction[:3], functions)) if functions else reduction


def rebuild_plan(make: Any, arguments: tuple[Any, ...], state: bytes, functions: tuple[tuple[str, Any], ...]) -> Any:
    for key, function in functions:
        _enter(key, function)
    (plan := make(*arguments)).__setstate__(state)
    return plan


LIBRARY = Library(
    settings={
        "polars.Config": Setting(
            "polars", lambda m: m.Config.save(), lambda m, text: m.Config.load(text), only_after="Config"
        )
    },
    reducers={"polars.LazyFrame": _reduce_plan, "polars.Expr": _reduce_plan},
)
