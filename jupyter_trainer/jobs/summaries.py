"""What tells one run from another: its small inputs, last metrics and small results. None of it is unpickled."""

import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ..runtime.folder.journal import take_metrics
from ..runtime.folder.layout import load_if_there, save
from .folder import JobFolder

_WORTH_A_BOOKMARK_BYTES = 1 << 16
_SECRET_NAME = re.compile(r"(key|token|secret|password|passwd|credentials?)$", re.IGNORECASE)
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/@\s]+@")
HIDDEN = "<hidden>"


@dataclass
class InputSummary:
    """`sketch.json`: what a job was given."""

    params: dict[str, Any] = field(default_factory=dict)
    helpers: dict[str, str] = field(default_factory=dict)
    """The source of the notebook's functions and classes, and of the user's modules."""
    module_files: dict[str, list[str]] = field(default_factory=dict)
    """The path and the SHA-256 of the file of each of those modules, by which a rerun tells that one has changed."""
    imported: list[str] = field(default_factory=list)
    """The modules that the job imports ahead of its cell, as the notebook had."""


@dataclass
class _Bookmark:
    offset: int = 0
    values: dict[str, Any] = field(default_factory=dict)


def is_secrets_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def without_logins(text: str) -> str:
    return _LOGIN_IN_URL.sub("", text)


def without_secrets(values: dict[str, Any]) -> dict[str, Any]:
    """Hide the texts whose name says that they are credentials."""
    return {
        name: value if not isinstance(value, str) else HIDDEN if is_secrets_name(name) else without_logins(value)
        for name, value in values.items()
    }


def inputs_of(folder: JobFolder) -> InputSummary | None:
    """Read a job's small inputs. Returns None for a job that another machine or an earlier release has stored."""
    return load_if_there(folder.input_summary, InputSummary)


def results_of(folder: JobFolder) -> dict[str, Any]:
    with suppress(OSError, ValueError), folder.results.open("rb") as file:  # It has none, or none that can be read.
        return without_secrets(json.loads(file.readline()).get("scalars", {}))
    return {}


def last_metrics(folder: JobFolder) -> dict[str, Any]:
    """The last value of each metric; rank 0's where it has reported that. A long journal is read only once."""
    path, mark = folder.path / "last-metrics.json", _Bookmark()
    with suppress(OSError), folder.journal.open("rb") as journal:  # It has no journal, or the disk is full.
        if journal.seek(0, 2) > _WORTH_A_BOOKMARK_BYTES:
            mark = load_if_there(path, _Bookmark) or mark
        start = journal.seek(mark.offset)
        for line in journal:
            if not line.endswith(b"\n"):
                break
            mark.offset += len(line)
            take_metrics(line, mark.values)
        if mark.offset - start > _WORTH_A_BOOKMARK_BYTES:
            save(path, mark)
    return {name: value for name, (_, value) in mark.values.items()}


def for_json(values: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so those become text."""
    return {
        name: str(value) if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in values.items()
    }
