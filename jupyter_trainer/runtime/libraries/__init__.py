"""Describes each library that needs help: its settings, and how its awkward objects travel.

A library's file is loaded only once the library itself is imported, and ends in a `LIBRARY`. Stored jobs refer to
its `rebuild_*` functions by module and name.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..imports import loaded, when_imported

if TYPE_CHECKING:
    from ..variables.reducing import Reducer

FILES = {
    "random": "python",
    "duckdb": "duckdb",
    "numpy": "numpy",
    "numba": "numba",
    "pyarrow": "pyarrow",
    "polars": "polars",
    "pandas": "pandas",
    "matplotlib": "matplotlib",
    "sklearn": "sklearn",
    "tqdm": "tqdm",
    "ipywidgets": "ipywidgets",
    "rich": "rich",
    "torch": "pytorch.library",
    "triton": "triton",
    "bitsandbytes": "bitsandbytes",
    "cupy": "cupy",
    "datasets": "datasets",
    "accelerate": "accelerate",
    "transformers": "transformers",
    "lightning": "lightning",
    "pytorch_lightning": "lightning",
    "jax": "jax",
    "flax": "flax",
    "tensorflow": "tensorflow",
    "keras": "keras",
    "mlflow": "mlflow",
    "wandb": "wandb",
    "gymnasium": "gymnasium",
    "xgboost": "xgboost",
    "lightgbm": "lightgbm",
    "zarr": "zarr",
}
"""The file for each top-level module. A library comes after those that it builds on."""


@dataclass(frozen=True)
class Setting:
    """One piece of a library's state that a cell's results depend on. Both functions are given the `module`."""

    module: str
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]
    comes_back: bool = True
    """Whether the notebook takes it over when the cell has changed it."""
    is_early: bool = False
    """Whether the job's inputs load differently without it."""
    only_after: str = ""
    """The setting travels only once a cell has had this text. That suits one whose default depends on the machine."""
    difference: Callable[[Any, Any, Any], Any] | None = None
    """This is given the module and the values before and after the cell. Its result comes back for the latter."""


@dataclass(frozen=True)
class Arrival:
    """Where objects have just arrived: in a job, or back in its notebook."""

    is_job: bool
    has_several_ranks: bool
    """Whether the job has several ranks."""
    asks_for_gpus: bool = False


@dataclass(frozen=True, eq=False)
class Library:
    settings: Mapping[str, Setting] = field(default_factory=dict)
    """The library's settings by name. They are written in this order."""
    reducers: Mapping[str, Reducer] = field(default_factory=dict)
    """The reducers, by the "module.Class" of the objects that they take, subclasses included."""
    refills: Mapping[str, Callable[[Any, Any], None]] = field(default_factory=dict)
    """The functions by which an object takes over the contents of its changed copy, by "module.Class" too."""
    registrations: Callable[[type], list[Callable[[], object]]] | None = None
    """The calls that tell it on the other side what it has been told here of a class from the notebook."""
    early_hooks: tuple[str, ...] = ()
    """Each "module.Class" whose `__init_subclass__` would register a subclass wrongly while that is still empty."""
    values: Callable[[], dict[str, Any]] = dict
    """State that may hold the notebook's functions or classes, and so goes to a job as its variables do. Each is by its
    path in the module."""
    files: Callable[[], list[str]] = list
    """The paths that its settings stand on, for a remote job to be sent."""
    imports: Callable[[], list[str]] = list
    """The other modules that the library will need in a remote job."""
    patched: Callable[[], set[str]] = set
    """The other libraries that it has hooked into. A job that uses one of those imports this one too."""
    environment: Callable[[], dict[str, str | None]] = dict
    """The variables that a job must have before it imports the library. None for one that the job does not miss."""
    secrets: tuple[str, ...] = ()
    """The environment variables in which it finds its credentials."""
    secrets_matter_to: tuple[str, ...] = ()
    """The functions that need them, if not all do."""
    obstacle: Callable[[set[str]], str | None] = lambda texts: None
    """This is given the names and strings of a job's code, and says what the job would miss of the library's state."""
    unfit_for_ranks: Callable[[list[Any]], list[Any]] | None = None
    """This picks from the inputs' objects those with which each of several ranks would train alone."""
    advice_for_ranks: str = ""
    in_job: Callable[[], None] | None = None
    """This is called in every rank once the library is imported."""
    settle: Callable[[list[Any], Arrival], None] | None = None
    """This fits objects that have chosen a device or a number of processes to the place where they have arrived."""
    repeat: Callable[[Any], None] | None = None
    """This is called in the notebook with each order that the job has given to `relay.send`."""
    after_cell: Callable[[], list[str]] = list
    """This runs in rank 0 after each cell, in a session too. It says what the cell has left inside the library that the
    notebook now lacks, which is an error."""
    before_exit: Callable[[], None] | None = None
    """This is called in a rank that has saved its results, ahead of the exit handlers."""

    def reducers_for(self, cls: type) -> list[Reducer]:
        return [reducer for base, reducer in self.reducers.items() if issubclass(cls, loaded(base))]


@cache
def library(module: str) -> Library:
    found: Library = import_module(f"{__name__}.{FILES[module]}").LIBRARY
    return found


def imported() -> tuple[Library, ...]:
    """Return the libraries that this process has imported."""
    return tuple(dict.fromkeys(library(module) for module in FILES if sys.modules.get(module)))


def environment() -> dict[str, str | None]:
    """Return the environment variables that the imported libraries need in a job."""
    return {name: value for each in imported() for name, value in each.environment().items()}


def once_imported(action: Callable[[Library], None]) -> None:
    """Call `action` with each library, now or as soon as it is imported."""
    done: set[Library] = set()

    def act(top: str, module: Any) -> None:
        if library(top) not in done:
            done.add(library(top))
            action(library(top))

    for top in FILES:
        when_imported(top, partial(act, top))


def among(objects: Iterable[Any], cls: str) -> list[Any]:
    """Return the objects of the class "module.Class", if its module is imported."""
    wanted = loaded(cls)
    return [obj for obj in objects if issubclass(type(obj), wanted)] if wanted else []
