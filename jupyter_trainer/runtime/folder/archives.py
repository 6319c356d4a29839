"""The project's files, as they travel: in zip archives."""

import hashlib
import os
import re
import shutil
import stat
import zipfile
import zlib
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path, PurePath, PurePosixPath

from . import disk
from .layout import Layout

APART = ".value-files"
"""Begins the name of each file from outside the root that an input stands on."""
_REPLACED = b" replaced"


def is_excluded(relative: str, patterns: Iterable[str]) -> bool:
    """Tell whether a pattern matches the path, a folder on the way to it, or the name of either."""
    path = PurePosixPath(relative)
    on_the_way = (each for each in (path, *path.parents[:-1]) if each.name != "..")
    spellings = [text for each in on_the_way for text in (str(each), each.name)]
    return any(fnmatch(text, pattern.removeprefix("./").rstrip("/")) for pattern in patterns for text in spellings)


def name_apart(path: str) -> str:
    """Name a file from outside the root. Those of one folder stay together."""
    folder, name = os.path.split(path)
    return f"{APART}/{hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]}/{name}"


def place_of(name: str, working_dir: Path, layout: Layout) -> Path:
    """Find where a job has the file that was sent under that name."""
    first, _, rest = name.partition("/")
    return layout.value_files / rest if first == APART else Path(os.path.normpath(working_dir / name))


def write(
    archive: Path,
    members: Iterable[tuple[str, Path]],
    links: Mapping[str, str] | None = None,
    replaced: Container[str] = (),
    texts: Mapping[str, str] | None = None,
) -> list[str]:
    """Returns the names that had to be left out: those that cannot be read, or are not text.

    `links` has the target of each link. `replaced` names what has taken the place of another file. `texts` are
    further members, which no file has.
    """
    partial, left_out = archive.with_name(archive.name + ".partial"), []
    try:
        with zipfile.ZipFile(partial, "w", strict_timestamps=False) as output:
            for name, path in members:
                if readable(name) != name or not _add(output, name, path, is_replacement=name in replaced):
                    left_out.append(readable(name))
            for name, target in (links or {}).items():
                if readable(name) != name:
                    left_out.append(readable(name))
                    continue
                member = zipfile.ZipInfo(name)
                member.external_attr = (stat.S_IFLNK | 0o777) << 16
                output.writestr(member, os.fsencode(target))
            for name, text in (texts or {}).items():
                output.writestr(name, text)
        partial.replace(archive)
    finally:
        partial.unlink(missing_ok=True)
    return left_out


def _add(archive: zipfile.ZipFile, name: str, path: Path, *, is_replacement: bool) -> bool:
    """Add a file or folder under that very name. `ZipFile.write` would shorten "work/../models" to "models".

    Returns whether it could be read.
    """
    member = zipfile.ZipInfo()
    try:
        member = zipfile.ZipInfo.from_file(path, "unnamed", strict_timestamps=False)
        member.filename = f"{name}/" if member.is_dir() else name
        # A zip's own times are too coarse to tell which checkpoint is the latest.
        member.comment = b"%d" % path.stat().st_mtime_ns + (_REPLACED if is_replacement else b"")
        if member.is_dir():
            archive.writestr(member, b"")
            return os.access(path, os.R_OK | os.X_OK)
        with path.open("rb") as source, archive.open(member, "w") as target:
            shutil.copyfileobj(source, target, 1 << 20)
    except OSError as error:
        if disk.is_full(error):
            raise
        # Readers go by the archive's directory, so they never see the part that has been written.
        if archive.filelist and archive.filelist[-1] is member:
            archive.filelist.pop()
        return False
    return True


def readable(name: str) -> str:
    return name.encode(errors="replace").decode()


