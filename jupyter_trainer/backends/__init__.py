"""Backends start instances that run the worker. They register under the entry point `jupyter_trainer.backends`."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ..errors import OptionError, PermanentError, did_you_mean
from ..jobs.diagnostics import catching_faults
from ..jobs.folder import JobFolder
from ..options.spec import JobSpec, Option, all_options, backend_entry_points
from .base import Backend, Finding, Observation
from .instance_layout import InstanceLayout

__all__ = ["Backend", "Finding", "InstanceLayout", "Observation", "Option", "backend_class", "backend_for", "names"]

Capability = TypeVar("Capability")
_STANDS_FOR = {"container": ("docker", "podman")}


def names() -> list[str]:
    return sorted(backend_entry_points(), key=lambda name: (name != "local", name))


def distinct_names() -> list[str]:
    """List the backends without aliases, such as "container" for Docker or Podman."""
    return [name for name in names() if name not in _STANDS_FOR]


def covers(asked: str | None, name: str) -> bool:
    """Tell whether a command's `--backend`, which is `asked` and may be None, includes the backend `name`."""
    return asked is None or name == asked or name in _STANDS_FOR.get(asked, ())


def backend_class(name: str) -> type[Backend]:
    if name not in backend_entry_points():
        advice = did_you_mean(name, names()) or f" Choose from: {', '.join(names())}."
        raise OptionError(f'There is no backend "{name}" in this installation.{advice}')
    with catching_faults():
        cls: type[Backend] = backend_entry_points()[name].load()
    for option in cls.options:
        if all_options().get(option.name) != option:
            raise PermanentError(f"The {name} backend brings {option.flag}, which is already another option.")
    return cls


def backend_for(spec: JobSpec, notebook_folder: Path | None = None) -> Backend:
    """The backend that runs a job with those options, whose paths are relative to `notebook_folder`."""
    backend = backend_class(spec.backend)(spec)
    if notebook_folder:
        backend.notebook_folder = notebook_folder
    return backend


def backend_of(folder: JobFolder) -> Backend:
    """The backend of a stored job."""
    with catching_faults(folder):
        return backend_for(folder.spec, Path(folder.record.folder))


def each_with(capability: type[Capability], spec: JobSpec) -> Iterator[tuple[str, Capability]]:
    """The installed backends that have a capability, by name, each set up with the other options of `spec`."""
    for name in distinct_names():
        with suppress(PermanentError):  # One that cannot be loaded is in the log, and `doctor` names it.
            if issubclass(cls := backend_class(name), capability):
                yield name, cls(replace(spec, backend=name))
