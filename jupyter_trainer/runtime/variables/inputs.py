"""Packs the variables that some code needs, directly or through the notebook's functions."""

from collections.abc import Container
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from ...errors import TrainerError
from ..folder.plan import CHOICES
from . import names, own_modules
from .definitions import is_shells_own
from .packing import Packer, UnsendableError
from .parts import OF_THE_PARTS

_PICKLERS = {"pickle", "torch", "joblib", "dill", "cloudpickle"}


@dataclass
class Needs:
    """What code does with global names. `pack` adds what the functions that it meets do."""

    certain: list[str] = field(default_factory=list)
    """Read, and to be refused if they cannot travel."""
    possible: list[str] = field(default_factory=list)
    """The names that may be read, and that are left behind if they cannot travel."""
    assigned: set[str] = field(default_factory=set)
    deleted: set[str] = field(default_factory=set)
    of_helpers: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)
    literals: set[str] = field(default_factory=set)
    looks_up_text: bool = False

    def notice(self, code: CodeType) -> None:
        """Take in all that `code` uses other than the names that it plainly reads."""
        self.deleted.update(names.deletes(code))
        self.imports.update(name for scope in names.nested(code) for name in names.operands(scope, "IMPORT_NAME"))
        self.words |= names.words(code)
        self.literals.update(names.literals(code))
        if names.looks_up_text(code):
            self.looks_up_text = True
            self.possible += names.identifiers(names.literals(code))


def pack(
    packer: Packer, needs: Needs, *, extra: dict[str, Any] | None = None, strict: bool = True, done: Container[str] = ()
) -> tuple[list[str], dict[str, str]]:
    """Add each needed variable as a part. Returns the names sent, and why any others were left behind.

    `extra` holds variables that only the job is to have, and `done` the names that the packer has already.
    """
    namespace = packer.namespace | (extra or {})
    sent: dict[str, None] = {}
    left_behind: dict[str, str] = {}
    if not _PICKLERS.isdisjoint(needs.words) and not {"load", "loads"}.isdisjoint(needs.words):
        # A file may hold instances of any of the notebook's classes.
        needs.possible += [
            n for n, value in namespace.items() if isinstance(value, type) and value.__module__ == "__main__"
        ]
    certain: set[str] = set()
    certain_count = possible_count = 0
    while True:  # Each round takes the names that the functions of the last have added.
        named = needs.certain[certain_count:] + needs.possible[possible_count:] + _numbered(namespace, needs)
        certain.update(needs.certain[certain_count:])
        certain_count, possible_count = len(needs.certain), len(needs.possible)
        wanted = [
            name
            for name in dict.fromkeys(named)
            if name in namespace and name not in sent and name not in left_behind and name not in done
            if not is_shells_own(name, namespace[name])
        ]
        if not wanted:
            break
        for name in wanted:
            value = namespace[name]
            try:
                packer.add(name, value)
            except UnsendableError as error:
                left_behind[name] = error.explain(_label(name), value, packer.namespace)
                continue
            sent[name] = None
            certain |= _follow_definitions(packer, needs, is_certain=name in certain)
            if needs.looks_up_text and type(value) is str and len(value) < 1024:
                needs.possible += names.identifiers([value])
    refused = [f'Cannot send "{_label(name)}": {why}.' for name, why in left_behind.items() if name in certain]
    if strict and refused:
        place = "function" if extra and not extra.keys() <= {CHOICES, OF_THE_PARTS} else "cell"
        advice = f" Create {'them' if refused[1:] else 'it'} inside the {place}."
        raise TrainerError(" ".join(refused) + advice)
    return list(sent), left_behind


def _follow_definitions(packer: Packer, needs: Needs, *, is_certain: bool) -> set[str]:
    """Add the globals of the functions just packed, and the names under which `pickle` would look for them.

    Returns those that it has added as certain.
    """
    known = len(needs.certain)
    for function in packer.functions:
        needs.notice(function.__code__)
        for name in names.reads(function.__code__):
            needs.of_helpers.add(name)
            (needs.certain if is_certain and name not in needs.assigned else needs.possible).append(name)
    for definition in (*packer.functions, *packer.classes):
        name, _, inner = definition.__qualname__.partition(".")
        if packer.namespace.get(name) is definition or (inner and isinstance(packer.namespace.get(name), type)):
            needs.possible += [name] if isinstance(definition, type) or not inner else []
    packer.definitions += [*packer.functions, *packer.classes]
    packer.functions.clear()
    packer.classes.clear()
    return set(needs.certain[known:])


def _numbered(namespace: dict[str, Any], needs: Needs) -> list[str]:
    """Return the variables that code such as `globals()[f"model{i}"]` may read."""
    stems = needs.literals - {"", "_", "_i"} if needs.looks_up_text else ()
    return [name for name in namespace if name.rstrip("0123456789") in stems] if stems else []


def _label(name: str) -> str:
    if name.startswith(own_modules.STATE):
        return own_modules.label(name)
    return name.strip("_") if name.startswith("__") and name.endswith("__") else name
