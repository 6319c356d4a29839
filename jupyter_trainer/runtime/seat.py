"""The place of one agent in its job."""

from dataclasses import dataclass


@dataclass
class Seat:
    """What a backend tells one agent, as JSON in its only argument."""

    folder: str
    node: int
    """-1 stands for the index that Kubernetes gives the pod."""
    lead_host: str
    lead_port: int
    environments: str
    boot: str | None = None
    """For a remote agent, the folder of the files that came with its instance."""
    storage: str | None = None
    """A folder that outlives the instance, which the lead uses in place of `folder`."""
    revisit: bool = False
    """Whether the agent is only to hand over what is in `storage`."""
    listener: int | None = None
    """For the lead, the descriptor of a socket that already listens."""
    lead_listens: bool = False
    """Whether the lead listened before this agent started, so that a refusal means it has ended."""
