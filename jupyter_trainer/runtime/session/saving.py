"""A session's variables in a folder, from which they can be loaded one by one when it has ended."""

from pathlib import Path
from typing import Any

from ..folder.layout import Layout, write_atomically
from ..variables.definitions import is_definition
from ..variables.ledger import Ledger
from ..variables.memory import Block, Place
from ..variables.packing import Package, Packer, UnsendableError
from ..variables.store import Store
from ..variables.unpacking import Unpacker

SHARED = "#shared"
"""The first part. It has the objects that the notebook has too, so that the others refer to them by number."""


def save(
    folder: Path,
    variables: dict[str, Any],
    namespace: dict[str, Any],
    shared: Ledger,
    tables: dict[str, Any],
    *,
    is_remote: bool,
    is_portable: bool,
) -> None:
    """Write `results` there. It stands alone, and tells which of its objects are which of the `shared` ones.

    `tables` describe the variables, as a cell's reply does.
    """
    layout, packer = Layout(folder), Packer(namespace, is_reply=True, is_portable=is_portable)
    objects = list(shared.objects.values())
    packer.add(SHARED, [obj for obj in objects if not packer.objection(obj)] if packer.objection(objects) else objects)
    numbers = packer.ledger.numbers
    known = {numbers[key]: number for key, number in shared.numbers.items() if key in numbers}
    unsaved = _add_all(packer, variables, is_remote)
    blocks = {(block.space, block.address, block.size): n for n, block in shared.blocks.items() if block.intact}
    package = packer.finish(Store(layout.data))
    places = {n: (block.space, block.address, block.size) for n, block in packer.ledger.blocks.items()}
    package.about.update(session=tables, unsaved=unsaved, known=list(known.items()))
    package.about.update(known_blocks=[(n, blocks[place]) for n, place in places.items() if place in blocks])
    del package.about["sizes"][SHARED]
    write_atomically(layout.results, package.to_bytes())


def _add_all(packer: Packer, variables: dict[str, Any], is_remote: bool) -> dict[str, str]:
    """Add the smallest first, so that none depends on a larger one. Returns why each of the others is left out."""
    sizes, unsaved = {}, {}
    for name, value in variables.items():
        try:
            size = packer.measure(value)
        except UnsendableError as error:
            unsaved[name] = error.explain(name, value, packer.namespace)
            continue
        if is_remote and packer.files:
            unsaved[name] = f"{name} stands on the session's file {next(iter(packer.files))}"
        else:
            sizes[name] = size
    for name in sorted(sizes, key=sizes.__getitem__):
        known = set(packer.ledger.objects)
        packer.add(name, variables[name])
        # Two values that only have a class in common must not depend on each other.
        new = {number: packer.ledger.objects[number] for number in packer.ledger.objects.keys() - known}
        packer.ledger.forget([number for number, obj in new.items() if _is_found_again(obj)])
    return unsaved


def _is_found_again(obj: Any) -> bool:
    is_dtype = type(obj).__name__ == "dtype" or type(obj).__module__ == "numpy.dtypes"
    return is_dtype or (is_definition(obj) and not getattr(obj, "__closure__", None))


class SavedValues(Unpacker):
    """Loads only the parts that a value needs. Where the notebook still has a `shared` object, that one is used."""

    def __init__(self, package: Package, store: Store, namespace: dict[str, Any], shared: Ledger) -> None:
        super().__init__(package, store, namespace, takes_namesakes=True)
        self._begin()
        self._shared = shared
        self._known, self._known_blocks = dict(package.about["known"]), dict(package.about["known_blocks"])
        self._parts = {name: part for part, (name, _, _) in enumerate(self._index["parts"])}
        self._values: dict[int, Any] = {}
        self.offsets: dict[int, int] = {}
        """Where a shared block's bytes begin, if they have since become part of a larger block."""

    def value(self, name: str) -> Any:
        """Ask `problem` before using it."""
        return self._part(self._parts[name])

    def _part(self, part: int) -> Any:
        if part not in self._values:
            self._values[part] = self._load(self._index["parts"][part][1], part)
        return self._values[part]

    def resolve(self, number: Any) -> Any:
        if type(number) is int and number >= 0:
            if self._known.get(number) in self._shared.objects:
                return self._shared.objects[self._known[number]]
            if number not in self.ledger.objects:
                self._part(number >> 32)
        return super().resolve(number)

    def place(self, claim: int) -> tuple[Block, Place]:
        block, place = super().place(claim)
        own = self._shared.blocks.get(number := self._known_blocks.get(place.block, -1))
        if not (own and own.intact):
            return block, place
        return own, place._replace(alone=False, offset=place.offset + self.offsets.get(number, 0))
