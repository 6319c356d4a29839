"""Tells the user when a job that was given GPUs does not use them."""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from .. import driver
from ..imports import loaded
from ..processes import descendants, unseen_thread
from ..variables.references import living
from . import link

_PATIENCE_S = 20
_POLL_S = 2


class IdleGpuWatch:
    """Watches a cell, and tells once of idle GPUs: after a while, or else at its end. `advice` follows the fact."""

    def __init__(self, advice: str) -> None:
        self._advice = advice
        self._is_settled = threading.Event()

    def __enter__(self) -> None:
        unseen_thread(self._watch).start()

    def __exit__(self, error_type: type | None, *details: object) -> None:
        if error_type is None:
            self._settle("The job held GPUs, and never used them.")
        self._is_settled.set()

    def _watch(self) -> None:
        deadline = time.monotonic() + _PATIENCE_S
        while not self._is_settled.wait(_POLL_S):
            if time.monotonic() > deadline:
                self._settle(f"The job has run for {_PATIENCE_S} s without using its GPUs.")
            elif driver.devices_in_use() or _child_has_context():
                self._is_settled.set()

    def _settle(self, fact: str) -> None:
        if not self._is_settled.is_set():
            self._is_settled.set()
            if not (driver.devices_in_use() or _child_has_context() or _has_device_tensor()):
                link.tell({"kind": "note", "text": f"{fact} {driver.mismatch_with_torch() or self._advice}"})


def _child_has_context() -> bool:
    """Tell whether a child has mapped more of a GPU than a fork inherits."""
    inherited = _gpu_mappings(os.getpid())
    return any(_gpu_mappings(process) - inherited for process in descendants())


def _gpu_mappings(process: int) -> set[bytes]:
    with suppress(OSError):  # It has ended.
        return {line for line in Path(f"/proc/{process}/maps").read_bytes().splitlines() if b"/dev/nvidia" in line}
    return set()


def _has_device_tensor() -> bool:
    """Tell whether any tensor is on a device, which also covers those that the driver does not report."""
    return any(not (tensor.is_cpu or tensor.is_meta) for tensor in living(loaded("torch.Tensor")))
