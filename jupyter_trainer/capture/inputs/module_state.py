"""Adds what a cell needs besides variables: the state of modules and libraries, and imports made for their effect."""

import ast
import sys
from pathlib import Path
from typing import Any

from ...errors import TrainerError
from ...runtime import libraries
from ...runtime.variables import inputs, own_modules
from ...runtime.variables.inputs import Needs
from ...runtime.variables.packing import Packer
from ..environment import packages
from ..files.modules import MOST_FILES, find_modules
from ..results import stale_settings
from . import history
from .library_settings import LibrarySettings


class ModuleState:
    """Adds that state to the `packer`, and those imports to `needs`."""

    def __init__(self, packer: Packer, needs: Needs, cell: ast.Module, session: Path | None) -> None:
        self.warnings: list[str] = []
        self.sent: dict[str, Any] = {}
        own = own_modules.imported()
        effects = [
            name for name in history.of(packer.namespace).imports_for_effect() if _may_matter(name, own, packer, needs)
        ]
        effects += [
            top
            for top in libraries.FILES
            if sys.modules.get(top) and libraries.library(top).patched() & _libraries_of(packer, needs)
        ]
        needs.imports.update(effects)
        used = _used_among(own, packer.modules | needs.imports)
        self.imports = list(dict.fromkeys([*used, *effects]))
        """The modules for the job to import ahead of the cell."""
        self._pack_state(packer, needs, used, LibrarySettings(packer, needs, cell, session))

    def _pack_state(self, packer: Packer, needs: Needs, modules: list[str], settings: LibrarySettings) -> None:
        state = own_modules.changes(modules)
        for top in _libraries_of(packer, needs) & libraries.FILES.keys() & sys.modules.keys():
            library = libraries.library(top)
            state |= {own_modules.variable_for(top, path): value for path, value in library.values().items()}
            needs.literals.update(library.files())
            needs.imports.update(library.imports())
        sendable, objections = own_modules.sendable(state, packer.objection)
        sendable |= settings.variables(_libraries_of(packer, needs) | stale_settings.libraries_of(modules))
        more = Needs(possible=list(sendable))
        sent, _ = inputs.pack(packer, more, extra=sendable, strict=False, done=packer.names) if sendable else ([], {})
        needs.imports |= more.imports
        needs.literals |= more.literals
        self.sent = {name: sendable[name] if name in sendable else packer.namespace[name] for name in sent}
        for name, error in objections.items():
            label = own_modules.label(name)
            why = error.explain(label, state[name], packer.namespace)
            if not label.startswith(tuple(f"{module}." for module in modules)):
                self.warnings.append(
                    f"The job gets {label} as its import leaves it, since {why}. Set it inside the cell."
                )
            elif settings.would_be_missed(label.rpartition(".")[2]):
                raise TrainerError(f"Cannot send {label}, which the notebook has set: {why}. Set it inside the cell.")


def _libraries_of(packer: Packer, needs: Needs) -> set[str]:
    return {name.partition(".")[0] for name in packer.modules | needs.imports}


def _used_among(own: dict[str, Path], imports: set[str]) -> list[str]:
    """Return the user's modules that those imports lead to."""
    if not own:
        return []
    sources = find_modules(Path.cwd(), imports, [], MOST_FILES).sources
    return [name for name, path in own.items() if path in sources]


def _may_matter(module: str, own: dict[str, Path], packer: Packer, needs: Needs) -> bool:
    """Tell whether the module is the user's, or part of a library that the job uses, or an extension of one."""
    used = _libraries_of(packer, needs)
    top = module.partition(".")[0]
    if module in own:
        return True
    return module != top if top in used else packages.extends(top, used)
