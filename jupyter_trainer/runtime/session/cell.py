"""Runs a session's cell, on the variables that the rank has and those that the notebook sends."""

import sys
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...errors import TrainerError
from .. import libraries
from ..context import this_job
from ..folder.layout import Layout, from_fields
from ..folder.plan import Plan
from ..libraries import state
from ..libraries.pytorch import collectives, lasting
from ..protocol import messages
from ..rank import link
from ..rank.cell import Cell, advice_on_loading
from ..rank.process_state import ProcessState
from ..variables import own_modules, placement, singletons, successors
from ..variables.definitions import is_definition, is_shells_own
from ..variables.ledger import Ledger
from ..variables.packing import Package
from ..variables.patches import in_order
from ..variables.reply import PATCHES
from ..variables.store import Store
from ..variables.unpacking import Unpacker
from . import counterparts, saving
from .health import failed_gpu
from .kept import KeptValue
from .reloading import Reloader, Reloads
from .reply import SessionReply
from .shared import FIRST_OF_THE_SESSION, OUT_OF_STEP, Shared


@dataclass
class Memory:
    """What a rank remembers from cell to cell."""

    shared: Shared | None = None
    last_package: str = ""
    kept: dict[str, KeptValue] = field(default_factory=dict)
    copied: dict[str, KeptValue] = field(default_factory=dict)
    """Rank 0's other variables, which the notebook has too for as long as its kernel lives."""
    devices: set[str] | None = None
    is_portable: bool = False
    is_remote: bool = False
    is_set_up: bool = False
    reloader: Reloader = field(default_factory=Reloader)
    failed_device: str = ""
    """Which device this process can no longer use, and why. It then only saves."""

    def tables(self) -> dict[str, Any]:
        """Describe the variables for the notebook."""
        tables = {"kept": self.kept, "copied": self.copied}
        return {key: {name: vars(facts) for name, facts in table.items()} for key, table in tables.items()}

    def save(self, folder: Path) -> None:
        """Write all variables there. Every rank must call it, as rank 0 needs the others' shards."""
        namespace = vars(sys.modules["__main__"])
        variables = {name: value for name, value in _variables(namespace).items() if not name.startswith("__")}
        with lasting.whole_for_a_moment(variables):
            if link.rank == 0 and self.shared:
                saving.save(
                    folder,
                    variables,
                    namespace,
                    self.shared.ledger,
                    self.tables(),
                    is_remote=self.is_remote,
                    is_portable=self.is_portable,
                )


