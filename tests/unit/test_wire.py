"""The wire protocol, and that only a caller that knows the job's secret is heard."""

import io
import os
import random
import socket
import threading
import time
from contextlib import ExitStack, suppress

import pytest

from jupyter_trainer import CustomTrainer, LocalProcessBackendConfig, TrainerClient
from jupyter_trainer.runtime.folder.cache import Cache
from jupyter_trainer.runtime.folder.layout import Layout
from jupyter_trainer.runtime.protocol import messages, network, transfer
from jupyter_trainer.runtime.protocol.wire import Channel
from jupyter_trainer.runtime.worker.files import payload_tree


def test_caller_with_another_secret_cannot_stop_a_job():
    client = TrainerClient(LocalProcessBackendConfig())
    job = client.wait_for_job_status(
        client.train(trainer=CustomTrainer(lambda: __import__("time").sleep(600))), {"Running"}
    )
    connection = job._backend.connect(job.folder)
    assert connection.getpeername()[0] == "127.0.0.1"
    with Channel(connection) as channel, pytest.raises(ConnectionError):
        channel.authenticate(b"guess", dialled=True)
    with Channel(connection := job._backend.connect(job.folder)) as channel, suppress(ConnectionError):
        channel.send({"kind": "kill", "padding": "x" * 64})
        assert len(connection.makefile("rb").read()) == 32, "it is told more than a random number"
    assert job.status == "Running"


@pytest.mark.parametrize("data", [b"\xff" * 8, b"\0\0\0\1\0\0\0\0{", b"\0\0\0\1\0\0\0\x001", b"\0\0\0\x09"])
def test_malformed_message_is_a_connection_error(data):
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(data)
    with Channel(ours) as channel, pytest.raises(ConnectionError):
        channel.receive()


class Tape:
    """A stream that gives back what it was sent, in pieces of any size."""

    def __init__(self, rng):
        self.rng, self.data = rng, io.BytesIO()
        self.sendall = self.data.write

    def recv(self, size):
        return self.data.read(self.rng.randint(1, size))


def any_json(rng, depth=3):
    text = "".join(rng.choices('a"\\\n\0é😀\udc80{', k=rng.randrange(8)))
    if not depth or rng.random() < 0.4:
        return rng.choice([text, rng.randint(-(2**70), 2**70), rng.random(), None, True])
    items = [any_json(rng, depth - 1) for _ in range(rng.randrange(4))]
    return rng.choice([items, {f"{text}{index}": item for index, item in enumerate(items)}])


def recorded(rng):
    messages = [({"x": any_json(rng)}, rng.randbytes(rng.choice([0, 1, 9, 5000]))) for _ in range(rng.randint(1, 6))]
    tape = Tape(rng)
    for message in messages:
        Channel(tape).send(*message)
    tape.data.seek(0)
    return messages, tape


def played(tape):
    heard = []
    with suppress(ConnectionError):
        while True:
            heard.append(Channel(tape).receive())
    return heard


def test_any_messages_arrive_as_sent_and_a_cut_loses_only_the_rest():
    for seed in range(500):
        messages, tape = recorded(rng := random.Random(seed))
        assert played(tape) == messages, seed
        tape.data.truncate(rng.randrange(tape.data.tell()))
        tape.data.seek(0)
        heard = played(tape)
        assert heard == messages[: min(len(heard), len(messages) - 1)], seed


def test_damaged_bytes_give_messages_or_a_connection_error():
    for seed in range(2000):
        _, tape = recorded(rng := random.Random(seed))
        with tape.data.getbuffer() as data:
            for _ in range(rng.randint(1, 4)):
                data[rng.randrange(min(len(data), 80))] = rng.randrange(256)
        assert all(type(message) is dict and type(body) is bytes for message, body in played(tape)), seed


class Fraying:
    """A socket that breaks after some bytes."""

    def __init__(self, connection, lasts):
        self.recv, self.close, self._connection, self.lasts = connection.recv, connection.close, connection, lasts

    def sendall(self, data):
        self._connection.sendall(data[: self.lasts])
        self.lasts -= len(data)
        if self.lasts < 0:
            raise ConnectionResetError


