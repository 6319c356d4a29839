"""Going on when the disk is full, removing folders whole, and staying inside them."""

import errno
import json
import os
import re
import shutil
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from ..system import patiently
from .layout import save, write_atomically
from .state import State

_LOOK_S = 1


def is_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def is_inside(path: Path, folder: Path) -> bool:
    """Whether it is there once all links are followed."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def is_removed(name: str) -> bool:
    """Whether it is the name under which NFS or FUSE keeps a removed file, until the last process has closed it."""
    return bool(re.fullmatch(r"\.(nfs|fuse_hidden)[0-9a-fA-F]{4,}", name))


def remove_tree(folder: Path) -> None:
    """Remove a folder if it is there, with the folders in it that a job has made read-only.

    On NFS, the folders around a file that is still open, such as a lock, stay behind without an error.
    """
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        folder.chmod(0o700)
        for parent, inner, _ in os.walk(folder):
            for path in (Path(parent, name) for name in inner):
                if not path.is_symlink():
                    path.chmod(0o700)
        try:
            patiently(shutil.rmtree, folder)
        except OSError as error:
            shutil.rmtree(folder, ignore_errors=True)
            names = (name for _, _, names in os.walk(folder) for name in names)
            if error.errno not in (errno.EBUSY, errno.ENOTEMPTY) or not all(map(is_removed, names)):
                raise


def remove_file(path: Path) -> None:
    """Remove a file that others read, if it is there."""
    patiently(path.unlink, missing_ok=True)


def save_state(path: Path, state: State) -> None:
    """Write the state. With no room for a new file, overwrite the old one with what fits in its first block."""
    try:
        save(path, state)
    except OSError as error:
        if not is_full(error) or not path.exists():
            raise
        brief = replace(state, reason=state.reason[:500], error=None, nodes={}, debuggers={})
        with path.open("r+b", buffering=0) as file:
            file.write(json.dumps(asdict(brief)).encode().ljust(os.fstat(file.fileno()).st_size))


def patient_writer(wait_s: float, tell: Callable[[bool], None]) -> Callable[[Path, bytes | memoryview], None]:
    """Make a `write_atomically` that waits for room, for `wait_s` in all. `tell` hears whether it is waiting."""
    deadline = time.monotonic() + wait_s

    def write(path: Path, data: bytes | memoryview) -> None:
        has_waited = False
        while True:
            try:
                path.parent.mkdir(exist_ok=True)
                write_atomically(path, data)
                break
            except OSError as error:
                if not is_full(error) or time.monotonic() >= deadline:
                    raise
            tell(has_waited := True)
            time.sleep(_LOOK_S)
        if has_waited:
            tell(False)

    return write
