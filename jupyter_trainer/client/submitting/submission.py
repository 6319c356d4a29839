"""From options and some work to a started job."""

import os
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from ... import console
from ...backends import Backend, backend_class
from ...backends import environment as instance_environment
from ...capture.environment import hash_seeds, hub_cache, indexes, packages
from ...capture.environment.preloads import preloads
from ...capture.files import project, sync_source
from ...capture.files.sent_files import SentFiles
from ...capture.inputs.chunk_names import name_of
from ...capture.inputs.payload import RESULT, Payload, portable_path
from ...errors import OptionError
from ...jobs import home, home_size
from ...jobs.folder import JobFolder, Record
from ...jobs.summaries import InputSummary
from ...options.requirements import requirements_text
from ...options.spec import JobSpec
from ...runtime.folder.archives import is_excluded
from ...runtime.folder.layout import save
from ...runtime.folder.listings import Listing
from ...runtime.folder.plan import Plan
from ...runtime.variables.bulk import without_collecting
from ...runtime.variables.store import Store
from ...workers.choice import backend_for
from ..ports import tensorboards
from . import gpu_checks, library_checks, planning
from .job_project import JobProject
from .starter import Starter

_EARLY_START_BYTES, _EARLY_START_FILES = 32 << 20, 2000
"""Inputs and files that take long enough to store for the launch to begin first."""
_MOST_LATE_BYTES = 2 * 10**9
"""More files than this are read before the launch, or the job's GPUs would wait for that too."""


def _check_leave(backend: Backend, claim: str | None) -> None:
    spec, layout = backend.spec, backend.layout
    if not spec.leave or not backend.is_remote or layout.has_project:
        return
    if not (claim or layout.is_on_users_disk):
        way = "Give --storage CLAIM" if "storage" in backend_class(spec.backend).honours else "Write to a --data mount"
        raise OptionError(f"--leave needs a disk that outlasts the job, and this job has none. {way}, or drop --leave.")
    if spec.extra.get("host", ())[1:]:
        raise OptionError("--leave would give each of the job's hosts other files. Use one --host, or drop --leave.")


def what_is_not_given(backend: Backend) -> str:
    """Name the option that would bring a job its libraries, if it is to get the notebook's for lack of that."""
    spec, is_bare = backend.spec, backend.layout.is_bare
    if is_bare is not None:
        return "a --python" * is_bare
    has_image = spec.runtime or all(group.image for group in spec.groups)
    return "an --image" if "image" in backend_class(spec.backend).honours and not has_image else ""


class Submission(Starter):
    """Make one, which checks the options before anything is pickled; `take` some work; then `start`."""

    takes_session = False
    """Whether the work may run in a session. If not, a session that the config makes the default is ignored."""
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
        if spec.sweep and spec.keep_warm:  # Its trials have warm instances anyway, which end with them.
            spec = replace(spec, keep_warm=None)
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
        self.variables = instance_environment.capture(self.backend)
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
            working_dir=self.backend.layout.working_dir,
            requirements=requirements_text(spec),
            hash_seed=hash_seeds.for_job(),
            **planning.fields_for(self.backend),
        )
        for note in notes:
            console.note(note)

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
        self.plan.working_dir, self.plan.remote = self._project.working_dir, planning.remote_for(self.backend)
        self._project.describe_in(self.plan, self.claim)
        hub_cache.describe_in(self.plan)
        self.sent_files.check_size()
        self._listing = self._project.listing() if self.payload else None
        for warning in self._project.warnings():
            console.warn(warning)

    def _complete(self) -> None:
        """Add what an image lacks, and say what stays behind."""
        spec, plan = self.spec, self.plan
        is_warm = plan.keep_warm_s or (spec.sweep and spec.keep_warm is None)
        if self.payload and is_warm and (spec.debug or spec.debug_on_error):
            plan.cold_reason = "a job that is to be debugged adjusts torch as that is imported"
        elif self.payload and is_warm:
            plan.preload, plan.cold_reason = preloads(self.payload)
        if self.payload:
            for warning in self.payload.warnings():
                console.warn(warning)
            for note in self.payload.notes():
                console.note(note)
            if self.backend.is_remote:
                library_checks.note_missing_secrets(self.payload, plan.own_env)
            if not (self.sends_files or spec.session) and (spec.sweep or spec.background or self.backend.is_remote):
                self.payload.pin_modules()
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
            lines = (f"--{'extra-' if i else ''}index-url {url}\n" for i, url in enumerate(self._index_urls))
            plan.requirements = "".join(lines) + plan.requirements
        if plan.requirements and self.backend.is_remote:
            indexes.describe_in(plan)

    @property
    def sends_files(self) -> bool:
        return self.backend.is_remote and not self.backend.layout.has_project

    def _add_what_is_lacking(self) -> None:
        lack = what_is_not_given(self.backend)
        imports = self.sent_files.imports if self.sends_files else self.payload.libraries if self.payload else set()
        if lack and (pins := packages.add_to(self.plan, imports, self.payload.packer.modules if self.payload else ())):
            console.note(
                f"Without {lack}, the job installs what it needs at this Python's versions: {', '.join(pins)}."
            )

    def write_inputs(self, folder: JobFolder) -> Record:
        if self.sends_files:
            self.plan.sys_path = portable_path(self.sent_files.root, self.sent_files.import_folders)
        else:
            self.plan.sys_path = portable_path(None)
        if self.payload and self._starts_early:
            folder.storing.touch()
            self.payload.begin_writing(folder)
            size = self.payload.size + (self.sent_files.size if self._reads_files_late else self._write_files(folder))
        else:
            size = self._write_payload(folder) + self._write_files(folder)
        notebook = Path(os.environ.get("JPY_SESSION_NAME", ""))
        record = Record(self.name, self.name, self._work, time.time(), os.getcwd(), bytes_sent=size)
        record.notebook = notebook.name if notebook.suffix == ".ipynb" else ""
        if self.backend.layout.inherits_environment:
            record.python, record.variables = os.path.realpath(sys.prefix), packages.changed_variables()
        return record

    def summary(self) -> InputSummary:
        if self.payload:
            return self.payload.summary(self.plan.trial)
        return InputSummary(helpers={"the command": self.plan.command or ""})

    def _finish_storing(self, folder: JobFolder) -> None:
        self._write_payload(folder)
        if self._reads_files_late:
            self._write_files(folder)

    def _largest_inputs(self) -> str:
        return self.payload.largest() if self.payload and self.payload.sent else ""

    @property
    def _starts_early(self) -> bool:
        """How much a session's cell has to send is known only once that has been stored."""
        is_large = bool(self.payload and self.payload.size >= _EARLY_START_BYTES) or self._reads_files_late
        return is_large and self.backend.layout.starts_early and not (self.spec.session or self.spec.sweep)

    @property
    def _reads_files_late(self) -> bool:
        """Whether a job that starts early has its files read after that."""
        return (
            self.sends_files
            and len(self.sent_files.files) >= _EARLY_START_FILES
            and self.sent_files.size < _MOST_LATE_BYTES
        )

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
