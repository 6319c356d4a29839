"""Finds the files that a remote job is sent ahead: those that its code or its inputs name."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from glob import glob, has_magic
from itertools import chain, islice
from pathlib import Path, PurePosixPath

from ...errors import OptionError, TrainerError
from ...options.requirements import requirements_text
from ...options.spec import JobSpec
from ...runtime import limits
from ...runtime.folder import archives, databases
from ...runtime.worker import package_sources
from ..inputs.payload import Payload
from . import data_texts, mentions, project
from .mentions import Mentions
from .modules import Modules, entries_in, find_modules, is_visible
from .sent_files import SentFiles, ValueFile

_MOST_PATTERNS = 1000
"""More than this in a job's values are names of files that happen to have brackets."""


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
        found.included = self._includes
        included = [path for path in self._includes if self._is_in_root(path, found)]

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
        _take_files(found, {*self._named(modules, found), *included}, travels if unsent or covered else None)
        found.folders = {path for path in found.folders if not is_covered(found.name_of(path))}
        found.looks_up |= bool(inside) or not all(path.is_relative_to(self.here) for path in found.folders)
        return found

    def _named(self, modules: Modules, found: SentFiles) -> Iterator[Path]:
        """Yield the paths in the root that the job names. A text that is data is never taken for a pattern."""
        said, paths = self.mentions, self.mentions.paths.whole | modules.paths.whole
        texts = said.texts | modules.texts | {text for text in paths if os.path.isabs(text) or project.leads_up(text)}
        if package_sources.names_files(requirements := requirements_text(self._spec)):
            texts |= {word for word in requirements.split() if package_sources.names_files(word)}
        patterns = set(filter(has_magic, texts | paths))
        if len(patterns) > _MOST_PATTERNS:
            patterns &= said.literals | paths
        return _in_root(chain(texts | patterns, filter(data_texts.is_specific, said.data)), patterns, found)

    def _value_files(self, found: SentFiles, mounted: set[Path]) -> dict[Path, ValueFile]:
        files: dict[Path, ValueFile] = {}
        for variable, paths in self._payload.packer.files_by_part.items() if self._payload else ():
            for text, is_writable in paths.items():
                if (path := Path(text)) in mounted:
                    continue
                if path.is_dir() and not path.is_relative_to(found.root):
                    raise TrainerError(
                        f'"{variable}" stands on the folder {path}, which is outside the project\'s, {found.root}. '
                        f"Move it into the project, give a --root that holds it, or mount it with --data SOURCE:{path}."
                    )
                if path.is_file():
                    name = found.name_of(path) if path.is_relative_to(found.root) else archives.name_apart(text)
                    files.setdefault(path, ValueFile(variable, name, is_writable)).is_writable |= is_writable
        return files

    def _is_in_root(self, path: Path, found: SentFiles) -> bool:
        """Check a path of `--include`. One that is outside the root may only name files that inputs stand on."""
        if path.is_relative_to(found.root):
            return True
        if any(each.is_relative_to(path) for each in found.value_files):
            return False
        wider = project.root_for(str(path), self.here)
        advice = f"Give --root {os.path.relpath(wider)}, link" if wider and not self._spec.working_dir else "Link"
        raise OptionError(
            f"--include {path} is not under the project's folder, {found.root}. "
            f"{advice} to it from the notebook's folder, or use --data."
        )


def _take_files(found: SentFiles, named: set[Path], travels: Callable[[str], bool] | None) -> None:
    """Add the files at and under those paths. This stops as soon as they are too many."""
    here, modules = os.path.join(found.here, ""), set(map(str, found.modules))

    def name_of(path: str) -> str:
        return path[len(here) :].replace(os.sep, "/") if path.startswith(here) else found.name_of(Path(path))

    def is_wanted(path: str) -> bool:
        return not travels or travels(name_of(path))

    for top in sorted(named):
        # SQLite may keep part of a database in a log beside it.
        paths = chain(entries_in(top, is_wanted), filter(os.path.isfile, [f"{top}{databases.LOG}"]))
        wanted = islice(filter(is_wanted, paths) if travels else paths, limits.FILES + 1)
        found.files |= {name_of(path): path for path in wanted if path not in modules}
        found.looks_up |= not top.is_relative_to(found.here) and str(top) not in modules and os.path.lexists(top)
        found.check_count()


def _in_root(texts: Iterable[str], patterns: set[str], found: SentFiles) -> Iterator[Path]:
    """Yield what the texts name. There may be millions, so the disk is asked only about one that begins well."""
    levels = [each for each in (found.here, *found.here.parents) if each.is_relative_to(found.root)]
    entries = {os.path.join(each, ""): set(os.listdir(each)) if os.access(each, os.R_OK) else set() for each in levels}
    here = os.path.join(found.here, "")
    for text in texts:
        if not ("/" in text or os.sep in text or text in entries[here] or text in patterns):
            continue
        absolute = os.path.normpath(os.path.join(here, os.path.expanduser(text) if text[:2] == "~/" else text))
        if not (level := next(filter(absolute.startswith, entries), None)):
            continue
        relative = absolute.removeprefix(level)
        is_pattern = text in patterns and len(relative) < 200 and any(map(str.isalnum, relative))
        if not is_pattern and relative.partition(os.sep)[0] not in entries[level]:
            continue
        with suppress(OSError, ValueError):  # Not every text can be a path.
            for match in (relative, *(glob(relative, root_dir=level, recursive=True) if is_pattern else ())):
                if (path := Path(level, match)) not in levels and all(map(is_visible, Path(match).parts)):
                    on_the_way = (each for each in (path, *path.parents) if found.root in each.parents)
                    found.folders.update(each for each in on_the_way if each not in levels and each.is_dir())
                    yield path
