"""Reads the values of `--sbatch`, and writes options as `#SBATCH` lines."""

import re
import shlex
from collections.abc import Iterable

from ...errors import OptionError

_OPTION = re.compile(
    r"""
    (?P<name> --[\w-]+ | -[A-Za-z] )
    (?: = | \s+(?![-\s]) | )
    (?: "(?P<double>[^"]*)" | '(?P<single>[^']*)' | (?P<plain>.*?) )
    (?: \s+(?=--?[A-Za-z]) | $ )
    """,
    re.VERBOSE,
)


def words(given: Iterable[str]) -> list[str]:
    """Return one argument of `sbatch` for each option. A value goes up to the next option, unless it is in quotes."""
    found: list[str] = []
    for text in map(str.strip, given):
        if not _OPTION.match(text):
            if not (found and re.fullmatch(r"--[\w-]+|-\w", found[-1])):
                raise OptionError(f"--sbatch {text!r} is no option of sbatch. Write it as in --sbatch --time=1:00:00.")
            found.append(_word(found.pop(), text))  # The value of the option before.
            continue
        for option in _OPTION.finditer(text):
            value = option["double"] or option["single"] or option["plain"] or ""
            is_emptied = not value and option[0].startswith(f"{option['name']}=")
            found.append(f"{option['name']}=" if is_emptied else _word(option["name"], value.strip()))
    return found


def _word(name: str, value: str) -> str:
    value = value.replace("\\#", "#")  # As one would write it in a batch script.
    return f"{name}={value}" if value and name.startswith("--") else name + value


def line(word: str) -> str:
    """Write one such argument as a line of a batch script. Slurm reads quotes as a shell does, but for backslashes."""
    name, equals, value = word.replace("\\", "\\\\").partition("=")
    return f"#SBATCH {shlex.quote(name)}{equals}{shlex.quote(value) if value else ''}\n"
