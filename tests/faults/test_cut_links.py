"""Whatever is on its way when a link is cut goes on from where it was."""

import os
import signal

import pytest

from jupyter_trainer.runtime.processes import pid_in
from tests.faults.test_retries import MODEL, TRAINING
from tests.support.backends import folders_place, selector
from tests.support.kernel import eventually

# It meters the link underneath all channels, and breaks that when the first of `cuts` holds for a frame.
CUTTING = """
import os, psutil, socket
from jupyter_trainer.runtime.protocol.connection import ChannelStream
from jupyter_trainer.runtime.protocol.wire import Channel
cuts, passed, send, receive = [], {"up": 0, "down": 0}, Channel.send, Channel.receive
def note(wire, way, frame, body):
    passed[way] += 0 if isinstance(wire.stream, ChannelStream) else len(body)
    if cuts and cuts[0](frame.get("says", {})):
        cuts.pop(0)
        if isinstance(wire.stream, socket.socket): wire.stream.shutdown(socket.SHUT_RDWR)
        for child in psutil.Process().children():
            if child.name() == "ssh": child.kill(); child.wait()
        raise ConnectionResetError("the link was cut")
def cutting_send(wire, frame, body=b""):
    note(wire, "up", frame, body); send(wire, frame, body)
def cutting_receive(wire):
    frame, body = receive(wire); note(wire, "down", frame, body); return frame, body
Channel.send, Channel.receive = cutting_send, cutting_receive
"""
SIZE = 60_000_000
MOST = 1.6 * SIZE
"""A cut may cost a channel's window of 32 MiB. To begin again would cost more."""
# The session says twice that it is busy.
SLOW_TO_SAVE = """
class Slow:
    def __reduce__(self): __import__("time").sleep(0.6); return int, ()
slow = [Slow(), bytes(5000)]
"""


@pytest.fixture
def kernel(new_kernel):
    (made := new_kernel()).run(CUTTING)
    return made


@pytest.mark.backends("folders", "ssh", "slurm")
@pytest.mark.slow
@pytest.mark.ci_on("ssh")
def test_upload_and_download_go_on(kernel):
    kernel.run(f"data = os.urandom({SIZE})")
    kernel.run(f"cuts += [lambda said, way=way: passed[way] > {SIZE * 2 // 3} for way in ('up', 'down')]")
    kernel.run("%%train\nback = data[::-1]")
    assert kernel.value("[back[::-1] == data, cuts]") == [True, []]
    assert all(SIZE < size < MOST for size in kernel.value("passed").values())


@pytest.mark.backends("folders", "ssh", "slurm")
@pytest.mark.slow
@pytest.mark.ci_on("folders")
def test_end_goes_on_while_the_session_saves_and_while_its_values_download(kernel):
    kernel.run(f"%%train --session s --keep-above 1k\nimport random; big = random.Random(1).randbytes({SIZE})")
    kernel.run("busy = []; cuts.append(lambda said: said.get('is_busy') and busy.append(1) or len(busy) > 1)")
    kernel.run(f"cuts.append(lambda said: passed['down'] > {SIZE * 2 // 3})")
    kernel.run(f"%%train --session s\n{SLOW_TO_SAVE}")
    assert "has saved" in kernel.run("%train end s").said()
    assert kernel.value("cuts") == []
    assert SIZE < kernel.value("passed['down']") < MOST
    assert kernel.value(f"big == __import__('random').Random(1).randbytes({SIZE})")


@pytest.mark.backends("folders")
@pytest.mark.slow
def test_evicted_job_waits_for_its_last_checkpoint_to_be_fetched(kernel, home):
    kernel.run(f"{MODEL}\ncuts.append(lambda said: said.get('state', {{}}).get('is_restarting'))")
    kernel.start(f"%%train --name long --retries 1{TRAINING}")
    eventually((home / "jobs/long/checkpoints/last.json").exists)
    os.kill(pid_in(folders_place(selector(home, "long")) / "0/lock"), signal.SIGTERM)
    assert not kernel.finish().error
    assert kernel.value("[resumed, cuts]") == [[1, 15], []]


@pytest.mark.backends("folders")
@pytest.mark.slow
def test_session_stays_after_a_first_cell_that_is_over_before_the_notebook_hears_of_its_start(kernel):
    kernel.run("import time; cuts.append(lambda said: 'collects' in said and time.sleep(2))")
    kernel.run("%%train --session s --keep-above 1k\nbig = list(range(900))")
    kernel.run("cuts.clear()")
    kernel.run("%%train --session s\ntotal = sum(big)")
    assert kernel.value("total") == 404550


@pytest.mark.backends("folders")
@pytest.mark.slow
def test_upload_that_gets_on_may_take_longer_than_the_start_timeout(kernel):
    kernel.run(f"import time; data = os.urandom({SIZE}); began = time.monotonic()")
    kernel.run(f"cuts.append(lambda said: time.sleep(max(0, began + 12 * passed['up'] / {SIZE} - time.monotonic())))")
    kernel.run("%%train --start-timeout 8s\nsize = len(data)")
    assert kernel.value("[size, time.monotonic() - began > 12]") == [SIZE, True]
