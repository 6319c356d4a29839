"""The folder that holds all jobs, and their names."""

import os
import re
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from filelock import BaseFileLock, FileLock
from jupyter_core.paths import jupyter_data_dir

from .. import console
from ..errors import JobNotFoundError, TrainerError, did_you_mean
from ..runtime import system
from ..runtime.folder import disk
from ..runtime.folder.cache import Cache
from .folder import JobFolder

MORE_ROOM = "Run `clean`, or point JUPYTER_TRAINER_HOME at a larger disk."
_NAME = re.compile(r"[a-z0-9-]{1,100}")


def home() -> Path:
    return Path(os.environ.get("JUPYTER_TRAINER_HOME") or Path(jupyter_data_dir()) / "trainer").expanduser().absolute()


def private_folder(name: str) -> Path:
    """Return a folder in the home that only this user can enter, and make it if need be."""
    folder = home() / name
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise cannot_write(folder, error) from None
    return folder


def cannot_write(path: Path, error: OSError) -> TrainerError:
    advice = MORE_ROOM if disk.is_full(error) else "Point JUPYTER_TRAINER_HOME at a folder that you can write to."
    return TrainerError(f"Cannot make {path}: {error.strerror}. {advice}")


def cache() -> Cache:
    return Cache(cache_folder())


def cache_folder() -> Path:
    return home() / "data"


def value_files() -> Path:
    """The folder for files from jobs that values stand on. Nothing of ours ever removes one."""
    return private_folder("files")


def pool_folders() -> list[JobFolder]:
    return [JobFolder(path.parent) for path in sorted((home() / "pools").glob("*/job.json"))]


def side_worker_folders() -> list[JobFolder]:
    """List the folders of sweeps' dealers and lanes, and of the workers that hand over left files."""
    places = ("dealers/*", "dealers/*/lanes/*", "lenders/*")
    return [JobFolder(path.parent) for place in places for path in home().glob(f"{place}/job.json")]


def fresh_name(stem: str) -> str:
    return f"{stem[:40].rstrip('-') or 'train'}-{secrets.choice('abcdefghjkmnpqrstuvwxyz')}{secrets.token_hex(2)}"


def creating() -> BaseFileLock:
    """Held while a job's folder is made and locked, so that `clean` never takes it for one that was abandoned."""
    return FileLock(private_folder("jobs").with_name("creating.lock"))


def create(family: str, *, is_fresh: bool = False) -> JobFolder:
    """Make an empty folder for a job of that name, with a suffix if the name is taken.

    A name that `is_fresh` has had no suffix yet, which saves looking through all jobs.
    """
    return _create_after(family, [] if is_fresh else _suffixed(family))


def create_many(families: list[str]) -> Iterator[JobFolder]:
    """Do as `create` does for each name, with one look through the jobs. Call it while `creating`."""
    suffixed = defaultdict(list)
    for name in os.listdir(jobs := private_folder("jobs")):
        suffixed[name.rpartition("-")[0]].append(name)
    for family in families:
        yield _create_after(family, _of_family(family, map(jobs.joinpath, suffixed[family])))


def _create_after(family: str, earlier: list[Path]) -> JobFolder:
    jobs = private_folder("jobs")
    for number in count(max((int(path.name.rpartition("-")[2]) for path in earlier), default=0) + 1):
        folder = JobFolder(jobs / (family if number == 1 else f"{family}-{number}"))
        with suppress(FileExistsError):  # The next number may be free.
            folder.path.mkdir(mode=0o700)
            break
    return folder


def create_locked(family: str, *, is_fresh: bool = False) -> tuple[JobFolder, BaseFileLock]:
    """Create a job's folder, and return it with its lock, which is held."""
    try:
        with creating():
            folder = create(family, is_fresh=is_fresh)
            lock = folder.lock()
            lock.acquire()
    except OSError as error:
        raise cannot_write(home() / "jobs" / family, error) from None
    return folder, lock


