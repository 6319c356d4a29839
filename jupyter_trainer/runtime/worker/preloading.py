"""Imports libraries ahead of a job, where the job cannot tell.

A template has exactly one job's set of libraries, so no job sees another's.
"""

import os
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from ..imports import search_path

LIBRARIES = frozenset(
    {"numpy", "scipy", "pandas", "sklearn", "matplotlib", "seaborn", "PIL", "torch", "torchvision", "transformers"}
)
"""Known to survive a fork, and not to read a rank's variables when they are imported. Many others do."""
_CONSTANT = {*sys.stdlib_module_names, "jupyter_trainer", "cloudpickle"}


class Preloader:
    """Make it before anything is preloaded. This process's output must go to a file."""

    def __init__(self) -> None:
        self._done: set[str] = set()
        self._times: dict[str, int | None] = {}

    def has_all(self, names: Iterable[str]) -> bool:
        return bool(self._times) and self._done.issuperset(names)

    def load(self, names: Iterable[str]) -> bool:
        """Import each "module" or "module:attribute". False if this process is then no longer fit to fork."""
        new = [name for name in names if name not in self._done]
        self._done.update(new)
        written = os.fstat(2).st_size
        for module, _, attribute in (name.partition(":") for name in new):
            try:
                __import__(module, fromlist=[attribute] if attribute else [])
            except ImportError:
                continue  # The job's own import says so.
            except Exception:
                return False
        # A folder of packages changes when one is installed or removed.
        watched = [path for path in sys.path if path.endswith("-packages")]
        for name, loaded in list(sys.modules.items()):
            if name.partition(".")[0] not in _CONSTANT and isinstance(loaded, ModuleType):
                watched.append(vars(loaded).get("__file__") or "")
        self._times = {path: _time_of(path) for path in watched} | self._times
        # What an import has printed would be missing from the job's log.
        return os.fstat(2).st_size == written and threading.active_count() == 1 and not _has_cuda_started()

    def is_stale(self) -> bool:
        return any(_time_of(path) != time for path, time in self._times.items())


def _time_of(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return None


def _has_cuda_started() -> bool:
    """Even asking the driver whether there is a GPU opens its device, after which a forked process cannot use it."""
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith(("/dev/nvidia", "/dev/dxg", "/dev/kfd")):
                return True
    cuda = sys.modules.get("torch.cuda")
    return bool(cuda and cuda.is_initialized())


def reseed() -> None:
    """Generators that were seeded at import would give every job the same numbers. `random` sees to this itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.seed()


def find_shadow(sys_path: list[str]) -> Path | None:
    """A module that a job with that path would import in place of one that is imported here."""
    folders, chosen = search_path(sys_path), {os.path.abspath(entry) for entry in sys_path}
    for position, folder in enumerate(folders):
        if folder not in chosen or not (os.path.isdir(folder) and os.access(folder, os.R_OK)):
            continue
        for entry in os.listdir(folder):
            name, path = entry.partition(".")[0], Path(folder, entry)
            if name not in sys.modules or name in ("jupyter_trainer", "cloudpickle", "__main__"):
                continue
            if path.suffix in (".py", ".so") or (path / "__init__.py").exists():
                imported = Path(getattr(sys.modules[name], "__file__", None) or "/")
                home = imported.parents[1] if imported.stem == "__init__" else imported.parent
                if str(home) not in folders[: position + 1]:
                    return path
    return None
