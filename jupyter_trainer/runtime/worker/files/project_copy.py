"""A node's copy of the project: the files that are sent there, and those that the job writes."""

import heapq
import json
import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from ....errors import TrainerError
from ...folder import archives, databases, disk, packing
from ...folder.cache import Cache
from ...folder.layout import Layout, load_if_there, save, write_atomically
from ...folder.listings import CHANGES, Changes, Entries, Listing
from ...folder.members import Archive
from ...folder.plan import Plan, Project, Remote
from ...processes import files_being_written
from ...protocol import event_files
from ...protocol.wire import Message
from ...variables.bulk import without_collecting
from ...variables.store import Store
from ..arguments import WorkerArgs
from . import unpacking
from .left_files import LeftFiles
from .site import Facts, Site
from .sources import FromLead, Source
from .spare_trees import SpareTrees
from .stray_files import StrayFiles, written_under
from .unsent import UnsentFiles

_MOST_HELD, _BRIEF_WAIT_S = 128, 20
_MOST_STRAY_BYTES = 10**9
"""The most bytes of files from outside the root that go to the job's folder. The others are only named."""
_MOST_NAMES = 1000


class ProjectCopy:
    """`source` has the files that were not sent."""

    def __init__(self, layout: Layout, plan: Plan, args: WorkerArgs, work: Path, source: Source) -> None:
        self._layout, self._plan, self._args, self._work, self._source = layout, plan, args, work, source
        self._remote, self._project = Remote(**plan.remote or {}), Project(**plan.project or {})
        self._site = Site(work, self._project, self._remote)
        self._root, self._sent = self._site.root, Archive(layout.sent_files, layout.packs)
        self._before: Facts = {}
        self._held: list[int] = []
        self._given_checkpoints = dict(archives.scan(layout.checkpoints, is_lenient=True)) if args.node else {}
        self.without_room: list[str] = []
        """The files that `pack` had to leave out, as the disk was full."""
        self._strays = StrayFiles(self._project, work, is_alone=plan.is_alone)
        self._first_scan = Path(args.folder, "as-sent.json")
        self._left = LeftFiles(Path(args.left), self._site) if args.left and self._project.left_under else None
        self._trees: SpareTrees | None = None
        self._is_packed = False
        self.unsent: UnsentFiles | None = None
        self._of_jobs_ahead = Path(plan.in_session.folder, "changes.json") if plan.session else None
        self._deleted_ahead: list[str] = []
        """What the session's jobs have deleted, and the notebook had not yet when it listed its files."""

    @without_collecting()
    def unpack(self, post: Callable[[Message], None]) -> list[Message]:
        """Unpack the files that were sent, and get ready for questions about the others. Returns notes."""
        listing, records = load_if_there(self._layout.listing, Listing), list[Message]()
        is_retry = self._plan.retries and self._first_scan.exists()
        if is_retry:  # What earlier attempts have written comes back too.
            self._before = {name: tuple(facts) for name, facts in json.loads(self._first_scan.read_bytes()).items()}
        else:
            text = "The working folder is mounted, so the job uses its own copies of {}."
            records += [*_note(text, self._unpack_sent()), *self._missing()]
        if listing and not archives.is_mounted(self._work, self._site.mounts_above):
            self.unsent = self._list_unsent(listing, post)
        if self._left:
            records += self._give_left(self._left)
        if not is_retry:
            write_atomically(self._first_scan, json.dumps(self._before if self._plan.retries else {}).encode())
            self._hold_largest()
        if self.unsent:
            present, within = (
                [*self._before, *(name.removesuffix("/") for name in self._deleted_ahead)],
                self._site.within,
            )
            self.unsent.settle((os.path.normpath(f"{within}/{name}") for name in present) if within else present)
        return records

    def _give_left(self, left: LeftFiles) -> list[Message]:
        """The notebook may have newer files in a folder that it has not listed. A queued job may have no notebook."""
        unlisted: set[str] = set()

        def entries_of(folder: str) -> Entries:
            if self.unsent and folder not in unlisted:
                try:
                    return self.unsent.entries(folder, 0 if unlisted else _BRIEF_WAIT_S)
                except TrainerError:
                    unlisted.add(folder)
            return {}

        hiding = left.give(entries_of, self._before)
        unsure = "No notebook could say whether it has newer files in {}, so the job has those that --leave has kept."
        return [
            *_note("The job has {} as --leave has kept it there, which is newer than the notebook's.", hiding),
            *(record | {"is_warning": True} for record in _note(unsure, sorted(unlisted))),
        ]

    def _unpack_sent(self) -> list[str]:
        """Returns the names of those that a mount has already."""
        plan, site, packs = self._plan, self._site, self._sent.packs
        unpacking.remove(site, plan.removed_files)
        self._before = site.scan()
        is_own = self._root.is_relative_to(os.path.realpath(self._args.folder)) and not any(self._before.values())
        if packs and self._args.cache and is_own and not (plan.session or plan.retries or site.mounts_above):
            folder, scratch = Path(f"{self._args.cache}-trees"), self._layout.path / "spare"
            self._trees = SpareTrees(folder, plan.store_bytes // 4, scratch, site, self._sent)
            self._before, packs = self._trees.take()
        members = self._sent.members_of(packs)
        kept = unpacking.unpack(site, self._layout, members, self._before, in_place=bool(plan.session))
        if self._trees:
            self._trees.note_unpacked(self._before)
        return kept

    def _list_unsent(self, listing: Listing, post: Callable[[Message], None]) -> UnsentFiles:
        if listing.is_early and self._of_jobs_ahead:
            self._deleted_ahead = (load_if_there(self._of_jobs_ahead, Changes) or Changes()).deleted
        return UnsentFiles(
            listing,
            self._source,
            self._root,
            self._work,
            mounts=self._site.mounts,
            notebooks_root=self._project.root,
            post=post,
        )

    def _hold_largest(self) -> None:
        """Keep files open, so that one that the job makes in the place of another cannot get the same inode."""
        for name in heapq.nlargest(_MOST_HELD, self._before, key=self._before.__getitem__):
            with suppress(OSError):  # It is then taken to be changed in place.
                self._held.append(os.open(self._work / name, os.O_RDONLY | os.O_NOFOLLOW))

    def close(self) -> None:
        self._sent.close()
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

    def _account(self) -> tuple[Facts, set[str]]:
        return self.unsent.account() if self.unsent else ({}, set())

    def _written(self, changed: list[str]) -> list[str]:
        return self._left.among(changed) if self._left else changed

    def _links_among(self, names: list[str]) -> dict[str, str]:
        """Find the links, each with its target as the notebook is to have it."""
        paths = {name: path for name in names if os.path.islink(path := self._site.path_of(name))}
        links = {
            name: os.readlink(path) for name, path in paths.items() if not (self._left and self._left.is_behind(path))
        }
        root = self._project.root or str(self._root)
        return {f"work/{name}": archives.rebased(text, str(self._root), root) or text for name, text in links.items()}

    def written_so_far(self) -> dict[str, list[int]] | None:
        """Give the size and date of each file that the running job has written, or None if it has ended."""
        now = self._site.scan()
        written = self._written(_changed(self._before | self._account()[0], now))
        return None if self._is_packed else {name: list(now[name][:2]) for name in written if now.get(name)}

    def pack_some(self, names: list[str], archive: Path) -> list[str]:
        """Pack those of the files that the running job has written. Returns the names of those that it has open."""
        (made, dropped), busy, links = self._account(), files_being_written(), self._links_among(names)
        sources = [packing.source(f"work/{name}", self._work / name) for name in names if f"work/{name}" not in links]
        changes = Changes([], {name: list(facts[:2]) for name, facts in made.items()}, sorted(dropped))
        packing.write(archive, sources, links=links, texts={CHANGES: json.dumps(vars(changes))})
        return [name for name in names if os.path.realpath(self._work / name) in busy]

    @without_collecting()
    def pack(self) -> list[Message]:
        """Pack the files that this node has written, for the lead. Returns records for the journal."""
        made, dropped = self._account()
        before = self._before = self._before | made
        now, changed, excluded_places = self._scan_with_logs_folded()
        touched = (before.keys() - now.keys()) | (before.keys() & changed)
        written, about = self._written(changed), self._about_results()
        links, changes = self._links_among(written), self._changes(now, touched, made, dropped)
        written = [name for name in written if f"work/{name}" not in links]
        if self._left:
            of_values = {facts.get("name") for facts in about.get("files", {}).values()}
            changes.left = self._left.keep(name for name in written if name not in of_values)
            changes.overwritten += self._left.given.keys() & written
        members = {f"work/{name}": self._site.path_of(name) for name in written if name not in changes.left}
        members |= self._changed_value_files() | self._logs()
        members |= {f"kept/{name}": str(self._layout.kept_files / name) for name in _kept_names(about)}
        strays, too_large, uncertain = self._find_strays(about)
        members |= {f"outside{path}": str(path) for path in strays}
        replaced = {f"work/{name}" for name in written if name in before and before[name][2:3] != now[name][2:3]}
        texts = {CHANGES: json.dumps(vars(changes))} if changes != Changes() else {}
        left_out = self._write(members, links, replaced, texts) if members or links or texts else []
        lost = self._hand_over(members)
        if self._left:
            self._left.forget({name.removeprefix("work/") for name in members.keys() - {*left_out, *lost}})
        since_ns = self._first_scan.stat().st_ctime_ns
        excluded = [
            os.path.relpath(path, self._work) for each in excluded_places for path in written_under(each, since_ns)
        ]
        self._is_packed = True
        if self._trees:
            self._trees.put(now, touched.union(self._left.given if self._left else ()), excluded_places)
        return [
            *_unreturned("node", lost),
            *_unreturned("unreadable", [name.removeprefix("work/") for name in left_out]),
            *_unreturned("outside", list(map(str, too_large))),
            *_note(
                "While the job ran, {} changed on its machine, outside the project. That stays there. "
                "If the job wrote it and you need it here, write it to a relative path.",
                list(map(str, uncertain)),
            ),
            *_note("The job wrote {}, which --exclude leaves behind. --no-send would bring it back.", sorted(excluded)),
        ]

    def _changes(self, now: Facts, touched: set[str], made: Facts, dropped: set[str]) -> Changes:
        deleted = []
        for name in sorted(touched | dropped):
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
        self, members: dict[str, str], links: dict[str, str], replaced: set[str], texts: dict[str, str]
    ) -> list[str]:
        """Write the archive, without the largest files if the disk is too small. Returns the unreadable names."""
        layout, cache = self._layout, Cache(self._args.cache)
        archive, packer = layout.returned_by(self._args.node), packing.Packer(Store(layout.packs, cache))
        sources = [packing.source(name, path) for name, path in members.items()]
        while True:
            try:
                return packing.write(archive, sources, packer, links=links, replaced=replaced, texts=texts)
            except OSError as error:
                if not disk.is_full(error) or not sources:
                    raise
            for name in packer.stored - self._sent.chunks - self._chunks_of_others():
                (layout.packs / name).unlink(missing_ok=True)
            cache.drop_unused()
            sources.sort(key=lambda each: each.size)
            size = sum(each.size for each in sources)
            # A quota does not show in the free space, so at least a tenth goes each time.
            excess = max(size - shutil.disk_usage(layout.path).free, size // 10, 1)
            while sources and excess > 0:
                excess -= (largest := sources.pop()).size
                self.without_room.append(largest.name.removeprefix("work/"))
                del members[largest.name]

    def _chunks_of_others(self) -> set[str]:
        paths = self._layout.returned_archives.values()
        return {name for path in paths for name in Archive(path, self._layout.packs).chunks}

    def _hand_over(self, members: dict[str, str]) -> list[str]:
        """Give this node's archive to the lead. Returns the names of its files if that has failed."""
        archive = self._layout.returned_by(self._args.node)
        try:
            if isinstance(self._source, FromLead) and archive.exists():
                self._source.hand_over(archive)
        except TrainerError:
            return [name for name, path in members.items() if os.path.isfile(path)]
        return []

    def _scan_with_logs_folded(self) -> tuple[Facts, list[str], list[Path]]:
        """Scan, after making each database one file. Also returns what has changed, and what `--exclude` matches."""
        now = self._site.scan(excluded := list[Path]())
        changed = _changed(self._before, now)
        open_ones = [self._work / name.removesuffix(databases.LOG) for name in changed if name.endswith(databases.LOG)]
        for path in filter(databases.is_database, open_ones):
            databases.fold_log(path)
        if open_ones:
            changed = _changed(self._before, now := self._site.scan())
        return now, changed, excluded

    def _changed_value_files(self) -> dict[str, str]:
        """Compare their contents, as writing to a mapped file does not always change its time."""
        changed = {}
        for name in map(self._project.value_files.__getitem__, self._project.writable):
            path, sent = archives.place_of(name, self._work, self._layout), self._sent.members
            member = sent.get(name) or sent.get(os.path.relpath(os.path.realpath(path), self._work))
            is_ours = os.path.isfile(path) and not archives.is_mounted(path, self._site.mounts)
            if member and is_ours and not (os.access(path, os.R_OK) and member.is_at(path)):
                changed[f"work/{member.name}"] = str(path)
        return changed

    def _logs(self) -> dict[str, str]:
        """Find the files in `this_job`'s folders that have not travelled yet."""
        layout, given, found = self._layout, self._given_checkpoints, dict[str, str]()
        # The lead's checkpoints are mirrored, and another node has been given those that it began with.
        for folder in (layout.logdir, layout.checkpoints) if self._args.node else (layout.logdir,):
            files = archives.scan(folder, is_lenient=True)
            found |= {f"{folder.name}/{name}": f"{folder}/{name}" for name, facts in files if facts != given.get(name)}
        for name in event_files.sizes(layout.logdir):  # They have travelled as they grew.
            found.pop(f"{layout.logdir.name}/{name}", None)
        return found

    def _about_results(self) -> Message:
        with suppress(FileNotFoundError), self._layout.results.open("rb") as results:  # A command has none.
            return dict(json.loads(results.readline()))
        return {}

    def _find_strays(self, about: Message) -> tuple[list[Path], list[Path], list[Path]]:
        """Find the new files outside the root: those to keep, those past the limit, and those that may be others'."""
        if self._remote.has_project or self._args.node:
            return [], [], []
        ours = [
            self._args.home,
            self._root,
            self._layout.path,
            self._args.folder,
            self._args.environments,
            self._args.storage,
            self._args.left,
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


def make_room_for_files() -> None:
    """Have Linux enlarge the table of open files now. Once there are threads, each doubling takes some 20 ms."""
    with ExitStack() as opened, suppress(OSError):  # Its limit is lower.
        for _ in range(_MOST_HELD):
            opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))


def _changed(before: Facts, now: Facts) -> list[str]:
    return [name for name, facts in now.items() if facts != before.get(name)]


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
