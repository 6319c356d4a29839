"""A host, as the user's options name it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Host:
    name: str | None
    """The host's name as the user's `ssh` knows it, or None for this machine."""
    config: str | None = None
    folder: str = "~"
    """The folder there in which ours is."""

    @property
    def title(self) -> str:
        return self.name or "this machine"

    def ssh(self, *options: str) -> list[str]:
        return ["ssh", *(["-F", self.config] if self.config else []), *options, "--", self.name or ""]
