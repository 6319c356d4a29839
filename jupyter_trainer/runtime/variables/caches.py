"""A function's `lru_cache` travels with its entries, in both directions.

CPython has no way to read or set those. The collector's view of the object shows them, and they are set by calling it
while another function answers. Checked with Python 3.10 to 3.13.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import pickle
import threading
from functools import partial
from importlib import import_module
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from . import own_modules, placement
from .definitions import is_importable
from .functions import rebuild_cache
from .reducing import THE_UNPACKER, Outbound, Reduction

if TYPE_CHECKING:
    from .unpacking import Unpacker

Entry = list[Any]
"""A call's positional arguments, its keyword arguments and its result."""
_HITS, _MISSES = -1, 2
"""The offsets of the counters in the cache object, in words from its function."""


def reduce_cache(cache: Any, out: Outbound) -> Reduction | None:
    """A library's cache is left to the library."""
    if not is_importable(cache):
        make: Any = (rebuild_cache, (cache.__wrapped__, cache.cache_parameters()))
    elif own_modules.is_users(cache.__module__):
        make = (rebuild_imported_cache, (THE_UNPACKER, cache.__module__, cache.__qualname__, out.is_reply))
    else:
        return None
    hits, misses, *_ = cache.cache_info()
    return *make, (THE_UNPACKER, _entries(cache), hits, misses), None, None, restore_cache


def rebuild_imported_cache(unpacker: Unpacker, module: str, name: str, is_reply: bool) -> Any:
    cache = attrgetter(name)(import_module(module))
    if not (is_reply or placement.is_job()):  # The notebook is reading a job's inputs again, and keeps its own entries.
        unpacker.reused.add(id(cache))
    return cache


def restore_cache(cache: Any, state: tuple[Unpacker, list[Entry], int, int]) -> None:
    unpacker, entries, hits, misses = state
    if id(cache) not in unpacker.reused:
        # An argument may still be half built, and not yet have its hash.
        unpacker.when_whole(partial(_fill, cache, entries, hits, misses))


def _entries(cache: Any) -> list[Entry]:
    """List the cache's entries, beginning with the one that was used longest ago."""
    _, _, limit, count = cache.cache_info()
    if not count:
        return []
    held = [each for each in gc.get_referents(cache) if each is not type(cache)]
    if limit is None:
        pairs = list(next(each for each in held if type(each) is dict).items())
    else:
        # A limited cache reports each link's key and result, and since Python 3.10 also the link's class.
        links = [each for each in held if not (type(each) is type and each.__name__ == "_lru_list_elem")]
        pairs = list(zip(links[: 2 * count : 2], links[1 : 2 * count : 2], strict=True))
    return [[*_arguments(key, is_typed=cache.cache_parameters()["typed"]), result] for key, result in pairs]


def _arguments(key: Any, *, is_typed: bool) -> tuple[list[Any], dict[str, Any]]:
    """A key is the arguments, a mark, each keyword with its value, and in a typed cache the classes of all values."""
    if type(key) is not tuple:
        return [key], {}
    at = next((index for index, item in enumerate(key) if item is _keyword_mark()), None)
    if at is None:
        return list(key[: len(key) // 2] if is_typed else key), {}
    count = (len(key) - 2 * at - 1) // 3 if is_typed else (len(key) - at - 1) // 2
    keywords = key[at + 1 : at + 1 + 2 * count]
    return list(key[:at]), dict(zip(keywords[::2], keywords[1::2], strict=True))


@functools.cache
def _keyword_mark() -> object:
    return next(each for each in gc.get_referents(_keyword_mark) if type(each) is object)


def _fill(cache: Any, entries: list[Entry], hits: int, misses: int) -> None:
    cache.cache_clear()
    if not (entries or hits or misses):
        return
    function, thread, results = cache.__wrapped__, threading.get_ident(), list[Any]()

    def answer(*arguments: Any, **keywords: Any) -> Any:
        return results[-1] if threading.get_ident() == thread else function(*arguments, **keywords)

    words = (ctypes.c_size_t * (type(cache).__basicsize__ // ctypes.sizeof(ctypes.c_size_t))).from_address(id(cache))
    if id(function) not in words:
        raise pickle.UnpicklingError(f"the cache of {cache.__qualname__}() cannot be filled in this Python")
    at = list(words).index(id(function))
    words[at] = id(answer)
    try:
        for arguments, keywords, result in entries:
            results.append(result)
            cache(*arguments, **keywords)
    finally:
        words[at] = id(function)
    if (words[at + _HITS], words[at + _MISSES]) == cache.cache_info()[:2]:
        words[at + _HITS], words[at + _MISSES] = hits, misses
