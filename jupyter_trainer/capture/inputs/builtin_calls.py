"""Finds which of the notebook's objects a cell would pass to certain built-in functions, without running it.

The code is read in order, into the user's functions and methods. An expression that cannot be followed stands for no
object, so that every use that is found is a real one.
"""

import ast
import inspect
import textwrap
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from ...runtime.variables import own_modules
from ...runtime.variables.bulk import of_classes
from ...runtime.variables.references import attributes

_ORDERLESS = ("sorted", "set", "frozenset", "len", "min", "max")
_CALLED_UNSEEN = ("__call__", "__getitem__", "__iter__", "__len__")
_MOST_ITEMS, _MOST_CALLS, _DEEPEST = 20, 2000, 12
_METHODS = "#methods"
"""The attribute under which the stand-in for a class of the cell keeps its methods, so that none takes effect."""

_Code = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Values = list[Any]
"""The objects that an expression may stand for."""


class Use(NamedTuple):
    place: str
    function: str
    argument: ast.expr
    value: Any


@dataclass
class _Scope:
    outer: dict[str, Any]
    own: dict[str, Values] = field(default_factory=dict)
    place: str = "The cell"
    returned: Values = field(default_factory=list)
    depth: int = 0


@dataclass(eq=False)
class _Function:
    """A function of the user's, with the scope in which it was defined."""

    node: _Code
    scope: _Scope
    defaults: dict[str, Values] = field(default_factory=dict)


@dataclass(eq=False)
class _Made:
    """An object that the job will make."""

    cls: type


class _Bound(NamedTuple):
    function: Any
    owner: Any


def builtin_calls(
    tree: ast.Module, namespace: dict[str, Any], objects: Collection[Any], functions: Collection[str]
) -> list[Use]:
    """Find the uses, but for those whose result is sorted at once. A library may call methods of the `objects`."""
    reader, scope = _Reader(functions), _Scope(namespace)
    with suppress(RecursionError):  # The code is nested too deeply to be read to its end.
        reader.read(tree, scope)
        for obj in {type(each): each for each in of_classes(objects, own_modules.is_users_class)}.values():
            reader.enter(obj, [], {}, scope)
    # A scope and its functions hold each other, and would keep the notebook's values alive.
    for each in reader.scopes:
        each.own, each.outer, each.returned = {}, {}, []
    return reader.uses


