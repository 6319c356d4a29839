"""Reads one option's value, from text or from TOML. Each reader raises `ValueError` with what it expects."""

import keyword
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from ..errors import did_you_mean

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_NUMBER = r"\d{1,15}(?:\.\d+)?"
_DURATION_PART = rf"({_NUMBER})(ms|[dhms])"
_VARIABLE = r"[A-Za-z_][A-Za-z0-9_]*"
LONGEST_NAME = 49


class SpeltNumber(float):
    """A number from a config file, which remembers how it was written there."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


def text(value: Any) -> str:
    if isinstance(value, SpeltNumber) and value.spelling != str(value):
        raise ValueError(f'was read as a number, and needs text. Write it in quotes: "{value.spelling}"')
    if isinstance(value, bool) or not isinstance(value, (str, int, float)) or not str(value).strip():
        raise ValueError("needs some text")
    if "\0" in str(value):
        raise ValueError("cannot hold a NUL character")
    return str(value)


def path(value: Any) -> str:
    """Text that a config file gives relative to itself."""
    return text(value)


def secret_url(value: Any) -> str:
    with suppress(ValueError):  # Its message may quote the URL.
        parts = urlsplit(url := text(value).strip())
        is_plain = re.fullmatch("[!-~]+", url) and "@" not in parts.netloc and parts.port != 0
        if is_plain and parts.scheme in ("http", "https") and (parts.hostname or "").encode("idna"):
            return url
    raise ValueError("needs a URL that begins with https:// or http://, in ASCII, without spaces or a login")


def switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("needs true or false, without quotes")
    return value


def at_least(least: int) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        if not re.fullmatch(r"[0-9]{1,9}", str(value).strip()) or int(value) < least:
            raise ValueError(f"needs a whole number of at least {least}")
        return int(value)

    return read


def one_of(*choices: str) -> Callable[[Any], str]:
    def read(value: Any) -> str:
        if value not in choices:
            raise ValueError(f"needs one of {', '.join(choices)}.{did_you_mean(str(value), choices)}".rstrip("."))
        return str(value)

    return read


def backend(value: Any) -> str:
    name = text(value).lower()
    return "kubernetes" if name == "k8s" else name


def processes(value: Any) -> int | str:
    try:
        return "gpu" if value == "gpu" else at_least(1)(value)
    except ValueError:
        raise ValueError('needs a whole number of at least 1, or "gpu"') from None


def duration(value: Any) -> float:
    """Seconds."""
    spelt = str(value).replace(" ", "").lower()
    if re.fullmatch(_NUMBER, spelt):
        return float(spelt)
    if not re.fullmatch(f"(?:{_DURATION_PART})+", spelt):
        raise ValueError("needs a duration such as 90, 30s, 10m or 2h30m")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_DURATION_PART, spelt))


def time_limit(value: Any) -> float:
    if not (seconds := duration(value)):
        raise ValueError("needs a duration above zero")
    return seconds


def size(value: Any) -> int:
    """Bytes. `G` and `GB` count in thousands and `Gi` in 1024s, as in Kubernetes."""
    match = re.fullmatch(rf"({_NUMBER}) ?(?:([kmgt])(i?))?b?", str(value).lower())
    if not match or not float(match[1]):
        raise ValueError("needs a size such as 512Mi, 4Gi, 4G or 4GB")
    power = "kmgt".index(match[2]) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def cores(value: Any) -> float:
    match = re.fullmatch(rf"({_NUMBER})(m?)", str(value))
    if not match or not float(match[1]):
        raise ValueError("needs a number of cores such as 2, 0.5 or 500m")
    return float(match[1]) / (1000 if match[2] else 1)


def as_job_name(words: str) -> str:
    """The nearest valid job name."""
    return re.sub(r"^[^a-z]+", "", re.sub(r"[^a-z0-9]+", "-", words.lower()))[:LONGEST_NAME].rstrip("-")


def job_name(value: Any) -> str:
    """A name that is also valid for a container and in Kubernetes."""
    name = text(value)
    if not re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", name) or len(name) > LONGEST_NAME:
        example = as_job_name(name) or "my-job"
        raise ValueError(
            f"needs a letter and then up to {LONGEST_NAME - 1} lower-case letters, digits and dashes, such as {example}"
        )
    return name


def session_name(value: Any) -> str:
    if not re.fullmatch(rf"[A-Za-z0-9][-\w.]{{0,{LONGEST_NAME - 1}}}", name := text(value), re.ASCII):
        raise ValueError(f"needs up to {LONGEST_NAME} letters, digits, dashes, dots and underscores, such as llm")
    return name


def variable(value: Any) -> str:
    if not isinstance(value, str) or not value.isidentifier() or keyword.iskeyword(value):
        raise ValueError("needs the name of a Python variable")
    return value


def variables(value: Any) -> list[str]:
    return [variable(name.strip()) for name in text(value).strip(", ").split(",")]


def pair(value: Any) -> dict[str, str]:
    key, equals, rest = text(value).partition("=")
    if not key or not equals:
        raise ValueError("needs KEY=VALUE")
    return {key: rest}


def env_name(value: Any) -> str:
    if not re.fullmatch(_VARIABLE, text(value)):
        raise ValueError("needs only the name of an environment variable")
    return str(value)


def env_pair(value: Any) -> dict[str, str]:
    if not re.match(f"{_VARIABLE}=", text(value)):
        raise ValueError("needs NAME=VALUE, with a name of letters, digits and underscores")
    return pair(value)


def package(value: Any) -> str:
    from packaging.requirements import InvalidRequirement, Requirement

    spec = text(value).strip()
    try:
        Requirement(spec)
    except InvalidRequirement:
        is_location = re.match(r"[\w+]+://|[./~]|\S+\.(whl|tar\.gz)$", spec)
        if not is_location or "\n" in spec or "\r" in spec:
            raise ValueError("needs one requirement such as tqdm or numpy==2.1; repeat the option for more") from None
    return spec


def mount(value: Any) -> str:
    if not re.fullmatch(r".+:/[^:]*(:r[ow])?", text(value)):
        raise ValueError("needs SOURCE:PATH or SOURCE:PATH:ro, with an absolute PATH")
    return str(value)
