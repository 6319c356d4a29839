"""Deletes here what a remote job has deleted. Each file goes to the job's folder, and so can be had back."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ... import interrupts
from ...jobs.folder import JobFolder
from ...runtime.folder import archives
from ...runtime.folder.disk import is_inside
from .modules import NEVER_LISTED


@dataclass
class Deletions:
    done: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def apply(
    folder: JobFolder, names: list[str], work: Path, root: Path, has_changed: Callable[[Path, str], bool]
) -> Deletions:
    """Delete those of the files that have not changed since the job was sent, and the folders that are then empty."""
    outcome, staying = Deletions(), dict[str, list[str]]()
    for name in sorted(names, reverse=True):
        path = Path(os.path.normpath(work / name))
        is_ours = root in path.parents and NEVER_LISTED.isdisjoint(path.relative_to(root).parts)
        if not (is_ours and os.path.lexists(path)) or archives.is_excluded(name, folder.spec.exclude):
            continue
        kept, is_folder = folder.deleted_files / path.relative_to(root), path.is_dir() and not path.is_symlink()
        if name.endswith("/") != is_folder or (not is_folder and os.path.lexists(kept)):
            continue  # It is not what the job has deleted, as after an earlier pull.
        if not is_inside(path.parent, root):
            staying.setdefault("that is behind a link that leads out of the project's folder", []).append(name)
        elif is_folder:
            with suppress(OSError):  # It has files that the job never saw, or that stay.
                path.rmdir()
        elif has_changed(path, name):
            staying.setdefault("that has changed here since the job was sent", []).append(name)
        else:
            try:
                _move(path, kept)
                outcome.done.insert(0, name)
            except OSError as error:
                staying.setdefault(f"that cannot be moved ({error.strerror})", []).append(name)
    for why, stayed in staying.items():
        outcome.warnings.append(f"The job has deleted {archives.listing(sorted(stayed))}, but {why}, so it stays.")
    return outcome


def _move(path: Path, kept: Path) -> None:
    """Between two disks this is a copy, and a part of one must never pass for the file."""
    partial = archives.partial_for(kept)
    with interrupts.held():
        try:
            shutil.move(path, partial)
        except OSError:
            partial.unlink(missing_ok=True)
            raise
        partial.replace(kept)


def kept_by(folder: JobFolder) -> list[str]:
    """Name the files that the job has deleted, from the project's root."""
    return sorted(name for name, facts in archives.scan(folder.deleted_files, with_links=True) if facts)
