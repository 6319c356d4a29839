"""Finds the kept values that some code can reach: by name, through the notebook's functions, or inside other values."""

import ast
import copy
import gc
from collections.abc import Container, Iterable
from types import CodeType, FunctionType
from typing import Any

from ... import console
from ...runtime.variables import names
from ...runtime.variables.inputs import Needs
from ...runtime.variables.references import Walker
from ..inputs.scope import needs_of
from .computed_names import asks_types, reaches_any_variable
from .placeholder import Kept, placeholders, whereabouts

_MOST_WALKED = 20_000
"""Past this many objects it is quicker to ask first whether any function at all reads a kept value."""
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_ANY = "*"
"""Among the names that code needs, this stands for all that the notebook has."""


def needs_of_plain_cell(tree: ast.Module) -> Needs:
    """Find what a plain cell needs. A function that it only defines needs nothing yet, as it may be for the session."""
    body, waiting = list(tree.body), dict[int, str]()
    for index, node in enumerate(tree.body):
        if name := _defined_by(node):
            body[index], waiting[index] = _WithoutBodies().visit(copy.deepcopy(node)), name
    while True:
        used = {n.id for node in body for n in ast.walk(node) if isinstance(n, ast.Name) and type(n.ctx) is ast.Load}
        if not (called := [index for index, name in waiting.items() if name in used]):
            break
        for index in called:
            body[index] = tree.body[index]
            del waiting[index]
    needs = needs_of(module := ast.Module(body, []))
    if _only_runs_magics(needs.words):
        in_text = set(names.identifiers(needs.literals))
        needs.possible = [name for name in needs.possible if name not in in_text]
    return _with_computed_names(needs, module)


def needs_of_job(tree: ast.Module) -> Needs:
    return _with_computed_names(needs_of(tree), tree)


def _with_computed_names(needs: Needs, tree: ast.Module) -> Needs:
    code = compile(ast.fix_missing_locations(tree), "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    if reaches_any_variable(code):
        # A value that cannot be fetched is no obstacle, so long as its placeholder can refuse by itself.
        (needs.certain if asks_types(code) else needs.possible).append(_ANY)
    return needs


def _defined_by(node: ast.stmt) -> str | None:
    match node:
        case ast.Assign(targets=[ast.Name(id=name)], value=ast.Lambda()):
            return name
    return node.name if isinstance(node, _DEFINITIONS) else None


class _WithoutBodies(ast.NodeTransformer):
    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> ast.AST:
        node.body = [ast.Pass()]
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        node.body = ast.Constant(None)
        return node


def kept_within_reach(wanted: Iterable[str], namespace: dict[str, Any], literals: Iterable[str] = ()) -> list[str]:
    """The names of the placeholders among those variables, and among the globals of the functions that they hold.

    The shell holds every result that was shown, so of it only the magics count that the code's `literals` name.
    """
    walker, shell = Walker(namespace, into_classes=True), console.shell()
    reached = dict.fromkeys(wanted)
    pending = [*map(namespace.get, reached), *_magics(shell, reached, literals)]
    seen, has_asked = {id(shell), id(shell and shell.magics_manager)}, False
    for root in pending:
        for obj, holder in walker.walk(root, skip=seen):
            if type(obj) is Kept:  # It may have several holders, so it never counts as seen.
                reached |= _name_of(obj, holder, namespace)
                continue
            seen.add(id(obj))
            if type(obj) is FunctionType and obj.__globals__ is namespace:
                reads = dict.fromkeys(_reads(obj.__code__))
                pending += [namespace.get(name) for name in reads if name not in reached]
                pending += [
                    each for each in _magics(shell, reads, names.literals(obj.__code__)) if id(each) not in seen
                ]
                reached |= reads
            if len(seen) > _MOST_WALKED and not has_asked:
                has_asked = True
                if not _is_any_read_by_a_function(namespace):
                    return _placeholders_among(reached, namespace)
    return _placeholders_among(reached, namespace)


def _placeholders_among(reached: Container[str], namespace: dict[str, Any]) -> list[str]:
    return [name for name in placeholders(namespace) if name in reached or _ANY in reached]


def _name_of(placeholder: Kept, holder: Any, namespace: dict[str, Any]) -> dict[str, None]:
    """Return the variable to fetch for a placeholder that is met elsewhere, as in `_` or `Out`, if it still has one."""
    where = whereabouts(placeholder)
    if namespace.get(where.name) is not placeholder:
        return {}
    if isinstance(holder, (list, dict)) and not any(each is holder for each in where.holders):
        where.holders.append(holder)
    return {where.name: None}


def _reads(code: CodeType) -> list[str]:
    """Return the globals that a function reads, with those that it may look up by text, as in `globals()["model"]`."""
    by_text = names.looks_up_text(code) and not _only_runs_magics(names.words(code))
    in_text = names.identifiers(names.literals(code)) if by_text else []
    return [*names.reads(code), *in_text, *([_ANY] if reaches_any_variable(code) else [])]


def _only_runs_magics(words: set[str]) -> bool:
    """Tell whether code uses the shell only for magics. Their code is checked later, and a `!` line's is not."""
    return "get_ipython" in words and not words & {"system", "getoutput", "user_ns"}


def _magics(shell: Any, reads: Container[str], literals: Iterable[str]) -> list[Any]:
    """Return the functions of the magics that code with those names and texts may run."""
    tables = shell.magics_manager.magics.values() if shell and "get_ipython" in reads else ()
    return [table[text] for text in literals for table in tables if text in table]


def _is_any_read_by_a_function(namespace: dict[str, Any]) -> bool:
    kept = {*placeholders(namespace), _ANY}
    return any(
        kept.intersection(_reads(each.__code__)) for each in gc.get_referrers(namespace) if type(each) is FunctionType
    )


def read_later(tree: ast.Module) -> set[str]:
    """Return the names in the functions and generators that the code makes, which a kept value may come to hold."""
    scopes = (node for node in ast.walk(tree) if isinstance(node, (*_DEFINITIONS, ast.Lambda, ast.GeneratorExp)))
    return {node.id for scope in scopes for node in ast.walk(scope) if isinstance(node, ast.Name)}


def read_by_text(needs: Needs) -> set[str]:
    """Return the names that code may look up in the way of `globals()["model"]`."""
    return (
        set(names.identifiers(needs.literals)) if needs.looks_up_text and not _only_runs_magics(needs.words) else set()
    )
