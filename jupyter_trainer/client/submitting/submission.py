"""From options and some work to a started job."""

import os
import secrets
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path

from filelock import BaseFileLock

from ... import console, interrupts
from ...backends import Backend, backend_class, orphans, remote
from ...backends import environment as instance_environment
from ...backends.capabilities import StartsSweeps
from ...capture.environment import hash_seeds, hub_cache, packages
from ...capture.environment.preloads import preloads
from ...capture.files import project, sync_source
from ...capture.files.sent_files import SentFiles
from ...capture.inputs.chunk_names import name_of
from ...capture.inputs.payload import RESULT, Payload, portable_path
from ...errors import OptionError, TrainerError
from ...jobs import home, home_size
from ...jobs.diagnostics import catching_faults
from ...jobs.folder import JobFolder, Record
from ...jobs.summaries import InputSummary
from ...options.requirements import requirements_text
from ...options.spec import JobSpec
from ...runtime.folder import disk
from ...runtime.folder.archives import is_excluded
from ...runtime.folder.layout import save
from ...runtime.folder.listings import Listing
from ...runtime.folder.plan import Plan, Remote
from ...runtime.folder.state import State
from ...runtime.variables.bulk import without_collecting
from ...runtime.variables.store import Store
from ...version import __version__
from ...workers import choice, pools, supervision
from ...workers.choice import backend_for
from ..job import Job
from ..ports import tensorboards
from . import gpu_checks, launching, library_checks
from .job_project import JobProject

_EARLY_START_BYTES = 32 << 20
"""Inputs that take long enough to store for the launch to begin first."""


def _check_leave(backend: Backend, claim: str | None) -> None:
    spec, layout = backend.spec, backend.layout
    if not spec.leave or not backend.is_remote or layout.has_project:
        return
    if not (claim or layout.is_on_users_disk):
        way = "Give --storage CLAIM" if "storage" in backend_class(spec.backend).honours else "Write to a --data mount"
        raise OptionError(f"--leave needs a disk that outlasts the job, and this job has none. {way}, or drop --leave.")
    if spec.extra.get("host", ())[1:]:
        raise OptionError("--leave would give each of the job's hosts other files. Use one --host, or drop --leave.")


