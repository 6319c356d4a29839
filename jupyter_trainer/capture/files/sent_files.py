"""The files that a remote job takes along. They are named from the notebook's folder, as in `../data/a.csv`."""

import os
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

from humanize import naturalsize

from ...errors import OptionError
from ...runtime import limits
from ...runtime.folder import packing
from ...runtime.folder.packing import Source
from . import project
from .known_packs import Settled, packer_for
from .modules import name_in_job

MOST_BYTES = 100_000_000
"""The most that is sent unasked of the files outside the project that values stand on. `--include` sends any size."""
_MOST_LINKS = 40
"""The most links to follow on the way to one file, as in Linux."""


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
    included: list[Path] = field(default_factory=list)
    """What `--include` names."""
    outside: set[str] = field(default_factory=set)
    """The relative paths that the job names, and that lead out of the root."""
    looks_up: bool = False
    """Whether the job names a path in the root that is not under the notebook's folder."""
    _settled: Settled = field(default_factory=Settled)
    _links: set[str] = field(default_factory=set)

    def name_of(self, path: Path) -> str:
        return name_in_job(path, self.here)

    @cached_property
    def sources(self) -> dict[str, Source]:
        """Describes each of `files`, before any is read. A link that leads to no file is left out."""
        found = {}
        for name, path in self.files.items():
            file = packing.source(name, path, follows=False)
            if stat.S_ISLNK(file.mode):
                self._links.add(name)
                file = packing.source(name, path)
            if stat.S_ISREG(file.mode):
                found[name] = file
        return found

    @cached_property
    def size(self) -> int:
        return sum(each.size for each in self.sources.values())

    def leave_out(self, held: Mapping[str, Source]) -> dict[str, Source]:
        """Drop the files that a session has `held` as they are now. Returns what it holds once it has the others."""
        sources = self.sources
        new = {name: file for name, file in sources.items() if held.get(name) != file}
        self.files = {name: path for name, path in self.files.items() if name in new or name not in sources}
        settled = {name: file for name, file in new.items() if file in self._settled}
        return {name: file for name, file in held.items() if name not in new} | settled

    def check_count(self) -> None:
        if len(self.files) + len(self.fetched) > limits.FILES:
            ((entry, _),) = Counter([*map(_entry_of, self.files), *["code"] * len(self.fetched)]).most_common(1)
            raise _too_much(f"{limits.FILES:,} files", entry)

    def check_size(self) -> None:
        self.check_count()
        if self.size > limits.FILES_BYTES:
            raise _too_much(f"{naturalsize(limits.FILES_BYTES)} of files", _largest(self.sources.values())[0])
        self._check_value_files()

    def largest_unasked(self, above: int) -> tuple[str, int] | None:
        """Find the file or folder that holds the most of what was found by name, and its size, if it is that large."""
        if self.size <= above:
            return None
        asked_for = tuple(os.path.join(each, "") for each in (*self.included, *self.value_files))
        entry, size = _largest(each for each in self.sources.values() if not (each.path + os.sep).startswith(asked_for))
        return (entry, size) if size > above else None

    def _check_value_files(self) -> None:
        unasked = [path for path in self.value_files if not any(map(path.is_relative_to, self.included))]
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

    def write(
        self, archive: Path, chunks: Path, progress: Callable[[int, int], None] = lambda done, total: None
    ) -> int:
        """Write the archive, unless there is nothing to put in one. Returns the size of its files."""
        files, links = self._with_links()
        files |= {name: packing.source(name, path) for name, path in self.fetched.items()}
        if not (files or links):
            return 0
        done, total = 0, sum(each.size for each in files.values())

        def count(size: int) -> None:
            nonlocal done
            progress(done := done + size, total)

        with packer_for(self.root, chunks, self._settled, count) as packer:
            left_out = packing.write(archive, list(files.values()), packer, links=links)
        if left_out:
            raise OptionError(f"{left_out[0]} cannot be read, or its name is not UTF-8. Mend that, or give --exclude.")
        return total

    def _with_links(self) -> tuple[dict[str, Source], dict[str, str]]:
        """Put the links that stay inside the root, and what they lead to, in place of the files behind them."""

        @cache
        def target_of(link: Path) -> Path | None:
            return project.target_in_root(link, self.root)

        def first_link(path: Path) -> Path | None:
            return next(filter(target_of, (*reversed(path.parents), path)), None)

        is_behind_a_link = cache(lambda folder: bool(first_link(Path(folder))))
        files, links, others = {}, {}, {self.name_of(path): path for path in self.folders}
        for name, text in self.files.items():
            file = self.sources.get(name)
            if file and name not in self._links and not is_behind_a_link(text.rpartition(os.sep)[0]):
                files[name] = file
            else:
                others[name] = Path(text)
        others |= {name: path for path, name in self.modules.items()}
        others |= {each.name: path for path, each in self.value_files.items()}
        for name, path in others.items():
            if name != self.name_of(path):
                files[name] = packing.source(name, path)
                continue
            end = path
            for _ in range(_MOST_LINKS):
                if not (link := first_link(end)) or not (target := target_of(link)):
                    break
                links[self.name_of(link)], end = os.readlink(link), target / end.relative_to(link)
            if end.exists():
                files[self.name_of(end)] = packing.source(self.name_of(end), end)
        return files, links


def _entry_of(name: str) -> str:
    """Name the file or folder that holds it, beside the notebook or beside a folder above that."""
    parts = name.split("/")
    return "/".join(parts[: parts.count(os.pardir) + 1])


def _largest(files: Iterable[Source]) -> tuple[str, int]:
    by_entry = Counter({"": 0})
    for each in files:
        by_entry[_entry_of(each.name)] += each.size
    return by_entry.most_common(1)[0]


def _too_much(limit: str, entry: str) -> OptionError:
    return OptionError(
        f"A job may be sent at most {limit}, and this one names more, most of it in {entry}. "
        f"Put that where the job runs and mount it with --data, or give --exclude {entry}."
    )
