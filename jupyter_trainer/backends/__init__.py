"""Backends start instances that run the agent. They register under the entry point `jupyter_trainer.backends`."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points

from ..errors import OptionError, did_you_mean
from ..options.spec import JobSpec
from .base import Backend

__all__ = ["Backend", "backend_class", "backend_for", "names"]


@cache
def _registered() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group="jupyter_trainer.backends")}


def names() -> list[str]:
    return sorted(_registered(), key=lambda name: (name != "local", name))


def backend_class(name: str) -> type[Backend]:
    if name not in _registered():
        advice = did_you_mean(name, names()) or f" Choose from: {', '.join(names())}."
        raise OptionError(f'There is no backend "{name}" in this installation.{advice}')
    cls: type[Backend] = _registered()[name].load()
    return cls


def backend_for(spec: JobSpec) -> Backend:
    """The one that runs a job with those options."""
    backend = backend_class(spec.backend)(spec)
    if spec.keep_warm and backend.is_remote:
        from .pooled import PooledBackend

        return PooledBackend(backend)
    return backend
