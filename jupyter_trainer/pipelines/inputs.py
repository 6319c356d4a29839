"""A stored job's inputs as Python source: imports, literals, definitions, and a pickle of the rest."""

import ast
import builtins
import inspect
import io
import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any

from .. import console
from ..capture.inputs import origins
from ..errors import OptionError, TrainerError, did_you_mean
from ..jobs import home_size
from ..jobs.folder import JobFolder
from ..runtime.folder.plan import CHOICES
from ..runtime.libraries import datasets
from ..runtime.variables import names, own_modules
from ..runtime.variables.definitions import is_definition
from ..runtime.variables.packing import Package
from ..runtime.variables.references import Walker
from ..runtime.variables.store import Store
from ..runtime.variables.unpacking import Unpacker

_LONGEST_LITERAL = 2000


class Inputs:
    """A job's inputs, sorted by how they are written. Raises `TrainerError` for a variable that cannot be exported."""

    def __init__(self, folder: JobFolder, trial: dict[str, int], parameters: Sequence[str], is_lazy: bool) -> None:
        """`is_lazy` is whether annotations are left unevaluated."""
        self._is_lazy = is_lazy
        home_size.require_data(folder)
        if folder.storing.exists():
            raise TrainerError(f"The inputs of job {folder.name} have not all been stored. Run its cell again.")
        package = Package.from_bytes(folder.inputs.read_bytes())
        if "parts" in package.about:
            raise TrainerError(
                "An export cannot scatter or gather. Run the cell without those options, and export that."
            )
        self.values: dict[str, Any] = {"__name__": "__main__"}
        unpacker = Unpacker(package, Store(folder.data), self.values)
        for name, value in unpacker.load():
            if problem := unpacker.problem(value):
                raise TrainerError(f'"{name}" cannot be loaded here: {problem}. Export from the job\'s notebook.')
            self.values[name] = value
        if state := own_modules.take_from(self.values):
            changed = ", ".join(map(own_modules.label, state))
            console.warn(f"The export lacks {changed} as the notebook had set it. Set it inside the cell.")
        choices = self.values.pop(CHOICES, {})
        self.values.update({name: choices[name][index] for name, index in trial.items()})
        self._own = {name: value for name, value in self.values.items() if name not in ("__name__", "__builtins__")}
        self._about, self._sources = package.about, unpacker.sources
        self.sizes: dict[str, int] = package.about["sizes"]
        self.parameters = {name: self._parameter(name) for name in parameters}
        self.imports: dict[str, str] = {f"#{name}": f"import {name}" for name in unpacker.extras.get("submodules", ())}
        self.literals: dict[str, str] = {}
        self.definitions: dict[str, str] = {}
        self.pickled: dict[str, Any] = {}
        self._visited = set(self.parameters)
        for name in self._own:
            self._take(name)
        self.data = self._pickle()

    def _parameter(self, name: str) -> Any:
        if name not in self._own:
            advice = did_you_mean(name, self._own) or f" It has: {', '.join(self._own) or 'none'}."
            raise OptionError(f"--param {name}: the job took no such variable from the notebook.{advice}")
        value = self._own[name]
        if type(value) not in (bool, int, float, str, list, dict) or not _is_literal(value):
            raise OptionError(
                f"--param {name} is a {type(value).__name__}. Give a number, text, or a small list or dict."
            )
        return value

    def _take(self, name: str) -> None:
        if name in self._visited:
            return
        self._visited.add(name)
        value = self._own.get(name, self)
        if line := self._about.get("imports", {}).get(name) or origins.import_line(name, value):
            self.imports[name] = line
        elif _is_literal(value) and not self._is_shared(name, value):
            self.literals[name] = f"{name} = {value!r}"
        elif (value is self or callable(value)) and (text := self._source(name, value)):
            self._define(name, text)
            self.definitions[name] += "".join(f"\n{line}" for line in _corrections(name, value, text))
        elif value is not self:
            self.pickled[name] = value

    def _is_shared(self, name: str, value: Any) -> bool:
        """Tell whether part of a value is also reached from another variable, which its `repr` would not show."""
        walker = Walker(self.values)
        parts = {id(part) for part, _ in walker.walk(value) if isinstance(part, (list, dict, set))}
        others = ((each, other) for each, other in self._own.items() if each != name and not is_definition(other))
        return bool(parts and walker.reaching(others, parts))

    def _define(self, name: str, text: str) -> None:
        """Add a definition, after those that its statement needs, such as base classes and decorators."""
        for needed in _needed_at_once(ast.parse(text), self._is_lazy):
            self._take(needed)
            is_known = any(needed in each for each in (self.imports, self.literals, self.definitions, self.parameters))
            if not is_known and not hasattr(builtins, needed):
                raise TrainerError(
                    f"The definition of {name} needs {needed}, which cannot be written before it. "
                    f"If that is a plain value, run the job with --in {needed}; else define {name} inside the cell."
                )
        self.definitions[name] = text
        for later in names.reads(compile(text, name, "exec")):
            self._take(later)

    def _source(self, name: str, value: Any) -> str | None:
        if (value is self or isinstance(value, type)) and name in self._about.get("classes", {}):
            return str(self._about["classes"][name])
        found = [
            (file, lines, text)
            for file, source in self._sources.items()
            for each, lines, text in origins.statements(source)
            if each == name
        ]
        if value is not self and not is_definition(value):
            return None
        # Of several that have had the name, the one whose code this is.
        code = getattr(inspect.unwrap(value), "__code__", None)
        exact = [
            text for file, lines, text in found if code and file == code.co_filename and code.co_firstlineno in lines
        ]
        decorated = [text for _, _, text in found if value is self or text.startswith("@")]
        return next(iter(exact or decorated[-1:]), None)

    def _name_of(self, definition: Any) -> str:
        """Find the name that a definition has in the script."""
        name = next((each for each in self.definitions if self._own.get(each) is definition), definition.__qualname__)
        self._take(name)
        if name not in self.definitions or self._own.get(name, definition) is not definition:
            raise pickle.PicklingError(f"it holds {definition.__qualname__}, which no top-level def or class names")
        return name

    def _pickle(self) -> bytes:
        inputs = self

        class Pickler(pickle.Pickler):
            def persistent_id(self, obj: Any) -> str | None:
                if not isinstance(obj, (type, FunctionType)) or obj.__module__ != "__main__":
                    return None
                return inputs._name_of(obj)

            def reducer_override(self, obj: Any) -> Any:
                return datasets.with_its_rows(obj) or NotImplemented

        for count in range(1, len(self.pickled) + 1):
            name, data = list(self.pickled)[count - 1], io.BytesIO()
            try:
                Pickler(data, 4).dump(self.pickled if count == len(self.pickled) else self.pickled[name])
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise TrainerError(f'"{name}" cannot be exported: {error}. Create it inside the cell.') from None
        return data.getvalue() if self.pickled else b""


