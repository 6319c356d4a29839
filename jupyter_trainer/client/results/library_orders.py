"""Carries out what a job has asked of its notebook: each order once, however often the job is followed or pulled."""

import json
import logging

from ... import console
from ...jobs.folder import JobFolder
from ...runtime.folder.layout import write_atomically
from ...runtime.libraries import relay

_log = logging.getLogger(__name__)
_MARK = json.dumps({"kind": relay.KIND})[1:-1].encode()


class Orders:
    """One job's orders. A problem with them is told once."""

    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        self._bookmark = folder.orders_done
        self._is_stuck = False
        self._has_failed = False

    def carry_out(self) -> None:
        """Carry out the orders that have come since the last call."""
        if self._is_stuck or not self._folder.journal.exists():
            return
        start = int(self._bookmark.read_text()) if self._bookmark.exists() else 0
        done = offset = start
        with self._folder.journal.open("rb") as journal:
            journal.seek(start)
            for line in journal:
                is_order = _MARK in line[:40]
                if not line.endswith(b"\n") or (is_order and not self._try(line)):
                    break
                offset += len(line)
                done = offset if is_order else done
        if done > start:
            write_atomically(self._bookmark, str(offset).encode())

    def _try(self, line: bytes) -> bool:
        """Returns False if it is to be tried again by a later `pull`."""
        name = self._folder.name
        try:
            relay.carry_out(json.loads(line))
        except relay.NotNowError as error:
            self._is_stuck = True
            console.warn(f"What job {name} logged is waiting, as {error}, and then {console.command(f'pull {name}')}.")
        except Exception as error:
            _log.exception("An order of job %s failed.", name)
            if not self._has_failed:
                console.warn(f"Some of what job {name} logged could not be passed on: {type(error).__name__}: {error}.")
            self._has_failed = True
        return not self._is_stuck