@pytest.mark.parametrize("seed", range(5))
def test_transfer_goes_on_after_any_cut_and_never_shows_half_a_result(tmp_path, seed):
    rng, source, copy = random.Random(seed), tmp_path / "source", tmp_path / "copy"
    (source / "data").mkdir(parents=True)
    copy.mkdir()
    files = {name: rng.randbytes(rng.randrange(3 << 20)) for name in ("results", *(f"data/{n:064x}" for n in range(4)))}
    for name, data in files.items():
        (source / name).write_bytes(data)

    def send(connection, lasts):
        with suppress(OSError), Channel(Fraying(connection, lasts)) as channel:
            transfer.send(channel, source)

    for _ in range(50):
        ours, theirs = socket.socketpair()
        threading.Thread(target=send, args=(theirs, rng.randrange(2 << 20))).start()
        with suppress(ConnectionError), Channel(ours) as channel:
            transfer.receive(channel, copy, Cache())
        arrived = {name: (copy / name).read_bytes() for name in transfer.listing(copy)}
        assert arrived.items() <= files.items()
        assert "results" not in arrived or arrived == files
    assert arrived == files


def test_node_whose_parent_is_gone_gets_the_payload_from_the_lead(tmp_path):
    with network.listen(0, is_shared=False) as gone:
        parent = messages.Source(network.LOOPBACK, gone.getsockname()[1])

    def answer(channel):
        if isinstance(messages.decode(channel.receive()[0]), messages.Source):
            channel.send(parent.encode())
        else:
            transfer.send(channel, lead.path)

    def call_lead():
        return network.dial(network.LOOPBACK, listener.getsockname()[1], b"secret").open()

    lead, node = Layout(tmp_path / "lead"), Layout(tmp_path / "node")
    for each in (lead, node):
        each.path.mkdir()
    lead.inputs.write_bytes(b"the inputs")
    network.serve(listener := network.listen(0, is_shared=False), b"secret", answer)
    with network.listen(0, is_shared=False) as own:
        payload_tree.fetch(
            node, Cache(), own, payload_tree.Place(network.LOOPBACK, b"secret", call_lead), lambda name: True
        )
    assert node.inputs.read_bytes() == b"the inputs"


class Narrow:
    """A socket that takes 10 MB a second at most."""

    def __init__(self, connection):
        self.recv, self.close, self._connection, self.sent = connection.recv, connection.close, connection, 0

    def sendall(self, data):
        time.sleep(len(data) / 10e6)
        self._connection.sendall(data)
        self.sent += len(data)


@pytest.mark.parametrize(("distinct", "least", "most"), [(2, 0, 0.8), (256, 1, 1.01)])
def test_slow_link_gets_compressed_what_shrinks(tmp_path, distinct, least, most):
    data = random.Random(0).randbytes(6 << 20).translate(bytes(n % distinct for n in range(256)))
    (tmp_path / "inputs").write_bytes(data)
    (copy := tmp_path / "copy").mkdir()
    ours, theirs = socket.socketpair()
    with Channel(ours) as receiver, Channel(link := Narrow(theirs)) as sender:
        (sending := threading.Thread(target=transfer.send, args=(sender, tmp_path))).start()
        transfer.receive(receiver, copy, Cache())
        sending.join()
    assert (copy / "inputs").read_bytes() == data
    assert least <= link.sent / len(data) <= most


def test_no_connection_breaks_when_it_is_allowed_silence_while_it_reads():
    def answer(channel):
        for _ in range(50):
            message, _ = channel.receive()
            channel.connection.stream.settimeout(120)
            network.bear_silence(channel)
        channel.send({**message, "blocks": os.get_blocking(channel.connection.stream.fileno())})

    network.serve(listener := network.listen(0, is_shared=False), b"secret", answer)
    for number in range(100):
        with network.dial(*listener.getsockname(), b"secret") as connection, connection.open() as channel:
            for _ in range(50):
                channel.send({"number": number})
            assert channel.receive()[0] == {"number": number, "blocks": False}
    network.stop_serving(listener)


def test_dialling_gives_up_on_a_port_that_stays_silent(monkeypatch):
    monkeypatch.setattr(network, "_HANDSHAKE_S", 0.1)
    with network.listen(0, is_shared=False) as listener, pytest.raises(TimeoutError):
        network.dial(*listener.getsockname(), b"secret")


def test_port_for_ranks_is_one_that_neither_the_system_nor_another_job_gives_away(monkeypatch):
    with ExitStack() as job:
        port = network.reserve_port(job)
        assert port < 32768  # Linux hands out ports from there on, and other systems later ones.
        monkeypatch.setattr(network, "_RANKS_PORTS", range(port, port + 1))
        with pytest.raises(OSError, match="is free for the job's ranks"):
            network.reserve_port(job)
        rank = socket.socket()
        rank.bind(("127.0.0.1", port))
    with rank, ExitStack() as job, pytest.raises(OSError, match="is free for the job's ranks"):
        network.reserve_port(job)
