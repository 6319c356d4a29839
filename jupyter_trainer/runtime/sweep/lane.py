"""A sweep's lane: a warm worker that takes its jobs from a dealer, one at a time, and ends when that has no more."""

import io
import threading
import time
import zipfile
from contextlib import suppress
from pathlib import Path

from ..folder import disk
from ..folder.cache import Cache
from ..folder.layout import Layout, from_fields
from ..folder.plan import Plan
from ..notices import Outcome
from ..protocol import checkpoints, messages, network, tunnels
from ..protocol.connection import Connection
from ..protocol.wire import Channel, Message
from ..worker.arguments import WorkerArgs
from ..worker.first import Entry, FirstWorker
from ..worker.job import Job
from . import copying, requests

_DIALLING_S = 12
_CHECKPOINTS_EVERY_S = 2


class Lane(FirstWorker):
    _dealer: Connection

    def __init__(self, args: WorkerArgs, layout: Layout, plan: Plan) -> None:
        disk.remove_tree(Path(args.folder, "jobs"))  # An instance that is started again has nothing to hand over.
        super().__init__(args, layout, plan)
        assert plan.lane
        self._id, self._address = plan.lane["id"], from_fields(plan.lane, requests.Address)
        self._is_taking, self._handing_in = False, threading.Lock()
        self._cache = Cache(f"{args.folder}/store" if args.storage else args.cache)
        if args.storage:  # It is there only for the trials' own files.
            disk.remove_tree(layout.path)

    def _live(self) -> int:
        with self._changed:
            if not self._changed.wait_for(self._is_whole, self._plan.start_timeout_s):
                print("Not all of its nodes have started within the --start-timeout.")
                return 1
        try:
            self._dealer = self._dial()
        except OSError as error:
            print(f"The sweep's dealer at {self._address.host} could not be reached: {error}")
            return 0
        with suppress(ConnectionError), self._dealer.open() as orders:  # The dealer has ended.
            threading.Thread(target=self._offer_port, daemon=True).start()
            ask = requests.JoinAsLane(self._id).encode()
            while self._exit_code is None and (job := self._take(orders, ask)):
                self._await_end(job)
                ask = {}
        return self._exit_code or 0

    def _is_whole(self) -> bool:
        return len(self._members) == self._plan.nodes - 1

    def _dial(self) -> Connection:
        """Call the dealer, which was up before this lane. Only several nodes may yet be told another way to it."""
        deadline = time.monotonic() + _DIALLING_S
        while True:
            try:
                return network.dial(self._address.host, self._address.port, self._layout.secret.read_bytes())
            except OSError as error:
                if time.monotonic() > deadline or (isinstance(error, ConnectionRefusedError) and not self._members):
                    raise
            time.sleep(0.2)

    def _offer_port(self) -> None:
        with suppress(OSError), self._dealer.open() as channel:  # The dealer has ended.
            channel.send(requests.OfferPort(self._id).encode())
            tunnels.offer(channel, self.port)

    def _take(self, orders: Channel, ask: Message) -> Job | None:
        """Get the next trial and begin it, if there is one."""
        self._is_taking = True
        orders.send(ask)
        if not (dealt := orders.receive()[0]):
            return None
        request, archive = messages.Enter(**dealt), io.BytesIO()
        if not request.folder:
            layout = Layout(self._instance.jobs / request.job)
            copying.receive(orders, layout, self._cache)
            with zipfile.ZipFile(archive, "w") as for_members:
                for_members.write(layout.plan, layout.plan.name)
        with self._changed:
            job = self._admit(request, archive.getvalue(), self._instance.receive(request, b""))
            job.notifier.tally, self._is_taking = self._tally, False
            self._changed.notify_all()
        return job

    def _tally(self, notice_id: str, trials: int, outcome: Outcome) -> list[Outcome]:
        with self._dealer.open() as channel:
            channel.send(requests.Tally(notice_id, trials, outcome).encode())
            return list(channel.receive()[0]["outcomes"])

    def _await_end(self, job: Job) -> None:
        """Meanwhile, keep the dealer's copy of the checkpoints up to date, if another attempt may need them."""
        plan, layout, pause_s = job.task.plan, job.task.layout, float(_CHECKPOINTS_EVERY_S)
        while True:
            with self._changed:
                if self._changed.wait_for(lambda: not self._entries, pause_s):
                    return
            if plan.remote and plan.retries and layout.checkpoints.exists():
                began = time.monotonic()
                with suppress(OSError):  # The last copy that has arrived will do.
                    self._hand_in(job, only_checkpoints=True)
                pause_s = max(_CHECKPOINTS_EVERY_S, time.monotonic() - began)

    def _hand_in(self, job: Job, *, only_checkpoints: bool = False) -> None:
        layout = job.task.layout
        with self._handing_in, self._dealer.open() as channel:
            if only_checkpoints and job.is_over:
                return
            channel.send(requests.HandIn(layout.path.name, only_checkpoints).encode())
            if not channel.receive()[0]["is_wanted"]:
                return
            if only_checkpoints:
                checkpoints.send(channel, layout.checkpoints)
            else:
                copying.send(channel, layout)
                channel.receive()

    def _hold(self, entry: Entry) -> None:
        """Leave the trial with the dealer, where any caller that is following it will look next."""
        if entry.job.task.plan.remote:
            with suppress(OSError):  # The dealer has ended, or has no room and has marked the trial as failed.
                self._hand_in(entry.job)
        entry.job.release()
        self._instance.forget(entry.job.task)

    def _tidy(self) -> bool:
        """Go on even if a trial has changed a file of the image, as no other instance would take this one's place."""
        super()._tidy()
        return True

    def _enter(self, request: messages.Enter, archive: bytes) -> Job:
        with self._changed:
            self._changed.wait_for(lambda: not self._is_taking)
            return super()._enter(request, archive)

    def _serve_own(self, message: Message, channel: Channel) -> None:
        if isinstance(address := messages.decode(message), requests.Address):
            self._address = address
            channel.send({})
        else:
            channel.refuse("A sweep's lane does not know that request.")
