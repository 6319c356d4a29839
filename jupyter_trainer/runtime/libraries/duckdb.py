"""DuckDB. Checked with 2.0.

`duckdb.sql` and its like work on a connection inside the library. Its settings travel, and its tables cannot.
"""

import re
import sys
from functools import cache
from typing import Any

from . import Library, Setting

_OBJECTS = """
select table_name from duckdb_tables() where not internal
union all select view_name from duckdb_views() where not internal
union all select sequence_name from duckdb_sequences()
union all select function_name from duckdb_functions() where not internal
union all select variable.name from duckdb_variables() variable
union all select database_name from duckdb_databases() where not internal and database_name != 'memory'
"""
_IN_FILES = """
select database_name from duckdb_databases() where path is not null
union all select table_name from duckdb_tables() join duckdb_databases() using (database_oid) where path is not null
"""
_SETTINGS = "select name, value from duckdb_settings()"
_OF_THE_MACHINE = re.compile(r".*(thread|memory|directory|progress|profil|search_path|schema).*")
_CREDENTIAL = re.compile(r".*(secret|password|token|_key).*")

_reported: list[str] = []


def _column(query: str) -> list[str]:
    return list(dict.fromkeys(row[0] for row in _rows(sys.modules["duckdb"], query)))


def _rows(connection: Any, query: str) -> list[tuple[Any, ...]]:
    """`execute` would drop a result that the notebook has yet to fetch."""
    return list(connection.sql(query).fetchall())


@cache
def _defaults() -> set[tuple[Any, ...]]:
    with sys.modules["duckdb"].connect() as fresh:
        return set(_rows(fresh, _SETTINGS))


def _changed_settings() -> dict[str, str]:
    changed = dict(set(_rows(sys.modules["duckdb"], _SETTINGS)) - _defaults())
    return {name: changed[name] for name in sorted(changed) if not _OF_THE_MACHINE.fullmatch(name)}


def _read_settings(duckdb: Any) -> dict[str, str]:
    return {name: value for name, value in _changed_settings().items() if not _CREDENTIAL.fullmatch(name)}


def _write_settings(duckdb: Any, settings: dict[str, str]) -> None:
    present = _read_settings(duckdb)
    for name in present.keys() - settings.keys():
        duckdb.sql(f'reset "{name}"')
    for name, value in settings.items() - present.items():
        duckdb.sql(f'set "{name}" = ?', params=[value])


def _obstacle(texts: set[str]) -> str | None:
    if "connect" in texts and "default_connection" not in texts and ":default:" not in texts:
        return None
    if names := _column(_OBJECTS):
        return (
            f"duckdb's own connection holds {', '.join(names[:5])}, which a job would lack. Keep such tables in a "
            'file, and open it inside the cell with duckdb.connect("NAME.duckdb"); or take the rows out as a data '
            "frame in a plain cell, and use that."
        )
    code = " ".join(texts).lower()
    if names := [name for name in _changed_settings() if _CREDENTIAL.fullmatch(name) and name.lower() not in code]:
        return f"duckdb has been given {', '.join(names)}, which no job stores. SET that inside this cell."
    return None


def _lost_state() -> list[str]:
    """Name what is new since the last cell, as a session's connection lasts."""
    saved = _column(_IN_FILES)
    names = [name for name in _column(_OBJECTS) if name not in saved and name not in _reported]
    _reported[:] = _column(_OBJECTS)
    if not names:
        return []
    return [
        f"The cell has left {', '.join(names[:5])} in duckdb's own connection, which the notebook does not share. Keep "
        'such tables in a file, with duckdb.connect("NAME.duckdb"); or drop them at the end of the cell.'
    ]


LIBRARY = Library(
    settings={"duckdb's settings": Setting("duckdb", _read_settings, _write_settings)},
    obstacle=_obstacle,
    after_cell=_lost_state,
)
