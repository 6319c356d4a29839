"""Takes in the reply of a session's job: small values, changes in place, and placeholders for what stays."""

from dataclasses import replace
from typing import Any

from ...jobs.sessions import SessionFolder, reply_of
from ...runtime.folder.layout import from_fields
from ...runtime.libraries import state
from ...runtime.session.kept import KeptValue
from ...runtime.session.shared import OUT_OF_STEP
from ...runtime.variables import own_modules
from ...runtime.variables.references import Walker
from ...runtime.variables.tracking import Tracker
from ..inputs import history
from ..results import variables
from ..results.variables import Results
from ..spread import receiving
from .placeholder import Kept, Whereabouts, placeholders, replace_everywhere
from .replica import STALE, Pending, Replica, note_displaced


def placeholder_for(name: str, facts: KeptValue, session: SessionFolder) -> Kept:
    return Kept(Whereabouts(name, session.title, session.path, session.spec.backend, facts))


def give_up(replica: Replica) -> None:
    """Drop the first pending job, which has ended without a reply, and undo or reset what was agreed with it."""
    pending = replica.pending.pop(0)
    reason = pending.folder.state().reason if pending.folder.exists else None
    if reason is None or OUT_OF_STEP in reason or "could not be saved" in reason or not pending.before:
        replica.reset(is_session_newer=reason is None or OUT_OF_STEP not in reason)
    else:
        replica.agreed, replica.pending = pending.before, []


