"""What the notebook's earlier cells have done to libraries, as far as their text tells. Nothing here is run again."""

import ast
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import ModuleType
from typing import Any

from ..runtime import libraries

_SETTER = re.compile(r"set[_A-Z].*|(enable|disable|use|register)(_.*)?|configure|update|init|autolog|(manual_)?seed")
_ONLY_LOGS = re.compile(r"logging|verbos|progress_?bar")
_SETS_WHAT_TRAVELS = re.compile(
    r"(seaborn|jupyter_trainer)\.|(transformers|accelerate)\..*set_seed|.*\.seed_everything"
)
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


def _dotted(node: ast.expr) -> list[str]:
    """["a", "b"] for `a.b` or `a.b["c"]`; nothing for any other expression."""
    match node:
        case ast.Name(id=name):
            return [name]
        case ast.Attribute(value=inner, attr=name) if names := _dotted(inner):
            return [*names, name]
        case ast.Subscript(value=inner):
            return _dotted(inner)
    return []


def _setting_in(statement: ast.stmt) -> list[str]:
    """The dotted name that the statement assigns to, or calls, if it looks as if that makes a setting."""
    match statement:
        case ast.Assign(targets=[ast.Attribute() | ast.Subscript() as target]):
            return _dotted(target)
        case ast.Expr(value=ast.Call(func=function)) | ast.Assign(value=ast.Call(func=function)):
            names = _dotted(function)
            # A call whose value is kept mostly makes something, but a tracker's `init` starts its run as well.
            is_kept = isinstance(statement, ast.Assign) and names[-1:] != ["init"]
            return names if names and _SETTER.fullmatch(names[-1]) and not is_kept else []
    return []


def settings_left_behind(namespace: dict[str, Any], used: set[str], cell: ast.Module) -> list[str]:
    """The earlier statements that set something on a library in `used`, unless it travels or is repeated."""
    repeated = {tuple(_setting_in(node)) for node in ast.walk(cell) if isinstance(node, ast.stmt)}
    found: dict[tuple[str, ...], str] = {}
    for statement in (each for text in cells_of(namespace) for each in _statements(text)):
        names = _setting_in(statement)
        if not names or tuple(names) in repeated or not (module := _module_of(namespace.get(names[0]))):
            continue
        path, top = ".".join([module, *(names[1:] or names)]), module.partition(".")[0]
        is_harmless = _ONLY_LOGS.search(path) or _SETS_WHAT_TRAVELS.match(path)
        if top in used and top not in sys.stdlib_module_names and not libraries.carries(path) and not is_harmless:
            found[tuple(names)] = ast.unparse(statement)
    return list(found.values())


def _module_of(value: Any) -> str | None:
    """The name of a module, or of the one that a function was imported from."""
    if issubclass(type(value), ModuleType):
        return str(value.__name__)
    return value.__module__ if type(value).__name__ in ("function", "builtin_function_or_method") else None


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
