"""The worker of any node but the first. It only dials out, and takes part in the jobs that the first one has."""

import os
import signal
import socket
import sys
import threading
import time
from contextlib import ExitStack, suppress
from functools import partial

from ..folder.cache import Cache
from ..folder.layout import Layout
from ..folder.plan import Plan
from ..protocol import checkpoints, messages, network, tunnels
from ..protocol.connection import Connection
from ..protocol.wire import Channel, Message
from ..status import TERMINATED
from .arguments import WorkerArgs
from .files import payload_tree
from .files.sources import FromLead
from .first import AGAIN
from .instance import Instance, Task
from .lead import TERM_GRACE_S
from .node import Node


class OtherWorker:
    def __init__(self, args: WorkerArgs, layout: Layout, plan: Plan) -> None:
        self._args, self._layout, self._plan, self._secret = args, layout, plan, layout.secret.read_bytes()
        self._is_terminated = False
        self._turn: tuple[Node, Channel] | None = None
        """The node of the job that runs, and its channel to that job's lead."""
        signal.signal(signal.SIGTERM, self._terminate)
        self._first = self._call_first()
        assert isinstance(self._first.stream, socket.socket)
        self._address: str = self._first.stream.getsockname()[0]
        self._instance = Instance(args, plan, self._leave_unless_busy)

    def _call_first(self) -> Connection:
        """Connect to the first worker, waiting for one that is starting. Ends this process if it cannot be reached."""
        args, deadline, has_said = self._args, time.monotonic() + self._plan.start_timeout_s, False
        while True:
            try:
                return network.dial(args.lead_host, args.port_of_lead(), self._secret)
            except OSError as error:
                has_ended = args.lead_listens and not isinstance(error, TimeoutError)
                if has_ended or time.monotonic() > deadline:
                    sys.exit(f"Node 0 at {args.lead_host} could not be reached: {error}")
            if not has_said:
                has_said = True
                print(f"Waiting for node 0 at {args.lead_host}.")
            time.sleep(0.2)

    def run(self) -> int:
        """Returns the exit code."""
        args, plan, is_dismissed = self._args, self._plan, True
        if plan.is_pool:
            self._serve_as_member()
        else:
            is_dismissed = self._take_part("", Task(args, self._layout, plan))
        self._instance.close()
        if self._is_terminated:
            return TERMINATED
        return AGAIN if plan.retries and not (is_dismissed or args.is_batch) else 0

    def _serve_as_member(self) -> None:
        with self._first.open() as orders, suppress(ConnectionError):  # The first worker has left.
            orders.send(messages.Member().encode())
            while not self._is_terminated:
                message, archive = orders.receive()
                request = messages.decode(message)
                if isinstance(request, messages.Save):
                    # In a thread, so that this notices if the first worker leaves while the ranks wait for it.
                    threading.Thread(target=self._save, args=(request, orders), daemon=True).start()
                    continue
                assert isinstance(request, messages.Enter)
                self._take_part(request.job, task := self._instance.receive(request, archive))
                self._instance.forget(task)
                if not self._instance.tidy():
                    break
                orders.send({})

    def _save(self, request: messages.Save, orders: Channel) -> None:
        assert self._instance.kept
        self._instance.kept.save(request, partial(_send_if_heard, orders))
        _send_if_heard(orders, {})

    def _leave_unless_busy(self) -> None:
        """Hang up if a session loses a rank between jobs, which is how the first worker learns of that."""
        if not self._turn:
            self._first.close()

    def _terminate(self, *details: object) -> None:
        self._is_terminated = True
        if self._turn and self._turn[0].is_running:
            told = messages.Terminated(self._args.node).encode()
            threading.Thread(target=_send_if_heard, args=(self._turn[1], told), daemon=True).start()
            return
        if self._turn:
            self._turn[0].close()
        os._exit(TERMINATED)

    def _call(self, job: str) -> Channel:
        """Open a channel to a job's lead."""
        channel = self._first.open()
        if job:
            channel.send(messages.Enter(job).encode())
            channel.receive()
        return channel

    def _take_part(self, job: str, task: Task) -> bool:
        """Run this node's part of one attempt. Returns whether the lead has dismissed it, and has not been lost."""

        def emit(record: Message, body: bytes = b"") -> None:
            _send_if_heard(lead, record, body)
            # With retries, it stays for as long as another node may yet be lost.
            is_last = record["kind"] in (messages.Finished.kind, messages.Unfit.kind)
            if is_last and (self._is_terminated or not task.plan.retries):
                _send_if_heard(lead, messages.Leave().encode())

        try:
            lead = self._call(job)
        except OSError:  # The job has ended already.
            return True
        with ExitStack() as until_end:
            files = FromLead(task.layout, Cache(task.args.cache), partial(self._call, job))
            node = Node(self._instance, task, emit, partial(self._fetch, job, task, until_end), files, self._address)
            self._turn = (node, until_end.enter_context(lead))
            try:
                _send_if_heard(lead, messages.Joined(self._args.node).encode())
                node.prepare()
                is_dismissed = self._obey(job, lead, node)
                if task.plan.retries and not is_dismissed:
                    node.terminate(TERM_GRACE_S)
            finally:
                node.close()
            if self._plan.is_pool:
                node.leave()
        self._turn = None
        return is_dismissed

    def _obey(self, job: str, lead: Channel, node: Node) -> bool:
        with suppress(OSError):  # The lead is gone, or has heard that this node has no more to say.
            while not isinstance(order := messages.decode(lead.receive()[0]), messages.Leave):
                if isinstance(order, messages.Dial):
                    threading.Thread(target=self._carry, args=(job, order), daemon=True).start()
                elif order:
                    node.obey(order)
            return True
        return False

    def _carry(self, job: str, order: messages.Dial) -> None:
        with suppress(OSError), self._call(job) as line:  # The caller sees its connection close.
            line.send(messages.Answer(order.ticket).encode())
            tunnels.offer(line, order.port)

    def _fetch(self, job: str, task: Task, until_end: ExitStack) -> None:
        """Get the job's payload, and for a later attempt its checkpoints."""
        layout, plan, cache = task.layout, task.plan, Cache(task.args.cache)
        if layout.delivered.exists() and not plan.retries:
            return
        is_wanted = payload_tree.choose(layout, plan, task.args.node, partial(self._call, job))
        if payload_tree.is_worthwhile(plan.nodes) and not task.args.is_batch:
            listener = network.listen(0, is_shared=self._address != network.LOOPBACK)
            until_end.callback(network.stop_serving, listener)
            place = payload_tree.Place(self._address, self._secret, partial(self._call, job))
            payload_tree.fetch(layout, cache, listener, place, is_wanted)
        else:
            with self._call(job) as lead:
                payload_tree.fetch_from(lead, layout, cache, is_wanted=is_wanted)
        if plan.retries and not task.args.storage:
            with self._call(job) as lead:
                lead.send(messages.GetCheckpoints().encode())
                checkpoints.receive(lead, layout.checkpoints, deletes=False)
        cache.trim(plan.store_bytes)


def _send_if_heard(lead: Channel, record: Message, body: bytes = b"") -> None:
    with suppress(OSError):  # The loop that takes the lead's orders notices.
        lead.send(record, body)
