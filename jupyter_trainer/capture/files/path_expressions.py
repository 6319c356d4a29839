"""Works out, without running it, which paths some code puts together: `ROOT / "data"`, `Path.cwd().parent`."""

import ast
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

LONGEST_PATH = 1024
_JOINS = {"Path", "PurePath", "PosixPath", "join", "joinpath", "glob", "str", "fspath", "as_posix", "normpath"}
_MAKE_ABSOLUTE = {"resolve", "absolute", "abspath", "realpath"}
_TAKE_TEXT = {"print", "split", "rsplit", "partition", "replace", "startswith", "endswith", "strip", "count", "find"}
_UNKNOWN = object()


@dataclass
class NamedPaths:
    whole: set[str] = field(default_factory=set)
    """The paths that are not part of a longer one. A path made from the working folder is relative, however spelt."""
    import_folders: set[str] = field(default_factory=set)
    """What is added to `sys.path`."""

    def update(self, other: "NamedPaths") -> None:
        self.whole |= other.whole
        self.import_folders |= other.import_folders


@dataclass(frozen=True)
class _Path:
    text: str
    is_from_here: bool = False
    """Whether it is absolute only because the code has asked for the working folder, or for its own file."""

    @property
    def spelling(self) -> str:
        return os.path.relpath(self.text) if self.is_from_here else self.text

    def changed(self, change: Callable[[str], str]) -> "_Path":
        return replace(self, text=change(self.text))


def named_in(tree: ast.AST, variables: Mapping[str, Any], file: str | None = None) -> NamedPaths:
    """`file` is that of a module, whose assignments count as uses since other code may import them."""
    reader = _Reader(variables, file)
    try:
        reader.visit(tree)
    except RecursionError:  # Generated code. Its plain strings are still looked at.
        return NamedPaths()
    return reader.found


