"""The standard library: the interpreter's settings, the global generator, logging, warnings and argparse."""

import os
import sys
import warnings
from functools import partial
from typing import Any

from ..imports import when_imported
from ..variables.reducers import has_plain_state
from ..variables.reducing import Outbound, Reduction
from . import Library, Setting, environment, logs, unlisted

_OF_A_DIALECT = (
    *("delimiter", "doublequote", "escapechar", "lineterminator"),
    *("quotechar", "quoting", "skipinitialspace", "strict"),
)


def _read_filters(module: Any) -> list[tuple[Any, ...]]:
    return [
        (
            action,
            getattr(text, "pattern", text) or "",
            kind.__module__,
            kind.__name__,
            getattr(where, "pattern", where) or "",
        )
        for action, text, kind, where, _ in module.filters
    ]


def _write_filters(module: Any, filters: list[tuple[Any, ...]]) -> None:
    def add(action: Any, text: str, kind: str, where: str, home: Any) -> None:
        if hasattr(home, kind):
            warnings.filterwarnings(action, text, getattr(home, kind), where)

    for action, text, home, kind, where in reversed(filters):
        when_imported(home, partial(add, action, text, kind, where))


def _read_arguments(module: Any) -> list[str] | None:
    """Read `sys.argv`, or return None if it is a kernel's own, which is about its connection."""
    is_kernels = any("ipykernel" in word or "colab_kernel_launcher" in word for word in sys.argv[:1])
    return None if is_kernels and "-f" in sys.argv else list(sys.argv)


def _write_arguments(module: Any, arguments: list[str] | None) -> None:
    if arguments is not None:
        sys.argv[:] = arguments


def _read_environment(module: Any) -> dict[str, str]:
    return {name: value for name, value in environment().items() if value is not None}


def _write_environment(module: Any, variables: dict[str, str]) -> None:
    for name, value in variables.items():
        os.environ.setdefault(name, value)


def _read_precision(decimal: Any) -> Any:
    """Copy the context without its flags, as nearly every operation changes those."""
    context = decimal.getcontext().copy()
    context.clear_flags()
    return context


def _write_precision(decimal: Any, context: Any) -> None:
    """The notebook may hold the current context in a variable, so that stays the same object."""
    for name in ("prec", "rounding", "Emin", "Emax", "capitals", "clamp", "traps"):
        setattr(decimal.getcontext(), name, getattr(context, name))


def _read_dialects(csv: Any) -> dict[str, dict[str, Any]]:
    return {name: {key: getattr(csv.get_dialect(name), key) for key in _OF_A_DIALECT} for name in csv.list_dialects()}


def _write_dialects(csv: Any, dialects: dict[str, dict[str, Any]]) -> None:
    for name, options in dialects.items():
        csv.register_dialect(name, **options)


def _reduce_argparse(obj: Any, out: Outbound) -> Reduction | None:
    if not has_plain_state(type(obj)):
        return None
    return object.__new__, (type(obj),), dict(vars(obj)), None, None, restore_argparse


def restore_argparse(obj: Any, attributes: dict[str, Any]) -> None:
    """argparse knows `SUPPRESS` by its identity, which a pickled text loses."""
    marker = sys.modules["argparse"].SUPPRESS
    vars(obj).update({name: marker if type(v) is str and v == marker else v for name, v in attributes.items()})


LIBRARY = Library(
    reducers={"argparse.Action": _reduce_argparse, "argparse._ActionsContainer": _reduce_argparse},
    settings={
        "the libraries' environment": Setting(
            "os", _read_environment, _write_environment, comes_back=False, is_early=True
        ),
        "the settings to watch": Setting(
            "sys",
            lambda _: list(map(tuple, unlisted.to_watch)),
            lambda _, uses: unlisted.watch(uses),
            comes_back=False,
            is_early=True,
        ),
        "sys.argv": Setting("sys", _read_arguments, _write_arguments, only_after="argv"),
        "the recursion limit": Setting(
            "sys", lambda m: m.getrecursionlimit(), lambda m, limit: m.setrecursionlimit(limit)
        ),
        "random": Setting("random", lambda m: m.getstate(), lambda m, state: m.setstate(state)),
        "decimal's context": Setting("decimal", _read_precision, _write_precision, only_after="context"),
        "csv's dialects": Setting("csv", _read_dialects, _write_dialects, only_after="_dialect"),
        "logging": logs.SETTING,
        "warnings": Setting("warnings", _read_filters, _write_filters, comes_back=False),
    },
    repeat=logs.append_line,
)
