"""Makes a kernel's arrangements with libraries ahead of its first job, without importing any of them."""

import os
from functools import wraps
from typing import Any

from ..imports import when_imported
from .pytorch import precision

JAX_PREALLOCATES = "XLA_PYTHON_CLIENT_PREALLOCATE"
ASKED_PRECISION = "_jupyter_trainer_precision"


def prepare() -> None:
    precision.watch()
    when_imported("jax", _leave_room_for_jobs)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        when_imported(f"{package}.trainer.connectors.accelerator_connector", _note_asked_precision)


def _note_asked_precision(module: Any) -> None:
    """On a CPU, Lightning 2.6 replaces "16-mixed" with "bf16-mixed". A job that has a GPU is to get the former."""
    choose = getattr(getattr(module, "_AcceleratorConnector", None), "_check_and_init_precision", None)
    if choose is None or hasattr(choose, "__wrapped__"):
        return

    @wraps(choose)
    def note_and_choose(connector: Any) -> Any:
        vars(connector)[ASKED_PRECISION] = connector._precision_flag
        return choose(connector)

    module._AcceleratorConnector._check_and_init_precision = note_and_choose


def _leave_room_for_jobs(jax: Any) -> None:
    """When it first computes, JAX would claim three quarters of the GPU that a local job needs too."""
    os.environ.setdefault(JAX_PREALLOCATES, "false")
