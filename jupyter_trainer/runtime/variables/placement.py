"""Maps each of the notebook's devices to one of this process's.

All that travels names a device as the notebook does. A job may have fewer GPUs, and each of several ranks has its own.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass
class _Job:
    sent: list[str]
    """The notebook's devices from which data has come."""
    local_rank: int | None
    """The rank's number on its node, or None in a job of one process."""
    origins: dict[str, str] = field(default_factory=dict)
    """For each device here, the first of the notebook's that it was chosen for."""
    stand_ins: dict[str, str] = field(default_factory=dict)
    """For each kind of the notebook's that is absent here, such as "mps", the kind that takes its place."""


_job: _Job | None = None


def begin_job(sent: Iterable[str], local_rank: int | None) -> None:
    """Make this process a rank, with inputs from those devices. `local_rank` is None if it is the only one."""
    global _job
    _job = _Job(sorted(sent), local_rank)


def is_job() -> bool:
    return _job is not None


def is_one_of_several_ranks() -> bool:
    return _job is not None and _job.local_rank is not None


def stand_in(kind: str, absent: str) -> None:
    if _job:
        _job.stand_ins[absent] = kind


def here(label: str, count: int) -> str | None:
    """Return the device for the notebook's `label`, such as "cuda:1", if there are `count` of its kind here."""
    kind, _, number = label.partition(":")
    if not count:
        return None
    kind = _job.stand_ins.get(kind, kind) if _job else kind
    if not number:  # The current one.
        return kind
    if _job is None:
        return label if int(number) < count else None
    device = f"{kind}:{index_for(label, _job.sent, _job.local_rank) % count}"
    _job.origins.setdefault(device, label)
    return device


def index_for(label: str, sent: list[str], local_rank: int | None) -> int:
    """Return the number of a rank's device for `label`, if it has that many."""
    kind, _, number = label.partition(":")
    if local_rank is None:
        return int(number or 0)
    # A model that the notebook has spread over two GPUs gets two in each rank.
    spread = [each for each in sent if each.startswith(f"{kind}:")] or [label]
    return local_rank * len(spread) + (spread.index(label) if label in spread else 0)


def in_notebook(device: str) -> str:
    """Return the notebook's name for a device of this process."""
    if not _job or device in _job.origins:
        return _job.origins[device] if _job else device
    kind, colon, number = device.partition(":")
    return next((absent for absent, here in _job.stand_ins.items() if here == kind), kind) + colon + number


def renumbered(device: str) -> str:
    """Return the notebook's name for a device, for state that only a device of the same kind can take."""
    return f"{device.partition(':')[0]}:{in_notebook(device).partition(':')[2]}"
