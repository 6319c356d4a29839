"""JAX."""

import inspect
from collections.abc import Callable
from enum import Enum
from functools import partial
from operator import methodcaller
from typing import Any

from ..variables import singletons
from . import Library, Setting
from .in_notebook import JAX_PREALLOCATES

_OPTIONS = (
    *("jax_enable_x64", "jax_default_matmul_precision", "jax_default_prng_impl", "jax_threefry_partitionable"),
    *("jax_numpy_rank_promotion", "jax_numpy_dtype_promotion", "jax_debug_nans", "jax_debug_infs", "jax_disable_jit"),
    *("jax_transfer_guard", "jax_num_cpu_devices"),
)
"""The options that change results. The others say where things are on one machine, or differ by release."""


def _read(jax: Any) -> dict[str, Any]:
    values = {name: jax.config.values[name] for name in _OPTIONS if name in jax.config.values}
    return {name: value.value if isinstance(value, Enum) else value for name, value in values.items()}


def _write(jax: Any, options: dict[str, Any]) -> None:
    now = _read(jax)
    for name in options.keys() & now.keys():
        if options[name] != now[name]:
            jax.config.update(name, options[name])


def _registrations(cls: type) -> list[Callable[[], object]]:
    from jax import tree_util
    from jax._src.tree_util import _registry

    if cls not in _registry:
        return []
    flatten, unflatten = _registry[cls]
    if getattr(flatten, "__qualname__", "").startswith("register_dataclass."):
        fields = inspect.getclosurevars(flatten).nonlocals
        data, meta = fields["data_fields"], fields["meta_fields"]
        dropped = [name for name in getattr(cls, "__dataclass_fields__", ()) if name not in (*data, *meta)]
        return [partial(rebuild_pytree, tree_util.register_dataclass, cls, data, meta, dropped)]
    with_keys = _flatten_with_keys(cls, flatten)
    return [partial(rebuild_pytree, tree_util.register_pytree_node, cls, flatten, unflatten, with_keys)]


def _flatten_with_keys(cls: type, flatten: Any) -> Any:
    """Return the function that names a node's children, if it can be found. JAX keeps it out of Python's reach."""
    if getattr(flatten, "__qualname__", "").startswith("register_pytree_with_keys."):
        return inspect.getclosurevars(flatten).nonlocals["flatten_with_keys"]
    return methodcaller("tree_flatten_with_keys") if hasattr(cls, "tree_flatten_with_keys") else None


def rebuild_pytree(register: Callable[..., object], cls: type, *details: Any) -> None:
    from jax._src.tree_util import _registry

    if cls not in _registry:  # A base class may have seen to it.
        register(cls, *details)


LIBRARY = Library(
    reducers={"jax._src.config.Config": singletons.reduce_global},
    settings={"jax.config": Setting("jax", _read, _write, is_early=True)},
    registrations=_registrations,
    environment=lambda: {JAX_PREALLOCATES: None},
)
