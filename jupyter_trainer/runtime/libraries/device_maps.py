"""Accelerate's `device_map`: the hooks that move each layer's inputs follow its weights to a job's GPUs, and back.

Checked with Accelerate 1.16.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..variables import placement
from ..variables.reducers import PROTOCOL, restore_attributes
from ..variables.reducing import THE_UNPACKER, Outbound, Reduction
from .pytorch import devices

if TYPE_CHECKING:
    from ..variables.unpacking import Unpacker


@dataclass
class _Device:
    """Arrives as the other side's device for its label, in the form that it had: "int", "str" or "device"."""

    _label: str
    _form: str

    def __reduce__(self) -> Reduction:
        return rebuild_device, (THE_UNPACKER, self._label, self._form)


class _Displaced(str):
    """The text "cpu", where the weights are for want of their GPU. The next job gets that GPU for it again."""

    home: tuple[str, str]


def rebuild_device(unpacker: Unpacker, label: str, form: str) -> Any:
    import torch

    if device := unpacker.device_for(label, devices.count(label), devices.free_bytes):
        return {"int": torch.device(device).index, "str": device, "device": torch.device(device)}[form]
    (displaced := _Displaced("cpu")).home = (label, form)
    return displaced


def _to_travel(device: Any) -> Any:
    if isinstance(device, _Displaced):
        return _Device(*device.home)
    if type(device) is int:
        kind = "xpu" if not devices.count("cuda") and devices.count("xpu") else "cuda"
        return _Device(placement.in_notebook(f"{kind}:{device}"), "int")
    if device is None or str(device) in ("cpu", "meta", "disk"):
        return device
    return _Device(placement.in_notebook(str(device)), type(device).__name__)


def reduce_hook(hook: Any, out: Outbound) -> Reduction | None:
    if "execution_device" not in vars(hook):
        return None
    attributes = vars(hook) | {"execution_device": _to_travel(hook.execution_device)}
    return object.__new__, (type(hook),), attributes, None, None, restore_attributes


def reduce_model(model: Any, out: Outbound) -> Reduction | None:
    """The Trainer and PEFT read the map that a model keeps."""
    if not isinstance(vars(model).get("hf_device_map"), dict):
        return None
    make, arguments, state, *rest = model.__reduce_ex__(PROTOCOL)
    if type(state) is dict and "hf_device_map" in state:
        state = state | {"hf_device_map": {name: _to_travel(each) for name, each in model.hf_device_map.items()}}
    return make, arguments, state, *rest
