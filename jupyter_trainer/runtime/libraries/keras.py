"""Keras 3.

Keras pickles a model by saving it, which makes copies of its layers, variables and optimizer. With JAX, torch or NumPy
under it they travel as the objects that they are instead, so a layer that two models share stays one.
"""

import sys
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

from ..imports import loaded
from ..rank import curves
from ..variables.reducers import restore_attributes
from ..variables.reducing import Outbound, Reduction
from ..variables.references import living
from . import Library, Setting

_REGISTRY = "keras.src.saving.object_registration"
"""The module that has the registered objects, as of Keras 3.16."""
_COMPILED = ("train_function", "test_function", "predict_function")


@dataclass(eq=False)
class _Later:
    """Arrives as what the function gives on the other side. Keras keeps tables by `id`, which differs there."""

    function: Any
    arguments: tuple[Any, ...]

    def __reduce__(self) -> Reduction:
        return self.function, self.arguments


def _is_made_of_python() -> bool:
    """TensorFlow's variables and tracking are not, so there a model travels as Keras saves it."""
    return bool(sys.modules["keras"].backend.backend() in ("jax", "torch", "numpy"))


def _as_attributes(obj: Any, changes: dict[str, Any]) -> Reduction | None:
    if not _is_made_of_python():
        return None
    return object.__new__, (type(obj),), vars(obj) | changes, None, None, restore_attributes


def _reduce_saveable(obj: Any, out: Outbound) -> Reduction | None:
    """A model makes its compiled steps again when it needs them."""
    if not _is_made_of_python():
        return _reduce_as_saved(obj) if isinstance(obj, loaded("keras.Model")) else None
    changes: dict[str, Any] = {name: None for name in _COMPILED if name in vars(obj)}
    if isinstance(obj, loaded("keras.src.ops.function.Function")) and "_nodes" in vars(obj):
        changes["_nodes"] = _node_keys(obj)
    if isinstance(obj, loaded("keras.src.optimizers.base_optimizer.BaseOptimizer")):
        changes |= _tables_of_variables(obj)
    return _as_attributes(obj, changes)


def _node_keys(function: Any) -> _Later:
    make_key = import_module("keras.src.ops.function").make_node_key
    nodes = ((each, index) for each in function._operations for index in range(len(each._inbound_nodes)))
    return _Later(set, ([_Later(make_key, node) for node in nodes if make_key(*node) in function._nodes],))


def _tables_of_variables(optimizer: Any) -> dict[str, Any]:
    """Return replacements for the optimizer's dicts and sets whose keys are the ids of variables."""
    tables = {
        name: table
        for name, table in vars(optimizer).items()
        if isinstance(table, (dict, set)) and table and all(type(key) is int for key in table)
    }
    variables = {id(each): each for each in vars(optimizer).get("_trainable_variables", ())}
    if any(key not in variables for table in tables.values() for key in table):
        variables |= {id(each): each for each in living(sys.modules["keras"].Variable)}
    changes = {}
    for name, table in tables.items():
        keys = [key for key in variables if key in table]
        if keys and isinstance(table, dict):
            changes[name] = _Later(dict, ([(_Later(id, (variables[key],)), table[key]) for key in keys],))
        elif keys:
            changes[name] = _Later(set, ([_Later(id, (variables[key],)) for key in keys],))
    return changes


def _reduce_tracker(tracker: Any, out: Outbound) -> Reduction | None:
    stores = {name: store for name, (_, store) in tracker.config.items()}
    ids = {name: _Later(set, ([_Later(id, (each,)) for each in store],)) for name, store in stores.items()}
    return _as_attributes(tracker, {"stored_ids": ids})


def _reduce_tracked(container: Any, out: Outbound) -> Reduction | None:
    """Pickle would fill it through its own methods, before it has the tracker that they need."""
    if not _is_made_of_python():
        return None
    base = _base_of(container)
    contents = list(container.items() if isinstance(container, dict) else container)
    return base.__new__, (type(container),), (dict(vars(container)), contents), None, None, restore_tracked


def _base_of(container: Any) -> Any:
    return next(cls for cls in type(container).__mro__ if not cls.__module__.startswith("keras"))


def restore_tracked(container: Any, state: tuple[dict[str, Any], list[Any]]) -> None:
    attributes, contents = state
    base = _base_of(container)
    vars(container).update(attributes)
    base.clear(container)
    if isinstance(container, dict):
        for key, value in contents:
            base.__setitem__(container, key, value)
    else:
        (base.extend if base is list else base.update)(container, contents)


