"""Marks what a rank may leave behind, so that it can be found when the rank is gone."""

import functools
import os
from pathlib import Path
from typing import Any

from .. import system
from ..folder.scratch import SHARED_MEMORY, hold_mark
from ..imports import when_imported
from . import link


def install() -> None:
    system.begin_rank()
    # A child that is forked keeps the mark, as one that is started keeps the environment.
    hold_mark(link.scratch())
    when_imported("multiprocessing.shared_memory", _mark_shared_memory)
    when_imported("multiprocessing.resource_tracker", _silence_tracker)


def _silence_tracker(module: Any) -> None:
    """Keep Python's resource tracker from starting, in this process and in its children.

    As the rank ends, the tracker would remove all shared memory that the rank has opened, even the notebook's.
    `_fd` is the pipe to the tracker, which `multiprocessing.spawn` sets in the same way (checked on 3.11 to 3.13).
    """
    module._resource_tracker._fd = os.open(os.devnull, os.O_WRONLY)


def _mark_shared_memory(module: Any) -> None:
    """Note each block that the job makes, which the worker then removes, even if the rank is killed."""
    begin = module.SharedMemory.__init__

    @functools.wraps(begin)
    def begin_and_mark(self: Any, name: str | None = None, create: bool = False, *more: Any, **options: Any) -> None:
        begin(self, name, create, *more, **options)
        if create and options.get("track", True):
            Path(link.scratch(), SHARED_MEMORY + self.name.lstrip("/")).touch()

    module.SharedMemory.__init__ = begin_and_mark
