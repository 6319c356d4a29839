"""Process groups and sharded models that live on from cell to cell."""

import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from typing import Any

from ...imports import loaded, when_imported
from ...variables.references import Walker, living
from . import fsdp, sharding

_C10D = "torch.distributed.distributed_c10d"
_connections: dict[int, int] = {}
"""The inode of each socket that was opened for a process group, by its descriptor."""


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


def break_groups() -> bool:
    """From any thread, have this rank's collectives raise. Returns False if it has no process group."""
    groups = list(getattr(loaded(f"{_C10D}._world"), "pg_map", ()))
    for group in groups:
        with suppress(Exception):  # The rank is then killed.
            group.abort()
    # Gloo's `abort` does nothing, but it wakes when it loses a connection.
    for descriptor, _ in _connections.items() & _sockets().items() if groups else ():
        with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:  # It is not connected.
            if connection.family != socket.AF_UNIX and connection.getpeername():
                connection.shutdown(socket.SHUT_RDWR)
    return bool(groups)


def has_shards(value: Any, namespace: dict[str, Any]) -> bool:
    kinds = tuple(kind for name in (sharding.DTENSOR, fsdp.HANDLE, fsdp.MODULE) if (kind := loaded(name)))
    return bool(kinds) and any(issubclass(type(obj), kinds) for obj, _ in Walker(namespace).walk(value))


def local_bytes(obj: Any) -> int:
    """Those that this rank has of a tensor. 0 for any other object."""
    is_dense = type(obj) in (loaded("torch.Tensor"), loaded("torch.nn.Parameter")) and not obj.is_sparse
    return int(obj.nbytes) if is_dense else 0


@contextmanager
def whole_for_a_moment(variables: dict[str, Any]) -> Iterator[None]:
    """In every rank. Within the block, rank 0 has those variables unsharded; afterwards all is as it was."""
    for module in living(loaded(fsdp.MODULE)) if loaded(fsdp.MODULE) else ():
        module.reshard()
    is_sharding = loaded(fsdp.MODULE) or loaded(fsdp.HANDLE)
    modules = [_Attributes(each) for each in living(loaded("torch.nn.Module"))] if is_sharding else []
    flat = [handle.flat_param for handle in living(loaded(fsdp.HANDLE))] if is_sharding else []
    parameters = [(each, each.data, each.grad) for whole in flat for each in whole._params or ()]
    others = [_Attributes(each) for each in (*flat, *(each for each, _, _ in parameters))]
    try:
        sharding.gather(variables, has_succeeded=True)
        yield
    finally:
        for each in (*modules, *others):
            each.restore()
        for parameter, data, grad in parameters:
            parameter.data, parameter.grad = data, grad
        sharding.forget_wholes()


class _Attributes:
    """An object's class and attributes, with the entries of those that are dicts."""

    def __init__(self, obj: Any) -> None:
        self._obj, self._cls = obj, type(obj)
        tables = [vars(obj), *(value for value in vars(obj).values() if isinstance(value, dict))]
        self._tables = [(table, dict(table)) for table in tables]

    def restore(self) -> None:
        object.__setattr__(self._obj, "__class__", self._cls)
        for table, entries in self._tables:
            table.clear()
            table.update(entries)
