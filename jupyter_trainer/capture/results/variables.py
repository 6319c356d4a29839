"""Decodes what a job sent back, and only then changes anything."""

import json
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ...runtime import libraries
from ...runtime.folder.layout import Layout
from ...runtime.variables import models, own_modules
from ...runtime.variables.bulk import without_collecting
from ...runtime.variables.definitions import is_definition
from ...runtime.variables.ledger import Ledger
from ...runtime.variables.memory import for_each
from ...runtime.variables.packing import Package
from ...runtime.variables.parts import OF_THE_PARTS
from ...runtime.variables.patches import Patch, in_order
from ...runtime.variables.references import Walker
from ...runtime.variables.reply import PATCHES, VALUE
from ...runtime.variables.store import Store
from ...runtime.variables.successors import SUCCESSORS, put_in_place
from ...runtime.variables.unpacking import Unpacker
from ..files import returned
from ..spread import receiving
from . import compile_cache
from .copied_parts import CopiedParts
from .results import Results as Results

BEFORE_PULL = "_before_pull"
"""The variable that keeps the notebook's values which results have displaced."""

_log = logging.getLogger(__name__)


def in_place(layout: Layout, namespace: dict[str, Any], ledger: Ledger) -> Results:
    """Make the job's changes to the very objects that were sent."""
    results = Results(ledger)
    about: dict[str, Any] = {}
    if layout.results.exists():  # First, as a library that the results bring in may read these when it is imported.
        with layout.results.open("rb") as file, suppress(ValueError):  # Loading says that it is damaged.
            about = json.loads(file.readline())
    set_environment(about.get("environment", {}))
    _receive(layout, namespace, results, spared=set())
    if folder := about.get("folder"):
        _enter(folder, about["is_folder_in_project"], results)
    return results


def unbind_outdated(results: Results, namespace: dict[str, Any], at_sending: Mapping[str, Any]) -> None:
    """Unbind the names whose new values did not arrive, so that no later cell takes the old ones for those."""
    if results.failures or results.losses or results.unread:  # The cell raises, and its inputs serve for another try.
        return
    for name in (*results.unsent, *results.unloaded):
        if name in namespace and at_sending.get(name, results) is namespace[name]:
            namespace.setdefault(BEFORE_PULL, {})[name] = namespace.pop(name)
            results.warnings.append(f'The earlier value of {name} is now {BEFORE_PULL}["{name}"].')


def _enter(folder: str, is_in_project: bool, results: Results) -> None:
    """Follow the cell into another working folder."""
    try:
        if is_in_project:  # An empty folder does not come back with the files.
            os.makedirs(folder, exist_ok=True)
        os.chdir(folder)
    except OSError as error:
        results.notes.append(f"The notebook stays in its folder, as it cannot enter {folder}: {error.strerror}.")


