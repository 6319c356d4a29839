"""The settings that the notebook has made and that no library's file carries. Each travels, or the job is refused."""

import ast
import builtins
import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from ..errors import TrainerError
from ..runtime import libraries
from ..runtime.libraries import unlisted
from ..runtime.libraries.unlisted import known
from ..runtime.libraries.unlisted.effects import effects_of, may_set, path_of
from ..runtime.libraries.unlisted.uses import Step, Use, resolved, steps_in
from ..runtime.variables import own_modules
from ..runtime.variables.definitions import is_definition
from ..runtime.variables.inputs import Needs
from ..runtime.variables.packing import Packer
from . import environment, history

_SCALARS = (bool, int, float, complex, str, bytes, type(None))


class LibrarySettings:
    """Reads the earlier cells, and the job's own `cell`."""

    def __init__(self, packer: Packer, needs: Needs, cell: ast.Module) -> None:
        self._packer, self._needs, namespace = packer, needs, packer.namespace
        paths: dict[str, str | None] = {}

        def uses_in(steps: Iterable[Step]) -> list[Use]:
            return [use for use in resolved(steps, paths, lambda name: path_of(namespace.get(name))) if may_set(use)]

        self._earlier: list[Use] = []
        of_jobs: list[Use] = []
        for text in history.cells_of(namespace):
            self._earlier += uses_in(_steps_of(text, in_jobs=False))
            of_jobs += uses_in(_steps_of(text, in_jobs=True))
        self._own = uses_in(steps_in(cell))
        helpers = [use for use in (*self._earlier, *of_jobs) if use.owner]
        called = set().union(*map(_names_in, history.cells_of(namespace))) if helpers else set()
        self._earlier = [use for use in dict.fromkeys(self._earlier) if not use.owner or use.owner in called]
        self._own += [use for use in helpers if use.owner in needs.words | packer.names]
        # What an earlier cell has set too is lost to nobody, and so needs no warning from the job.
        made = {use.path for use in self._earlier}
        own = [use._replace(kind="call") if use.path in made and self._hides(use) else use for use in self._own]
        unlisted.to_watch[:] = dict.fromkeys([*own, *helpers])

    def _hides(self, use: Use) -> list[str]:
        """Give the setters behind that use whose effect cannot be read. One that is handed an object changes that."""
        subject = self._packer.namespace.get(use.subject, vars(builtins).get(use.subject, self))
        is_of_library = not use.subject or _is_plain(subject) or is_definition(subject) or "seed" in use.path.lower()
        return effects_of(use).hidden if is_of_library and not known.changes_no_result(use.path) else []

    def variables(self, used: set[str]) -> dict[str, Any]:
        """Give the settings to send to a job that uses those libraries. Raises `TrainerError` if it would lack one."""
        self._refuse_hidden(used)
        names = [*(name for use in self._earlier for name in effects_of(use).places), *unlisted.arrived]
        repeated = {name for use in self._own for name in effects_of(use).places} if names else set()
        found = {}
        for name, value in unlisted.present(list(dict.fromkeys(names))).items():
            library, label = name.partition(":")[0].partition(".")[0], unlisted.label(name)
            if unlisted.is_credential(name, value):
                problem = "it is a credential, which a job's folder does not store. Give it with --secret-env, and set"
            elif not (_is_plain(value) or _may_use(library, used)):
                continue
            elif error := self._packer.objection(value):
                problem = f"{error.explain(label, value, self._packer.namespace)}. Set"
            else:
                found[own_modules.STATE + name] = value
                continue
            if library in used and name not in repeated and not known.changes_no_result(name):
                raise TrainerError(f"Cannot send {label}, which an earlier cell has set: {problem} it inside the cell.")
        return found

    def _refuse_hidden(self, used: set[str]) -> None:
        hidden = [path for use in self._earlier for path in self._hides(use) if path.partition(".")[0] in used]
        repeated = {path for use in self._own for path in effects_of(use).hidden} if hidden else set()
        if missing := [path for path in dict.fromkeys(hidden) if path not in repeated]:
            raise TrainerError(
                f"An earlier cell has called {', '.join(missing)}. What that sets stays inside the library, where it "
                "cannot be read, so the job would lack it. Repeat the call inside this cell."
            )
        texts = self._needs.literals | self._needs.words
        for top in sorted(used & libraries.FILES.keys() & sys.modules.keys()):
            if problem := libraries.library(top).obstacle(texts):
                raise TrainerError(problem)


def _is_plain(value: Any, depth: int = 3) -> bool:
    """Tell whether it is built-in data, which a job can load whatever libraries it has."""
    if type(value) in (list, tuple, set, frozenset, dict) and depth and len(value) < 1000:
        return all(_is_plain(each, depth - 1) for each in (value.items() if type(value) is dict else value))
    return type(value) in _SCALARS


def _may_use(library: str, used: set[str]) -> bool:
    return library in used or library in sys.stdlib_module_names or environment.is_required_by(library, used)


@lru_cache(maxsize=8192)
def _steps_of(cell: str, *, in_jobs: bool) -> list[Step]:
    """Give the steps of a cell's plain code, or of the code that it has run as a job."""
    return [step for statement in history.code_of(cell, in_jobs=in_jobs) for step in steps_in(statement)]


@lru_cache(maxsize=4096)
def _names_in(cell: str) -> set[str]:
    statements = history.code_of(cell, in_jobs=False)
    return {node.id for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Name)}
