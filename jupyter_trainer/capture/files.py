"""The modules and files beside the notebook that a job uses."""

import ast
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from glob import glob, has_magic
from pathlib import Path, PurePath

from humanize import naturalsize

from ..errors import OptionError
from ..runtime import archives
from ..runtime.variables.references import Walker
from .payload import Payload

MOST_BYTES = 100_000_000
"""For the files that are found by name. `--include` has no limit."""
_LONGEST_PATH = 1024


@dataclass
class Luggage:
    """Paths under `root`."""

    root: Path
    modules: list[Path] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    folders: set[Path] = field(default_factory=set)
    """Made in the job even if nothing in them is sent, as the cell may write there."""
    imports: set[str] = field(default_factory=set)
    """The top-level modules that are needed and do not lie under `root`."""
    included: set[Path] = field(default_factory=set)

    def check_size(self) -> None:
        by_entry: dict[str, int] = {}
        for path in set(self.files) - self.included:
            entry = path.relative_to(self.root).parts[0]
            by_entry[entry] = by_entry.get(entry, 0) + path.stat().st_size
        if sum(by_entry.values()) > MOST_BYTES:
            largest = sorted(by_entry, key=by_entry.__getitem__, reverse=True)[:3]
            listed = ", ".join(f"{entry} ({naturalsize(by_entry[entry])})" for entry in largest)
            raise OptionError(
                f"The job names more than {naturalsize(MOST_BYTES)} of files beside the notebook: {listed}. "
                f"Send them with --include {largest[0]}, leave them with --exclude {largest[0]}, "
                "or mount them with --data."
            )

    def write(self, archive: Path) -> int:
        """Returns the size of the archive, if there is anything to put in one."""
        paths = [*sorted(self.folders), *self.modules, *self.files]
        if not paths:
            return 0
        archives.write(archive, [(path.relative_to(self.root).as_posix(), path) for path in paths])
        return archive.stat().st_size


def luggage(
    payload: Payload | None, words: Iterable[str], include: Iterable[str], exclude: Iterable[str]
) -> Luggage:
    """What the payload, or the `words` of a command, import or name; and what those modules do in turn."""
    found = Luggage(Path.cwd())
    root, texts, wanted = found.root, set(words), set[str]()
    if payload:
        texts |= payload.needs.literals | set(_texts_in_inputs(payload))
        wanted = {name.partition(".")[0] for name in payload.packer.modules | payload.needs.imports}
    places = list(
        dict.fromkeys(p for entry in [*sys.path, "."] if _is_users(p := Path(entry).absolute(), root))
    )
    scripts = [] if payload else [path for path in _named(texts, found) if path.suffix == ".py"]
    places += [script.parent for script in scripts]
    modules, looked_up = dict.fromkeys(scripts), set[str]()
    pending = list(scripts)
    while pending or wanted - looked_up:
        for name in sorted(wanted - looked_up):
            looked_up.add(name)
            sources = _sources(name, places)
            pending += [path for path in sources if path not in modules]
            modules |= dict.fromkeys(sources)
            found.imports |= set() if sources else {name}
        while pending:
            _read_module(pending.pop(), wanted, texts)
    found.included = {path for each in include for path in _included(each, root)}
    patterns = list(exclude)

    def is_kept(path: Path) -> bool:
        return path in found.included or not archives.is_excluded(path.relative_to(root).as_posix(), patterns)

    found.modules = list(filter(is_kept, modules))
    found.files = sorted(filter(is_kept, (set(_named(texts, found)) | found.included) - modules.keys()))
    return found


def _texts_in_inputs(payload: Payload) -> Iterator[str]:
    walker = Walker(payload.namespace, into_classes=True)
    for obj, _ in walker.walk(list(payload.values.values())):
        if isinstance(obj, PurePath):
            yield str(obj)
        else:
            yield from (
                child for child in walker.children(obj) if type(child) is str and len(child) < _LONGEST_PATH
            )


def _is_users(path: Path, root: Path) -> bool:
    """Under `root`, but not hidden and not part of an environment that lies there."""
    if not path.is_relative_to(root) or (
        path.is_relative_to(sys.prefix) and not root.is_relative_to(sys.prefix)
    ):
        return False
    return not any(
        part.startswith(".") or part in ("site-packages", "__pycache__")
        for part in path.relative_to(root).parts
    )


def _sources(name: str, places: list[Path]) -> list[Path]:
    if not name.isidentifier() or name in sys.stdlib_module_names or name in ("jupyter_trainer", "__main__"):
        return []
    origin = getattr(sys.modules.get(name), "__file__", None)
    for place in places:
        if origin and not Path(origin).is_relative_to(place / name) and Path(origin).parent != place:
            continue
        if (place / f"{name}.py").is_file():
            return [place / f"{name}.py"]
        if package := [path for path in _files_in(place / name) if path.suffix == ".py"]:
            return package
    return []


def _read_module(path: Path, imports: set[str], texts: set[str]) -> None:
    with suppress(SyntaxError, ValueError):  # The job will say so, if it imports the file.
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imports.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                imports.add(node.module.partition(".")[0])
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and len(node.value) < 200:
                # A module may find its data from `__file__`.
                texts.update(
                    (node.value, os.path.join(path.parent, node.value))
                    if "." in node.value[1:]
                    else [node.value]
                )


def _named(texts: Iterable[str], found: Luggage) -> Iterator[Path]:
    """The files that these texts name: by path, by folder or by pattern."""
    root = found.root
    entries, prefix = set(os.listdir(root)), os.path.join(root, "")
    for text in texts:
        relative = os.path.normpath(text).removeprefix(prefix)
        first = relative.partition(os.sep)[0]
        is_pattern = (
            has_magic(relative)
            and " " not in relative
            and "." in relative[1:]
            and any(map(str.isalnum, relative))
        )
        if first not in entries and not (is_pattern and has_magic(first)):
            continue
        with suppress(OSError, ValueError):  # Not every text can be a path.
            for path in (
                root / match for match in [relative, *(glob(relative, recursive=True) if is_pattern else ())]
            ):
                if _is_users(path, root):
                    found.folders.update(
                        each for each in (path, *path.parents) if root in each.parents and each.is_dir()
                    )
                    yield from _files_in(path)


def _included(text: str, root: Path) -> list[Path]:
    path = Path(os.path.abspath(os.path.expanduser(text)))
    if not path.is_relative_to(root):
        raise OptionError(
            f"--include {text} is not under the notebook's folder. Link to it from there, or use --data."
        )
    return _files_in(path)


def _files_in(path: Path) -> list[Path]:
    """A file itself, or the files of a folder that are not hidden."""
    if path.is_file():
        return [path]
    found = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    return sorted(each for each in found if each.is_file() and _is_users(each, path))
