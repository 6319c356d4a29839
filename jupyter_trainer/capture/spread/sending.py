"""Packs each rank's part of what is scattered, beside a job's other inputs."""

import ast
import os
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from ...errors import OptionError, TrainerError
from ...options.spec import JobSpec
from ...runtime.imports import loaded
from ...runtime.session.counterparts import PackerForRanks, is_of_the_session
from ...runtime.variables import inputs, parts
from ...runtime.variables.definitions import is_definition, is_import
from ...runtime.variables.inputs import Needs
from ...runtime.variables.ledger import Ledger
from ...runtime.variables.packing import Packer, UnsendableError
from ...runtime.variables.parts import Parts
from ...runtime.variables.references import Walker
from ...runtime.variables.store import Store
from . import checks, cutting


@dataclass
class Sent:
    """The objects that the ranks' answers refer to."""

    ledgers: list[Ledger] = field(default_factory=list)
    """Each rank's."""
    parts: dict[str, list[Any]] = field(default_factory=dict)
    """Each scattered variable's parts."""
    bases: dict[str, Any] = field(default_factory=dict)
    """The gathered values that every rank begins with."""
    wholes: dict[str, Any] = field(default_factory=dict)
    """The scattered values themselves."""
    is_a_copy: bool = False
    """Whether all this has been loaded from the job's folder. It then has only the `wholes` that are dicts."""


sent_beside: WeakKeyDictionary[Ledger, Sent] = WeakKeyDictionary()
"""What was sent beside the inputs that have each ledger, for as long as a cell holds that and waits for its job."""


