"""Has a session's own values follow a notebook's object that travels anew.

One does if it cannot be changed in place, or if it turns out to be a view of a larger array that is sent now.
"""

from collections import deque
from types import CellType
from typing import Any

from ..variables.references import Walker, attributes

SUCCESSORS = "#successors"
"""The part that has each such object, by the number under which the session has its earlier self."""


def put_in_place(successors: dict[int, Any], namespace: dict[str, Any]) -> list[str]:
    """`successors` are by the id of what each replaces. Returns the paths at which one could not be put."""
    walker, variables = Walker(namespace), dict(namespace)
    holders = [obj for obj, _ in walker.walk(variables) if id(obj) not in successors and obj is not variables]
    for holder in holders:
        if not any(id(child) in successors for child in walker.children(holder)):
            continue
        if type(holder) is not tuple:
            _replace_in(holder, successors)
        else:  # It needs a successor of its own, which what holds it then gets.
            successor = tuple(successors.get(id(member), member) for member in holder)
            return put_in_place(successors | {id(holder): successor}, namespace)
    namespace |= {name: successors[id(value)] for name, value in variables.items() if id(value) in successors}
    variables = dict(namespace)
    left = [obj for obj, _ in walker.walk(variables) if id(obj) in successors]
    return [path for obj in left[:5] if (path := walker.locate(variables, obj))]


def _replace_in(holder: Any, successors: dict[int, Any]) -> None:
    if type(holder) is CellType:
        holder.cell_contents = successors[id(holder.cell_contents)]
    elif issubclass(type(holder), (dict, list, deque)):
        for key, member in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
            if id(member) in successors:
                holder[key] = successors[id(member)]
    for name, member in attributes(holder).items():
        if id(member) in successors:
            object.__setattr__(holder, name, successors[id(member)])
