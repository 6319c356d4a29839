"""The files of a job. A worker's copy of its folder and the notebook's look alike."""

import json
import os
import shutil
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from ..system import patiently

Record = TypeVar("Record")


class Entry:
    """A path in a `Layout`, made when it is asked for, as `list` opens thousands of folders."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, layout: "Layout", owner: type) -> Path:
        return layout.path / self._name


class Layout:
    secret = Entry("secret")
    plan = Entry("plan.json")
    cell = Entry("cell.py")
    inputs = Entry("inputs")
    notice = Entry("notice.json")
    journal = Entry("journal.jsonl")
    status = Entry("status.json")
    results = Entry("results")
    error = Entry("error")
    data = Entry("data")
    packs = Entry("packs")
    """The chunks of the archives of files."""
    sent_files = Entry("sent.zip")
    listing = Entry("listing.json")
    fetched_files = Entry("fetched")
    """Where the files that a running job has asked for arrive."""
    returned_files = Entry("returned.zip")
    value_files = Entry("value-files")
    kept_files = Entry("kept")
    loadable = Entry("loadable")
    """Exists once an instance lacks only chunks of its payload."""
    delivered = Entry("delivered")
    released = Entry("released")
    last_words = Entry("agent.log")
    """What a local worker has printed about the job."""
    exit_code = Entry("exit-code")
    logdir = Entry("logs")
    checkpoints = Entry("checkpoints")
    shards = Entry("shards")

    def __init__(self, path: Path) -> None:
        self.path = path

    def returned_by(self, node: int) -> Path:
        """Give the archive of the files that a node has written."""
        return self.path / f"returned-{node}.zip" if node else self.returned_files

    @property
    def returned_archives(self) -> dict[int, Path]:
        """Those that exist, by node."""
        nodes = sorted(int(path.stem.partition("-")[2] or 0) for path in self.path.glob("returned*.zip"))
        return {node: self.returned_by(node) for node in nodes}

    def link_from(self, other: "Layout", names: Iterable[str]) -> None:
        """Give this folder those files of the other, which are never written again."""
        for name in names:
            if "/" in name:
                (self.path / name).parent.mkdir(exist_ok=True)
            try:
                os.link(f"{other.path}/{name}", f"{self.path}/{name}")
            except OSError:  # The disk has no hard links.
                shutil.copyfile(other.path / name, self.path / name)

    @property
    def has_chunks(self) -> bool:
        return self.data.exists() or self.packs.exists()

    @property
    def latest_chunk_at(self) -> float:
        """The time at which it was last given a chunk, or 0."""
        return max((each.stat().st_mtime for each in (self.data, self.packs) if each.exists()), default=0)

    @property
    def is_arriving(self) -> bool:
        """Whether the inputs may be loaded, but some of their chunks are still to come."""
        return self.loadable.exists() and not self.delivered.exists()


def write_atomically(path: Path, data: bytes | memoryview) -> None:
    """Readers see the old file or the new one, never a part."""
    partial = f"{path}.{os.getpid()}-{threading.get_ident()}.partial"
    try:
        with open(partial, "wb") as file:
            file.write(data)
        patiently(os.replace, partial, path)
    except BaseException:
        Path(partial).unlink(missing_ok=True)
        raise


def save(path: Path, record: Any) -> None:
    """Write a dataclass as JSON."""
    write_atomically(path, json.dumps(record, default=vars).encode())


def load(path: Path, cls: type[Record]) -> Record:
    return from_json(patiently(path.read_bytes), cls)


def load_if_there(path: Path, cls: type[Record]) -> Record | None:
    try:
        return load(path, cls)
    except FileNotFoundError:
        return None


def from_json(data: bytes | str, cls: type[Record]) -> Record:
    return from_fields(json.loads(data), cls)


def from_fields(values: dict[str, Any], cls: type[Record]) -> Record:
    """Make a dataclass. Fields that a later release has added are passed over."""
    known = cls.__dataclass_fields__  # type: ignore[attr-defined]
    return cls(**{key: value for key, value in values.items() if key in known})
