"""Marks what a rank may leave behind, so that it can be found when the rank is gone."""

import functools
from pathlib import Path
from typing import Any

from ..folder.scratch import SHARED_MEMORY, hold_mark
from ..imports import when_imported
from . import link


def install() -> None:
    # A child that is forked keeps the mark, as one that is started keeps the environment.
    hold_mark(link.scratch())
    when_imported("multiprocessing.shared_memory", _mark_shared_memory)


def _mark_shared_memory(module: Any) -> None:
    """Python's own resource tracker is killed with the job's other processes, before it can remove anything."""
    begin = module.SharedMemory.__init__

    @functools.wraps(begin)
    def begin_and_mark(self: Any, name: str | None = None, create: bool = False, *more: Any, **options: Any) -> None:
        begin(self, name, create, *more, **options)
        if create and options.get("track", True):
            Path(link.scratch(), SHARED_MEMORY + self.name.lstrip("/")).touch()

    module.SharedMemory.__init__ = begin_and_mark
