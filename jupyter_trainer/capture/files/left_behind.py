"""Warns of the files that a remote job has written and that have ended with its instances."""

import json
import mmap
import os
from collections.abc import Container, Iterator
from pathlib import Path

from ...jobs.folder import JobFolder
from ...runtime.folder import archives
from ...runtime.protocol.wire import Message


def warnings(folder: JobFolder, returned: Container[str]) -> Iterator[str]:
    """`returned` are the names that have arrived. What every node writes, such as a download, is not missed."""
    for record in _records(folder.journal) if folder.source.exists() else ():
        names = record["names"]
        if record["reason"] == "node":
            names = [name for name in names if name not in returned and not (folder.path / name).exists()]
            names = [name.removeprefix("work/") for name in names]
            text = f"Node {record['node']} wrote {{}}, which did not reach node 0. Write it to a --data mount."
        elif record["reason"] == "outside":
            names = [name for name in names if not _is_written_here(name, folder)]
            text = "The job wrote {} outside the project, and that is too large to keep. Write it to a relative path."
        else:
            text = "These files of the job's cannot be read or named, and stay behind: {}."
        if names:
            yield text.replace("{}", archives.listing(names))


def _is_written_here(path: str, folder: JobFolder) -> bool:
    """Tell whether the job wrote that file on this machine, as a backend's instances may see its files."""
    return os.path.exists(path) and os.path.getctime(path) >= folder.record.created


def _records(journal: Path) -> Iterator[Message]:
    """Find them without parsing a log that may be huge. Within a record's text, the quotes would be escaped."""
    if not journal.exists() or not journal.stat().st_size:
        return
    with journal.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        end = 0
        while (found := data.find(b'"unreturned"', end)) >= 0 and (end := data.find(b"\n", found)) >= 0:
            record = json.loads(data[data.rfind(b"\n", 0, found) + 1 : end])
            if record["kind"] == "unreturned":
                yield record
