"""Describes how the values of `--scatter` and `--gather` travel: beside a job's inputs, in packages of their own.

Each rank loads the inputs, then the *base*, which has what several parts hold and the gathered values that the cell
adds to, and then its *part*. It answers with a package of its own. Those three continue a branch of the inputs' ledger,
so they refer to the inputs' objects, and a session keeps nothing of them.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..folder.layout import Layout, from_fields
from .ledger import Ledger
from .packing import Package
from .store import CHUNK_BYTES, Store

FIRST_OF_THE_BRANCH = 1 << 29
"""A branch numbers its parts and blocks from here."""
_CELLS_OWN = (FIRST_OF_THE_BRANCH - 1) << 32
OF_THE_PARTS = "__parts__"
"""The input that has the notebook's classes and functions which the parts hold."""
SHARED = "#shared"
"""The part of the base that has the objects which several ranks' parts hold."""


@dataclass
class Parts:
    """What the inputs' package says of the others, under the key "parts". Each package is given by its chunks."""

    base: list[str]
    packages: list[list[str]]
    """Each rank's part."""
    chunks: list[list[str]]
    """For each rank, the chunks that it needs beyond those of the inputs and the base."""
    lengths: dict[str, list[int]]
    """For each scattered variable, the length of each rank's part."""
    private: list[str]
    """The scattered and gathered variables whose values from before the cell the ranks must not use."""
    stored_only: list[str]
    """The gathered dicts of which the cell never reads a value."""
    kept: list[str]
    """The values that the cell reads, and that only its session has."""

    @classmethod
    def of(cls, layout: Layout) -> "Parts":
        with layout.inputs.open("rb") as file:
            return from_fields(json.loads(file.readline())["parts"], cls)

    def emptiness(self, rank: int) -> list[bool]:
        """Tell for each scattered variable whether the rank has no item of it, although another rank has."""
        return [lengths[rank] == 0 and rank > 0 for lengths in self.lengths.values()]

    def chunks_of_others(self, ranks: range) -> set[str]:
        """Name the chunks that none of those ranks needs."""
        return set().union(*self.chunks).difference(*(self.chunks[rank] for rank in ranks if rank < len(self.chunks)))


def branch(ledger: Ledger, objects: Iterable[int], blocks: Iterable[int]) -> Ledger:
    """Make a ledger that has only those of the numbered objects and blocks."""
    whole, own = ledger.copy(), Ledger()
    whole.spell_out(whole.batches)
    own.objects = {number: whole.objects[number] for number in objects if number in whole.objects}
    own.numbers = {id(obj): number for number, obj in reversed(own.objects.items())}
    own.blocks = {number: whole.blocks[number] for number in blocks if number in whole.blocks}
    own.next_part = own.next_block = FIRST_OF_THE_BRANCH
    return own


def enter_definitions(ledger: Ledger, definitions: Iterable[Any]) -> None:
    """Number the classes and functions that the cell has made, so that all ranks' values get the notebook's."""
    for number, definition in enumerate(definitions, _CELLS_OWN):
        ledger.objects[number] = definition
        ledger.numbers.setdefault(id(definition), number)


def put(package: Package, store: Store) -> list[str]:
    """Store a package as chunks, however small it is."""
    data = memoryview(package.to_bytes())
    return [store.put_chunk(data[start : start + CHUNK_BYTES]) for start in range(0, len(data), CHUNK_BYTES)]


def get(chunks: list[str], store: Store) -> Package:
    return Package.from_bytes(store.get(chunks))
