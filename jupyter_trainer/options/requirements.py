"""Gathers `--packages` and `-r` into one requirements text."""

import re
from pathlib import Path

from ..errors import OptionError
from .spec import JobSpec
from .textfile import read_text

_INCLUDE = re.compile(r"(-r|--requirement|-c|--constraint|-f|--find-links)[=\s]*(\S.*)")


def requirements_text(spec: JobSpec) -> str:
    lines = _lines(Path(spec.requirements).expanduser().resolve(), ()) if spec.requirements else []
    return "".join(line + "\n" for line in [*lines, *spec.packages])


def _lines(path: Path, including: tuple[Path, ...]) -> list[str]:
    if path in including:
        raise OptionError(f"{path} includes itself through -r. Remove that line.")
    lines = []
    for raw in read_text(path).replace("\\\n", " ").splitlines():
        line = re.sub(r"(^|\s)#.*", "", raw).strip()
        include = _INCLUDE.fullmatch(line)
        if include and "://" not in include[2]:
            other = (path.parent / include[2].strip("'\"")).resolve()
            is_list = include[1] in ("-r", "--requirement")
            lines += _lines(other, (*including, path)) if is_list else [f"{include[1]} {other.as_uri()}"]
        elif line:
            lines.append(line)
    return lines
