"""Reads Python's text for the statements that may set something on a library. Nothing is run."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_GIVES_SETTINGS = re.compile(r"\bget\w*(config|context|options|settings|registry)$", re.IGNORECASE)
_FIRST_NAME = re.compile(r"\w+")


class Use(NamedTuple):
    """An assignment to, or a call of, a path such as `csv.field_size_limit` or `lib.options['width']`."""

    path: str
    kind: str
    """"assign"; "refill" if an item is assigned whose key is computed; "call"; or "do" if the call is a statement."""
    key: str | None = None
    """The call's first argument, if that is a text."""
    subject: str = ""
    """The variable that the first argument is, or is a part of."""
    owner: str = ""
    """The outermost function or class that it stands in."""
    text: str = ""
    """The call's arguments, if it is a statement."""

    @property
    def library(self) -> str:
        return self.path.partition(".")[0]


class Binding(NamedTuple):
    """A name is given to a module's member, to what another path leads to, or, with no `path`, to anything else."""

    name: str
    path: str | None = None
    is_import: bool = False


class Scope(NamedTuple):
    """The body of a function, whose names hide those outside it."""

    steps: list[Any]


Step = Use | Binding | Scope


def steps_in(node: ast.AST, owner: str = "", package: str = "") -> Iterator[Step]:
    """Find the steps in the order in which they run. `package` is what a relative import starts from."""
    if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
        name = getattr(node, "name", "")
        parameters = [
            Binding(each.arg) for each in ast.walk(getattr(node, "args", ast.Pass())) if type(each) is ast.arg
        ]
        body = node.body if isinstance(node.body, list) else [node.body]
        yield Binding(name)
        yield Scope([*parameters, *(step for each in body for step in steps_in(each, owner or name, package))])
    elif isinstance(node, ast.Import):
        for each in node.names:
            top = each.name.partition(".")[0]
            yield Binding(each.asname or top, each.name if each.asname else top, is_import=True)
    elif isinstance(node, ast.ImportFrom):
        parents = package.rsplit(".", node.level - 1)[:1] if node.level else []
        module = ".".join(filter(None, [*parents, node.module]))
        yield from (Binding(each.asname or each.name, f"{module}.{each.name}", is_import=True) for each in node.names)
    elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name) and (path := _path_of(node.value)):
        yield Binding(node.targets[0].id, path)
    elif isinstance(node, ast.Name):
        yield from [] if isinstance(node.ctx, ast.Load) else [Binding(node.id)]
    else:
        yield from _uses_at(node, owner)
        children = list(ast.iter_child_nodes(node))
        for child in reversed(children) if isinstance(node, ast.Assign) else children:
            yield from steps_in(child, owner, package)


def _uses_at(node: ast.AST, owner: str) -> Iterator[Use]:
    match node:
        case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()) if path := _path_of(node):
            yield Use(path, "assign", owner=owner)
        case ast.Subscript(ctx=ast.Store() | ast.Del(), value=whole) if path := _path_of(whole):
            yield Use(path, "refill", owner=owner)
        case ast.Call(func=ast.Name(id="setattr"), args=[whole, ast.Constant(value=str(name)), _]):
            yield from [Use(f"{path}.{name}", "assign", owner=owner)] if (path := _path_of(whole)) else []
        case ast.Call() as call:
            yield from _call(call, "call", owner)
        case ast.Expr(value=ast.Call() as call) | ast.Assign(value=ast.Call(func=ast.Attribute(attr="init")) as call):
            # A call whose value is kept mostly makes something, but a tracker's `init` starts its run as well.
            yield from _call(call, "do", owner)


def _call(call: ast.Call, kind: str, owner: str) -> Iterator[Use]:
    if path := _path_of(call.func):
        first = next(iter([*call.args, *(each.value for each in call.keywords)]), ast.Constant(None))
        key = first.value if isinstance(first, ast.Constant) and isinstance(first.value, str) and call.args else None
        names = (each.id for each in ast.walk(first) if isinstance(each, ast.Name))
        text = ", ".join(map(ast.unparse, [*call.args, *call.keywords])) if kind == "do" else ""
        yield Use(path, kind, key, next(names, ""), owner, text)


def _path_of(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=name):
            return name
        case ast.Attribute(value=whole, attr=name) if path := _path_of(whole):
            return f"{path}.{name}"
        case ast.Subscript(value=whole, slice=ast.Constant(value=str() | int() as key)) if path := _path_of(whole):
            return f"{path}[{key!r}]"
        case ast.Call(func=getter, args=[], keywords=[]) if (path := _path_of(getter)) and _GIVES_SETTINGS.search(path):
            return f"{path}()"
    return None


def resolved(steps: Iterable[Step], names: dict[str, str | None], lookup: Callable[[str], str | None]) -> Iterator[Use]:
    """Give the uses whose paths begin with an import, spelled from their module.

    `names` has the path behind each name, and is brought up to date. `lookup` is asked about the others.
    """

    def in_full(path: str) -> str | None:
        (name,) = _FIRST_NAME.findall(path)[:1]
        start = names[name] if name in names else lookup(name)
        return start and start + path[len(name) :]

    for step in steps:
        if isinstance(step, Scope):
            yield from resolved(step.steps, dict(names), lookup)
        elif isinstance(step, Binding):
            names[step.name] = step.path if step.is_import or not step.path else in_full(step.path)
        elif (path := in_full(step.path)) and "." in path:
            yield step._replace(path=path, subject="" if step.subject and in_full(step.subject) else step.subject)
