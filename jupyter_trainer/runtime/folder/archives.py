"""What both sides need for the project's files: their names, the mounts among them, and a scan of a tree."""

import hashlib
import os
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import translate
from functools import cache
from pathlib import Path, PurePath
from stat import S_ISDIR

from .. import system
from .layout import Layout

APART = ".value-files"
"""Begins the name of each file from outside the root that an input stands on."""


def is_excluded(relative: str, patterns: Iterable[str]) -> bool:
    """Tell whether a pattern matches the path, a folder on the way to it, or the name of either."""
    match, path = _any_of(*patterns).match, posixpath.normpath(relative)
    while path:
        folder, _, name = path.rpartition("/")
        if name != ".." and (match(path) or match(name)):
            return True
        path = folder
    return False


@cache
def _any_of(*patterns: str) -> re.Pattern[str]:
    each = (translate(pattern.replace(os.sep, "/").removeprefix("./").rstrip("/")) for pattern in patterns)
    return re.compile("|".join(each) or "(?!)", re.IGNORECASE if system.IS_WINDOWS else 0)


def name_apart(path: str) -> str:
    """Name a file from outside the root. Those of one folder stay together."""
    folder, name = os.path.split(path)
    return f"{APART}/{hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]}/{name}"


def place_of(name: str, working_dir: Path, layout: Layout) -> Path:
    """Find where a job has the file that was sent under that name."""
    first, _, rest = name.partition("/")
    return layout.value_files / rest if first == APART else Path(os.path.normpath(working_dir / name))


def readable(name: str) -> str:
    return name.encode(errors="replace").decode()


def listing(names: Sequence[str]) -> str:
    """Name the first few files in a sentence."""
    return readable(", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else ""))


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
    """Put the folder `new` in the place of `old`, if the path is under that. Either may be one of Windows."""
    if is_of_windows(old):
        text = text.replace("\\", "/")
        is_under = f"{text}/".lower().startswith(old.replace("\\", "/").lower() + "/")
    else:
        is_under = text == old or text.startswith(old + "/")
    rest = text[len(old) :]
    return new + (rest.replace("/", "\\") if is_of_windows(new) else rest) if is_under else None


def is_of_windows(text: str) -> bool:
    """Tell whether it is an absolute path there."""
    return text[1:3] in (":\\", ":/") or text[:2] == "\\\\"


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
    passed_over: list[Path] | None = None,
    is_lenient: bool = False,
) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Each file and folder under `root`, with what tells whether it has changed: size, time, inode and change time.

    Names go by `seen_from`, or else by `root`. No link is followed. What `exclude` matches is added to `excluded`,
    and what never travels to `passed_over`: `__pycache__`, a socket, a folder that cannot be read.
    If it `is_lenient`, an entry that cannot be looked at raises no error, and is left for `write` to name.
    """
    skipped, patterns = set(map(Path, (*mounts, "/proc", "/sys", "/dev"))), list(exclude)
    pending = [root] if root.is_dir() and not is_mounted(root, mounts) else []
    start = os.path.abspath(seen_from or root)
    others = [] if passed_over is None else passed_over
    for folder in pending:
        prefix = f"{_name_from(start, folder)}/".removeprefix("./")
        is_above = prefix.endswith("../")  # One of its entries leads back down to the start.
        if not os.access(folder, os.R_OK | os.X_OK):
            others.append(folder)
            continue
        unwanted = {"__pycache__", *(each.name for each in skipped if each.parent == folder)}
        with _entries(folder, is_lenient) as entries:
            for entry in entries:
                relative = _name_from(start, folder / entry.name) if is_above else prefix + entry.name
                if entry.name in unwanted:
                    others.append(folder / entry.name)
                elif patterns and is_excluded(relative, patterns):
                    if excluded is not None:
                        excluded.append(folder / entry.name)
                elif entry.is_file(follow_symlinks=False) or (with_links and entry.is_symlink()):
                    try:
                        yield relative, scanned(entry.stat(follow_symlinks=False))
                    except OSError:
                        if not is_lenient:
                            raise
                        yield relative, (0, 0, 0, 0)
                elif entry.is_dir(follow_symlinks=False):
                    pending.append(folder / entry.name)
                    yield relative, ()
                else:
                    others.append(folder / entry.name)


def _name_from(start: str, path: Path) -> str:
    return os.path.relpath(path, start).replace(os.sep, "/")


@contextmanager
def _entries(folder: Path, is_lenient: bool) -> Iterator[list[os.DirEntry[str]]]:
    """List a folder by its descriptor, where that can be done. A `stat` then need not follow the whole path."""
    with ExitStack() as opened:
        try:
            handle = os.open(folder, os.O_RDONLY) if os.scandir in os.supports_fd else None
            if handle is not None:
                opened.callback(os.close, handle)
            entries = list(os.scandir(folder) if handle is None else os.scandir(handle))
        except OSError:
            if not is_lenient:
                raise
            entries = []
        yield entries


def scanned(facts: os.stat_result) -> tuple[int, ...]:
    """Pick what `scan` tells of a file."""
    return () if S_ISDIR(facts.st_mode) else (facts.st_size, facts.st_mtime_ns, facts.st_ino, facts.st_ctime_ns)
