"""Finds the files that a remote job takes along. They are named from the notebook's folder, as in `../data/a.csv`."""

import fnmatch
import os
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from glob import glob, has_magic
from pathlib import Path, PurePosixPath
from stat import S_ISREG

import psutil
from humanize import naturalsize

from ...errors import OptionError, TrainerError
from ...options.spec import JobSpec
from ...runtime import limits
from ...runtime.folder import archives
from ..inputs.payload import Payload
from . import data_texts, mentions, project
from .mentions import Mentions
from .modules import Modules, entries_in, find_modules, is_visible, name_in_job

MOST_BYTES = 100_000_000
"""The most that is sent unasked of the files outside the project that values stand on. `--include` sends any size."""
_MOST_LINKS = 40
"""The most links to follow on the way to one file, as in Linux."""
_WILDCARD = re.compile(r"[*?]|\[!?\]?[^\]]*\]")

Stamp = tuple[int, int, int, int]
"""A file's inode, size, date and time of change, which tell whether it is still the same."""


@dataclass
class ValueFile:
    """A file that an input stands on, as a memmap does."""

    variable: str
    name: str
    """The file's name in the archive."""
    is_writable: bool


@dataclass
class SentFiles:
    here: Path
    """The notebook's folder."""
    root: Path
    modules: dict[Path, str] = field(default_factory=dict)
    """Each with its name in the job. These may also come from outside the root."""
    import_folders: list[str] = field(default_factory=list)
    """The folders in the job from which the modules are imported."""
    files: dict[str, str] = field(default_factory=dict)
    """The paths of the files and links, by their names in the job."""
    value_files: dict[Path, ValueFile] = field(default_factory=dict)
    fetched: dict[str, Path] = field(default_factory=dict)
    """The files of `--sync-source`, by their names in the job."""
    folders: set[Path] = field(default_factory=set)
    """The folders to make in the job even if nothing in them is sent, as the cell may write there."""
    imports: set[str] = field(default_factory=set)
    """The top-level modules that are needed and that packages provide."""
    included: set[str] = field(default_factory=set)
    outside: set[str] = field(default_factory=set)
    """The relative paths that the job names, and that lead out of the root."""
    looks_up: bool = False
    """Whether the job names a path in the root that is not under the notebook's folder."""

    def name_of(self, path: Path) -> str:
        return name_in_job(path, self.here)

    @cached_property
    def stamps(self) -> dict[str, Stamp]:
        """The stamp of each of `files`, taken before any is read. A link that leads to no file has none."""
        return {name: stamp for name, path in self.files.items() if (stamp := _stamp_of(path))}

    def leave_out(self, held: Mapping[str, Stamp]) -> dict[str, Stamp]:
        """Drop the files that a session has `held` as they are now. Returns what it holds once it has the others.

        A stamp says nothing of a file that may be mapped for writing, or was changed within the clock's last tick.
        """
        now_ns, stamps = time.time_ns(), self.stamps
        new = {name: stamp for name, stamp in stamps.items() if held.get(name) != stamp}
        self.files = {name: path for name, path in self.files.items() if name in new or name not in stamps}
        open_ones = {each.path for each in psutil.Process().open_files()} if new else set()
        busy = {stamp[0] for stamp in map(_stamp_of, open_ones) if stamp}
        settled = {name: stamp for name, stamp in new.items() if stamp[0] not in busy and _is_settled(stamp, now_ns)}
        return {name: stamp for name, stamp in held.items() if name not in new} | settled

    def check_size(self) -> None:
        if len(self.files) + len(self.fetched) > limits.FILES:
            ((entry, count),) = Counter([*map(_entry_of, self.files), *["code"] * len(self.fetched)]).most_common(1)
            raise OptionError(
                f"A job may be sent at most {limits.FILES:,} files, and {entry} has {count:,}. "
                f"Mount it with --data, pack it into an archive, or give --exclude {entry}."
            )
        self._check_value_files()

    def largest(self) -> tuple[str, int]:
        """Find the file or folder that holds the most of what was found by name, and its size."""
        by_entry = Counter({"": 0})
        asked_for = self.included | set(map(str, self.value_files))
        for name, (_, size, _, _) in self.stamps.items():
            by_entry[_entry_of(name)] += 0 if self.files[name] in asked_for else size
        return by_entry.most_common(1)[0]

    def _check_value_files(self) -> None:
        unasked = [path for path in self.value_files if str(path) not in self.included]
        sizes = {path: path.stat().st_size for path in unasked if not path.is_relative_to(self.root)}
        if sum(sizes.values()) > MOST_BYTES:
            largest = max(sizes, key=sizes.__getitem__)
            variable = self.value_files[largest].variable
            beside = [path for path in sizes if path.parent == largest.parent]
            named = largest.parent if beside[1:] else largest
            raise OptionError(
                f"The job's inputs stand on {naturalsize(sum(sizes.values()))} of files, and at most "
                f'{naturalsize(MOST_BYTES)} are sent unasked. "{variable}" stands on {largest} '
                f"({naturalsize(sizes[largest])}). Mount its folder with --data SOURCE:{largest.parent}, where SOURCE "
                f"is that folder or a volume with its files; or send it with --include {named}."
            )

    def paths(self) -> list[str]:
        """List the paths here of all that is sent. Those of the folders end in a separator."""
        folders = (os.path.join(each, "") for each in self.folders)
        return [*self.files.values(), *map(str, self.modules), *map(str, self.value_files), *folders]

    def write(self, archive: Path) -> int:
        """Write the archive and return its size, or 0 if there is nothing to put in one."""
        members = {self.name_of(path): path for path in sorted(self.folders)}
        members |= {name: Path(path) for name, path in self.files.items()}
        members |= {name: path for path, name in self.modules.items()}
        members |= {each.name: path for path, each in self.value_files.items()}
        members, links = self._with_links(members)
        if not (members or links or self.fetched):
            return 0
        if left_out := archives.write(archive, (members | self.fetched).items(), links):
            raise OptionError(f"{left_out[0]} cannot be read, or its name is not UTF-8. Mend that, or give --exclude.")
        return archive.stat().st_size

    def _with_links(self, members: dict[str, Path]) -> tuple[dict[str, Path], dict[str, str]]:
        """Put the links that stay inside the root, and what they lead to, in place of the files behind them."""
        files, links, target_of = {}, {}, cache(partial(project.target_in_root, root=self.root))
        for name, path in members.items():
            if name != self.name_of(path):
                files[name] = path
                continue
            end = path
            for _ in range(_MOST_LINKS):
                link = next((each for each in (*reversed(end.parents), end) if target_of(each)), None)
                if not link or not (target := target_of(link)):
                    break
                links[self.name_of(link)], end = os.readlink(link), target / end.relative_to(link)
            if end.exists():
                files[self.name_of(end)] = end
        return files, links


