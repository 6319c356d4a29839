"""Describes a change to one object, and makes it to the live original."""

import array
from collections import deque
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from types import BuiltinFunctionType
from typing import Any

from .. import libraries
from ..imports import loaded
from . import tensors
from .plain_data import MANY
from .reducers import HEAP_TYPE, set_attribute
from .references import attributes

_CONTAINERS = (list, dict, set, deque, bytearray, array.array)


class Unsent:
    """Stands for a dict's value that could not travel: the original keeps what it has under that key."""


@dataclass
class Patch:
    """The new state of `target`. Fields that are None or empty are left alone."""

    target: Any
    recipe: tuple[Any, tuple[Any, ...]] | None = None
    cls: type | None = None
    items: list[Any] | None = None
    pairs: list[tuple[Any, Any]] | None = None
    attributes: dict[str, Any] = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)
    state: Any = None
    setter: Any = None

    def steps(self) -> list["Patch"]:
        """A tensor gets its new data ahead of its state, as its `.grad` must by then match it in type and device."""
        if self.recipe and self.state is not None and isinstance(self.target, loaded("torch.Tensor")):
            return [Patch(self.target, self.recipe, self.cls), replace(self, recipe=None, cls=None)]
        return [self]

    @property
    def phase(self) -> int:
        """Attributes go first, as hashes read them; `__setstate__` last, as it may read anything."""
        return 2 if self.state is not None else 1 if self.recipe or self.items or self.pairs else 0

    def apply(self) -> None:
        """Make the change. If that fails, the target has its earlier class and attributes."""
        target = self.target
        has_attributes = not isinstance(target, type) and type(target) not in (list, set, dict)
        cls, before = type(target), attributes(target) if has_attributes else None
        try:
            self._change(target)
        except Exception:
            if before is not None:
                Patch(
                    target,
                    cls=None if type(target) is cls else cls,
                    attributes=before,
                    removed=[name for name in attributes(target) if name not in before],
                )._change(target)
            raise

    def _change(self, target: Any) -> None:
        if self.cls:
            object.__setattr__(target, "__class__", self.cls)
        if self.recipe:
            make, arguments = self.recipe
            _refill(target, make(*arguments))
        if self.items is not None:
            _set_items(target, self.items)
        if self.pairs is not None:
            pairs = [(k, target[k] if v is Unsent else v) for k, v in self.pairs if v is not Unsent or k in target]
            _set_pairs(target, pairs)
        for name in self.removed:
            if isinstance(target, type):
                if name in vars(target):
                    type.__delattr__(target, name)
            elif name in attributes(target) or name == "cell_contents":
                object.__delattr__(target, name)
        for name, value in self.attributes.items():
            set_attribute(target, name, value)
        if self.state is not None:
            (self.setter or type(target).__setstate__)(target, self.state)


def in_brief(patches: list[Patch]) -> Any:
    """Wrap patches in an object that loads as their list. Those of built-in containers pickle faster that way.

    Without it, the results of a cell that changes 500,000 dicts take five times as long to come back.
    """
    return _Brief(patches) if len(patches) >= MANY else patches


@dataclass
class _Brief:
    patches: list[Patch]

    def __reduce__(self) -> tuple[Any, ...]:
        targets, lengths, contents, others = [], [], [], {}
        for index, patch in enumerate(self.patches):
            if type(patch.target) in (list, set, dict):
                members = patch.items if patch.pairs is None else [*chain.from_iterable(patch.pairs)]
                assert members is not None
                targets.append(patch.target)
                lengths.append(len(members))
                contents += members
            else:
                others[index] = patch
        return rebuild_patches, (targets, lengths, contents, others)


def rebuild_patches(targets: list[Any], lengths: list[int], contents: list[Any], others: dict[int, Patch]) -> Any:
    plain, members = zip(targets, lengths, strict=True), iter(contents)

    def next_plain() -> Patch:
        target, length = next(plain)
        own = list(islice(members, length))
        if type(target) is dict:
            return Patch(target, pairs=list(zip(own[::2], own[1::2], strict=True)))
        return Patch(target, items=own)

    return [others.get(index) or next_plain() for index in range(len(targets) + len(others))]


def in_order(patches: list[Patch]) -> list[Patch]:
    """Order the steps of those changes. An object was numbered before what it holds, so inner ones come first."""
    return sorted((step for patch in reversed(patches) for step in patch.steps()), key=lambda step: step.phase)


def is_written_in_python(cls: type) -> bool:
    """Tell whether all that such an object holds is in its attributes."""
    return all(
        base.__flags__ & HEAP_TYPE and not isinstance(vars(base).get("__new__"), BuiltinFunctionType)
        for base in cls.__mro__[:-1]
    )


def can_refill(obj: Any) -> bool:
    """Tell whether `obj` can take over the contents of a newly made copy."""
    if isinstance(obj, loaded("torch.Tensor")):
        return tensors.is_ordinary(obj)
    if type(obj) is loaded("numpy.ndarray"):
        return bool(obj.dtype.hasobject)
    return isinstance(obj, _CONTAINERS) or is_written_in_python(type(obj))


def can_set_state(obj: Any) -> bool:
    """An array's `__setstate__` frees memory that its views use. pybind11 ignores a second call."""
    is_bound_from_cpp = type(type(obj)).__name__.startswith(("pybind11", "nb_"))
    return not is_bound_from_cpp and not isinstance(obj, loaded("numpy.ndarray"))


def _refill(target: Any, changed: Any) -> None:
    for library in libraries.imported():
        for cls, refill in library.refills.items():
            if isinstance(target, loaded(cls)):
                refill(target, changed)
                return
    if isinstance(target, loaded("torch.Tensor")):
        tensors.refill_tensor(target, changed)
    elif type(target) is loaded("numpy.ndarray"):
        target[...] = changed
    elif isinstance(target, dict):
        _set_pairs(target, list(_dict_methods(changed).items(changed)))
    elif isinstance(target, _CONTAINERS):
        _set_items(target, list(changed))
    for name, value in attributes(changed).items():
        set_attribute(target, name, value)


def _set_items(target: Any, items: list[Any]) -> None:
    if isinstance(target, list):
        list.__setitem__(target, slice(None), items)
    elif isinstance(target, set):
        set.clear(target)
        set.update(target, items)
    elif isinstance(target, (bytearray, array.array)):
        del target[:]
        target.extend(items)
    else:
        target.clear()
        target.extend(items)


def _set_pairs(target: Any, pairs: list[tuple[Any, Any]]) -> None:
    methods = dict if type(target) is dict else _dict_methods(target)
    methods.clear(target)
    for key, value in pairs:
        methods.__setitem__(target, key, value)


def _dict_methods(target: Any) -> Any:
    """Return the methods of the built-in base. A subclass's own have already run in the job."""
    base = next((cls for cls in type(target).__mro__ if not cls.__flags__ & HEAP_TYPE), object)
    return base if issubclass(base, dict) else type(target)
