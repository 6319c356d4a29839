"""Writes an archive of the project's files.

An archive is a zip. A few small files are in the zip itself. More go in *packs*, and the zip has only a table of those.
A pack's contents are chunks of the data store, so that jobs share them and a transfer passes over those that the other
side has. Where a pack ends depends only on the file there. So both sides make the same packs of the same files, and a
file that is changed, added or removed alters only its own.
"""

import json
import os
import stat
import zipfile
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import IO, NamedTuple

from ..variables.store import Store
from . import disk
from .archives import readable
from .members import CHUNK_BYTES, REPLACED, TABLE, Member

_FEW_FILES, _FEW_BYTES = 200, 256 << 10
_PACK_BYTES = 1 << 20
"""A pack's usual size, where each file counts for a block more than it has. A larger file has one to itself."""
_BLOCK_BYTES = 4096


class Source(NamedTuple):
    """A file or folder to be packed, as it was before it was read."""

    name: str
    path: str
    size: int
    date_ns: int
    mode: int
    inode: int
    changed_ns: int


def source(name: str, path: str | Path, *, follows: bool = True) -> Source:
    """Describe what is at that path. If that cannot be looked at, its mode is 0, and `write` leaves it out."""
    try:
        facts = os.stat(path) if follows else os.lstat(path)
    except OSError:
        return Source(name, str(path), 0, 0, 0, 0, 0)
    size = facts.st_size if stat.S_ISREG(facts.st_mode) else 0
    return Source(name, str(path), size, facts.st_mtime_ns, facts.st_mode, facts.st_ino, facts.st_ctime_ns)


class Packer:
    """Stores the contents of packs. `progress` is called with the size of each chunk."""

    def __init__(self, store: Store, progress: Callable[[int], None] = lambda size: None) -> None:
        self.store, self._progress = store, progress
        self.stored: set[str] = set()

    def pack(self, files: list[Source]) -> tuple[list[str], list[int | None]]:
        """Returns the chunks, and the size of each file as it was read, or None if it could not be."""
        if files[0].size >= _PACK_BYTES:
            with _Reading() as reading, open(files[0].path, "rb") as file:
                chunks, size = list(map(self._put, iter(partial(file.read, CHUNK_BYTES), b""))), file.tell()
            return ([], [None]) if reading.has_failed else (chunks, [size])
        contents = list(map(_contents_of, files))
        data = memoryview(b"".join(filter(None, contents)))
        chunks = [self._put(data[start : start + CHUNK_BYTES]) for start in range(0, len(data), CHUNK_BYTES)]
        return chunks, [None if each is None else len(each) for each in contents]

    def _put(self, chunk: bytes | memoryview) -> str:
        self._progress(len(chunk))
        self.stored.add(name := self.store.put_chunk(memoryview(chunk)))
        return name


class _Reading:
    """Notes and suppresses the error of a file that cannot be read. A full disk is no fault of that file's."""

    has_failed = False

    def __enter__(self) -> "_Reading":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self.has_failed = isinstance(error, OSError) and not disk.is_full(error)
        return self.has_failed


def _contents_of(file: Source) -> bytes | None:
    if stat.S_ISDIR(file.mode):
        return b""
    try:
        with open(file.path, "rb", buffering=0) as opened:
            return opened.readall()
    except OSError:
        return None


def _in_packs(files: Iterable[Source]) -> Iterator[list[Source]]:
    pack, weight = list[Source](), 0
    for file in sorted(files, key=attrgetter("name")):
        name, own = file.name, file.size + _BLOCK_BYTES
        if file.size >= _PACK_BYTES and pack:
            yield pack
            pack, weight = [], 0
        pack.append(file)
        weight += own
        # The two sides begin a file's name differently.
        lot = zlib.crc32(name[name.rfind("/", 0, name.rfind("/")) + 1 :].encode()) % _PACK_BYTES
        if lot < own or weight > 8 * _PACK_BYTES:
            yield pack
            pack, weight = [], 0
    if pack:
        yield pack


