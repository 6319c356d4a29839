"""The one policy for `--retries`. The lead, the supervisor and a cluster's own controller all go by it.

The general way to retry is to remove all instances and start new ones. Containers replace only the dead ones, and a
Kubernetes Job's controller does that by itself. The lead counts the attempts, as one loss may cost several pods and no
notebook may be there; the supervisor counts only those of a lead that has lost its folder.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class RetryPolicy:
    """Only the loss of an instance is retried. It costs a retry if the job's code had begun to run."""

    retries: int
    nodes: int

    def allows(self, attempt: int, *, has_started: bool = True) -> bool:
        """Whether the job goes on after a loss in that attempt, which counts from 0."""
        return attempt < self.retries if has_started else self.retries > 0

    @property
    def most_replacements(self) -> int:
        """How often instances may be made anew, which ends a loop of failed starts. An attempt may lose all."""
        return (self.retries + 1) * self.nodes if self.retries else 0

    def announce(self, node: int, attempt: int) -> str:
        """Word the note that begins that attempt."""
        return f"Node {node} was lost, so the job starts again: retry {attempt} of {self.retries}."

    def explain(self, failure: str, attempt: int) -> str:
        """Word the reason why a loss in that attempt has ended the job."""
        if self.retries and attempt >= self.retries:
            return f"{failure} It has used up its --retries {self.retries}."
        return failure
