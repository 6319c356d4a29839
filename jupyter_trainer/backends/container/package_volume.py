"""The volume in which a home's containers keep what they have installed. The engine makes it at its first use."""

import time
from pathlib import Path

from ...jobs import home
from .. import orphans

PREFIX = "jupyter-trainer-packages-"


def name() -> str:
    return PREFIX + orphans.home_mark()


def take() -> str:
    """Return the volume's name, and record the time of this use, which an engine does not."""
    _last_use().touch()
    return name()


def was_used_within(seconds: float) -> bool:
    return bool(seconds) and _last_use().exists() and time.time() - _last_use().stat().st_mtime < seconds


def _last_use() -> Path:
    return home.private_folder("places") / "packages-used"
