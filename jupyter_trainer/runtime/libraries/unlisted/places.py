"""Reads and writes the places where libraries keep their settings.

A place has a name that another process can find it by: "PIL.Image::MAX_IMAGE_PIXELS" is an attribute,
"nltk.data::path[:]" the contents of a list, and "csv::field_size_limit()" what a setter sets.
"""

from __future__ import annotations

import ast
import copy
import inspect
import operator
import pickle
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

MARK = "::"
CONTAINERS = (list, dict, set)
_SWITCH = re.compile(r"(?:en|dis)able(_.*)?")


def _read_umask(os: Any) -> int:
    os.umask(mask := os.umask(0o077))
    return int(mask)


_IRREGULAR: dict[str, tuple[Callable[..., Any], Callable[..., object]]] = {
    "csv.field_size_limit": (lambda m: m.field_size_limit(), lambda m, limit: m.field_size_limit(limit)),
    "os.umask": (_read_umask, lambda m, mask: m.umask(mask)),
    "locale.setlocale": (lambda m: m.setlocale(m.LC_ALL), lambda m, name: m.setlocale(m.LC_ALL, name)),
    **dict.fromkeys(
        ("multiprocessing.set_start_method", "torch.multiprocessing.set_start_method"),
        (lambda m: m.get_start_method(allow_none=True), lambda m, method: m.set_start_method(method, force=True)),
    ),
    "torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp": (
        lambda m: m.fp16_bf16_reduction_math_sdp_allowed(),
        lambda m, is_on: m.allow_fp16_bf16_reduction_math_sdp(is_on),
    ),
    "numpy.set_printoptions": (
        lambda m: m.get_printoptions()["formatter"],
        lambda m, formatter: m.set_printoptions(formatter=formatter),
    ),
    "torch.set_default_tensor_type": (lambda m: m.Tensor().type(), lambda m, name: m.set_default_tensor_type(name)),
    "jax.config.update": (lambda m, key: m.values[key], lambda m, key, value: m.update(key, value)),
}
"""The getter and the setter for each of these paths. Both are given what the path's last name belongs to."""


def is_irregular(path: str) -> bool:
    return path in _IRREGULAR


def split(path: str) -> tuple[str, str]:
    """Cut a path after the longest part that is an imported module. That part is empty if there is none."""
    module = path.partition("[")[0].rpartition(".")[0]
    while module and module not in sys.modules:
        module = module.rpartition(".")[0]
    return module, path[len(module) + 1 :]


def value_at(path: str) -> Any:
    """Follow a path from its module. Raises whatever the library does for a name that it lacks."""
    module, rest = split(path)
    return _evaluate(ast.parse(rest, mode="eval").body, sys.modules[module])


def _evaluate(node: ast.expr, module: Any) -> Any:
    if isinstance(node, ast.Name):
        return getattr(module, node.id)
    if isinstance(node, ast.Attribute):
        return getattr(_evaluate(node.value, module), node.attr)
    if isinstance(node, ast.Call):
        return _evaluate(node.func, module)()
    assert isinstance(node, ast.Subscript)
    return _evaluate(node.value, module)[ast.literal_eval(node.slice)]


def are_same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if type(one) is dict:
        return one.keys() == other.keys() and all(are_same(value, other[key]) for key, value in one.items())
    if type(one) in (list, tuple):
        return len(one) == len(other) and all(map(are_same, one, other))
    with suppress(Exception):  # Values that cannot be compared count as different.
        return bool(one == other) is True or pickle.dumps(one) == pickle.dumps(other)
    return False


class Place(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]


def _read_attribute(owner: Any, name: str) -> Any:
    # A class would answer with what a `staticmethod` or a `property` gives, and not with that itself.
    is_own = isinstance(owner, type) and name in vars(owner)
    return vars(owner)[name] if is_own else getattr(owner, name)


def _write_contents(container: Any, value: Any) -> None:
    if not are_same(container, value):
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(value)


def _read_by_getter(getter: Callable[[], Any]) -> Any:
    value = getter()
    return copy.copy(value) if isinstance(value, CONTAINERS) else value


def _write_by_setter(getter: Callable[[], Any], setter: Callable[..., object], value: Any) -> None:
    """A getter gives in one value what its setter may take as several, so each way is tried until it shows."""
    ways: list[Callable[[], object]] = [partial(setter, value)]
    if isinstance(value, dict):
        ways.insert(0, lambda: setter(**value))
    elif isinstance(value, tuple):
        ways.insert(0, lambda: setter(*value))
    for way in ways:
        if not are_same(getter(), value):
            with suppress(TypeError):  # The check below says so.
                way()
    if not are_same(getter(), value):
        raise ValueError("its setter does not take what its getter gives")


def place_named(name: str) -> Place:
    """Find a place. Raise `LookupError` for a setter without a getter, or the library's error for a name it lacks."""
    module, _, rest = name.partition(MARK)
    home, node = sys.modules[module], ast.parse(rest, mode="eval").body
    if isinstance(node, ast.Subscript):
        whole = _evaluate(node.value, home)
        if isinstance(node.slice, ast.Slice):
            return Place(partial(copy.copy, whole), partial(_write_contents, whole))
        key = ast.literal_eval(node.slice)
        return Place(partial(operator.getitem, whole, key), partial(operator.setitem, whole, key))
    last = node.func if isinstance(node, ast.Call) else node
    assert isinstance(last, (ast.Name, ast.Attribute))
    owner, word = (home, last.id) if isinstance(last, ast.Name) else (_evaluate(last.value, home), last.attr)
    if not isinstance(node, ast.Call):
        return Place(partial(_read_attribute, owner, word), partial(setattr, owner, word))
    keys = [ast.literal_eval(each) for each in node.args]
    if pair := _IRREGULAR.get(f"{module}.{ast.unparse(last)}"):
        getter, setter = partial(pair[0], owner, *keys), partial(pair[1], owner, *keys)
    else:
        getter, setter = partial(_getter_for(owner, word, keys), *keys), partial(_setter_for(owner, word), *keys)
    return Place(partial(_read_by_getter, getter), partial(_write_by_setter, getter, setter))


def _getter_for(owner: Any, setter: str, keys: list[str]) -> Any:
    what = re.sub(r"^(set|enable|disable|use)", "", setter)
    names = [setter.replace("set", "get", 1)] if setter.startswith(("set", "_set")) else []
    names += [f"is{what}_enabled", f"are{what}_enabled", f"{what[1:]}_enabled", f"get{what}_enabled", f"is{what}"]
    if re.fullmatch(r"set(_[a-z]+_|[A-Z][a-z]+[A-Z]).*", setter):  # A single word may be a verb.
        names.append(what[1:] if what[0] == "_" else what[0].lower() + what[1:])
    for getter in filter(callable, (getattr(owner, name, None) for name in names if what or name == "get")):
        with suppress(TypeError):  # It takes other arguments.
            with suppress(ValueError):  # It is compiled, and does not tell.
                inspect.signature(getter).bind(*keys)
            return getter
    raise LookupError(f"{setter} has no getter")


def _setter_for(owner: Any, name: str) -> Any:
    """`enable_x()` and `disable_x()` together are one setter."""
    switch = _SWITCH.fullmatch(name)
    on, off = (getattr(owner, f"{verb}{switch[1] or ''}", None) if switch else None for verb in ("enable", "disable"))
    return (lambda is_on: (on if is_on else off)()) if on and off else getattr(owner, name)
