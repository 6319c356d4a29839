"""A job's code has named parts: its cell, the notebook's functions and classes, and the user's modules."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass

from .folder import JobFolder
from .summaries import InputSummary

_FINGERPRINT_BYTES = 3


def sources_of(folder: JobFolder, inputs: InputSummary | None) -> dict[str, str]:
    """Return the text of each part of a job's code, as far as that was recorded."""
    cell = {}
    with suppress(FileNotFoundError):  # It runs a command, or is another machine's.
        cell["the cell"] = folder.cell.read_text(encoding="utf-8")
    return cell | (inputs.helpers if inputs else {})


@dataclass(frozen=True)
class Code:
    """A job's code, with a hash in place of each part's text, so that those of many jobs fit in memory."""

    hashes: dict[str, str]
    is_whole: bool
    """Whether its helpers were recorded. They are not for a job of release 0.1.0, or from another machine."""

    @classmethod
    def of(cls, folder: JobFolder, inputs: InputSummary | None) -> "Code":
        parts = sources_of(folder, inputs).items()
        return cls({name: _hash(text.rstrip().splitlines()) for name, text in parts}, inputs is not None)

    @property
    def fingerprint(self) -> str | None:
        """A short label that jobs with the same code share, or None if not all of the code is known."""
        return _hash(self.hashes)[: 2 * _FINGERPRINT_BYTES] if self.is_whole else None

    def differences(self, other: "Code") -> list[str]:
        """Name the parts that are known to differ."""
        names = self.hashes | other.hashes
        if not (self.is_whole and other.is_whole):
            names = {name: "" for name in self.hashes if name in other.hashes}
        return [name for name in names if self.hashes.get(name) != other.hashes.get(name)]


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
