"""SQLite files, which may be open elsewhere and may have part of their data in a log beside them."""

from contextlib import closing, suppress
from pathlib import Path

HEADER = b"SQLite format 3\0"
LOG = "-wal"
BESIDE = (LOG, "-shm", "-journal")
"""The endings of the files that SQLite makes and removes beside a database."""
"""The ending of the log that a database may have beside it while it is open."""


def is_database(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:  # Whoever copies it is told.
        return file.read(len(HEADER)) == HEADER
    return False


def log_of(path: Path) -> Path:
    return path.with_name(path.name + LOG)


def fold_log(path: Path) -> None:
    """Move what is in its log into a database that nobody has open."""
    with suppress(ImportError):  # Then no Python of the job's has written to it.
        import sqlite3

        with suppress(sqlite3.Error), closing(sqlite3.connect(path)) as connection:  # The log then travels as a file.
            connection.execute("pragma wal_checkpoint(truncate)")


def copy_into(source: Path, target: Path) -> None:
    """Give a database the contents of another, in one transaction that its open connections see. Raises `OSError`."""
    import sqlite3

    def give_up_if_locked(status: int, remaining: int, total: int) -> None:
        if status in (5, 6):  # SQLITE_BUSY and SQLITE_LOCKED, after the connection's own wait.
            raise OSError(0, "a connection to it has a transaction open")

    try:
        with closing(sqlite3.connect(source)) as new, closing(sqlite3.connect(target)) as old:
            new.backup(old, progress=give_up_if_locked)
    except sqlite3.Error as error:
        raise OSError(0, str(error)) from None
