"""Packs what a cell has assigned, deleted and changed."""

import io
import re
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from ..context import this_job
from ..libraries import unlisted
from . import models, names, own_modules
from .bulk import without_collecting
from .definitions import is_definition, is_shells_own
from .holders import Pins
from .ledger import Ledger
from .memory import Block, Piece, for_each
from .packing import Package, Packer, UnsendableError
from .patches import Patch, Unsent, in_brief
from .references import Walker
from .releasing import Releaser
from .store import Store
from .successors import SUCCESSORS
from .tracking import Tracker

VALUE, PATCHES = "#value", "#patches"
"""The parts that are not variables: the cell's last expression, and lists of patches."""

_PYTHONS_OWN = {"__annotations__", "__annotate__", "__conditional_annotations__", "__doc__", "__warningregistry__"}
_GENERATED = re.compile(r"__.*[^_]_?|.*_\d{6,}_c\d+")
"""This matches the names under which a compiler keeps its work, in the globals of the code that it has compiled."""


class Reply:
    """Finds what a cell has done, if it is made before the cell runs. `only` limits it to those names."""

    def __init__(
        self,
        namespace: dict[str, Any],
        ledger: Ledger,
        definitions: list[Any],
        only: list[str] | None,
        is_portable: bool,
        tracker: Tracker | None = None,
    ) -> None:
        self._namespace, self._ledger, self._definitions, self._only = namespace, ledger, definitions, only
        self._is_portable = is_portable
        self._before = dict(namespace)
        self._tracker = tracker or Tracker(namespace, ledger, definitions)
        self._walker = Walker(namespace)
        self._warnings: list[str] = []
        self._unsent: dict[str, Any] = {}
        """The values that did not travel, by the warning that says so."""
        self._unsent_names: list[str] = []
        self.lost_changes: list[str] = []
        """Messages that name the notebook's objects whose changes do not reach them."""
        self.stale: dict[str, bool] = {}
        """The modules' globals that have changed and cannot travel, as `stale_settings.note` takes them."""
        self._unread = ""
        """A message that names the inputs whose changes are lost with a failed device."""

    def releaser(self, pins: Pins | None, store: Store) -> Releaser:
        """Make what frees the inputs that the cell drops, without losing sight of any change."""
        return Releaser(self._namespace, self._ledger, pins, self._tracker, self._before, store)

    @without_collecting()
    def pack(self, store: Store, value: Any, words: set[str], **extras: Any) -> Package:
        """`value` is the last expression or None; `words` are those of the cell's code."""
        helpers = (each.__code__ for each in self._definitions if isinstance(each, FunctionType))
        variables = self._variables(words.union(*map(names.words, helpers)))
        sent = self._ledger.copy()
        patches, stuck, replaced = self._tracker.changes()
        packer = Packer(self._namespace, self._ledger, is_reply=True, is_portable=self._is_portable)
        kept = {
            name: obj
            for name, obj in variables.items()
            if self._before.get(name, self) is obj and id(obj) not in replaced
        }
        for name, obj in variables.items():
            if name not in kept:
                self._add_variable(packer, name, obj)
        refilled = self._add_module_state(packer) if self._only is None else []
        if value is not None and self._only is None and not packer.objection(value):
            packer.add(VALUE, value)

        self._warn_of_unseen(variables, replaced)
        # Half of a change could leave an object broken, so one that cannot travel keeps its old insides too.
        lost = [obj for obj in stuck if packer.objection(obj)]
        inside_lost = self._reached_from(lost)
        patches = [patch for patch in patches if id(patch.target) not in inside_lost]
        if self._only is None:
            self._add_replacements(packer, sent, replaced - inside_lost)

        blocks = {number: block for number, block in self._ledger.blocks.items() if block.writable and block.intact}
        if self._only is not None:
            reached, viewed = self._reached_from(variables.values()), packer.shared_blocks()
            patches = [patch for patch in patches if id(patch.target) in reached]
            blocks = {n: b for n, b in blocks.items() if n in viewed or not reached.isdisjoint(map(id, b.users))}
        writes = self._save_changes(blocks, store, variables)
        touched = {id(patch.target) for patch in patches if not isinstance(patch.target, type)}
        touched |= {id(user) for number in writes for user in blocks[number].users}
        self._add_patches(packer, patches + self._class_attributes(touched), variables)

        losses = self._lost_models(packer)
        package = packer.finish(store, writes=writes, submodules=names.submodules(variables.values(), words), **extras)
        package.about.update(
            changed=self._walker.reaching(kept.items(), touched) if touched else [],
            deleted=[name for name in self._before if name not in self._namespace and self._is_wanted(name)],
            warnings=[text for text in self._warnings if text not in losses],
            unread=self._unread,
            losses=losses,
            unsent=self._unsent_names,
            refilled=refilled,
            ranks=this_job.world_size,
            weights=self._new_weights(packer),
        )
        return package

    def _save_changes(
        self, blocks: dict[int, Block], store: Store, variables: dict[str, Any]
    ) -> dict[int, list[Piece]]:
        """Store and return the changed chunks of each block that has any."""
        unread: list[tuple[Block, RuntimeError]] = []

        def save(number: int) -> list[Piece]:
            try:
                return blocks[number].save_changes(store)
            except RuntimeError as error:
                if not blocks[number].device:
                    raise
                unread.append((blocks[number], error))
                return []

        writes = for_each(save, blocks)
        if unread:
            users = {id(user) for block, _ in unread for user in block.users}
            names = ", ".join(self._walker.reaching(variables.items(), users)) or "the inputs"
            cause = str(unread[0][1]).splitlines()[0]
            self._unread = (
                f"{unread[0][0].device} could no longer be read ({cause}), "
                f"so the tensors of {names} on it are as they were before the job."
            )
        return {number: pieces for number, pieces in writes.items() if pieces}

    def _new_weights(self, packer: Packer) -> list[int]:
        """List the numbers of the weights that the cell has made, by which the notebook can tell that one is lost."""
        new = packer.ledger.since(self._ledger)
        return sorted(number for number in new if models.has_weights(packer.ledger.objects[number]))

    def _lost_models(self, packer: Packer) -> list[str]:
        """Return the warnings about values that hold weights which the notebook neither has nor gets."""
        return [
            warning
            for warning, value in self._unsent.items()
            if models.weights_in([value], self._namespace) - packer.ledger.numbers.keys()
        ]

    def _reached_from(self, roots: Iterable[Any]) -> set[int]:
        return {id(obj) for root in roots for obj, _ in self._walker.walk(root)}

    def _add_replacements(self, packer: Packer, sent: Ledger, replaced: set[int]) -> None:
        """Tell the notebook what has taken the place of each object, for the holders of it that were not sent."""
        numbers = [sent.numbers[key] for key in replaced if key in sent.numbers]
        if anew := {number: sent.objects[number] for number in numbers if not packer.objection(sent.objects[number])}:
            packer.add(SUCCESSORS, anew)

    def _warn_of_unseen(self, variables: dict[str, Any], skipped: set[int]) -> None:
        for obj, reason in self._tracker.unseen()[:5]:
            if id(obj) not in skipped and (path := self._path(variables, obj)):
                self.lost_changes.append(
                    f"What the cell did to {path} did not come back, as {reason}. "
                    "Assign what you need of it to a variable in the cell."
                )

    def _is_wanted(self, name: str) -> bool:
        return name not in _PYTHONS_OWN if self._only is None else name in self._only

    def _is_generated(self, name: str, words: set[str]) -> bool:
        """Tell whether a library, not the cell, has put it there."""
        is_named = name in words or name in self._before or self._only is not None
        return not is_named and bool(_GENERATED.fullmatch(name))

    def _variables(self, words: set[str]) -> dict[str, Any]:
        for name in self._only or ():
            if name not in self._namespace and name not in self._before:
                self._warnings.append(f'--out names "{name}", but the job has no such variable.')
        return {
            name: value
            for name, value in dict(self._namespace).items()
            if self._is_wanted(name) and not is_shells_own(name, value) and not self._is_generated(name, words)
        }

    def _add_variable(self, packer: Packer, name: str, value: Any) -> None:
        try:
            packer.add(name, value)
        except UnsendableError as error:
            if isinstance(value, io.IOBase) and value.closed:  # A `with` block has left it over.
                return
            text = f'"{name}" did not come back: {error.explain(name, value, self._namespace)}.'
            if self._before.get(name, self) is value:
                self.lost_changes.append(text)
            else:
                self._warnings.append(text)
                self._unsent[text] = value
                self._unsent_names.append(name)

    def _add_module_state(self, packer: Packer) -> list[str]:
        """Add the modules' changed globals, and name those changed in place. Patches see to what the notebook sent."""
        state = own_modules.changes(own_modules.imported())
        refilled = [name for name, value in state.items() if own_modules.is_changed_in_place(name, value)]
        for name in refilled:
            if self._ledger.number_of(state[name]) is not None:
                del state[name]
        state |= {own_modules.STATE + name: value for name, value in unlisted.changes().items()}
        sendable, objections = own_modules.sendable(state, packer.objection)
        for name, value in sendable.items():
            packer.add(name, value)
        for name, error in objections.items():
            label = own_modules.label(name)
            self.stale[label] = False
            self._warnings.append(f"{label} did not come back: {error.explain(label, state[name], self._namespace)}.")
        return refilled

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
        """Add the patches as one part, or halve them until one that fails stands alone. Its object is left as is."""
        if not patches:
            return
        try:
            packer.add(PATCHES, in_brief(patches))
        except UnsendableError as error:
            if len(patches) > 1:
                self._add_patches(packer, patches[: len(patches) // 2], variables)
                self._add_patches(packer, patches[len(patches) // 2 :], variables)
                return
            target = patches[0].target
            where = self._path(variables, target) or f"a {type(target).__name__}"
            why = error.explain(where, target, self._namespace)
            self.lost_changes.append(f"A change to {where} did not come back: {why}.")
            if type(target) is dict:  # Its entries are values of their own.
                pairs = [(key, Unsent if packer.objection(value) else value) for key, value in target.items()]
                if not packer.objection(pairs):
                    packer.add(PATCHES, [Patch(target, pairs=pairs)])

    def _path(self, variables: dict[str, Any], target: Any) -> str | None:
        return Walker(self._namespace, into_classes=True).locate(variables, target)
