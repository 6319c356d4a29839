"""Puts a notebook that was run as a job together again, from the job's journal.

The journal has the outputs so far even if the job was killed, or its machine is lost.
"""

import json
import os
from pathlib import Path
from typing import Any

from .journal import Journal, JournalReader
from .layout import Layout, write_atomically
from .plan import Plan

KIND = "notebook"
"""Such a record has the `whole` notebook or its `metadata`; or the `index` of a cell that begins, or of a `cell`."""


def write_out(layout: Layout, journal: Journal, plan: Plan) -> None:
    """Write the notebook to its file; or beside that, if it has changed since the job was sent. It may be repeated."""
    output = plan.notebook_output
    if not (notebook := _read(layout.journal)):
        return
    text, path = json.dumps(notebook, indent=1).encode() + b"\n", Path(output)
    try:
        if path.exists() and path.read_bytes() == text:
            return
        if path.exists() and path.stat().st_mtime > plan.notebook_read_at:
            path = path.with_name(f"{path.stem}.{os.urandom(3).hex()}.ipynb")
            journal.append({"kind": "note", "text": f"{output} has changed meanwhile, so the notebook is in {path}."})
        write_atomically(Path(os.path.realpath(path)), text)
    except OSError as error:
        write_atomically(path := layout.path / path.name, text)
        note = f"{output} cannot be written ({error.strerror}), so the notebook is in {path}."
        journal.append({"kind": "note", "text": note, "is_warning": True})


def _read(journal: Path) -> dict[str, Any]:
    notebook: dict[str, Any] = {}
    running, printed = None, list[dict[str, Any]]()
    for record in JournalReader(journal).read():
        if record["kind"] == "output" and record["rank"] == 0 and running is not None:
            printed.append({"output_type": "stream", "name": record["stream"], "text": record["text"]})
        elif record["kind"] == KIND:
            notebook = record.get("whole", notebook)
            notebook["metadata"] = record.get("metadata", notebook["metadata"])
            if "cell" in record:
                notebook["cells"][record["index"]] = record["cell"]
            running, printed = None if "cell" in record else record.get("index"), []
    if running is not None:  # It was cut off, so only what it has printed is known.
        notebook["cells"][running]["outputs"] = printed
    return notebook
