"""Turns the output of a failed `ssh` into an error that names the next step."""

import re
import shlex

from ...errors import PermanentError, TrainerError, last_line
from .host import Host


class NoAnswerError(TrainerError):
    """Nothing answers under the host's name, so it may be off."""


class NoPythonError(PermanentError):
    """The host has no Python that is new enough."""


class LoginNeededError(PermanentError):
    """The host has refused a login without questions. One with a password or a passphrase may work."""


def _by_hand(host: Host) -> str:
    return shlex.join(word for word in host.ssh() if word != "--")


def nobody_to_ask(host: Host) -> LoginNeededError:
    return LoginNeededError(
        f"{host.name} needs a password or a second factor, and only a running cell or a terminal can ask for that. "
        "`%train attach` in a notebook, or `jupyter trainer attach` in a terminal, logs in again. "
        "A run that nobody attends needs a key or a shared connection (ControlMaster)."
    )


def no_key(host: Host) -> LoginNeededError:
    return LoginNeededError(
        f"{host.name} takes none of your keys. Mend `{_by_hand(host)}` in a terminal, as with ssh-add."
    )


def cannot_ask(host: Host, why: str) -> PermanentError:
    return PermanentError(
        f"{host.name} does not let you in without a question, which cannot be asked here: {why}. "
        f"Mend that, or have `{_by_hand(host)}` work without one, with ssh-add or a shared connection (ControlMaster)."
    )


def unknown_key(host: Host) -> PermanentError:
    return PermanentError(
        f"The host key of {host.name} is not known here. Run `{_by_hand(host)}` once in a terminal, and check it there."
    )


def explain_after_answers(host: Host, said: str) -> TrainerError:
    """Explain a login that has failed although the user has answered its prompts."""
    if re.search(r"Permission denied \(|Too many authentication failures", said):
        return PermanentError(
            f"{host.name} has not accepted your answers. Run it again to try once more; "
            "a site may lock your account after several failures."
        )
    if re.search("IDENTIFICATION HAS CHANGED|Host key verification failed|open failed", said):
        return explain(host, said, "")  # It was a jump host that asked.
    return PermanentError(
        f"The login to {host.name} has ended: {last_line(said).rstrip('.') or 'it does not answer'}. "
        "A host waits only so long for an answer, often two minutes. Run it again."
    )


def explain(host: Host, said: str, printed: str) -> TrainerError:
    """`said` is its standard error, and `printed` its standard output."""
    by_hand = _by_hand(host)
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
        return unknown_key(host)
    if denied := re.search(r"Permission denied \((.*)\)", said):
        return nobody_to_ask(host) if re.search("password|keyboard-interactive", denied[1]) else no_key(host)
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
