"""The Kubeflow SDK's settings objects, each as the options that it stands for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..errors import OptionError
from ..options.spec import OPTIONS


def _options(**given: Any) -> dict[str, Any]:
    """Checked as if they were on a magic's line."""
    found = {}
    for name, value in given.items():
        if isinstance(value, dict):
            value = [f"{key}={item}" for key, item in value.items()]
        if value is not None:
            found[name] = OPTIONS[name].parse(list(value) if isinstance(value, (list, tuple)) else [value])
    return found


@dataclass
class LocalProcessBackendConfig:
    """Run jobs as processes on this machine. Environments are cached, whatever `cleanup_venv` says."""

    cleanup_venv: bool = True

    def options(self) -> dict[str, Any]:
        return _options(backend="local")


@dataclass
class ContainerBackendConfig:
    """Run jobs in containers. `container_runtime` is "docker" or "podman"; by default the one that answers."""

    pull_policy: str = "IfNotPresent"
    auto_remove: bool = True
    container_host: str | None = None
    container_runtime: str | None = None

    def options(self) -> dict[str, Any]:
        return _options(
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
        return _options(
            backend="kubernetes", namespace=self.namespace, kubeconfig=self.config_file, context=self.context
        )


@dataclass
class CustomTrainer:
    """A function to run as a job. It may use globals, and `Job.result()` gives what it returns."""

    func: Callable[..., Any]
    func_args: dict[str, Any] | None = None
    image: str | None = None
    packages_to_install: list[str] | None = None
    pip_index_urls: list[str] | None = None
    num_nodes: int | None = None
    resources_per_node: dict[str, Any] | None = None
    env: dict[str, str] | None = None

    def options(self) -> dict[str, Any]:
        resources = dict(self.resources_per_node or {})
        given = {"cpu": resources.pop("cpu", None), "memory": resources.pop("memory", None)}
        for name, amount in resources.items():
            if "gpus" in given or not (name == "gpu" or name.startswith("mig-") or "/" in name):
                raise OptionError(f'resources_per_node cannot take "{name}". Give cpu, memory and one kind of GPU.')
            given |= {"gpus": amount, "gpu_resource": name if "/" in name else f"nvidia.com/{name}"}
        options = _options(
            image=self.image, packages=self.packages_to_install, nodes=self.num_nodes, env=self.env, **given
        )
        # The SDK starts one process per GPU.
        return options | ({"nproc": "gpu"} if options.get("gpus") else {})


@dataclass
class Name:
    """For `train(options=[...])`: the job's name."""

    name: str

    def options(self) -> dict[str, Any]:
        return _options(name=self.name)


@dataclass
class Labels:
    """For `train(options=[...])`: labels for the job and its pods."""

    labels: dict[str, str]

    def options(self) -> dict[str, Any]:
        return _options(label=self.labels)


@dataclass
class Annotations:
    """For `train(options=[...])`: annotations for the job and its pods."""

    annotations: dict[str, str]

    def options(self) -> dict[str, Any]:
        return _options(annotation=self.annotations)
