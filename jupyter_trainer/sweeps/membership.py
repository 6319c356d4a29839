"""Which sweep a job belongs to. A sweep has no folder of its own: it is the trials whose records name it."""

import re
import secrets
from contextlib import suppress
from dataclasses import dataclass

from ..errors import TrainerError
from ..jobs import home
from ..jobs.folder import JobFolder
from ..runtime.folder.layout import from_fields

_TRIAL = re.compile(r"(.+)-t([0-9]+)(-[0-9]+)?")


@dataclass(frozen=True)
class Membership:
    """The `sweep` of a trial's record."""

    id: str
    name: str
    family: str
    """The name that was asked for, before any suffix."""
    number: int = 0
    """The trial's. A rerun has that of the trial that it replaces."""

    @property
    def trial_name(self) -> str:
        return f"{_stem(self.family)}-t{self.number}"


def _stem(family: str) -> str:
    return family[:42].rstrip("-")


def of(job: JobFolder) -> Membership | None:
    record = job.record
    if record.is_loaded:
        return None
    if record.sweep:
        return from_fields(record.sweep, Membership)
    # An earlier release has stored only the option, and a suffix for each sweep of the same name.
    if "sweep" in record.options and (parts := _TRIAL.fullmatch(job.name)):
        name = parts[1] + (parts[3] or "")
        return Membership(name, name, parts[1], int(parts[2]))
    return None


def trials_near(name: str) -> list[tuple[Membership, JobFolder]]:
    """List the trials of the sweeps that the name may stand for, and of some others, oldest first."""
    if not re.fullmatch("[a-z0-9-]+", name):
        return []
    found = []
    for stem in {_stem(name), _stem(re.sub("-[0-9]+$", "", name))}:
        for folder in map(JobFolder, (home.home() / "jobs").glob(f"{stem}-t[0-9]*")):
            with suppress(TrainerError):  # It is being stored or deleted, or cannot be read.
                found += [(member, folder)] if (member := of(folder)) else []
    return sorted(found, key=lambda each: each[1].record.created)


def new(family: str, *, is_fresh: bool) -> Membership:
    """Name a new sweep. As with jobs, a name that is taken gets a suffix."""
    names = [] if is_fresh else [member.name for member, _ in trials_near(family) if member.family == family]
    number = max((int(name.removeprefix(family).lstrip("-") or 1) for name in names), default=0) + 1
    return Membership(secrets.token_hex(8), family if number == 1 else f"{family}-{number}", family)
