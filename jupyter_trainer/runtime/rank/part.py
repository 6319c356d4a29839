"""Gives a rank its part of what is scattered, and packs what it has made of that and what is to be gathered."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ...errors import TrainerError
from ..folder.layout import Layout
from ..folder.plan import Plan
from ..imports import loaded
from ..session.counterparts import UnpackerForRanks
from ..variables import parts
from ..variables.definitions import is_definition, is_import
from ..variables.ledger import Ledger
from ..variables.memory import for_each
from ..variables.packing import Package, Packer, UnsendableError
from ..variables.parts import Parts
from ..variables.patches import in_brief
from ..variables.references import Walker
from ..variables.reply import PATCHES
from ..variables.store import Store
from ..variables.tracking import Tracker
from . import link, mail, shards

_ANSWER = "part"
_MAPPED_BYTES = 16 << 20


class Part:
    """`enter` it before the cell's code, and `leave` it before the rank's other results are packed."""

    def __init__(self, layout: Layout, plan: Plan, namespace: dict[str, Any], is_portable: bool) -> None:
        about = Parts.of(layout)
        if len(about.packages) != plan.world_size:
            raise TrainerError(
                f"The inputs were stored for {len(about.packages)} ranks, and this job has {plan.world_size}. "
                "Run the cell again with these options."
            )
        self._layout, self._plan, self._about, self._namespace = layout, plan, about, namespace
        self._is_portable, self._walker = is_portable, Walker(namespace)
        self._names = [name for name in plan.scatter + plan.gather if plan.only is None or name in plan.only]
        self._tracker: Tracker | None = None
        self._answer: list[str] | None = None

    @property
    def lacks_items(self) -> bool:
        return any(self._about.emptiness(link.rank))

    def enter(self, inputs: Ledger) -> None:
        """Bind this rank's own values, and set aside those that a session has under their names."""
        store = Store(self._layout.data, maps_from=None if link.is_remote else _MAPPED_BYTES)
        namespace = self._namespace
        packages = [parts.get(chunks, store) for chunks in (self._about.base, self._about.packages[link.rank])]
        ledger, self._values = parts.branch(inputs, *packages[0].about["branch"]), {}
        for package in packages:
            unpacker = UnpackerForRanks(package, store, namespace, ledger)
            for name, value in unpacker.load():
                if problem := unpacker.problem(value):
                    raise TrainerError(f'Rank {link.rank} cannot load its part of "{name.strip("#")}": {problem}.')
                self._values[name] = value
            ledger = unpacker.ledger
        self._values.pop(parts.SHARED)
        self._refuse_holders()
        self._ledger, self._before = ledger, dict(namespace)
        self._tracker = Tracker(namespace, ledger, [])
        for name in self._about.private:
            namespace.pop(name, None)
        namespace.update(self._values)

    def _refuse_holders(self) -> None:
        kept = [(name, self._namespace.get(name)) for name in self._about.kept]
        for name in self._values.keys() & self._namespace.keys():
            for holder in self._walker.reaching(kept, {id(self._namespace[name])}):
                raise TrainerError(f"{holder} holds all of {name}, and not this rank's. Make {holder} inside the cell.")

    @contextmanager
    def bearing_errors(self) -> Iterator[None]:
        """Pass over a statement that fails for want of items, as `np.stack([])` does, unless ranks may wait for it."""
        try:
            yield
        except Exception as error:
            groups = sys.modules.get("torch.distributed")
            if groups and groups.is_available() and groups.is_initialized():
                note = "This rank got no items, as there are fewer than ranks. Allow for that, or use fewer ranks."
                vars(error).setdefault("__notes__", []).append(note)
                raise

    def leave(self, store: Store, *, has_succeeded: bool) -> None:
        """Pack this rank's answer for rank 0, and give the names their earlier values. Only the first call counts."""
        tracker, self._tracker, namespace = self._tracker, None, self._namespace
        if not tracker:
            return
        try:
            if self._plan.only != []:
                is_far = link.is_remote and link.rank >= self._plan.nproc
                store = Store(self._layout.data, write=_ChunkSender().send) if is_far else store
                package = self._pack(tracker, store)
                package.about["has_succeeded"] = has_succeeded
                self._answer = parts.put(package, store)
                if link.rank:
                    mail.send(0, _ANSWER, self._answer)
        finally:
            for name in self._plan.scatter + self._plan.gather:
                namespace.pop(name, None)
                if name in self._before:
                    namespace[name] = self._before[name]
            self._values, self._before, self._ledger = {}, {}, Ledger()

    def answers(self) -> list[list[str] | None]:
        """In rank 0, wait for each rank's answer, and put its chunks among the job's. None for a rank that has none."""
        answers = [self._answer]
        for rank in range(1, self._plan.world_size):
            answers.append(None)
            with suppress(mail.RankGoneError):  # The notebook says what is missing.
                answers[rank] = mail.box.receive(rank, _ANSWER)
            for path in self._layout.shards.glob(f"chunk-{rank}-*[0-9a-f]") if answers[rank] else ():
                self._layout.data.mkdir(exist_ok=True)
                path.replace(self._layout.data / path.name.rpartition("-")[2])
        return answers

    def _pack(self, tracker: Tracker, store: Store) -> Package:
        namespace, ledger = self._namespace, self._ledger
        values = {name: self._standing_alone(namespace[name]) for name in self._names if name in namespace}
        # Of the other inputs, only the changes that these values show are this rank's to report.
        roots = [*values.values(), *(self._values.get(name) for name in self._names)]
        reached = {id(obj) for obj, _ in self._walker.walk(roots)}
        patches = [patch for patch in tracker.changes()[0] if id(patch.target) in reached]
        problems = [
            f"What rank {link.rank} did to {self._walker.locate(values, obj)} did not come back, as {reason}."
            for obj, reason in tracker.unseen()
            if id(obj) in reached
        ]
        parts.enter_definitions(ledger, (definitions := self._new_definitions()).values())
        packer = Packer(namespace, ledger, is_reply=True, is_portable=self._is_portable)
        for name, value in (values | {PATCHES: in_brief(patches)}).items():
            try:
                packer.add(name, value)
            except UnsendableError as error:
                label = "a change to its part" if name == PATCHES else name
                problems.append(f"Rank {link.rank} cannot send {label}: {error.explain(label, value, namespace)}.")
        if link.is_remote:
            problems += [
                f"{name} stands on {path}, which only rank {link.rank} has. Read it into memory in the cell."
                for name, files in packer.files_by_part.items()
                for path in files
                if not Path(path).is_relative_to(self._layout.value_files)
            ][:1]
        viewed = packer.shared_blocks()
        blocks = {
            number: block
            for number, block in ledger.blocks.items()
            if block.writable and block.intact and (number in viewed or not reached.isdisjoint(map(id, block.users)))
        }
        writes = for_each(lambda number: blocks[number].save_changes(store), blocks)
        writes = {number: pieces for number, pieces in writes.items() if pieces}
        package = packer.finish(store if link.is_remote else store.without_hashing(), writes=writes)
        package.about.update(problems=problems, definitions=list(definitions))
        return package

    def _new_definitions(self) -> dict[str, Any]:
        """Find those that rank 0 sends to the notebook too."""
        return {
            name: value
            for name, value in self._namespace.items()
            if self._plan.only is None and is_definition(value) and not is_import(value)
            if self._before.get(name) is not value and getattr(value, "__qualname__", "") == name
        }

    def _standing_alone(self, value: Any) -> Any:
        """Free a new `Dataset` of its cache files, which may be on another node."""
        if isinstance(value, loaded("datasets.Dataset")) and value.cache_files:
            from ..libraries import datasets

            return datasets.rows_in_memory(value, 0, len(value))
        return value


class _ChunkSender:
    """Sends chunks to the first node, in place of writing them."""

    def __init__(self) -> None:
        self._sent: set[str] = set()
        self._lock = threading.Lock()

    def send(self, path: Path, chunk: memoryview) -> None:
        with self._lock:
            if path.name not in self._sent:
                self._sent.add(path.name)
                shards.send([chunk], f"chunk-{link.rank}-{path.name}")
