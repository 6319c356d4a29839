"""One job's folder."""

import json
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..errors import JobNotFoundError, TrainerError
from ..options.spec import OPTIONS, JobSpec, all_options
from ..runtime import system
from ..runtime.folder.layout import Entry, Layout, from_fields, save
from ..runtime.folder.state import State
from ..runtime.protocol import transfer

FORMAT = 1
_MUCH_BYTES = 32 << 20


class DamagedJobError(TrainerError):
    """A job's own files cannot be understood."""


@dataclass
class Record:
    """`job.json`: what was submitted. It is written last, so a folder without it is not yet a job."""

    name: str
    family: str
    """The name that was asked for, before any suffix."""
    work: str
    """`cell`, `function` or `command`; or `pool` for warm instances."""
    created: float
    folder: str
    """The notebook's working folder."""
    options: dict[str, Any] = field(default_factory=dict)
    bytes_sent: int = 0
    id: str = ""
    """Marks all that a backend makes for this job."""
    is_adopted: bool = False
    """Whether it was submitted from another machine, and found on the cluster."""
    is_loaded: bool = False
    """Whether it came from a file, so that no backend has anything of it."""
    notebook: str = ""
    """The notebook's file name, where the kernel knows it."""
    may_be_trimmed: bool = False
    """Whether `--home-size` may take its data once that has been pulled."""
    release: str = ""
    """The release that has submitted the job, and so that of its worker. Releases before 0.2.0 stored none."""
    python: str = ""
    """The `sys.prefix` of a local job's Python."""
    variables: list[str] = field(default_factory=list)
    """The names of the environment variables that a local job's kernel had set, and that a rerun needs."""
    sweep: dict[str, Any] | None = None
    """The fields of `Membership`, if it is a trial."""
    format: int = FORMAT


