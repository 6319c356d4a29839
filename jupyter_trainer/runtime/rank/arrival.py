"""Lets a rank load its inputs while their chunks are still on their way.

Only a job with one node does, as ranks start together. A session's cell does not, as ending an upload must not cost the
session its ranks.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..folder.layout import Layout
from ..variables.store import Store

_LOOK_S = 0.005
_MAPPED_BYTES = 64 << 20


class _ArrivingStore(Store):
    def __init__(self, layout: Layout) -> None:
        super().__init__(layout.data, maps_from=_MAPPED_BYTES)
        self._layout = layout

    def path_of(self, name: str) -> Path:
        path = super().path_of(name)
        while self._layout.is_arriving and not path.exists():
            time.sleep(_LOOK_S)
        return path


@contextmanager
def store_of_inputs(layout: Layout) -> Iterator[Store]:
    """Yield the store, and wait at the end until all has arrived, so that no cell or error precedes the job's start."""
    try:
        yield _ArrivingStore(layout) if layout.is_arriving else Store(layout.data, maps_from=_MAPPED_BYTES)
    finally:
        while layout.is_arriving:
            time.sleep(_LOOK_S)
