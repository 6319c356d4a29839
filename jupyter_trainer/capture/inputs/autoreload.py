"""Notes which of the user's modules this kernel has reloaded since it imported them, as `%autoreload` does.

The extension has no public way to ask. Its `_reloader` was checked on IPython 9.19.
"""

import os
import sys
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from ... import console
from ...runtime.session.reloading import Reloads
from ...runtime.variables import own_modules

_runs: dict[str, tuple[Any, str]] = {}
"""The `__spec__` of each module, which a reload replaces, and a random name for that run of its code."""


def _reloader() -> Any:
    shell = console.shell()
    magics = shell.magics_manager.registry.get("AutoreloadMagics") if shell else None
    return magics and magics._reloader


def has_followed(module: str) -> bool:
    """Tell whether `%autoreload` has given the module the code that its file has now."""
    with suppress(OSError):  # The file has been removed.
        if reloader := _reloader():
            file = sys.modules[module].__file__ or ""
            return reloader.modules_mtimes.get(module) == os.stat(file).st_mtime and file not in reloader.failed
    return False


def for_session() -> dict[str, Any]:
    """Describe the kernel's reloads for a session's ranks, as the fields of `Reloads`."""
    reloader, files = _reloader(), own_modules.imported()
    for name in files:
        if _runs.get(name, (None,))[0] is not (spec := sys.modules[name].__spec__) or name not in _runs:
            _runs[name] = (spec, os.urandom(8).hex())
    followed = list(filter(has_followed, files))
    return asdict(
        Reloads(
            runs={name: _runs[name][1] for name in files},
            is_automatic=bool(reloader and reloader.enabled),
            followed=followed,
            patched=own_modules.edited(followed),
            failed=[name for name, file in files.items() if reloader and str(file) in reloader.failed],
        )
    )