def _corrections(name: str, value: Any, text: str) -> Iterator[str]:
    """Statements for what the notebook has set since the definition, or that it took from variables at the time."""
    nodes = list(ast.walk(ast.parse(text)))
    if isinstance(value, FunctionType):
        defaults = [
            each for node in nodes if isinstance(node, ast.arguments) for each in node.defaults + node.kw_defaults
        ]
        if any(isinstance(part, ast.Name) for each in defaults if each for part in ast.walk(each)):
            kept = {key: getattr(value, key) for key in ("__defaults__", "__kwdefaults__")}
            yield from (f"{name}.{key} = {held!r}" for key, held in kept.items() if held and _is_literal(held))
    elif isinstance(value, type):
        written = {ast.unparse(node) for node in nodes if isinstance(node, (ast.Assign, ast.AnnAssign))}
        for key, held in vars(value).items():
            is_as_written = any(
                each.startswith((f"{key} ", f"{key}:")) and each.endswith(f"= {held!r}") for each in written
            )
            if (
                isinstance(held, FunctionType)
                and key[0] != "_"
                and held.__name__ != key
                and key not in _bound(nodes)
                and f"def {key}(" not in text
            ):
                raise TrainerError(
                    f"{name}.{key} was set after the class was defined. Put it in the class, and run the job again."
                )
            if key[0] != "_" and _is_literal(held) and not is_as_written:
                yield f"{name}.{key} = {held!r}"


def _bound(nodes: Iterable[ast.AST]) -> set[str]:
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _is_literal(value: Any) -> bool:
    with suppress(Exception):  # A value that does not survive its repr is pickled.
        if type(value) in (bool, int, float, str, bytes, list, dict, tuple, set, type(None)):
            return len(text := repr(value)) < _LONGEST_LITERAL and _alike(ast.literal_eval(text), value)
    return False


def _alike(copy: Any, value: Any) -> bool:
    """Compare two values and their types, as a subclass may print like its base."""
    if type(copy) is not type(value):
        return False
    if isinstance(value, dict):
        return _alike(list(copy.items()), list(value.items()))
    return all(map(_alike, copy, value)) if isinstance(value, (list, tuple)) else bool(copy == value)


def _needed_at_once(node: ast.AST, is_lazy: bool, own: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yield the names that a statement reads outside the bodies of functions."""
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id not in own:
        yield node.id
    if isinstance(node, (ast.ClassDef, ast.ListComp, ast.DictComp, ast.SetComp, ast.GeneratorExp)):
        own |= _bound(ast.walk(node)) | {each.name for each in getattr(node, "body", ()) if hasattr(each, "name")}
    for field, value in ast.iter_fields(node):
        is_body = field == "body" and isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda))
        if not is_body and not (is_lazy and field in ("annotation", "returns")):
            for child in value if isinstance(value, list) else [value]:
                yield from _needed_at_once(child, is_lazy, own) if isinstance(child, ast.AST) else ()
