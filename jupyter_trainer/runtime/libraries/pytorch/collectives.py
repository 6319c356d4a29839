"""Frees a rank whose collective another rank has left. Checked against the source of torch 2.13.

NCCL's collectives are queued on the GPU, so one that is never matched blocks all later work there, reading included.
Aborting it lets that work run, with optimizer steps on half-reduced gradients. So the weights are copied out first, on
a stream that is not blocked, and put back afterwards.
"""

import os
import socket
import stat
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any

from ...imports import loaded, when_imported
from ...processes import unseen_thread
from ...rank import link
from ...variables.references import living
from . import devices

STUCK_S = 5
_C10D = "torch.distributed.distributed_c10d"
_POLL_S = 0.2
_STREAMS = 32
"""torch hands them out in turn from a pool of this size, which has NCCL's own too."""

_connections: dict[int, int] = {}
"""The inode of each socket that was opened for a process group, by its descriptor."""
_breaking = threading.Lock()
_rescued: list[list[tuple[Any, Any]] | None] = []
"""Once queued work has been let run, this has each tensor with its earlier values, or None if unreadable."""


def watch_groups() -> None:
    when_imported(_C10D, _note_connections)


def _note_connections(c10d: Any) -> None:
    if not (make := getattr(c10d, "_new_process_group_helper", None)):
        return

    @wraps(make)
    def make_and_note(*arguments: Any, **options: Any) -> Any:
        before = _sockets()
        try:
            return make(*arguments, **options)
        finally:
            _connections.update(_sockets().items() - before.items())

    c10d._new_process_group_helper = make_and_note


def _sockets() -> dict[int, int]:
    found = {}
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # It was the listing's own.
            if stat.S_ISSOCK((facts := os.fstat(descriptor)).st_mode):
                found[descriptor] = facts.st_ino
    return found


def _groups() -> list[Any]:
    return list(getattr(loaded(f"{_C10D}._world"), "pg_map", ()))


def _waiting_for_gpus() -> threading.Thread | None:
    """Start a thread that ends when the queued work has. None if no collective can be among that."""
    if not _groups() or not sys.modules["torch"].cuda.is_initialized():
        return None
    (waiter := unseen_thread(devices.finish_copies)).start()
    return waiter


def is_blocked(seconds: float) -> bool:
    """Tell whether this rank has a process group, and work on its GPU that does not end in that time."""
    if waiter := _waiting_for_gpus():
        waiter.join(seconds)
    return bool(waiter and waiter.is_alive())


def wait_for_queue(check: Callable[[], None]) -> None:
    """Wait for the queued collectives in a way that an interrupt can end. `check` is called now and then."""
    waiter = _waiting_for_gpus()
    while waiter and waiter.is_alive():
        check()
        waiter.join(_POLL_S)


def break_groups() -> bool:
    """From any thread, end this rank's collectives. Returns False if it has no process group."""
    with _breaking:
        groups = _groups()
        if not _rescued and is_blocked(_POLL_S):
            _rescued.append(_copy_out())
        for group in groups:
            with suppress(Exception):  # The rank is then killed.
                group.abort()
        # Gloo's `abort` does nothing, but it wakes when it loses a connection.
        for descriptor, _ in _connections.items() & _sockets().items() if groups else ():
            with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:  # It is not connected.
                if connection.family != socket.AF_UNIX and connection.getpeername():
                    connection.shutdown(socket.SHUT_RDWR)
    return bool(groups)


def _parameters() -> list[Any]:
    optimizers = living(loaded("torch.optim.Optimizer"))
    return [each for one in optimizers for group in getattr(one, "param_groups", ()) for each in group["params"]]


def _trained_tensors() -> list[Any]:
    """Find what a training step writes to: the optimizers' parameters and state, and the modules' buffers."""
    torch = sys.modules["torch"]
    states = [state for each in living(torch.optim.Optimizer) for state in getattr(each, "state", {}).values()]
    tables = [*states, *(vars(module).get("_buffers") for module in living(torch.nn.Module))]
    values = [*_parameters(), *(value for table in tables if isinstance(table, dict) for value in table.values())]
    tensors = {id(value): getattr(value, "_local_tensor", value) for value in values if isinstance(value, torch.Tensor)}
    return [tensor.detach() for tensor in tensors.values() if tensor.is_cuda and tensor.layout == torch.strided]


def _copy_out() -> list[tuple[Any, Any]] | None:
    """Copy on another thread, and give up if that makes no progress, as the driver may block it too."""
    torch, tensors = sys.modules["torch"], _trained_tensors()
    copies: list[Any] = []

    def copy_all() -> None:
        with suppress(RuntimeError, StopIteration):  # There are then too few copies.
            for tensor in tensors:
                streams = (torch.cuda.Stream(tensor.device) for _ in range(_STREAMS))
                with devices.selected(str(tensor.device)), torch.cuda.stream(next(s for s in streams if s.query())):
                    copies.append(tensor.to("cpu"))

    (copier := unseen_thread(copy_all)).start()
    done = -1
    while copier.is_alive() and len(copies) > done:
        done = len(copies)
        copier.join(STUCK_S)
    return list(zip(tensors, copies, strict=True)) if len(copies) == len(tensors) else None


def recover(*, has_failed: bool) -> None:
    """After the cell's code, free the GPU if it is blocked, and undo what the work behind the collective has done."""
    if has_failed and is_blocked(STUCK_S):
        break_groups()
    with _breaking:
        if not _rescued:
            return
        pairs = _rescued.pop()
    text = f"Rank {link.rank} was stuck in a collective on its GPU, so its process group has been aborted. "
    try:
        _put_back(pairs)
        text += "Weights and optimizer state are as they were before that collective, and gradients are dropped."
    except RuntimeError:
        text += "Steps that were queued may have run on half-reduced gradients: go on from a checkpoint."
    link.tell({"kind": "note", "text": text, "is_warning": True})


def _put_back(pairs: list[tuple[Any, Any]] | None) -> None:
    if pairs is None or is_blocked(STUCK_S):
        raise RuntimeError("the GPU could not be read")
    with sys.modules["torch"].inference_mode():
        for tensor, values in pairs:
            tensor.copy_(values)
    for parameter in _parameters():
        parameter.grad = None
