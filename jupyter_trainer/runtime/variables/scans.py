"""The sources of lazy tables, such as polars' and pyarrow's. A source is a file, a folder or a pattern.

Compiled code reads these, so a remote job cannot fetch them as they are opened. A folder or a pattern would then
give only the rows of those files that happen to be there.
"""

import os
from glob import has_magic
from pathlib import Path

from ..folder.listings import is_secret
from . import paths
from .reducing import Outbound

Source = tuple[bytes, str]
"""A source as the table spells it, and where it is. An absolute path follows the project, unless it is bytes."""

in_use: set[str] = set()
"""The absolute sources of the tables that this process has loaded, or has made in a remote job."""


def files_of(source: str) -> list[str]:
    """List the files that a source stands for. As in polars, a wildcard also matches a leading dot."""
    if os.path.isfile(source):
        return [source]
    folder = folder_of(source)
    pattern = os.path.relpath(source, folder) if folder != source else "**"
    try:
        found = Path(folder).glob(f"{pattern}/*" if pattern.endswith("**") else pattern)
        return [str(path) for path in found if os.path.isfile(path)]
    except ValueError:  # It is no pattern, which the library will say.
        return []


def folder_of(source: str) -> str:
    """Cut a source off before its first wildcard."""
    while has_magic(source) and not os.path.isdir(source):
        source = os.path.dirname(source)
    return source


def pack(text: str, out: Outbound) -> Source:
    """Note the files of a source, from a reducer. A job's are not brought back, as they may be of any size."""
    if out.is_reply:
        return os.fsencode(text), text
    paths.stands_on(out, place := os.path.abspath(text))
    if not os.path.isfile(place):
        # A single file can be sent from outside the project, to another path. Several must keep their folder.
        paths.stands_on(out, folder := folder_of(place))
        for path in files_of(place):
            if not is_secret(path.removeprefix(folder)):
                paths.stands_on(out, path)
    return os.fsencode(text), place


def unpack(source: Source) -> str:
    """Spell a source for this side. A relative one stays as it is, unless its files are at another path here."""
    text, place = os.fsdecode(source[0]), os.path.abspath(source[1])
    in_use.add(place)
    is_moved = os.path.abspath(text) != place and (os.path.isabs(text) or os.path.exists(folder_of(place)))
    return place if is_moved else text
