"""Submitting and controlling jobs from Python. The magics and the command line are built on this."""

from ..backends.capabilities import Runtime
from ..backends.configs import (
    ContainerBackendConfig,
    KubernetesBackendConfig,
    LocalProcessBackendConfig,
    SlurmBackendConfig,
    SshBackendConfig,
)
from .configs import Annotations, CustomTrainer, Labels, Name, TrainJobTemplate
from .job import Job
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
    "Runtime",
    "SlurmBackendConfig",
    "SshBackendConfig",
    "TrainJobTemplate",
    "TrainerClient",
]