def listing(names: Sequence[str]) -> str:
    """Name the first few files in a sentence."""
    return readable(", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else ""))


def is_link(member: zipfile.ZipInfo) -> bool:
    return stat.S_ISLNK(member.external_attr >> 16)


def is_replacement(member: zipfile.ZipInfo) -> bool:
    """Whether the job has put it in the place of what it was sent, and has not written into that."""
    return member.comment.endswith(_REPLACED)


def date_of(member: zipfile.ZipInfo) -> int | None:
    """Read a member's date, in nanoseconds."""
    return int(text) if (text := member.comment.removesuffix(_REPLACED)).isdigit() else None


def set_times(path: Path, member: zipfile.ZipInfo) -> None:
    if (date := date_of(member)) is not None:
        os.utime(path, ns=(date, date))


def extract(archive: zipfile.ZipFile, member: zipfile.ZipInfo, target: Path) -> None:
    """Readers of `target` never see half a file."""
    if member.is_dir():
        target.mkdir(parents=True, exist_ok=True)
        return
    partial = partial_for(target)
    mode = member.external_attr >> 16 & 0o777 | 0o600
    try:
        with archive.open(member) as source, open(partial, "wb", opener=lambda p, f: os.open(p, f, mode)) as output:
            shutil.copyfileobj(source, output, 1 << 20)
        set_times(partial, member)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def refill(archive: zipfile.ZipFile, member: zipfile.ZipInfo, target: Path) -> None:
    """Change the file in place, if at all, for a process that has it open or mapped."""
    if not is_same(target, member):
        with archive.open(member) as source, target.open("r+b") as output:
            shutil.copyfileobj(source, output, 1 << 20)
            output.truncate()


def make_link(link: Path, target: str) -> None:
    """Make a link, in the place of any file or link that is there."""
    partial = partial_for(link)
    try:
        partial.symlink_to(target)
        partial.replace(link)
    finally:
        partial.unlink(missing_ok=True)


def partial_for(target: Path) -> Path:
    """Name a file that is to take the target's place once it is whole, and make its folder."""
    target.parent.mkdir(parents=True, exist_ok=True)
    return target.with_name(f".{os.urandom(8).hex()}.partial")


def rebased(text: str, old: str, new: str) -> str | None:
    """Put the folder `new` in the place of `old`, if the path is under that."""
    return new + text[len(old) :] if text == old or text.startswith(old + "/") else None


def is_mounted(path: PurePath, mounts: Iterable[str]) -> bool:
    return any(map(path.is_relative_to, mounts))


def mount_points() -> list[str]:
    """List this machine's mount points, bind mounts included. Without /proc there are none."""
    table = Path("/proc/self/mountinfo")
    points = [line.split()[4] for line in table.read_bytes().splitlines()] if table.exists() else []
    return [os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), each)) for each in points]


def mounts_under(folder: Path) -> list[str]:
    return [point for point in mount_points() if folder in Path(point).parents]


def scan(
    root: Path,
    exclude: Iterable[str] = (),
    mounts: Collection[str] = (),
    *,
    seen_from: Path | None = None,
    with_links: bool = False,
    excluded: list[Path] | None = None,
    is_lenient: bool = False,
) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Each file and folder under `root`, with what tells whether it has changed: size, time, inode and change time.

    Names go by `seen_from`, or else by `root`. No link is followed. What `exclude` matches is added to `excluded`.
    If it `is_lenient`, an entry that cannot be looked at raises no error, and is left for `write` to name.
    """
    skipped, patterns = {*mounts, "/proc", "/sys", "/dev"}, list(exclude)
    pending = [root] if root.is_dir() and not is_mounted(root, mounts) else []
    start = os.path.abspath(seen_from or root)
    for folder in pending:
        prefix = os.path.join(os.path.relpath(folder, start), "").removeprefix(f".{os.sep}")
        is_above = prefix.endswith(os.pardir + os.sep)  # One of its entries leads back down to the start.
        for entry in _entries(folder, is_lenient):
            relative = os.path.relpath(entry.path, start) if is_above else prefix + entry.name
            if entry.path in skipped or entry.name == "__pycache__":
                continue
            if patterns and is_excluded(relative, patterns):
                if excluded is not None:
                    excluded.append(Path(entry.path))
            elif entry.is_dir(follow_symlinks=False):
                pending.append(Path(entry.path))
                yield relative, ()
            elif entry.is_file(follow_symlinks=False) or (with_links and entry.is_symlink()):
                yield relative, _facts(entry, is_lenient)


def _entries(folder: Path, is_lenient: bool) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder)) if os.access(folder, os.R_OK | os.X_OK) else []
    except OSError:
        if not is_lenient:
            raise
        return []


def _facts(entry: os.DirEntry[str], is_lenient: bool) -> tuple[int, ...]:
    try:
        return scanned(entry.stat(follow_symlinks=False))
    except OSError:
        if not is_lenient:
            raise
        return 0, 0, 0, 0


def scanned(facts: os.stat_result) -> tuple[int, ...]:
    """Pick what `scan` tells of a file."""
    return facts.st_size, facts.st_mtime_ns, facts.st_ino, facts.st_ctime_ns


def is_same(path: Path, member: zipfile.ZipInfo) -> bool:
    """Whether that file has the member's contents."""
    if not path.is_file() or path.stat().st_size != member.file_size:
        return False
    checksum = 0
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            checksum = zlib.crc32(piece, checksum)
    return checksum == member.CRC
