"""Lets a job start from what `torch.compile` has made in earlier ones, whose disks it may not have.

torch keys each artifact by its own release, the graph and the hardware, and passes over those that do not fit.
"""

import sys
from collections.abc import Callable
from typing import Any

from ...imports import when_imported


def save() -> bytes | None:
    """Return what this process has compiled, or taken from the cache."""
    compiler = sys.modules.get("torch.compiler")
    if "torch._inductor.compile_fx" not in sys.modules or not hasattr(compiler, "save_cache_artifacts"):
        return None
    saved = sys.modules["torch.compiler"].save_cache_artifacts()
    return bytes(saved[0]) if saved else None


def load_when_needed(read: Callable[[], list[bytes]]) -> None:
    """Load the artifacts at the first compilation, as the cell may first configure the compiler or its cache."""
    is_loaded = False

    def load(*details: Any) -> None:
        nonlocal is_loaded
        compiler = sys.modules["torch.compiler"]
        if not is_loaded and hasattr(compiler, "load_cache_artifacts"):
            is_loaded = True
            for artifacts in read():
                compiler.load_cache_artifacts(artifacts)

    when_imported("torch._dynamo", lambda dynamo: dynamo.on_compile_start(load))
