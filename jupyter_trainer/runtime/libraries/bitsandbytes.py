"""bitsandbytes' paged optimizers. Checked with 0.51.

Their state looks like CPU tensors, but lies in CUDA's managed memory, where the GPU's kernels can reach it. It travels
as any CPU tensor does, and is put into such memory again when it has arrived.
"""

import sys
from importlib import import_module
from typing import Any

from ..variables.reducing import Outbound, Reduction
from . import Arrival, Library, among

_managed: dict[int, Any] = {}
"""The managed memory of each paged tensor, by its id. bitsandbytes frees neither, so the memory is used again."""


def rebuild_manager() -> Any:
    return import_module("bitsandbytes.functional").GlobalPageManager.get_instance()


def _reduce_manager(manager: Any, out: Outbound) -> Reduction:
    """Each process has one, which holds the state of all its optimizers."""
    for tensor in manager.paged_tensors:
        _managed.setdefault(id(tensor), tensor.detach())
    return rebuild_manager, ()


def _settle(objects: list[Any], arrival: Arrival) -> None:
    for optimizer in among(objects, "bitsandbytes.optim.optimizer.Optimizer8bit"):
        for parameter, state in optimizer.state.items():
            for tensor in among(state.values(), "torch.Tensor"):
                if "is_paged" in vars(tensor):
                    _page(tensor, parameter.device)


def _page(tensor: Any, device: Any) -> None:
    """Beside a parameter on the CPU it is an ordinary tensor, until a job has that on a GPU again."""
    tensor.is_paged = device.type != "cpu"
    if not tensor.is_paged:
        return
    if id(tensor) not in _managed:
        functional = sys.modules["bitsandbytes"].functional
        _managed[id(tensor)] = functional.get_paged(*tensor.shape, dtype=tensor.dtype, device=device)
        rebuild_manager().paged_tensors.append(tensor)
    if tensor.data_ptr() != _managed[id(tensor)].data_ptr():
        tensor.data = _managed[id(tensor)].copy_(tensor)
    tensor.page_deviceid = device.index


LIBRARY = Library(reducers={"bitsandbytes.functional.GlobalPageManager": _reduce_manager}, settle=_settle)
