"""Collects the source of a job's functions and modules, which `diff` reads without unpickling anything."""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path, PurePosixPath
from types import FunctionType

from ...runtime.variables import names, own_modules
from ..files.modules import MOST_FILES, find_modules

_MOST_MODULES, _LARGEST_MODULE_BYTES = 50, 200_000


def function_sources(definitions: Iterable[object], cells: Mapping[str, str]) -> dict[str, str]:
    """Return the text of each function of the notebook, out of the cell that has defined it."""
    sources = {}
    for function in (each for each in definitions if type(each) is FunctionType):
        code = function.__code__
        if function.__qualname__.isidentifier() and code.co_filename in cells:
            last = max(end or 0 for scope in names.nested(code) for _, end, _, _ in scope.co_positions())
            sources[function.__qualname__] = "\n".join(
                cells[code.co_filename].split("\n")[code.co_firstlineno - 1 : last]
            )
    return sources


def module_files(used: set[str]) -> dict[str, Path]:
    """Find the user's own modules that those top-level ones lead to. Those that are imported here come first."""
    found, imported = find_modules(Path.cwd(), used, [], MOST_FILES), set(own_modules.imported().values())
    paths = sorted((path for path in found.sources if path.suffix == ".py"), key=lambda path: path not in imported)
    return {_module_name(PurePosixPath(found.sources[path]), found.folders): path for path in paths}


def module_sources(files: Mapping[str, Path], edited: Mapping[str, bytes]) -> dict[str, str]:
    """Return the text of those modules. `edited` has the texts that the job runs in place of their files."""
    sources = {}
    for name, path in islice(files.items(), _MOST_MODULES):
        with suppress(OSError):  # It has just been removed.
            if path.stat().st_size <= _LARGEST_MODULE_BYTES:
                sources[f"module {name}"] = edited.get(name, path.read_bytes()).decode("utf-8", "replace")
    return sources


def module_digests(files: Mapping[str, Path]) -> dict[str, list[str]]:
    """Give the path and the digest of each of those modules' files."""
    return {name: [str(path), digest] for name, path in files.items() if (digest := digest_of(path))}


def digest_of(path: Path) -> str | None:
    """Return the SHA-256 of a file, or None if it cannot be read."""
    with suppress(OSError):  # It has been removed.
        status = path.stat()
        return _digest(path, status.st_ctime_ns, status.st_size)
    return None


@lru_cache(4096)
def _digest(path: Path, changed_at: int, size: int) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _module_name(path: PurePosixPath, folders: list[str]) -> str:
    home = max((folder for folder in folders if path.is_relative_to(folder)), key=len, default=path.parent)
    return ".".join(path.relative_to(home).with_suffix("").parts).removesuffix(".__init__")
