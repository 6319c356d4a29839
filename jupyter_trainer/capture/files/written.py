"""What the nodes of a remote job have written and deleted, as one set of files."""

import posixpath
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from ...jobs.folder import JobFolder
from ...runtime import system
from ...runtime.folder.layout import from_json
from ...runtime.folder.listings import CHANGES, Changes
from ...runtime.folder.members import Archive, Member, Pack

CLASHES = "nodes"
"""The folder in the job's that gets a node's version of a file which an earlier node has written differently."""


@dataclass
class Written:
    members: dict[str, Member] = field(default_factory=dict)
    """Each name begins with a place: `work/` for the project, or one of the job's own folders."""
    changes: Changes = field(default_factory=Changes)
    clashes: dict[int, list[str]] = field(default_factory=dict)
    """For each node, the files of its own that go to `CLASHES`."""
    renamed: dict[str, str] = field(default_factory=dict)
    """The new name of each file that cannot have its own on this machine. Only its member has that."""

    @property
    def in_project(self) -> dict[str, Member]:
        """By their names from the notebook's folder."""
        return {name.removeprefix("work/"): each for name, each in self.members.items() if name.startswith("work/")}


def by(folder: JobFolder, archives: dict[int, Path] | None = None) -> Written:
    """Read a job's returned archives, or those that are given for its nodes."""
    whole = Written()
    for node, path in (folder.returned_archives if archives is None else archives).items():
        members = Archive(path, folder.packs).members
        changes = from_json(text.read(), Changes) if (text := members.pop(CHANGES, None)) else Changes()
        whole.changes.deleted += changes.deleted
        whole.changes.overwritten += changes.overwritten
        whole.changes.fetched |= changes.fetched
        whole.changes.left |= changes.left
        for name, member in members.items():
            if node and _clashes(member, whole.members.get(name), folder):
                whole.clashes.setdefault(node, []).append(shown := name.removeprefix("work/"))
                member = member._replace(name=f"{CLASHES}/{node}/{shown}")
            whole.members.setdefault(member.name, member)
    # One node may delete what another writes.
    made = {f"{name}/" if each.is_folder else name for name, each in whole.in_project.items()}
    whole.changes.deleted = sorted(set(whole.changes.deleted) - made)
    if system.IGNORES_CASE:
        _rename_unfit(whole)
    return whole


def _rename_unfit(whole: Written) -> None:
    taken: set[str] = set()
    for key, member in whole.members.items():
        name = system.fitting_name(key)
        if name.lower() in taken and not member.is_folder:
            stem, suffix = posixpath.splitext(name)
            name = f"{stem}~{zlib.crc32(key.encode(errors='replace')):08x}{suffix}"
        taken.add(name.lower())
        whole.members[key] = member._replace(name=name)
        if name != key.replace("\\", "/") and not member.is_folder:
            whole.renamed[key.removeprefix("work/")] = name.removeprefix("work/")


def _clashes(member: Member, earlier: Member | None, folder: JobFolder) -> bool:
    if not earlier:  # Node 0's checkpoints are in no archive.
        mirrored = folder.path / member.name
        return (
            member.name.startswith(f"{folder.checkpoints.name}/") and mirrored.is_file() and not member.is_at(mirrored)
        )
    if (member.size, member.is_folder, member.is_link) != (earlier.size, earlier.is_folder, earlier.is_link):
        return True
    ours, theirs = member.holder, earlier.holder
    if (
        isinstance(ours, Pack)
        and isinstance(theirs, Pack)
        and (ours.chunks, member.offset) == (theirs.chunks, earlier.offset)
    ):
        return False
    return member.digest() != earlier.digest()
