"""A worker that runs no ranks and has no GPUs. It keeps what other workers have left, so that those can end.

A worker *deposits* its folder here. When a notebook asks for that, a first worker is started on the copy, in a thread,
and hands it over as it would from a claim. `holder_link.py` is the depositor's side.
"""

import errno
import math
import os
import re
import signal
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path

from ..folder import disk
from ..folder.cache import Cache
from ..folder.layout import Entry, Layout, load, load_if_there, save
from ..folder.plan import Plan, Remote
from ..protocol import checkpoints, messages, network, sync, transfer
from ..protocol.wire import Channel
from ..session.worker import SessionWorker
from ..status import TERMINATED
from .arguments import WorkerArgs
from .first import FirstWorker
from .holder_link import DISK_LIMIT, masked, room_in, size_of

_LOOK_S = 2


class _Copy(Layout):
    """A deposited folder."""

    version = Entry("version")
    """It names what is being copied, so that only the same contents go on after a cut."""
    receipt = Entry("receipt.json")
    """It exists once all has arrived and the depositor has said that it leaves."""


@dataclass
class _Receipt:
    status: str
    reason: str
    expires_at: float


class Holder:
    """It serves one job, pool or session, and ends with that."""

    def __init__(self, args: WorkerArgs, layout: Layout, plan: Plan) -> None:
        self._args, self._plan, self._secret = args, plan, layout.secret.read_bytes()
        self._root, self._cache = layout.path / "deposits", Cache(args.cache)
        self._root.mkdir(exist_ok=True)
        self._receiving, self._lock = threading.Lock(), threading.Lock()
        self._ports: dict[Path, int] = {}
        """The port of each copy that is being handed over."""
        self._awaits_more = True

    def run(self) -> int:
        """Serve until the holder is empty and no more is to come. Returns the exit code."""
        signal.signal(signal.SIGTERM, lambda *details: os._exit(TERMINATED))
        network.serve(self._args.listen(is_shared=True), self._secret, self._answer)
        while self._awaits_more or self._has_results():
            time.sleep(_LOOK_S)
            self._drop_expired()
        return 0

    def _has_results(self) -> bool:
        with self._lock:
            return bool(self._ports) or any(_Copy(path).receipt.exists() for path in self._root.iterdir())

    def _drop_expired(self) -> None:
        with self._lock:
            for path in set(self._root.iterdir()) - self._ports.keys():
                if (receipt := load_if_there(_Copy(path).receipt, _Receipt)) and receipt.expires_at < time.time():
                    self._drop(path)

    def _drop(self, path: Path) -> None:
        disk.remove_tree(path)
        self._cache.drop_unused()

    def _room(self) -> int:
        return room_in([self._root], int(os.environ.get(DISK_LIMIT, 0)) or math.inf)

    def _copy_of(self, job: str) -> _Copy:
        if not re.fullmatch("[0-9a-f]+", job):
            raise ConnectionError("that is no job's id")
        return _Copy(self._root / job)

    def _answer(self, channel: Channel) -> None:
        match request := messages.decode(channel.receive()[0]):
            case messages.GetRoom():
                channel.send({"bytes": self._room()})
            case messages.Deposit():
                with self._receiving:  # Two at once would count on the same room.
                    self._take(request, self._copy_of(request.job), channel)
            case messages.Locate():
                channel.send(self._locate(self._copy_of(request.job)).encode())
            case messages.Dismiss():
                self._awaits_more = False
                channel.send({})
            case _:
                channel.refuse("A holder does not know that request.")

    def _take(self, request: messages.Deposit, copy: _Copy, channel: Channel) -> None:
        with self._lock:
            if not copy.version.exists() or copy.version.read_text() != request.version:
                self._drop(copy.path)
            copy.path.mkdir(exist_ok=True)
            copy.receipt.unlink(missing_ok=True)
        try:
            copy.version.write_text(request.version)
            copy.secret.write_bytes(masked(bytes.fromhex(request.secret), self._secret, request.job))
            self._receive(request, copy, channel)
            channel.send({})
            channel.receive()  # The depositor may yet find that it has to stay.
            expires_at = time.time() + Remote(**self._plan.remote or {}).hold_s
            save(copy.receipt, _Receipt(request.status, request.reason, expires_at))
        except OSError as error:
            if disk.is_full(error):
                with self._lock:
                    self._drop(copy.path)
            raise
        self._awaits_more = False
        channel.send({})

    def _receive(self, request: messages.Deposit, copy: _Copy, channel: Channel) -> None:
        """Take all files of a deposit, or raise `OSError`. A chunk that several jobs have is stored once."""
        files: sync.Files = channel.receive()[0]["files"]
        if not all(disk.is_inside(copy.path / name, copy.path) for name in (*files, *request.checkpoints)):
            raise ConnectionError("the other side offered a file that is no part of a job")
        places = {name: copy.path / name for name in files}
        chunks = {name for name, path in places.items() if transfer.is_chunk(f"{path.parent.name}/{path.name}")}
        for name in chunks:
            places[name].parent.mkdir(parents=True, exist_ok=True)
            self._cache.lend(places[name].name, files[name][0], places[name])
        needed = sum(size for (size,) in files.values()) + sum(request.checkpoints.values()) - size_of([copy.path])
        if needed > self._room():
            raise OSError(errno.ENOSPC, "the holder has no room")
        for name in sync.receive(channel, files, dict(places)):
            if name in chunks:
                self._cache.keep(places[name].name, places[name])
            del places[name]
        if places:
            raise ConnectionError(f"the other side no longer has {next(iter(places))}")
        for name in request.checkpoints:
            (copy.path / name).mkdir(exist_ok=True)
            checkpoints.receive(channel, copy.path / name)

    def _locate(self, copy: _Copy) -> messages.Location:
        with self._lock:
            try:
                receipt = load(copy.receipt, _Receipt)
            except FileNotFoundError:
                return messages.Location()
            if copy.path not in self._ports:
                plan, path = load(copy.plan, Plan), str(copy.path)
                args = replace(
                    self._args, folder=path, storage=path, revisit=True, lead_host=network.LOOPBACK, lead_port=0
                )
                worker = (SessionWorker if plan.is_pool and plan.session else FirstWorker)(args, copy, plan)
                self._ports[copy.path] = worker.port
                threading.Thread(target=self._hand_over, args=(worker, copy), daemon=True).start()
            return messages.Location(self._ports[copy.path], receipt.status, receipt.reason)

    def _hand_over(self, worker: FirstWorker, copy: _Copy) -> None:
        """Run a worker until its results are fetched or nobody calls. It removes what has been fetched."""
        try:
            worker.serve()
        finally:
            worker.hang_up()
            with self._lock:
                del self._ports[copy.path]
                is_empty_pool = (jobs := copy.path / "jobs").exists() and not any(jobs.iterdir())
                if is_empty_pool or not copy.path.exists():
                    self._drop(copy.path)
