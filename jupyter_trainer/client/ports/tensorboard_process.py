"""The process that runs TensorBoard for the job folders in its arguments. It prints its port, and nothing else."""

import os
import signal
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ...runtime import system
from ...runtime.folder.journal import JournalReader
from ...runtime.folder.layout import Layout

_RELOAD_S, _FIRST_LOAD_S = 2, 15


class _Reported:
    """Writes a job's `this_job.report(...)` as event files, with a run for each rank."""

    def __init__(self, job: Layout, folder: Path) -> None:
        self._journal, self._folder = JournalReader(job.journal), folder
        self._writers: dict[int, Any] = {}

    def catch_up(self) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        for record in self._journal.read():
            if record["kind"] != "metrics":
                continue
            if (rank := record["rank"]) not in self._writers:
                self._writers[rank] = EventFileWriter(str(self._folder / f"reported{f'-rank-{rank}' if rank else ''}"))
            numbers = {name: value for name, value in record["values"].items() if isinstance(value, (int, float))}
            try:
                values = [{"tag": name, "simple_value": value} for name, value in numbers.items()]
                event = Event(wall_time=record["time"], step=int(record["step"]), summary={"value": values})
            except (ValueError, OverflowError):
                continue
            self._writers[rank].add_event(event)
        for writer in self._writers.values():
            writer.flush()


def _first_load() -> threading.Event:
    """Make an event that is set once TensorBoard has read the files. Its page asks only once, and would stay empty."""
    from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer

    is_loaded, reload = threading.Event(), EventMultiplexer.Reload

    def reload_and_tell(multiplexer: Any) -> Any:
        try:
            return reload(multiplexer)
        finally:
            is_loaded.set()

    EventMultiplexer.Reload = reload_and_tell
    return is_loaded


def main() -> None:
    announcement = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    from tensorboard.program import TensorBoard

    jobs = [Layout(Path(path)) for path in sys.argv[1:]]
    with tempfile.TemporaryDirectory(prefix="trainer-tensorboard-") as scratch:
        # TensorBoard names a run by its path, so each job gets a folder of its name.
        reported = []
        for job in jobs:
            job.logdir.mkdir(exist_ok=True)
            (folder := Path(scratch, job.path.name)).mkdir()
            system.link_folder(folder / "logs", job.logdir)
            reported.append(_Reported(job, folder))
            reported[-1].catch_up()
        board, is_loaded = TensorBoard(), _first_load()
        board.configure(
            logdir=scratch,
            host="127.0.0.1",
            port=0,
            load_fast="false",
            reload_multifile=True,
            reload_multifile_inactive_secs=-1,
            reload_interval=_RELOAD_S,
        )
        port = urlsplit(board.launch()).port
        is_loaded.wait(_FIRST_LOAD_S)
        with announcement:
            print(port, file=announcement)
        (listening := threading.Thread(target=os.read, args=(0, 1), daemon=True)).start()
        while any(job.path.exists() for job in jobs):
            for each in reported:
                each.catch_up()
            listening.join(_RELOAD_S)
            if not listening.is_alive():
                break


if __name__ == "__main__":
    main()
