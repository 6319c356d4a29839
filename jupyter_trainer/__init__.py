"""Put `%%train` on a notebook cell and it runs as a job, and still behaves like a cell."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import earlier_names
from .errors import JobNotFoundError, OptionError, TrainerError
from .runtime.context import this_job
from .runtime.status import Status
from .version import __version__ as __version__

if TYPE_CHECKING:
    from .client import (
        Annotations,
        ContainerBackendConfig,
        CustomTrainer,
        Job,
        KubernetesBackendConfig,
        Labels,
        LocalProcessBackendConfig,
        Name,
        Runtime,
        SlurmBackendConfig,
        SshBackendConfig,
        TrainerClient,
        TrainJobTemplate,
    )
    from .sweeps.sweep import Sweep

__all__ = [
    "Annotations",
    "ContainerBackendConfig",
    "CustomTrainer",
    "Job",
    "JobNotFoundError",
    "KubernetesBackendConfig",
    "Labels",
    "LocalProcessBackendConfig",
    "Name",
    "OptionError",
    "Runtime",
    "SlurmBackendConfig",
    "SshBackendConfig",
    "Status",
    "Sweep",
    "TrainJobTemplate",
    "TrainerClient",
    "TrainerError",
    "this_job",
]

earlier_names.install()


def __getattr__(name: str) -> Any:
    # Jobs import this package too, in images that lack the client's dependencies.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from .console import shell
    except ImportError as error:
        raise ImportError(
            f"{name} needs jupyter-trainer installed where the job runs. Add it to --packages."
        ) from error

    if hasattr(shell(), "kernel"):
        import_module(".frontend.cards", __name__).register(shell())
    return getattr(import_module(".sweeps.sweep" if name == "Sweep" else ".client", __name__), name)


def load_ipython_extension(shell: Any) -> None:
    """Called by `%load_ext jupyter_trainer`."""
    from .runtime.variables.bulk import without_collecting

    with without_collecting():
        from .frontend.magics import register

        register(shell)


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": "jupyter_trainer.server"}]


def _jupyter_labextension_paths() -> list[dict[str, str]]:
    return [{"src": "../labextension/dist", "dest": "jupyter-trainer"}]
