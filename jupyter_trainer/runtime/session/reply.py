"""Packs what a session's cell has done. What it has made stays if it is large, or cannot travel."""

import io
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from ..context import this_job
from ..folder.plan import Plan
from ..libraries.pytorch import lasting
from ..variables import names
from ..variables.definitions import is_import
from ..variables.ledger import SCALARS, Ledger
from ..variables.packing import Package, Packer, UnsendableError
from ..variables.patches import in_brief
from ..variables.references import Walker
from ..variables.reply import PATCHES, VALUE, Reply
from ..variables.store import Store
from . import counterparts
from .health import failed_gpu
from .kept import KeptValue, too_large
from .shared import Changes, Shared

_QUICK_S = 0.1
"""A kept value is measured again after each cell that names it, if that takes no longer than this."""


class SessionReply(Reply):
    """`kept` is the session's own table, which this brings up to date."""

    def __init__(self, shared: Shared, kept: dict[str, KeptValue], plan: Plan, is_portable: bool) -> None:
        super().__init__(shared.namespace, shared.ledger, [], None, is_portable, shared.tracker)
        self._shared, self._kept, self._plan, self._before = shared, kept, plan, shared.bound
        self._session = plan.in_session
        self._sent: dict[str, Any] = {}
        self._staying: dict[str, KeptValue] = {}
        self._refused: dict[str, str] = {}
        self._refilled: list[str] = []
        self._has_failed_gpu = False
        self._fetched_bytes = 0
        self._blocks: dict[str, set[tuple[Any, int, int]]] = {}
        """The memory of each value that has been measured in this cell."""

    def pack(self, store: Store, value: Any, words: set[str], **extras: Any) -> Package:
        shared, variables = self._shared, self._variables(words)
        wanted = {name: variables[name] for name in self._session.fetch if name in variables}
        sharded = [name for name in wanted if lasting.has_shards(wanted[name], self._namespace)]
        self._has_failed_gpu = bool(failed_gpu())
        shared.refresh_copies(may_use_devices=not self._has_failed_gpu)
        writes = self._save_changes(
            {n: each for n, each in shared.ledger.blocks.items() if each.intact}, store, variables
        )
        with ExitStack() as stack:
            fill = partial(self._fill, variables=variables, value=value, skipped=sharded)
            packer, changes = shared.pack(self._new_packer, fill)
            whole = set(packer.ledger.objects)
            if sharded:
                stack.enter_context(lasting.whole_for_a_moment(wanted))
                for name in sharded:
                    self._fetch(packer, name, variables[name])
            copies = packer.ledger.objects.keys() - whole
            submodules = names.submodules(self._sent.values(), words)
            package: Package = packer.finish(store, writes=writes, submodules=submodules, **extras)
        self._warn_of_unseen(variables, changes.replaced)
        self._describe(package.about, packer, changes, variables, writes)
        numbers, blocks = packer.ledger.numbers, packer.ledger.blocks
        new_blocks = blocks.keys() - shared.ledger.blocks.keys() if copies else ()
        copied = [n for n in new_blocks if all(numbers.get(id(user)) in copies for user in blocks[n].users)]
        package.about["session"]["dropped"]["objects"] += copies
        package.about["session"]["dropped"]["blocks"] += copied
        package.about["session"]["copies"] = [name for name in sharded if name in self._sent]
        self._note_sent(packer, writes, variables, words, sharded)
        shared.forget(list(copies), copied)
        return package

    def _new_packer(self, ledger: Ledger) -> Packer:
        return Packer(self._namespace, ledger, is_reply=True, is_portable=self._is_portable)

    def _fill(
        self, packer: Packer, changes: Changes, variables: dict[str, Any], value: Any, skipped: list[str]
    ) -> None:
        self._sent, self._staying, self._refused, self._warnings = {}, {}, {}, []
        self._fetched_bytes, fetched = 0, set(self._session.fetch)
        if changes.patches:
            packer.add(PATCHES, in_brief(changes.patches))
        for name, obj in variables.items():
            is_outdated = id(obj) in changes.replaced or id(obj) in changes.parted
            if name in skipped:
                continue
            if name in fetched:
                self._fetch(packer, name, obj)
            elif self._before.get(name, self) is not obj or (is_outdated and name not in self._kept):
                self._send_or_keep(packer, name, obj, must_go=id(obj) in changes.replaced)
        self._refilled = self._add_module_state(packer)
        self._add_replacements(packer, self._ledger, changes.replaced)
        if value is not None and self._plan.only is None and self._goes(self._measure(packer, VALUE, value)):
            packer.add(VALUE, value)

    def _measure(self, packer: Packer, name: str, value: Any) -> KeptValue:
        facts, began = KeptValue(type(value).__name__, 0, self._plan.name), time.monotonic()
        try:
            facts.bytes, self._blocks[name] = packer.measure(value), packer.measured
        except UnsendableError as error:
            facts.bytes = _bytes_in(value, self._namespace)
            if not lasting.has_shards(value, self._namespace):
                facts.obstacle = error.explain(name, value, self._namespace)
            else:
                facts.bytes, facts.type = facts.bytes * this_job.world_size, f"sharded {facts.type}"
        facts.is_quickly_measured = time.monotonic() - began < _QUICK_S
        return facts

    def _goes(self, facts: KeptValue) -> bool:
        return not facts.obstacle and not facts.type.startswith("sharded ") and facts.bytes <= self._session.keep_above

    def _send_or_keep(self, packer: Packer, name: str, value: Any, *, must_go: bool) -> None:
        if isinstance(value, io.IOBase) and value.closed:
            return
        facts, only = self._measure(packer, name, value), self._plan.only
        is_shared = id(value) in packer.ledger.numbers or (must_go and not packer.objection(value))
        # Numbers and imports come back whatever the limit.
        is_small = self._goes(facts) or (type(value) in SCALARS or is_import(value))
        if (is_shared or is_small) and (only is None or name in only) and not facts.obstacle:
            packer.add(name, value)
            self._sent[name] = value
        elif facts.obstacle and self._has_failed_gpu and name in self._before and name not in self._kept:
            # The session is about to end, and a placeholder would cost the notebook the value that it has.
            self._warnings.append(f'"{name}" did not come back, and is as it was before the cell: {facts.obstacle}.')
        else:
            self._staying[name] = facts

    def _fetch(self, packer: Packer, name: str, value: Any) -> None:
        try:
            size = packer.measure(value)
        except UnsendableError as error:
            self._refused[name] = error.explain(name, value, self._namespace)
            return
        if size + self._fetched_bytes > self._session.room:
            self._refused[name] = too_large(size, self._session.room)
            return
        self._fetched_bytes += size
        packer.add(name, value)
        self._sent[name] = value

    def _describe(
        self, about: dict[str, Any], packer: Packer, changes: Changes, variables: dict[str, Any], writes: dict[int, Any]
    ) -> None:
        touched = {id(patch.target) for patch in changes.patches if not isinstance(patch.target, type)}
        touched |= {id(user) for number in writes for user in self._ledger.blocks[number].users}
        new = self._sent.keys() | self._staying.keys() | self._kept.keys()
        old = [(name, value) for name, value in variables.items() if name not in new]
        targets = [patch.target for patch in changes.patches]
        has_ranks = this_job.world_size > 1
        about.update(
            changed=self._walker.reaching(old, touched) if touched else [],
            deleted=[name for name in self._before if name not in self._namespace],
            warnings=self._warnings,
            unread=self._unread,
            refilled=self._refilled,
            ranks=this_job.world_size,
            session={
                "dropped": self._shared.dropped_by(changes),
                "staying": list(self._staying),
                "fetched": [name for name in self._session.fetch if name in self._sent],
                "refused": self._refused,
                "ways": counterparts.ways_to_new(self._sent, targets, changes.ledger, packer.ledger)
                if has_ranks
                else [],
            },
        )

    def _note_sent(
        self, packer: Packer, writes: dict[int, Any], variables: dict[str, Any], words: set[str], copies: list[str]
    ) -> None:
        shared, kept = self._shared, self._kept
        shared.note_sent(packer, writes)
        assigned = {name: value for name, value in variables.items() if shared.bound.get(name, self) is not value}
        shared.bind(assigned, [name for name in shared.bound if name not in variables])
        for name in list(kept):
            if name not in variables or name in assigned or (name in self._sent and name not in copies):
                old = kept.pop(name)
                if name in self._staying and name not in words:  # It is only new to this notebook.
                    self._staying[name].job = old.job
            elif name in words and kept[name].is_quickly_measured:
                old, new = kept[name], self._measure(self._new_packer(shared.ledger), name, variables[name])
                kept[name] = replace(new, job=old.job, shared_bytes=old.shared_bytes, shared_with=old.shared_with)
        kept.update(self._staying)
        self._note_sharing()

    def _note_sharing(self) -> None:
        """Note with which earlier kept value each shares the most memory."""
        owners: dict[tuple[Any, int, int], str] = {}
        for name, facts in self._kept.items():
            if facts.shared_with not in self._kept or facts.shared_with in self._staying:
                facts.shared_with, facts.shared_bytes = "", 0
            sizes = Counter[str]()
            for block in self._blocks.get(name, ()):
                if block[2] and (owner := owners.setdefault(block, name)) != name:
                    sizes[owner] += block[2]
            if sizes or (name in self._blocks and facts.shared_with in self._blocks):
                facts.shared_with, facts.shared_bytes = sizes.most_common(1)[0] if sizes else ("", 0)


def _bytes_in(value: Any, namespace: dict[str, Any]) -> int:
    """Estimate the size of a value that cannot be pickled, from this rank's arrays and tensors in it."""
    found = (obj for obj, _ in Walker(namespace).walk(value))
    return sum(lasting.local_bytes(obj) or (obj.nbytes if type(obj).__name__ == "ndarray" else 0) for obj in found)
