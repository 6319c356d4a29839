"""The main function of each instance. Node 0 leads, and the others report to it.

For another attempt, an agent that has survived runs itself anew, and so begins as one in a new instance does.
"""

import json
import math
import os
import shutil
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from ..folder.cache import Cache
from ..folder.layout import Layout, load, write_atomically
from ..folder.plan import Plan
from ..processes import RUNTIME_ROOT, adopt_orphans, python_command
from ..protocol import checkpoints, messages, network
from ..protocol.tunnels import Switchboard, offer
from ..protocol.wire import Channel, Message
from ..session.node import SessionNode
from ..status import EXIT_CODES, TERMINATED
from ..warm.forked_rank import ForkedRank
from . import packages, payload_tree
from .agent_args import AgentArgs
from .lead import TERM_GRACE_S, Lead
from .node import Node
from .sync_server import SyncServer
from .workdir import Workdir, settle_in, wait_for

_REVISIT_S = 300
_SHORTEST_LIFE_S = 5
"""Of a lead with storage. A short job may end before its notebook has reached it, and would then need a second pod."""
_BATCH_PATIENCE_S = 3
"""For results that are being fetched. After that the allocation ends, and the login node hands over the rest."""


def main() -> None:
    args = AgentArgs(**json.loads(sys.argv[1]))
    args.settle()
    if args.is_restarted and _last_exit_code(args).exists():
        sys.exit(int(_last_exit_code(args).read_text()))
    code = run(args)
    if args.boot and not args.node:
        with suppress(OSError):  # The disk is full, and the exit code itself says the same.
            write_atomically(_last_exit_code(args), b"%d" % code)
    os._exit(code)


def _last_exit_code(args: AgentArgs) -> Path:
    """The file that has an agent leave at once, if its backend starts it again."""
    return Layout(Path(args.folder)).exit_code


def run(args: AgentArgs, *, is_fork: bool = False) -> int:
    """Do this node's part of the job, and return the exit code. A fork of a warm server forks its ranks in turn."""
    if args.is_batch:
        Path(args.folder).mkdir(parents=True, exist_ok=True)
    layout = Layout(Path(args.storage if args.storage and args.node == 0 else args.folder))
    if args.storage and args.node and not args.is_batch:
        args.cache = None
    if args.boot:
        settle_in(Path(args.boot), layout, Path(args.folder))
    plan = load(layout.plan, Plan)
    if args.lasting_environments and (plan.requirements or plan.is_pool):
        args.environments = packages.lasting_cache(args.lasting_environments) or args.environments
        args.lasting_environments = None
    if args.is_restarted and args.node and not plan.retries:
        write_atomically(_last_exit_code(args), b"0")  # How the job ends is the lead's to say.
    if plan.is_pool and plan.session:
        from ..session import host as session_host

        return session_host.host(args, layout, plan, lambda: _call_lead(args, layout, plan))
    if plan.is_pool:
        from ..warm.pool_host import host

        return host(args, layout, plan, lambda: _call_lead(args, layout, plan)[1])
    # Ranks inherit this, and lift it when they are ready to be interrupted.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    adopt_orphans()
    forked_ranks: list[ForkedRank] = []
    if is_fork and not plan.session:
        for _ in range(plan.nproc):
            forked_ranks.append(ForkedRank([*args.descriptors, *(each.line.fileno() for each in forked_ranks)]))
    return (_follow if args.node else _lead)(args, layout, plan, forked_ranks)


def _node_class(plan: Plan) -> type[Node]:
    return SessionNode if plan.session else Node


def _begin_again(args: AgentArgs) -> NoReturn:
    for descriptor in args.descriptors:
        os.set_inheritable(descriptor, True)
    os.execv(sys.executable, [*python_command(sys.executable, RUNTIME_ROOT, "agent"), json.dumps(asdict(args))])


def _lead(args: AgentArgs, layout: Layout, plan: Plan, forked_ranks: list[ForkedRank]) -> int:
    began = time.monotonic()
    # A command waits for no chunk, and a session's ranks would be lost with an upload that is interrupted.
    marks = [layout.delivered] if plan.command or plan.session else [layout.delivered, layout.loadable]
    workdir = Workdir(layout, plan, args, partial(wait_for, *marks)) if plan.remote else None
    lead, cache = Lead(layout, plan), Cache(args.cache)
    sync_server = SyncServer(layout, cache, lead, has_other_machines=args.has_other_machines)

    def on_terminate(*details: object) -> None:
        sync_server.is_leaving = True
        lead.notify(messages.Terminated(node=0))

    signal.signal(signal.SIGTERM, on_terminate)
    # An instance that is started again runs nothing twice, unless it may retry. It only hands over what is there.
    is_revisit = not lead.take_over(may_retry=not args.revisit)
    listener = args.listen(is_shared=plan.nodes > 1 or bool(workdir and workdir.remote.lends))
    answer = partial(_answer, lead=lead, server=sync_server, switchboard=Switchboard(lead.order_one))
    network.serve(listener, layout.secret.read_bytes(), answer)
    if not is_revisit:
        _run(lead, _node_class(plan)(args, layout, plan, lead.post, workdir, args.lead_host, forked_ranks))
    if layout.data.exists():
        cache.trim(plan.store_bytes)
    if lead.state.is_restarting:
        sync_server.hold(0)  # For a supervisor to take the last of the log and the checkpoints.
        return TERMINATED if sync_server.is_leaving or args.is_batch else _begin_again(args)
    if not workdir:
        return 0
    is_sent_for = is_revisit and not args.is_restarted and (args.revisit or not args.storage)
    patience_s = _BATCH_PATIENCE_S if args.is_batch else math.inf
    hold_s = _REVISIT_S if is_sent_for else workdir.remote.hold_s
    if args.storage and not args.is_batch:
        hold_s = max(hold_s, began + _SHORTEST_LIFE_S - time.monotonic())
    sync_server.hold(hold_s, patience_s)
    if sync_server.is_released and args.storage:
        shutil.rmtree(args.storage, ignore_errors=True)
    elif sync_server.is_released:
        with suppress(OSError):  # Without the mark, a warm instance ends rather than takes another job.
            layout.released.touch()
    return 0 if is_sent_for else EXIT_CODES[lead.state.status]


