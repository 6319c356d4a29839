"""Gathers `--packages` and `-r` into one requirements text that needs no other file."""

import re
from pathlib import Path

from ..errors import OptionError
from .spec import JobSpec
from .textfile import read_text

_INCLUDE = re.compile(r"(-r|--requirement|-c|--constraint)[=\s]*(\S.*)")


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
            is_constraint = include[1] in ("-c", "--constraint")
            lines += [f"-c {other.as_uri()}"] if is_constraint else _lines(other, (*including, path))
        elif line:
            lines.append(line)
    return lines
