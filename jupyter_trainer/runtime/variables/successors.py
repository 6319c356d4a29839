"""Puts an object that has travelled anew wherever its earlier self is, also in values that did not travel.

An object travels anew if it cannot be changed in place, or if it turns out to be a view of a larger array that is sent.
"""

from collections import deque
from types import CellType
from typing import Any

from ..imports import loaded
from . import arrays, tensors
from .reducers import set_attribute
from .references import Walker, attributes

SUCCESSORS = "#successors"
"""The part that has each such object, by the number under which the other side has its earlier self."""


def put_in_place(pairs: list[tuple[Any, Any]], variables: dict[str, Any], namespace: dict[str, Any]) -> list[str]:
    """Replace the first of each pair by the second, in and among the `variables`. Returns where that fails."""
    walker, successors = Walker(namespace, into_classes=True), {id(old): new for old, new in pairs}
    objects = [obj for obj, parent in walker.walk(list(variables.values()), skip=successors) if parent is not None]
    successors |= _of_views(objects, pairs)
    tuples = [obj for obj in objects if type(obj) is tuple]
    while outdated := [each for each in tuples if id(each) not in successors and _holds(each, successors, walker)]:
        successors |= {id(each): None for each in outdated}
    for holder in objects:
        if id(holder) not in successors and _holds(holder, successors, walker):
            _replace_in(holder, successors)
    variables |= {name: _successor(value, successors) for name, value in variables.items() if id(value) in successors}
    own = {name: value for name, value in variables.items() if not name.startswith("_") and name != "Out"}
    stale = {name: own[name] for name in walker.reaching(own.items(), {id(old) for old, _ in pairs})}
    return [path for old, _ in pairs if stale and (path := walker.locate(stale, old))][:5]


def _holds(holder: Any, successors: dict[int, Any], walker: Walker) -> bool:
    return not successors.keys().isdisjoint(map(id, walker.children(holder)))


def _successor(obj: Any, successors: dict[int, Any]) -> Any:
    """A tuple cannot be changed either, so one that holds a replaced object gets a successor of its own."""
    if id(obj) in successors and successors[id(obj)] is None:
        successors[id(obj)] = tuple(_successor(member, successors) for member in obj)
    return successors.get(id(obj), obj)


def _replace_in(holder: Any, successors: dict[int, Any]) -> None:
    named = {"cell_contents": holder.cell_contents} if type(holder) is CellType else attributes(holder)
    for name, member in named.items():
        if id(member) in successors:
            set_attribute(holder, name, _successor(member, successors))
    if issubclass(type(holder), (dict, list, deque)):
        for key, member in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
            if id(member) in successors:
                holder[key] = _successor(member, successors)


def _of_views(objects: list[Any], pairs: list[tuple[Any, Any]]) -> dict[int, Any]:
    """Give each view of a replaced array, by its id, the same view of that array's successor."""
    found = {}
    for cls, library in ((loaded("numpy.ndarray"), arrays), (loaded("torch.Tensor"), tensors)):
        moved = [(old, new) for old, new in pairs if type(old) is type(new) is cls and old.shape == new.shape]
        for view in (obj for obj in objects if moved and type(obj) is cls):
            successors = (library.same_view(view, old, new) for old, new in moved)
            if (successor := next((each for each in successors if each is not None), None)) is not None:
                found[id(view)] = successor
    return found
