"""The main function of each instance. Node 0 leads, and the others report to it."""

import json
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from .layout import Layout, load
from .lead import Lead
from .node import Node
from .plan import Plan
from .processes import adopt_orphans
from .seat import Seat
from .wire import Channel, Message

_HANDSHAKE_S = 10


def main() -> None:
    seat = Seat(**json.loads(sys.argv[1]))
    layout = Layout(Path(seat.folder))
    # Ranks inherit this, and lift it when they are ready to be interrupted.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    adopt_orphans()
    (_follow if seat.node else _lead)(seat, layout, load(layout.plan, Plan))


def _lead(seat: Seat, layout: Layout, plan: Plan) -> None:
    lead = Lead(layout, plan)
    node = Node(seat, plan, lead.post)
    signal.signal(
        signal.SIGTERM, lambda *_: lead.post({"kind": "stop", "reason": "The job's agent got SIGTERM"})
    )
    listener = socket.socket(fileno=seat.listener)
    listener.set_inheritable(False)
    threading.Thread(target=_accept, args=(listener, layout.secret.read_bytes(), lead), daemon=True).start()
    lead.post({"kind": "joined", "node": 0, "send": node.obey})
    node.prepare()
    try:
        lead.run()
    finally:
        node.close()
    lead.conclude()


def _accept(listener: socket.socket, secret: bytes, lead: Lead) -> None:
    while True:
        threading.Thread(target=_serve, args=(listener.accept()[0], secret, lead), daemon=True).start()


def _serve(connection: socket.socket, secret: bytes, lead: Lead) -> None:
    with Channel(connection) as channel, suppress(OSError):
        connection.settimeout(_HANDSHAKE_S)
        channel.authenticate(secret, dialled=False)
        connection.settimeout(None)
        request, _ = channel.receive()
        if request["kind"] != "joined":
            lead.post(request)
            channel.send({})
            return
        lead.post({**request, "send": channel.send})
        try:
            while True:
                lead.post(*channel.receive())
        finally:
            lead.post({"kind": "lost", "node": request["node"]})


def _follow(seat: Seat, layout: Layout, plan: Plan) -> None:
    connection = _reach_lead(seat, plan)
    channel = Channel(connection)

    def emit(record: Message, body: bytes) -> None:
        with suppress(OSError):  # The loop below notices.
            channel.send(record, body)
            if record["kind"] in ("finished", "unfit"):
                connection.shutdown(socket.SHUT_WR)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit("This agent got SIGTERM."))
    node = Node(seat, plan, emit)
    try:
        channel.authenticate(layout.secret.read_bytes(), dialled=True)
        channel.send({"kind": "joined", "node": seat.node})
        node.prepare()
        with suppress(OSError):
            while True:
                node.obey(channel.receive()[0])
    finally:
        node.close()


def _reach_lead(seat: Seat, plan: Plan) -> socket.socket:
    deadline = time.monotonic() + plan.start_timeout_s
    while True:
        try:
            return socket.create_connection((seat.lead_host, seat.lead_port))
        except OSError as error:
            if seat.lead_listens or time.monotonic() > deadline:
                sys.exit(f"Node 0 at {seat.lead_host} could not be reached: {error}")
            time.sleep(0.2)
