"""Describes what a job has sent back."""

from dataclasses import dataclass, field
from typing import Any

from ...runtime.variables.definitions import is_import
from ...runtime.variables.ledger import Ledger
from ...runtime.variables.unpacking import Unpacker


@dataclass
class Results:
    """What is to be bound in the notebook. Changes in place have been made already."""

    ledger: Ledger | None = None
    """The objects that were sent, which the job's exception may refer to."""
    values: dict[str, Any] = field(default_factory=dict)
    changed: list[str] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    inputs: dict[str, Any] = field(default_factory=dict)
    """A copy of what was sent, if the results were built on one."""
    edited: list[str] = field(default_factory=list)
    """The inputs whose plain data is no longer what was sent."""
    value: Any = None
    shown: dict[str, Any] | None = None
    """The last expression as the job has rendered it, for when `value` did not travel."""
    settings: dict[str, bytes] = field(default_factory=dict)
    environment: dict[str, str | None] = field(default_factory=dict)
    """The variables that the cell has set, or removed."""
    module_state: dict[str, Any] = field(default_factory=dict)
    """The changed globals of the user's modules."""
    refilled: list[str] = field(default_factory=list)
    """The names in `module_state` that were changed in place."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    """Models and changes that the job's folder has, and that did not arrive. Each is worth an error."""
    losses: list[str] = field(default_factory=list)
    """Models and changes that the job could not save. Each is worth an error."""
    unsent: list[str] = field(default_factory=list)
    """The variables that the cell has assigned, and whose values could not be saved."""
    stale: dict[str, bool] = field(default_factory=dict)
    """The settings that the job has made and could not send back."""
    is_partial: bool = False
    """Whether the job's folder has other values that could not be loaded here."""
    unread: str = ""
    """A message that names the inputs whose changes were lost with a failed device."""
    kept: list[str] = field(default_factory=list)
    """The names in `values` that are placeholders for what stays in a session."""
    refused: dict[str, str] = field(default_factory=dict)
    """The reason why each value that was to be fetched from a session has not been."""
    sizes: dict[str, int] = field(default_factory=dict)
    unloaded: dict[str, str] = field(default_factory=dict)
    """The reason why each variable that the job has sent is not among `values`."""
    patched: set[int] = field(default_factory=set)
    """The ids of the objects that have been changed in place."""
    reply: Unpacker | None = None
    """The unpacker that has loaded these results, for a session's job."""
    answers: list[list[str] | None] = field(default_factory=list)
    """The chunks of each rank's answer about what was scattered and gathered, if it has sent one."""

    @property
    def variables(self) -> list[str]:
        """The names of `values` that are worth a mention."""
        return [name for name, value in self.values.items() if not is_import(value) and name not in self.kept]