def set_environment(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def on_a_copy(layout: Layout, namespace: dict[str, Any], *, patch_definitions: bool) -> Results:
    """Make them to a fresh load of the inputs, so that each changed variable is a complete new value.

    Classes and functions that this process still has are not copied, and are changed only if asked.
    """
    inputs = Unpacker(
        Package.from_bytes(layout.inputs.read_bytes()), Store(layout.data), namespace, takes_namesakes=True
    )
    results = Results()
    results.inputs = {name: value for name, value in inputs.load() if not inputs.problem(value)}
    own_modules.take_from(results.inputs)
    results.ledger = inputs.ledger
    results.edited = [name for name, value in results.inputs.items() if differs(namespace.get(name, value), value)]
    _receive(layout, namespace, results, spared=set() if patch_definitions else inputs.reused, broken=inputs.broken)
    for name in results.changed:
        if name not in results.inputs:
            results.failures.append(f'"{name}" did not come back, as what was sent can no longer be loaded here.')
        elif not isinstance(results.inputs[name], type):
            results.values[name] = results.inputs[name]
    results.changed = []
    results.inputs.pop(OF_THE_PARTS, None)
    receiving.receive(layout, namespace, results, None)
    for cls in dict.fromkeys(inputs.classes):
        current = namespace.get(cls.__qualname__, cls)
        is_redefined = current is not cls and is_definition(current) and cls.__qualname__ not in results.values
        if is_redefined and (holders := Walker(namespace).reaching(results.values.items(), {id(cls)})):
            results.warnings.append(
                f"{cls.__qualname__} was redefined after the job was sent. The new definition is untouched, "
                f"and {', '.join(holders)} came back with the earlier one."
            )
    return results


def differs(one: Any, other: Any, depth: int = 8) -> bool:
    """Tell whether two nests of dicts, lists and sets visibly differ. Other objects inside are taken to be alike."""
    if type(one) is not type(other) or not depth:
        return False
    if isinstance(one, (dict, list, set)) and len(one) != len(other):
        return True
    if isinstance(one, dict):
        one, other = list(one.values()), list(other.values())
    if isinstance(one, list):
        return any(differs(mine, theirs, depth - 1) for mine, theirs in zip(one, other, strict=True))
    return isinstance(one, (int, float, str)) and repr(one) != repr(other)


@without_collecting()
def _receive(layout: Layout, namespace: dict[str, Any], results: Results, spared: set[int], broken: Any = None) -> None:
    """Fill in `results` from the reply, and change its objects but for those whose id is in `spared`."""
    if not layout.results.exists():
        return
    package = Package.from_bytes(layout.results.read_bytes())
    results.shown, results.answers = package.about.get("shown"), package.about.get("answers", [])
    if not package.index:
        return
    results.warnings += package.about["warnings"]
    results.changed, results.deleted = package.about["changed"], package.about["deleted"]
    results.losses, results.unread = package.about.get("losses", []), package.about.get("unread", "")
    results.unsent, results.stale = package.about.get("unsent", []), package.about.get("stale", {})
    reply = Unpacker(package, Store(layout.data), namespace, results.ledger)
    reply.broken.update(broken or {})
    results.sizes, results.reply = package.about["sizes"], reply if "session" in package.about else None
    reply.moved_files = returned.bring_value_files(layout, package.about.get("files", {}), results.warnings)
    patches = _decode(reply, results, package.about.get("weights", []))
    results.module_state = own_modules.take_from(results.values)
    results.refilled = package.about.get("refilled", [])
    _write_memory(reply, results)
    parts = CopiedParts(namespace, reply, patches) if results.ledger and not results.inputs else None
    results.patched = {id(patch.target) for patch in patches} - spared
    for step in in_order([patch for patch in patches if id(patch.target) in results.patched]):
        try:
            step.apply()
        except Exception as error:
            where = _where(step.target, namespace, results)
            results.failures.append(f"A change to {where} could not be made: {type(error).__name__}: {error}.")
    if parts:
        results.losses += parts.problems(results.changed, results.values)
    successors, earlier = results.values.pop(SUCCESSORS, {}), reply.ledger.objects
    if successors and not results.inputs:
        _replace([(earlier[n], new) for n, new in successors.items() if n in earlier], namespace, results)
    _settle(reply, results, has_several_ranks=package.about.get("ranks", 1) > 1)
    results.environment = package.about.get("environment", {})
    reply.keep_notes(PATCHES)  # A patch makes its tensor only now.
    results.notes += _notes(reply, _changed_models(namespace, results) if reply.notes_by_part[PATCHES] else [])
    results.settings = reply.extras["random"]
    if artifacts := reply.extras.get("compiled"):
        compile_cache.keep(reply.store.get(artifacts))


def _replace(pairs: list[tuple[Any, Any]], namespace: dict[str, Any], results: Results) -> None:
    """Give the new objects to the holders of the old ones that the job was not sent."""
    before = {name: value for name, value in namespace.items() if name not in results.deleted} | results.values
    after = dict(before)
    results.losses += [
        f"{path} keeps its old value, which cannot be changed in place. Name its holder in the cell too."
        for path in put_in_place(pairs, after, namespace)
    ]
    results.values |= {name: value for name, value in after.items() if value is not before[name]}


def _settle(reply: Unpacker, results: Results, *, has_several_ranks: bool) -> None:
    arrival = libraries.Arrival(is_job=False, has_several_ranks=has_several_ranks)
    for library in libraries.imported():
        try:
            if library.settle:
                library.settle(list(reply.ledger.objects.values()), arrival)
        except Exception as error:
            _log.exception("A library's objects could not be settled.")
            results.warnings.append(
                f"A Trainer or Accelerator still has the job's devices and ranks ({type(error).__name__}: {error}). "
                "Make a new one for the model."
            )


def _decode(reply: Unpacker, results: Results, weights: list[int]) -> list[Patch]:
    """Put the values in `results`, and return the patches that are whole.

    What cannot be loaded is a failure if it costs some of the `weights`. So is any change.
    """
    patches: list[Patch] = []
    unloaded: list[str] = []
    for name, value in list(reply.load()):
        if name == PATCHES and not reply.broken:
            patches += value
        elif name == PATCHES and isinstance(value, list):
            for patch in value:
                content = [part for key, part in vars(patch).items() if key != "target"]
                if not (problem := reply.problem(content)):
                    patches.append(patch)
                    continue
                where = _where(patch.target, reply.namespace, results)
                results.failures.append(f"A change to {where} cannot be loaded here: {problem}.")
        elif name == VALUE:
            results.value = None if reply.problem(value) else value
        elif name == SUCCESSORS:
            results.values[name] = {number: new for number, new in value.items() if not reply.problem(new)}
        elif problem := reply.problem(value):
            results.unloaded[name] = problem
            unloaded.append(f'"{name}" cannot be loaded here: {problem.rstrip(".")}.')
        else:
            results.values[name] = value
    results.is_partial = bool(unloaded)
    if unloaded and _lacks_weights(reply, weights, [*results.values.values(), *patches]):
        results.failures += unloaded
    else:
        results.warnings += [f"{text} Install what it needs and `%train pull`." for text in unloaded]
    return patches


def _lacks_weights(reply: Unpacker, weights: list[int], arrived: list[Any]) -> bool:
    """Tell whether any of the objects with those numbers is missing from what has arrived."""
    found = models.weights_in(arrived, reply.namespace)
    return any(id(reply.ledger.objects.get(number)) not in found for number in weights)


def _write_memory(reply: Unpacker, results: Results) -> None:
    writes, blocks = reply.extras["writes"], reply.ledger.blocks
    for pieces in writes.values():
        for _, blob in pieces:
            reply.store.check(blob)
    owned = {number: blocks[number] for number in writes if blocks[number].owner is not None}
    try:
        for_each(lambda number: owned[number].write(reply.store, writes[number]), owned)
    except RuntimeError as error:  # From a device.
        names = ", ".join(results.changed) or "a tensor"
        results.failures.append(f"The changes to {names} could not be made: {type(error).__name__}: {error}.")


def _changed_models(namespace: dict[str, Any], results: Results) -> list[str]:
    variables = namespace | results.inputs
    return [name for name in results.changed if models.weights_in([variables.get(name)], namespace)]


def _notes(reply: Unpacker, patched: list[str]) -> list[str]:
    """Give each of the reply's notes once, with the variables that it is about. A patch's are about `patched`."""
    names: dict[str, list[str]] = {}
    for name, notes in reply.notes_by_part.items():
        for note in notes if name != VALUE else ():
            names.setdefault(note, []).extend(patched if name == PATCHES else [name])
    return [f"{', '.join(about) or 'Results'}: {note}." for note, about in names.items()]


def _where(target: Any, namespace: dict[str, Any], results: Results) -> str:
    variables = namespace | results.inputs
    roots = {name: variables[name] for name in results.changed if name in variables}
    return Walker(namespace, into_classes=True).locate(roots, target) or f"a {type(target).__name__}"
