"""From a cell to a job in its session, which is started if there is none."""

import os
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

from filelock import BaseFileLock

from .. import console, interrupts
from ..backends import backend_for
from ..capture.files import session_listing
from ..capture.inputs.source import Source
from ..capture.session import free_memory
from ..capture.session import replica as replicas
from ..capture.session.placeholder import placeholders
from ..capture.session.replica import Replica
from ..capture.session.sending import Restoration, SessionPayload
from ..client.job import Job
from ..client.results import delivery
from ..client.submitting.submission import Submission
from ..errors import TrainerError
from ..jobs import home, sessions
from ..jobs.folder import JobFolder, Record
from ..jobs.sessions import About, SessionFolder, this_kernel
from ..options import config
from ..options.spec import JobSpec
from ..options.values import as_job_name
from ..runtime.folder import archives
from ..runtime.folder.plan import InSession
from ..version import __version__
from ..workers import choice, session_workers
from . import closing, replies, saved, shape, upkeep


def current(title: str) -> SessionFolder | None:
    """Find the live session of that name, or else the last that has ended. Raises if that was lost with values."""
    for session in sessions.named(title)[-1:]:
        upkeep.survey(session, asks_backend=not backend_for(session.spec).is_remote)
        if session.exists and not session.about.is_launched:
            upkeep.remove(session)
        if not session.exists:
            return current(title)
        closing.make_ready(session)
        if session.about.is_lost and session.about.kept:
            raise TrainerError(upkeep.account_of_loss(session))
        return session
    return None


def catch_up(title: str) -> None:
    for replica in replicas.all_replicas():
        if replica.session.title == title:
            replies.catch_up(replica)


