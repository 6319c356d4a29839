"""Large data is hashed, sent and loaded at the same time. Each test holds one step up, and sees the next one go on."""

import os
import socket
import time

import pytest

from jupyter_trainer.client.registry import stored_jobs
from jupyter_trainer.jobs.folder import JobFolder
from tests.support import faults
from tests.support.backends import HOSTS, leftovers, selector
from tests.support.kernel import eventually

pytestmark = pytest.mark.slow
everywhere = pytest.mark.backends("docker", "kubernetes", *HOSTS)

DATA = "import os, time, zlib; data = os.urandom(60_000_000)"
# Hashing stands still after 10 of the 15 chunks, until the file `go` says how it is to go on.
HELD_HASHING = """
import errno, itertools, pathlib
from jupyter_trainer.capture.inputs import chunk_names
from jupyter_trainer.runtime.protocol import sync
def held_digest(chunk, digest=chunk_names.digest, calls=itertools.count(), go=pathlib.Path("../go")):
    if next(calls) >= 10:
        while not go.exists(): time.sleep(0.01)
        if go.read_text() == "full": raise OSError(errno.ENOSPC, "No space left on device")
    return digest(chunk)
def noted_offer(*arguments, make_offer=sync.send, **options):
    if size := make_offer(*arguments, **options): pathlib.Path("../has-sent").touch()
    return size
chunk_names.digest, sync.send = held_digest, noted_offer
"""


@pytest.fixture
def half_stored(new_kernel, home, tmp_path):
    """Starts a cell, and returns its kernel when chunks have left while others are not even hashed."""

    def start(options=""):
        kernel = new_kernel()
        kernel.run(DATA + HELD_HASHING)
        kernel.start(f"%%train --name early {options}\nchecksum = zlib.crc32(data)")
        kernel.eventually((tmp_path / "has-sent").exists, 120)
        assert not JobFolder(home / "jobs/early").inputs.exists()
        return kernel

    return start


def let_go(tmp_path, how=""):
    (tmp_path / "how").write_text(how)
    (tmp_path / "how").rename(tmp_path / "go")


@everywhere
@pytest.mark.parametrize(
    "options", ["", pytest.param("--keep-warm 1m --nodes 2", marks=pytest.mark.ci_on("docker", "kubernetes"))]
)
@pytest.mark.ci_on("kubernetes", "ssh")
def test_inputs_leave_while_others_are_still_hashed(half_stored, tmp_path, options):
    kernel = half_stored(options)
    let_go(tmp_path)
    assert not kernel.finish().error
    assert kernel.value("checksum == zlib.crc32(data)")
    assert 60e6 <= stored_jobs()[0].folder.record.bytes_sent < 60.1e6


@everywhere
@pytest.mark.parametrize("how", ["full", "interrupted"])
def test_job_whose_inputs_are_never_all_stored_leaves_nothing(half_stored, backend, home, tmp_path, how):
    kernel = half_stored()
    label = selector(home, "early")
    if how == "interrupted":
        kernel.interrupt()
    let_go(tmp_path, how)
    kind, text = kernel.finish().error
    assert "no room for data (60.0 MB)" in text if how == "full" else kind == "KeyboardInterrupt"
    assert not list((home / "jobs").iterdir())
    eventually(lambda: not leftovers(backend, label))


@everywhere
def test_job_fails_if_its_kernel_dies_before_all_is_stored(half_stored, new_kernel, backend, home):
    half_stored().kill()
    (job,) = stored_jobs()
    assert job.wait(60) == "Failed"
    assert "The process that was starting it ended first" in job.state().reason
    assert "zlib.crc32(data)" in job.folder.cell.read_text()
    assert "have not all been stored" in new_kernel().refusal("%train export early --format kfp -o early.py")
    eventually(lambda: not leftovers(backend, selector(home, "early")))


@pytest.mark.backends("docker")
@pytest.mark.thorough
def test_job_whose_instances_cannot_be_removed_then_stays_for_clean(half_stored, home, tmp_path, cli):
    with faults.Containers(home, tmp_path) as stage:
        stage.set_up("docker", is_cramped=False, has_tokens=False)
        kernel = half_stored(stage.options)
        label = selector(home, "early")
        stage.proxy.to_refuse += [b"DELETE "] * 100
        let_go(tmp_path, "full")
        assert "`clean` tries again to remove them" in kernel.finish().warnings
        assert leftovers("docker", label)
        assert not (home / "jobs/early/data").exists()
        stage.proxy.to_refuse.clear()
        cli("clean", "--all")
        assert not leftovers("docker", label)


# The marks lie between 20 arrays of 2 MB, and say in the job that all before them has been loaded.
MARKED = """
import numpy as np, os
class Mark:
    def __init__(self, number): self.number = number
    def __reduce__(self): return eval, (f"open('/tmp/loaded-{self.number}', 'w').close() or {self.ending}",)
    ending = None
arrays = [np.random.default_rng(number).random(250_000) for number in range(20)][::-1]
layers = [each for number, array in enumerate(arrays) for each in (array, Mark(number))]
"""


