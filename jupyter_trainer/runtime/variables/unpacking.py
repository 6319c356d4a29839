"""Loads what a `Packer` made. A part that cannot be loaded costs only the values that need it."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from types import FunctionType
from typing import Any, BinaryIO, ClassVar

from . import passwords, paths, placement
from .bulk import without_collecting
from .bytecode import remember_source
from .devices import DeviceBlock
from .ledger import ENVIRON, NAMESPACE, STDERR, STDOUT, UNPACKER, Ledger
from .memory import Block, Place
from .packing import Package
from .plain_data import unbundle
from .references import Walker
from .store import Blob, Store


class Unpacker:
    """Loads one package into the terms of `namespace`, continuing `ledger` if the package refers to it."""

    def __init__(
        self,
        package: Package,
        store: Store,
        namespace: dict[str, Any],
        ledger: Ledger | None = None,
        aliases: dict[str, str] | None = None,
        *,
        takes_namesakes: bool = False,
    ) -> None:
        self.release: str = package.about["python"]
        self.namespace = namespace
        self.ledger = ledger.copy() if ledger else Ledger()
        self.aliases = aliases or {}
        self.takes_namesakes = takes_namesakes
        """Whether a class from another process may be taken for one here with the same name and code."""
        self.store = store
        self.moved_files: dict[str, str] = {}
        """The new paths of the files that values stand on, where those are not what the pickle says."""
        self.notes: list[str] = []
        self.notes_by_part: dict[str, list[str]] = {}
        self.built: list[Any] = []
        self.classes: list[type] = []
        self.reused: set[int] = set()
        self.weakly_held: list[Any] = []
        self._postponed: list[Callable[[], None]] | None = None
        self.broken: dict[int, tuple[Any, Exception]] = {}
        self._libraries: dict[str, str] = package.about["libraries"]
        self._device_sizes: dict[str, int] = package.about.get("devices", {})
        self._has_room: dict[str, bool] = {
            block.device: False for block in self.ledger.blocks.values() if block.is_displaced
        }
        self._index = pickle.loads(package.index)
        self._first_part: int = self._index.get("first_part", self.ledger.next_part)
        self.sources: dict[str, str] = self._index["sources"]
        self.extras: dict[str, Any] = self._index["extras"]
        self._blocks = dict(self.ledger.blocks)
        """Also those of temporaries, which leave the ledger: a patch makes its tensor only when it is applied."""
        self._own = {NAMESPACE: namespace, STDOUT: sys.stdout, STDERR: sys.stderr, ENVIRON: os.environ}

    def load(self) -> Iterator[tuple[str, Any]]:
        """Yield each part's name and value. Ask `problem` before using the value."""
        index, ledger = self._index, self.ledger
        self._begin()
        for part, (name, blob, notes) in enumerate(index["parts"], self._first_part):
            self.notes = list(notes)
            value = self._load(blob, part)
            self.keep_notes(name)
            yield name, value
        ledger.forget(index["temporaries"])
        for number in index["blocks"].keys() - index["live_blocks"]:
            del ledger.blocks[number]
        for module in self.extras.get("submodules", ()):
            # If it is missing here, the line that uses it will say so.
            with suppress(Exception):
                import_module(module)

    def _begin(self) -> None:
        index, ledger = self._index, self.ledger
        for filename, source in self.sources.items():
            remember_source(filename, source)
        for number, (size, writable, is_storage, blob) in index["blocks"].items():
            device = index.get("devices", {}).get(number, "")
            kind = DeviceBlock if device else Block
            ledger.blocks[number] = self._blocks[number] = kind(
                size, writable, is_storage, blob, self.store, device=device
            )
        ledger.next_block += len(index["blocks"])

    def keep_notes(self, part: str) -> None:
        """Add the notes so far to those of that part."""
        self.notes_by_part[part] = list(dict.fromkeys([*self.notes_by_part.get(part, ()), *self.notes]))
        self.notes = []

    @without_collecting()
    def _load(self, blob: Blob, part: int) -> Any:
        unpickler: Any = _Unpickler(self.store.open(blob), self)
        try:
            value = self._run(unpickler)
        except Exception:
            unpickler = _Salvager(self.store.open(blob), self)
            try:
                value = self._run(unpickler)
            except Exception as error:
                value = _Gap()
                self.broken[id(value)] = (value, error)
        self.ledger.next_part = part
        self.ledger.enter(unpickler.memo.copy().items())
        return value

    def _run(self, unpickler: Any) -> Any:
        postponed = self._postponed = []
        try:
            value = unpickler.load()
        finally:
            self._postponed = None
        for action in postponed:
            action()
        return value

    def when_whole(self, action: Callable[[], None]) -> None:
        """Call `action` once all objects of the part that is being loaded are complete."""
        if self._postponed is None:
            action()
        else:
            self._postponed.append(action)

    def resolve(self, number: Any) -> Any:
        if isinstance(number, str):  # A path.
            return self.moved_files.get(number) or paths.here(number)
        if isinstance(number, list):
            return unbundle(number, self.ledger, lambda first: self.store.open(self._index["pieces"][first]))
        if number == UNPACKER:  # Not kept in `_own`, as that cycle would keep large results alive.
            return self
        if passwords.is_its_number(number):
            if number not in passwords.typed:
                self.notes.append("a password that was typed for the job is stored nowhere, so it is empty here")
            return passwords.typed.get(number, "")
        return self._own[number] if number < 0 else self.ledger.object_of(number)

    def place(self, claim: int) -> tuple[Block, Place]:
        place = Place(*self._index["places"][claim])
        return self._blocks[place.block], place

    def device_for(self, label: str, count: int, free_bytes: Callable[[str], float]) -> str | None:
        """Choose among the `count` devices here for data that the notebook has on `label`. None means the host.

        The notebook leaves it all on the host if it does not all fit, or if earlier data of that device is there.
        """
        device = placement.here(label, count)
        if device is None or placement.is_job():
            return device
        if label not in self._has_room:
            self._has_room[label] = self._device_sizes.get(label, 0) <= free_bytes(device)
        return device if self._has_room[label] else None

    def problem(self, value: Any) -> str | None:
        """Say why a loaded value is not whole, or return None if it is."""
        for obj, _ in Walker(self.namespace, into_classes=True).walk(value) if self.broken else ():
            if id(obj) in self.broken:
                error = self.broken[id(obj)][1]
                return f"{type(error).__name__}: {error}{self._other_versions()}"
        return None

    def _other_versions(self) -> str:
        here = {name: getattr(sys.modules.get(name), "__version__", None) for name in self._libraries}
        return "".join(
            f"; it was packed with {name} {there}, and this is {name} {here[name]}"
            for name, there in self._libraries.items()
            if here[name] not in (None, there)
        )


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, unpacker: Unpacker) -> None:
        super().__init__(file)
        self._unpacker = unpacker

    def persistent_load(self, pid: int) -> Any:
        return self._unpacker.resolve(pid)


