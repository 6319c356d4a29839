"""Puts the files that a remote job has written where the plain cell would have."""

import filecmp
import json
import os
import shutil
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from ...jobs.folder import JobFolder
from ...jobs.sessions import session_of
from ...runtime import system
from ...runtime.folder import archives, databases, members, packing
from ...runtime.folder.disk import is_inside
from ...runtime.folder.layout import Layout, from_fields, load_if_there, write_atomically
from ...runtime.folder.members import Archive, Member
from ...runtime.folder.plan import Plan, Project
from . import deletions, in_place, left_behind, project, session_listing, value_files, written
from .written import Written

_MOST_WARNINGS = 6
"""About single files. The others are summed up."""
_BEFORE = "before "
"""Begins the key of a file's size and date from before it was rewritten. A write without room changes neither."""


@dataclass
class Returned:
    written: list[str] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    left: dict[str, list[int]] = field(default_factory=dict)
    """The size and date of each file that stays where the job ran."""
    warnings: list[str] = field(default_factory=list)
    is_partial: bool = False
    """Whether the archive has files that could not be written."""


def bring_files(folder: JobFolder) -> Returned:
    """Write the job's files here, each beside any that has changed since the job was sent. May be repeated."""
    made = written.by(folder)
    if made == Written():
        return Returned(warnings=list(left_behind.warnings(folder, ())))
    with _writing(folder, made) as writer:
        # First, as a file may take the place of a folder, or differ from a deleted one only in case.
        gone = writer.delete()
        for member in made.members.values():
            writer.bring(member)
        outcome = writer.outcome()
    outcome.deleted, outcome.left = gone.done, made.changes.left
    outcome.warnings += [*gone.warnings, *left_behind.warnings(folder, made.members)]
    outcome.warnings += (
        f"Node {node} wrote {archives.listing(names)} with other contents than an earlier node, whose version is here. "
        f"Node {node}'s is in {folder.path / written.CLASHES / str(node)}. Give each rank a name of its own."
        for node, names in made.clashes.items()
    )
    if pairs := [f"{old} is {new}" for old, new in made.renamed.items()]:
        outcome.warnings.append(
            f"This machine cannot have some names, or tell them from others, so {archives.listing(pairs)}."
        )
    return outcome


def bring_some(folder: JobFolder, made: Written, names: Iterable[str]) -> Returned:
    """Write only the project's files of those names, and delete nothing."""
    files = made.in_project
    with _writing(folder, made) as writer:
        for name in sorted(files.keys() & names):
            if (target := writer.bring(files[name])) and target.is_file():
                writer.pulled_early[str(target)] = _stamp_of(target)
        write_atomically(folder.pulled_early, json.dumps(writer.pulled_early).encode())
        return writer.outcome()


@contextmanager
def _writing(folder: JobFolder, made: Written) -> Iterator["_Writer"]:
    """A cell, a command and Jupyter's server may all be bringing the job's files, so they take turns."""
    with FileLock(folder.path / "files.lock"):
        yield _Writer(folder, made)


def folder_of(job: JobFolder) -> Path:
    """Find the folder that the job's relative paths go by: its notebook's, or else the present one."""
    return Path(job.record.folder).resolve() if _is_own(job) else Path.cwd()


def _is_own(job: JobFolder) -> bool:
    return not job.record.is_adopted and Path(job.record.folder).is_dir()


def bring_value_files(layout: Layout, files: dict[str, Any], warnings: list[str]) -> dict[str, str]:
    """Bring the `files` that a job's values stand on, unless that has been done. Returns where each of them is."""
    folder = JobFolder(layout.path)
    places = {path: facts["source"] for path, facts in files.items() if "source" in facts}
    if files and not folder.returned_files.exists():
        kept = {path: folder.kept_files / facts["kept"] for path, facts in files.items() if "kept" in facts}
        places |= {path: str(value_files.from_folder(kept[path], folder.record.id)) for path in kept}
    elif files:
        writer = _Writer(folder, made := written.by(folder))
        for path, facts in files.items():
            if member := made.members.get(f"kept/{facts['kept']}" if "kept" in facts else f"work/{facts.get('name')}"):
                is_here = "kept" in facts and member.is_at(Path(path))
                places[path] = str(path if is_here else writer.bring_for_value(member, facts["is_writable"]))
        outcome = writer.outcome()
        warnings += outcome.warnings if outcome.written else []
    return places


