"""Lets a remote job use the paths of a notebook on Windows, such as `data\\cat\\1.png` from a column of file names.

A text keeps its spelling, as it may be a key or be printed. It is read as on Windows where it is used: by the
functions for files that `project_files.py` wraps, by `os.path`, and by `pathlib`.
"""

import io
import ntpath
import os
import pathlib
import posixpath
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from . import file_questions
from .wrapping import Around, Call, wrap

notebook: tuple[str, str] | None = None
"""The project's folder there, and the encoding in which that machine opens a text file."""
_list_disk = os.listdir
"""Under this name, it is not wrapped."""
_TAKING_APART = ("split", "basename", "dirname")
_WITH_TWO_PATHS = ("rename", "replace", "link", "symlink")


def watch(root: str, encoding: str) -> None:
    global notebook
    if not notebook:
        wrap(posixpath, {name: partial(_take_apart, getattr(ntpath, name)) for name in _TAKING_APART})
        wrap(posixpath, dict.fromkeys(("abspath", "realpath", "isabs", "normpath"), partial(_run_here, Call.run, 1)))
        wrap(posixpath, {"relpath": partial(_run_here, Call.run, 2)})
        wrap(io, {"text_encoding": _mark_default})
        # Up to Python 3.11, pathlib has separators of its own.
        vars(getattr(pathlib.PurePosixPath, "_flavour", posixpath))["altsep"] = "\\"
    notebook = (root.replace("\\", "/").rstrip("/") + "/", encoding)


def over(arounds: dict[str, Around]) -> dict[str, Around]:
    """Have those wrappers take such paths too, if the notebook is on Windows."""
    if not notebook:
        return arounds
    return {name: partial(_find, around, 1 + (name in _WITH_TWO_PATHS)) for name, around in arounds.items()}


def with_encoding(call: Call) -> Call:
    """Have `open` read and write the project's texts as the plain cell would."""
    if not (notebook and isinstance(call.path, str | os.PathLike) and _is_in_root(os.fsdecode(call.path))):
        return call
    encoding = call.argument(3, "encoding")
    is_default = encoding in (None, "locale") or isinstance(encoding, _DefaultEncoding)
    is_text = "b" not in str(call.argument(1, "mode"))
    return call.with_argument(3, "encoding", notebook[1]) if is_text and is_default else call


class _DefaultEncoding(str):
    """The encoding that `Path.read_text()` and the like pass to `open` when they are given none."""


def _mark_default(call: Call) -> Any:
    return _DefaultEncoding(call.run()) if call.argument(0) is None else call.run()


def _take_apart(as_on_windows: Callable[[Any], Any], call: Call) -> Any:
    path = call.argument(0, "p")
    return as_on_windows(path) if isinstance(path, str) and "\\" in path else call.run()


def _run_here(around: Around, paths: int, call: Call) -> Any:
    return around(call.with_paths(_here, paths))


def _find(around: Around, paths: int, call: Call) -> Any:
    call = call.with_paths(_here, paths)
    try:
        return around(call)
    except FileNotFoundError:
        if (other := call.with_paths(_in_any_case, 1)).path == call.path:
            raise
    return around(other)


def _here(text: str) -> str:
    """The root may stand anywhere in it, as Linux takes `C:` for a relative name, and joins that to a folder."""
    assert notebook
    slashed = text.replace("\\", "/")
    start = f"{slashed}/".lower().rfind(notebook[0].lower())
    return slashed if start < 0 else (file_questions.root + slashed[start + len(notebook[0]) :]).removesuffix("/")


def _is_in_root(text: str) -> bool:
    return f"{os.path.abspath(text)}/".startswith(file_questions.root)


def _in_any_case(text: str) -> str:
    """Spell each name on the way as the project has it."""
    if not _is_in_root(text):
        return text
    wanted, found = os.path.abspath(text), file_questions.root
    for name in wanted[len(found) :].split("/"):
        names = [*(file_questions.ask_about("list", found, None, True).get("entries") or ())]
        with suppress(OSError):  # There is no such folder in any case.
            names += _list_disk(found)
        alike = (each for each in names if each.lower() == name.lower())
        found = os.path.join(found, name if name in names else next(alike, name))
    return text if found == wanted else found
