"""Finds the statements of a cell after which a variable's value may have no holder left."""

import ast
from collections.abc import Callable, Container, Iterator

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)


def may_drop(statement: ast.stmt, names: Container[str]) -> bool:
    """Tell whether it deletes or assigns one of those variables, or a part of one."""
    targets = (node for node in ast.walk(statement) if isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del)))
    return any(isinstance(node, ast.Name) and node.id in names for target in targets for node in ast.walk(target))


def follow_statements(tree: ast.Module, code_after: Callable[[ast.stmt, bool], ast.expr | None]) -> None:
    """Insert an expression after statements that run in the cell's own scope, but not after its last.

    `code_after` is given each statement and whether it is in a loop. What it returns has no line of its own.
    """
    for block, is_repeated in list(_blocks(tree, is_repeated=False)):
        for index in reversed(range(len(block) - (block is tree.body))):
            if expression := code_after(block[index], is_repeated):
                block.insert(index + 1, added := ast.Expr(expression))
                for node in (each for each in ast.walk(added) if "lineno" in each._attributes):
                    vars(node).update(lineno=-1, end_lineno=-1, col_offset=-1, end_col_offset=-1)


def _blocks(node: ast.AST, *, is_repeated: bool) -> Iterator[tuple[list[ast.stmt], bool]]:
    is_repeated = is_repeated or isinstance(node, _LOOPS)
    for name in ("body", "orelse", "finalbody"):
        if block := getattr(node, name, None):
            yield block, is_repeated
    for inner in ast.iter_child_nodes(node):
        if isinstance(inner, (ast.stmt, ast.ExceptHandler, ast.match_case)) and not isinstance(inner, _SCOPES):
            yield from _blocks(inner, is_repeated=is_repeated)
