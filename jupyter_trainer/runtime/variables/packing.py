"""Packs values as one object graph, in parts that can fail one by one."""

from __future__ import annotations

import functools
import io
import json
import pickle
import sys
from collections import Counter
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

from .. import limits
from . import placement
from .bulk import of_classes, without_collecting
from .bytecode import RELEASE
from .ledger import Ledger
from .memory import Atlas, Place, Span, block_of, for_each, overlapping, size_of
from .plain_data import Bundler
from .reducers import PROTOCOL, Pickler
from .reducing import Outbound
from .references import Walker
from .store import Blob, Store


class UnsendableError(Exception):
    """A value cannot be pickled. `culprit` is the object inside it at which that failed."""

    def __init__(self, culprit: Any, problem: str) -> None:
        super().__init__(problem)
        self.culprit = culprit

    def explain(self, name: str, value: Any, namespace: dict[str, Any]) -> str:
        """Say where the culprit is in the value, as in "cfg.db.lock is a threading.Lock"."""
        if self.culprit is None:
            return f"{name} {self}"
        walker = Walker(namespace, into_classes=True)
        caches = ((each, each) for each, _ in walker.walk(value) if type(each) is functools._lru_cache_wrapper)
        for cache in Walker(namespace).reaching(caches, {id(self.culprit)}):
            # An SQLite connection has a cache of its own, which is no function's.
            if cache.cache_info().currsize and hasattr(cache, "__qualname__"):
                return (
                    f"the cache of {cache.__qualname__}() holds {self}, which {cache.__qualname__}.cache_clear() drops"
                )
        path = walker.path(name, value, self.culprit)
        return f"{path} is {self}" if path else f"{name} holds {self}"


def _describe(culprit: Any, error: Exception) -> str:
    cls = type(culprit)
    if isinstance(culprit, io.IOBase):
        return "a file object"
    name = cls.__qualname__ if cls.__module__ == "builtins" else f"{cls.__module__}.{cls.__qualname__}"
    name = {"_thread.lock": "threading.Lock", "_thread.RLock": "threading.RLock"}.get(name, name)
    article = "an" if name[0] in "aeiou" else "a"
    says_no_more = isinstance(error, TypeError) and str(error).startswith("cannot pickle")
    return f"{article} {name}" if says_no_more else f"{article} {name}, which cannot be pickled ({error})"


@dataclass
class Package:
    """Packed values. `about` is plain JSON, to be checked before anything is unpickled."""

    about: dict[str, Any]
    index: bytes

    def to_bytes(self) -> bytes:
        return json.dumps(self.about).encode() + b"\n" + self.index

    @classmethod
    def from_bytes(cls, data: bytes) -> Package:
        about, _, index = data.partition(b"\n")
        return cls(json.loads(about), index)


@dataclass
class _Part:
    name: str
    data: bytes
    pieces: dict[int, bytes]
    claims: range
    notes: list[str]

    @property
    def size(self) -> int:
        return len(self.data) + sum(map(len, self.pieces.values()))