def discard(folder: JobFolder) -> None:
    """Remove a job's folder. Its name is free at once, even where NFS keeps the folder of an open lock for `clean`."""
    with suppress(FileNotFoundError):  # It has been removed already.
        disk.remove_tree(set_aside(folder))


def set_aside(folder: JobFolder) -> Path:
    """Move a job's folder out of its supervisor's way, and return where it is."""
    return system.patiently(folder.path.rename, folder.path.with_name(f".deleted-{secrets.token_hex(4)}"))


def _suffixed(family: str) -> list[Path]:
    return _of_family(family, (home() / "jobs").glob(f"{family}-*"))


def _of_family(family: str, paths: Iterable[Path]) -> list[Path]:
    return [
        path
        for path in paths
        if re.fullmatch(f"{family}-[0-9]+", path.name) and _family(JobFolder(path)) in (family, None)
    ]


def _family(folder: JobFolder) -> str | None:
    try:
        return folder.record.family
    except TrainerError:
        return None


def _age(folder: JobFolder) -> float:
    try:
        return folder.record.created
    except TrainerError:
        return 0


def folders() -> list[JobFolder]:
    """List all jobs, oldest first."""
    found = map(JobFolder, (home() / "jobs").glob("[a-z]*"))
    return sorted((folder for folder in found if folder.exists), key=_age)


def exactly(name: str, job_id: str | None = None) -> JobFolder:
    """Find the job whose folder has that name, for callers that have it from a listing.

    `job_id` tells a job from a later one that has taken its name.
    """
    if not (_NAME.fullmatch(name) and (folder := JobFolder(home() / "jobs" / name)).exists):
        raise JobNotFoundError(f'There is no job "{name}". It may have been deleted.')
    if job_id is not None and folder.record.id != job_id:
        raise JobNotFoundError(f"Job {name} has been deleted, and another has its name.")
    return folder


def _is_left_over(folder: JobFolder) -> bool:
    """Whether it is a trial, and a later sweep of the same name has begun."""
    trial = re.fullmatch(r"(.+)-t[0-9]+", _family(folder) or "")
    if not trial or "sweep" not in folder.record.options:
        return False
    later = [first for first in map(JobFolder, _suffixed(f"{trial[1]}-t1")) if _age(first) > _age(folder)]
    return any("sweep" in first.record.options and not _are_of_one_sweep(first, folder) for first in later)


def _are_of_one_sweep(one: JobFolder, other: JobFolder) -> bool:
    return bool(one.record.sweep and other.record.sweep and one.record.sweep["id"] == other.record.sweep["id"])


def find(name: str | None, *, is_strict: bool = False) -> JobFolder:
    """Find the latest job that was given that name, or the latest of all. `NAME-1` is the first of several.

    Unless it `is_strict`, `NAME-1` also finds a `NAME` that is the only one.
    """
    if name is None:
        candidates = folders()
    elif _NAME.fullmatch(name):
        exact, first = (JobFolder(home() / "jobs" / each) for each in (name, name.removesuffix("-1") or name))
        candidates = [each for each in (exact, *map(JobFolder, _suffixed(name))) if each.exists]
        if not candidates and first.exists and (_suffixed(first.name) or not is_strict or _is_left_over(first)):
            return first
    else:
        candidates = []
    if candidates:
        found = max(candidates, key=_age)
        if name == _family(found) and _is_left_over(found):
            exact_name = f"{name}-1" if found.name == name else found.name
            raise TrainerError(
                f'The latest sweep of that name has no trial "{name}". An earlier one\'s is "{exact_name}".'
            )
        return found
    if name is None:
        raise JobNotFoundError(f"There are no jobs yet. Start one with %%train or {console.command('submit')}.")
    advice = did_you_mean(name, [folder.name for folder in folders()]) or f" {console.command('list')} shows the jobs."
    raise JobNotFoundError(f'There is no job "{name}".{advice}')
