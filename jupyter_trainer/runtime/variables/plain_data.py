"""A large list or dict of built-in data travels as a bundle: a pickle that runs no Python code for each object.

Its containers are numbered in the ledger like any others, so they keep their identity, and changes to them are found.
"""

import gc
import io
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, compress, islice, pairwise
from typing import Any, BinaryIO

from .bulk import CONTAINERS, RUN
from .ledger import LONG_TEXT, SCALARS, TEXTS, Ledger

MANY = 1000
"""The length from which a list or dict is looked at."""
_DEEPEST = 50
_RECORD_LENGTH = 50
_MOST_SHARED = 500
"""Each piece begins by referring to all of them."""
_EMPTY = ()
_FIRST_INDEX = 1 << 31
"""Within a part, the indexes of pickle's own memo stay below this."""
_PROTOCOL = 5
_LEAVES = SCALARS | TEXTS
_HELD_ONCE = max(map(sys.getrefcount, [object()])) + 2
"""The reference count of an item of a list, if only its container and the survey's `members` have it besides."""

Bundle = list[Any]
"""The number of its first object; the objects that it only refers to; and a pickle of its own objects.

In place of that pickle there may be whether it is a dict, its *pieces* and their offsets. A piece is a pickle of one
run of its members. Pickle's memo of each stays in the processor's cache. Without pieces, a job that reads large data
takes a fifth to a half longer, and the kernel needs a third more memory.
None in their place means that they are stored beside the part, which saves each side a copy of them all.
"""
PickTexts = Callable[[list[str]], list[str]]


class _NotPlainError(Exception):
    """The part's own pickler must see to it."""


class Bundler:
    """Makes the bundles of one part. Their objects enter the ledger at once, for the rest of the part to refer to."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._first = self._next = (ledger.next_part << 32) + _FIRST_INDEX
        self.met: set[int] = set()
        """The ids of the containers that the part's own pickle has, and that a bundle must not have again."""
        self.pieces: dict[int, bytes] = {}
        """The pieces of each bundle that has any, by the number of its first object."""

    def take_back(self) -> None:
        """Remove the bundles' objects from the ledger, as their part is not sent after all."""
        self._ledger.forget(range(self._first, self._next))

    def bundle(self, root: Any, own: set[int], special_texts: PickTexts) -> Bundle | None:
        """Bundle `root`, or return None if it holds anything but built-in data and objects that both sides have.

        Those objects are left to the part's own pickler, as are those whose id is in `own`, and the `special_texts`.
        """
        try:
            survey = _Survey(root, self._ledger, own, self.met, special_texts)
        except _NotPlainError:
            return None
        inside = survey.inside
        first, self._next = self._next, self._next + len(inside)
        data: bytes | tuple[Any, ...]
        # A session keeps no batches, and so has no use for pieces.
        if survey.is_divisible and self._ledger.keeps_batches:
            outside = tuple((survey.outside | survey.shared_texts).values())
            runs = zip(_runs(_all_members(root)), pairwise(survey.ends), strict=True)
            self.pieces[first], offsets = _dumps(((run, inside[start:end]) for run, (start, end) in runs), outside)
            data = (type(root) is dict, None, *offsets)
        else:
            outside = tuple(survey.outside.values())
            data, _ = _dumps([inside], outside)
        self._ledger.enter_bundle(first, inside)
        self.met |= {id(outside), id(data)}  # So that the batches are not sorted, only to be searched for these.
        return [first, outside, data]


def _dumps(values: Iterable[Any], outside: tuple[Any, ...]) -> tuple[bytes, list[int]]:
    """Pickle each value, and return the pickles end to end with the offsets between them."""
    file, offsets = io.BytesIO(), [0]
    for value in values:
        pickler = pickle.Pickler(file, _PROTOCOL)
        pickler.memo = {id(obj): (index, obj) for index, obj in enumerate(outside)}
        pickler.dump(value)
        offsets.append(file.tell())
    return file.getvalue(), offsets


class _Survey:
    """Walks what `root` holds: one run of its members after the other, and each level by level."""

    def __init__(self, root: Any, ledger: Ledger, own: set[int], met: set[int], special_texts: PickTexts) -> None:
        self._ledger, self._own, self._met, self._special_texts = ledger, own, met, special_texts
        self._seen, self._is_tree = {id(root)}, True
        self.inside = [root]
        """The containers that go into the bundle, in order."""
        self.ends = [1]
        """The indexes in `inside` at which the root ends, and then the containers of each run."""
        self.outside: dict[int, Any] = {}
        self.shared_texts: dict[int, Any] = {}
        """The short ones that have several holders, for as long as it `is_divisible`."""
        for run in _runs(_all_members(root)):
            self._walk(run)
            self.ends.append(len(self.inside))

    @property
    def is_divisible(self) -> bool:
        """Whether the runs have only a few objects in common, and none of its own containers."""
        return self._is_tree and len(self.outside) + len(self.shared_texts) <= _MOST_SHARED

    def _walk(self, run: list[Any]) -> None:
        level: Iterable[list[Any]] = [run]
        for _ in range(_DEEPEST):
            containers = [*chain.from_iterable(map(self._new_containers, level))]
            if not containers:
                return
            self.inside += containers
            level = _members(containers, self._special_texts)
        raise _NotPlainError

    def _new_containers(self, members: list[Any]) -> list[Any]:
        objects, texts = _sort_out(members)
        self.outside |= _by_id(_staying_outside(texts, self._special_texts))
        if self.is_divisible:
            self.shared_texts |= _by_id(_with_other_holders(texts))
        # What has a single holder cannot have been met before, here or in an earlier part.
        if _with_other_holders(objects):
            objects = self._not_met_before([each for each in objects if each is not _EMPTY])
        if not set(map(type, objects)) <= CONTAINERS:
            raise _NotPlainError
        return objects

    def _not_met_before(self, objects: list[Any]) -> list[Any]:
        """Leave out repeats, and the objects that both sides have, which stay outside."""
        ledger, found = self._ledger, _by_id(objects)
        if found:
            ledger.spell_out(ledger.batches)
        known = (found.keys() & ledger.numbers.keys()) | (found.keys() & self._own)
        self.outside |= {key: found.pop(key) for key in known}
        new = {key: obj for key, obj in found.items() if key not in self._seen}
        if not self._met.isdisjoint(new):
            raise _NotPlainError
        self._is_tree &= len(new) == len(found)
        self._seen.update(new)
        return list(new.values())


