"""Collects the source of a job's functions and modules, which `diff` reads without unpickling anything."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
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


def module_sources(used: set[str], edited: Mapping[str, bytes]) -> dict[str, str]:
    """Return the text of the user's own modules that those top-level ones lead to, imported here or not.

    `edited` has the texts that the job runs in place of their files.
    """
    found, imported = find_modules(Path.cwd(), used, [], MOST_FILES), set(own_modules.imported().values())
    paths = sorted((path for path in found.sources if path.suffix == ".py"), key=lambda path: path not in imported)
    sources = {}
    for path in paths[:_MOST_MODULES]:
        name = _module_name(PurePosixPath(found.sources[path]), found.folders)
        with suppress(OSError):  # It has just been removed.
            if path.stat().st_size <= _LARGEST_MODULE_BYTES:
                sources[f"module {name}"] = edited.get(name, path.read_bytes()).decode("utf-8", "replace")
    return sources


def _module_name(path: PurePosixPath, folders: list[str]) -> str:
    home = max((folder for folder in folders if path.is_relative_to(folder)), key=len, default=path.parent)
    return ".".join(path.relative_to(home).with_suffix("").parts).removesuffix(".__init__")
