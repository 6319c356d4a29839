"""Finds what the functions and methods of the user's own modules may set and read. Nothing is run."""

import ast
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from ...runtime.libraries.unlisted.effects import may_set, path_of
from ...runtime.libraries.unlisted.uses import Use, resolved, steps_in
from ...runtime.variables import own_modules
from ..files.modules import MOST_FILES, find_modules
from .history import words_in

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_CONSTRUCTORS = {"__new__", "__init__", "__post_init__"}
_OWN = "__main__"
"""Paths into the module itself begin with this, so that none is taken for a library's."""


@dataclass
class _Function:
    name: str
    words: set[str]
    """The names and attributes in its text."""
    uses: list[Use] = field(default_factory=list)
    cls: str = ""
    is_hook: bool = False
    """Whether it is a method that Python or a base class may call without the user's code naming it."""

    assigns: set[str] = field(default_factory=set)

    def may_run(self, words: set[str], classes: set[str]) -> bool:
        if not self.cls:
            return self.name in words
        if self.name in _CONSTRUCTORS:
            return self.cls in words
        return (self.cls in words or self.cls in classes) and (self.is_hook or self.name in words)


def uses_behind(words: Iterable[str], classes: set[str], imports: Iterable[str] = ()) -> list[Use]:
    """Give the settings that code with those words may make through the user's modules.

    `classes` names the classes whose instances it may have. `imports` may name modules that only a job will import.
    """
    functions = _imported_functions()
    if unimported := [name for name in imports if name not in sys.modules]:
        sources = find_modules(Path.cwd(), unimported, [], MOST_FILES).sources
        functions += [each for path in sources if path.suffix == ".py" for each in _read("", path.read_bytes())]
    if not any(each.uses for each in functions):
        return []
    return [use for each in _reached(functions, words, classes) for use in each.uses]


def names_behind(words: set[str], classes: set[str]) -> tuple[set[str], set[str]]:
    """Give the names that code with those words may use through the user's modules, and those that it may assign."""
    reached = _reached(_imported_functions(), words, classes)
    return words.union(*(each.words for each in reached)), set[str]().union(*(each.assigns for each in reached))


def assigned_in(code: ast.AST) -> set[str]:
    """Name the globals and attributes that the code assigns."""
    nodes = list(ast.walk(code))
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    stored = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return attributes | {
        name for node in nodes if isinstance(node, ast.Global) for name in node.names if name in stored
    }


def _imported_functions() -> list[_Function]:
    return [each for name in own_modules.imported() for each in _read(name, own_modules.imported_text(name))]


def _reached(functions: list[_Function], words: Iterable[str], classes: set[str]) -> list[_Function]:
    words, found = set(words), list[_Function]()
    while reached := [each for each in functions if each.may_run(words, classes)]:
        functions = [each for each in functions if not each.may_run(words, classes)]
        words.update(*(each.words for each in reached))
        found += reached
    return found


@lru_cache(maxsize=2 * MOST_FILES)
def _read(module: str, source: bytes) -> list[_Function]:
    try:
        body = list(_statements(ast.parse(source).body))
    except (SyntaxError, ValueError):  # Its import says so.
        return []
    paths: dict[str, str | None] = {}
    list(resolved((step for node in body for step in steps_in(node, package=_OWN)), paths, lambda name: None))
    live = getattr(sys.modules.get(module), "__dict__", {})
    paths = {name: path_of(live.get(name)) or path or f"{_OWN}.{name}" for name, path in paths.items()}

    def function(node: ast.stmt, name: str, cls: str = "", *, is_hook: bool = False) -> _Function:
        uses = resolved(steps_in(node, package=_OWN), dict(paths), lambda name: None)
        words = with_aliases(words_in([node]), paths)
        return _Function(name, words, list(filter(may_set, uses)), cls, is_hook, assigned_in(node))

    found = []
    for node in body:
        if isinstance(node, _FUNCTIONS):
            found.append(function(node, node.name))
        elif isinstance(node, ast.ClassDef):
            methods = [each for each in node.body if isinstance(each, _FUNCTIONS)]
            for each in methods:
                found.append(function(each, each.name, node.name, is_hook=bool(node.bases) or each.name[:2] == "__"))
            others = [*node.bases, *(each for each in node.body if each not in methods)]
            found.append(_Function(node.name, with_aliases(words_in(others), paths)))
        elif isinstance(node, ast.Assign):  # It may be an instance of a class, or a table of functions.
            found += [_Function(name, words_in([node.value])) for name in words_in(node.targets)]
    return found


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Give a module's statements, with those under `if` and `try` in the place of these."""
    for node in body:
        yield from _statements([*node.body, *node.orelse]) if isinstance(node, (ast.If, ast.Try)) else [node]


def with_aliases(words: set[str], paths: dict[str, str | None]) -> set[str]:
    """Add the original name of each word that `import ... as` or an assignment has bound."""
    return words | {path.rpartition(".")[2] for word in words & paths.keys() if (path := paths[word])}
