"""Reads the text of the cells that the notebook has run. Nothing here is run again."""

import ast
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

_RUN_THEIR_CODE = ("time", "capture", "prun")


def cells_of(namespace: dict[str, Any]) -> list[str]:
    """The Python of each cell that has run, from IPython's `In`."""
    cells = namespace.get("In")
    return [cell for cell in cells if type(cell) is str] if type(cells) is list else []


@lru_cache(maxsize=4096)
def _statements(cell: str) -> list[ast.stmt]:
    with suppress(SyntaxError, ValueError):  # It never ran.
        return ast.parse(cell).body
    return []


def code_of(cell: str, *, in_jobs: bool) -> list[ast.stmt]:
    """Give the statements that a cell has run in the kernel, also under `%%time`; or those that it has run as a job."""
    found = []
    for statement in _statements(cell):
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(attr="run_cell_magic" | "run_line_magic"), [magic, *_, code])):
                name, text = (getattr(each, "value", "") for each in (magic, code))
                if name == "train" and in_jobs:
                    found += _statements(_in_python(text))
                elif name in _RUN_THEIR_CODE:
                    found += code_of(_in_python(text), in_jobs=in_jobs)
            case _ if not in_jobs:
                found.append(statement)
    return found


def _in_python(text: Any) -> str:
    from IPython.core.inputtransformer2 import TransformerManager

    with suppress(SyntaxError, RuntimeError):  # It never ran.
        return str(TransformerManager().transform_cell(text)) if type(text) is str else ""
    return ""


def imports_for_effect(namespace: dict[str, Any]) -> list[str]:
    """The modules that a cell has imported under their own names, which no cell then uses."""
    cells = cells_of(namespace)
    statements = [each for text in cells for each in _statements(text)]
    found = []
    for name, module in dict(pair for each in statements for pair in _imported_by(each)).items():
        if module in sys.modules and module.partition(".")[0] not in sys.stdlib_module_names:
            found += [] if any(name in _words(text) for text in cells) else [module]
    return found


def _imported_by(statement: ast.stmt) -> Iterator[tuple[str, str]]:
    """The name by which each would be used, and the module. One that is given another name is meant for use."""
    if isinstance(statement, ast.Import):
        yield from ((each.name.rpartition(".")[2], each.name) for each in statement.names if not each.asname)
    elif isinstance(statement, ast.ImportFrom) and statement.module:
        yield from ((each.name, f"{statement.module}.{each.name}") for each in statement.names if not each.asname)


@lru_cache(maxsize=4096)
def _words(cell: str) -> set[str]:
    """Those outside its imports, with the text of its magics."""
    code = (ast.unparse(each) for each in _statements(cell) if not isinstance(each, (ast.Import, ast.ImportFrom)))
    return set(re.findall(r"\w+", " ".join(code).replace("\\n", " ")))