def write(
    archive: Path,
    sources: Sequence[Source],
    packer: Packer | None = None,
    *,
    links: Mapping[str, str] | None = None,
    replaced: Container[str] = (),
    texts: Mapping[str, str] | None = None,
) -> list[str]:
    """Returns the names that had to be left out: those that cannot be read, or are not text.

    Without a `packer`, the zip stands alone. `links` has the target of each link. `replaced` names what has taken the
    place of another file. `texts` are further members, which no file has.
    """
    files, left_out = list[Source](), list[str]()
    for each in sources:
        if _is_text(each.name) and (stat.S_ISREG(each.mode) or stat.S_ISDIR(each.mode)):
            files.append(each)
        else:
            left_out.append(each.name)
    left_out += [each.name for each in files if stat.S_ISDIR(each.mode) and not os.access(each.path, os.R_OK | os.X_OK)]
    unfinished = archive.with_name(archive.name + ".partial")
    try:
        with zipfile.ZipFile(unfinished, "w") as output:
            if packer and (len(files) > _FEW_FILES or sum(each.size for each in files) > _FEW_BYTES):
                left_out += _add_in_packs(output, files, packer, replaced)
            else:
                left_out += [each.name for each in files if not _add_file(output, each, each.name in replaced)]
            for name, target in (links or {}).items():
                if _is_text(name):
                    output.writestr(_info(name, stat.S_IFLNK | 0o777), os.fsencode(target))
                else:
                    left_out.append(name)
            for name, text in (texts or {}).items():
                output.writestr(name, text, zipfile.ZIP_DEFLATED, 1)
        unfinished.replace(archive)
    finally:
        unfinished.unlink(missing_ok=True)
    return list(map(readable, left_out))


def _is_text(name: str) -> bool:
    return name.isascii() or readable(name) == name


def _add_in_packs(archive: zipfile.ZipFile, files: list[Source], packer: Packer, replaced: Container[str]) -> list[str]:
    lines, unread = [], list[str]()
    for pack in _in_packs(files):
        chunks, sizes = packer.pack(pack)
        rows = [
            (each.name, size, each.date_ns, each.mode, each.name in replaced)
            for each, size in zip(pack, sizes, strict=True)
            if size is not None
        ]
        if None in sizes:
            unread += [each.name for each, size in zip(pack, sizes, strict=True) if size is None]
        lines.append(json.dumps({"chunks": chunks, "files": rows}, separators=(",", ":")))
    archive.writestr(TABLE, "\n".join(lines), zipfile.ZIP_DEFLATED, 1)
    return unread


def _info(name: str, mode: int, date_ns: int | None = None, is_replacement: bool = False) -> zipfile.ZipInfo:
    info = zipfile.ZipInfo(f"{name}/" if stat.S_ISDIR(mode) else name)
    info.external_attr = mode << 16
    # A zip's own times are too coarse to tell which checkpoint is the latest.
    info.comment = (b"" if date_ns is None else b"%d" % date_ns) + (REPLACED if is_replacement else b"")
    return info


def _open_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo, size: int) -> IO[bytes]:
    info.file_size, info.compress_type = size, archive.compression
    return archive.open(info, "w")


def _add_file(archive: zipfile.ZipFile, file: Source, is_replacement: bool) -> bool:
    """Returns whether it could be read."""
    info = _info(file.name, file.mode, file.date_ns, is_replacement)
    if info.is_dir():
        archive.writestr(info, b"")
        return True
    with _Reading() as reading, open(file.path, "rb") as opened, _open_member(archive, info, file.size) as target:
        target.writelines(iter(partial(opened.read, 1 << 20), b""))
    if reading.has_failed:
        with suppress(ValueError):  # Readers go by this list, so they never see the part that has been written.
            archive.filelist.remove(info)
    return not reading.has_failed


def copy(members: Iterable[Member], archive: zipfile.ZipFile) -> None:
    """Add members of other archives to a zip that stands alone."""
    for each in members:
        with _open_member(archive, _info(each.name, each.mode, each.date_ns, each.is_replacement), each.size) as target:
            target.writelines(each.pieces())