def _entry_of(name: str) -> str:
    """Name the file or folder that holds it, beside the notebook or beside a folder above that."""
    parts = name.split("/")
    return "/".join(parts[: parts.count(os.pardir) + 1])


def _stamp_of(path: str) -> Stamp | None:
    try:
        facts = os.stat(path)
    except OSError:
        return None
    return (facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns) if S_ISREG(facts.st_mode) else None


def _is_settled(stamp: Stamp, now_ns: int) -> bool:
    changed_ns = stamp[2 if os.name == "nt" else 3]
    return now_ns - changed_ns > (50_000_000 if changed_ns % 10**9 else 2 * 10**9)


class FileSearch:
    """Finds what a payload, or a shell command, imports or names; and what those modules do in turn."""

    def __init__(self, payload: Payload | None, command: str | None, spec: JobSpec) -> None:
        self._payload, self._spec, self.here = payload, spec, Path.cwd()
        self.mentions: Mentions = mentions.of_job(payload, command)
        self._includes = [Path(os.path.abspath(os.path.expanduser(text))) for text in spec.include]
        self._scripts = [
            path for word in self.mentions.scripts if (path := Path(os.path.abspath(word))) and os.path.isfile(path)
        ]
        self._modules: dict[Path, Modules] = {}

    def _find_modules(self, root: Path) -> Modules:
        if root not in self._modules:
            said, scripts = self.mentions, [path for path in self._scripts if path.is_relative_to(root)]
            self._modules[root] = find_modules(root, said.imports, scripts, also_in=said.paths.import_folders)
        return self._modules[root]

    def root(self) -> Path:
        """Take `--root`, else the nearest marked folder, else the one that the job's relative paths reach."""
        if self._spec.root:
            return project.given_root(self._spec.root)
        if marked := project.marked_root(self.here):
            return marked
        reach = self.mentions.upward | set(filter(project.leads_up, self._spec.include))
        if self._payload:
            reach |= mentions.made_absolute(self._payload, self.mentions.slashed)
        root = project.reached_root([*reach, *self._find_modules(self.here).folders_above], self.here)
        modules = self._find_modules(root)
        return project.reached_root([str(root), *filter(project.leads_up, modules.paths.whole)], self.here)

    def within(self, root: Path, covered: Sequence[str] = (), mounted: Iterable[Path] = ()) -> SentFiles:
        """`covered` are the names that mounts take the place of. `mounted` are the value files that mounts provide."""
        found, said, modules = SentFiles(self.here, root), self.mentions, self._find_modules(root)
        found.imports, found.import_folders = modules.installed, modules.folders
        found.value_files = self._value_files(found, set(mounted))
        found.included = {path for each in self._includes for path in self._included(each, found)}

        unsent = self._spec.unsent

        def is_covered(name: str) -> bool:
            return bool(covered) and archives.is_mounted(PurePosixPath(name), covered)

        def travels(name: str) -> bool:
            return not (unsent and archives.is_excluded(name, unsent)) and not is_covered(name)

        upward = said.upward | set(filter(project.leads_up, modules.paths.whole))
        inside = {text for text in upward if Path(os.path.abspath(text)).is_relative_to(root)}
        found.outside = {
            text
            for text in said.upward - inside
            if not project.is_above(text, self.here) and not is_covered(os.path.normpath(text))
        }
        found.modules = {path: name for path, name in modules.sources.items() if travels(name)}
        named = set(_named(self._texts(modules), found)) | found.included
        under_root, here = os.path.join(root, ""), os.path.join(self.here, "")
        named = {path for path in named - set(map(str, found.modules)) if path.startswith(under_root)}
        for path in sorted(named):
            name = path[len(here) :].replace(os.sep, "/") if path.startswith(here) else found.name_of(Path(path))
            if travels(name):
                found.files[name] = path
        found.folders = {path for path in found.folders if not is_covered(found.name_of(path))}
        found.looks_up = bool(inside) or not all(path.startswith(here) for path in (*named, *map(str, found.folders)))
        return found

    def _texts(self, modules: Modules) -> set[str]:
        """Return the texts that may name a file. A folder above the notebook's is not sent, but is searched."""
        said = self.mentions
        paths, endings = said.paths.whole | modules.paths.whole, said.paths.endings | modules.paths.endings
        texts = said.texts | modules.texts | {text for text in paths if os.path.isabs(text) or project.leads_up(text)}

        texts.update(filter(data_texts.is_specific, said.data))

        def above(candidates: set[str]) -> list[str]:
            return [each for each in candidates if project.is_above(each, self.here)]

        texts |= {os.path.join(folder, name) for folder in above(paths | said.held_folders) for name in endings}
        return texts | {os.path.join(folder, name) for folder in above(said.paths.whole) for name in said.paths.whole}

    def _value_files(self, found: SentFiles, mounted: set[Path]) -> dict[Path, ValueFile]:
        files: dict[Path, ValueFile] = {}
        for variable, paths in self._payload.packer.files_by_part.items() if self._payload else ():
            for text, is_writable in paths.items():
                if (path := Path(text)) in mounted:
                    continue
                if path.is_dir() and not path.is_relative_to(found.root):
                    raise TrainerError(
                        f'"{variable}" stands on the folder {path}, which is outside the project\'s, {found.root}. '
                        f"Move it into the project, or mount it with --data SOURCE:{path}."
                    )
                if path.is_file():
                    name = found.name_of(path) if path.is_relative_to(found.root) else archives.name_apart(text)
                    files.setdefault(path, ValueFile(variable, name, is_writable)).is_writable |= is_writable
        return files

    def _included(self, path: Path, found: SentFiles) -> list[str]:
        stood_on = [str(each) for each in found.value_files if each.is_relative_to(path)]
        if path.is_relative_to(found.root):
            return [*_with_log(path), *stood_on]
        if stood_on:
            return stood_on
        wider = project.root_for(str(path), self.here)
        advice = f"Give --root {os.path.relpath(wider)}, link" if wider and not self._spec.working_dir else "Link"
        raise OptionError(
            f"--include {path} is not under the project's folder, {found.root}. "
            f"{advice} to it from the notebook's folder, or use --data."
        )