class SessionCell(Cell):
    def __init__(self, layout: Layout, plan: Plan, memory: Memory) -> None:
        super().__init__(layout, plan)
        self._memory, self._session = memory, plan.in_session
        self._kept_before = dict(memory.kept)

    def prepare(self) -> None:
        """Make the notebook's changes. If that raises `TrainerError`, no variable has changed."""
        memory = self._memory
        if memory.failed_device:
            raise TrainerError(f"Session {self._session.name} takes no more cells, as {memory.failed_device}.")
        self._enter_job()
        if not memory.is_set_up:
            memory.is_set_up = True
            self._set_up_process()
            collectives.watch_groups()
        package = self._read_inputs()
        memory.is_portable, memory.is_remote = self.is_portable, link.is_remote
        self._place(set(package.about["devices"]))
        reloads = from_fields(package.about["session"].get("reloads", {}), Reloads)
        with own_modules.as_in_notebook(package.about.get("edited", {})):
            memory.reloader.follow(reloads, is_same_kernel=bool(package.about["session"]["follows"]))
        shared = self._shared_with(package.about["session"])
        unsent = shared.unsent()
        arrived, settings = self._receive(package, shared)
        self._note_copied(package.about["session"]["names"], package.about["sizes"], {})
        memory.shared, memory.last_package, self.ledger = shared, package.about["session"]["id"], shared.ledger
        if link.rank == 0:
            if not package.about["session"]["may_be_followed"]:
                shared.collect()
            shared.settle(unsent)
            self._reply = SessionReply(shared, memory.kept, self._plan, self.is_portable)
            releaser = self._releaser = self._new_releaser(package.about.get("pins"))
            releaser.forgotten, releaser.forgotten_blocks = shared.forgotten, shared.forgotten_blocks
        shared.suspects.clear()
        state.begin_cell(settings)
        arrival = libraries.Arrival(True, self._plan.world_size > 1, asks_for_gpus=self._plan.asks_for_gpus)
        objects = [shared.ledger.objects[number] for number in arrived if number in shared.ledger.objects]
        for library in libraries.imported():
            if library.settle and objects:
                library.settle(objects, arrival)
        self._process = ProcessState(self._plan.secret_env)

    def _note_copied(self, names: Iterable[str], sizes: dict[str, int], earlier: dict[str, KeptValue]) -> None:
        """Note that both sides now have those variables. `earlier` is what was kept before."""
        copied, fetched = self._memory.copied, set(self._session.fetch)
        for name in names if link.rank == 0 else ():
            copied.pop(name, None)
            if name in self.namespace and not name.startswith("_") and not is_definition(value := self.namespace[name]):
                new = KeptValue(type(value).__name__, sizes.get(name, 0), self._plan.name, has_stayed=False)
                copied[name] = earlier[name] if name in earlier and name in fetched else new
        for name in [name for name in copied if name not in self.namespace or name in self._memory.kept]:
            del copied[name]

    def _place(self, devices: set[str]) -> None:
        known = self._memory.devices
        if known is None or (devices and not known):
            self._memory.devices = devices
            placement.begin_job(devices, this_job.local_rank if self._plan.world_size > 1 else None)

    def _shared_with(self, about: dict[str, Any]) -> Shared:
        """Return the state shared with the package's sender. A new sender shares nothing, but has its `own` names."""
        if not about["follows"]:
            own = {name: self.namespace[name] for name in about["own"] if name in self.namespace}
            return Shared(self.namespace, is_session=True, bound=own)
        if not self._memory.shared or about["follows"] != self._memory.last_package:
            raise TrainerError(OUT_OF_STEP)
        return self._memory.shared

    def _receive(self, package: Package, shared: Shared) -> tuple[list[int], state.States]:
        """Returns the numbers of the objects that are new or changed, and the settings that are."""
        namespace, about = self.namespace, package.about["session"]
        if link.rank:
            ways = [(parent, tuple(step), cls, number) for parent, step, cls, number in about["ways"]]
            counterparts.enter_own(ways, namespace, shared.ledger)
        inputs = counterparts.UnpackerForRanks(package, Store(self._layout.data), namespace, shared.ledger)
        state.restore(inputs.extras["ambient"], only_early=True)
        with own_modules.as_in_notebook(package.about.get("edited", {})):
            own_modules.import_all(inputs.extras["imports"])
        values = dict(inputs.load())
        for name, value in values.items():
            if problem := inputs.problem(value):
                what = "the notebook's changes" if name.startswith("#") else f'"{name}"'
                raise TrainerError(f"The session cannot load {what}: {problem}. {advice_on_loading(problem)}")
        for name in about["names"] if link.rank == 0 else ():
            for note in inputs.notes_by_part[name]:
                link.tell({"kind": "note", "text": f"{name}: {note}."})
        restored = self._restored(inputs, values.pop(saving.SHARED), about) if inputs.extras["restored"] else {}
        patches, contents = values.pop(PATCHES, []), values.pop(counterparts.CONTENTS, [])
        earlier, anew = shared.ledger.objects, values.pop(successors.SUCCESSORS, {})
        anew = [(earlier[number], obj) for number, obj in anew.items() if number in earlier]
        self._memory.last_package = ""  # If a change fails half-way, both sides must begin anew.
        blocks, writes = inputs.ledger.blocks, inputs.extras["writes"]
        writes = {number: writes[number] for number in writes if number in blocks and blocks[number].intact}
        for number, pieces in writes.items():
            blocks[number].write(inputs.store, pieces)
        for array, content in contents if link.rank else ():
            counterparts.overwrite(array, content)
        for step in in_order(patches):
            step.apply()
        own_modules.apply(own_modules.take_from(values))
        namespace.update(restored)
        self._bind(shared, dict.fromkeys(inputs.extras["placeholders"]), values, about["deleted"])
        for path in successors.put_in_place(anew, namespace, namespace) if anew else ():
            text = (
                f"{path} does not see the notebook's change to what it holds. Make it again in a cell of the session."
            )
            link.tell({"kind": "note", "text": text, "is_warning": True})
        singletons.fasten(inputs.extras["anchors"], inputs.ledger)
        own_modules.settle()
        self._helpers = [each.__code__ for each in inputs.built if hasattr(each, "__code__")]
        arrived = list(inputs.ledger.objects.keys() - shared.ledger.objects.keys())
        arrived += [inputs.ledger.numbers.get(id(patch.target), FIRST_OF_THE_SESSION) for patch in patches]
        shared.note_received(inputs.ledger, writes, about["dropped"])
        return sorted(arrived), inputs.extras["ambient"]

    def _restored(self, inputs: Unpacker, shared: dict[int, Any], about: dict[str, Any]) -> dict[str, Any]:
        """Load the variables that an ended session has saved, with the notebook's objects and memory in them."""
        (package, names), ledger = inputs.extras["restored"], Ledger()
        ledger.objects = dict(shared)
        saved = saving.SavedValues(Package.from_bytes(inputs.store.get(package)), inputs.store, self.namespace, ledger)
        for earlier, number, offset in about["restored_blocks"]:
            ledger.blocks[earlier], saved.offsets[earlier] = inputs.ledger.blocks[number], offset
        values = {name: saved.value(name) for name in names}
        for name, value in values.items():
            if problem := saved.problem(value):
                raise TrainerError(
                    f'The session cannot load the saved "{name}": {problem}. {advice_on_loading(problem)}'
                )
        return values

    def _bind(self, shared: Shared, to_delete: dict[str, None], values: dict[str, Any], deleted: list[str]) -> None:
        """Bind the notebook's `values`. `to_delete` are names that the cell deletes, and needs no value for."""
        for name in (*deleted, *values):
            self.namespace.pop(name, None)
            self._memory.kept.pop(name, None)
        values = {name: None for name in to_delete if name not in self.namespace} | values
        self.namespace.update(values)
        # One that the session has restored is new to the notebook, which must hear of its deletion all the same.
        shared.bind({name: object() for name in to_delete if name not in shared.bound} | values, deleted)

    def finish(self, *, has_succeeded: bool) -> None:
        """Leave sharded models as they are, for the session's next cell."""

    def save(self) -> None:
        variables = _variables(self.namespace)
        wanted = {name: variables[name] for name in self._session.fetch if name in variables}
        if link.rank and lasting.has_shards(wanted, self.namespace):
            with lasting.whole_for_a_moment(wanted):
                pass
        try:
            super().save()
        except Exception:
            self._memory.last_package = ""
            raise
        if link.rank == 0 and self._memory.shared and _has_other_threads():
            self._memory.shared.settle()  # What they do until the next cell comes back with that.

    def report_failed_device(self) -> None:
        """Call it when all else is done. After a device-side assert, only a new process can use that GPU."""
        if not self._memory.failed_device and (failure := failed_gpu()):
            self._memory.failed_device = failure
            problem = f"{failure}. --env CUDA_LAUNCH_BLOCKING=1 shows the line that made it fail."
            link.tell(messages.Ended(problem=problem, failed_device=failure))

    def _describe_process(self, about: dict[str, Any]) -> None:
        super()._describe_process(about)
        self._note_copied(about["sizes"], about["sizes"], self._kept_before)
        about["session"] |= self._memory.tables()


def _variables(namespace: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in namespace.items() if not is_shells_own(name, value)}


def _has_other_threads() -> bool:
    return any(each.name not in ("MainThread", "jupyter_trainer") for each in threading.enumerate())