@pytest.fixture
def half_loaded(new_kernel, backend, libraries, home, tmp_path):
    """Starts a cell whose upload stands still, and returns when the job has loaded its first array."""

    def start(ending=None):
        kernel = new_kernel()
        kernel.run(f"{MARKED}Mark.ending = {ending!r}")
        stage.proxy.hold("up", after=10e6)
        kernel.start(f"%%train --name {stage.name} {stage.options}\nprint('begun'); total = np.sum(layers[::2])")
        kernel.until(lambda _: stage.proxy.holds)
        stage.run("sh", "-c", "until [ -e /tmp/loaded-0 ]; do sleep 0.05; done")
        (job,) = stored_jobs()
        assert (job.status, kernel.cell.stdout) == ("Created", "")
        return kernel, stage, job

    with (faults.Pods if backend == "kubernetes" else faults.Containers)(home, tmp_path) as stage:
        stage.set_up(backend, is_cramped=False, has_tokens=False)
        stage.callback(lambda: [job.delete() for job in stored_jobs()])
        stage.callback(stage.proxy.resume)
        yield start


@pytest.mark.backends("docker", "kubernetes")
@pytest.mark.parametrize("is_cut", [False, True])
def test_inputs_are_loaded_while_others_are_on_their_way(half_loaded, is_cut):
    kernel, stage, job = half_loaded()
    resumed = time.time()
    if is_cut:
        stage.proxy.cut()
    stage.proxy.resume()
    assert (kernel.finish().error, kernel.cell.stdout) == (None, "begun\n")
    assert kernel.value("bool(total == np.sum(arrays))")
    assert job.state().started > resumed, "the upload counts towards the --timeout"


@pytest.mark.backends("docker")
@pytest.mark.parametrize(
    ("ending", "words"), [("1 / 0", 'cannot load "layers": ZeroDivisionError'), ("__import__('os').abort()", "SIGABRT")]
)
@pytest.mark.thorough
def test_job_that_cannot_load_an_input_fails_as_it_does_after_the_upload(half_loaded, ending, words):
    kernel, stage, job = half_loaded(ending)
    stage.proxy.resume()
    assert words in kernel.finish().error[1]
    assert job.state().started


@pytest.mark.backends("docker")
def test_interrupt_ends_a_job_that_is_loading_what_is_on_its_way(half_loaded):
    kernel, stage, job = half_loaded()
    kernel.interrupt()
    kernel.eventually(job.folder.end_request.exists)
    stage.proxy.resume()
    assert "was stopped" in kernel.finish().error[1]
    assert (kernel.cell.stdout, job.status) == ("", "Stopped")
    eventually(lambda: not stage.leftovers())


# In the job, hashing stands still after 10 of the 15 chunks, until the port is called.
HELD_RESULTS = """
import hashlib, itertools, random, socket, threading
def hold_hashing():
    gate, is_open = socket.create_server(("127.0.0.1", port)), threading.Event()
    def held(data=b"", sha256=hashlib.sha256, calls=itertools.count()):
        if len(data) > 1 << 20 and next(calls) >= 10:
            is_open.wait()
        time.sleep(0.1)
        return sha256(data)
    threading.Thread(target=lambda: (gate.accept(), is_open.set()), daemon=True).start()
    hashlib.sha256 = held
"""


@everywhere
@pytest.mark.parametrize("options", ["", "--session overlap --keep-above 1G"])
def test_results_arrive_while_others_are_still_hashed(new_kernel, options):
    kernel = new_kernel()
    port = 30_000 + os.getpid() % 2000
    kernel.run(f"import time; port = {port}{HELD_RESULTS}")
    kernel.start(f"%%train --name early {options}\nhold_hashing(); back = random.Random(1).randbytes(60_000_000)")
    (job,) = kernel.eventually(stored_jobs)
    kernel.eventually(lambda: len(list(job.folder.data.glob("?" * 64))) >= 2, 120)
    assert (job.status, job.state().is_fetching) == ("Running", False)
    with socket.create_connection(("127.0.0.1", job.forward(port).port)):
        assert not kernel.finish().error
    assert kernel.value("back == random.Random(1).randbytes(60_000_000)")


@everywhere
@pytest.mark.ci_on("docker", "ssh")
def test_many_files_are_read_after_the_launch_and_one_that_cannot_be_leaves_nothing(kernel, folder):
    (folder / "data").mkdir()
    for number in range(2000):
        (folder / f"data/{number}").write_text(str(number))
    cell = "%%train\nprint(sum(int(path.read_text()) for path in __import__('pathlib').Path('data').iterdir()))"
    (odd := folder / os.fsdecode(b"data/\xff")).touch()
    assert "cannot be read, or its name is not UTF-8" in kernel.refusal(cell)
    assert not stored_jobs()
    odd.unlink()
    assert kernel.run(cell).stdout == f"{sum(range(2000))}\n"
