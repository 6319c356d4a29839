"""Packs what a cell has assigned, deleted and changed."""

import io
from dataclasses import replace
from typing import Any

from . import names
from .definitions import is_definition, is_shells_own
from .ledger import Ledger
from .packing import Package, Packer, UnsendableError
from .patches import Patch, Unsent
from .references import Walker
from .store import Store
from .tracking import Tracker

VALUE, PATCHES = "#value", "#patches"
"""The parts that are not variables: the cell's last expression, and lists of patches."""

_PYTHONS_OWN = {
    "__annotations__",
    "__annotate__",
    "__conditional_annotations__",
    "__doc__",
    "__warningregistry__",
}


class Reply:
    """Made before the cell runs, to see afterwards what it has done. `only` limits it to those names."""

    def __init__(
        self,
        namespace: dict[str, Any],
        ledger: Ledger,
        definitions: list[Any],
        only: list[str] | None,
        is_portable: bool,
    ) -> None:
        self._namespace, self._ledger, self._definitions, self._only = namespace, ledger, definitions, only
        self._is_portable = is_portable
        self._before = dict(namespace)
        self._tracker = Tracker(namespace, ledger, definitions)
        self._walker = Walker(namespace)
        self._warnings: list[str] = []

    def pack(self, store: Store, value: Any, words: set[str], **extras: Any) -> Package:
        """`value` is the last expression or None; `words` are those of the cell's code."""
        variables = self._variables()
        patches, stuck, replaced = self._tracker.changes()
        packer = Packer(self._namespace, self._ledger, is_reply=True, is_portable=self._is_portable)
        assigned = [
            name
            for name, obj in variables.items()
            if name not in self._before or self._before[name] is not obj or id(obj) in replaced
            if self._add_variable(packer, name, obj)
        ]
        if value is not None and self._only is None and not packer.objection(value):
            packer.add(VALUE, value)
        blocks = {number: b for number, b in self._ledger.blocks.items() if b.writable and b.intact}
        if self._only is not None:
            reached = {id(obj) for root in variables.values() for obj, _ in self._walker.walk(root)}
            viewed = packer.shared_blocks()
            patches = [patch for patch in patches if id(patch.target) in reached]
            blocks = {
                n: b for n, b in blocks.items() if n in viewed or not reached.isdisjoint(map(id, b.users))
            }
        writes = {n: [(at, store.put(chunk)) for at, chunk in block.changes()] for n, block in blocks.items()}
        writes = {number: pieces for number, pieces in writes.items() if pieces}
        touched = {id(patch.target) for patch in patches if not isinstance(patch.target, type)} | {
            id(user) for n in writes for user in blocks[n].users
        }
        self._add_patches(packer, patches + self._class_attributes(touched), variables)
        for obj in stuck[:5]:
            if path := self._path(variables, obj):
                self._warnings.append(
                    f"{path} is a new {type(obj).__name__}, as the old one cannot be changed in place. "
                    "References to it that the job did not receive keep the old value."
                )
        unassigned = [(name, obj) for name, obj in variables.items() if self._before.get(name, self) is obj]
        submodules = names.submodules(variables.values(), words)
        package = packer.finish(store, writes=writes, submodules=submodules, **extras)
        package.about.update(
            assigned=assigned,
            changed=[name for name in self._walker.reaching(unassigned, touched) if name not in assigned]
            if touched
            else [],
            deleted=[name for name in self._before if name not in self._namespace and self._is_wanted(name)],
            warnings=self._warnings,
        )
        return package

    def _is_wanted(self, name: str) -> bool:
        return name not in _PYTHONS_OWN if self._only is None else name in self._only

    def _variables(self) -> dict[str, Any]:
        for name in self._only or ():
            if name not in self._namespace and name not in self._before:
                self._warnings.append(f'--out names "{name}", but the job has no such variable.')
        return {
            name: value
            for name, value in dict(self._namespace).items()
            if self._is_wanted(name) and not is_shells_own(name, value)
        }

    def _add_variable(self, packer: Packer, name: str, value: Any) -> bool:
        try:
            packer.add(name, value)
        except UnsendableError as error:
            is_leftover = isinstance(value, io.IOBase) and value.closed
            if not is_leftover:
                why = error.explain(name, value, self._namespace)
                self._warnings.append(f'"{name}" did not come back: {why}.')
            return False
        return True

    def _class_attributes(self, touched: set[int]) -> list[Patch]:
        """`pull` patches a copy of the inputs but keeps the notebook's classes, so point those at the copy."""
        patches = []
        for cls in self._definitions if touched else ():
            if isinstance(cls, type) and (self._only is None or cls.__name__ in self._only):
                data = [(name, value) for name, value in vars(cls).items() if not is_definition(value)]
                if changed := self._walker.reaching(data, touched):
                    patches.append(Patch(cls, attributes={name: vars(cls)[name] for name in changed}))
        return patches

    def _add_patches(self, packer: Packer, patches: list[Patch], variables: dict[str, Any]) -> None:
        """One part if possible; else halve until the patch that fails stands alone, and send what it can."""
        if not patches:
            return
        try:
            packer.add(PATCHES, patches)
        except UnsendableError as error:
            if len(patches) > 1:
                self._add_patches(packer, patches[: len(patches) // 2], variables)
                self._add_patches(packer, patches[len(patches) // 2 :], variables)
                return
            target = patches[0].target
            where = self._path(variables, target) or f"a {type(target).__name__}"
            why = error.explain(where, target, self._namespace)
            self._warnings.append(f"A change to {where} did not come back: {why}.")
            rest = _sendable_part(packer, patches[0])
            if not packer.objection(rest):
                packer.add(PATCHES, [rest])

    def _path(self, variables: dict[str, Any], target: Any) -> str | None:
        return Walker(self._namespace, into_classes=True).locate(variables, target)


def _sendable_part(packer: Packer, patch: Patch) -> Patch:
    def keep(values: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if not packer.objection(value)}

    return replace(
        patch,
        attributes=keep(patch.attributes),
        state=keep(patch.state) if type(patch.state) is dict else patch.state,
        pairs=patch.pairs
        and [(key, Unsent if packer.objection(value) else value) for key, value in patch.pairs],
    )