class SessionSubmission(Submission):
    """Make it, `take_source` and `start` it, all while holding the session's `turn`."""

    takes_session = True

    def __init__(
        self,
        title: str,
        given: dict[str, Any],
        files: config.Files,
        namespace: dict[str, Any],
        adjust: Callable[[JobSpec], JobSpec] = lambda spec: spec,
        stem: str = "train",
    ) -> None:
        with upkeep.naming_a_full_disk(title):
            found = current(title)
        self._whole = adjust(shape.resolve(given | {"session": title}, files, found))
        self._ended = found if found and found.about.ending else None
        self._is_new = not found or bool(self._ended)
        self.session = found if found and not self._is_new else _new_folder(title)
        if self._whole.storage:
            choice.backend_for(self._whole).review()
        # The claim is for what the session saves. Each job's results are fetched as they are without one.
        self.claim = self._whole.storage
        super().__init__(replace(self._whole, storage=None), stem)
        self._replica = replicas.existing(self.session.path) or Replica(namespace, self.session)
        if not self._is_new:
            lines = (self.session.about.requirements + self.plan.requirements).splitlines(keepends=True)
            self.plan.requirements = "".join(dict.fromkeys(lines))

    def take_source(self, source: Source, fetch: Sequence[str] = ()) -> None:
        replica = self._replica
        if self._ended:
            catch_up(self._ended.title)
        if not self._is_new and self.session.about.tie != replica.id:
            replies.catch_up(replica)
            replica.reset(is_session_newer=True)
        if not fetch and (changed := replica.put_copies_away()):
            replica.namespace[delivery.BEFORE_PULL] = changed
            raise TrainerError(
                f"The notebook has changed its whole copy of {', '.join(changed)}, and that cannot reach the shards in "
                f"session {self.spec.session}. The dict {delivery.BEFORE_PULL} now has the copy. Make the change in a "
                "cell of the session, or run this cell again to go on without it."
            )
        if replica.pending and (self.spec.world_size > 1 or replica.has_unsent_changes()):
            replies.catch_up(replica)
        self._fetched = fetch
        self._take(source)
        removed = self._follow_files() if self.sends_files and not fetch else []
        if replica.pending and self.sends_files and (self.sent_files.files or removed):
            replies.catch_up(replica)  # The job ahead may yet change them.
            del self._project, self.sent_files
            with console.collected():
                self._take(source)
            removed = self._follow_files()
        self.plan.removed_files = removed
        if self._listing:
            self._listing.is_early = bool(replica.pending)
        if self.sends_files and not self.spec.dry_run:
            self._payload.leave_out_held(self.sent_files, removed)
        self.plan.device_bytes = {}
        if not self._is_new:  # A later cell may well leave the GPUs alone.
            self.plan.idle_gpu_advice = ""
        self.plan.session = asdict(
            InSession(
                self.spec.session or "",
                str(self.session.path),
                idle_s=self.spec.keep_warm or 0,
                hold_s=backend_for(self._whole).hold_s,
                can_save=session_workers.can_save(backend_for(self._whole)),
                keep_above=self.spec.keep_above,
                fetch=list(fetch),
                room=free_memory.free_bytes() if fetch else 0,
            )
        )

    def _follow_files(self) -> list[str]:
        """Send the session's files again that have changed here. Returns the names of those that have been deleted."""
        changed, removed = session_listing.changes_here(self.session)
        for name in changed:
            if not archives.is_excluded(name, self.spec.unsent) and not name.startswith(archives.APART):
                self.sent_files.files[name] = os.path.abspath(name)
        return removed

    def _take(self, source: Source) -> None:
        spec, earlier = self.spec, (self._ended or self.session).about
        self._replica.later_reads.update(earlier.later_reads)
        self._replica.imports.update(earlier.imports)
        with upkeep.naming_a_full_disk(spec.session or ""):
            restoration = self._restoration() if self._ended and not spec.dry_run else None
        self._payload = SessionPayload(source, self._replica, spec, restoration, is_portable=self.backend.is_remote)
        if not source.tree.body:
            self._payload.spared = {*self._fetched, *(self._replica.displaced & self._replica.namespace.keys())}
        self.take_cell(self._payload)

    def _restoration(self) -> Restoration | None:
        """Choose the saved values that go straight into the new session, and never through this kernel's memory."""
        ended, namespace = self._ended, self._replica.namespace
        assert ended
        if ended.about.is_lost:
            console.warn(upkeep.account_of_loss(ended))
            return None
        names, unsaved = [], {}
        if upkeep.has_values(ended):
            unreported, about = ended.about.unreported, saved.package_of(ended).about
            ours = [name for name, where in placeholders(namespace).items() if where.folder == ended.path]
            # Those that this kernel has had, and lacks now, it has deleted.
            unseen = [name for name, facts in ended.kept.items() if facts.job in unreported]
            lacking = unseen if saved.is_known_here(ended) else [*about["sizes"], *about["unsaved"]]
            lacking = [name for name in lacking if name not in namespace]
            names = [name for name in (*ours, *lacking) if name in about["sizes"]]
            unsaved = {name: about["unsaved"][name] for name in (*ours, *lacking) if name in about["unsaved"]}
            saved.mark_unsaved(ended, unsaved, namespace)
        kept = ended.kept
        shown = delivery.listing([name for name in names if name in kept])
        console.note(
            f"Session {ended.title} had ended, as {ended.about.ending}. It begins again in new processes"
            + (f", with the saved {shown}." if shown else ".")
        )
        if unsaved:
            console.warn(f"Not everything could be saved: {'; '.join(unsaved.values())}. Make that again.")
        return Restoration(ended, names, saved.common_ledger(ended)) if names else None

    def start(self) -> Job:
        session, replica = self.session, self._replica
        with interrupts.held():
            if self._is_new:
                self._store_session()
            try:
                job = super().start()
            except BaseException as error:
                if self._is_new and session.exists and not session.about.has_run:
                    upkeep.remove(session)
                elif isinstance(error, TrainerError) and (loss := replies.loss_of(session, str(error))):
                    raise TrainerError(loss) from None
                raise
            replicas.keep(replica)
            replica.predecessor = replica.predecessor or self._ended
        return job

    def leave_running(self) -> None:
        """If the job's reply is still to come, have the changes that plain cells make meanwhile be seen."""
        if self._replica.pending and not self._replica.agreed.shared.tracker:
            self._replica.agreed.shared.settle()

    def _store_session(self) -> None:
        session, spec = self.session, self.spec
        session.path.mkdir(mode=0o700)
        session.secret.write_text(secrets.token_hex(32))
        session.begin(About(used=time.time(), kernel=this_kernel()))
        record = Record(
            name=session.name,
            family=spec.session or "",
            work="pool",
            bytes_sent=self._payload.size,
            created=time.time(),
            folder=str(self.backend.notebook_folder),
            options=shape.shape_of(self._whole) | ({"root": spec.root} if spec.root else {}),
            id=secrets.token_hex(8),
            release=__version__,
        )
        session.write_record(record)
        _ = session.record  # It is then known for as long as a placeholder names it.

    def _launch_or_discard(self, folder: JobFolder, lock: BaseFileLock) -> None:
        """Launch the job, which counts as sent from now on, as one that is interrupted here may yet have run."""
        replica = self._replica
        self._payload.note_sent(folder)
        if self.sends_files:
            session_listing.note_sent(folder)
        lasting = {name: value for name, value in self._whole.chosen().items() if name in shape.LASTING}
        self.session.update(
            tie=replica.id, later_reads=sorted(replica.later_reads), imports=sorted(replica.imports), options=lasting
        )
        try:
            super()._launch_or_discard(folder, lock)
        except BaseException:
            if folder.exists:
                self.leave_running()
            else:
                replica.agreed = replica.pending.pop().before or replica.agreed
            raise


def _new_folder(title: str) -> SessionFolder:
    return SessionFolder(home.private_folder("sessions") / home.fresh_name(as_job_name(title) or "session"))
