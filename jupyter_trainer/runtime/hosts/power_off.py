"""`--power-off`: a small process that outlives the notebook, and runs that command once the host has been idle.

Its folder has the `order.json` that it follows, the `lock` that it holds, and the last `failure` of the command. It
holds `turn` from its decision until the host is off, so that no job starts in between. `expected` exists from an order
until the job or transfer for which it was given has begun.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...errors import PermanentError, last_line
from ..folder.layout import write_atomically
from ..processes import python_command
from ..system import detach, hold_lock, is_locked
from . import activity, folders, machine, workers

_LOOK_S, _EXPECTING_S = 2, 60
_COMMAND_S, _GOING_OFF_S = 300, 90
"""The second covers `shutdown`, which by default waits for a minute."""


def _folder() -> Path:
    return folders.BASE / folders.POWER / machine.identity()


def arm(runtime: bytes, command: str, after_s: float, key: str) -> dict[str, Any]:
    """Have `command` run once the host has been idle for that long from now on, in place of any earlier one.

    Returns whether the host `is_going_off`, and the command's last `failure`.
    """
    if not Path("/proc/self/stat").exists():
        raise PermanentError("--power-off needs Linux's /proc, to tell whether the host is in use. Drop it.")
    folder = _folder()
    folders.check()
    with folders.changing():
        folder.mkdir(parents=True, exist_ok=True)
        if is_locked(folder / "turn"):
            return {"is_going_off": True, "failure": ""}
        with hold_lock(folder / "turn"):
            order = {"command": command, "after_s": after_s, "given_at": time.time()}
            write_atomically(folder / "order.json", json.dumps(order).encode())
            (folder / "expected").touch()
            failure = workers.text_of(folder / "failure")
            (folder / "failure").unlink(missing_ok=True)
        if not is_locked(folder / "lock"):
            folders.unpack(runtime, key)
            program = python_command(sys.executable, str(folders.BASE / "runtimes" / key), "power off")
            with hold_lock(folder / "lock") as lock, (folder / "log").open("wb") as log:
                detach([*program, str(folder)], dict(os.environ), "/", log, lock)
    return {"is_going_off": False, "failure": failure}


def note_begun() -> None:
    """Start the idle time anew, as a job or a transfer may be over between two looks."""
    (_folder() / "expected").unlink(missing_ok=True)


def main() -> None:
    folder = Path(sys.argv[1])
    order, used_at = _order_in(folder), time.monotonic()
    with suppress(FileNotFoundError):  # Its folder has been removed, which calls it off.
        while True:
            time.sleep(min(_LOOK_S, order["after_s"] / 4))
            if (latest := _order_in(folder)) != order or activity.is_in_use():
                order, used_at = latest, time.monotonic()
            elif time.monotonic() - used_at >= max(order["after_s"], _EXPECTING_S if order["is_expecting"] else 0):
                with hold_lock(folder / "turn"):
                    if _order_in(folder) == order:
                        _power_off(order["command"], folder)
                used_at = time.monotonic()


def _order_in(folder: Path) -> dict[str, Any]:
    return {**json.loads((folder / "order.json").read_bytes()), "is_expecting": (folder / "expected").exists()}


def _power_off(command: str, folder: Path) -> None:
    os.sync()  # A cloud's command may cut the power, and results must be on the disk by then.
    try:
        done = subprocess.run(
            ["sh", "-lc", command],
            cwd=os.path.expanduser("~"),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_COMMAND_S,
        )
        failure = done.returncode and (last_line(done.stderr or done.stdout) or f"exit code {done.returncode}")
    except (OSError, subprocess.TimeoutExpired) as error:
        failure = str(error)
    if failure:
        with suppress(OSError):  # The disk is full.
            (folder / "failure").write_text(failure)
    else:
        time.sleep(_GOING_OFF_S)
