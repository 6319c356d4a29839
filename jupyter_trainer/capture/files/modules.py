"""Finds the user's own modules: those that a job imports and that no package has installed."""

import ast
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from ...runtime.folder.listings import is_secret
from ...runtime.folder.plan import OUTSIDE_MODULES
from ..environment import installed
from . import data_texts
from .path_expressions import NamedPaths, named_in

MOST_FILES = 300
"""The most files of the user's own to read where only a job's settings or its preloads depend on them."""
_NEVER_SENT = {*sys.stdlib_module_names, "__main__", "jupyter_trainer"}
_INSTALLED = {"site-packages", "dist-packages"}
NEVER_LISTED = {".git", "__pycache__", "node_modules", *_INSTALLED}
"""A job sees none of these folders, nor any environment."""
_NOT_WITH_THEIR_FOLDER = {*NEVER_LISTED, ".ipynb_checkpoints"}
_DATA_FILE_BYTES = 1_000_000
"""A package takes along its data files of up to this size, unless they are many."""


@dataclass
class Modules:
    sources: dict[Path, str] = field(default_factory=dict)
    """Each file, with its path in the job's working folder."""
    installed: set[str] = field(default_factory=set)
    """The other top-level modules that are needed."""
    texts: set[str] = field(default_factory=set)
    """The strings in those files, which may name data."""
    paths: NamedPaths = field(default_factory=NamedPaths)
    """What those of them that are in the root use as paths."""
    folders: list[str] = field(default_factory=list)
    """The folders in the job from which the modules are imported."""
    folders_above: set[str] = field(default_factory=set)
    """The folders that they are imported from and that show how far up the project goes."""


def find_modules(
    root: Path, imports: Iterable[str], scripts: list[Path], most_files: float = math.inf, also_in: Iterable[str] = ()
) -> Modules:
    """Follow `imports`, and those of the `scripts`, through the user's files. It gives up past `most_files`.

    `also_in` are the folders that the job itself adds to `sys.path`.
    """
    here = Path.cwd()
    entries: list[str | Path] = [*(script.parent for script in scripts), *sys.path, here, *sorted(also_in)]
    places = [Path(os.path.abspath(entry)) for entry in entries]
    places = [place for place in dict.fromkeys(places) if _INSTALLED.isdisjoint(place.parts)]
    relative = {Path(os.path.abspath(entry)) for entry in entries if not os.path.isabs(entry)}
    found = Modules({script: name_in_job(script, here) for script in scripts})
    wanted, unread, looked_up = {name.partition(".")[0] for name in imports}, list(scripts), set(_NEVER_SENT)
    while (unread or wanted - looked_up) and len(found.sources) <= most_files:
        while unread:
            path = unread.pop()
            named, texts, paths = _read(path, path.stat().st_ctime_ns, here)
            wanted |= named
            found.texts |= texts
            if path.is_relative_to(root):
                found.paths.update(paths)
                places += [Path(os.path.abspath(entry)) for entry in sorted(paths.import_folders)]
        for name in sorted(wanted - looked_up):
            looked_up.add(name)
            place, files = _sources(name, places)
            if not files:
                found.installed.add(name)
                continue
            unread += [path for path in files if path not in found.sources and path.suffix == ".py"]
            home = Path(name_in_job(place, here) if place.is_relative_to(root) else OUTSIDE_MODULES)
            found.sources |= {path: _name_under(home, path, place, here) for path in files}
            found.folders.append(home.as_posix())
            if about := _metadata_of(files[0]):
                found.sources |= about
                found.folders.append(OUTSIDE_MODULES)
            if place in relative or (place.parent if place.name == "src" else place) in here.parents:
                found.folders_above.add(str(place))
    return found


