"""The main function of each instance. Node 0 leads, and the others report to it."""

import json
import os
import shutil
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from . import transfer
from .depot import Depot
from .layout import Layout, load, write_atomically
from .lead import Lead
from .node import Node
from .plan import Plan
from .processes import adopt_orphans
from .seat import Seat
from .site import Site, settle_in, wait_for
from .status import EXIT_CODES, State
from .tunnels import Switchboard, offer
from .wire import Channel, Message

_HANDSHAKE_S = 10
_SILENCE_S = 120
_REVISIT_S = 300


def main() -> None:
    seat = Seat(**json.loads(sys.argv[1]))
    seat.node = int(os.environ.get("JOB_COMPLETION_INDEX", 0)) - 1 - seat.node if seat.node < 0 else seat.node
    scratch = Path(seat.folder)
    # How the job ends is the lead's to say, so another node that is started again just leaves.
    last_code = scratch / "exit-code"
    if seat.is_restarted and last_code.exists():
        sys.exit(int(last_code.read_text()))
    if seat.is_restarted and seat.node:
        write_atomically(last_code, b"0")
    seat.folder = seat.storage if seat.storage and seat.node == 0 else seat.folder
    layout = Layout(Path(seat.folder))
    if seat.boot:
        settle_in(Path(seat.boot), layout, scratch)
    # Ranks inherit this, and lift it when they are ready to be interrupted.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    adopt_orphans()
    if seat.node:
        return _follow(seat, layout, load(layout.plan, Plan))
    code = _lead(seat, layout, load(layout.plan, Plan))
    if seat.is_restarted:
        write_atomically(last_code, b"%d" % code)
    sys.exit(code)


def _lead(seat: Seat, layout: Layout, plan: Plan) -> int:
    """Returns the agent's exit code."""
    site = Site(layout, plan, 0, partial(wait_for, layout.delivered)) if plan.remote else None
    # An instance that is started again runs nothing twice. It only hands over what is there.
    is_revisit = seat.revisit or layout.status.exists()
    lead, depot = Lead(layout, plan), Depot(layout)

    def on_terminate(*details: object) -> None:
        depot.is_leaving = True
        lead.post({"kind": "terminated"})

    signal.signal(signal.SIGTERM, on_terminate)
    switchboard = Switchboard(lead.order_one)
    serve = partial(_serve, secret=layout.secret.read_bytes(), lead=lead, depot=depot, switchboard=switchboard)
    threading.Thread(target=_accept, args=(_listen(seat, plan), serve), daemon=True).start()
    if is_revisit:
        lead.state = load(layout.status, State) if layout.status.exists() else State()
        if not lead.state.status.is_final:
            lead.count_as_lost()
            lead.conclude()
    else:
        _run(lead, Node(seat, plan, lead.post, site, seat.lead_host))
    if not site:
        return 0
    depot.hold(_REVISIT_S if is_revisit and not seat.is_restarted else site.remote.hold_s)
    if depot.is_released and seat.storage:
        shutil.rmtree(seat.storage, ignore_errors=True)
    return 0 if is_revisit and not seat.is_restarted else EXIT_CODES[lead.state.status]


def _run(lead: Lead, node: Node) -> None:
    lead.post({"kind": "joined", "node": 0, "send": node.obey})
    node.prepare()
    try:
        lead.run()
    finally:
        node.close()
    lead.conclude()


def _listen(seat: Seat, plan: Plan) -> socket.socket:
    if seat.listener is not None:
        listener = socket.socket(fileno=seat.listener)
        listener.set_inheritable(False)
        return listener
    if plan.nodes == 1 and not (plan.remote or {}).get("lends"):
        return socket.create_server(("127.0.0.1", seat.lead_port))
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", seat.lead_port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", seat.lead_port))


def _accept(listener: socket.socket, serve: Callable[[socket.socket], None]) -> None:
    while True:
        threading.Thread(target=serve, args=(listener.accept()[0],), daemon=True).start()


def _serve(connection: socket.socket, secret: bytes, lead: Lead, depot: Depot, switchboard: Switchboard) -> None:
    with Channel(connection) as channel, suppress(OSError):
        _tune(connection)
        connection.settimeout(_HANDSHAKE_S)
        channel.authenticate(secret, dialled=False)
        connection.settimeout(_SILENCE_S)
        request, _ = channel.receive()
        if request["kind"] in ("interrupt", "stop", "kill"):
            lead.post(request)
            channel.send({})
        elif request["kind"] == "order":
            lead.order_rank(request["order"])
            channel.send({})
        elif request["kind"] == "forward":
            switchboard.forward(request, channel)
        elif request["kind"] == "answer":
            switchboard.answer(request, channel)
        elif request["kind"] == "joined":
            connection.settimeout(None)
            lead.post({**request, "send": channel.send})
            try:
                while True:
                    lead.post(*channel.receive())
            finally:
                lead.post({"kind": "lost", "node": request["node"]})
        else:
            depot.serve(request, channel)


def _tune(connection: socket.socket) -> None:
    """Send small messages at once, and notice within a minute that the other machine is gone."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        for option, value in ((socket.TCP_KEEPIDLE, 20), (socket.TCP_KEEPINTVL, 10), (socket.TCP_KEEPCNT, 4)):
            connection.setsockopt(socket.IPPROTO_TCP, option, value)


def _follow(seat: Seat, layout: Layout, plan: Plan) -> None:
    def call_lead() -> tuple[socket.socket, Channel]:
        connection = _reach_lead(seat, plan)
        channel = Channel(connection)
        channel.authenticate(layout.secret.read_bytes(), dialled=True)
        return connection, channel

    def fetch() -> None:
        if not layout.delivered.exists():
            with call_lead()[1] as source:
                source.send({"kind": "get", "payload": True})
                transfer.receive(source, layout.path)

    def answer(order: Message) -> None:
        with suppress(OSError), call_lead()[1] as line:
            line.send({"kind": "answer", "ticket": order["ticket"]})
            offer(line, order["port"])

    def emit(record: Message, body: bytes) -> None:
        with suppress(OSError):  # The loop below notices.
            channel.send(record, body)
            if record["kind"] in ("finished", "unfit"):
                connection.shutdown(socket.SHUT_WR)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit("This agent got SIGTERM."))
    connection, channel = call_lead()
    address = connection.getsockname()[0]
    node = Node(seat, plan, emit, Site(layout, plan, seat.node, fetch) if plan.remote else None, address)
    try:
        channel.send({"kind": "joined", "node": seat.node})
        node.prepare()
        with suppress(OSError):
            while (order := channel.receive()[0])["kind"] != "leave":
                if order["kind"] == "dial":
                    threading.Thread(target=answer, args=(order,), daemon=True).start()
                else:
                    node.obey(order)
    finally:
        node.close()


def _reach_lead(seat: Seat, plan: Plan) -> socket.socket:
    deadline = time.monotonic() + plan.start_timeout_s
    has_said = False
    while True:
        try:
            connection = socket.create_connection((seat.lead_host, seat.lead_port), timeout=5)
        except OSError as error:
            if seat.lead_listens or time.monotonic() > deadline:
                sys.exit(f"Node 0 at {seat.lead_host} could not be reached: {error}")
            if not has_said:
                has_said = True
                print(f"Waiting for node 0 at {seat.lead_host}.")
            time.sleep(0.2)
        else:
            connection.settimeout(None)
            _tune(connection)
            return connection
