"""Collects the source of a job's functions and modules, which `diff` reads without unpickling anything."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from types import FunctionType

from ...runtime.variables import names, own_modules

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


def module_sources(used: set[str]) -> dict[str, str]:
    """Return the text of the user's own modules that belong to those top-level ones."""
    paths: dict[str, Path] = {
        name: path for name, path in own_modules.imported().items() if name.partition(".")[0] in used
    }
    sources = {}
    for name, path in list(paths.items())[:_MOST_MODULES]:
        with suppress(OSError):  # It has been removed since it was imported.
            if path.suffix == ".py" and path.stat().st_size <= _LARGEST_MODULE_BYTES:
                sources[f"module {name}"] = path.read_text("utf-8", "replace")
    return sources
