"""Makes the changes that the ranks have made in place, where no two of them contradict each other."""

import copy
from collections import defaultdict
from collections.abc import Container
from dataclasses import replace
from itertools import pairwise
from typing import Any

from ...runtime.variables.memory import Block, Piece
from ...runtime.variables.parts import FIRST_OF_THE_BRANCH
from ...runtime.variables.patches import Patch, in_order
from ...runtime.variables.store import CHUNK_BYTES
from ...runtime.variables.unpacking import Unpacker
from . import joining
from .kinds import refill

_CONTRADICTION = "several ranks have changed it. Give each item its own, or gather a list of what they find"


def version_of(target: Any, patches: list[Patch]) -> Any:
    """Give a copy of `target` with those of one rank's changes that are to it."""
    version = copy.copy(target)
    for patch in patches:
        if patch.target is target:
            replace(patch, target=version).apply()
    return version


class Changes:
    """`add` each rank's, and then `make` them."""

    def __init__(self) -> None:
        self._patches: dict[int, list[Patch]] = defaultdict(list)
        self._inputs: set[int] = set()
        """The ids of those targets that are among the other inputs, which have rank 0's changes already."""
        self._writes: list[tuple[Block, list[Piece], Unpacker]] = []
        self._of_inputs: list[tuple[int, list[Piece]]] = []
        self.touched: set[int] = set()
        """The ids of the objects that have been changed."""
        self.refused: list[tuple[Any, str]] = []
        """The objects that have not been, each with the reason."""

    def add(self, answer: Unpacker, patches: list[Patch]) -> None:
        for patch in patches:
            self._patches[id(patch.target)].append(patch)
            if answer.ledger.numbers.get(id(patch.target), 0) >> 32 < FIRST_OF_THE_BRANCH:
                self._inputs.add(id(patch.target))
        for number, pieces in answer.extras["writes"].items():
            # In a session, every rank may still have the same change from an earlier cell.
            if (number, pieces) not in self._of_inputs:
                self._of_inputs += [(number, pieces)] if number < FIRST_OF_THE_BRANCH else []
                self._writes.append((answer.ledger.blocks[number], pieces, answer))

    def leave_out(self, target: Any) -> None:
        self._patches.pop(id(target), None)

    def make(self, stored_only: Container[int], of_first_rank: Container[int]) -> None:
        """The ids are those of the dicts whose keys may repeat, and of the objects that get only one rank's change."""
        clashing = self._overlapping()
        for block, pieces, answer in self._writes:
            if id(block) not in clashing:
                block.write(answer.store, pieces)
                self.touched.update(map(id, block.users))
            else:
                self.refused += [(user, _CONTRADICTION) for user in block.users[:1] if id(user) not in of_first_rank]
        single = [each[0] for key, each in self._patches.items() if len(each) == 1 or key in of_first_rank]
        for step in in_order(single):
            step.apply()
            self.touched.add(id(step.target))
        for key, patches in self._patches.items():
            if len(patches) > 1 and key not in of_first_rank:
                self._merge(patches, may_repeat=key in stored_only)

    def _merge(self, patches: list[Patch], *, may_repeat: bool) -> None:
        """Give a container what each rank has added to it."""
        target = patches[0].target
        if id(target) in self._inputs or not isinstance(target, (list, dict, set)):
            self.refused.append((target, _CONTRADICTION))
            return
        versions = [version_of(target, [patch]) for patch in patches]
        try:
            refill(target, joining.extend(target, versions, may_repeat=may_repeat))
            self.touched.add(id(target))
        except joining.JoinError as error:
            self.refused.append((target, str(error)))

    def _overlapping(self) -> set[int]:
        """Find the blocks that share changed bytes with another rank's."""
        ranges = sorted(
            (str(block.space), block.address + offset, block.address + min(offset + CHUNK_BYTES, block.size), id(block))
            for block, pieces, _ in self._writes
            for offset, _ in pieces
        )
        pairs = ((one, other) for one, other in pairwise(ranges) if one[0] == other[0] and other[1] < one[2])
        return {each[3] for pair in pairs for each in pair}
