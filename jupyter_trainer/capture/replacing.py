"""An object that cannot be changed in place comes back as a new one. This puts that wherever the old one was."""

from types import CellType
from typing import Any

from ..runtime.variables.reducers import set_attribute
from ..runtime.variables.references import Walker, attributes


def replace_everywhere(
    pairs: list[tuple[Any, Any]], namespace: dict[str, Any], values: dict[str, Any], deleted: list[str]
) -> list[str]:
    """Change the notebook's objects, and add its other names for an old one to the `values` that are to be bound.

    Returns a problem for each place that cannot be changed.
    """
    new = {id(old): successor for old, successor in pairs}
    others = {name: value for name, value in namespace.items() if name not in values and name not in deleted}
    values |= {name: new[id(value)] for name, value in others.items() if id(value) in new}
    walker, roots = Walker(namespace, into_classes=True), others | values
    for holder, _ in walker.walk(roots, skip=new):
        if not new.keys().isdisjoint(map(id, walker.children(holder))):
            _replace_in(holder, new)
    own = {name: value for name, value in roots.items() if not name.startswith("_") and name != "Out"}
    stale = (
        (walker.locate({name: own[name] for name in walker.reaching(own.items(), new)}, old), old) for old, _ in pairs
    )
    return [
        f"{path} keeps its old value, as that {type(old).__name__} cannot be changed in place and its holder cannot be "
        "given another. Name the holder in the cell too."
        for path, old in stale
        if path
    ]


def _replace_in(holder: Any, new: dict[int, Any]) -> None:
    named = dict(vars(holder)) if isinstance(holder, type) else attributes(holder)
    if type(holder) is CellType:
        named = {"cell_contents": holder.cell_contents}
    for name, value in named.items():
        if id(value) in new:
            set_attribute(holder, name, new[id(value)])
    places = holder.items() if isinstance(holder, dict) else enumerate(holder) if isinstance(holder, list) else ()
    for key, value in list(places):
        if id(value) in new:
            holder[key] = new[id(value)]
