"""What the notebook's names meant when each job was sent, so that `pull` can tell what has been rebound."""

from pathlib import Path
from typing import Any

_at_sending: dict[Path, dict[str, Any]] = {}


def remember(job: Path, namespace: dict[str, Any]) -> None:
    _at_sending[job] = dict(namespace)


def of(job: Path) -> dict[str, Any] | None:
    """The names that have kept their values since. None for a job of another kernel."""
    return _at_sending.get(job)


def forget(job: Path) -> None:
    _at_sending.pop(job, None)


def release(namespace: dict[str, Any]) -> None:
    """Let go of the values whose names have moved on. Called after every cell, so that none is kept alive."""
    for bindings in _at_sending.values():
        for name in [name for name, value in bindings.items() if namespace.get(name, bindings) is not value]:
            del bindings[name]