class _Gap:
    """Stands where an object could not be made, and swallows what was meant for it."""

    def __setitem__(self, key: Any, value: Any) -> None: ...

    def extend(self, items: Any) -> None: ...

    append = extend


def _tolerant(opcode: bytes, operands: int) -> Callable[[Any], None]:
    """Pickle's step for `opcode`, which takes `operands` off the stack and leaves one, made not to fail."""
    step = pickle._Unpickler.dispatch[opcode[0]]

    def run(self: Any) -> None:
        broken, taken, depth = self.unpacker.broken, self.stack[-operands:], len(self.stack) - operands
        # Arguments and state come as one tuple or dict.
        last = taken[-1].values() if type(taken[-1]) is dict else taken[-1] if type(taken[-1]) is tuple else ()
        cause = next((broken[id(obj)][1] for obj in (*taken, *last) if id(obj) in broken), None)
        if cause is None:
            try:
                step(self)
            except Exception as error:
                cause = error
            else:
                return
        if type(taken[0]) is FunctionType and taken[0].__name__.startswith("restore_"):
            half_built = taken[1][0]
            broken[id(half_built)] = (half_built, cause)
        self.stack[depth:] = [taken[0] if opcode == pickle.BUILD else _Gap()]
        broken.setdefault(id(self.stack[-1]), (self.stack[-1], cause))

    return run


class _Salvager(pickle._Unpickler):
    """Loads a part to its end whatever fails, so that other parts still find the objects they share with it."""

    dispatch: ClassVar[dict[int, Any]] = pickle._Unpickler.dispatch | {
        opcode[0]: _tolerant(opcode, operands)
        for opcode, operands in (
            (pickle.STACK_GLOBAL, 2),
            (pickle.REDUCE, 2),
            (pickle.NEWOBJ, 2),
            (pickle.NEWOBJ_EX, 3),
            (pickle.BUILD, 2),
        )
    }

    def __init__(self, file: BinaryIO, unpacker: Unpacker) -> None:
        super().__init__(file)
        self.unpacker = unpacker

    def persistent_load(self, pid: int) -> Any:
        return self.unpacker.resolve(pid)