def _metadata_of(module: Path) -> dict[Path, str]:
    """Find what `importlib.metadata` tells of a module that is installed as editable, with its names in the job."""
    homes = {each.folder: home for each in installed.by_name().values() if (home := each.editable_folder)}
    folders = (folder for folder, home in homes.items() if module.is_relative_to(home))
    paths = (folder / name for folder in folders for name in ("METADATA", "entry_points.txt"))
    return {path: f"{OUTSIDE_MODULES}/{path.parent.name}/{path.name}" for path in paths if path.exists()}


def name_in_job(path: Path, here: Path) -> str:
    """Spell a path from the notebook's folder, which the job's working folder stands for."""
    return os.path.relpath(path, here).replace(os.sep, "/") if path.drive == here.drive else path.as_posix()


def _name_under(home: Path, path: Path, place: Path, here: Path) -> str:
    return (home / path.relative_to(place)).as_posix() if home.name == OUTSIDE_MODULES else name_in_job(path, here)


def _sources(name: str, places: list[Path]) -> tuple[Path, list[Path]]:
    """Return the folder that a module is imported from, and its files."""
    if origin := getattr(sys.modules.get(name), "__file__", None):
        # An editable install need not be on `sys.path`.
        path = Path(os.path.abspath(origin))
        places = [path.parents[path.stem == "__init__"]] if _INSTALLED.isdisjoint(path.parts) else []
    for place in places if name.isidentifier() else ():
        if (place / f"{name}.py").is_file():
            return place, [place / f"{name}.py"]
        everything = files_in(place / name) if (place / name).is_dir() else []
        if package := [path for path in everything if path.suffix == ".py"]:
            data = [path for path in everything if path.suffix != ".py" and path.stat().st_size <= _DATA_FILE_BYTES]
            is_light = sum(path.stat().st_size for path in data) <= 10 * _DATA_FILE_BYTES
            return place, package + (data if is_light and place / name / "__init__.py" in package else [])
    return Path(), []


@lru_cache(4096)
def _read(path: Path, changed_at: int, here: Path) -> tuple[set[str], set[str], NamedPaths]:
    """Return the modules that a file imports, its strings, and the paths that it puts together."""
    imports, texts, paths = set[str](), set[str](), NamedPaths()
    with suppress(SyntaxError, ValueError):  # The job will say so, if it imports the file.
        tree = ast.parse(path.read_bytes())
        paths = named_in(tree, {}, str(path))
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                imports.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                imports.add(node.module.partition(".")[0])
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and len(node.value) < 200:
                texts.add(node.value)
                if "." in node.value[1:]:
                    texts.add(os.path.join(path.parent, node.value))  # It may be found from `__file__`.
        data = data_texts.in_code([tree])
        paths.whole -= data
        texts -= {text for text in data if not data_texts.is_specific(text)}
    return imports, texts, paths


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__pycache__" and name not in _INSTALLED


def is_environment(folder: str) -> bool:
    return any(os.path.exists(os.path.join(folder, mark)) for mark in ("pyvenv.cfg", "conda-meta"))


def files_in(path: Path) -> list[Path]:
    """List a file itself, or the files of a folder, but for the usual secrets, environments and the like."""
    return sorted(map(Path, filter(os.path.isfile, entries_in(path))))


def entries_in(path: Path, enters: Callable[[str], bool] = lambda folder: True) -> Iterator[str]:
    """List the same, with the links that lead to a folder or to nothing. There may be a million, so they are texts."""
    if path.is_file() or path.is_symlink():
        yield str(path)
    pending = [str(path)]
    for folder in pending:
        # A link may lead back to a folder that is being walked.
        with suppress(OSError):  # It is no folder, or cannot be read.
            is_loop = os.path.islink(folder) and any(map(Path(folder).samefile, Path(folder).parents))
            if is_loop or is_environment(folder) or not enters(folder):
                continue
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.name in _NOT_WITH_THEIR_FOLDER or is_secret(entry.name):
                        continue
                    if (is_link := entry.is_symlink()) or entry.is_file():
                        yield entry.path
                    if os.path.isdir(entry) if is_link else entry.is_dir():
                        pending.append(entry.path)
