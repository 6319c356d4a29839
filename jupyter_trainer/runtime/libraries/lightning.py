"""PyTorch Lightning, under both of its names.

A Trainer chooses its accelerator and its strategy when it is made. In a job it gets those that fit the job's ranks
and GPUs, and in the notebook it has its own again.
"""

import os
import sys
from functools import wraps
from importlib import import_module
from typing import Any

from ..context import this_job
from ..imports import when_imported
from ..rank import curves, link
from . import Arrival, Library, Setting, among
from .in_notebook import ASKED_PRECISION

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_NOTEBOOKS_CONNECTOR = "_jupyter_trainer_connector"
_STARTS_PROCESSES = ("ddp_notebook", "ddp_fork", "ddp_spawn")
_SEEDS = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS")
"""The variables in which `seed_everything` leaves its arguments, for samplers and loader workers."""


def _shape() -> dict[str, int]:
    """Describe the job's ranks, in Lightning's terms."""
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return {"devices": per_node, "num_nodes": this_job.world_size // per_node}


def _fit_new_trainers() -> None:
    for package in _PACKAGES:
        when_imported(package, _wrap_constructor)
        when_imported(f"{package}.trainer.connectors.logger_connector.logger_connector", _report_metrics)


def _report_metrics(module: Any) -> None:
    curves.report_from(module._LoggerConnector, "log_metrics", _logged)


def _logged(connector: Any, metrics: Any, step: Any = None) -> tuple[int, Any]:
    return connector.trainer.global_step, metrics


def _wrap_constructor(package: Any) -> None:
    construct = package.Trainer.__init__
    if hasattr(construct, "fits_the_job"):
        return

    @wraps(construct)
    def construct_for_the_job(self: Any, *arguments: Any, **options: Any) -> None:
        construct(self, *arguments, **_options_for_the_job(package, options))
        if this_job.rank == 1 and self.world_size == 1:
            text = "Each rank has made a Trainer for one device, which would train alone. Leave out `devices`."
            link.tell({"kind": "note", "text": text})

    vars(construct_for_the_job)["fits_the_job"] = True
    package.Trainer.__init__ = construct_for_the_job


def _options_for_the_job(package: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Fill in the job's shape where the cell has left that open."""
    shape, devices, strategy = _shape(), options.get("devices", "auto"), options.get("strategy", "auto")
    options = {"num_nodes": shape["num_nodes"]} | options | ({"devices": shape["devices"]} if devices == "auto" else {})
    if this_job.world_size > 1 and isinstance(strategy, str):
        for prefix in _STARTS_PROCESSES:
            options["strategy"] = strategy = strategy.replace(prefix, "ddp")
    elif this_job.world_size == 1 and type(devices) is int and devices > 1 and not options.get("plugins"):
        # As in a notebook, it forks its processes.
        options["plugins"] = [import_module(f"{package.__name__}.plugins.environments").LightningEnvironment()]
        options["strategy"] = "ddp_notebook" if strategy == "auto" else strategy
    return options


def _settle(objects: list[Any], arrival: Arrival) -> None:
    for package in _PACKAGES:
        for trainer in among(objects, f"{package}.Trainer"):
            if connector := (_for_the_job if arrival.is_job else _for_the_notebook)(package, trainer, arrival):
                _reconnect(trainer, connector)
            if (module := trainer.lightning_module) and module._trainer is None:
                module.trainer = trainer  # Pickling drops it.


def _for_the_job(package: str, trainer: Any, arrival: Arrival) -> Any:
    old = trainer._accelerator_connector
    gains_a_gpu = arrival.asks_for_gpus and old._accelerator_flag == "cpu" and sys.modules["torch"].cuda.is_available()
    is_misplaced = gains_a_gpu or not old.accelerator.is_available()
    if not is_misplaced and not arrival.has_several_ranks:
        return None
    vars(trainer)[_NOTEBOOKS_CONNECTOR] = old
    strategy = "auto"
    if arrival.has_several_ranks:
        strategy = import_module(f"{package}.strategies").DDPStrategy(**getattr(old.strategy, "_ddp_kwargs", {}))
    return _connector_like(
        old, accelerator="auto" if is_misplaced else old._accelerator_flag, strategy=strategy, **_shape()
    )


def _for_the_notebook(package: str, trainer: Any, arrival: Arrival) -> Any:
    if own := vars(trainer).pop(_NOTEBOOKS_CONNECTOR, None):
        return own
    jobs = trainer._accelerator_connector
    is_available = jobs.accelerator.is_available()
    if is_available and not arrival.has_several_ranks:
        return None
    return _connector_like(jobs, accelerator=jobs._accelerator_flag if is_available else "auto", devices=1)


def _connector_like(old: Any, **choices: Any) -> Any:
    plugin = old._precision_plugin_flag
    return type(old)(
        plugins=[each for each in (plugin, old.checkpoint_io) if each],
        precision=None if plugin else vars(old).get(ASKED_PRECISION, old._precision_flag),
        sync_batchnorm=old._layer_sync is not None,
        use_distributed_sampler=old.use_distributed_sampler,
        **choices,
    )


def _reconnect(trainer: Any, connector: Any) -> None:
    old, new = trainer.strategy, connector.strategy
    trainer._accelerator_connector = connector
    if old.lightning_module is not None:
        new.connect(old.lightning_module)
    new.optimizers, new.lr_scheduler_configs = old.optimizers, old.lr_scheduler_configs


def _read_seeds(module: Any) -> dict[str, str]:
    return {name: os.environ[name] for name in _SEEDS if name in os.environ}


LIBRARY = Library(
    settings={"seed_everything": Setting("os", _read_seeds, lambda _, seeds: os.environ.update(seeds))},
    environment=lambda: dict.fromkeys(_SEEDS),
    in_job=_fit_new_trainers,
    settle=_settle,
)
