"""Tensors that are spread over the ranks, as those of FSDP and tensor parallelism are. They come back whole.

When the cell has ended, each rank finds its shards by following its variables in the same order. Rank 0 joins them in
the host's memory, as the whole may fit on no GPU.
"""

from __future__ import annotations

import math
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from ...context import this_job
from ...imports import loaded
from ...rank import shards
from ...variables.memory import view
from ...variables.reducing import Outbound, Reduction, rebuild_same
from ...variables.references import Walker, living
from . import displaced, fsdp

DTENSOR = "torch.distributed.tensor.DTensor"
_PATIENCE_S = 10
"""The longest wait for the other ranks after an error, as they may have been killed."""

Region = tuple[tuple[int, ...], tuple[int, ...]]
"""An offset and a shape."""

_wholes: dict[int, tuple[Any, Any]] = {}
"""Each `DTensor` with the ordinary tensor that stands for it, by its id."""


@dataclass(eq=False)
class _Shard:
    """This rank's part of a tensor. `source` is a `DTensor`, or the handle of a flat parameter."""

    source: Any
    shape: tuple[int, ...]
    local: Any
    offset: tuple[int, ...]
    whole: Any = None
    filled: set[Region] = field(default_factory=set)

    @property
    def region(self) -> Region:
        return self.offset, tuple(self.local.shape)

    @property
    def outline(self) -> tuple[Any, ...]:
        return self.shape, self.local.dtype

    @property
    def is_complete(self) -> bool:
        return sum(math.prod(shape) for _, shape in self.filled) == math.prod(self.shape)

    def begin(self) -> None:
        import torch

        if self.local.shape == self.shape:
            self.whole, self.filled = self.local.detach(), {self.region}
            return
        self.whole = torch.empty(self.shape, dtype=self.local.dtype, device="cpu")
        if not self.local.is_cpu:
            displaced.mark(self.whole, str(self.local.device))
        self.fill(self.region, self.local)

    def fill(self, region: Region, part: Any) -> None:
        if part.numel() and region not in self.filled:
            self.whole[tuple(slice(start, start + length) for start, length in zip(*region, strict=True))] = part
            self.filled.add(region)


def gather(namespace: dict[str, Any], has_succeeded: bool) -> None:
    """Turn rank 0's sharded models into ordinary ones. Every rank must call this at the end of the cell."""
    kinds = (loaded(DTENSOR), loaded(fsdp.HANDLE), loaded(fsdp.MODULE))
    if not any(kinds) or not living(kinds):
        return
    fsdp.undo_fully_shard(living(loaded(fsdp.MODULE)))
    found = _find(namespace, living(loaded(fsdp.HANDLE)))
    own = list(dict.fromkeys(shard for each in found.values() for shard in each))
    if this_job.rank:
        shards.send(_serialized(found, own))
        return
    for shard in own:
        shard.begin()
    for rank in range(1, this_job.world_size):
        if all(shard.is_complete for shard in own):
            break
        if not (path := shards.wait_for(rank, math.inf if has_succeeded else _PATIENCE_S)):
            break
        with path.open("rb") as file:
            _take_in(file, found)
    for shard in (shard for shard in own if shard.is_complete):
        if isinstance(shard.source, loaded(DTENSOR)):
            _wholes[id(shard.source)] = (shard.source, shard.whole)
        else:
            fsdp.unflatten(shard.source, shard.whole)


def forget_wholes() -> None:
    _wholes.clear()
    fsdp.forget_flat()


class _OrderedWalker(Walker):
    def children(self, obj: Any) -> list[Any]:
        """A set's order differs from rank to rank."""
        return [] if type(obj) in (set, frozenset) else super().children(obj)


def _find(namespace: dict[str, Any], handles: list[Any]) -> dict[str, list[_Shard]]:
    """Find the shards that each variable reaches."""
    known: dict[int, _Shard | None] = {}
    for handle in handles:
        module, shape, local, offset = fsdp.shard_of(handle)
        known[id(module)] = _Shard(handle, shape, local, offset)
    found: dict[str, list[_Shard]] = {}
    for name, value in list(namespace.items()):
        for obj, _ in _OrderedWalker(namespace).walk(value):
            if id(obj) not in known and issubclass(type(obj), loaded(DTENSOR)):
                known[id(obj)] = _shard_of(obj)
            if shard := known.get(id(obj)):
                found.setdefault(name, []).append(shard)
    return found


def _shard_of(tensor: Any) -> _Shard | None:
    """Return this rank's shard of a `DTensor`, or None for a partial sum, which is no part of the whole."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    if any(each.is_partial() for each in tensor.placements):
        return None
    _, offset = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return _Shard(tensor, tuple(tensor.shape), tensor._local_tensor.detach(), tuple(offset))


def _serialized(found: dict[str, list[_Shard]], own: list[_Shard]) -> Iterator[bytes | memoryview]:
    """Yield a table, and then the bytes of each shard."""
    numbers = {shard: number for number, shard in enumerate(own)}
    variables = {name: [numbers[shard] for shard in reached] for name, reached in found.items()}
    yield pickle.dumps((variables, [(shard.outline, shard.region) for shard in own]))
    for shard in own:
        copy = shard.local.cpu().contiguous()
        yield view(copy.data_ptr(), copy.nbytes) if copy.nbytes else b""


def _take_in(file: IO[bytes], found: dict[str, list[_Shard]]) -> None:
    """Another rank's shards. A variable counts only if it reaches the same tensors there as here."""
    import torch

    variables, theirs = pickle.load(file)
    ours: dict[int, _Shard] = {}
    for name, numbers in variables.items():
        if [theirs[number][0] for number in numbers] == [shard.outline for shard in found.get(name, ())]:
            ours = dict(zip(numbers, found[name], strict=True)) | ours
    for number, ((_, dtype), region) in enumerate(theirs):
        data = bytearray(file.read(math.prod(region[1]) * dtype.itemsize))
        if number in ours and data:
            ours[number].fill(region, torch.frombuffer(data, dtype=dtype).view(region[1]))


def reduce_tensor(tensor: Any, out: Outbound) -> Reduction:
    import torch

    if not out.is_reply:
        raise pickle.PicklingError("it is a shard, and belongs to this kernel's process group")
    if id(tensor) not in _wholes:
        raise pickle.PicklingError("not all ranks had their part of it. Assign its .full_tensor() in the cell")
    out.notes.append("what was sharded came back whole, so shard it again in the next job")
    whole = _wholes[id(tensor)][1]
    if isinstance(tensor, torch.nn.Parameter):
        whole = torch.nn.Parameter(whole, tensor.requires_grad)
        if id(tensor.grad) in _wholes:
            whole.grad = _wholes[id(tensor.grad)][1]
    return rebuild_same, (whole,)