def _with_log(path: Path) -> list[str]:
    """List what is at that path, with the write-ahead log that SQLite may keep beside it."""
    return [*entries_in(path), *filter(os.path.isfile, [f"{path}-wal"])]


def _foreign_to(listing: str) -> re.Pattern[str]:
    """Matches most patterns that need a character which no name has, and is quicker than taking them apart."""
    known, ignoring_case = re.escape("".join(set(listing) - {"["})) + "*?", re.IGNORECASE if os.name == "nt" else 0
    return re.compile(rf"(?:[{known}]|\[[^\]!][^\]]*\])*[^{known}\[]", ignoring_case)


def _named(texts: Iterable[str], found: SentFiles) -> Iterator[str]:
    """Return the files that these texts name: by path, by folder or by pattern."""
    levels = [each for each in (found.here, *found.here.parents) if each.is_relative_to(found.root)]
    entries = {os.path.join(each, ""): set(os.listdir(each)) if os.access(each, os.R_OK) else set() for each in levels}
    here = os.path.join(found.here, "")
    listings = {level: os.path.normcase("/".join(names)) for level, names in entries.items()}

    def may_match(pattern: str, level: str) -> bool:
        """Compiling a pattern takes long, and a data set may have millions of texts that look like one."""
        return all(map(listings[level].__contains__, _WILDCARD.split(os.path.normcase(pattern))))

    names, is_foreign = entries[here], _foreign_to(listings[here]).match
    for text in texts:
        is_path = "/" in text or os.sep in text or text in names
        if not is_path and (is_foreign(text) or not may_match(text, here)):
            continue
        absolute = os.path.normpath(os.path.join(here, os.path.expanduser(text) if text[:2] == "~/" else text))
        if not (level := next(filter(absolute.startswith, entries), None)):
            continue
        relative = absolute.removeprefix(level)
        first = relative.partition(os.sep)[0]
        is_pattern = has_magic(relative) and len(relative) < 200 and any(map(str.isalnum, relative))
        if first not in entries[level] and not (
            is_pattern and may_match(first, level) and fnmatch.filter(entries[level], first)
        ):
            continue
        with suppress(OSError, ValueError):  # Not every text can be a path.
            matches = glob(relative, root_dir=level, recursive=True) if is_pattern else []
            for match in (relative, *matches):
                if (path := Path(level, match)) not in levels and all(map(is_visible, Path(match).parts)):
                    on_the_way = (each for each in (path, *path.parents) if found.root in each.parents)
                    found.folders.update(each for each in on_the_way if each not in levels and each.is_dir())
                    yield from _with_log(path)