class _Writer:
    """Writes the members of one job's archive. None lands outside the root, but for a file that an input stands on."""

    def __init__(self, folder: JobFolder, made: Written) -> None:
        self._folder, self._changes, record = folder, made.changes, folder.record
        is_own, self._work = _is_own(folder), folder_of(folder)
        depth = max(0, len(Path(record.folder).parts) - len(Path(folder.spec.root or record.folder).parts))
        self._root = project.possible_roots(self._work)[: depth + 1][-1]
        plan = load_if_there(folder.plan, Plan) if is_own else None
        self._writable = _writable_files(plan)
        self._rewritten = _notes_in(folder.rewritten)
        """The time at which each file was changed in place, or None if that was begun and not finished."""
        self.pulled_early: dict[str, list[int]] = (
            json.loads(folder.pulled_early.read_bytes()) if folder.pulled_early.exists() else {}
        )
        self._overwritten = set(self._changes.overwritten)
        self._may_delete = is_own and not record.is_loaded
        self._outcome, self._strays = Returned(), list[str]()
        self._warnings: list[tuple[str, str]] = []
        self._unwritten: list[Member] = []
        work, root = self._work, self._root
        self._is_in_root = cache(lambda inner: is_inside(work / inner, root))

    @cached_property
    def _sent(self) -> dict[str, Member]:
        return Archive(self._folder.sent_files, self._folder.packs).members

    @cached_property
    def _known_to_job(self) -> set[str]:
        """The files that the job has had, in this cell or an earlier one of its session."""
        folder, changes = self._folder, self._changes
        earlier = session_listing.names_of(session_of(folder), folder.record.folder) if folder.spec.session else ()
        return {*self._sent, *earlier, *changes.fetched}

    def delete(self) -> deletions.Deletions:
        names = self._changes.deleted if self._may_delete else []
        return deletions.apply(self._folder, names, self._work, self._root, self._has_changed)

    def _has_changed(self, target: Path, name: str) -> bool:
        """Tell whether a file or a link has changed here since the job was sent."""
        if target.is_symlink():
            return target.lstat().st_ctime > self._folder.record.created
        return _changed_at(target) > self._folder.record.created and not self._is_as_before(target, name)

    def outcome(self) -> Returned:
        self._keep_unwritten()
        warnings = [text for _, text in self._warnings[:_MOST_WARNINGS]]
        if others := [name for name, _ in self._warnings[_MOST_WARNINGS:]]:
            warnings.append(f"The same goes for {archives.listing(others)}.")
        if self._strays:
            warnings.append(
                f"The job wrote {archives.listing(self._strays)} outside the project's folder, {self._root}. Take that "
                f"from {self._folder.path / 'outside'} before you delete the job, or write it to a relative path."
            )
        self._outcome.warnings = warnings
        return self._outcome

    def _keep_unwritten(self) -> None:
        """Put the files that have no place here in a zip that any tool opens."""
        if self._unwritten:
            with zipfile.ZipFile(self._folder.unwritten_files, "w") as archive:
                packing.copy(self._unwritten, archive)

    def bring_for_value(self, member: Member, is_writable: bool) -> Path:
        return self.bring(member) or value_files.from_archive(member, self._folder.record.id, is_writable=is_writable)

    def bring(self, member: Member) -> Path | None:
        """Write one member, and return where it now is, or None if it could not be written."""
        place, _, name = member.name.partition("/")
        try:
            if place == "work":
                return self._to_project(member, name)
            if place != "kept":  # Those wait for their values.
                self._to_jobs_folder(member, place, name)
        except OSError as error:
            self._leave(name, f"{name} cannot be written ({error.strerror}). Mend that and pull again.")
        except members.DAMAGED:
            self._leave(name, f"{name} is damaged in {self._folder.path}. Run the job again.")
        except (ValueError, RuntimeError) as error:  # A name that this system cannot have, or a loop of links.
            self._unwritten.append(member)
            self._leave(name, f"{name} cannot be written ({error}). Take it from {self._folder.unwritten_files}.")
        return None

    def _leave(self, name: str, warning: str) -> None:
        self._outcome.is_partial = True
        self._warnings.append((name, warning))

    def _refuse(self, member: Member, name: str) -> None:
        self._unwritten.append(member)
        folder = "the working folder" if self._root == self._work else "the project's folder"
        self._leave(
            name,
            f"{name} would land outside {folder}, so it was not written. "
            f"Take it from {self._folder.unwritten_files} before you delete the job.",
        )

    def _to_jobs_folder(self, member: Member, place: str, name: str) -> None:
        top = self._folder.path / place
        is_known = place in ("outside", written.CLASHES, self._folder.logdir.name, self._folder.checkpoints.name)
        if not is_known or not is_inside(top / name, top):
            self._refuse(member, name)
            return
        if place == "outside":
            if member.is_at(Path("/", name)):  # A backend's instances may see this machine's files.
                return
            self._outcome.is_partial = True
            self._strays.append(f"/{name}")
        if not member.is_at(top / name):
            member.extract(top / name)

    def _to_project(self, member: Member, name: str) -> Path | None:
        if self._is_new_file(member, name):
            member.extract(target := self._work / name)
            self._outcome.written.append(name)
            return target
        target = self._writable.get(name) or Path(os.path.normpath(self._work / name))
        is_new_entry = member.is_link or member.is_replacement
        if name not in self._writable and not is_inside(target.parent if is_new_entry else target, self._root):
            if not (member.is_folder and target.is_dir()):
                self._refuse(member, name)
            return None
        shown = str(target) if name.startswith(archives.APART) else name
        link = os.fsdecode(member.read()) if member.is_link else None
        if link is not None and not is_inside(target.parent / link, self._root):
            text = f"{name} is a link to {link}, which is outside the project's folder, so it was not made."
            self._warnings.append((name, f"{text} Have the job copy the file, or make the link in a plain cell."))
            return None
        if self._has(target, member, link):
            return target
        if self._is_taken(target) and self._must_stay(target, member, name):
            target = target.with_name(f"{target.stem}.{self._folder.name}{target.suffix}")
            text = f"{shown} has changed here since the job was sent, so the job's is {target.name}."
            self._warnings.append((shown, text))
            if self._is_taken(target):
                return target if self._has(target, member, link) else None
        backup = self._back_up(target) if link is None and self._has_not_seen(target, name) else None
        self._write(member, target, link)
        if backup and not archives.is_excluded(name, self._folder.spec.no_send):
            text = f"The job has replaced {name}, which it was not sent. The earlier one is {backup}"
            self._warnings.append((name, f"{text}; use --include if the job should start from it."))
        if not member.is_folder:
            self._outcome.written.append(shown.removesuffix(Path(shown).name) + target.name)
        return target

    def _is_new_file(self, member: Member, name: str) -> bool:
        """Tell the usual case, which needs none of the care that the others do. A job may write a million."""
        folder, last = os.path.split(name)
        is_plain = not (member.is_link or member.is_folder or name in self._writable or os.pardir in name)
        return (
            is_plain and bool(last) and self._is_in_root(folder) and not os.path.lexists(os.path.join(self._work, name))
        )

    def _has_not_seen(self, target: Path, name: str) -> bool:
        """Tell whether the job has written its own where it did not know of the file here, as compiled code may."""
        if name in self._overwritten or name in self._known_to_job or not (target.is_file() and self._is_taken(target)):
            return False
        return self._name_as_sent(target, name) not in self._known_to_job

    def _is_taken(self, target: Path) -> bool:
        """Tell whether something is there, other than the job's own file as `pull --file` has brought it."""
        return os.path.lexists(target) and not (
            target.is_file() and self.pulled_early.get(str(target)) == _stamp_of(target)
        )

    def _has(self, target: Path, member: Member, link: str | None) -> bool:
        """Tell whether the target already is what the job has made."""
        if link is not None:
            return target.is_symlink() and os.readlink(target) == link
        if target.is_symlink() and member.is_replacement:
            return False
        if member.is_folder:
            return target.is_dir()
        is_rewritten = target.is_file() and self._rewritten.get(str(target)) == _changed_at(target)
        return (is_rewritten and self._is_taken(target)) or member.is_at(target)

    def _must_stay(self, target: Path, member: Member, name: str) -> bool:
        """Tell whether the target has changed since the job was sent, or is of a kind that the job's cannot replace."""
        if target.is_symlink() and (member.is_link or member.is_replacement):
            return self._has_changed(target, name)
        if not target.is_file() or (member.is_folder and not member.is_replacement):
            return target.exists()
        if self._rewritten.get(str(target), 0) is None:
            return False
        # Writing to a mapped file does not always change its time.
        is_mapped_and_changed = name in self._writable and not self._sent.get(name, member).is_at(target)
        is_touched = _changed_at(target) > self._folder.record.created
        return is_mapped_and_changed or (is_touched and not self._is_as_before(target, name))

    def _is_as_before(self, target: Path, name: str) -> bool:
        """Tell whether only the file's times have changed, as after a write for which there was no room."""
        if (log := databases.log_of(target)).exists() and log.stat().st_size:
            return False
        if sent := self._sent.get(self._name_as_sent(target, name)):
            return sent.is_at(target)
        if stamp := self._changes.fetched.get(name) or self._rewritten.get(f"{_BEFORE}{target}"):
            return bool(stamp == _stamp_of(target))
        return (backup := self._backup_of(target)).is_file() and filecmp.cmp(target, backup, shallow=False)

    def _name_as_sent(self, target: Path, name: str) -> str:
        return name if name in self._sent else Path(os.path.relpath(target.resolve(), self._work)).as_posix()

    def _backup_of(self, target: Path) -> Path:
        return self._folder.path / "replaced" / target.relative_to(self._root)

    def _back_up(self, target: Path) -> Path:
        """Copy a file that the job was not sent and has written, as the plain cell might have extended it."""
        backup = self._backup_of(target)
        is_half_written = self._rewritten.get(str(target), 0) is None
        if not is_half_written and not self._is_as_before(target, ""):
            backup.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(target, backup)
        return backup

    def _write(self, member: Member, target: Path, link: str | None) -> None:
        if link is not None:
            archives.make_link(target, link)
            self._is_in_root.cache_clear()
        elif member.is_folder:
            target.unlink(missing_ok=True)
            target.mkdir(parents=True)
        elif member.is_replacement:
            member.extract(target)
        elif target.is_file() and os.access(target, os.W_OK):
            self._rewrite(member, target)
        else:
            member.extract(Path(os.path.realpath(target)))

    def _rewrite(self, member: Member, target: Path) -> None:
        """Note the beginning too, so that `pull` can finish the file if this process is killed."""

        def note(key: str, value: object) -> None:
            with self._folder.rewritten.open("a") as notes:
                # On a line of its own, as a full disk may have cut the last one short.
                notes.write("\n" + json.dumps([key, value]))

        note(f"{_BEFORE}{target}", _stamp_of(target))
        in_place.rewrite(
            member,
            target,
            self._folder.path,
            lambda is_whole: note(str(target), _changed_at(target) if is_whole else None),
        )


def _notes_in(path: Path) -> dict[str, Any]:
    notes: dict[str, Any] = {}
    for line in path.read_text().splitlines() if path.exists() else ():
        with suppress(ValueError):  # It was cut short, and what it announced has not happened.
            notes.update([json.loads(line)])
    return notes


def _writable_files(plan: Plan | None) -> dict[str, Path]:
    """Find the files that the job may have changed through its inputs, by their names in the archive."""
    facts = from_fields(plan.project or {}, Project) if plan else Project()
    return {facts.value_files[path]: Path(path) for path in facts.writable}


def _stamp_of(path: Path) -> list[int]:
    return [path.stat().st_size, path.stat().st_mtime_ns]


def _changed_at(path: Path) -> float:
    """Go by the change time, as a file's date can be anything."""
    facts, log = path.stat(), databases.log_of(path)
    logged = min(log.stat().st_mtime, log.stat().st_ctime) if os.path.exists(log) else 0
    return max(facts.st_ctime, 0 if system.HAS_CHANGE_TIMES else facts.st_mtime, logged)