def _with_other_holders(objects: list[Any]) -> list[Any]:
    """Return the objects that anything holds besides their container, a run and this list."""
    if max(map(sys.getrefcount, objects), default=0) <= _HELD_ONCE:
        return []
    return list(compress(objects, [*map(_HELD_ONCE.__lt__, map(sys.getrefcount, objects))]))


def _by_id(objects: list[Any]) -> dict[int, Any]:
    return dict(zip(map(id, objects), objects, strict=True))


def _all_members(root: Any) -> Iterable[Any]:
    return chain(root, root.values()) if type(root) is dict else root


def _runs(members: Iterable[Any]) -> Iterator[list[Any]]:
    members = iter(members)
    while run := list(islice(members, 4 * RUN)):
        yield run


def _members(holders: list[Any], special_texts: PickTexts) -> Iterator[list[Any]]:
    """Yield the containers' members in runs. Of equal keys that are ordinary texts, one may stand for all."""
    for start in range(0, len(holders), RUN):
        containers = holders[start : start + RUN]
        dicts = [each for each in containers if type(each) is dict]
        keys = _ordinary_keys(dicts, special_texts) if len(dicts) == len(containers) else None
        yield from [keys] if keys else _runs(chain.from_iterable(containers))
        yield from _runs(chain.from_iterable(map(dict.values, dicts)))


def _ordinary_keys(dicts: list[Any], special_texts: PickTexts) -> list[Any] | None:
    """Return the distinct keys, if the dicts are small and each key is a short text that needs no translating.

    Without this short cut, records take twice as long to pack.
    """
    size = sum(map(len, dicts))
    # The collector reports a dict's values, and its keys too unless each is a plain `str`.
    if size > _RECORD_LENGTH * RUN or len(gc.get_referents(*dicts)) != size:
        return None
    objects, texts = _sort_out(keys := list(set().union(*dicts)))
    return None if objects or _staying_outside(texts, special_texts) else keys


def _sort_out(members: list[Any]) -> tuple[list[Any], list[Any]]:
    """Return two new lists: the members that are neither numbers nor texts, and the texts."""
    classes = set(map(type, members))
    objects = [each for each in members if type(each) not in _LEAVES] if classes - _LEAVES else []
    if classes <= TEXTS:
        return objects, members.copy()
    return objects, [each for each in members if type(each) in TEXTS] if classes & TEXTS else []


def _staying_outside(texts: list[Any], special_texts: PickTexts) -> list[Any]:
    """Return the texts to keep out of a bundle: the special ones, and long ones, which would be copied twice."""
    if bytes not in set(map(type, texts)) and max(map(len, texts), default=0) < LONG_TEXT:
        return special_texts(texts)
    strings = [each for each in texts if type(each) is str and len(each) < LONG_TEXT]
    return [each for each in texts if len(each) >= LONG_TEXT] + special_texts(strings)


def unbundle(bundle: Bundle, ledger: Ledger, open_pieces: Callable[[int], BinaryIO]) -> Any:
    first, outside, data = bundle
    if isinstance(data, bytes):
        inside = _loads(data, outside)
    else:
        is_dict, pieces, *offsets = data
        inside = _join(outside, is_dict, open_pieces(first) if pieces is None else io.BytesIO(pieces), offsets)
    if first in ledger.objects:  # From an attempt to load the part that has failed.
        ledger.forget(range(first, first + len(inside)))
    ledger.enter_bundle(first, inside)
    return ledger.objects[first]


def _join(outside: tuple[Any, ...], is_dict: bool, pieces: BinaryIO, offsets: list[int]) -> list[Any]:
    members: list[Any] = []
    containers: list[Any] = [members]
    for start, end in pairwise(offsets):
        run, inside = _loads(pieces.read(end - start), outside)
        members += run
        containers += inside
    if is_dict:
        half = len(members) // 2
        containers[0] = dict(zip(members[:half], members[half:], strict=True))
    return containers


def _loads(data: bytes, outside: tuple[Any, ...]) -> Any:
    # An unpickler's memo cannot be set, so a few opcodes ahead of the data fill it.
    into_memo = pickle.NONE + pickle.BINPERSID + pickle.MEMOIZE + pickle.POP
    return _Unpickler(into_memo * len(outside) + data, outside).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, outside: Iterable[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._outside = iter(outside)

    def persistent_load(self, pid: None) -> Any:
        return next(self._outside)
