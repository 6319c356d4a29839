"""The place of one agent in its job."""

from dataclasses import dataclass


@dataclass
class Seat:
    """What a backend tells one agent, as JSON in its only argument."""

    folder: str
    node: int
    lead_host: str
    lead_port: int
    environments: str
    listener: int | None = None
    """For the lead, the descriptor of a socket that already listens."""
    lead_listens: bool = False
    """Whether the lead listened before this agent started, so that a refusal means it has ended."""
