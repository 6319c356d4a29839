"""The Files tab of a card: a bounded list of what a remote job has written, and fetching one of those."""

from collections import Counter
from posixpath import dirname

from .. import console
from ..client.job import Job
from ..jobs import json_types

_MOST_ROWS = 200


def page(job: Job, search: str = "") -> json_types.FilePage:
    """List the files with that text in their paths.

    If there are too many, those of the least crowded folders are shown, so that samples do not hide a checkpoint.
    """
    rows = [row for row in job.files() if search.casefold() in row["path"].casefold()]
    files_in = Counter(dirname(row["path"]) for row in rows)
    shown = sorted(rows, key=lambda row: (files_in[dirname(row["path"])], -row["bytes"]))[:_MOST_ROWS]
    shown.sort(key=lambda row: row["path"])
    return {
        "files": [{"path": row["path"], "bytes": row["bytes"], "is_here": row["is_here"]} for row in shown],
        "total": len(rows),
    }


def fetch(job: Job, path: str) -> json_types.Fetched:
    with console.collected() as said:
        job.pull(files=[f"./{path}"])  # The dot keeps a name that begins with "~" from meaning a home folder.
    return {"said": said}