def _read_state(keras: Any) -> dict[str, Any]:
    """Read the counts from which new layers get their names, and the seed of those that draw without their own."""
    state = import_module("keras.src.backend.common.global_state")
    generator = state.get_global_attribute("global_seed_generator")
    return {
        "names": dict(state.get_global_attribute("object_name_uids") or {}),
        "seed": generator and keras.ops.convert_to_numpy(generator.state).tolist(),
    }


def _write_state(keras: Any, values: dict[str, Any]) -> None:
    state = import_module("keras.src.backend.common.global_state")
    if values["seed"]:
        generator = import_module("keras.src.random.seed_generator").global_seed_generator()
        generator.state.assign(keras.ops.convert_to_tensor(values["seed"], dtype=generator.state.dtype))
    state.set_global_attribute("object_name_uids", defaultdict(int, values["names"]))


def _config(name: str) -> Setting:
    return Setting(
        "keras",
        lambda keras: getattr(keras.config, name)(),
        lambda keras, value: getattr(keras.config, f"set_{name}")(value),
    )


def _registrations(cls: type) -> list[Callable[[], object]]:
    """Keras saves and loads a registered class under its registered name."""
    registry = import_module(_REGISTRY)
    names = [name for name, each in registry.GLOBAL_CUSTOM_OBJECTS.items() if each is cls]
    return [partial(rebuild_registration, cls, names, registry.GLOBAL_CUSTOM_NAMES.get(cls))] if names else []


def rebuild_registration(cls: type, names: list[str], saved_as: str | None) -> None:
    registry = import_module(_REGISTRY)
    for name in names:
        registry.GLOBAL_CUSTOM_OBJECTS.setdefault(name, cls)
    if saved_as:
        registry.GLOBAL_CUSTOM_NAMES[cls] = saved_as


def _custom_objects() -> dict[str, Any]:
    """Give what the notebook has registered, which `load_model` may need although the cell does not name it."""
    table = f"{_REGISTRY.removeprefix('keras.')}.GLOBAL_CUSTOM_OBJECTS"
    return {f"{table}.{name}": each for name, each in _registered().items() if "." not in name}


def _registered() -> dict[str, Any]:
    objects = import_module(_REGISTRY).GLOBAL_CUSTOM_OBJECTS
    return {name: each for name, each in objects.items() if getattr(each, "__module__", "") == "__main__"}


def _reduce_as_saved(obj: Any) -> Reduction:
    """The saved format only names the notebook's classes, so those go ahead of it."""
    layers = obj._flatten_layers() if hasattr(obj, "_flatten_layers") else ()
    own = {type(each).__name__: type(each) for each in layers if type(each).__module__ == "__main__"}
    return rebuild_saved, (tuple((own | _registered()).items()), *obj.__reduce__())


def rebuild_saved(custom: tuple[tuple[str, Any], ...], load: Any, arguments: tuple[Any, ...]) -> Any:
    with import_module("keras").saving.custom_object_scope(dict(custom)), warnings.catch_warnings():
        # An optimizer that has yet to take a step has no state to load.
        warnings.filterwarnings("ignore", "Skipping variable loading for optimizer.*saved optimizer has [12] variables")
        return load(*arguments)


def _report_metrics() -> None:
    callbacks = sys.modules["keras"].callbacks.CallbackList
    curves.report_from(callbacks, "on_epoch_end", lambda _, epoch, logs=None: (epoch + 1, logs or {}))


LIBRARY = Library(
    in_job=_report_metrics,
    registrations=_registrations,
    values=_custom_objects,
    settings={
        **{f"keras.config.{name}": _config(name) for name in ("floatx", "epsilon", "image_data_format")},
        "Keras's dtype policy": Setting(
            "keras",
            lambda keras: keras.config.dtype_policy().name,
            lambda keras, name: keras.config.set_dtype_policy(name),
            only_after="_policy",
        ),
        "Keras's names and seed": Setting("keras", _read_state, _write_state),
    },
    environment=lambda: {"KERAS_BACKEND": sys.modules["keras"].backend.backend()},
    reducers={
        "keras.src.saving.keras_saveable.KerasSaveable": _reduce_saveable,
        "keras.src.utils.tracking.Tracker": _reduce_tracker,
        **{
            f"keras.src.utils.tracking.Tracked{kind}": _reduce_tracked
            for kind in ("List", "Dict", "OrderedDict", "Set")
        },
    },
)
