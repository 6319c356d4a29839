"""Hugging Face Datasets. What is said here of its tables was checked against 5.2.0."""

import copy
import os
import sys
from collections.abc import Iterator
from typing import Any

from ..imports import loaded
from ..variables import paths
from ..variables.reducing import Outbound, Reduction
from . import Library

_MEDIA = {"bytes", "path"}
"""The fields in which an `Image`, an `Audio` and the like are stored."""


def _reduce_table(table: Any, out: Outbound) -> Reduction | None:
    """Note a mapped table's Arrow file, and have the paths in its rows follow the project as other paths do."""
    if _is_mapped(table):  # It pickles itself as that file's path, and the steps that were applied to it.
        paths.stands_on(out, table.path)
    if not (folders := sorted(set(map(os.path.dirname, filter(os.path.isabs, media_files(table)))))):
        return None
    # A text is changed to the other side's path on its way, and bytes are not.
    state = (table.__getstate__(), {os.fsencode(folder): folder for folder in folders})
    return object.__new__, (type(table),), state, None, None, restore_table


def restore_table(table: Any, content: tuple[Any, dict[bytes, str]]) -> None:
    """Fill a table, with the folders of its media files as this side has them."""
    state, folders = content
    table.__setstate__(state)
    moves = {os.fsdecode(old): new for old, new in folders.items() if os.fsdecode(old) != new}
    for index, field in enumerate(table.schema) if moves else ():
        if any(_files_in(table.column(index))):
            column = sys.modules["pyarrow"].array(_moved(table.column(index).to_pylist(), moves), field.type)
            vars(table).update(vars(table.set_column(index, field, column)))


def media_files(table: Any) -> list[str]:
    """List the files of the images, sounds and the like of which a table has only the paths."""
    return [path for column in table.columns for path in _files_in(column)]


def _files_in(column: Any) -> Iterator[str]:
    types = sys.modules["pyarrow"].types
    if "path" not in str(column.type):
        return
    for array in getattr(column, "chunks", [column]):
        if not types.is_struct(array.type):
            yield from _files_in(array.flatten()) if hasattr(array, "flatten") else ()
        elif {field.name for field in array.type} == _MEDIA:
            yield from array.field("path").filter(array.field("bytes").is_null()).drop_null().to_pylist()
        else:
            yield from (path for inner in array.flatten() for path in _files_in(inner))


def _moved(value: Any, moves: dict[str, str]) -> Any:
    if isinstance(value, list):
        return [_moved(each, moves) for each in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == _MEDIA and value["path"] and value["bytes"] is None:
        folder, name = os.path.split(value["path"])
        return value | {"path": os.path.join(moves.get(folder, folder), name)}
    return {key: _moved(each, moves) for key, each in value.items()}


def _is_mapped(obj: Any) -> bool:
    return issubclass(type(obj), loaded("datasets.table.MemoryMappedTable"))


def with_its_rows(obj: Any) -> Reduction | None:
    """Reduce a table so that it needs no file, for an export. None for any other object."""
    return (loaded("datasets.table.InMemoryTable"), (obj.table,)) if _is_mapped(obj) else None


def rows_in_memory(dataset: Any, start: int, stop: int) -> Any:
    """Copy some rows into a `Dataset` that needs no file, and that pickles none of the other rows."""
    arrow = sys.modules["pyarrow"]
    rows, sink = dataset.with_format("arrow")[start:stop], arrow.BufferOutputStream()
    with arrow.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_table(rows)
    own = copy.copy(dataset)
    own._data = loaded("datasets.table.InMemoryTable")(arrow.ipc.open_stream(sink.getvalue()).read_all())
    own._indices, own._indexes, own._fingerprint = None, {}, os.urandom(8).hex()
    return own


LIBRARY = Library(reducers={"datasets.table.TableBlock": _reduce_table})
