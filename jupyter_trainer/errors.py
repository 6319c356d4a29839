"""The errors that this package raises. Each message names the cause and the next step."""

from collections.abc import Iterable


class TrainerError(RuntimeError):
    """Trouble of any kind other than an exception from the job's own code."""

    is_permanent = False
    """Whether trying again is of no use. A supervisor keeps trying after any other error of a backend."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback, whose frames would all be ours."""
        return [f"\x1b[31m{type(self).__name__}\x1b[0m: {self}"]


class OptionError(TrainerError, ValueError):
    """An option, argument or config file is wrong. Nothing was started."""

    is_permanent = True


class PermanentError(TrainerError):
    """Trouble that will not pass by itself, such as a right that is missing."""

    is_permanent = True


class JobNotFoundError(TrainerError, ValueError):
    """No stored job has that name."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest known word, with a leading space; or nothing."""
    from difflib import get_close_matches

    nearest = get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def root_cause(error: BaseException) -> str:
    """Describe an error without the layers that the HTTP libraries wrap it in."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return getattr(error, "strerror", None) or str(error)


def without_secrets(text: str, secrets: Iterable[str]) -> str:
    """A program's output, with each secret masked, also as it would be written in a URL."""
    from urllib.parse import quote

    spellings = {each for secret in secrets if secret for each in (secret, quote(secret), quote(secret, safe=""))}
    for spelling in sorted(spellings, key=len, reverse=True):
        text = text.replace(spelling, "********")
    return text


def last_line(log: str) -> str:
    """Where a process that has failed says why."""
    return log.strip().rpartition("\n")[2]