class Packer(Outbound):
    """Each `add` makes a part; later parts refer to the objects of earlier ones and of `ledger`."""

    def __init__(
        self,
        namespace: dict[str, Any],
        ledger: Ledger | None = None,
        *,
        is_reply: bool = False,
        is_portable: bool = False,
    ) -> None:
        super().__init__(namespace, is_reply=is_reply, is_portable=is_portable)
        self.ledger = ledger.copy() if ledger else Ledger()
        self.modules: set[str] = set()
        self.files_by_part: dict[str, dict[str, bool]] = {}
        self.measured: set[tuple[Any, int, int]] = set()
        """The space, address and size of each block of the value that was measured last."""
        self._first_part = self.ledger.next_part
        self._atlas = Atlas(self.ledger.blocks)
        self._spans: list[Span] = []
        self._parts: list[_Part] = []

    def claim(self, span: Span) -> int:
        self._spans.append(span)
        return len(self._spans) - 1

    @without_collecting()
    def add(self, name: str, value: Any) -> None:
        """Add the value as a part. If it cannot be pickled, raise `UnsendableError` and leave no trace."""
        part, memo = self._dump(name, value, Bundler(self.ledger))
        self._parts.append(part)
        new = self.ledger.enter(memo)
        self.files_by_part.setdefault(name, {}).update(self.files)
        for obj in of_classes(new, lambda cls: issubclass(cls, (ModuleType, FunctionType, type))):
            self.modules.add(obj.__name__ if issubclass(type(obj), ModuleType) else obj.__module__ or "builtins")

    @property
    def names(self) -> set[str]:
        """The names of the parts that have been added."""
        return {part.name for part in self._parts}

    def objection(self, value: Any) -> UnsendableError | None:
        """Return what `add` would raise, or None."""
        try:
            self.measure(value)
        except UnsendableError as error:
            return error
        return None

    @without_collecting()
    def measure(self, value: Any) -> int:
        """Return the most bytes that `add` would add, or raise what it would."""
        claims = len(self._spans)
        part, _ = self._dump("", value, bundler := Bundler(self.ledger))
        bundler.take_back()
        spans = self._new_spans(claims)
        del self._spans[claims:]
        self.measured = {(group[0].space, group[0].address, size_of(group)) for group in overlapping(spans)}
        return part.size + sum(size for *_, size in self.measured)

    def _pickler(self, file: io.BytesIO) -> Pickler:
        return Pickler(file, self, self.ledger)

    def _dump(self, name: str, value: Any, bundler: Bundler) -> tuple[_Part, list[tuple[int, Any]]]:
        claims, functions, classes = len(self._spans), len(self.functions), len(self.classes)
        self.notes.clear()
        self.files.clear()
        file = io.BytesIO()
        pickler = self._pickler(file)
        pickler.bundler = bundler
        try:
            pickler.dump(value)
        except Exception as error:
            bundler.take_back()
            del self._spans[claims:], self.functions[functions:], self.classes[classes:]
            if isinstance(error.__cause__, RecursionError):
                raise UnsendableError(None, "is nested too deeply to be pickled") from None
            raise UnsendableError(pickler.latest, _describe(pickler.latest, error)) from None
        notes = list(dict.fromkeys(self.notes))
        part = _Part(name, file.getvalue(), bundler.pieces, range(claims, len(self._spans)), notes)
        if problem := self._problem_with(self._new_spans(claims), part.size):
            bundler.take_back()
            del self._spans[claims:], self.functions[functions:], self.classes[classes:]
            raise UnsendableError(None, problem)
        return part, list(pickler.memo.copy().values())

    def _problem_with(self, spans: list[Span], pickled_bytes: int) -> str | None:
        """Say why a value with that memory cannot be sent, although it can be pickled."""
        if self.is_reply and pickled_bytes + sum(span.used for span in spans) > limits.VARIABLES_BYTES:
            return f"has more than the {limits.VARIABLES_BYTES // 10**9} GB that a result may have"
        for device, span in {span.device: span for span in spans}.items():
            try:
                span.synchronize()
            except RuntimeError as error:
                return f"has data on {device}, which can no longer be read ({str(error).splitlines()[0]})"
        return None

    def shared_blocks(self) -> set[int]:
        """Return the blocks from the other side that the packed arrays are views of."""
        return {place.block for span in self._spans if (place := self._atlas.find(span))}

    def sizes(self) -> dict[str, int]:
        """Return the bytes of each part. Memory that parts share counts for the first."""
        sizes = {part.name: part.size for part in self._parts}
        part_of = {self._spans[claim]: part for part in self._parts for claim in part.claims}
        for group in self._new_groups():
            first = min((part_of[span] for span in group), key=lambda part: part.claims.start)
            sizes[first.name] += size_of(group)
        return sizes

    def device_sizes(self) -> dict[str, int]:
        """Return the bytes that belong on each device, by the notebook's names for them."""
        sizes: Counter[str] = Counter()
        for group in self._new_groups():
            if group[0].device:
                sizes[placement.in_notebook(group[0].device)] += size_of(group)
        return dict(sizes)

    def overlapped_blocks(self) -> list[int]:
        """Return the blocks that both sides have, and that share bytes with memory that is about to be sent."""
        new = [span for span in self._new_spans() if not span.sparse]
        found = []
        for number, block in self.ledger.blocks.items() if new else ():
            old = block.copy_of[0] if block.copy_of else block
            start, end = old.address, old.address + old.size
            touching = (s for s in new if s.space == old.space and s.address < end and start < s.address + s.size)
            if block.intact and not block.is_superseded and any(touching):
                found.append(number)
        return found

    def _new_spans(self, first_claim: int = 0) -> list[Span]:
        """Return the claimed spans that lie in no block which the other side has."""
        return [span for span in self._spans[first_claim:] if not self._atlas.find(span)]

    def _new_groups(self) -> list[list[Span]]:
        return overlapping(self._new_spans())

    def finish(self, store: Store, **extras: Any) -> Package:
        """Write the data out. `extras`, of built-in types, reach the other side as they are."""
        about = {
            "python": RELEASE,
            "without_source": sorted(set(self.without_source)),
            "libraries": _versions(self.modules),
            "sizes": self.sizes(),
            "devices": self.device_sizes(),
            "files": dict(sorted(file for files in self.files_by_part.values() for file in files.items())),
        }
        places = {span: self._atlas.find(span) for span in self._spans}
        claims = {span: claim for claim, span in enumerate(self._spans)}
        in_order_of_loading = sorted(self._new_groups(), key=lambda group: min(claims[span] for span in group))
        groups = dict(enumerate(in_order_of_loading, self.ledger.next_block))
        blocks: dict[int, tuple[int, bool, bool, Blob]] = {}
        new = {number: block_of(group) for number, group in groups.items()}
        self.ledger.blocks |= new
        for number, blob in for_each(lambda number: new[number].save(store), new).items():
            block, group = new[number], groups[number]
            block.blob = blob
            blocks[number] = (block.size, block.writable, block.is_storage, block.blob)
            for span in group:
                offset, strides = span.address - group[0].address, block.copy_of[1].strides if block.copy_of else ()
                places[span] = Place(number, offset, bool(block.copy_of), len(group) == 1, strides)
        self.ledger.next_block += len(groups)
        index = {
            "first_part": self._first_part,
            "parts": [(part.name, store.put(part.data), part.notes) for part in self._parts],
            "pieces": {first: store.put(data) for part in self._parts for first, data in part.pieces.items()},
            "places": [tuple(places[span] or ()) for span in self._spans],
            "blocks": blocks,
            "devices": {n: placement.in_notebook(group[0].device) for n, group in groups.items() if group[0].device},
            "sources": self.sources,
            "temporaries": self._drop_temporaries(groups),
            "live_blocks": [number for number in groups if number in self.ledger.blocks],
            "extras": extras,
        }
        self._parts.clear()
        return Package(about, pickle.dumps(index, PROTOCOL))

    def _drop_temporaries(self, groups: dict[int, list[Span]]) -> list[int]:
        """Keep only the objects, and the blocks, that live on after the pickling."""
        ledger = self.ledger
        holders = {span: ledger.numbers.get(id(span.holder), -1) for span in self._spans}
        for span in self._spans:
            span.holder = None
        dropped = ledger.drop_temporaries()
        for span in self._spans:
            if (place := self._atlas.find(span)) and holders[span] in ledger.objects:
                ledger.blocks[place.block].users.append(ledger.objects[holders[span]])
        for number, group in groups.items():
            for span in group:
                span.holder = ledger.objects.get(holders[span])
            block, living = ledger.blocks[number], [span for span in group if span.holder is not None]
            block.users = [span.holder for span in living]
            if not living:
                del ledger.blocks[number]
            elif block.copy_of:
                block.owner = block.copy_of[1].owner()
            else:
                block.owner = living[0].owner() if block.is_storage else tuple(span.owner() for span in living)
        return dropped


def _versions(modules: set[str]) -> dict[str, str]:
    tops = {name.partition(".")[0] for name in modules} - set(sys.stdlib_module_names) - {"__main__"}
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in sorted(tops)}
    return {name: str(version) for name, version in found.items() if isinstance(version, str)}
