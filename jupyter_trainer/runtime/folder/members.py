"""Reads an archive of the project's files. `packing.py` writes one, and says what is in it."""

from __future__ import annotations

import hashlib
import io
import json
import os
import re
import stat
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from ..system import patiently

TABLE = "/packs.jsonl"
"""The zip's member that has a line for each pack. No file has such a name."""
REPLACED = b" replaced"
CHUNK_BYTES = 4 << 20
DAMAGED = (zipfile.BadZipFile, EOFError)
"""What reading a damaged member raises."""

Piece = bytes | memoryview


class Member(NamedTuple):
    """A file, a folder or a link. A link's contents are its target."""

    name: str
    size: int
    date_ns: int | None
    mode: int
    is_replacement: bool
    """Whether the job has put it in the place of what it was sent, and has not written into that."""
    holder: Pack | _Zipped | _OnDisk
    offset: int = 0

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.mode)

    @property
    def stamp(self) -> list[int]:
        return [self.size, self.date_ns or 0]

    def pieces(self) -> Iterator[Piece]:
        return self.holder.pieces(self.offset, self.size)

    def read(self) -> bytes:
        return b"".join(self.pieces())

    def is_at(self, path: Path) -> bool:
        """Tell whether that file has these contents."""
        if not path.is_file() or path.stat().st_size != self.size:
            return False
        with path.open("rb") as file:
            return all(file.read(len(piece)) == bytes(piece) for piece in self.pieces())

    def digest(self) -> str:
        checksum = hashlib.sha256()
        for piece in self.pieces():
            checksum.update(piece)
        return checksum.hexdigest()

    def create(self, path: str | Path) -> None:
        """Make a file that is not there yet, with this one's contents, mode and date."""
        mode = self.mode & 0o777 | 0o600
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), mode)
        try:
            for piece in self.pieces():
                while piece := piece[os.write(descriptor, piece) :]:
                    pass
        except BaseException:
            os.close(descriptor)
            os.unlink(path)
            raise
        os.close(descriptor)
        self.set_times(path)

    def set_times(self, path: str | Path) -> None:
        if self.date_ns is not None:
            os.utime(path, ns=(self.date_ns, self.date_ns))

    def extract(self, target: Path) -> None:
        """Readers of `target` never see half a file."""
        if self.is_folder:
            target.mkdir(parents=True, exist_ok=True)
            return
        partial = f"{os.path.dirname(target) or os.curdir}/.{os.urandom(8).hex()}.partial"
        try:
            try:
                self.create(partial)
            except FileNotFoundError:
                target.parent.mkdir(parents=True, exist_ok=True)
                self.create(partial)
            patiently(os.replace, partial, target)
        except BaseException:
            with suppress(OSError):  # It was not made.
                os.unlink(partial)
            raise

    def write_into(self, file: io.BufferedIOBase) -> None:
        """Change a file in place, for a process that has it open or mapped."""
        for piece in self.pieces():
            file.write(piece)
        file.truncate()


class _Zipped(NamedTuple):
    archive: zipfile.ZipFile
    info: zipfile.ZipInfo

    def pieces(self, offset: int, size: int) -> Iterator[Piece]:
        with self.archive.open(self.info) as file:
            while piece := file.read(1 << 20):
                yield piece


def in_zip(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Member:
    date, mode = info.comment.removesuffix(REPLACED), info.external_attr >> 16
    return Member(
        name=info.filename.removesuffix("/"),
        size=info.file_size,
        date_ns=int(date) if date.isdigit() else None,
        mode=stat.S_IFDIR if info.is_dir() else mode,
        is_replacement=info.comment.endswith(REPLACED),
        holder=_Zipped(archive, info),
    )


class _OnDisk(NamedTuple):
    path: Path

    def pieces(self, offset: int, size: int) -> Iterator[Piece]:
        with self.path.open("rb") as file:
            while piece := file.read(1 << 20):
                yield piece


def on_disk(name: str, path: Path, date_ns: int) -> Member:
    """Have a file that has arrived by itself stand for a member."""
    return Member(name, path.stat().st_size, date_ns, stat.S_IFREG | 0o666, False, _OnDisk(path))


class Pack:
    """Some files, whose contents lie end to end in a run of chunks. `line` is its part of the table."""

    def __init__(self, line: bytes, read_chunk: Callable[[str], memoryview]) -> None:
        self.line, self._read_chunk = line, read_chunk

    @cached_property
    def _fields(self) -> dict[str, Any]:
        return dict(json.loads(self.line))

    @property
    def chunks(self) -> list[str]:
        return list(self._fields["chunks"])

    def members(self) -> Iterator[Member]:
        rows = self._fields["files"]
        for row, offset in zip(rows, accumulate((row[1] for row in rows), initial=0), strict=False):
            yield Member._make((*row, self, offset))

    def pieces(self, offset: int, size: int) -> Iterator[Piece]:
        while size > 0:
            index, start = divmod(offset, CHUNK_BYTES)
            piece = self._read_chunk(self._fields["chunks"][index])[start : start + size]
            if len(piece) != min(size, CHUNK_BYTES - start):
                raise EOFError("a chunk is cut short")
            yield piece
            offset, size = offset + len(piece), size - len(piece)


class Archive:
    """A zip, or its bytes, with the folder of its chunks. One that does not exist is empty."""

    def __init__(self, source: Path | bytes, chunks: Path) -> None:
        @lru_cache(1)  # Members are mostly read in their order.
        def read_chunk(name: str) -> memoryview:
            if not re.fullmatch("[0-9a-f]{64}", name) or not (chunks / name).exists():
                raise zipfile.BadZipFile("a chunk is missing")
            return memoryview((chunks / name).read_bytes())

        self.loose: dict[str, Member] = {}
        """The members that are in the zip itself."""
        self._zip: zipfile.ZipFile | None = None
        if isinstance(source, bytes) or source.exists():
            archive = self._zip = zipfile.ZipFile(io.BytesIO(source) if isinstance(source, bytes) else source)
            self.loose = {(member := in_zip(archive, info)).name: member for info in archive.infolist()}
        table = self.loose.pop(TABLE, None)
        self.packs = [Pack(line, read_chunk) for line in table.read().splitlines()] if table else []

    def close(self) -> None:
        """Otherwise the file is closed when the last of its members is dropped."""
        if self._zip:
            self._zip.close()

    @cached_property
    def members(self) -> dict[str, Member]:
        return {member.name: member for member in self.members_of(self.packs)}

    def members_of(self, packs: Iterable[Pack]) -> Iterator[Member]:
        """Yield those of some packs, and then the loose ones."""
        for pack in packs:
            yield from pack.members()
        yield from self.loose.values()

    @property
    def chunks(self) -> set[str]:
        return {name for pack in self.packs for name in pack.chunks}
