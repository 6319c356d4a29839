"""Helps with graphs of millions of small objects, where any Python code that runs once per object is felt."""

import gc
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any

CONTAINERS = {list, dict, set, tuple, frozenset}
RUN = 500
"""The number of containers to look at in one go, so few that they stay in the processor's cache."""


@contextmanager
def without_collecting() -> Iterator[None]:
    """While many objects are made and none is dropped, the garbage collector would walk them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def of_classes(objects: Collection[Any], is_wanted: Callable[[type], Any]) -> list[Any]:
    """Return the objects whose class is wanted. Each class is asked about once."""
    wanted = set(filter(is_wanted, set(map(type, objects))))
    return list(compress(objects, map(wanted.__contains__, map(type, objects)))) if wanted else []
