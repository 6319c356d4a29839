"""A large list or dict of built-in data travels as a bundle: a pickle that runs no Python code for each object.

Its containers are numbered in the ledger like any others, so they keep their identity, and changes to them are found.
"""

import gc
import io
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

from .bulk import CONTAINERS, RUN
from .ledger import LONG_TEXT, SCALARS, TEXTS, Ledger

MANY = 1000
"""The length from which a list or dict is looked at."""
_DEEPEST = 50
_RECORD_LENGTH = 50
_FIRST_INDEX = 1 << 31
"""Within a part, the indexes of pickle's own memo stay below this."""
_PROTOCOL = 5
_LEAVES = SCALARS | TEXTS
_HELD_ONCE = max(map(sys.getrefcount, [object()])) + 2
"""The reference count of an item of a list, if only its container and the survey's `members` have it besides."""

Bundle = list[Any]
"""The number of its first object; the objects that it only refers to; and a pickle of its own objects."""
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

    def take_back(self) -> None:
        """For a part that is not sent after all."""
        self._ledger.forget(range(self._first, self._next))

    def bundle(self, root: Any, own: set[int], special_texts: PickTexts) -> Bundle | None:
        """None if `root` holds anything but built-in data and objects that both sides have.

        Those objects are left to the part's own pickler, as are those whose id is in `own`, and the `special_texts`.
        """
        try:
            inside, outside = self._survey(root, own, special_texts)
        except _NotPlainError:
            return None
        first, self._next = self._next, self._next + len(inside)
        self._ledger.enter_bundle(first, inside)
        file = io.BytesIO()
        pickler = pickle.Pickler(file, _PROTOCOL)
        pickler.memo = {id(obj): (index, obj) for index, obj in enumerate(outside)}
        pickler.dump(inside)
        return [first, outside, file.getvalue()]

    def _survey(self, root: Any, own: set[int], special_texts: PickTexts) -> tuple[list[Any], tuple[Any, ...]]:
        """Walk what `root` holds, level by level. Returns its containers in order, and what stays outside."""
        inside, outside, seen, done = [root], dict[int, Any](), {id(root), id(())}, 0
        for _ in range(_DEEPEST):
            level, done = inside[done:], len(inside)
            for members in _members(level, special_texts):
                objects, texts = _sort_out(members, special_texts)
                outside |= _by_id(texts)
                # What has a single holder cannot have been met before, here or in an earlier part.
                if max(map(sys.getrefcount, objects), default=0) > _HELD_ONCE:
                    found = {key: obj for key, obj in _by_id(objects).items() if key not in seen}
                    seen.update(found)
                    outside |= self._take_known(found, own)
                    objects = list(found.values())
                if not set(map(type, objects)) <= CONTAINERS:
                    raise _NotPlainError
                inside += objects
            if done == len(inside):
                return inside, tuple(outside.values())
        raise _NotPlainError

    def _take_known(self, found: dict[int, Any], own: set[int]) -> dict[int, Any]:
        """Take the objects that both sides have out of `found`."""
        if found:
            self._ledger.spell_out(self._ledger.batches)
        known = {key: found.pop(key) for key in (found.keys() & self._ledger.numbers.keys()) | (found.keys() & own)}
        if not self.met.isdisjoint(found):
            raise _NotPlainError
        return known


def _by_id(objects: list[Any]) -> dict[int, Any]:
    return dict(zip(map(id, objects), objects, strict=True))


def _members(holders: list[Any], special_texts: PickTexts) -> Iterator[list[Any]]:
    """What they hold, in runs. Keys that are ordinary texts may be left out."""
    for start in range(0, len(holders), RUN):
        containers = holders[start : start + RUN]
        dicts = [each for each in containers if type(each) is dict]
        are_records = len(dicts) == len(containers) and _have_ordinary_keys(dicts, special_texts)
        for parts in ([] if are_records else containers, map(dict.values, dicts)):
            members = chain.from_iterable(parts)
            while run := list(islice(members, 4 * RUN)):
                yield run


def _have_ordinary_keys(dicts: list[Any], special_texts: PickTexts) -> bool:
    """Whether they are small, and each key is a short text with no meaning to us. Equal keys are looked at once."""
    size = sum(map(len, dicts))
    # The collector reports a dict's values, and its keys too unless each is a plain `str`.
    if size > _RECORD_LENGTH * RUN or len(gc.get_referents(*dicts)) != size:
        return False
    return not any(_sort_out(list(set().union(*dicts)), special_texts))


def _sort_out(members: list[Any], special_texts: PickTexts) -> tuple[list[Any], list[Any]]:
    """What is neither a number nor a text; and the texts that stay outside. A long one would only be copied twice."""
    classes = set(map(type, members))
    objects = [each for each in members if type(each) not in _LEAVES] if classes - _LEAVES else []
    strings = members if classes == {str} else [each for each in members if type(each) is str]
    if bytes not in classes and max(map(len, strings), default=0) < LONG_TEXT:
        return objects, special_texts(strings)
    long_texts = [each for each in members if type(each) in TEXTS and len(each) >= LONG_TEXT]
    return objects, long_texts + special_texts([each for each in strings if len(each) < LONG_TEXT])


def unbundle(bundle: Bundle, ledger: Ledger) -> Any:
    first, outside, data = bundle
    # An unpickler's memo cannot be set, so a few opcodes ahead of the data fill it.
    into_memo = pickle.NONE + pickle.BINPERSID + pickle.MEMOIZE + pickle.POP
    inside = _Unpickler(into_memo * len(outside) + data, outside).load()
    if first in ledger.objects:  # From an attempt to load the part that has failed.
        ledger.forget(range(first, first + len(inside)))
    ledger.enter_bundle(first, inside)
    return inside[0]


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, outside: Iterable[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._outside = iter(outside)

    def persistent_load(self, pid: None) -> Any:
        return next(self._outside)
