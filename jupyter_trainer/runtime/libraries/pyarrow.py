"""PyArrow. Checked with 27.0. A data set pickles as its fragments, and a fragment as a call with its file's path."""

from typing import Any

from ..imports import loaded
from ..variables import scans
from ..variables.reducing import Outbound, Reduction
from . import Library


def _reduce_fragment(fragment: Any, out: Outbound) -> Reduction | None:
    if not isinstance(fragment.filesystem, loaded("pyarrow._fs.LocalFileSystem")):
        return None
    make, (path, *others) = fragment.__reduce__()
    return rebuild_fragment, (make, scans.pack(path, out), *others)


def rebuild_fragment(make: Any, source: scans.Source, *others: Any) -> Any:
    return make(scans.unpack(source), *others)


# By the modules that define them, as loading a fragment does not import `pyarrow.dataset`.
LIBRARY = Library(reducers={"pyarrow._dataset.FileFragment": _reduce_fragment})
