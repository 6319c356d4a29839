"""Reads the text of the cells that the notebook has run, each cell once. Nothing here is run again."""

import ast
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ...runtime.libraries.unlisted.uses import Step, steps_in

_RUN_THEIR_CODE = ("time", "capture", "prun")


@dataclass
class History:
    """What later jobs need to know of those cells. It keeps no syntax trees, which are a hundred times their text."""

    cells: list[str] = field(default_factory=list)
    text: str = ""
    """The text of all distinct cells together."""
    steps: list[tuple[list[Step], list[Step]]] = field(default_factory=list)
    """For each cell, the steps of its plain code and those of the code that it has run as a job."""
    last_import: int = 0
    """How many cells there were after the latest that has an import."""
    plain_words: set[str] = field(default_factory=set)
    job_words: set[str] = field(default_factory=set)
    _steps_by_text: dict[str, tuple[list[Step], list[Step]]] = field(default_factory=dict)
    _unused_imports: dict[str, str] = field(default_factory=dict)
    _all_words: set[str] = field(default_factory=set)

    def add(self, cell: str) -> None:
        if cell not in self._steps_by_text:
            self._read(cell)
        self.cells.append(cell)
        self.steps.append(self._steps_by_text[cell])
        if "import " in cell:
            self.last_import = len(self.cells)

    def _read(self, cell: str) -> None:
        statements = _parse(cell)
        plain, in_jobs = _code_in(statements)
        self.text += f"\n{cell}"
        self._steps_by_text[cell] = _steps_of(plain), _steps_of(in_jobs)
        self.plain_words |= words_in(plain)
        self.job_words |= words_in(in_jobs)
        code = (ast.unparse(each) for each in statements if not isinstance(each, (ast.Import, ast.ImportFrom)))
        self._all_words.update(re.findall(r"\w+", " ".join(code).replace("\\n", " ")))
        self._unused_imports.update(pair for each in statements for pair in _imported_by(each))

    def imports_for_effect(self) -> list[str]:
        """Give the modules that a cell has imported under their own names, which no cell then uses."""
        for name in self._unused_imports.keys() & self._all_words:
            del self._unused_imports[name]
        modules = (module for module in self._unused_imports.values() if module in sys.modules)
        return [module for module in modules if module.partition(".")[0] not in sys.stdlib_module_names]


_latest = History()


def of(namespace: dict[str, Any]) -> History:
    """Bring the history up to date with IPython's `In`, which `%reset` empties."""
    global _latest
    cells, known = namespace.get("In"), len(_latest.cells)
    if type(cells) is not list:
        return History()
    if cells[:known] != _latest.cells:
        _latest, known = History(), 0
    for cell in cells[known:]:
        _latest.add(cell if type(cell) is str else "")
    return _latest


def words_in(trees: Iterable[ast.AST]) -> set[str]:
    """Give the names and attributes in that code."""
    nodes = (node for tree in trees for node in ast.walk(tree) if type(node) in (ast.Name, ast.Attribute))
    return {vars(node).get("id") or vars(node)["attr"] for node in nodes}


def _steps_of(statements: list[ast.stmt]) -> list[Step]:
    return [step for statement in statements for step in steps_in(statement)]


def _parse(text: Any) -> list[ast.stmt]:
    """Parse a cell, or the body of a magic, which may have magics of its own."""
    from IPython.core.inputtransformer2 import TransformerManager

    for prepare in (str, lambda text: TransformerManager().transform_cell(text)) if type(text) is str else ():
        with suppress(SyntaxError, ValueError, RuntimeError):  # If both ways fail, it never ran.
            return ast.parse(prepare(text)).body
    return []


def _code_in(statements: list[ast.stmt]) -> tuple[list[ast.stmt], list[ast.stmt]]:
    """Give the statements that a cell has run in the kernel, also under `%%time`, and those run as a job."""
    plain, in_jobs = list[ast.stmt](), list[ast.stmt]()
    for statement in statements:
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(attr="run_cell_magic" | "run_line_magic"), [magic, *_, code])):
                name, text = (getattr(each, "value", "") for each in (magic, code))
                if name == "train":
                    in_jobs += _parse(text)
                elif name in _RUN_THEIR_CODE:
                    inner = _code_in(_parse(text))
                    plain += inner[0]
                    in_jobs += inner[1]
            case _:
                plain.append(statement)
    return plain, in_jobs


def _imported_by(statement: ast.stmt) -> Iterator[tuple[str, str]]:
    """Give the name by which each would be used, and the module. One that is given another name is meant for use."""
    if isinstance(statement, ast.Import):
        yield from ((each.name.rpartition(".")[2], each.name) for each in statement.names if not each.asname)
    elif isinstance(statement, ast.ImportFrom) and statement.module:
        yield from ((each.name, f"{statement.module}.{each.name}") for each in statement.names if not each.asname)
