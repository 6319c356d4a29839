"""Keeps what `torch.compile` has made in the latest jobs of a notebook's folder, for the next ones."""

import os
from contextlib import suppress
from pathlib import Path

from ...jobs import home
from ...runtime.folder.layout import write_atomically
from ...runtime.variables.store import digest

_MOST_KEPT = 4


def _folder() -> Path:
    return home.home() / "compiled" / digest(os.fsencode(os.getcwd()))[:16]


def _latest_first() -> list[Path]:
    return sorted(_folder().glob("*.bin"), key=lambda path: path.stat().st_mtime_ns, reverse=True)


def keep(artifacts: bytes) -> None:
    with suppress(OSError):  # Without it, the next job only takes longer.
        home.private_folder("compiled")
        _folder().mkdir(exist_ok=True)
        write_atomically(_folder() / f"{digest(artifacts)}.bin", artifacts)
        for path in _latest_first()[_MOST_KEPT:]:
            path.unlink()


def kept() -> list[bytes]:
    with suppress(FileNotFoundError):  # Another kernel has just replaced one.
        return [path.read_bytes() for path in _latest_first()]
    return []
