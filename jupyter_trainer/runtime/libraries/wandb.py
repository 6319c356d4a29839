"""Weights & Biases. A job logs to an offline copy of the notebook's run, and the notebook repeats that on the run.

So the job needs neither the network nor a key, and the run has one writer.
"""

import io
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from pathlib import Path
from typing import Any

from ..imports import loaded
from ..rank import link
from ..variables.reducing import Outbound, Reduction
from . import Library, Setting, relay

_REPEATED = ("_log", "_config_callback", "_summary_update_callback", "define_metric", "alert", "finish")
_NOT_REPEATED = ("save", "log_artifact", "log_model", "use_artifact")
_IDENTITY = ("id", "name", "project", "entity", "group", "job_type", "tags", "notes")
_SERVICE = "WANDB_SERVICE"
_SETTINGS = ("WANDB_MODE", "WANDB_PROJECT", "WANDB_ENTITY", "WANDB_ERROR_REPORTING")
"""The variables to pass on for a run that the cell begins."""

_offline_run: Any = None
_noted: Any = None


def _environment() -> dict[str, str | None]:
    return {_SERVICE: None} | {name: os.environ[name] for name in _SETTINGS if name in os.environ}


def _leave_notebooks_service() -> None:
    """Leave the kernel's W&B service, which already has the run's id and ends with the kernel."""
    os.environ.pop(_SERVICE, None)


def _read(wandb: Any) -> dict[str, Any] | None:
    run = wandb.run
    if run is None:
        return None
    return {
        "identity": {name: getattr(run, name) or None for name in _IDENTITY},
        "config": run.config.as_dict(),
        "summary": {key: value for key, value in dict(run.summary).items() if isinstance(value, (int, float, str))},
        "step": run.step,
    }


def _write(wandb: Any, state: dict[str, Any] | None) -> None:
    global _offline_run
    if state is None or (_offline_run is not None and _offline_run.id == state["identity"]["id"]):
        return
    # As in a notebook, an `init` in the cell then ends this run and begins another.
    wandb.setup(wandb.Settings(reinit="finish_previous"))
    cls = wandb.sdk.wandb_run.Run
    for name in (*_REPEATED, *_NOT_REPEATED) if _offline_run is None else ():
        setattr(cls, name, _before(getattr(cls, name), _relay if name in _REPEATED else _say_that_it_is_lost, name))
    _offline_run = None  # A session may have the copy of an earlier run, whose end the notebook is not to repeat.
    quiet = wandb.Settings(silent=True, console="off", x_disable_stats=True, x_disable_meta=True)
    run = wandb.init(mode="offline", dir=link.scratch(), settings=quiet, config=state["config"], **state["identity"])
    run.summary.update(state["summary"])
    run._log({}, step=state["step"], commit=False)
    _offline_run = run


def _before(method: Any, action: Callable[..., None], name: str) -> Any:
    @wraps(method)
    def wrapper(run: Any, *arguments: Any, **options: Any) -> Any:
        if run is _offline_run and link.rank == 0:
            action(run, name, arguments, options)
        return method(run, *arguments, **options)

    return wrapper


def _relay(run: Any, name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    if name == "_config_callback":
        arguments, options = (run.config.as_dict(),), {}
    _Pickler(file := io.BytesIO(), 5).dump((name, arguments, options))
    relay.send("wandb", (run.id, file.getvalue()))


def _say_that_it_is_lost(run: Any, name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    text = f"W&B's {name}() does not reach the notebook's run from a job. Call it in a plain cell afterwards."
    link.tell({"kind": "note", "text": text})


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        """A tensor is logged from the host, and an image is a temporary file."""
        if isinstance(obj, loaded("torch.Tensor")):
            tensor = obj.detach().cpu()
            return (
                (tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor).numpy().__reduce__()
            )
        if isinstance(obj, loaded("wandb.sdk.data_types.base_types.media.Media")) and obj._path:
            attributes = vars(obj) | {"_run": None, "_is_tmp": True}
            return _rebuild_media, (type(obj), attributes, Path(obj._path).read_bytes())
        return NotImplemented


def _rebuild_media(cls: type, attributes: dict[str, Any], content: bytes) -> Any:
    descriptor, path = tempfile.mkstemp(suffix=f"-{os.path.basename(attributes['_path'])}")
    with open(descriptor, "wb") as file:
        file.write(content)
    media: Any = object.__new__(cls)
    vars(media).update(attributes, _path=path)
    return media


def _repeat(call: tuple[str, bytes]) -> None:
    run_id, data = call
    run = import_module("wandb").run
    if run is None or run.id != run_id:
        raise relay.NotNowError(f'its W&B run is not active here. Call wandb.init(id="{run_id}", resume="allow")')
    name, arguments, options = pickle.loads(data)
    if name == "_config_callback":
        run.config.update(*arguments, allow_val_change=True)
    else:
        getattr(run, name)(*arguments, **options)


def _reduce_part(obj: Any, out: Outbound) -> Reduction | None:
    """The active run, its config and its summary each arrive as those of the other side."""
    run = _offline_run if link.in_job() else sys.modules["wandb"].run
    parts = {"run": run, "config": run.config, "summary": run.summary} if run and not run._is_finished else {}
    return next(((rebuild_part, (name,)) for name, part in parts.items() if part is obj), None)


def rebuild_part(name: str) -> Any:
    return getattr(import_module("wandb"), name)


def _note_own_run() -> list[str]:
    """Tell of a run that the cell began. Nothing of it is lost, as it has logged by itself."""
    global _noted
    run = sys.modules["wandb"].run
    if run is not None and run is not _offline_run and run is not _noted:
        _noted = run
        text = "The W&B run that the cell began is not active in the notebook. To share one, begin it in a plain cell."
        link.tell({"kind": "note", "text": text})
    return []


LIBRARY = Library(
    settings={"the W&B run": Setting("wandb", _read, _write, comes_back=False, is_early=True)},
    reducers={
        "wandb.sdk.wandb_run.Run": _reduce_part,
        "wandb.sdk.wandb_config.Config": _reduce_part,
        "wandb.sdk.wandb_summary.Summary": _reduce_part,
    },
    environment=_environment,
    in_job=_leave_notebooks_service,
    after_cell=_note_own_run,
    repeat=_repeat,
    secrets=("WANDB_API_KEY",),
    secrets_matter_to=("init",),
)
