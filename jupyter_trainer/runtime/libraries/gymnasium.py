"""Gymnasium."""

import sys
from typing import Any

from . import Library


def _registered() -> dict[str, Any]:
    """Return the environments whose entry point is a class or a function, as a notebook's is. A package's is a text."""
    registry = sys.modules["gymnasium"].registry
    return {
        f"registry.{name}": spec for name, spec in registry.items() if callable(spec.entry_point) and "." not in name
    }


LIBRARY = Library(values=_registered)
