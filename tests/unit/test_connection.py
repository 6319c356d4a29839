"""Many channels over one stream."""

import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from jupyter_trainer.runtime.protocol.connection import Connection


@pytest.fixture
def connection():
    """Its other side echoes each message, but reads no further on a channel that has said `stall`."""

    def echo(channel):
        with channel, suppress(ConnectionError):
            while not (received := channel.receive())[0].get("stall"):
                channel.send(*received)
            is_over.wait()

    is_over, (near, far) = threading.Event(), socket.socketpair()
    with Connection(near) as ours, Connection(far, echo):
        yield ours
        is_over.set()


def test_each_channel_gets_its_own_messages_in_order(connection):
    def talk(seed):
        rng = random.Random(seed)
        with connection.open() as channel:
            for _ in range(20):
                sent = [({"n": rng.random()}, rng.randbytes(rng.choice([0, 9, 600_000]))) for _ in range(4)]
                for message in sent:
                    channel.send(*message)
                assert [channel.receive() for _ in sent] == sent

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(talk, range(6)))


def test_upload_that_nobody_reads_stands_still_and_holds_up_no_other_channel(connection):
    upload, sent = connection.open(), 0
    upload.send({"stall": True})
    upload.timeout_s = 0.2
    with suppress(TimeoutError):
        while sent < 100:
            upload.send({}, bytes(1 << 20))
            sent += 1
    assert sent == 32
    with connection.open() as other:
        other.send({"kind": "stop"})
        assert other.receive()[0] == {"kind": "stop"}


def test_cut_ends_every_channel(connection):
    waiting = connection.open()
    waiting.send({"stall": True})
    connection.stream.shutdown(socket.SHUT_RDWR)
    for use in (waiting.receive, lambda: waiting.send({}), lambda: connection.open().send({})):
        with pytest.raises(ConnectionError):
            use()
