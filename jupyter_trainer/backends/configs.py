"""How the Kubeflow SDK and Arena choose a backend, as the options that it stands for."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ..errors import OptionError
from ..options.spec import checked_options

SDK_DEFAULT = "kubernetes"


@dataclass
class LocalProcessBackendConfig:
    """Run jobs as processes on this machine. Environments are cached, whatever `cleanup_venv` says."""

    cleanup_venv: bool = True

    def options(self) -> dict[str, Any]:
        return checked_options(backend="local")


@dataclass
class ContainerBackendConfig:
    """Run jobs in containers. `container_runtime` is "docker" or "podman"; by default the one that answers."""

    pull_policy: str = "IfNotPresent"
    auto_remove: bool = True
    container_host: str | None = None
    container_runtime: str | None = None

    def options(self) -> dict[str, Any]:
        return checked_options(
            backend=self.container_runtime or "container",
            container_host=self.container_host,
            image_pull_policy=self.pull_policy,
            keep_instances=not self.auto_remove,
        )


@dataclass
class KubernetesBackendConfig:
    """Run jobs on a cluster."""

    namespace: str | None = None
    config_file: str | None = None
    context: str | None = None
    client_configuration: None = None

    def options(self) -> dict[str, Any]:
        if self.client_configuration is not None:
            raise OptionError("A client_configuration cannot outlive this process, as a job must. Give a config_file.")
        return checked_options(
            backend="kubernetes", namespace=self.namespace, kubeconfig=self.config_file, context=self.context
        )


@dataclass
class SshBackendConfig:
    """Run jobs on hosts that the user's `ssh` reaches: one name, or one for each node."""

    host: str | Sequence[str] | None = None
    ssh_config: str | None = None
    python: str | None = None
    setup: str | None = None
    host_dir: str | None = None
    power_on: str | None = None
    power_off: str | None = None
    power_off_after: str | None = None

    def options(self) -> dict[str, Any]:
        return checked_options(backend="ssh", **asdict(self))


@dataclass
class SlurmBackendConfig:
    """Run jobs on Slurm: on this machine, or through SSH on the login node `host`."""

    host: str | None = None
    ssh_config: str | None = None
    python: str | None = None
    setup: str | None = None
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    gpu_type: str | None = None
    sbatch: Sequence[str] | None = None
    host_dir: str | None = None

    def options(self) -> dict[str, Any]:
        return checked_options(backend="slurm", **asdict(self))


BackendConfig = (
    LocalProcessBackendConfig | ContainerBackendConfig | KubernetesBackendConfig | SshBackendConfig | SlurmBackendConfig
)


def arena_options(word: str) -> dict[str, Any]:
    """The options that the first word of `submit tf ...` stands for. For any other word, none."""
    framework = word.removesuffix("job")
    return {"backend": "kubernetes", "kind": f"{framework}job"} if framework in ("tf", "pytorch") else {}