class _Reader:
    def __init__(self, functions: Collection[str]) -> None:
        self._functions = functions
        self.uses: list[Use] = []
        self.scopes: list[_Scope] = []
        """The scopes in which a function has been defined."""
        self._assigned: dict[tuple[int, str], Values] = {}
        """The attributes and items that the code has set so far, by their owner's id and their name."""
        self._calls: dict[tuple[Any, ...], tuple[Values, Any]] = {}
        """What each call has returned, and its arguments, which must live as long as the key has their ids."""

    def read(self, node: ast.AST, scope: _Scope) -> Values:
        match node:
            case ast.Constant(value):
                return [value]
            case ast.Name(name, ast.Load()):
                return scope.own[name] if name in scope.own else [scope.outer[name]] if name in scope.outer else []
            case ast.Name(name):
                scope.own[name] = []
            case ast.Attribute(owner, name):
                return [found for each in self.read(owner, scope) for found in self._attribute(each, name, scope)]
            case ast.Subscript(owner, key):
                owners, keys, name = self.read(owner, scope), self.read(key, scope), ast.dump(key)
                return [found for each in owners for found in self._assigned.get((id(each), name), _at(each, keys))]
            case ast.Call():
                return self._call(node, scope)
            case ast.Lambda() | ast.FunctionDef() | ast.AsyncFunctionDef():
                self.scopes.append(scope)
                scope.own[getattr(node, "name", "")] = [function := _Function(node, scope)]
                return [function]
            case ast.ClassDef(name):
                self.scopes.append(scope)
                methods = {each.name: _Function(each, scope) for each in node.body if type(each) is ast.FunctionDef}
                scope.own[name] = [type(name, (), {"__module__": "__main__", _METHODS: methods})]
            case ast.Return(value) if value:
                scope.returned += self.read(value, scope)
            case ast.Assign(targets, value):
                self._assign(targets, self.read(value, scope), scope)
            case ast.AnnAssign(target, _, value) | ast.NamedExpr(target, value) if value:
                self._assign([target], self.read(value, scope), scope)
            case ast.For(target, source) | ast.comprehension(target, source):
                self._assign([target], [item for each in self.read(source, scope) for item in _items(each)], scope)
                self._read_all((each for each in ast.iter_child_nodes(node) if each not in (target, source)), scope)
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                inner = _Scope(scope.outer, dict(scope.own), scope.place, depth=scope.depth)
                self._read_all(sorted(ast.iter_child_nodes(node), key=lambda each: each not in node.generators), inner)
            case _:
                self._read_all(ast.iter_child_nodes(node), scope)
        return []

    def _read_all(self, nodes: Iterable[ast.AST], scope: _Scope) -> None:
        nodes = list(nodes)
        for node, following in zip(nodes, [*nodes[1:], None], strict=False):
            if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call) and _sorts(following, node.targets[0]):
                self._assign(node.targets, self._call(node.value, scope, is_sorted=True), scope)
            else:
                self.read(node, scope)

    def _assign(self, targets: list[ast.expr], values: Values, scope: _Scope) -> None:
        for target in targets:
            match target:
                case ast.Name(name):
                    scope.own[name] = values
                case ast.Attribute(owner, name):
                    self._assigned |= {(id(each), name): values for each in self.read(owner, scope)}
                case ast.Subscript(owner, key):
                    self._assigned |= {(id(each), ast.dump(key)): values for each in self.read(owner, scope)}
                case _:
                    self.read(target, scope)

    def _attribute(self, owner: Any, name: str, scope: _Scope) -> Values:
        if (id(owner), name) in self._assigned:
            return self._assigned[id(owner), name]
        found = _member(owner, name)
        return self.enter(found.fget, [[owner]], {}, scope) if type(found) is property else [found]

    def _call(self, node: ast.Call, scope: _Scope, *, is_sorted: bool = False) -> Values:
        name = node.func.id if isinstance(node.func, ast.Name) else ""
        builtin = "" if name in scope.own or name in scope.outer else name
        callees, given = self.read(node.func, scope), {}
        for key, argument in (*enumerate(node.args), *((each.arg, each.value) for each in node.keywords)):
            if isinstance(argument, ast.Call):
                given[key] = self._call(argument, scope, is_sorted=builtin in _ORDERLESS)
            else:
                given[key] = self.read(argument, scope)
            if builtin in self._functions and not is_sorted:
                self.uses += [Use(scope.place, builtin, argument, value) for value in given[key]]
        positional = [given[index] for index in range(len(node.args))]
        named = {key: values for key, values in given.items() if isinstance(key, str)}
        results = [result for callee in callees for result in self.enter(callee, positional, named, scope)]
        for value in (each for values in given.values() for each in values if not issubclass(type(each), type)):
            self.enter(value, [], {}, scope)  # Whatever is given a function or an object may call it.
        return results[:_MOST_ITEMS]

    def enter(self, callee: Any, positional: list[Values], named: dict[str, Values], caller: _Scope) -> Values:
        """Read the code that runs when it is called, if that is the user's, and give what that returns."""
        if type(callee) is MethodType:
            callee = _Bound(callee.__func__, callee.__self__)
        if type(callee) is _Bound:
            return self.enter(callee.function, [[callee.owner], *positional], named, caller)
        if type(callee) is partial:
            named = {name: [value] for name, value in callee.keywords.items()} | named
            return self.enter(callee.func, [*([each] for each in callee.args), *positional], named, caller)
        if issubclass(type(callee), type):
            self.enter(_member(made := _Made(callee), "__init__"), positional, named, caller)
            return [made] if own_modules.is_users_class(callee) else []
        if function := callee if type(callee) is _Function else _users_function(callee):
            return self._run(function, positional, named, caller.depth + 1)
        return [result for each in _called_unseen(callee) for result in self.enter(each, positional, named, caller)]

    def _run(self, function: _Function, positional: list[Values], named: dict[str, Values], depth: int) -> Values:
        node, around = function.node, function.scope
        key = (node, *(id(each) for values in (*positional, *named.values()) for each in values))
        if key not in self._calls and len(self._calls) < _MOST_CALLS and depth < _DEEPEST:
            unknown: dict[str, Values] = {each.arg: [] for each in ast.walk(node.args) if type(each) is ast.arg}
            given = dict(
                zip((each.arg for each in (*node.args.posonlyargs, *node.args.args)), positional, strict=False)
            )
            own, place = around.own | unknown | function.defaults | given | named, getattr(node, "name", "lambda")
            scope = _Scope(around.outer, own, f"{place}()", depth=depth)
            self._calls[key] = (scope.returned, (positional, named))
            self._read_all([ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body, scope)
        return self._calls[key][0] if key in self._calls else []


def _sorts(statement: ast.AST | None, target: ast.expr) -> bool:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(owner, "sort"))):
            return ast.unparse(owner) == ast.unparse(target)
    return False


