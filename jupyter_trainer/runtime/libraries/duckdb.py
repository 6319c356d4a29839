"""DuckDB. Checked with 2.0.

`duckdb.sql` and its like work on a connection inside the library. What that holds cannot travel, in either direction.
"""

import re
import sys
from typing import Any

from ...errors import TrainerError
from . import Library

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


def _column(query: str) -> list[str]:
    return list(dict.fromkeys(row[0] for row in _rows(sys.modules["duckdb"], query)))


def _rows(connection: Any, query: str) -> list[tuple[Any, ...]]:
    """`execute` would drop a result that the notebook has yet to fetch."""
    return list(connection.sql(query).fetchall())


def _changed_settings() -> list[str]:
    duckdb = sys.modules["duckdb"]
    with duckdb.connect() as fresh:
        changed = dict(set(_rows(duckdb, _SETTINGS)) - set(_rows(fresh, _SETTINGS)))
    return sorted(name for name in changed if not _OF_THE_MACHINE.fullmatch(name))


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
    if names := [name for name in _changed_settings() if name.lower() not in code]:
        return f"duckdb's own connection has been SET to another {', '.join(names)}. Repeat that inside this cell."
    return None


def _refuse_to_lose_tables(namespace: dict[str, Any], has_succeeded: bool) -> None:
    saved = _column(_IN_FILES) if has_succeeded else []
    if has_succeeded and (names := [name for name in _column(_OBJECTS) if name not in saved]):
        raise TrainerError(
            f"The cell has left {', '.join(names[:5])} in duckdb's own connection, which ends with the job. Keep such "
            'tables in a file, with duckdb.connect("NAME.duckdb"); or drop them at the end of the cell.'
        )


LIBRARY = Library(obstacle=_obstacle, finish_cell=_refuse_to_lose_tables)
