"""Refuses a cell that would number the strings of one of the notebook's sets, whose order cannot travel.

The cell's code is read as if it ran, into the user's functions and methods, to find the objects that each expression
may stand for. An expression that cannot be followed stands for none, so that only a real use is refused.
"""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from ..errors import TrainerError
from ..runtime.variables import own_modules
from ..runtime.variables.references import Walker, attributes

_ORDERING = ("enumerate", "zip", "list")
_ORDERLESS = ("sorted", "set", "frozenset", "len", "min", "max")
_CALLED_UNSEEN = ("__call__", "__getitem__", "__iter__", "__len__")
_MOST_ITEMS, _MOST_CALLS = 20, 2000

_Definition = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass
class _Scope:
    """What the names of one piece of code may stand for."""

    outer: dict[str, Any]
    own: dict[str, list[Any]] = field(default_factory=dict)
    place: str = "The cell"


@dataclass(eq=False)
class _Function:
    """A function of the user's, with the scope in which it was defined."""

    node: _Definition
    scope: _Scope


@dataclass(eq=False)
class _Made:
    """An object that the job will make."""

    cls: type


class _NumberingError(Exception):
    """Its arguments are the place, the expression, the function that is given it, and the set."""


def refuse_numbering(tree: ast.Module, namespace: dict[str, Any], is_sent: Callable[[Any], bool]) -> None:
    """Raises `TrainerError` if a set of strings that `is_sent` goes straight to `enumerate`, `zip` or `list`."""
    reader = _Reader(is_sent)
    try:
        reader.read(tree, _Scope(namespace))
    except _NumberingError as use:
        place, expression, function, value = use.args
        path = Walker(namespace, into_classes=True).locate({n: v for n, v in namespace.items() if is_sent(v)}, value)
        named = expression if path in (None, expression) else f"{path}, as {expression},"
        raise TrainerError(
            f"{place} passes the set {named} to {function}(). A set of strings has another order in a job, so the "
            f"result would not be this notebook's. Use sorted({expression}), there and wherever else its order matters."
        ) from None
    finally:
        # A scope and its functions hold each other, and would keep the notebook's values alive.
        for scope in reader.scopes:
            scope.own, scope.outer = {}, {}


class _Reader:
    def __init__(self, is_sent: Callable[[Any], bool]) -> None:
        self._is_sent = is_sent
        self.scopes: list[_Scope] = []
        """Those in which a function has been defined."""
        self._assigned: dict[tuple[int, str], list[Any]] = {}
        """The attributes that the code has set so far, by their owner's id and their name."""
        self._calls: dict[tuple[Any, ...], Any] = {}
        """Each call that has been read, with its arguments, which this keeps alive as the key has their ids."""

    def read(self, node: ast.AST, scope: _Scope) -> None:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                scope.own[node.name] = [_Function(node, scope)]
                self.scopes.append(scope)
            case ast.Assign(targets, value):
                self._assign_all(targets, value, scope)
            case ast.AnnAssign(target, _, value) | ast.NamedExpr(target, value) if value:
                self._assign_all([target], value, scope)
            case ast.For(target, source) | ast.comprehension(target, source):
                self.read(source, scope)
                self._assign(target, [item for each in self._values(source, scope) for item in _items(each)], scope)
                self._read_all((each for each in ast.iter_child_nodes(node) if each not in (target, source)), scope)
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                inner = _Scope(scope.outer, dict(scope.own), scope.place)
                self._read_all(sorted(ast.iter_child_nodes(node), key=lambda each: each not in node.generators), inner)
            case ast.Lambda(parameters, body):
                self.read(body, _Scope(scope.outer, scope.own | _unknown(parameters), scope.place))
            case ast.Name(name, ast.Store()):
                scope.own[name] = []
            case ast.Call():
                self._call(node, scope)
            case _:
                self._read_all(ast.iter_child_nodes(node), scope)

    def _read_all(self, nodes: Iterable[ast.AST], scope: _Scope) -> None:
        nodes = list(nodes)
        for node, following in zip(nodes, [*nodes[1:], None], strict=False):
            if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call) and _sorts(following, node.targets[0]):
                self._call(node.value, scope, is_order_dropped=True)
                self._assign(node.targets[0], [], scope)
            else:
                self.read(node, scope)

    def _assign_all(self, targets: list[ast.expr], value: ast.expr, scope: _Scope) -> None:
        if isinstance(value, ast.Call):
            values = self._call(value, scope)
        else:
            self.read(value, scope)
            values = self._values(value, scope)
        for target in targets:
            self._assign(target, values, scope)

    def _assign(self, target: ast.expr, values: list[Any], scope: _Scope) -> None:
        match target:
            case ast.Name(name):
                scope.own[name] = values
            case ast.Attribute(owner, name):
                self._assigned |= {(id(each), name): values for each in self._values(owner, scope)}
            case ast.Subscript(owner, key):
                self._assigned |= {(id(each), ast.dump(key)): values for each in self._values(owner, scope)}
            case _:
                self.read(target, scope)

    def _values(self, node: ast.expr, scope: _Scope) -> list[Any]:
        """The objects that an expression may stand for, as far as that shows without running anything."""
        match node:
            case ast.Name(name):
                return scope.own[name] if name in scope.own else [scope.outer[name]] if name in scope.outer else []
            case ast.Attribute(owner, name):
                owners = self._values(owner, scope)
                return [found for each in owners for found in self._assigned.get((id(each), name), _member(each, name))]
            case ast.Subscript(owner, key):
                keys = self._values(key, scope)
                return [
                    found
                    for each in self._values(owner, scope)
                    for found in self._assigned.get((id(each), ast.dump(key)), _items_at(each, keys))
                ]
            case ast.Constant(value):
                return [value]
        return []

    def _call(self, node: ast.Call, scope: _Scope, *, is_order_dropped: bool = False) -> list[Any]:
        """Read a call, and return the objects of the user's classes that it makes."""
        name = node.func.id if isinstance(node.func, ast.Name) else ""
        builtin = "" if name in scope.own or name in scope.outer else name
        self.read(node.func, scope)
        given: dict[int | str | None, list[Any]] = {}
        for key, argument in (*enumerate(node.args), *((each.arg, each.value) for each in node.keywords)):
            if isinstance(argument, ast.Call):
                given[key] = self._call(argument, scope, is_order_dropped=builtin in _ORDERLESS)
            else:
                self.read(argument, scope)
                given[key] = self._values(argument, scope)
            for value in filter(self._is_sent_set, given[key]) if builtin in _ORDERING and not is_order_dropped else ():
                raise _NumberingError(scope.place, ast.unparse(argument), builtin, value)
        positional = [given[index] for index in range(len(node.args))]
        named = {key: values for key, values in given.items() if isinstance(key, str)}
        made = []
        for callee in self._values(node.func, scope):
            if isinstance(callee, type) and own_modules.is_users_class(callee):
                made.append(_Made(callee))
                callee = next(iter(_member(made[-1], "__init__")), None)
            self._enter(callee, positional, named)
        # Whatever is given a function or an object may call it.
        for value in (each for values in given.values() for each in values) if not builtin else ():
            self._enter(value, [], {})
        return made

    def _is_sent_set(self, value: Any) -> bool:
        is_set = issubclass(type(value), (set, frozenset))
        return is_set and len(value) > 1 and any(map(_has_text, value)) and self._is_sent(value)

    def _enter(self, callee: Any, positional: list[list[Any]], named: dict[str, list[Any]]) -> None:
        """Read the code that runs when it is called, if that is the user's."""
        if type(callee) is MethodType:
            return self._enter(callee.__func__, [[callee.__self__], *positional], named)
        function = callee if type(callee) is _Function else _users_function(callee)
        if not function:
            for method in _called_unseen(callee):
                self._enter(method, positional, named)
            return None
        key = (function.node, *(id(each) for values in (*positional, *named.values()) for each in values))
        if key not in self._calls and len(self._calls) < _MOST_CALLS:
            self._calls[key] = (positional, named)
            parameters, around = function.node.args, function.scope
            own = around.own | _unknown(parameters)
            own |= dict(
                zip((each.arg for each in (*parameters.posonlyargs, *parameters.args)), positional, strict=False)
            )
            self._read_all(function.node.body, _Scope(around.outer, own | named, f"{function.node.name}()"))
        return None


