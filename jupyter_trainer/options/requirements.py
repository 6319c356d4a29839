"""Gathers `--packages` and `-r` into one requirements text, which means to pip what the files would."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..errors import OptionError
from . import lock_files
from .spec import JobSpec
from .textfile import read_text

_INCLUDE = re.compile(r"(-r|--requirement|-c|--constraint|-f|--find-links)[=\s]*(\S.*)")
_COMMENT = re.compile(r"(^|\s+)#.*")
_VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")


def requirements_text(spec: JobSpec) -> str:
    lines = []
    if spec.requirements:
        lines = _lines(Path(spec.requirements).expanduser().resolve(), (), {**os.environ, **spec.env})
    return "".join(line + "\n" for line in [*lines, *spec.packages])


def _lines(path: Path, including: tuple[Path, ...], env: Mapping[str, str]) -> list[str]:
    """Read a requirements file with those that it includes, and make its paths independent of where it lies."""
    if path in including:
        raise OptionError(f"{path} includes itself through -r. Remove that line.")
    if lock_files.is_lock(path):
        return lock_files.lines_of(path)
    lines = []
    for line in _logical_lines(read_text(path)):
        include = _INCLUDE.fullmatch(line)
        if not include or "://" in (place := _expand(include[2].strip("'\""), env)):
            lines.append(line)
        elif include[1] in ("-r", "--requirement"):
            lines += _lines((path.parent / place).resolve(), (*including, path), env)
        elif include[1] in ("-c", "--constraint") or _is_beside(path, place):
            lines.append(f"{include[1]} {(path.parent / place).resolve().as_uri()}")
        else:  # pip takes such a folder from the job's own home, variables or working folder.
            lines.append(line)
    return lines


def _is_beside(file: Path, place: str) -> bool:
    return not os.path.isabs(place) and (file.parent / place).exists()


def _logical_lines(text: str) -> Iterator[str]:
    """Join the lines that end in a backslash, unless they are only a comment."""
    begun = ""
    for line in [*text.splitlines(), ""]:
        is_comment = bool(_COMMENT.match(line))
        if line.endswith("\\") and not is_comment:
            begun += line.strip("\\")
            continue
        if whole := _COMMENT.sub("", begun if is_comment else begun + line).strip():
            yield whole
        begun = ""


def _expand(text: str, env: Mapping[str, str]) -> str:
    return _VARIABLE.sub(lambda found: env.get(found[1]) or found[0], text)