class Receipt:
    """Of the first pending job. Make it, bind its `results` in the notebook, and `close` it."""

    def __init__(self, replica: Replica) -> None:
        self._replica, self._session, self._shared = replica, replica.session, replica.agreed.shared
        self._pending = replica.pending[0]
        self._pending.before = None
        self._about = reply_of(self._pending.folder)
        self._settings = state.capture(history.of(replica.namespace).text) if self._shared.tracker else None
        self._unsent = self._shared.unsent()
        before = dict(replica.namespace)  # Loading a function also binds the modules and classes that it uses.
        self.results = variables.in_place(self._pending.folder, replica.namespace, self._shared.ledger.copy())
        self.results.refused = self._about["refused"]
        replica.pending.pop(0)
        self._at_sending = dict(self._pending.variables) if self._pending.parts else {}
        self._take_ledger(self.results)
        self._add_placeholders(self.results)
        self._warn_of_overwritten(self.results, self._unsent)
        self._spare_newer(self.results, self._pending, before)
        note_displaced(self.results.values, self._session.path, replica.namespace)
        self._placeholders = {name: replica.namespace.get(name) for name in self._about["fetched"]}

    def _take_ledger(self, brought: Results) -> None:
        reply, shared = brought.reply, self._shared
        assert reply
        shared.note_received(reply.ledger, reply.extras["writes"], self._about["dropped"])
        if reply.broken:
            walker = Walker(shared.namespace, into_classes=True)
            broken = walker.reaching(shared.ledger.objects.items(), reply.broken)
            shared.forget(broken)
            shared.forgotten += broken
        brought.reply = None

    def _add_placeholders(self, brought: Results) -> None:
        namespace, folder, job = self._replica.namespace, self._session.path, self._pending.folder.name
        kept = {name: from_fields(facts, KeptValue) for name, facts in self._about["kept"].items()}
        staying = {name: kept[name] for name in self._about["staying"]}
        for name, problem in brought.unloaded.items():
            brought.refused[name] = f"it cannot be loaded here: {problem}"
            if type(namespace.get(name)) is not Kept:
                staying[name] = KeptValue("value", brought.sizes[name], job)
        # They are kept, and so not lost.
        about_unloaded = tuple(f'"{name}" cannot be loaded' for name in brought.unloaded)
        brought.warnings = [text for text in brought.warnings if not text.startswith(about_unloaded)]
        brought.failures = [text for text in brought.failures if not text.startswith(about_unloaded)]
        brought.values |= {name: placeholder_for(name, facts, self._session) for name, facts in staying.items()}
        brought.kept = list(staying)
        for name in brought.values.keys() & self._about["copies"]:
            self._replica.note_copy(name, brought.values[name], placeholder_for(name, kept[name], self._session))
            brought.notes.append(
                f"{name} is a whole copy, and the session keeps its shards. A change to the copy does not reach them, "
                f"and after the session's next cell {name} is fetched anew."
            )
        for name, where in placeholders(namespace).items():
            if where.folder == folder and name in kept and name not in staying:
                where.facts = kept[name]

    def _warn_of_overwritten(self, brought: Results, unsent: Tracker | None) -> None:
        both = brought.patched & {id(obj) for obj in unsent.targets} if unsent else set()
        variables = [(name, self._replica.namespace.get(name)) for name in brought.changed]
        if both and (names := Walker(self._replica.namespace).reaching(variables, both)):
            brought.warnings.append(
                f"Both the notebook and job {self._pending.folder.name} have changed {', '.join(names)} while that "
                "ran. Where they changed the same object, the job's change holds."
            )

    def _spare_newer(self, brought: Results, pending: Pending, namespace: dict[str, Any]) -> None:
        """Keep the variables that the notebook has assigned since the job was sent."""
        self._newer = [
            name
            for name in (*brought.values, *brought.deleted)
            if namespace.get(name, STALE) is not pending.variables.get(name, STALE)
        ]
        brought.values = {name: value for name, value in brought.values.items() if name not in self._newer}
        brought.deleted = [name for name in brought.deleted if name not in self._newer]
        if named := [name for name in self._newer if not name.startswith("_")]:
            brought.warnings.append(
                f"The notebook has rebound {', '.join(named)} since job {pending.folder.name} was sent, "
                "and keeps its own."
            )
        pending.variables.clear()

    def take_parts(self) -> Results:
        """After `close`, take in what was scattered and gathered. To the session, that is a change by the notebook."""
        pending, namespace, brought = self._pending, self._replica.namespace, self.results
        if not pending.parts:
            return Results()
        joined = replace(brought, values=dict(brought.values), deleted=[], notes=[], warnings=[], module_state={})
        receiving.receive(pending.folder, namespace, joined, pending.parts)
        joined.values = {n: value for n, value in joined.values.items() if brought.values.get(n, STALE) is not value}
        self._spare_newer(joined, replace(pending, variables=self._at_sending | brought.values), namespace)
        brought.values |= joined.values
        brought.value, brought.shown, pending.parts = joined.value, joined.shown, None
        return joined

    def close(self, *, has_failed: bool) -> None:
        replica, shared, brought = self._replica, self._shared, self.results
        module_state = {name: own_modules.current(name, value) for name, value in brought.module_state.items()}
        for name, value in brought.module_state.items():
            shared.substitute(value, module_state[name])
        shared.bind(brought.values | module_state | dict.fromkeys(self._newer, STALE), brought.deleted)
        for later in replica.pending:
            later.variables.update(brought.values)
            for name in brought.deleted:
                later.variables.pop(name, None)
        arrived = [(old, brought.values[name]) for name, old in self._placeholders.items() if name in brought.values]
        replace_everywhere(arrived, self._session.path, replica.namespace)
        untouched = {name: value for name, value in replica.agreed.settings.items() if name not in brought.settings}
        now = state.capture(history.of(replica.namespace).text, but=untouched)
        # Those that the notebook has changed meanwhile are still to be sent.
        unsent = (
            state.news(replica.agreed.settings, self._settings).keys() - brought.settings if self._settings else set()
        )
        settings = untouched | brought.settings | {name: value for name, value in now.items() if name not in unsent}
        replica.agreed = replace(replica.agreed, settings=settings, ways=self._about["ways"], yielded={})
        if not has_failed:  # An exception is yet to be loaded, and may refer to any object.
            brought.ledger = None
            replica.collect()
        shared.settle(self._unsent)
