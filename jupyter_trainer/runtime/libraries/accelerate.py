"""Hugging Face's Accelerate.

Its state says which machine and how many processes it runs on. That part never travels: each side finds its own.
"""

import os
import pickle
import sys
from datetime import timedelta
from importlib import import_module
from typing import Any

from ..context import this_job
from ..variables.reducers import restore_attributes
from ..variables.reducing import Outbound, Reduction, rebuild_same
from ..variables.references import Walker
from . import Arrival, Library, among, device_maps

_OF_THE_MACHINE = ("backend", "device", "distributed_type", "num_processes", "process_index", "local_process_index")
_OF_SEVERAL_RANKS = ("fsdp_plugin", "device_mesh", "parallelism_config", "deepspeed_plugins")
_PREPARED = "_is_accelerate_prepared"
_PEER_TIMEOUT = timedelta(minutes=30)
"""The Trainer's default."""

_is_cpu_forced = False


def _join_ranks_without_gpus() -> None:
    """Unless it is told to use the CPU, Accelerate leaves each such rank to train alone."""
    global _is_cpu_forced
    torch = sys.modules["torch"]
    if this_job.world_size > 1 and not (torch.cuda.is_available() or torch.xpu.is_available()):
        _is_cpu_forced = "ACCELERATE_USE_CPU" not in os.environ
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")


def _reduce_state(state: Any, out: Outbound) -> Reduction:
    attributes = {name: value for name, value in vars(state).items() if name not in _OF_THE_MACHINE}
    if not out.is_reply and vars(state).get("distributed_type", "NO") != "NO":
        raise pickle.PicklingError("it belongs to a group of processes")
    if out.is_reply and this_job.world_size > 1:
        attributes |= {name: None for name in _OF_SEVERAL_RANKS if name in attributes}
    if attributes and _is_cpu_forced:
        attributes["_cpu"] = False
    return object.__new__, (type(state),), (attributes,), None, None, restore_state


def restore_state(state: Any, content: tuple[dict[str, Any]]) -> None:
    """All instances of each of its classes share one dict, which is empty after a reset."""
    (attributes,), shared = content, type(state)._shared_state
    object.__setattr__(state, "__dict__", shared)
    if not attributes:
        return
    process = import_module("accelerate.state").PartialState
    on_cpu = attributes["_cpu"] or _is_cpu_forced
    if process._shared_state.get("_cpu") != on_cpu:
        process._reset_state()
        process(cpu=on_cpu, timeout=_PEER_TIMEOUT)
    shared.update(attributes | {name: process._shared_state[name] for name in ("_cpu", *_OF_THE_MACHINE)})


def _reduce_as_attributes(obj: Any, out: Outbound) -> Reduction:
    """A loader would be made anew, which resets the accumulation of gradients. A forward refuses to be pickled."""
    return object.__new__, (type(obj),), dict(vars(obj)), None, None, restore_attributes


def _reduce_share(share: Any, out: Outbound) -> Reduction | None:
    """One rank's share of the batches or the rows comes back as all of them."""
    if not out.is_reply or this_job.world_size == 1:
        return None
    return rebuild_same, (share.batch_sampler if "batch_sampler" in vars(share) else share.dataset,)


def unprepare(accelerator: Any, model: Any) -> None:
    """Undo what the accelerator has done to a model for one device, so that it can be prepared for another."""
    accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    vars(model).pop(_PREPARED, None)


def _settle(objects: list[Any], arrival: Arrival) -> None:
    if arrival.has_several_ranks:
        # A model that has this mark is never wrapped for several ranks.
        for model in among(objects, "torch.nn.Module"):
            vars(model).pop(_PREPARED, None)
    if not arrival.is_job:
        for loader in among(objects, "accelerate.data_loader.DataLoaderAdapter"):
            if vars(loader).get("device") is not None:
                loader.device = import_module("accelerate.state").PartialState().device
    else:
        for accelerator in _of_no_trainer(among(objects, "accelerate.accelerator.Accelerator"), objects):
            if vars(accelerator.state) and (arrival.asks_for_gpus or not accelerator._models):
                _fit_to_the_gpu(accelerator, moves=arrival.asks_for_gpus)


def _switch_on_fp16(accelerator: Any) -> bool:
    """Do what its constructor leaves out on a CPU, as of Accelerate 1.16. Returns whether that was needed."""
    if accelerator.mixed_precision != "fp16" or accelerator.native_amp:
        return False
    options = accelerator.scaler_handler.to_kwargs() if accelerator.scaler_handler else {}
    scaler = import_module("accelerate.utils").get_grad_scaler(accelerator.distributed_type, **options)
    accelerator.native_amp, accelerator.scaler = True, scaler
    for wrapper in accelerator._optimizers:
        wrapper.__init__(wrapper.optimizer, device_placement=False, scaler=scaler)
        wrapper.device_placement = accelerator.device_placement
    return True


def _fit_to_the_gpu(accelerator: Any, *, moves: bool) -> None:
    """Give one that was made in a notebook without a GPU its precision, and move what it has prepared."""
    if accelerator.device.type == "cpu":
        return
    has_new_precision, moves = _switch_on_fp16(accelerator), moves and accelerator.device_placement
    for model in list(accelerator._models):
        if has_new_precision or (moves and all(parameter.is_cpu for parameter in model.parameters())):
            unprepare(accelerator, model)
            accelerator._models.remove(model)
            accelerator.prepare_model(model)
    if not moves:
        return
    for optimizer in accelerator._optimizers:
        optimizer.load_state_dict(optimizer.state_dict())  # This puts the state where the parameters are.
    for loader in accelerator._dataloaders:
        if loader.device is not None:
            loader.device = accelerator.device


def _of_no_trainer(found: list[Any], objects: list[Any]) -> list[Any]:
    """Keep those of `found` that belong to no Trainer, as a Trainer prepares its own anew."""
    trainers = among(objects, "transformers.trainer.Trainer")
    owned = {id(obj) for obj, _ in Walker({}).walk(trainers)} if found else set()
    return [each for each in found if id(each) not in owned]


def _prepared_for_one_process(objects: list[Any]) -> list[Any]:
    found = [each for each in among(objects, "accelerate.accelerator.Accelerator") if each._models]
    found += among(objects, "accelerate.data_loader.DataLoaderAdapter")
    return _of_no_trainer(found, objects)


LIBRARY = Library(
    reducers={
        "accelerate.state.PartialState": _reduce_state,
        "accelerate.state.AcceleratorState": _reduce_state,
        "accelerate.data_loader.DataLoaderAdapter": _reduce_as_attributes,
        "accelerate.data_loader.BatchSamplerShard": _reduce_share,
        "accelerate.data_loader.IterableDatasetShard": _reduce_share,
        "accelerate.utils.operations.ConvertOutputsToFp32": _reduce_as_attributes,
        "accelerate.hooks.ModelHook": device_maps.reduce_hook,
        "torch.nn.Module": device_maps.reduce_model,
    },
    in_job=_join_ranks_without_gpus,
    settle=_settle,
    unfit_for_ranks=_prepared_for_one_process,
    advice_for_ranks="Make the Accelerator, the optimizer and the loaders inside the cell, and call `prepare` there.",
)
