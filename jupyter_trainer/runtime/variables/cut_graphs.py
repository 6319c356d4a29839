"""A computed tensor travels without its autograd graph. In its place it gets a node that refuses `backward`.

Otherwise the weights that have computed it would get no gradient, and nothing would say so.
"""

import sys
from functools import cache
from typing import Any

from ...errors import TrainerError
from . import tensors
from .reducing import Outbound, Reduction
from .references import is_leaf


def reduce_tensor(tensor: Any, out: Outbound) -> Reduction | None:
    """Reduce any tensor, and note of a computed one what its last node was called."""
    reduction = tensors.reduce_tensor(tensor, out)
    if not reduction or reduction[-1] is not tensors.restore_tensor or is_leaf(tensor):
        return reduction
    try:
        node = type(tensor.grad_fn).__name__
    except RuntimeError:  # It is one part of a `split` whose whole has been written to since.
        node = "Invalid"
    return *reduction[:2], (node, tensor.retains_grad, reduction[2]), None, None, restore_computed


def restore_computed(tensor: Any, state: tuple[str, bool, Any]) -> None:
    import torch

    node, retains_grad, plain = state
    tensors.restore_tensor(tensor, plain)
    if not is_leaf(tensor):  # It is the original, which is only being changed.
        return
    grad, tensor.grad = tensor.grad, None
    with torch.enable_grad():
        _cut(node).apply(tensor, torch.empty(0, device="cpu", requires_grad=True))
    if retains_grad:
        tensor.retain_grad()
        tensor.grad = grad


@cache
def _cut(node: str) -> Any:
    """Make an autograd function whose node has that name, so that the tensor prints as it did."""
    import torch

    def forward(context: Any, tensor: Any, anchor: Any) -> Any:
        context.mark_dirty(tensor)
        return tensor

    def backward(context: Any, gradient: Any) -> None:
        variables = dict(vars(sys.modules["__main__"]))
        computed = {name: each for name, each in variables.items() if type(each) is torch.Tensor and not is_leaf(each)}
        name = next((name for name, tensor in computed.items() if tensor.grad_fn is context), "A tensor")
        raise TrainerError(
            f"{name} was computed in another process, and has arrived without the graph that leads to its weights. "
            "Compute it in the cell that calls backward, or detach() it if they need no gradient."
        )

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type("Cut", (torch.autograd.Function,), members)
    function._backward_cls.__name__ = node  # Checked with torch 2.13.
    return function
