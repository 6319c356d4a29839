"""MLflow. A job logs to the notebook's store, experiment and active run.

A store on the notebook's disk goes to a remote job as the project's other files do, and comes back with them.
"""

import atexit
import os
import sys
from functools import partial
from importlib import import_module
from typing import Any
from urllib.parse import unquote, urlparse

from ..imports import when_imported
from ..rank import link
from . import Library, Setting


def _path_of(uri: str) -> str | None:
    """Return the path of a store on disk, or None for any other store."""
    parts = urlparse(uri)
    if parts.scheme == "sqlite":
        return unquote(uri.removeprefix("sqlite:///"))
    return unquote(parts.path) if parts.scheme in ("", "file") and not uri.startswith("databricks") else None


def _store_on_disk() -> list[str]:
    path = _path_of(sys.modules["mlflow"].get_tracking_uri())
    return [os.path.relpath(path)] if path and os.path.exists(path) else []


def _drivers() -> list[str]:
    """MLflow imports them only once it opens a database."""
    return [name for name in ("sqlalchemy", "alembic") if name in sys.modules]


def _environment() -> dict[str, str | None]:
    """MLflow keeps its store and its experiment there too. They travel as its setting."""
    switches = {name: os.environ[name] for name in ("MLFLOW_DISABLE_TELEMETRY",) if name in os.environ}
    return {"MLFLOW_TRACKING_URI": None, "MLFLOW_EXPERIMENT_ID": None, **switches}


def _read(mlflow: Any) -> dict[str, Any]:
    fluent = import_module("mlflow.tracking.fluent")
    uri = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() or mlflow.active_run() else None
    has_login = bool(uri and urlparse(uri).password)
    return {
        "uri": None if has_login else uri,
        "has_login": has_login,
        "folder": os.getcwd(),
        "experiment": fluent._active_experiment_id,
        "runs": [run.info.run_id for run in fluent._active_run_stack.get()],
    }


def _write(mlflow: Any, state: dict[str, Any]) -> None:
    fluent, uri = import_module("mlflow.tracking.fluent"), state["uri"]
    if state["has_login"] and not mlflow.is_tracking_uri_set():
        raise LookupError("its URI has a password in it. Give the job that URI with --secret-env MLFLOW_TRACKING_URI")
    if uri and (path := _path_of(uri)) and os.path.isabs(path) and state["folder"] != os.getcwd():
        moved = os.path.abspath(os.path.relpath(path, state["folder"]))
        uri = f"sqlite:///{moved}" if uri.startswith("sqlite:") else moved
    if link.is_remote:
        when_imported("mlflow.store.artifact.local_artifact_repo", partial(_move_artifacts, state["folder"]))
        if uri and (path := _path_of(uri)) and state["runs"] and not os.path.exists(path):
            raise LookupError(
                f"its store {state['uri']} was not sent. Keep it in the project, or use a tracking server"
            )
    if uri:
        mlflow.set_tracking_uri(uri)
    vars(fluent)["_active_experiment_id"] = state["experiment"]
    active = fluent._active_run_stack.get()
    known = {run.info.run_id: run for run in active}
    active[:] = [known.get(run) or fluent.ActiveRun(mlflow.get_run(run)) for run in state["runs"]]
    if link.in_job():
        atexit.unregister(fluent._safe_end_run)  # A run that is still active goes on in the notebook.


def _move_artifacts(notebooks_folder: str, module: Any) -> None:
    """A run has the absolute path of its artifacts. Here they go to the same place in the job's copy of the project."""
    cls, here = module.LocalArtifactRepository, os.getcwd()
    construct = cls.__init__

    def construct_here(self: Any, *arguments: Any, **options: Any) -> None:
        construct(self, *arguments, **options)
        if os.path.isabs(self._artifact_dir) and not self._artifact_dir.startswith(os.path.join(here, "")):
            relative = os.path.relpath(self._artifact_dir, notebooks_folder)
            self._artifact_dir = os.path.normpath(os.path.join(here, relative))

    cls.__init__ = construct_here


def _read_autologging(mlflow: Any) -> dict[str, dict[str, Any]]:
    """Give the arguments of each flavor's `autolog`, but for those that `mlflow.autolog` has called. As of 3.19."""
    utils = import_module("mlflow.utils.autologging_utils")
    configs = {name: config for name, config in utils.AUTOLOGGING_INTEGRATIONS.items() if config}
    return {name: dict(config) for name, config in configs.items() if not config.get("globally_configured")}


def _write_autologging(mlflow: Any, configs: dict[str, dict[str, Any]]) -> None:
    for name, config in configs.items():
        if _read_autologging(mlflow).get(name) != config:
            (mlflow if name == "mlflow" else import_module(f"mlflow.{name}")).autolog(**config)


def _autologged() -> set[str]:
    configs = import_module("mlflow.utils.autologging_utils").AUTOLOGGING_INTEGRATIONS
    flavors = {name for name, config in configs.items() if config and not config.get("disable")}
    return flavors | ({"torch", "lightning", "pytorch_lightning"} if "pytorch" in flavors else set())


LIBRARY = Library(
    patched=_autologged,
    settings={
        "MLflow": Setting("mlflow", _read, _write),
        "MLflow's autolog": Setting("mlflow", _read_autologging, _write_autologging),
    },
    environment=_environment,
    files=_store_on_disk,
    imports=_drivers,
    secrets=("MLFLOW_TRACKING_TOKEN", "MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD", "DATABRICKS_TOKEN"),
)
