"""A node's copy of the project: the files that are sent there, and those that the job writes."""

import json
import os
import shutil
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

from ....errors import TrainerError
from ...folder import archives, databases, disk
from ...folder.layout import Layout, load_if_there, save, write_atomically
from ...folder.listings import CHANGES, Changes, Listing
from ...folder.plan import Plan, Project, Remote
from ...processes import files_being_written
from ...protocol import event_files
from ...protocol.wire import Message
from ..arguments import WorkerArgs
from .sources import Source
from .stray_files import StrayFiles, written_under
from .unsent import UnsentFiles

Facts = dict[str, tuple[int, ...]]
"""What `archives.scan` tells, by names that go by the working folder."""

_MOST_HELD = 128
_MOST_STRAY_BYTES = 10**9
"""The most bytes of files from outside the root that go to the job's folder. The others are only named."""
_MOST_NAMES = 1000


class ProjectCopy:
    def __init__(self, layout: Layout, plan: Plan, args: WorkerArgs, work: Path) -> None:
        self._layout, self._args, self._work = layout, args, work
        self._remote, self._project = Remote(**plan.remote or {}), Project(**plan.project or {})
        self._root = self._project.root_around(work)
        # Volumes that the options do not name, such as a pod patch's, are the user's just as much.
        points = [Path(point) for point in archives.mount_points() if Path(point).is_relative_to(self._root)]
        self._mounts = [*self._remote.mounts, *(str(point) for point in points if not work.is_relative_to(point))]
        around = [str(point) for point in points if point in work.parents]
        self._mounts_above = [*self._mounts, *(each for each in around if each not in self._remote.disposable_mounts)]
        self._before: Facts = {}
        self._held: list[int] = []
        self._given_checkpoints = dict(archives.scan(layout.checkpoints, is_lenient=True)) if args.node else {}
        self._removed = plan.removed_files
        self._excluded: list[Path] = []
        """What the latest scan has passed over."""
        self.without_room: list[str] = []
        """The files that `pack` had to leave out, as the disk was full."""
        self._strays = StrayFiles(self._project, work, is_alone=plan.is_alone)
        self._first_scan = Path(args.folder, "as-sent.json")
        self._may_retry, self._is_lasting = bool(plan.retries), bool(plan.session)
        self.unsent: UnsentFiles | None = None
        self._of_jobs_ahead = Path(plan.in_session.folder, "changes.json") if plan.session else None
        self._deleted_ahead: list[str] = []
        """What the session's jobs have deleted, and the notebook had not yet when it listed its files."""

    def unpack(self) -> list[Message]:
        """Unpack the files that were sent. Returns records for the journal."""
        if self._may_retry and self._first_scan.exists():  # What earlier attempts have written comes back too.
            self._before = {name: tuple(facts) for name, facts in json.loads(self._first_scan.read_bytes()).items()}
            return []
        self._remove_deleted()
        kept = []
        if self._layout.sent_files.exists():
            with zipfile.ZipFile(self._layout.sent_files) as archive:
                for member in archive.infolist():
                    if not self._extract(archive, member) and not member.is_dir():
                        kept.append(member.filename)
        self._before = self._scan()
        write_atomically(self._first_scan, json.dumps(self._before if self._may_retry else {}).encode())
        self._hold_largest()
        return [*_note("The working folder is mounted, so the job uses its own copies of {}.", kept), *self._missing()]

    def list_unsent(self, source: Source, post: Callable[[Message], None]) -> None:
        """After `unpack`, get ready for questions about the other files. A mounted working folder has its own."""
        listing = load_if_there(self._layout.listing, Listing)
        if not listing or archives.is_mounted(self._work, self._mounts_above):
            return
        if listing.is_early and self._of_jobs_ahead:
            self._deleted_ahead = (load_if_there(self._of_jobs_ahead, Changes) or Changes()).deleted
        here = "/".join(self._work.relative_to(self._root).parts)
        present = {os.path.normpath(os.path.join(here, name)) for name in (*self._before, *self._deleted_ahead)}
        self.unsent = UnsentFiles(
            listing,
            source,
            self._root,
            self._work,
            present=present,
            mounts=self._mounts,
            notebooks_root=self._project.root,
            post=post,
        )

    def _remove_deleted(self) -> None:
        """Delete what the notebook has, innermost first. What is on a mount is the user's own, and stays."""
        for name in sorted(self._removed, reverse=True):
            path = Path(os.path.normpath(self._work / name))
            mounts = self._mounts if path.is_relative_to(self._work) else self._mounts_above
            if disk.is_inside(path.parent, self._root) and not archives.is_mounted(path, mounts):
                with suppress(OSError):  # It is gone already, or is a folder with files that never came back.
                    path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()

    def _extract(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bool:
        """False if a mount has that file already."""
        target = archives.place_of(member.filename, self._work, self._layout)
        mounts = self._mounts if target.is_relative_to(self._work) else self._mounts_above
        if archives.is_mounted(target, mounts) and os.path.lexists(target):
            return False
        try:
            if self._is_lasting and target.is_file() and not (archives.is_link(member) or target.is_symlink()):
                archives.refill(archive, member, target)
            elif not archives.is_link(member):
                archives.extract(archive, member, target)
            elif target.is_symlink() or not target.is_dir():
                text = os.fsdecode(archive.read(member))
                archives.make_link(target, archives.rebased(text, self._project.root, str(self._root)) or text)
        except PermissionError:
            if self._remote.may_move or target.is_relative_to(self._work):
                raise
            raise TrainerError(
                f"{member.filename} cannot be put at {target}, as the job may not write there. "
                "Drop --working-dir, or give --root . to send only what is under the notebook's folder."
            ) from None
        return True

    def _hold_largest(self) -> None:
        """Keep files open, so that one that the job makes in the place of another cannot get the same inode."""
        files = sorted(((facts[0], name) for name, facts in self._before.items() if facts), reverse=True)
        for _, name in files[:_MOST_HELD]:
            with suppress(OSError):  # It is then taken to be changed in place.
                self._held.append(os.open(self._work / name, os.O_RDONLY | os.O_NOFOLLOW))

    def close(self) -> None:
        while self._held:
            os.close(self._held.pop())

    def _missing(self) -> list[Message]:
        missing = [path for path in self._project.expected if not os.path.lexists(path) and not self._args.node]
        inside = [path for path in missing if Path(path).is_relative_to(self._project.root)]
        moved = f"The job has the project at {self._root}, so it does not find {{}}. Write a relative path there."
        absent = "The job does not have {}, which the cell names, as that is outside the project. Mount it with --data."
        records = _note(moved, inside if str(self._root) != self._project.root else [])
        records += _note(absent, [path for path in missing if path not in inside])
        return [record | {"is_warning": True} for record in records]

    def _scan(self) -> Facts:
        if self._remote.has_project:
            return {}
        exclude, work, excluded = self._remote.exclude, self._work, list[Path]()
        scan = partial(archives.scan, seen_from=work, with_links=True, excluded=excluded, is_lenient=True)
        found = dict(scan(work, exclude, self._mounts))
        if self._project.depth:
            # An image may have the project too, with its history and its packages.
            skipped = [*self._mounts_above, str(work), str(self._root / ".git"), str(self._root / ".venv")]
            found |= scan(self._root, exclude, skipped)
        self._excluded = excluded
        return found

    def _account(self) -> tuple[Facts, set[str]]:
        return self.unsent.account() if self.unsent else ({}, set())

    def written_so_far(self) -> dict[str, list[int]]:
        """Give the size and date of each file that the running job has written."""
        now = self._scan()
        before = self._before | self._account()[0]
        return {name: list(facts[:2]) for name, facts in now.items() if facts and facts != before.get(name)}

    def pack_some(self, names: list[str], archive: Path) -> list[str]:
        """Pack those of the files that the running job has written. Returns the names of those that it has open."""
        (made, dropped), busy = self._account(), files_being_written()
        paths = {name: self._work / name for name in sorted(self.written_so_far().keys() & names)}
        links = {f"work/{name}": self._in_notebook(os.readlink(at)) for name, at in paths.items() if at.is_symlink()}
        members = [(f"work/{name}", path) for name, path in paths.items() if f"work/{name}" not in links]
        changes = Changes([], {name: list(facts[:2]) for name, facts in made.items()}, sorted(dropped))
        archives.write(archive, members, links, texts={CHANGES: json.dumps(asdict(changes))})
        return [name for name, path in paths.items() if os.path.realpath(path) in busy]

    def pack(self) -> list[Message]:
        """Pack the files that node 0 has written. Returns records for the journal, also about other nodes' files."""
        made, dropped = self._account()
        self._before = self._before | made
        now = self._scan_with_logs_folded()
        written = [name for name in now if self._before.get(name) != now[name]]
        links = {name: os.readlink(self._work / name) for name in written if os.path.islink(self._work / name)}
        members = {f"work/{name}": self._work / name for name in written if name not in links}
        members |= self._changed_value_files() | self._logs()
        if self._args.node:
            return self._report_lost(members)
        about = self._about_results()
        members |= {f"kept/{name}": self._layout.kept_files / name for name in _kept_names(about)}
        strays, too_large, uncertain = self._find_strays(about)
        members |= {f"outside{path}": path for path in strays}
        links = {f"work/{name}": self._in_notebook(text) for name, text in links.items()}
        replaced = {
            f"work/{name}" for name in written if name in self._before and self._before[name][2:3] != now[name][2:3]
        }
        changes = self._changes(now, made, dropped)
        texts = {CHANGES: json.dumps(asdict(changes))} if changes != Changes() else {}
        left_out = self._write(members, links, replaced, texts) if members or links or texts else []
        since_ns = self._first_scan.stat().st_ctime_ns
        excluded = [
            os.path.relpath(path, self._work) for each in self._excluded for path in written_under(each, since_ns)
        ]
        return [
            *_unreturned("unreadable", [name.removeprefix("work/") for name in left_out]),
            *_unreturned("outside", list(map(str, too_large))),
            *_note(
                "While the job ran, {} changed on its machine, outside the project. That stays there. "
                "If the job wrote it and you need it here, write it to a relative path.",
                list(map(str, uncertain)),
            ),
            *_note("The job wrote {}, which --exclude leaves behind. --no-send would bring it back.", sorted(excluded)),
        ]

    def _changes(self, now: Facts, made: Facts, dropped: set[str]) -> Changes:
        deleted = []
        for name in sorted(self._before.keys() | dropped):
            was_folder = self._before.get(name) == ()
            # A scan also lacks what is in a folder that cannot be read.
            is_deleted = was_folder != (now[name] == ()) if name in now else _is_gone(self._work / name)
            # A database's log goes when it is closed, but the notebook may have that database open.
            if is_deleted and not name.endswith(databases.BESIDE):
                deleted.append(f"{name}/" if was_folder else name)
        if self._of_jobs_ahead and (deleted or self._of_jobs_ahead.exists()):
            save(self._of_jobs_ahead, Changes([*self._deleted_ahead, *deleted]))
        fetched = {name: list(facts[:2]) for name, facts in made.items()}
        return Changes(deleted, fetched, overwritten=sorted(dropped & now.keys()))

    def _write(
        self, members: dict[str, Path], links: dict[str, str], replaced: set[str], texts: dict[str, str]
    ) -> list[str]:
        """Write the archive, without the largest files if the disk is too small. Returns the unreadable names."""
        archive = self._layout.returned_files
        while True:
            try:
                return archives.write(archive, members.items(), links, replaced, texts)
            except OSError as error:
                if not disk.is_full(error) or not members:
                    raise
            sizes = {name: _size(path) for name, path in members.items()}
            # A quota does not show in the free space, so at least a tenth goes each time.
            excess = max(sum(sizes.values()) - shutil.disk_usage(archive.parent).free, sum(sizes.values()) // 10)
            for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
                self.without_room.append(name.removeprefix("work/"))
                del members[name]
                if (excess := excess - sizes[name]) <= 0:
                    break

    def _scan_with_logs_folded(self) -> Facts:
        """Scan, after making each database one file."""
        now = self._scan()
        logs = [name for name in now if name.endswith(databases.LOG) and self._before.get(name) != now[name]]
        open_ones = [self._work / name.removesuffix(databases.LOG) for name in logs]
        for path in filter(databases.is_database, open_ones):
            databases.fold_log(path)
        return self._scan() if logs else now

    def _in_notebook(self, text: str) -> str:
        return archives.rebased(text, str(self._root), self._project.root or str(self._root)) or text

    def _changed_value_files(self) -> dict[str, Path]:
        """Compare their contents, as writing to a mapped file does not always change its time."""
        changed: dict[str, Path] = {}
        if self._project.writable:
            with zipfile.ZipFile(self._layout.sent_files) as archive:
                sent = {member.filename: member for member in archive.infolist()}
            for name in map(self._project.value_files.__getitem__, self._project.writable):
                path = archives.place_of(name, self._work, self._layout)
                member = sent.get(name) or sent.get(os.path.relpath(os.path.realpath(path), self._work))
                is_ours = os.path.isfile(path) and not archives.is_mounted(path, self._mounts)
                if member and is_ours and not (os.access(path, os.R_OK) and archives.is_same(path, member)):
                    changed[f"work/{member.filename}"] = path
        return changed

    def _logs(self) -> dict[str, Path]:
        """Find the files in `this_job`'s folders that have not travelled yet."""
        layout, given, found = self._layout, self._given_checkpoints, dict[str, Path]()
        # The lead's checkpoints are mirrored, and another node has been given those that it began with.
        for folder in (layout.logdir, layout.checkpoints) if self._args.node else (layout.logdir,):
            files = archives.scan(folder, is_lenient=True)
            found |= {f"{folder.name}/{name}": folder / name for name, facts in files if facts != given.get(name)}
        for name in event_files.sizes(layout.logdir):  # They have travelled as they grew.
            found.pop(f"{layout.logdir.name}/{name}", None)
        return found

    def _report_lost(self, members: dict[str, Path]) -> list[Message]:
        lost = [name for name, path in members.items() if os.path.isfile(path) and not event_files.is_event_file(name)]
        text = f"Only node 0's files come back; use --data for those of node {self._args.node}: {{}}."
        return [*_note(text, [name.removeprefix("work/") for name in lost]), *_unreturned("node", lost)]

    def _about_results(self) -> Message:
        with suppress(FileNotFoundError), self._layout.results.open("rb") as results:  # A command has none.
            return dict(json.loads(results.readline()))
        return {}

    def _find_strays(self, about: Message) -> tuple[list[Path], list[Path], list[Path]]:
        """Find the new files outside the root: those to keep, those past the limit, and those that may be others'."""
        if self._remote.has_project:
            return [], [], []
        ours = [
            self._args.home,
            self._root,
            self._layout.path,
            self._args.folder,
            self._args.environments,
            self._args.storage,
        ]
        skipped = [*self._remote.mounts, *map(str, filter(None, ours)), *about.get("files", ())]
        home = os.path.expanduser("~")
        skipped += [point for point in archives.mount_points() if point not in ("/", "/tmp", home)]
        own, uncertain = self._strays.find(about.get("paths", ()), skipped, self._first_scan.stat().st_ctime_ns)
        kept, too_large, room = [], [], _MOST_STRAY_BYTES
        for path in own:
            if (size := _size(path)) <= room:
                kept.append(path)
                room -= size
            else:
                too_large.append(path)
        return kept, too_large, uncertain


def _is_gone(path: Path) -> bool:
    try:
        path.lstat()
    except OSError as error:
        return isinstance(error, (FileNotFoundError, NotADirectoryError))
    return False


def _size(path: Path) -> int:
    with suppress(OSError):  # Packing it fails too, and names it.
        return path.stat().st_size
    return 0


def _kept_names(about: Message) -> list[str]:
    return [facts["kept"] for facts in about.get("files", {}).values() if "kept" in facts]


def _note(text: str, names: list[str]) -> list[Message]:
    return [{"kind": "note", "text": text.replace("{}", archives.listing(names))}] if names else []


def _unreturned(reason: str, names: list[str]) -> list[Message]:
    shown = list(map(archives.readable, names[:_MOST_NAMES]))
    return [{"kind": "unreturned", "reason": reason, "names": shown}] if names else []
