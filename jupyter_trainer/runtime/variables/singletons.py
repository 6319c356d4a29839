"""Handles objects that belong to a module or an imported class, and must stay the one that its code uses."""

import sys
from importlib import import_module
from typing import Any

from . import own_modules, placement
from .definitions import is_definition
from .ledger import Ledger
from .reducing import Outbound, Reduction

Anchor = tuple[str, str, int]
"""A module, the path of an attribute in it, and the number of the object that is there."""

_OF_MODULES = (
    *(("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator")),
    *(("matplotlib", "rcParams"), ("jax", "config")),
)


def reduce_global(obj: Any, out: Outbound | None = None) -> Reduction | None:
    """Reduce a module's own generator or options to the other side's. Their state travels by itself, as a setting.

    `from random import shuffle` holds such a generator, and `from matplotlib import rcParams` such options.
    """
    for module, name in _OF_MODULES:
        if getattr(sys.modules.get(module), name, None) is obj:
            return rebuild_global, (module, name)
    return None


def rebuild_global(module: str, name: str) -> Any:
    return getattr(import_module(module), name)


def shared_with_class(obj: Any) -> str | None:
    """Return the class attribute that all instances use as their `__dict__`, as accelerate's states do."""
    shared = (name for cls in type(obj).__mro__ for name, value in vars(cls).items() if value is obj.__dict__)
    return next(shared, None)


def restore_class_state(obj: Any, state: tuple[str, dict[str, Any]]) -> None:
    """Restore an input's shared state. A notebook that loads it again, for a `pull`, keeps what it has by now."""
    name, attributes = state
    is_kept = getattr(type(obj), name) and not placement.is_job()
    restore_changed_class_state(obj, (name, {} if is_kept else attributes))


def restore_changed_class_state(obj: Any, state: tuple[str, dict[str, Any]]) -> None:
    name, attributes = state
    shared = getattr(type(obj), name)
    shared.update(attributes)
    object.__setattr__(obj, "__dict__", shared)


def anchors(ledger: Ledger, root: str) -> list[Anchor]:
    """Find where the user's modules under `root` hold objects being sent, as after `from config import CFG`."""
    found = []
    for name, file in own_modules.imported().items():
        if not file.is_relative_to(root):
            continue
        members = dict(vars(sys.modules[name]))
        for cls in [each for each in members.values() if isinstance(each, type) and each.__module__ == name]:
            members |= {f"{cls.__name__}.{key}": value for key, value in vars(cls).items()} if type(cls) is type else {}
        for path, value in members.items():
            number = None if "__" in path or type(value) is tuple else ledger.number_of(value)
            if number is not None and not is_definition(value):
                found.append((name, path, number))
    return found


def fasten(found: list[Anchor], ledger: Ledger) -> None:
    """Have the job's own import of each module hold the object that has arrived."""
    own_modules.apply(
        {own_modules.variable_for(module, path): ledger.object_of(number) for module, path, number in found}
    )
