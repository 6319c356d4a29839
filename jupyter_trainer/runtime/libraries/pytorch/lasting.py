"""Sharded models that live on from cell to cell."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...imports import loaded
from ...variables.references import Walker, living
from . import fsdp, sharding


def has_shards(value: Any, namespace: dict[str, Any]) -> bool:
    kinds = tuple(kind for name in (sharding.DTENSOR, fsdp.HANDLE, fsdp.MODULE) if (kind := loaded(name)))
    return bool(kinds) and any(issubclass(type(obj), kinds) for obj, _ in Walker(namespace).walk(value))


def local_bytes(obj: Any) -> int:
    """Return the bytes that this rank has of a tensor, or 0 for any other object."""
    is_dense = type(obj) in (loaded("torch.Tensor"), loaded("torch.nn.Parameter")) and not obj.is_sparse
    return int(obj.nbytes) if is_dense else 0


@contextmanager
def whole_for_a_moment(variables: dict[str, Any]) -> Iterator[None]:
    """Give rank 0 those variables unsharded within the block, and undo that afterwards. Every rank must enter it."""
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
