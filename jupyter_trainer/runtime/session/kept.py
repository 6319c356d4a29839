"""Describes a value that stays in its session, for both sides."""

from dataclasses import dataclass


@dataclass
class KeptValue:
    type: str
    bytes: int
    job: str
    """The one that has made it."""
    obstacle: str = ""
    """Why it cannot travel."""
    is_quickly_measured: bool = True
    has_stayed: bool = True
    """False for a variable that the notebook has had all along."""
    shared_bytes: int = 0
    """How many of its bytes are also those of the kept value `shared_with`, as an optimizer's are of its model."""
    shared_with: str = ""


def too_large(size: int, room: int) -> str:
    return f"it has {size / 1e9:.2f} GB, and this kernel has room for {room / 1e9:.2f} GB"
