"""Turns the output of a failed `ssh` into an error that names the next step."""

from __future__ import annotations

import re
import shlex
import subprocess
from typing import TYPE_CHECKING

from ...errors import PermanentError, TrainerError, last_line

if TYPE_CHECKING:
    from .link import Host


class NoAnswerError(TrainerError):
    """Nothing answers under the host's name, so it may be off."""


class NoPythonError(PermanentError):
    """The host has no Python that is new enough."""


def explain(host: Host, said: str, printed: str) -> TrainerError:
    """`said` is its standard error, and `printed` its standard output."""
    by_hand = shlex.join(word for word in host.ssh() if word != "--")
    if "doesn't support PTY" in said + printed:
        return PermanentError(
            f"{host.name} gives only terminals and runs no commands, as RunPod's ssh.runpod.io does. Name the "
            'machine\'s own address and port in your SSH config; RunPod lists them as "SSH over exposed TCP".'
        )
    if "IDENTIFICATION HAS CHANGED" in said:
        return PermanentError(
            f"The host key of {host.name} has changed. If that is to be expected, as for a box that was rented anew, "
            f"`{by_hand}` in a terminal says how to remove the old one."
        )
    if "Host key verification failed" in said:
        return PermanentError(
            f"The host key of {host.name} is not known here. Run `{by_hand}` once in a terminal, and check it there."
        )
    if denied := re.search(r"Permission denied \((.*)\)", said):
        if re.search("password|keyboard-interactive", denied[1]):
            return PermanentError(f"{host.name} asks for a password or a second factor. {_how_to_share(host, by_hand)}")
        return PermanentError(f"{host.name} takes none of your keys. Mend `{by_hand}` in a terminal, as with ssh-add.")
    if re.search(r"is Python \d|python\S*: (command )?not found|python\S*: No such file|exec: .*not found", said):
        return NoPythonError(
            f"A job needs Python 3.10 or later on {host.title}, but: {last_line(said)}. "
            "Name one with --python, or load one with --setup."
        )
    cause = last_line(said).removeprefix("ssh: ").rstrip(".") or "it does not answer"
    text = f"{host.title} cannot be reached: {cause}. Check that `{by_hand}` works in a terminal."
    if re.search(r"Can't open user config|Bad configuration", said):
        return PermanentError(text)
    error = NoAnswerError(text)
    error.is_permanent = "Name or service not known" in said
    return error


def _how_to_share(host: Host, by_hand: str) -> str:
    settings = subprocess.run(host.ssh("-G"), capture_output=True, text=True, stdin=subprocess.DEVNULL).stdout
    opening = (
        f"`{by_hand.replace('ssh', 'ssh -fNM', 1)}` in a terminal, and answer there; jobs then use that connection."
    )
    if re.search(r"^controlpath (?!none)", settings, re.MULTILINE):
        return f"Run {opening}"
    return f"Add `ControlPath ~/.ssh/%C` for it to {host.config or '~/.ssh/config'}. Then run {opening}"
