"""torch's global settings that a cell's results depend on."""

import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from typing import Any

from ...variables import placement
from .. import Setting
from . import devices, generators

_BACKEND_FLAGS = (
    *("cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "mkldnn.enabled"),
    "cuda.matmul.allow_fp16_accumulation",
    *("cuda.matmul.allow_fp16_reduced_precision_reduction", "cuda.matmul.allow_bf16_reduced_precision_reduction"),
)
# The older switches first, as each sets several of the newer `fp32_precision`; of those, parents first.
_PRECISION_FLAGS = (
    *("cudnn.allow_tf32", "cuda.matmul.allow_tf32"),
    *("fp32_precision", "cudnn.fp32_precision", "cudnn.conv.fp32_precision", "cudnn.rnn.fp32_precision"),
    *("cuda.matmul.fp32_precision", "mkldnn.fp32_precision", "mkldnn.matmul.fp32_precision"),
    *("mkldnn.conv.fp32_precision", "mkldnn.rnn.fp32_precision"),
)
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")

_absent_default: tuple[str, Any] | None = None
"""A default device that this process lacks, and torch's context from when that was set."""
_queued_gpu: str | None = None
"""The current GPU, while CUDA has not started."""


def _switch(read: Callable[[Any], Any], write: Callable[[Any, Any], object], only_after: str = "") -> Setting:
    """Make a setting that is written only if it differs, as writing may have other effects."""

    def write_if_different(torch: Any, value: Any) -> None:
        if read(torch) != value:
            write(torch, value)

    return Setting("torch", read, write_if_different, only_after=only_after)


def _flag(read: Callable[[Any], Any], write: Callable[[Any, Any], object]) -> Setting:
    """Make a setting that not every release has. It is None there, and also where torch refuses to tell it."""

    def read_if_possible(torch: Any) -> Any:
        # Some releases warn of the older switches for TF32, and all refuse them while the newer ones disagree.
        with warnings.catch_warnings(), suppress(AttributeError, RuntimeError):
            warnings.simplefilter("ignore")
            return read(torch)
        return None

    def write_if_known(torch: Any, value: Any) -> None:
        with warnings.catch_warnings(), suppress(AttributeError):
            warnings.simplefilter("ignore")
            if value is not None:
                write(torch, value)

    return _switch(read_if_possible, write_if_known)


def _backend_flag(path: str) -> Setting:
    *owners, name = path.split(".")
    return _flag(
        lambda torch: getattr(reduce(getattr, owners, torch.backends), name),
        lambda torch, value: setattr(reduce(getattr, owners, torch.backends), name, value),
    )


def _attention_kernel(name: str) -> Setting:
    return _flag(
        lambda torch: getattr(torch.backends.cuda, f"{name}_sdp_enabled")(),
        lambda torch, value: getattr(torch.backends.cuda, f"enable_{name}_sdp")(value),
    )


def _together(parts: list[Setting]) -> Setting:
    """Make one setting of several that act on each other, and so travel all or none."""

    def write(torch: Any, values: list[Any]) -> None:
        for part, value in zip(parts, values, strict=True):
            part.write(torch, value)

    return Setting("torch", lambda torch: [part.read(torch) for part in parts], write)


def _default_context(torch: Any) -> Any:
    """Return what the latest `set_default_device` has left."""
    return getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)


def _read_default_device(torch: Any) -> str | None:
    """`get_default_device` would start CUDA, and name one GPU for the "cuda" that follows the current one."""
    context = _default_context(torch)
    if _absent_default and _absent_default[1] is context:
        return _absent_default[0]
    return context and placement.in_notebook(str(context.device))


def _write_default_device(torch: Any, label: str | None) -> None:
    global _absent_default
    if label is None or label in ("cpu", "meta"):
        torch.set_default_device(label)
    elif device := placement.here(label, devices.count(label)):
        torch.set_default_device(device)
    else:
        torch.set_default_device("cpu")
        _absent_default = (label, _default_context(torch))
        if placement.is_job():
            raise LookupError(f"the notebook's is {label}, which the job lacks, so new tensors are on the CPU")


def _read_current_gpu(torch: Any) -> str:
    if not torch.cuda.is_initialized():
        return _queued_gpu or "cuda:0"
    return placement.renumbered(f"cuda:{torch.cuda.current_device()}")


def _write_current_gpu(torch: Any, label: str) -> None:
    """Select the GPU once CUDA starts. That gives each of several ranks its own GPU for a plain "cuda"."""
    global _queued_gpu

    def select() -> None:
        device = placement.here(label, torch.cuda.device_count())
        # Selecting a GPU takes some of its memory.
        if device and device != f"cuda:{torch.cuda.current_device()}":
            torch.cuda.set_device(device)

    _queued_gpu = label
    torch.cuda._lazy_call(select)


def _write_next_hook(hooks: Any, number: int) -> None:
    """A module keeps its hooks by this number, so a new one must not take that of an old one."""
    hooks.RemovableHandle.next_id = max(number, hooks.RemovableHandle.next_id)


_MATMUL_PRECISION = _flag(
    lambda t: t.get_float32_matmul_precision(), lambda t, precision: t.set_float32_matmul_precision(precision)
)
SETTINGS = {
    "torch's current GPU": Setting("torch", _read_current_gpu, _write_current_gpu),
    "torch's generators": Setting("torch", generators.read, generators.write),
    "torch's hooks": Setting("torch.utils.hooks", lambda hooks: hooks.RemovableHandle.next_id, _write_next_hook),
    "torch's default device": _switch(_read_default_device, _write_default_device),
    "torch's default dtype": _switch(lambda t: t.get_default_dtype(), lambda t, dtype: t.set_default_dtype(dtype)),
    "torch's grad mode": _switch(lambda t: t.is_grad_enabled(), lambda t, mode: t.set_grad_enabled(mode)),
    "torch's threads": _switch(
        lambda t: t.get_num_threads(), lambda t, count: t.set_num_threads(count), only_after="set_num_threads"
    ),
    "torch's denormals": _switch(
        lambda _: sys.float_info.min / 2 == 0,
        lambda t, flushes: t.set_flush_denormal(flushes),
        only_after="set_flush_denormal",
    ),
    "torch's anomaly mode": _switch(
        lambda t: (t.is_anomaly_enabled(), t.is_anomaly_check_nan_enabled()), lambda t, m: t.set_anomaly_enabled(*m)
    ),
    "torch's printing": _switch(
        lambda t: dict(vars(t._tensor_str.PRINT_OPTS)),
        lambda t, options: vars(t._tensor_str.PRINT_OPTS).update(options),
    ),
    "torch's deterministic mode": _switch(
        lambda t: (t.are_deterministic_algorithms_enabled(), t.is_deterministic_algorithms_warn_only_enabled()),
        lambda t, mode: t.use_deterministic_algorithms(mode[0], warn_only=mode[1]),
    ),
    "torch's precision": _together([_MATMUL_PRECISION, *map(_backend_flag, _PRECISION_FLAGS)]),
    **{f"torch.backends.{path}": _backend_flag(path) for path in _BACKEND_FLAGS},
    **{f"torch's {name} attention": _attention_kernel(name) for name in _ATTENTION_KERNELS},
}
