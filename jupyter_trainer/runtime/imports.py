"""Where a job imports from; and adjusting a library only when it is imported, so that other jobs never pay for it."""

import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .folder.plan import SITE, STDLIB

_waiting: dict[str, list[Callable[[Any], None]]] = {}
_watchers: dict[Callable[[ModuleType], None], Callable[[str, Any], bool]] = {}


def loaded(path: str) -> Any:
    """The class `module.Name` for `isinstance`, or no class if nothing has imported it."""
    module, _, name = path.rpartition(".")
    return getattr(sys.modules.get(module), name, ())


def search_path(notebooks: list[str]) -> list[str]:
    """A job's `sys.path`: the notebook's, with this Python's own entries in the place of that one's."""
    runtime, *own = sys.path
    first_site = next(
        (i for i, entry in enumerate(own) if entry.endswith(("site-packages", "dist-packages"))), len(own)
    )
    markers = {STDLIB: own[:first_site], SITE: own[first_site:]}
    entries = [entry for item in notebooks for entry in markers.get(item, [os.path.abspath(item)])]
    return list(dict.fromkeys([runtime, *entries, *own]))


def forget_listings() -> None:
    """Do as `importlib.invalidate_caches`, but do not read the runtime's archive again for each package."""
    for path in list(sys.path_importer_cache):
        if "runtime.zip" not in path:
            del sys.path_importer_cache[path]


def when_imported(name: str, adjust: Callable[[Any], None]) -> None:
    """Call `adjust` with the module: now if it is imported, else right after it is."""
    if name in sys.modules:
        adjust(sys.modules[name])
        return
    if adjust not in _waiting.setdefault(name, []):
        _waiting[name].append(adjust)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def after_each_import(is_wanted: Callable[[str, Any], bool], look: Callable[[ModuleType], None]) -> None:
    """Call `look` with each module whose name and file are wanted, right after it is imported or reloaded."""
    _watchers[look] = is_wanted
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _Finder:
    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _waiting and not _watchers:
            return None
        others = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        looks = [look for look, is_wanted in _watchers.items() if spec and is_wanted(name, spec.origin)]
        if spec and spec.loader and (looks or name in _waiting):
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_adjust(module: ModuleType) -> None:
                execute(module)
                for adjust in (*looks, *_waiting.pop(module.__name__, [])):
                    adjust(module)

            loader.exec_module = execute_and_adjust
        return spec


_finder = _Finder()
