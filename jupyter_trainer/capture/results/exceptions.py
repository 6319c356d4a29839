"""Rebuilds the exception that ended a job, to be raised in the cell."""

import builtins
import os
import re
import shlex
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from humanize import naturalsize

from ...runtime import libraries
from ...runtime.folder.layout import Layout, load
from ...runtime.folder.plan import Plan
from ...runtime.variables import scans
from ...runtime.variables.bytecode import remember_source
from ...runtime.variables.exceptions import traceback_of
from ...runtime.variables.ledger import Ledger
from ...runtime.variables.packing import Package
from ...runtime.variables.store import Store
from ...runtime.variables.unpacking import Unpacker
from ..environment.packages import missing_module_advice
from ..files import project

_IS_MISSING = re.compile(r"No such file|No files found")
_QUOTED = re.compile(r"""(?<=['"<])[^'"<>]+(?=['">])""")


def job_exception(
    layout: Layout,
    described: dict[str, Any],
    namespace: dict[str, Any],
    ledger: Ledger | None,
    cell_name: str | None = None,
) -> BaseException:
    """Rebuild the job's exception with its traceback, in which the cell's file is called `cell_name`."""
    aliases = {described["cell"]: cell_name} if cell_name else {}
    remember_source(described["cell"], layout.cell.read_text(encoding="utf-8"))
    loaded = None
    with suppress(Exception):  # The description below serves instead.
        unpacker = Unpacker(
            Package.from_bytes(layout.error.read_bytes()), Store(), namespace, ledger, aliases, takes_namesakes=True
        )
        ((_, value),) = unpacker.load()
        loaded = None if unpacker.problem(value) else value
    error = loaded if isinstance(loaded, BaseException) else _from_description(described, loaded)
    return error.with_traceback(traceback_of(described["frames"], aliases))


def _from_description(described: dict[str, Any], cls: Any) -> BaseException:
    """Make an exception of the class `cls`, or else of a new class with the same name and built-in base."""
    if cls is None:
        base = getattr(builtins, described["base"], Exception)
        base = Exception if issubclass(base, BaseExceptionGroup) else base
        is_builtin = described["type"] == base.__name__
        cls = base if is_builtin else type(described["type"], (base,), {"__module__": described["module"]})
    try:
        error: BaseException = cls.__new__(cls)
    except TypeError:
        return _from_description(described, None)
    error.args = (described["message"],)
    return error


def hint(error: BaseException, layout: Layout, notebook: dict[str, Any], *, is_remote: bool) -> str | None:
    """Say what to do about an exception that the plain cell would not have raised."""
    if isinstance(error, EOFError) and "reading a line" in str(error):
        return "A job has no keyboard. Ask for the value in an earlier cell."
    if isinstance(error, ModuleNotFoundError):
        return missing_module_advice(error.name or "")
    if is_remote and (path := _unsent_file(error)):
        return f"{path} is on the notebook's machine, and was not sent. {_how_to_send(path, layout)}"
    if is_remote and re.search(r"[Bb]us error|shared memory|unable to write to file </torch_", str(error)):
        return "Shared memory is probably full. Raise --shm, or use fewer loader workers."
    if isinstance(error, NameError) and "'this_job'" in str(error) and "this_job" not in notebook:
        return "Add `from jupyter_trainer import this_job`."
    if isinstance(error, RuntimeError) and re.search(r"on the same device|should be the same", str(error)):
        return _device_hint(layout)
    if type(error).__name__ == "OutOfMemoryError":
        return _memory_hint(layout)
    if is_remote and (secret := _missing_secret(error)):
        return f"Credentials stay on the notebook's machine. Set {secret} there, and give --secret-env {secret}."
    quoted = re.search(r"'(\w+)'", str(error))
    is_lookup = isinstance(error, (NameError, KeyError)) or "on <module '__main__'" in str(error)
    if not is_lookup or not quoted or quoted[1] not in notebook:
        return None
    name, about = quoted[1], Package.from_bytes(layout.inputs.read_bytes()).about
    if name in about["left_behind"]:
        return f'"{name}" could not be sent: {about["left_behind"][name]}. Create it inside the cell.'
    if name not in about.get("present", about["sizes"]) and (
        not isinstance(error, KeyError) or "globals()" in layout.cell.read_text("utf-8")
    ):
        return f'"{name}" is a notebook variable that the cell does not name. Send it with --in {name}.'
    return None


def _unsent_file(error: BaseException) -> str | None:
    """Find the file that the job has missed and that is here. Compiled code names it only in its message."""
    if isinstance(error, FileNotFoundError) and error.filename is not None:
        return str(error.filename) if os.path.exists(str(error.filename)) else None
    if not isinstance(error, FileNotFoundError) and not _IS_MISSING.search(str(error)):
        return None
    texts = [*_QUOTED.findall(str(error)), *str(error).partition("\n")[0].split(": ")]
    places = (scans.folder_of(text) for text in texts)  # `--include` takes no pattern.
    return next((place for place in places if place.strip("./") and os.path.exists(place)), None)


def _how_to_send(path: str, layout: Layout) -> str:
    root = (load(layout.plan, Plan).project or {}).get("root") or os.getcwd()
    if Path(os.path.abspath(path)).is_relative_to(root):
        return f"Add --include {shlex.quote(path)}, or mount it with --data."
    wider = None if os.path.isabs(path) else project.root_for(path, Path.cwd())
    return f"Give --root {os.path.relpath(wider)}, or mount it with --data." if wider else "Mount it with --data."


def _missing_secret(error: BaseException) -> str | None:
    """Return the variable for the credentials of the library that has raised this, if it may be about those."""
    top = type(error).__module__.partition(".")[0]
    if top in libraries.FILES and re.search(r"\b40[13]\b|API.key|log ?in|[Aa]uthenticat", str(error)):
        return next(iter(libraries.library(top).secrets), None)
    return None


def _device_hint(layout: Layout) -> str | None:
    names = Package.from_bytes(layout.inputs.read_bytes()).about.get("on_the_cpu")
    if not names:
        return None
    return (
        f"{', '.join(names)} went to the job on the CPU. What this notebook computes from a GPU's tensors stays there, "
        "as it has no such GPU. Move it inside the cell."
    )


def _memory_hint(layout: Layout) -> str | None:
    held = sum(Package.from_bytes(layout.inputs.read_bytes()).about.get("devices", {}).values())
    if not held:
        return None
    return (
        f"The job's inputs took {naturalsize(held)} of GPU memory, old gradients included. Drop what the cell does not "
        "need at its start, with `del` or `optimizer.zero_grad()`."
    )


def show_only_jobs_frames(error: BaseException, shell: Any) -> None:
    """IPython would begin the traceback with the magic's frames, and quote the line of options."""
    lines = shell.InteractiveTB.structured_traceback(type(error), error, error.__traceback__, tb_offset=0)
    vars(error)["_render_traceback_"] = partial(list, lines)


def show_syntax_error_plainly(shell: Any) -> None:
    """Show this cell's `SyntaxError` without our frames. IPython does not ask such an error how to show it."""
    users_own = shell.custom_exceptions, getattr(shell, "CustomTB", None)

    def restore() -> None:
        shell.custom_exceptions, shell.CustomTB = users_own
        shell.events.unregister("post_execute", restore)

    shell.set_custom_exc((SyntaxError,), lambda *details, **options: shell.showsyntaxerror())
    shell.events.register("post_execute", restore)