def _unknown(parameters: ast.arguments) -> dict[str, list[Any]]:
    return {each.arg: [] for each in ast.walk(parameters) if type(each) is ast.arg}


def _has_text(item: Any) -> bool:
    return isinstance(item, (str, bytes)) or (isinstance(item, (tuple, frozenset)) and any(map(_has_text, item)))


def _sorts(statement: ast.AST | None, target: ast.expr) -> bool:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(owner, "sort"))):
            return ast.unparse(owner) == ast.unparse(target)
    return False


def _items(value: Any) -> list[Any]:
    return list(value[:_MOST_ITEMS]) if type(value) in (list, tuple) else []


def _items_at(container: Any, keys: list[Any]) -> list[Any]:
    if issubclass(type(container), dict):
        return [dict.get(container, key) for key in keys if type(key) in (str, int)]
    indexes = [key for key in keys if type(key) is int] if type(container) in (list, tuple) else []
    return [container[index] for index in indexes if 0 <= index < len(container)]


def _class_of(obj: Any) -> type:
    return obj.cls if type(obj) is _Made else obj if issubclass(type(obj), type) else type(obj)


def _member(obj: Any, name: str) -> list[Any]:
    """An attribute, read without running any code. It is in a list, which is empty if there is none."""
    cls = _class_of(obj)
    own = {} if type(obj) is _Made or obj is cls else vars(obj) if type(obj) is ModuleType else attributes(obj)
    if name in own:
        return [own[name]]
    found = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
    if type(found) in (staticmethod, classmethod):
        return [found.__get__(None, cls)]  # type: ignore[union-attr]
    return [MethodType(found, obj) if type(found) is FunctionType and obj is not cls else found]


def _called_unseen(obj: Any) -> Iterator[Any]:
    """The methods of a user's object that Python or a library calls: the usual ones, and those that it overrides."""
    if issubclass(type(obj), type):
        return
    bases = _class_of(obj).__mro__[:-1]
    inherited = {name for base in bases if not own_modules.is_users_class(base) for name in vars(base)}
    for name in (name for base in bases if own_modules.is_users_class(base) for name in vars(base)):
        if name in _CALLED_UNSEEN or (name in inherited and not name.startswith("__")):
            yield from (each for each in _member(obj, name) if type(each) is MethodType)


def _users_function(function: Any) -> _Function | None:
    if type(function) is not FunctionType:
        return None
    function = inspect.unwrap(function)
    is_users = type(function) is FunctionType and own_modules.is_users(function.__module__)
    if not (is_users and (node := _parsed(function.__code__))):
        return None
    return _Function(node, _Scope(function.__globals__, {name: [] for name in function.__code__.co_freevars}))


@lru_cache(maxsize=1024)
def _parsed(code: CodeType) -> _Definition | None:
    try:
        node = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError):
        return None
    return node if isinstance(node, _Definition) else None
