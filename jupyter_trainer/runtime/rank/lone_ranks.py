"""Notices that a job's ranks have each trained a model alone."""

import sys
from typing import Any

from ..context import this_job
from ..variables import models

_OTHER_MEANS = ("mpi4py", "horovod", "tensorflow")
"""Libraries that join ranks in ways that we cannot see."""


def warnings(namespace: dict[str, Any], changed: list[str], words: set[str]) -> list[str]:
    """Return one warning, unless the ranks were joined, or the code knows of ranks and so may mean it."""
    if this_job.world_size == 1 or were_joined() or any("rank" in word.lower() for word in words):
        return []
    trained = [name for name in changed if models.weights_in([namespace.get(name)], namespace)]
    if not trained:
        return []
    return [
        f"Each of the {this_job.world_size} ranks changed {trained[0]} alone, as the cell made no process group, and "
        "the notebook has that of rank 0. Use DistributedDataParallel or a Trainer, or run one process."
    ]


def were_joined() -> bool:
    """Tell whether this process has, or has had, a process group or the like."""
    groups = sys.modules.get("torch.distributed.distributed_c10d")
    # The name of the backend stays when the group is destroyed.
    if groups and (groups.is_initialized() or getattr(groups, "_backend", "unknown")):
        return True
    jax = sys.modules.get("jax")
    return any(name in sys.modules for name in _OTHER_MEANS) or bool(jax and jax.distributed.is_initialized())
