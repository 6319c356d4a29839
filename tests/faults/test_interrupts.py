"""A job that is interrupted, or whose kernel is killed, at any moment ends in a true status and leaves nothing.

`TEST_ROUNDS` multiplies the number of moments that are tried.
"""

import json
import os
import random
import time

import pytest

from jupyter_trainer.client.registry import stored_jobs
from tests.support import plugins
from tests.support.backends import REMOTE, leftovers
from tests.support.kernel import eventually

pytestmark = [pytest.mark.backends("local", "folders", *REMOTE), pytest.mark.timeout(1800)]
ROUNDS = int(os.environ.get("TEST_ROUNDS", 1))
INPUTS = "import random; data = random.Random(1).randbytes(3_000_000)"
BODY = "import time; print('begun'); time.sleep(0.2); back = data[::-1]; print('done')"


class Scene:
    """Cells whose instances all have one label, on a backend that has labels."""

    def __init__(self, backend, tmp_path, cli):
        self._backend, self._tmp_path, self._cli = backend, tmp_path, cli
        self._label = f"test={os.urandom(4).hex()}"

    def cell(self, options=""):
        label = f"--label {self._label}" if self._backend in REMOTE else ""
        return f"%%train {label} {options}\n{BODY}"

    def measure(self, kernel):
        """How long the cell takes from its first line to its last."""
        began = time.monotonic()
        kernel.run(self.cell())
        return time.monotonic() - began

    def moments(self, seed, count, length_s):
        """Each with the options of its cell. Early ones are likelier, as most is made then."""
        rng = random.Random(f"{self._backend} {seed}")
        for _ in range(count * ROUNDS):
            yield rng.choice(["", "", "--nodes 2", "--keep-warm 1m"]), length_s * rng.random() ** 3, rng.random() / 20

    def check_and_clean(self, about, *, reasons):
        ours = {job.folder.record.id for job in stored_jobs()}
        for job in stored_jobs():
            status, log = job.wait(90), job.logs()
            if status == "Complete":
                assert (log, len(job.result()["back"])) == (["begun", "done"], 3_000_000), about
            else:
                assert any(words in f"{status}: {job.state().reason}" for words in reasons), (about, job.state())
        self._cli("clean", "--all")
        eventually(lambda: not self._remains())
        # On a cluster, `list` also finds the jobs of other tests.
        assert ours.isdisjoint(row["id"] for row in json.loads(self._cli("list", "--json")))

    def _remains(self):
        folders = [
            path for name in ("home/jobs", "home/pools", "scratch") for path in (self._tmp_path / name).glob("*/")
        ]
        instances = leftovers(self._backend, self._label) if self._backend in REMOTE else []
        return [*folders, *instances, *plugins.processes_under(self._tmp_path)]


@pytest.fixture
def scene(backend, tmp_path, cli):
    return Scene(backend, tmp_path, cli)


@pytest.mark.slow
@pytest.mark.ci_on("local", "folders")
def test_interrupt_at_any_moment_ends_the_job(scene, new_kernel):
    kernel = new_kernel()
    kernel.run(INPUTS)
    tried = list(scene.moments("interrupt", 6, scene.measure(kernel)))
    # A kernel's first job has much to import.
    (kernel := new_kernel()).run(INPUTS)
    tried.insert(0, ("", 0.15, 0))
    for number, (options, delay_s, gap_s) in enumerate(tried):
        kernel.start(scene.cell(options))
        time.sleep(delay_s)
        kernel.interrupt()
        if number % 2:
            time.sleep(gap_s)
            kernel.interrupt()
        error = kernel.finish().error
        assert not error or error[0] == "KeyboardInterrupt" or "was stopped" in error[1], (options, delay_s, error)
        # Only a second interrupt may end the cell before its job. Nothing here supervises it.
        eventually(lambda: all(job.folder.state().status.is_final for job in stored_jobs()), 60 if number % 2 else 0)
    scene.check_and_clean(tried, reasons=["Stopped: Interrupted", "Stopped: Killed", "Stopped: Stopped"])


@pytest.mark.slow
@pytest.mark.ci_on("local")
def test_kernel_that_is_killed_at_any_moment_leaves_a_true_status(scene, new_kernel):
    kernel = new_kernel()
    kernel.run(INPUTS)
    tried = list(scene.moments("kill", 3, scene.measure(kernel)))
    for options, delay_s, _ in tried:
        kernel.start(scene.cell(options))
        time.sleep(delay_s)
        kernel.kill()
        (kernel := new_kernel()).run(INPUTS)
    scene.check_and_clean(tried, reasons=["Failed: The process that was starting it ended first"])