class JobFolder(Layout):
    """Once its record has been read, it stands for that job alone, and not for a later one of the same name."""

    visiting = Entry("visiting")
    """Exists while an adopted job is only looked at, and its results are left for its own machine."""
    queued = Entry("queued")
    """Exists while a trial waits for its turn. It names a lock that is held while the trials are being stored."""
    pulled = Entry("pulled")
    """Exists once all of its results have reached a notebook."""
    has_last_copies = Entry("has-last-copies")
    """Exists if some of its files could not be written to the notebook's folder."""
    rewritten = Entry("rewritten.jsonl")
    """Lists the notebook's files that have been changed in place for it."""
    pulled_early = Entry("pulled-early.json")
    """Has the size and date of each file that was pulled while the job ran, so that a later one may replace it."""
    deleted_files = Entry("deleted")
    """Has the notebook's files that the job has deleted, under their paths from the root."""
    unwritten_files = Entry("unwritten.zip")
    """Has the job's files that can have no place on this machine."""
    trimmed = Entry("trimmed")
    """Exists once `--home-size`, which it names, has taken its data."""
    launching = Entry("launching")
    """Exists while the first instances are being made. It stays if that was cut off."""
    storing = Entry("storing")
    """Exists while large inputs are being stored, after the job's launch has begun. It stays if that was cut off."""
    restarting = Entry("restarting")
    """Exists while lost instances are being replaced. It stays if that was cut off."""
    restarts = Entry("restarts")
    """Has a byte for each time that instances were replaced."""
    end_request = Entry("end-request.json")
    """Asks the supervisor to end the job without its lead."""
    verdict = Entry("verdict.json")
    """The final state, from when nothing more is needed of the instances until they are removed."""
    remark = Entry("remark.json")
    """What the supervisor has to say about a job whose lead writes the status here itself."""
    source = Entry("source.json")
    """Exists once a remote lead has been reached. It names the one whose journal is being copied."""
    dealer = Entry("dealer")
    """Names the folder of the worker that gives a trial its turn, and keeps its results."""
    pool = Entry("pool")
    """Names the pool whose warm instances the job runs in."""
    entered = Entry("entered")
    """Exists once the worker of its pool or session has the job."""
    turned_away = Entry("turned-away")
    """Exists once that worker has said that it has the job no more."""
    reopened = Entry("reopened")
    """Names the release that has started a worker for what an earlier one has left."""
    orders_done = Entry("relayed")
    """Says how far into the journal the job's orders to its notebook have been carried out."""
    input_summary = Entry("sketch.json")
    """Has the job's small inputs and its helpers, for `compare` and `diff`."""
    deleting = Entry("deleting")
    """Exists while it is being ended in order to be deleted."""
    diagnostics = Entry("trainer.log")

    _record_stamp: tuple[int, int] | None = None

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def exists(self) -> bool:
        return self._is_at(self.path)

    def _is_at(self, path: Path) -> bool:
        stamp = _stamp_of_record(path)
        if stamp is None or self._record_stamp in (None, stamp):
            return stamp is not None
        try:
            is_same = JobFolder(path).record.id == self.record.id
        except TrainerError:
            return False
        if is_same:
            self._record_stamp = stamp
        return is_same

    @cached_property
    def record(self) -> Record:
        stamp = _stamp_of_record(self.path)
        record: Record = self._load("job.json", Record)
        self._record_stamp = stamp
        return record

    @cached_property
    def spec(self) -> JobSpec:
        stored = {
            name: value for name, value in self.record.options.items() if name in OPTIONS or name in all_options()
        }
        return JobSpec.of({name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()})

    def write_record(self, record: Record) -> None:
        save(self.path / "job.json", record)

    def state(self) -> State:
        """Read the state as last written. A job whose workers have died may since have ended."""
        _ = self.record  # A job of a newer format is never looked into.
        try:
            state: State = self._load("status.json", State)
        except JobNotFoundError:
            state = State()
        if not self.exists:
            raise JobNotFoundError(f"Job {self.name} has been deleted.")
        return state

    def pinned(self) -> "JobFolder":
        """Return a handle for long work. Once the job is deleted, using any of its paths raises `JobNotFoundError`."""
        return _PinnedFolder(self)

    def payload_names(self) -> list[str]:
        """Name the files that the job was given, but not its plan. Chunks of its results may be among them."""
        others = {path.name for path in (self.plan, self.results, self.error, *self.returned_archives.values())}
        return [name for name in transfer.names_in(self.path) if name not in others]

    @property
    def has_much_to_send(self) -> bool:
        """Whether its upload is to wait until its packages are known to install."""
        return self.storing.exists() or self.record.bytes_sent > _MUCH_BYTES

    def lock(self) -> FileLock:
        """Make the lock that the process holds that is submitting or supervising the job."""
        return FileLock(system.lock_for(self.path), timeout=0, thread_local=False)

    def is_locked(self, other: str | None = None) -> bool:
        """Whether a process holds the job's own lock, or the one at the path `other`."""
        try:
            with FileLock(other, timeout=0) if other else self.lock():
                return False
        except Timeout:
            return True

    def _load(self, name: str, cls: type[Any]) -> Any:
        try:
            with system.patiently(open, f"{self.path}/{name}", "rb", buffering=0) as file:
                fields = json.loads(file.read())
            # Before anything else is made of it, as a newer format may have other fields.
            if fields.get("format", FORMAT) > FORMAT:
                raise TrainerError(
                    f"Job {self.name} has format {fields['format']}, from a newer jupyter-trainer. "
                    f"This one reads format {FORMAT}, and leaves the job as it is. Upgrade to open it."
                )
            return from_fields(fields, cls)
        except FileNotFoundError:
            raise JobNotFoundError(f"Job {self.name} has been deleted.") from None
        except (ValueError, TypeError, AttributeError) as error:
            raise DamagedJobError(f"{self.path / name} is damaged ({error}). Delete job {self.name}.") from None


class _PinnedFolder(JobFolder):
    def __init__(self, folder: JobFolder) -> None:
        self._path, self.record, self._record_stamp = folder.path, folder.record, folder._record_stamp

    @property
    def path(self) -> Path:  # type: ignore[override]
        if not self.exists:
            raise JobNotFoundError(f"Job {self.name} has been deleted.")
        return self._path

    @property
    def name(self) -> str:
        return self._path.name

    @property
    def exists(self) -> bool:
        return self._is_at(self._path)


def _stamp_of_record(folder: Path) -> tuple[int, int] | None:
    """Return the inode and time of `job.json`, which show without reading it that it is still the same file."""
    try:
        facts = os.stat(f"{folder}/job.json")
    except (FileNotFoundError, NotADirectoryError):
        return None
    return facts.st_ino, facts.st_mtime_ns
