"""The state of libraries that travels with a cell: random generators, and a few settings."""

import pickle
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from .imports import when_imported


class _Aspect(NamedTuple):
    module: str
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], Any]


def _read_torch_random(torch: Any) -> tuple[int, bytes]:
    return torch.initial_seed(), bytes(torch.get_rng_state().tolist())


def _write_torch_random(torch: Any, state: tuple[int, bytes]) -> None:
    seed, generator = state
    if seed != torch.initial_seed():
        torch.manual_seed(seed)  # Also seeds the GPUs.
    torch.set_rng_state(torch.tensor(list(generator), dtype=torch.uint8, device="cpu"))


def _read_matplotlib(matplotlib: Any) -> dict[str, Any]:
    # Asking for the backend would choose one.
    keys = [key for key in matplotlib.rcParams if not key.startswith(("backend", "interactive"))]
    return {
        key: matplotlib.rcParams[key]
        for key in keys
        if matplotlib.rcParams[key] != matplotlib.rcParamsDefault.get(key)
    }


def _write_matplotlib(matplotlib: Any, settings: dict[str, Any]) -> None:
    for key, value in settings.items():
        with suppress(KeyError, ValueError):  # Another release of matplotlib.
            matplotlib.rcParams[key] = value


def _read_logging(logging: Any) -> dict[str, Any]:
    """Levels, and the root's console handlers: what `basicConfig` and `setLevel` set up."""
    root = logging.getLogger()
    levels = {
        name: logger.level
        for name, logger in list(root.manager.loggerDict.items())
        if getattr(logger, "level", 0)
    }
    consoles = [
        (
            handler.stream is sys.stdout,
            handler.level,
            getattr(handler.formatter, "_fmt", None),
            getattr(handler.formatter, "datefmt", None),
        )
        for handler in root.handlers
        if type(handler) is logging.StreamHandler and handler.stream in (sys.stdout, sys.stderr)
    ]
    return {"levels": {"": root.level, **levels}, "consoles": consoles}


def _write_logging(logging: Any, state: dict[str, Any]) -> None:
    for name, level in state["levels"].items():
        logging.getLogger(name).setLevel(level)
    for is_stdout, level, layout, date_layout in state["consoles"]:
        handler = logging.StreamHandler(sys.stdout if is_stdout else sys.stderr)
        handler.setLevel(level)
        handler.setFormatter(logging.Formatter(layout, date_layout))
        logging.getLogger().addHandler(handler)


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


RANDOM = {
    "random": _Aspect("random", lambda m: m.getstate(), lambda m, state: m.setstate(state)),
    "numpy random": _Aspect(
        "numpy.random",
        lambda m: [part.tolist() if hasattr(part, "tolist") else part for part in m.get_state()],
        lambda m, state: m.set_state(tuple(state)),
    ),
    "torch random": _Aspect("torch", _read_torch_random, _write_torch_random),
}
_ALL = RANDOM | {
    "torch dtype": _Aspect(
        "torch", lambda m: m.get_default_dtype(), lambda m, dtype: m.set_default_dtype(dtype)
    ),
    "numpy printing": _Aspect(
        "numpy",
        lambda m: {
            key: value for key, value in m.get_printoptions().items() if isinstance(value, (int, str))
        },
        lambda m, options: m.set_printoptions(**options),
    ),
    "matplotlib": _Aspect("matplotlib", _read_matplotlib, _write_matplotlib),
    "logging": _Aspect("logging", _read_logging, _write_logging),
    "warnings": _Aspect("warnings", _read_filters, _write_filters),
}


def capture(*, random_only: bool = False) -> dict[str, bytes]:
    """The state of those libraries that are imported. Each is pickled apart, to be loaded only if needed."""
    aspects = RANDOM if random_only else _ALL
    return {
        name: pickle.dumps(aspect.read(sys.modules[aspect.module]), 5)
        for name, aspect in aspects.items()
        if sys.modules.get(aspect.module)
    }


def restore(states: dict[str, bytes]) -> None:
    def write(name: str, module: Any) -> None:
        try:
            _ALL[name].write(module, pickle.loads(states[name]))
        except Exception as error:
            warnings.warn(f"The notebook's state of {name} could not be carried over: {error}", stacklevel=1)

    for name in states:
        when_imported(_ALL[name].module, partial(write, name))
