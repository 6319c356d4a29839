"""An object may pickle a copy of its parts. A variable that holds such a part is then apart from it in the job."""

from collections.abc import Container
from typing import Any

from ...runtime.variables.bulk import of_classes
from ...runtime.variables.definitions import is_definition
from ...runtime.variables.patches import Patch, is_written_in_python
from ...runtime.variables.reducers import PROTOCOL, pickles_itself
from ...runtime.variables.references import Walker
from ...runtime.variables.unpacking import Unpacker

_MUTABLE = ("list", "dict", "set", "ndarray", "Tensor", "Parameter")


class CopiedParts:
    """Tells which variables have come apart from their holders. Make it before the patches are applied."""

    def __init__(self, namespace: dict[str, Any], reply: Unpacker, patches: list[Patch]) -> None:
        self._walker = Walker(namespace)
        self._variables = {name: value for name, value in namespace.items() if not name.startswith("_")}
        objects = of_classes(reply.ledger.objects.values(), _may_copy_parts)
        wholes = [obj for obj in objects if not is_definition(obj)]
        names = {id(value): name for name, value in self._variables.items() if _is_mutable(value)}
        is_any_a_part = wholes and any(
            id(part) in names and parent is not wholes for part, parent in self._walk(wholes)
        )
        self._parts = [
            (names[id(part)], whole)
            for whole in (wholes[:200] if is_any_a_part else ())
            for part, _ in self._walk(whole)
            if id(part) in names
        ]
        self._parts = [(name, whole) for name, whole in self._parts if self._is_copied(name, whole)]
        self._patched = {id(patch.target) for patch in patches}

    def _walk(self, root: Any) -> list[tuple[Any, Any]]:
        return list(self._walker.walk(root))[1:]

    def problems(self, changed: Container[str], assigned: Container[str]) -> list[str]:
        """`changed` names the variables that reach a change, as the job has seen them."""
        found = {}
        for name, whole in self._parts:
            holders = self._walker.reaching(self._variables.items(), {id(whole)})
            where = self._walker.locate({holder: self._variables[holder] for holder in holders}, whole)
            if name in assigned or not where or any(holder in assigned for holder in holders):
                continue
            if id(whole) in self._patched and self._is_detached(name, whole):
                found[name] = (
                    f"{name} keeps its old state, and is no longer a part of {where}, which travels as a copy of its "
                    f"parts. Take {name} from {where} again."
                )
            elif name in changed and not any(holder in changed for holder in holders):
                found[name] = (
                    f"In the job, {where} had a copy of {name}, and did not see the cell change it. "
                    f"Reach {name} through {where} inside the cell."
                )
        return list(found.values())

    def _is_copied(self, name: str, whole: Any) -> bool:
        """A part that is itself in what the object pickles has travelled as itself, and the cell may well remove it."""
        try:
            return self._is_detached(name, whole.__reduce_ex__(PROTOCOL))
        except Exception:
            return True

    def _is_detached(self, name: str, whole: Any) -> bool:
        return not self._walker.reaching([(name, whole)], {id(self._variables[name])})


def _may_copy_parts(cls: type) -> bool:
    return is_written_in_python(cls) and pickles_itself(cls)


def _is_mutable(value: Any) -> bool:
    return not is_definition(value) and (is_written_in_python(type(value)) or type(value).__name__ in _MUTABLE)
