"""Submitting and controlling jobs from Python. The magics and the command line are built on this."""

from .configs import (
    Annotations,
    ContainerBackendConfig,
    CustomTrainer,
    KubernetesBackendConfig,
    Labels,
    LocalProcessBackendConfig,
    Name,
)
from .job import Job
from .sweep import Sweep
from .trainer_client import TrainerClient

__all__ = [
    "Annotations",
    "ContainerBackendConfig",
    "CustomTrainer",
    "Job",
    "KubernetesBackendConfig",
    "Labels",
    "LocalProcessBackendConfig",
    "Name",
    "Sweep",
    "TrainerClient",
]
