"""Lets modules be imported by the names that they had in 0.1.0, which stored pickles use."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "runtime.shell": "runtime.rank.shell",  # The value of `lines = !ls`.
    "runtime.displays": "runtime.rank.displays",  # A job's `display` and `clear_output`.
    # A `Sweep` or a `Job` may be a cell's input, and has these in it.
    "client.sweep": "sweeps.sweep",
    "backends.pooled": "workers.pools",
    "backends.sessions": "workers.sessions",
}


class _Finder:
    """It comes last, so it is asked only about modules that do not exist."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        return ModuleSpec(name, self) if package == __package__ and inner in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        package, _, inner = module.__name__.partition(".")
        moved = sys.modules[module.__name__] = import_module(f"{package}.{_MOVED[inner]}")
        if inner == "backends.sessions":
            vars(moved).update(BesideSession=moved.SessionBackend, WithinSession=moved.SessionBackend)


def install() -> None:
    sys.meta_path.append(_Finder())
    status, state = (import_module(f"{__package__}.runtime.{name}") for name in ("status", "folder.state"))
    vars(status)["State"] = state.State  # The value of `Job.state()`.
