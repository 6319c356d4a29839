"""A sweep's dealer: a worker without ranks or GPUs, which gives each lane that is free the next trial.

It is sent the payload once, and keeps the results that lanes hand in until they are fetched. So lanes end with their
last trial. The notebook calls only the dealer, which passes requests about a running trial on to that trial's lane.
"""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from ..folder import disk
from ..folder.cache import Cache
from ..folder.layout import Layout, load
from ..folder.plan import Plan, Remote
from ..notices import tally_in
from ..protocol import checkpoints, messages, network, transfer, tunnels
from ..protocol.connection import Connection
from ..protocol.wire import Channel, Message, RefusedError
from ..status import TERMINATED
from ..worker.arguments import WorkerArgs
from ..worker.instance import Task
from ..worker.job import Job
from . import copying, requests
from .trials import Trial, Trials

_LOOK_S, _KILL_S = 1, 15
_LAST_CALL_S = 10
"""How long a dealer whose results are safe on its disk waits for another caller."""
_SENDER_S = 600
"""How long a lane keeps its GPUs for a sweep whose sender has fallen silent."""
_NO_ROOM = "The disk on which its sweep's results wait is full. Bring back less, as with --out, or make room there."


class Dealer:
    def __init__(self, args: WorkerArgs, layout: Layout, plan: Plan) -> None:
        self._args, self._layout, self._plan, self._secret = args, layout, plan, layout.secret.read_bytes()
        self._cache, self._trials = Cache(args.cache), Trials(layout)
        self._changed, self._version = threading.Condition(), 0
        self._lanes: set[str] = set()
        self._past_lanes: set[str] = set()
        self._ports: dict[str, Connection] = {}
        self._callers: set[Channel] = set()
        self._busy_at = time.monotonic()
        self._listener = args.listen(is_shared=True)

    def run(self) -> int:
        """Serve until all trials have been fetched, or nobody has come for too long. Returns the exit code."""
        signal.signal(signal.SIGTERM, lambda *details: os._exit(TERMINATED))
        network.serve(self._listener, self._secret, self._answer)
        with self._changed:
            while self._callers or (self._layout.path.exists() and time.monotonic() - self._busy_at < self._patience_s):
                self._changed.wait(_LOOK_S)
        return 0

    @property
    def _patience_s(self) -> float:
        trials, hold_s = self._trials, max(Remote(**self._plan.remote or {}).hold_s, _LAST_CALL_S)
        if trials.waiting or not trials.known:
            return max(hold_s, self._plan.start_timeout_s)
        return hold_s if trials else 0

    def _note_change(self) -> None:
        with self._changed:
            self._version += 1
            self._changed.notify_all()

    def _answer(self, channel: Channel) -> None:
        self._callers.add(channel)
        try:
            while True:
                self._serve(*channel.receive(), channel)
        finally:
            self._note_caller()
            self._callers.discard(channel)

    def _note_caller(self) -> None:
        self._busy_at = time.monotonic()

    def _serve(self, message: Message, body: bytes, channel: Channel) -> None:
        match request := messages.decode(message):
            case requests.GetAddress():
                is_shared = self._args.has_other_machines
                host = socket.gethostbyname(socket.gethostname()) if is_shared else network.LOOPBACK
                channel.send(requests.Address(host, self._listener.getsockname()[1]).encode())
            case messages.Put():
                transfer.receive(channel, self._layout.path, self._cache, lambda *_: self._note_caller())
                self._cache.trim(self._plan.store_bytes)
            case requests.AddTrials():
                with self._changed:
                    self._trials.add(request.trials, body)
                    self._note_change()
                channel.send({})
            case requests.DropTrials():
                channel.send({"begun": self._drop(request)})
            case requests.FindTrial():
                with self._changed:
                    is_running, ended = request.id in self._trials.running, self._trials.ended.get(request.id)
                channel.send({"has_begun": is_running or bool(ended), "last_lane": ended.lane if ended else ""})
            case requests.GetProgress():
                channel.send(self._progress(request).encode())
            case messages.Enter():
                self._enter(request, channel)
            case requests.JoinAsLane():
                self._keep_lane(request.lane, channel)
            case requests.OfferPort():
                self._keep_port(request.lane, channel)
            case requests.Tally():
                with self._changed:
                    outcomes = tally_in(self._layout.path, request.notice_id, request.trials, request.outcome)
                channel.send({"outcomes": outcomes})
            case requests.HandIn():
                self._take_back(request, channel)
            case _:
                channel.refuse("A sweep's dealer does not know that request.")

    def _progress(self, request: requests.GetProgress) -> requests.Progress:
        with self._changed:
            self._changed.wait_for(lambda: self._version != request.version, request.wait_s)
            begun, waiting = self._trials.begun[request.offset :], len(self._trials.waiting)
            return requests.Progress(self._version, begun, waiting, list(self._lanes), list(self._past_lanes))

    def _keep_lane(self, lane: str, channel: Channel) -> None:
        """Give a lane one trial after another, until none waits or the lane is lost."""
        network.bear_silence(channel)
        with self._changed:
            self._lanes.add(lane)
            self._note_change()
        trial = None
        try:
            while trial := self._next_for(lane):
                channel.send({"job": trial.id, "folder": trial.folder})
                if not trial.folder:
                    copying.send(channel, self._trials.lay_out(trial))
                channel.receive()
                self._settle(trial)
            channel.send({})
        finally:
            with self._changed:
                if trial:
                    self._settle(trial)
                self._lanes.discard(lane)
                self._past_lanes.add(lane)
                self._note_change()

    def _next_for(self, lane: str) -> Trial | None:
        with self._changed:
            while not self._trials.known and time.monotonic() - self._busy_at < _SENDER_S:
                self._changed.wait(_LOOK_S)
            trial = self._trials.take(lane)
            self._note_change()
            return trial

    def _settle(self, trial: Trial, *, is_handed_in: bool = False, problem: str = "") -> None:
        with self._changed:
            self._trials.settle(trial, is_handed_in=is_handed_in, problem=problem)
            self._note_change()

    def _take_back(self, request: requests.HandIn, channel: Channel) -> None:
        channel.send({"is_wanted": bool(trial := self._trials.running.get(request.id))})
        if not trial:
            return
        layout = self._trials.layout_of(trial)
        if request.only_checkpoints:
            checkpoints.receive(channel, layout.checkpoints)
            return
        try:
            copying.receive(channel, layout, self._cache)
        except OSError as error:
            if disk.is_full(error):
                disk.remove_tree(layout.path)
                self._settle(trial, problem=_NO_ROOM)
            raise
        self._settle(trial, is_handed_in=True)
        self._cache.trim(self._plan.store_bytes)
        channel.send({})

    def _keep_port(self, lane: str, channel: Channel) -> None:
        ours, theirs = socket.socketpair()
        (relaying := threading.Thread(target=tunnels.relay, args=(channel, theirs), daemon=True)).start()
        with network.connection_over(ours, self._secret) as connection:
            self._ports[lane] = connection
            self._note_change()
            connection.is_over.wait()
        relaying.join()

    def _call(self, trial: Trial, timeout_s: float | None = None) -> Channel:
        """Open a channel to a running trial, whose answer to `Enter` is still to be read."""
        with self._changed:
            if not self._changed.wait_for(lambda: trial.lane in self._ports, _KILL_S):
                raise ConnectionError("the trial's instance does not answer")
        channel = self._ports[trial.lane].open()
        channel.timeout_s = timeout_s
        channel.send(messages.Enter(trial.id).encode())
        return channel

    def _enter(self, request: messages.Enter, caller: Channel) -> None:
        """Serve a caller's further requests about one trial: from its lane while it runs, and then from here."""
        with self._changed:
            running, ended = self._trials.running.get(request.job), self._trials.ended.get(request.job)
        if running:
            with self._call(running) as lane:
                threading.Thread(target=_pass_on, args=(caller.receive, lane), daemon=True).start()
                _pass_on(lane.receive, caller)
        elif ended:
            layout = self._trials.layout_of(ended)
            job = Job(Task(self._args, layout, load(layout.plan, Plan)), may_run=False, on_call_off=lambda: None)
            try:
                caller.send({})
                job.serve(caller.receive()[0], caller)
            finally:
                job.close()
        else:
            raise ConnectionError("the trial waits for its turn")

    def _drop(self, request: requests.DropTrials) -> list[str]:
        """Returns those that are left as they are, since they have begun."""
        with self._changed:
            trials = self._trials
            begun = trials.running | trials.ended
            droppable = trials.waiting | ({} if request.only_waiting else begun)
            doomed = [droppable[each] for each in request.ids if each in droppable]
            running = [trial for trial in doomed if trial.id in trials.running]
            for trial in doomed:
                trials.drop(trial)
            if self._args.storage and trials.known and not trials:
                disk.remove_tree(self._layout.path)
            self._note_change()
        for trial in running:
            with suppress(OSError), self._call(trial, _KILL_S) as lane:  # It has just ended, or its lane is lost.
                lane.receive()
                lane.send(messages.Drop().encode())
                lane.receive()
        return [each for each in request.ids if each in begun and request.only_waiting]


def _pass_on(receive: Callable[[], tuple[Message, bytes]], target: Channel) -> None:
    """Copy messages until either side ends. A caller then tries again, and may find the trial with the dealer."""
    with target, suppress(OSError):  # That is the end.
        try:
            while True:
                target.send(*receive())
        except RefusedError as error:
            target.refuse(str(error))
