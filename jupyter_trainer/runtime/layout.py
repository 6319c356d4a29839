"""The files of a job. An agent's folder and the notebook's copy of it look alike."""

import json
import os
import threading
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, TypeVar

Record = TypeVar("Record")


class Layout:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.secret = path / "secret"
        self.plan = path / "plan.json"
        self.cell = path / "cell.py"
        self.inputs = path / "inputs"
        self.journal = path / "journal.jsonl"
        self.status = path / "status.json"
        self.results = path / "results"
        self.error = path / "error"
        self.data = path / "data"
        self.sent_files = path / "sent.zip"
        self.returned_files = path / "returned.zip"
        self.delivered = path / "delivered"
        self.released = path / "released"
        self.logdir = path / "logs"
        self.checkpoints = path / "checkpoints"


def write_atomically(path: Path, data: bytes | memoryview) -> None:
    """Readers see the old file or the new one, never a part."""
    partial = path.with_name(f"{path.name}.{os.getpid()}-{threading.get_ident()}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def save(path: Path, record: Any) -> None:
    """Write a dataclass as JSON."""
    write_atomically(path, json.dumps(asdict(record), indent=1).encode())


def load(path: Path, cls: type[Record]) -> Record:
    return from_json(path.read_bytes(), cls)


def from_json(data: bytes | str, cls: type[Record]) -> Record:
    return from_fields(json.loads(data), cls)


def from_fields(values: dict[str, Any], cls: type[Record]) -> Record:
    """Make a dataclass. Fields that a later release has added are passed over."""
    known = {field.name for field in fields(cls)}  # type: ignore[arg-type]
    return cls(**{key: value for key, value in values.items() if key in known})