def _run(lead: Lead, node: Node) -> None:
    lead.admit(0, node.obey)
    node.prepare()
    try:
        lead.run()
    finally:
        node.close()
    lead.conclude()


def _answer(
    connection: socket.socket, channel: Channel, lead: Lead, server: SyncServer, switchboard: Switchboard
) -> None:
    message, _ = channel.receive()
    match request := messages.decode(message):
        case messages.Interrupt() | messages.Stop() | messages.Kill():
            lead.notify(request)
            channel.send({})
        case messages.ToRank():
            lead.order_rank(request)
            channel.send({})
        case messages.Forward():
            switchboard.forward(request, channel)
        case messages.Answer():
            switchboard.answer(request, channel)
        case messages.Joined():
            connection.settimeout(None)
            lead.admit(request.node, lambda order: channel.send(order.encode()))
            try:
                while True:
                    lead.post(*channel.receive())
            finally:
                lead.notify(messages.Lost(request.node))
        case _:
            server.serve(message, channel, connection.getsockname()[1])


def _call_lead(args: AgentArgs, layout: Layout, plan: Plan) -> tuple[socket.socket, Channel]:
    """Connect to the lead, waiting for one that is starting. Ends this process if it cannot be reached."""
    secret, deadline, has_said = layout.secret.read_bytes(), time.monotonic() + plan.start_timeout_s, False
    while True:
        try:
            return network.dial(args.lead_host, args.port_of_lead(), secret)
        except OSError as error:
            if args.lead_listens or time.monotonic() > deadline:
                sys.exit(f"Node 0 at {args.lead_host} could not be reached: {error}")
        if not has_said:
            has_said = True
            print(f"Waiting for node 0 at {args.lead_host}.")
        time.sleep(0.2)


def _follow(args: AgentArgs, layout: Layout, plan: Plan, forked_ranks: list[ForkedRank]) -> int:
    def call_lead() -> Channel:
        return _call_lead(args, layout, plan)[1]

    def fetch() -> None:
        if layout.delivered.exists() and not plan.retries:
            return
        cache = Cache(args.cache)
        if payload_tree.is_worthwhile(plan.nodes) and not args.is_batch:
            payload_tree.fetch(layout, cache, connection.getsockname()[0], call_lead)
        else:
            with call_lead() as lead:
                payload_tree.fetch_from_lead(lead, layout, cache)
        if plan.retries and not args.storage:
            with call_lead() as lead:
                lead.send(messages.GetCheckpoints().encode())
                checkpoints.receive(lead, layout.checkpoints, deletes=False)
        cache.trim(plan.store_bytes)

    def answer(order: messages.Dial) -> None:
        # The caller sees its connection close.
        with suppress(OSError), _call_lead(replace(args, lead_listens=True), layout, plan)[1] as line:
            line.send(messages.Answer(order.ticket).encode())
            offer(line, order.port)

    def emit(record: Message, body: bytes = b"") -> None:
        with suppress(OSError):  # The loop below notices.
            channel.send(record, body)
            # With retries, it stays for as long as another node may yet be lost.
            is_last = record["kind"] in (messages.Finished.kind, messages.Unfit.kind)
            if is_last and (is_terminated.is_set() or not plan.retries):
                connection.shutdown(socket.SHUT_WR)

    def on_terminate(*details: object) -> None:
        is_terminated.set()
        if not node.is_running:
            node.close()
            os._exit(TERMINATED)
        threading.Thread(target=emit, args=(messages.Terminated(args.node).encode(),), daemon=True).start()

    signal.signal(signal.SIGTERM, lambda *_: os._exit(TERMINATED))
    is_terminated, is_dismissed = threading.Event(), False
    connection, channel = _call_lead(args, layout, plan)
    workdir = Workdir(layout, plan, args, fetch) if plan.remote else None
    node = _node_class(plan)(args, layout, plan, emit, workdir, connection.getsockname()[0], forked_ranks)
    signal.signal(signal.SIGTERM, on_terminate)
    try:
        with suppress(OSError):  # The lead is gone.
            channel.send(messages.Joined(args.node).encode())
            node.prepare()
            while not is_dismissed:
                match order := messages.decode(channel.receive()[0]):
                    case messages.Leave():
                        is_dismissed = True
                    case messages.Dial():
                        threading.Thread(target=answer, args=(order,), daemon=True).start()
                    case messages.Typed():
                        node.obey(order)
        if plan.retries and not is_dismissed:
            node.terminate(TERM_GRACE_S)
    finally:
        node.close()
    if is_terminated.is_set():
        return TERMINATED
    return _begin_again(args) if plan.retries and not (is_dismissed or args.is_batch) else 0
