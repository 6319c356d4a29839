"""Only a caller that knows the job's secret is heard."""

import socket

import pytest

from jupyter_trainer import CustomTrainer, LocalProcessBackendConfig, TrainerClient
from jupyter_trainer.runtime.wire import Channel


def test_caller_with_another_secret_cannot_stop_a_job():
    client = TrainerClient(LocalProcessBackendConfig())
    job = client.wait_for_job_status(
        client.train(trainer=CustomTrainer(lambda: __import__("time").sleep(600))), {"Running"}
    )
    connection = job._backend.connect(job.folder)
    assert connection.getpeername()[0] == "127.0.0.1"
    with Channel(connection) as channel, pytest.raises(ConnectionError):
        channel.authenticate(b"guess", dialled=True)
    assert job.status == "Running"


@pytest.mark.parametrize("data", [b"\xff" * 8, b"\0\0\0\1\0\0\0\0{", b"\0\0\0\1\0\0\0\x001", b"\0\0\0\x09"])
def test_malformed_message_is_a_connection_error(data):
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(data)
    with Channel(ours) as channel, pytest.raises(ConnectionError):
        channel.receive()
