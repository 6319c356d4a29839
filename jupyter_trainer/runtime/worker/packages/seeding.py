"""Begins a new environment with the packages of an earlier one, so that adding a package installs only that.

Their files are hard links, which is safe since installers replace a file and never write into it.
"""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_CONTENTS = "contents"


class Contents(NamedTuple):
    base: str
    """Stands for the Python and for pip's settings."""
    parts: list[str]
    """One for each requirement, and each of the notebook's distributions."""


def note(environment: Path, contents: Contents) -> None:
    (environment / _CONTENTS).write_text("\n".join([contents.base, *contents.parts]))


def from_earlier(environment: Path, contents: Contents, would_do: Callable[[Path], bool]) -> None:
    """Fill an empty environment from the largest finished one that has nothing which it should not have."""
    found = {}
    for ready in environment.parent.glob("*/ready"):
        with suppress(OSError):  # It has just been removed, or an earlier release has made it.
            base, *parts = ready.with_name(_CONTENTS).read_text().splitlines()
            if base == contents.base and set(parts) <= set(contents.parts) and would_do(ready.parent):
                found[ready.parent] = len(parts)
    if earlier := max(found, key=found.__getitem__, default=None):
        earlier.touch()  # For `clean`, which goes by the last use.
        for part in (each for each in earlier.iterdir() if each.is_dir() and not each.is_symlink()):
            if part.name != "bin":
                shutil.copytree(part, environment / part.name, copy_function=_link, dirs_exist_ok=True)
        for script in (earlier / "bin").iterdir():
            if not os.path.lexists(copy := environment / "bin" / script.name) and script.is_file():
                shutil.copy2(script, copy)
                point_script_at(copy, environment)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except FileExistsError:  # Every environment begins with it.
        pass
    except OSError:
        shutil.copy2(source, target)


def point_script_at(script: Path, environment: Path) -> None:
    """Have a Python script that was installed in another environment use this one."""
    with script.open("rb") as file:
        lines = (head + file.read()).split(b"\n") if (head := file.read(2)) == b"#!" else []
    # Where the path is long or has a space, installers write two more lines, for a shell.
    count = 3 if lines[1:] and lines[1].startswith(b"'''exec'") else 1
    if b"python" in b"".join(lines[:count]):
        python = os.fsencode(environment / "bin/python")
        script.write_bytes(
            b"\n".join([b"#!/bin/sh", b'\'\'\'exec\' "%s" "$0" "$@"' % python, b"' '''", *lines[count:]])
        )