class Spread:
    """Make it, have it `pack_beside` the other inputs, and `write` it once those are finished."""

    def __init__(self, spec: JobSpec, namespace: dict[str, Any]) -> None:
        checks.check_options(spec, namespace)
        self._ranks, self._namespace = spec.world_size, namespace
        self.scatter, self.gather = list(spec.scatter), list(spec.gather)
        wholes = {name: namespace[name] for name in spec.scatter}
        by_id = {id(whole): cutting.cut(whole, self._ranks) for whole in wholes.values()}
        self.sent = Sent(parts={name: by_id[id(whole)] for name, whole in wholes.items()}, wholes=wholes)
        self.sizes: Counter[str] = Counter()
        """The bytes of each variable's parts together."""
        self.device_sizes: Counter[str] = Counter()
        """The most that one rank gets of them for each device."""

    @property
    def values(self) -> dict[str, Any]:
        return self.sent.wholes | self.sent.bases

    def _own(self, rank: int) -> dict[str, Any]:
        return {name: each[rank] for name, each in self.sent.parts.items()}

    def pack_beside(self, packer: Packer, needs: Needs, tree: ast.Module, done: set[str]) -> dict[str, Any]:
        """Add to the other inputs what the parts need, and check that they fit. Returns the variables added.

        `done` are the variables that are not to be packed: those that have been, these, and those that a session has.
        """
        namespace, added = self._namespace, dict[str, Any]()
        probes = [self._probe(self._own(rank), packer) for rank in range(self._ranks)]
        self._shared = _held_by_several(probes)
        for name in self.gather:
            is_read = name in needs.certain or (name in needs.possible and name not in needs.assigned)
            if is_read and name in namespace and name not in self.scatter:
                self.sent.bases[name] = namespace[name]
        probes.append(self._probe(self.sent.bases, packer))
        if definitions := {id(each): each for probe in probes for each in (*probe.functions, *probe.classes)}:
            extra = {parts.OF_THE_PARTS: tuple(definitions.values())}
            needs.certain.append(parts.OF_THE_PARTS)
            names, _ = inputs.pack(packer, needs, extra=extra, done=done)
            added = {name: extra[name] if name in extra else namespace[name] for name in names}
        self._refuse_holders(packer)
        checks.check_gathered(self.sent.bases, tree, needs)
        others = {name: namespace[name] for name in packer.names if name in namespace and name not in needs.assigned}
        checks.check_pairings(tree, self.sent.wholes, others)
        checks.check_positions(tree, self.scatter)
        self._stored_only = [name for name in self.gather if checks.is_only_stored_in(name, tree, needs)]
        self._private = [*self.values, *(name for name in self.gather if name in needs.assigned)]
        self._kept = [name for name in needs.certain if name in done and name not in {*packer.names, *self._private}]
        self._reached = packer.ledger
        return added

    def _probe(self, values: dict[str, Any], packer: Packer) -> Packer:
        """Pickle values to learn what they hold. The job needs the modules and files that they do."""
        probe = Packer(self._namespace, is_portable=packer.is_portable)
        for name, value in values.items():
            try:
                probe.add(name, value)
            except UnsendableError as error:
                why = error.explain(name, self._namespace[name], self._namespace)
                raise TrainerError(f'Cannot send "{name}": {why}. Leave that out of it.') from None
            packer.files_by_part.setdefault(name, {}).update(probe.files_by_part[name])
        packer.modules |= probe.modules
        self.sizes.update(probe.sizes())
        self.device_sizes |= Counter(probe.device_sizes())
        return probe

    def _refuse_holders(self, packer: Packer) -> None:
        """Refuse another input that is, or holds, a value of which each rank is to have its own."""
        variables = {name: self._namespace[name] for name in packer.names if name in self._namespace}
        for name, value in self.values.items():
            if (type(value) is tuple and not value) or packer.ledger.number_of(value) is None:
                continue
            if not (path := Walker(self._namespace, into_classes=True).locate(variables, value)):
                continue
            option = "--scatter" if name in self.scatter else "--gather"
            holder = path.partition(".")[0].partition("[")[0]
            way = (
                f"Name both in {option}, or make {holder} a copy"
                if path == holder
                else f"Make {holder} inside the cell"
            )
            raise OptionError(
                f"{option} gives each rank its own {name}, but the cell also uses {path}, which is the same object "
                f"and would not follow. {way}."
            )

    def write(self, ledger: Ledger, store: Store, is_portable: bool) -> Parts:
        """Store the base and the parts, after the inputs that `ledger` has."""
        numbers = self._numbers_in(ledger)
        branch = parts.branch(ledger, *numbers)

        def pack(values: dict[str, Any], earlier: Ledger, **about: Any) -> tuple[list[str], Ledger]:
            packer = PackerForRanks(self._namespace, earlier, is_portable=is_portable)
            for name, value in values.items():
                packer.add(name, value)
            package = packer.finish(store)
            package.about.update(about)
            return parts.put(package, store), packer.ledger

        # A rank may have dropped some of the inputs' objects, such as the insides of a class that it has rebuilt.
        shared = [obj for obj in self._shared if branch.number_of(obj) is None]
        base, branch = pack(self.sent.bases | {parts.SHARED: shared}, branch, branch=numbers)
        lengths = {name: list(map(len, each)) for name, each in self.sent.parts.items()}
        about = Parts(base, [], [], lengths, self._private, self._stored_only, self._kept)
        common = _chunks_in(store)
        for rank in range(self._ranks):
            store.names.clear()
            package, own = pack(self._own(rank), branch)
            about.packages.append(package)
            about.chunks.append(sorted(set(store.names) - common))
            self.sent.ledgers.append(own)
        self._shared, self._reached = [], Ledger()
        return about

    def _numbers_in(self, ledger: Ledger) -> tuple[list[int], list[int]]:
        """Choose the inputs' objects and blocks that the parts may refer to: those that this cell can reach.

        Each rank has its own version of what a session has made, so the parts have copies of that.
        """
        (whole := ledger.copy()).spell_out(whole.batches)
        (reached := self._reached.copy()).spell_out(reached.batches)
        objects = {
            number: obj
            for number, obj in whole.objects.items()
            if id(obj) in reached.numbers and not _is_everywhere(obj)
            if is_definition(obj) or not is_of_the_session(number)
        }
        held = set(map(id, objects.values()))
        return list(objects), [n for n, block in whole.blocks.items() if not held.isdisjoint(map(id, block.users))]


def _is_everywhere(obj: Any) -> bool:
    return is_import(obj) or issubclass(type(obj), loaded("numpy.dtype"))


def _held_by_several(probes: list[Packer]) -> list[Any]:
    seen: set[int] = set()
    shared: dict[int, Any] = {}
    for ledger in (probe.ledger for probe in probes):
        again = seen.intersection(ledger.numbers)
        shared |= {id(obj): obj for obj in ledger.objects.values() if id(obj) in again and not _is_everywhere(obj)}
        seen.update(ledger.numbers)
    return list(shared.values())


def _chunks_in(store: Store) -> set[str]:
    with suppress(FileNotFoundError):  # None has been stored.
        return set(os.listdir(store.path_of("")))
    return set()
