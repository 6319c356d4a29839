"""Finds the notebook's variables that a cell may read before it has assigned them.

The compiler says what each statement reads. Following the statements in order then keeps a stale
`model` or a closed `f` at home when the cell makes its own.
"""

import ast
from collections.abc import Iterable
from types import CodeType

from ...runtime.variables import names
from ...runtime.variables.inputs import Needs


def needs_of(tree: ast.Module) -> Needs:
    reader = _Reader()
    reader.block(tree.body, set())
    needs = reader.needs
    # A function's body runs later, by when the cell may have assigned what it reads.
    for name in reader.deferred:
        (needs.possible if name in needs.assigned else needs.certain).append(name)
    return needs


def surely_assigned(statement: ast.stmt) -> set[str]:
    """Return the names that are bound after the statement, whichever way it goes."""
    return _Reader().block([statement], set())


class _Reader:
    """Each method takes the names that are surely bound before some code, and gives those after it.

    All but `block` may change the set that they are given.
    """

    def __init__(self) -> None:
        self.needs = Needs()
        self.deferred: list[str] = []

    def block(self, statements: Iterable[ast.stmt], bound: set[str]) -> set[str]:
        bound = set(bound)
        for statement in statements:
            bound = self._statement(statement, bound)
        return bound

    def _statement(self, node: ast.stmt, bound: set[str]) -> set[str]:
        match node:
            case ast.If():
                self._expression(node.test, bound)
                return self.block(node.body, bound) & self.block(node.orelse, bound)
            case ast.While():
                self._expression(node.test, bound)
                self.block(node.body, bound)
                self.block(node.orelse, bound)
            case ast.For() | ast.AsyncFor():
                self.block(node.body, self._assignment(node.target, node.iter, set(bound)))
                self.block(node.orelse, bound)
            case ast.With() | ast.AsyncWith():
                for item in node.items:
                    bound = self._assignment(item.optional_vars, item.context_expr, bound)
                # A context manager may swallow an exception, so the body may not reach its end.
                self.block(node.body, bound)
            case ast.Try() | ast.TryStar():
                endings = [self.block(node.orelse, self.block(node.body, bound))]
                for handler in node.handlers:
                    self._expression(handler.type, bound)
                    caught = {handler.name} if handler.name else set()
                    self.needs.deleted |= caught
                    endings.append(self.block(handler.body, bound | caught) - caught)
                return set.intersection(*endings) | self.block(node.finalbody, bound)
            case ast.Break() | ast.Continue() | ast.ImportFrom(module="__future__"):
                pass
            case ast.Match():
                for case in node.cases:
                    head = ast.Match(node.subject, [ast.match_case(case.pattern, case.guard, [ast.Pass()])])
                    self.block(case.body, self._simple(head, set(bound)))
            case _:
                return self._simple(node, bound)
        return bound

    def _expression(self, node: ast.expr | None, bound: set[str]) -> set[str]:
        return self._simple(ast.Expr(node), bound) if node else bound

    def _assignment(self, target: ast.expr | None, value: ast.expr, bound: set[str]) -> set[str]:
        return self._simple(ast.Assign([target], value), bound) if target else self._expression(value, bound)

    def _simple(self, node: ast.stmt, bound: set[str]) -> set[str]:
        code, needs = _compile(node), self.needs
        needs.notice(code)
        is_definition = isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef))
        at_once = set(names.operands(code, "LOAD_NAME", "LOAD_GLOBAL"))
        for name in names.reads(code):
            if name in bound:
                continue
            if name not in at_once and is_definition:
                self.deferred.append(name)
            else:
                (needs.possible if name in needs.assigned else needs.certain).append(name)
        stored = set(names.operands(code, "STORE_NAME", "STORE_GLOBAL"))
        needs.assigned |= stored
        conditional = {each.target.id for each in ast.walk(node) if isinstance(each, ast.NamedExpr)}
        bound |= stored - conditional
        return bound


def _compile(node: ast.stmt) -> CodeType:
    module = ast.Module([node], [])
    for each in ast.walk(module):
        # Pieces from different places are compiled together, and only their names matter.
        for position in each._attributes:
            setattr(each, position, 1)
    code: CodeType = compile(module, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    return code