class _Reader(ast.NodeVisitor):
    def __init__(self, variables: Mapping[str, Any], file: str | None) -> None:
        self.found = NamedPaths()
        self._variables, self._is_module = variables, file is not None
        self._assigned: dict[str, _Path | None] = {"__file__": _Path(file, is_from_here=True)} if file else {}

    def visit(self, node: ast.AST) -> None:
        if isinstance(node, ast.expr) and (path := self._path(node)):
            self.found.whole.add(path.spelling)
        else:
            super().visit(node)

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign) -> None:
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        path = self._path(node.value) if node.value else None
        if self._is_module or not path or not isinstance(target, ast.Name):
            self.generic_visit(node)
        if isinstance(target, ast.Name):
            self._assigned[target.id] = path

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self.visit_Assign(node)

    def visit_Compare(self, node: ast.Compare) -> None:
        self._visit_computed([node.left, *node.comparators])

    def visit_Call(self, node: ast.Call) -> None:
        name = _name_of(node.func)
        if name in ("append", "insert") and ast.unparse(node.func).startswith("sys.path.") and node.args:
            if path := self._path(node.args[-1]):
                self.found.import_folders.add(path.spelling)
        elif name in _TAKE_TEXT:
            self._visit_computed([node.func, *node.args, *(each.value for each in node.keywords)])
        elif name in _JOINS and (parts := self._operands(node)):
            self._visit_parts(parts)
        else:
            self.generic_visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> None:
        if isinstance(node.op, ast.Div):
            self._visit_parts([node.left, node.right])
        else:
            self._visit_text([node.left, node.right])

    def visit_JoinedStr(self, node: ast.JoinedStr) -> None:
        self._visit_text(node.values)

    def _visit_computed(self, nodes: list[ast.expr]) -> None:
        """Pass over the texts and variables that are only shown or compared, as in `".." in name`."""
        for node in nodes:
            if not self._path(node) and not isinstance(node, ast.JoinedStr):
                self.visit(node)

    def _visit_parts(self, parts: list[ast.expr]) -> None:
        """Take the known start of a join."""
        paths = [self._path(part) for part in parts]
        known = paths.index(None) if None in paths else len(paths)
        if known and (start := _joined(paths[:known], os.path.join)):
            self.found.whole.add(start.spelling)
        for part, path in zip(parts[known:], paths[known:], strict=True):
            if not path:
                self.visit(part)

    def _visit_text(self, parts: list[ast.expr]) -> None:
        """Make a pattern of a text with unknown parts."""
        paths = [self._path(part) for part in parts]
        for part, path in zip(parts, paths, strict=True):
            if not path:
                self.visit(part)
        pattern = _joined([path or _Path("*") for path in paths], _concatenate)
        if pattern and paths[0]:
            self.found.whole.add(pattern.spelling)

    def _path(self, node: ast.expr) -> _Path | None:
        match node:
            case ast.Name(id=name, ctx=ast.Load()) if name in self._assigned:
                return self._assigned[name]
            case ast.FormattedValue(value=value, format_spec=None):
                return self._path(value)
            case ast.JoinedStr(values=parts):
                return _joined([self._path(part) for part in parts], _concatenate)
            case ast.BinOp(left=left, op=ast.Div() | ast.Add() as op, right=right) if last := self._path(right):
                return _joined([self._path(left), last], os.path.join if isinstance(op, ast.Div) else _concatenate)
            case ast.Attribute(attr="pardir"):
                return _Path(os.pardir)
            case ast.Attribute(value=value, attr="parent") if path := self._path(value):
                return _above(path, 1)
            case ast.Subscript(ast.Attribute(value=value, attr="parents"), ast.Constant(value=int(index))):
                return _above(path, index + 1) if (path := self._path(value)) else None
            case ast.Call():
                return self._result(node)
        value = self._value(node)
        text = str(value) if issubclass(type(value), PurePath) else value
        is_path = type(text) is str and 0 < len(text) < LONGEST_PATH and text.isprintable()
        return _Path(text) if is_path else None

    def _value(self, node: ast.expr) -> Any:
        """Look up a constant, a variable, or an attribute or item of one. No code of the object's is run."""
        match node:
            case ast.Constant(value=value):
                return value
            case ast.Name(id=name, ctx=ast.Load()) if name not in self._assigned:
                return self._variables.get(name, _UNKNOWN)
            case ast.Attribute(value=owner, attr=name, ctx=ast.Load()):
                return _attribute(self._value(owner), name)
            case ast.Subscript(value=owner, slice=ast.Constant(value=key), ctx=ast.Load()):
                table = self._value(owner)
                return dict.get(table, key, _UNKNOWN) if issubclass(type(table), dict) else _UNKNOWN
        return _UNKNOWN

    def _operands(self, call: ast.Call) -> list[ast.expr]:
        """List a call's arguments, after the path whose method it is."""
        if isinstance(call.func, ast.Attribute):
            owner, is_join = call.func.value, call.func.attr == "join"
            if is_join and _name_of(owner) not in ("path", "osp", "posixpath"):
                return []
            if call.func.attr == "joinpath" or (not is_join and self._path(owner)):
                return [owner, *call.args]
        return call.args

    def _result(self, call: ast.Call) -> _Path | None:
        name = _name_of(call.func)
        if name in ("cwd", "getcwd"):
            return _Path(os.getcwd(), is_from_here=True)
        if name in ("Path", "home") and not call.args:
            return _Path("~" if name == "home" else os.curdir)
        if name not in (*_JOINS, *_MAKE_ABSOLUTE, "dirname", "expanduser"):
            return None
        is_empty = name in _MAKE_ABSOLUTE and [getattr(each, "value", None) for each in call.args] == [""]
        path = _Path(os.curdir) if is_empty else _joined(list(map(self._path, self._operands(call))), os.path.join)
        if path and name in _MAKE_ABSOLUTE and not path.text.startswith("~"):
            return _Path(os.path.abspath(path.text), path.is_from_here or not os.path.isabs(path.text))
        return path.changed(lambda text: os.path.dirname(text) or os.curdir) if path and name == "dirname" else path


def _name_of(node: ast.expr) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _attribute(owner: Any, name: str) -> Any:
    if issubclass(type(owner), type):
        return vars(owner).get(name, _UNKNOWN)
    holder = next((vars(cls)["__dict__"] for cls in type(owner).__mro__ if "__dict__" in vars(cls)), None)
    own = holder.__get__(owner) if isinstance(holder, (GetSetDescriptorType, MemberDescriptorType)) else {}
    return own.get(name, vars(type(owner)).get(name, _UNKNOWN))


def _concatenate(*texts: str) -> str:
    return "".join(texts)


def _joined(parts: list[_Path | None], join: Callable[..., str]) -> _Path | None:
    known = [part for part in parts if part]
    if not known or len(known) < len(parts):
        return None
    text = join(*(part.text for part in known))
    is_from_here = known[0].is_from_here and text.startswith(known[0].text)
    return _Path(text, is_from_here) if len(text) < LONGEST_PATH else None


def _above(path: _Path, levels: int) -> _Path:
    parents = PurePath(path.text).parents
    return replace(path, text=str(parents[min(levels, len(parents)) - 1])) if parents else path
