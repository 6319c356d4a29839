"""What a kernel has to arrange with libraries ahead of its first job. None is imported for it."""

import os
from typing import Any

from ..imports import when_imported
from .pytorch import precision

JAX_PREALLOCATES = "XLA_PYTHON_CLIENT_PREALLOCATE"


def prepare() -> None:
    precision.watch()
    when_imported("jax", _leave_room_for_jobs)


def _leave_room_for_jobs(jax: Any) -> None:
    """When it first computes, JAX would claim three quarters of the GPU that a local job needs too."""
    os.environ.setdefault(JAX_PREALLOCATES, "false")