def _items(value: Any) -> Values:
    return list(value[:_MOST_ITEMS]) if type(value) in (list, tuple) else []


def _at(container: Any, keys: Values) -> Values:
    if issubclass(type(container), dict):
        return [dict.get(container, key) for key in keys if type(key) in (str, int)]
    indexes = [key for key in keys if type(key) is int] if type(container) in (list, tuple) else []
    return [container[index] for index in indexes if 0 <= index < len(container)]


def _class_of(obj: Any) -> type:
    return obj.cls if type(obj) is _Made else obj if issubclass(type(obj), type) else type(obj)


def _member(obj: Any, name: str) -> Any:
    """Read an attribute without running any code. None if there is none."""
    cls = _class_of(obj)
    own = {} if type(obj) is _Made or obj is cls else vars(obj) if type(obj) is ModuleType else attributes(obj)
    for table in (own, own.get("_modules")):  # torch's modules keep their children there.
        if type(table) is dict and name in table:
            return table[name]
    tables = (vars(cls).get(_METHODS, {}), *map(vars, cls.__mro__[:-1]))
    found: Any = next((table[name] for table in tables if name in table), None)
    if type(found) in (staticmethod, classmethod):
        return found.__get__(None, cls)
    return _Bound(found, obj) if type(found) in (FunctionType, _Function) and obj is not cls else found


def _called_unseen(obj: Any) -> Iterator[Any]:
    """Give the methods of a user's object that Python or a library calls: the usual ones, and those it overrides."""
    bases = _class_of(obj).__mro__[:-1]
    if own := {name for base in bases if own_modules.is_users_class(base) for name in vars(base)}:
        inherited = {name for base in bases if not own_modules.is_users_class(base) for name in vars(base)}
        for name in (*_CALLED_UNSEEN, *sorted(name for name in own & inherited if not name.startswith("__"))):
            if type(method := _member(obj, name)) is _Bound:
                yield method


def _users_function(function: Any) -> _Function | None:
    function = inspect.unwrap(function) if type(function) is FunctionType else None
    if type(function) is not FunctionType or not own_modules.is_users(function.__module__):
        return None
    code = function.__code__
    enclosed: dict[str, Values] = {name: [] for name in code.co_freevars}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is empty.
            enclosed[name] = [cell.cell_contents]
    last_first = zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
    defaults = {name: [value] for name, value in (*last_first, *(function.__kwdefaults__ or {}).items())}
    node = _parsed(code)
    return _Function(node, _Scope(function.__globals__, enclosed), defaults) if node else None


@lru_cache(maxsize=1024)
def _parsed(code: CodeType) -> _Code | None:
    try:
        statement = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError):
        return None
    found = [each for each in ast.walk(statement) if type(each) is ast.Lambda] if "<" in code.co_name else [statement]
    return found[0] if len(found) == 1 and isinstance(found[0], _Code) else None
