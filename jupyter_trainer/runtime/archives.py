"""The files of the working folder, as they travel: in zip archives."""

import os
import shutil
import zipfile
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath


def is_excluded(relative: str, patterns: Iterable[str]) -> bool:
    """A pattern matches a path, a folder on the way to it, or the name of either."""
    path = PurePosixPath(relative)
    spellings = [text for each in (path, *path.parents[:-1]) for text in (str(each), each.name)]
    return any(
        fnmatch(text, pattern.removeprefix("./").rstrip("/")) for pattern in patterns for text in spellings
    )


def write(archive: Path, members: Iterable[tuple[str, Path]]) -> None:
    partial = archive.with_name(archive.name + ".partial")
    with zipfile.ZipFile(partial, "w", strict_timestamps=False) as output:
        for name, path in members:
            output.write(path, name)
    partial.replace(archive)


def extract(archive: zipfile.ZipFile, member: zipfile.ZipInfo, target: Path) -> None:
    """Readers of `target` never see half a file. Of the mode, only whether it may be run is kept."""
    if member.is_dir():
        target.mkdir(parents=True, exist_ok=True)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{os.urandom(8).hex()}.partial")
    mode = 0o777 if member.external_attr >> 16 & 0o100 else 0o666
    try:
        with (
            archive.open(member) as source,
            open(partial, "wb", opener=lambda p, f: os.open(p, f, mode)) as output,
        ):
            shutil.copyfileobj(source, output, 1 << 20)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def scan(
    root: Path, exclude: Iterable[str] = (), mounts: Iterable[str] = ()
) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Each file and folder under `root`, with what tells whether it has changed. Links are passed over."""
    skipped, patterns = set(mounts), ["__pycache__", *exclude]
    pending = [root] * (root.is_dir() and not any(root.is_relative_to(mount) for mount in skipped))
    for folder in pending:
        for entry in os.scandir(folder) if os.access(folder, os.R_OK | os.X_OK) else ():
            relative = os.path.relpath(entry.path, root)
            if entry.path in skipped or is_excluded(relative, patterns):
                continue
            if entry.is_dir(follow_symlinks=False):
                pending.append(Path(entry.path))
                yield relative, ()
            elif entry.is_file(follow_symlinks=False):
                facts = entry.stat()
                yield relative, (facts.st_size, facts.st_mtime_ns, facts.st_ino)