class Submission:
    """Make one, which checks the options before anything is pickled; `take` some work; then `start`."""

    takes_session = False
    """Whether the work may run in a session. If not, a session that the config makes the default is ignored."""
    waits_for_upload = True
    """Outside a kernel, where the process may end at once."""
    claim: str | None = None
    """The job's `--storage`, or its session's."""

    def __init__(
        self,
        spec: JobSpec,
        stem: str = "train",
        *,
        also_noted: frozenset[str] = frozenset(),
        index_urls: Sequence[str] = (),
    ) -> None:
        if spec.session and not self.takes_session:
            spec = replace(spec, session=None)
        notes = backend_for(spec).review(also_noted)
        self.claim = self.claim or spec.storage
        _check_leave(backend_for(spec), self.claim)
        self._code = sync_source.fetch(spec) if spec.sync_mode else None
        if self._code:
            spec, notes = self._code.spec, [*notes, *filter(None, [self._code.note])]
        self.spec = spec
        self.name = spec.name or home.fresh_name(stem)
        self.backend = backend_for(spec)
        self.payload: Payload | None = None
        self._listing: Listing | None = None
        self._work, self._index_urls = "command", index_urls
        self._variables, layout = instance_environment.capture(self.backend), self.backend.layout
        if spec.tensorboard and console.shell() and not spec.dry_run:
            tensorboards.require()
        if "://" in (spec.logdir or ""):
            raise OptionError(f"--logdir {spec.logdir} is not a folder. Give a path, or leave it out.")
        for path in spec.include:
            if not Path(path).expanduser().exists():
                raise OptionError(f"--include {path}: there is no such file or folder in {Path.cwd()}.")
        if spec.root:
            project.given_root(spec.root)
        self.plan = Plan(
            self.name,
            nodes=spec.size,
            roles=[spec.group_of(node).role for node in range(spec.size) if spec.has_roles],
            nproc=spec.processes_per_node,
            working_dir=layout.working_dir,
            timeout_s=None if spec.retries and layout.has_time_limit and self.backend.has_storage else spec.timeout,
            start_timeout_s=spec.start_timeout,
            is_queued=bool(spec.queue) and layout.has_queue,
            requirements=requirements_text(spec),
            logdir=spec.logdir,
            debug=spec.debug,
            debug_on_error=spec.debug_on_error,
            debug_rank=spec.debug_rank,
            debug_timeout_s=spec.debug_timeout,
            has_gpus=bool(spec.gpus) if self.backend.is_remote else spec.gpus != 0,
            disk_wait_s=0 if self.backend.is_remote else self.backend.hold_s,
            retries=spec.retries,
            secret_env=list(spec.secret_env),
            hash_seed=hash_seeds.for_job(),
            keep_warm_s=0 if spec.session else choice.keep_warm_s(self.backend),
            store_bytes=spec.store_size,
            own_env=[*spec.env, *spec.secret_env, *layout.own_variables],
            remote=asdict(self._remote()) if self.backend.is_remote else None,
        )
        for note in notes:
            console.note(note)

    def _remote(self) -> Remote:
        spec, layout = self.spec, self.backend.layout
        checks_gpus = not (spec.no_gpu_check or layout.picks_free_gpus) and spec.gpu_resource.startswith("nvidia.com/")
        users_own = [spec.working_dir] if spec.working_dir and layout.is_on_users_disk else []
        return Remote(
            hold_s=0 if self.backend.has_storage else self.backend.hold_s,
            needs_gpu=checks_gpus and bool(spec.gpus),
            gpu_advice=layout.gpu_advice,
            disposable_mounts=list(layout.disposable_mounts),
            memory=remote.size_text(spec.memory),
            may_move=not (spec.working_dir or layout.has_project),
            exclude=list(spec.exclude),
            mounts=[*(mount.path for mount in remote.mounts(spec)), *users_own],
            has_project=layout.has_project,
        )

    def take_command(self, command: str) -> None:
        if self.spec.debug or self.spec.debug_on_error:
            raise OptionError(
                "A shell command has no Python of ours to debug. Drop the --debug options, call "
                "debugpy.listen(5678) in its code, and use `forward` on that port."
            )
        self._refuse_sweep()
        self.plan.command = command
        self._complete()

    def take_function(self, payload: Payload) -> None:
        self._refuse_sweep()
        self._work, self.payload, self.plan.only = "function", payload, [RESULT]
        self._complete()

    def _refuse_sweep(self) -> None:
        if self.spec.sweep:
            raise OptionError("--sweep sets the variables of a %%train cell. Here, start one job for each value.")
        if (self.spec.scatter or self.spec.gather) and self.spec.world_size > 1:
            raise OptionError("--scatter and --gather name the variables of a %%train cell. Drop them here.")

    def take_cell(self, payload: Payload) -> None:
        source, plan = payload.source, self.plan
        plan.future_flags, plan.shows_value, plan.timed = source.future_flags, source.shows_value, source.timed
        plan.only = [] if self.spec.no_return else list(self.spec.outputs) or None
        if payload.spread:
            plan.scatter, plan.gather = payload.spread.scatter, payload.spread.gather
        plan.is_of_kernel, plan.may_ask = console.in_kernel(), console.can_ask()
        plan.is_solitary = plan.world_size == 1 and not payload.mentions_ranks
        if plan.world_size > 1:
            library_checks.refuse_unfit_for_ranks(payload)
        self._work, self.payload = "cell", payload
        self._complete()

    @cached_property
    def _project(self) -> JobProject:
        return JobProject(self.payload, self.plan.command, self.spec)

    @cached_property
    def sent_files(self) -> SentFiles:
        sent, fetched = self._project.sent, self._code.files if self._code else {}
        sent.fetched = {name: path for name, path in fetched.items() if not is_excluded(name, self.spec.unsent)}
        return sent

    @without_collecting()
    def _take_project(self) -> None:
        """Settle the root, which the backend's folders depend on, and refuse too many files."""
        self.spec, self.backend = self._project.spec, self._project.backend
        self.plan.working_dir, self.plan.remote = self._project.working_dir, asdict(self._remote())
        self._project.describe_in(self.plan, self.claim)
        hub_cache.describe_in(self.plan)
        self.sent_files.check_size()
        self._listing = self._project.listing() if self.payload else None
        for warning in self._project.warnings():
            console.warn(warning)

    def _complete(self) -> None:
        """Add what an image lacks, and say what stays behind."""
        spec, plan = self.spec, self.plan
        if self.payload and plan.keep_warm_s and (spec.debug or spec.debug_on_error):
            plan.cold_reason = "a job that is to be debugged adjusts torch as that is imported"
        elif self.payload and plan.keep_warm_s:
            plan.preload, plan.cold_reason = preloads(self.payload)
        if self.payload:
            for warning in self.payload.warnings():
                console.warn(warning)
            for note in self.payload.notes():
                console.note(note)
            if self.backend.is_remote:
                library_checks.note_missing_secrets(self.payload, plan.own_env)
            plan.device_bytes, plan.asks_for_gpus = self.payload.device_sizes, bool(spec.gpus)
            plan.idle_gpu_advice = gpu_checks.review(spec, self.payload)
        if self.backend.is_remote:
            if self.sends_files:
                self._take_project()
            self._add_what_is_lacking()
            if names := [name for name in packages.changed_variables() if name not in plan.own_env]:
                console.note(
                    f"Environment variables that were set here stay behind: {', '.join(names)}. "
                    "Pass them on with --env or --secret-env."
                )
        if plan.requirements:
            indexes = (f"--{'extra-' if i else ''}index-url {url}\n" for i, url in enumerate(self._index_urls))
            plan.requirements = "".join(indexes) + plan.requirements

    @property
    def sends_files(self) -> bool:
        return self.backend.is_remote and not self.backend.layout.has_project

    def _add_what_is_lacking(self) -> None:
        spec, is_bare = self.spec, self.backend.layout.is_bare
        takes_image = "image" in backend_class(spec.backend).honours
        if is_bare is None:
            is_bare, lack = (
                takes_image and not (spec.runtime or all(group.image for group in spec.groups)),
                "an --image",
            )
        else:
            lack = "a --python"
        imports = self.sent_files.imports if self.sends_files else self.payload.libraries if self.payload else set()
        self.plan.wants_gpu_builds = spec.gpus != 0 and not spec.no_gpu_check
        if is_bare and (pins := packages.add_to(self.plan, imports)):
            console.note(
                f"Without {lack}, the job installs what it needs at this Python's versions: {', '.join(pins)}."
            )

    def start(self) -> Job:
        """Store and launch the job. If that fails nothing of it is left, and an interrupt ends it."""
        with interrupts.held():
            folder, lock = home.create_locked(self.name, is_fresh=self.spec.name is None)
            try:
                self._store(folder, self.name, None)
                self._launch_or_discard(folder, lock)
            finally:
                lock.release()
            job = Job(folder)
            if self.waits_for_upload and self.backend.is_remote and not console.shell():
                launching.ending_if_interrupted(folder, lambda: launching.wait_for_upload(job))
        return job

    def _launch_or_discard(self, folder: JobFolder, lock: BaseFileLock) -> None:
        try:
            self.launch(folder, lock)
        except (TrainerError, OSError) as error:
            # A job that has been marked as failed stays, for its log to be read or for `clean` to finish.
            if folder.exists and not folder.state().status.is_final:
                home.discard(folder)
            raise self._explained(error, folder) from None

    def store(self, name: str, queue: str, sibling: JobFolder | None) -> JobFolder:
        """Store a job that waits for `launch` while the lock `queue` is held. It shares the inputs of `sibling`."""
        folder, lock = home.create_locked(name, is_fresh=self.spec.name is None)
        try:
            self._store(folder, name, sibling, queue)
        finally:
            lock.release()
        return folder

    def _store(self, folder: JobFolder, family: str, sibling: JobFolder | None, queue: str = "") -> None:
        try:
            if queue:
                folder.queued.write_text(queue)
            interrupts.allowed(lambda: self._fill(folder, family, sibling))
        except BaseException as error:
            home.discard(folder)
            if isinstance(error, OSError):
                raise self._explained(error, folder) from None
            raise

    def launch(self, folder: JobFolder, lock: BaseFileLock) -> None:
        """Launch a stored job, whose `lock` the caller holds. Call it with interrupts held; one ends the job."""
        if self.backend.is_remote and not self.spec.keep_warm:
            pools.make_room(self.spec)
        orphans.note_place(self.spec)
        is_early = folder.storing.exists()
        launched = supervision.launch(folder, self.backend, lock, self._variables)
        if is_early:
            with launching.discarding_on_error(folder, launched):
                interrupts.allowed(lambda: self._write_payload(folder.pinned()))
                folder.storing.unlink()
            home_size.enforce(self.spec.home_size)
        launching.ending_if_interrupted(folder, launched.result)

    def start_as_one(self, folders: list[JobFolder]) -> bool:
        """Have the backend start a sweep's stored trials together, if it can. They must still be launched."""
        if not isinstance(self.backend, StartsSweeps):
            return False
        orphans.note_place(self.spec)
        with catching_faults(folders[0]):
            self.backend.start_sweep(folders, self.name, self._variables)
        return True

    def _explained(self, error: TrainerError | OSError, folder: JobFolder) -> TrainerError:
        if isinstance(error, TrainerError):
            return error
        if disk.is_full(error):
            home.cache().drop_unused()
            inputs = f" for {self.payload.largest()}" if self.payload and self.payload.sent else ""
            return TrainerError(f"The disk of {home.home()} has no room{inputs}. {home.MORE_ROOM}")
        return TrainerError(f"The job could not be started in {folder.path}: {error}. Try {console.command('doctor')}.")

    def _fill(self, folder: JobFolder, family: str, sibling: JobFolder | None) -> None:
        is_remote, created = self.backend.is_remote, time.time()
        self.plan.name, self.plan.folder_in_notebook = folder.name, str(folder.path) if is_remote else ""
        if self.sends_files:
            self.plan.sys_path = portable_path(self.sent_files.root, self.sent_files.import_folders)
        else:
            self.plan.sys_path = portable_path(None)
        folder.secret.write_text(secrets.token_hex(32))
        if sibling:
            folder.link_payload_of(sibling)
            size = sibling.record.bytes_sent
        elif self.payload and self._starts_early and not folder.queued.exists():
            folder.storing.touch()
            self.payload.begin_writing(folder)
            size = self.payload.size + self._write_files(folder)
        else:
            size = self._write_payload(folder) + self._write_files(folder)
        save(folder.plan, self.plan)
        command = {"the command": self.plan.command or ""}
        save(
            folder.input_summary,
            self.payload.summary(self.plan.trial) if self.payload else InputSummary(helpers=command),
        )
        if is_remote:
            save(folder.status, State())  # A full disk has room only in files that exist.
        notebook = Path(os.environ.get("JPY_SESSION_NAME", ""))
        if not folder.queued.exists():
            folder.launching.touch()  # If this process dies from here on, the job has failed.
        record = Record(
            name=folder.name,
            family=family,
            work=self._work,
            created=created,
            folder=os.getcwd(),
            options=self.spec.chosen(),
            bytes_sent=size,
            id=secrets.token_hex(8),
            notebook=notebook.name if notebook.suffix == ".ipynb" else "",
            release=__version__,
            may_be_trimmed=self.spec.name is None,
        )
        folder.write_record(record)
        home_size.enforce(self.spec.home_size)

    @property
    def _starts_early(self) -> bool:
        """How much a session's cell has to send is known only once that has been stored."""
        is_large = bool(self.payload and self.payload.size >= _EARLY_START_BYTES)
        return is_large and self.backend.layout.starts_early and not self.spec.session

    def _write_payload(self, folder: JobFolder) -> int:
        """Store the cell and its variables. Returns the bytes that they count for."""
        store = Store(folder.data, home.cache(), name_of=name_of)
        size = self.payload.write(folder, store) if self.payload else 0
        if folder.data.exists():
            home.cache().trim(self.spec.store_size)
        # For a local job, what the data store had already was not even written.
        return size if self.backend.is_remote else max(0, size - sum(store.borrowed.values()))

    @without_collecting()
    def _write_files(self, folder: JobFolder) -> int:
        if not self.sends_files:
            return 0
        if self._listing and any(self._listing.folders.values()):
            save(folder.listing, self._listing)
        with console.progress_of("Reading files") as progress:
            size = self.sent_files.write(folder.sent_files, folder.packs, progress)
        home_size.count(folder.sent_files)
        if folder.packs.exists():
            home.cache().trim(self.spec.store_size)
        return size
