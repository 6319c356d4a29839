"""Finds the notebook's settings that no library's file lists. Each travels, or the job is refused."""

import ast
import builtins
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...errors import TrainerError
from ...runtime import libraries
from ...runtime.libraries import unlisted
from ...runtime.libraries.unlisted import known
from ...runtime.libraries.unlisted.effects import effects_of, may_set, path_of
from ...runtime.libraries.unlisted.places import value_at
from ...runtime.libraries.unlisted.uses import Step, Use, resolved, steps_in
from ...runtime.variables import names, own_modules
from ...runtime.variables.bulk import of_classes
from ...runtime.variables.definitions import is_definition, is_import
from ...runtime.variables.inputs import Needs
from ...runtime.variables.packing import Packer
from ...runtime.variables.singletons import reduce_global
from ..environment import packages
from ..results import stale_settings
from . import history, module_settings
from .history import History

_SCALARS = (bool, int, float, complex, str, bytes, type(None))


@dataclass
class _Reading:
    """What the cells so far may have set."""

    of: History
    cells: int = 0
    paths: dict[str, str | None] = field(default_factory=dict)
    plain: dict[Use, None] = field(default_factory=dict)
    helpers: dict[Use, None] = field(default_factory=dict)
    """The uses inside functions, including those of the cells that have run as jobs."""


_latest = [_Reading(History())]
_assigned_in_sessions: dict[Path, set[str]] = {}


def _uses_in(steps: Iterable[Step], paths: dict[str, str | None], namespace: dict[str, Any]) -> list[Use]:
    return [use for use in resolved(steps, paths, lambda name: path_of(namespace.get(name))) if may_set(use)]


def _read_history(namespace: dict[str, Any]) -> _Reading:
    """Read only the new cells, unless one has an import, which gives a meaning to names in earlier functions."""
    past, reading = history.of(namespace), _latest[0]
    if reading.of is not past or past.last_import > reading.cells:
        reading = _latest[0] = _Reading(past)
    for steps in past.steps[reading.cells :]:
        plain, in_jobs = (_uses_in(each, reading.paths, namespace) for each in steps)
        for use in plain:  # The latest call of a setter comes last.
            reading.plain.pop(use, None)
            reading.plain[use] = None
        reading.helpers |= dict.fromkeys(use for use in (*plain, *in_jobs) if use.owner)
    reading.cells = len(past.steps)
    return reading


class LibrarySettings:
    """Reads the earlier cells, and the job's own `cell`."""

    def __init__(self, packer: Packer, needs: Needs, cell: ast.Module, session: Path | None) -> None:
        self._packer, self._needs, self._cell, self._session = packer, needs, cell, session
        reading = _read_history(packer.namespace)
        self._paths, helpers = dict(reading.paths), list(reading.helpers)
        self._earlier = [
            use for use in (*reading.plain, *helpers) if not use.owner or use.owner in reading.of.plain_words
        ]
        words = module_settings.with_aliases(reading.of.plain_words, self._paths)
        self._earlier += module_settings.uses_behind(words, reading.of.job_words)
        self._own = _uses_in(steps_in(cell), self._paths, packer.namespace)
        sent = packer.names
        self._own += [use for use in helpers if use.owner in needs.words or use.owner in sent]
        words = module_settings.with_aliases(needs.words, self._paths)
        self._words, self._classes = words, self._classes_on_hand(reading)
        self._own += module_settings.uses_behind(words, self._classes, needs.imports)
        unlisted.to_watch[:] = dict.fromkeys([*map(self._for_the_job, self._own), *helpers])

    def would_be_missed(self, name: str) -> bool:
        """Tell whether the job may read a module's global of that name without first assigning it."""
        read, assigned = module_settings.names_behind(self._words, self._classes)
        assigned |= module_settings.assigned_in(self._cell)
        if self._session:  # Its later cells find what an earlier one has assigned.
            assigned = _assigned_in_sessions[self._session] = assigned | _assigned_in_sessions.get(self._session, set())
        may_compute_it = not read.isdisjoint({"getattr", "vars", "globals", "__dict__"})
        return name not in assigned and (name in read or may_compute_it)

    def _classes_on_hand(self, reading: _Reading) -> set[str]:
        """Name the classes of which the job may have instances. A session also keeps what its cells have made."""
        classes = of_classes(self._packer.ledger.objects.values(), lambda cls: issubclass(cls, type))
        return {base.__name__ for cls in classes for base in cls.__mro__} | (
            reading.of.job_words if self._session else set()
        )

    def _for_the_job(self, use: Use) -> Use:
        """Have the job report a call whose effect it cannot bring back, unless the notebook has that effect too."""
        if use.kind != "do" or not self._is_about_the_library(use):
            return use
        return use._replace(kind="call") if self._is_repeat(use) else use._replace(subject="", owner="")

    def _is_repeat(self, use: Use) -> bool:
        """Tell whether the latest plain call of a hidden setter was the same. A seed's generator moves on, though."""
        latest = [each.text for each in self._earlier if each.path == use.path and each.kind == "do"][-1:]
        if latest != [use.text] or "seed" in use.path.lower() or not self._hides(use):
            return False
        read = names.reads(compile(f"async def _(): print({use.text})", "<call>", "exec"))
        values = (self._packer.namespace.get(name, vars(builtins).get(name)) for name in read)
        return all(is_definition(value) or is_import(value) for value in values)

    def _is_about_the_library(self, use: Use) -> bool:
        """A setter that is handed one of the notebook's objects changes that, as `nnx.update(model, state)` does."""
        subject = self._packer.namespace.get(use.subject, vars(builtins).get(use.subject, self))
        return not use.subject or _is_plain(subject) or is_definition(subject) or "seed" in use.path.lower()

    def _hides(self, use: Use) -> list[str]:
        """Give the setters behind that use whose effect cannot be read."""
        matters = self._is_about_the_library(use) and not known.changes_no_result(use.path)
        return effects_of(use).hidden if matters else []

    def variables(self, used: set[str]) -> dict[str, Any]:
        """Give the settings to send to a job that uses those libraries. Raises `TrainerError` if it would lack one."""
        self._refuse_hidden(used)
        self._refuse_copies()
        places = [*(name for use in self._earlier for name in effects_of(use).places), *unlisted.arrived]
        repeated = {name for use in self._own for name in effects_of(use).places} if places else set()
        found = {}
        for name, value in unlisted.present(list(dict.fromkeys(places))).items():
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

    def _refuse_copies(self) -> None:
        """After `from lib import options`, the job would set something on a copy that the library knows nothing of."""
        for name in self._packer.names & self._paths.keys() if self._own else ():
            path, value = self._paths[name], self._packer.namespace.get(name)
            uses = [use for use in self._own if path and use.path.startswith((f"{path}.", f"{path}["))]
            if is_definition(value) or not any(effects_of(use).places for use in uses) or not path:
                continue
            if value_at(path) is value and not reduce_global(value):
                raise TrainerError(
                    f'"{name}" is {path}, and the job would change a copy of that. Import it inside this cell.'
                )

    def _refuse_hidden(self, used: set[str]) -> None:
        hidden = [path for use in self._earlier for path in self._hides(use) if path.partition(".")[0] in used]
        repeated = {path for use in self._own for path in effects_of(use).hidden} if hidden else set()
        if stale_settings.has_any():
            repeated |= {path for use in self._own for path in (use.path, *effects_of(use).hidden)}
            stale_settings.check_job(self._cell, used, repeated, self._session)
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
    return library in used or library in sys.stdlib_module_names or packages.is_required_by(library, used)
