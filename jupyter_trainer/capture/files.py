"""The modules and files beside the notebook that a cell uses."""

import ast
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from glob import glob, has_magic
from pathlib import Path

from .payload import Payload


def local_modules(payload: Payload, root: Path) -> list[Path]:
    """The source files under `root` that the cell or its inputs import, directly or through each other."""
    places = [place for entry in sys.path if _is_users(place := Path(entry).absolute(), root)]
    pending = sorted({name.partition(".")[0] for name in payload.packer.modules | payload.needs.imports})
    found: dict[Path, None] = {}
    for name in pending:
        for path in _sources(name, places):
            if path not in found:
                found[path] = None
                pending += [imported for imported in _imports(path) if imported not in pending]
    return list(found)


def _is_users(path: Path, root: Path) -> bool:
    """Under `root`, but not hidden and not part of an environment that lies there."""
    if not path.is_relative_to(root):
        return False
    return not any(
        part.startswith(".") or part in ("site-packages", "__pycache__")
        for part in path.relative_to(root).parts
    )


def _sources(name: str, places: list[Path]) -> list[Path]:
    for place in places if name.isidentifier() and name != "jupyter_trainer" else ():
        if (place / f"{name}.py").is_file():
            return [place / f"{name}.py"]
        if package := [path for path in sorted((place / name).rglob("*.py")) if _is_users(path, place)]:
            return package
    return []


def _imports(path: Path) -> Iterator[str]:
    with suppress(SyntaxError, ValueError):  # The job will say so, if it imports the file.
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]


def named_files(texts: Iterable[str], root: Path) -> list[Path]:
    """The files under `root` that these texts name: by path, by folder or by pattern. Never hidden ones."""
    found: dict[Path, None] = {}
    for text in texts:
        with suppress(OSError, ValueError):  # Not every text can be a path.
            is_pattern = has_magic(text) and ("/" in text or "." in text) and any(map(str.isalnum, text))
            for match in glob(text, root_dir=root, recursive=True) if is_pattern else [text]:
                path = Path(os.path.normpath(root / match))
                if path != root and _is_users(path, root):
                    found |= dict.fromkeys(files_in(path))
    return sorted(found)


def files_in(path: Path) -> list[Path]:
    """A file itself, or the files of a folder that are not hidden."""
    if path.is_file():
        return [path]
    return [each for each in sorted(path.rglob("*")) if each.is_file() and _is_users(each, path)]
