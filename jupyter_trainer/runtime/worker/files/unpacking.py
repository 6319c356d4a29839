"""Puts the files that a job was sent in its copy of the project."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ....errors import TrainerError
from ...folder import archives, disk
from ...folder.layout import Layout
from ...folder.members import Member
from .site import Facts, Site


def remove(site: Site, names: list[str]) -> None:
    """Delete what the notebook has, innermost first. What is on a mount is the user's own, and stays."""
    for name in sorted(names, reverse=True):
        path = Path(site.path_of(name))
        if disk.is_inside(path.parent, site.root) and not site.is_mounted(str(path)):
            with suppress(OSError):  # It is gone already, or is a folder with files that never came back.
                path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()


def unpack(site: Site, layout: Layout, members: Iterable[Member], facts: Facts, *, in_place: bool) -> list[str]:
    """Keep a scan's `facts` up to date. Returns the names of the files that a mount has already, and keeps.

    `in_place` is for a session, whose ranks may have a file open or mapped.
    """
    kept = []
    for member in members:
        is_apart = member.name.startswith(f"{archives.APART}/")
        path = str(archives.place_of(member.name, site.work, layout)) if is_apart else site.path_of(member.name)
        is_mounted = site.is_mounted(path)
        if is_mounted and os.path.lexists(path):
            kept += [] if member.is_folder else [member.name]
            continue
        try:
            if is_mounted or member.is_folder or member.is_link or not _create(member, path):
                _replace(site, member, Path(path), in_place)
        except PermissionError:
            if site.remote.may_move or Path(path).is_relative_to(site.work):
                raise
            raise TrainerError(
                f"{member.name} cannot be put at {path}, as the job may not write there. "
                "Drop --working-dir, or give --root . to send only what is under the notebook's folder."
            ) from None
        if not (is_apart or is_mounted):
            site.note(member.name, facts)
    return kept


def _create(member: Member, path: str) -> bool:
    """Returns False unless the file is new, and its folder is there. That is usual, and needs no temporary name."""
    try:
        member.create(path)
    except (FileExistsError, FileNotFoundError):
        return False
    return True


def _replace(site: Site, member: Member, target: Path, in_place: bool) -> None:
    if member.is_link:
        if target.is_symlink() or not target.is_dir():
            text = os.fsdecode(member.read())
            archives.make_link(target, archives.rebased(text, site.project.root, str(site.root)) or text)
    elif not (in_place and target.is_file()) or target.is_symlink() or target.stat().st_nlink > 1:
        member.extract(target)
    elif not member.is_at(target):
        with target.open("r+b") as file:
            member.write_into(file)
        member.set_times(target)
