"""The one ordered record of a job, as lines of JSON. A record's number is its offset in the file.

Each record has a `kind` and a `time`, and a `rank` if one caused it:

- `output`: `text` on the `stream` "stdout" or "stderr"; with `bar`, a progress bar that a notebook draws as a widget
- `widget`: the `action` "open", "update", "custom" or "close" on the widget `id`, with its `state` and binary `buffers`
- `display`: a MIME bundle's `data` and `metadata`, with `display_id`, `update` and `trailing`
- `clear`: `clear_output(wait)`
- `metrics`: `step` and `values`, which with `is_automatic` are a library's
- `usage`: the `cpu`, `memory` and `gpus` of a `node`, as `usage.Meter` gives them
- `traceback`: the `text` of a rank's exception
- `setup`: `text` from installing packages on a `node`
- `note`: `text` for the user from the runtime, which may have `is_warning`
- `unreturned`: the `names` of files that a `node` has written and that stay behind, and the `reason`
- `relay`: an `order` that the notebook is to carry out for a `library`
- `notebook`: a part of a notebook that runs as the job, as `notebooks.py` says
- `event`: a change of state, with `status` and `text`
"""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..protocol.wire import Message

_MOST_WAITING_BYTES = 64 << 20
_METRICS_MARK = json.dumps({"kind": "metrics"})[1:-1].encode()


def take_metrics(line: bytes, last: dict[str, Any]) -> None:
    """If the line has metrics, note each one's rank and value in `last`. A lower rank's value stays."""
    if _METRICS_MARK in line[:24]:
        with suppress(ValueError):  # Its writer was killed in mid-record.
            record = json.loads(line)
            for name, value in record["values"].items():
                if name not in last or record["rank"] <= last[name][0]:
                    last[name] = (record["rank"], value)


class Journal:
    """Appends records, from any thread. While the disk is full they wait in memory, and the job goes on."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("ab", buffering=0)
        self._lock = threading.Lock()
        self._waiting = bytearray()
        self._has_gap = False
        with path.open("rb") as before:
            before.seek(max(0, self._file.tell() - 1))
            if before.read() not in (b"", b"\n"):
                self._file.write(b"\n")  # An earlier writer was killed in mid-record.

    def __enter__(self) -> "Journal":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Later records are dropped."""
        with self._lock:
            self._file.close()

    def append(self, record: Message) -> None:
        line = json.dumps({**record, "time": round(time.time(), 3)}).encode() + b"\n"
        with self._lock:
            if len(self._waiting) < _MOST_WAITING_BYTES:
                self._waiting += line
            else:
                self._has_gap = True
        self.flush()

    def flush(self) -> bool:
        """Returns whether every record so far is in the file."""
        with self._lock, suppress(OSError):  # The disk is full, and the records wait.
            while self._waiting and not self._file.closed:
                del self._waiting[: self._file.write(self._waiting)]
        return not (self._waiting or self._has_gap)


class JournalReader:
    """Gives each record once, while the journal grows."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def skip_to(self, offset: int) -> bool:
        """Have the next `read` begin there, and return whether that passes anything over."""
        is_ahead, self._offset = offset > self._offset, max(offset, self._offset)
        return is_ahead

    def read(self) -> Iterator[Message]:
        """The records since the last call. One that is still being written waits for the next."""
        try:
            file = self._path.open("rb")
        except FileNotFoundError:
            return
        with file:
            end = file.seek(0, 2)
            file.seek(self._offset)
            while self._offset < end and (line := file.readline()).endswith(b"\n"):
                self._offset += len(line)
                try:
                    record = json.loads(line)
                except ValueError:
                    continue
                yield record
