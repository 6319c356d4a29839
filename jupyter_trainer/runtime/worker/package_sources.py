"""All that decides what pip installs for a requirements text, besides the text."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import unquote, urlparse

_VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")
_OPTION = re.compile(r"(-[cef]|--constraint|--editable|--find-links)[=\s]*")
_NAMES_A_FILE = re.compile(r"(^|[\s=])\.|^(?![-/~])[^:#\n]*(/|\.whl$)", re.MULTILINE)
_BUILD_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_NOT_SOURCE = re.compile(r"\..*|build|dist|__pycache__|.*\.(egg-info|ipynb)")


def describe(requirements: str, folder: Path, env: Mapping[str, str]) -> list[object]:
    """pip's settings, the variables that the text names, and the state of the files that it names from `folder`."""
    facts: list[object] = [(name, env[name]) for name in sorted(env) if name.startswith("PIP_")]
    links = [f"-f {place}" for place in env.get("PIP_FIND_LINKS", "").split()]
    for line in [*requirements.splitlines(), *links]:
        expanded = _VARIABLE.sub(lambda found: env.get(found[1], found[0]), line)
        if "://" not in line:  # In a URL it is a login, and a new one gives the same packages.
            facts.append(expanded)
        option = _OPTION.match(expanded)
        if path := _path_in(expanded[option.end() :] if option else expanded, folder, is_path=bool(option)):
            is_editable = bool(option) and expanded.startswith(("-e", "--editable"))
            files = [path / name for name in _BUILD_FILES] if is_editable else _files_of(path)
            facts += [str(path), *(_state_of(file) for file in files)]
    return facts


def names_files(requirements: str) -> bool:
    """Tell whether a line has a relative path, which a job must then have before it installs."""
    return bool(_NAMES_A_FILE.search(requirements))


def _path_in(text: str, folder: Path, *, is_path: bool) -> Path | None:
    """The file or folder that a requirement names, if any. A bare name is a package's, as it is to pip."""
    place = re.sub(r"\[[\w\s,-]*\]$", "", re.split(r"\s+(?:;|--)|;\s", text)[0].strip().strip("'\""))
    if "file:" in place:
        place, is_path = unquote(urlparse(place[place.index("file:") :]).path), True
    is_path = is_path or "/" in place or place.startswith(".") or place.endswith((".whl", ".zip", ".tar.gz"))
    path = Path(os.path.abspath(folder / os.path.expanduser(place)))
    return path if is_path and "://" not in place and os.path.exists(path) else None


def _files_of(path: Path) -> Iterator[Path]:
    """Yield a file itself, a project's files without what building it leaves, or the packages in another folder."""
    if not path.is_dir():
        yield path
    elif not any((path / name).exists() for name in _BUILD_FILES):
        yield from sorted(each for each in path.iterdir() if each.name.endswith((".whl", ".zip", ".tar.gz")))
    else:
        for folder, inner, names in os.walk(path):
            inner[:] = [] if "pyvenv.cfg" in names else sorted(n for n in inner if not _NOT_SOURCE.fullmatch(n))
            yield from (Path(folder, name) for name in sorted(names) if not _NOT_SOURCE.fullmatch(name))


def _state_of(file: Path) -> tuple[str, int, int] | None:
    try:
        facts = file.stat()
    except OSError:
        return None
    return str(file), facts.st_size, facts.st_mtime_ns
