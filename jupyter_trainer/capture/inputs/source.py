"""Turns a cell's text into the Python that a job runs."""

import ast
import io
import tokenize
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ...runtime.rank import magics

FIRST_LINE = "# %%train\n"
"""This line replaces the magic's, to keep the cell's line numbers and drop any secret among the options."""


@dataclass(frozen=True)
class Source:
    text: str
    tree: ast.Module
    """The syntax tree, with the code inside each magic in that magic's place, for finding names."""
    timed: dict[str, str]
    future_flags: int = 0
    shows_value: bool = False
    pip_lines: list[str] = field(default_factory=list)


def cell_source(cell: str, shell: Any) -> Source:
    """Parse a cell. Raise `SyntaxError` as the plain cell would, or `TrainerError` for a magic that a job lacks."""
    blank_lines = cell[: len(cell) - len(cell.lstrip())].count("\n")
    text = FIRST_LINE + "\n" * blank_lines + shell.transform_cell(cell)
    filename = cache_in(shell, text)
    flags = shell.compile.flags & ~ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    compile(text, filename, "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    found = _Magics(shell.transform_cell)
    tree = ast.fix_missing_locations(found.visit(ast.parse(text)))
    shows_value = not _ends_with_semicolon(text) and shell.ast_node_interactivity != "none"
    return Source(text, tree, found.timed, flags, shows_value, [shell.var_expand(line) for line in found.pip_lines])


def _ends_with_semicolon(text: str) -> bool:
    """Tell whether the cell hides its value. IPython 7 can tell that only of the cell that it runs itself."""
    blank = (tokenize.ENDMARKER, tokenize.NL, tokenize.NEWLINE, tokenize.COMMENT)
    words = [each.string for each in tokenize.generate_tokens(io.StringIO(text).readline) if each.type not in blank]
    return words[-1:] == [";"]


def cache_in(shell: Any, text: str) -> str:
    """Return the file name under which IPython's tracebacks show `text` as the running cell."""
    return str(shell.compile.cache(text, shell.displayhook.prompt_count))


class _Magics(ast.NodeTransformer):
    """Puts the code that a magic runs in its place, and refuses those that a job does not have."""

    def __init__(self, transform: Callable[[str], str]) -> None:
        self._transform = transform
        self.timed: dict[str, str] = {}
        self.pip_lines: list[str] = []

    def visit_Expr(self, node: ast.Expr) -> Any:
        statements = self._code_of(node.value)
        return self.generic_visit(node) if statements is None else statements or ast.Pass()

    def visit_Call(self, node: ast.Call) -> Any:
        statements = self._code_of(node)
        if statements is None:
            return self.generic_visit(node)
        inner = [each for child in statements for each in (child.body if isinstance(child, ast.If) else [child])]
        return ast.List([child.value for child in inner if isinstance(child, (ast.Expr, ast.Assign))], ast.Load())

    def _code_of(self, node: ast.expr) -> list[ast.stmt] | None:
        match node:
            case ast.Call(
                func=ast.Attribute(value=ast.Call(func=ast.Name(id="get_ipython")), attr=method),
                args=[ast.Constant(value=str(name)), ast.Constant(value=str(line)), *rest],
            ):
                match method, rest:
                    case "run_line_magic", []:
                        return self._of_line_magic(name, line)
                    case "run_cell_magic", [ast.Constant(value=str(cell))]:
                        return self._of_cell_magic(name, line, cell)
        return None

    def _of_line_magic(self, name: str, line: str) -> list[ast.stmt] | None:
        if name not in magics.LINE_MAGICS or (name == "matplotlib" and line.strip() != "inline"):
            raise magics.refusal(f"%{name} {line}".strip() if name == "matplotlib" else f"%{name}")
        if name == "pip":
            self.pip_lines.append(line)
        if name == "timeit":
            return _perhaps(self._parse(magics.timeit_options(line)[1]))
        return self._parse(line) if name == "time" else None

    def _of_cell_magic(self, name: str, line: str, cell: str) -> list[ast.stmt]:
        if name not in magics.CELL_MAGICS:
            raise magics.refusal(f"%%{name}")
        if name == "timeit":
            return _perhaps([*self._parse(magics.timeit_options(line)[1]), *self._parse(cell)])
        return self._parse(cell)

    def _parse(self, text: str) -> list[ast.stmt]:
        self.timed[text] = self._transform(text)
        body: list[ast.stmt] = self.visit(ast.parse(self.timed[text], "<timed exec>")).body
        return body


def _perhaps(statements: list[ast.stmt]) -> list[ast.stmt]:
    """Put the statements under an `if`: what they assign does not last, so later lines need the notebook's values."""
    return [ast.If(ast.Constant(True), statements or [ast.Pass()], [])]
