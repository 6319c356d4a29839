"""More `--host`s than a job has nodes."""

import shutil
import subprocess

import pytest

from tests.support import machine
from tests.support.backends import BOXES, configure
from tests.support.kernel import eventually

pytestmark = pytest.mark.slow
with_machines = pytest.mark.skipif(not machine.is_possible(), reason="needs sshd, unshare and root")
WHERE = "import os, time; where = os.path.expanduser('~').split('/')[-2]"
NVIDIA_SMI = """#!/bin/sh
case $1 in --query-gpu=*) for n in {gpus}; do echo "$n, GPU-$n, Stand-in, 1024, 16384, 0"; done ;; esac
"""


@pytest.fixture
def boxes(tmp_path, home):
    """Two machines that are on, of which `one` has a GPU and `two` has two."""
    made = {name: machine.Machine(tmp_path / name) for name in ("one", "two")}
    config = tmp_path / "ssh_config"
    config.write_text("".join(f"Host {name}\nInclude {box.config}\n" for name, box in made.items()))
    for box, gpus in zip(made.values(), ("0", "0 1"), strict=True):
        (box.folder / "bin/nvidia-smi").write_text(NVIDIA_SMI.format(gpus=gpus))
        (box.folder / "bin/nvidia-smi").chmod(0o755)
        subprocess.run([box.power_on], check=True)
        eventually(
            lambda box=box: not subprocess.run(box.ssh("box", "true"), capture_output=True, check=False).returncode
        )
    configure(backend="ssh", host=list(made), nodes=1, ssh_config=str(config))
    yield made
    for box in made.values():
        box.stop()
    shutil.rmtree(home, ignore_errors=True)  # Its jobs have gone with the machines.


@with_machines
def test_jobs_and_trials_take_the_hosts_that_have_free_gpus(new_kernel, boxes):
    kernel = new_kernel()
    gpu = f"{WHERE}; gpu = os.environ['CUDA_VISIBLE_DEVICES']"
    kernel.run(f"%%train --as sweep --gpus 1 --sweep n=range(6)\n{gpu}; time.sleep(2)")
    used = kernel.value("[[row['where'], row['gpu']] for row in sweep.table()]")
    assert set(map(tuple, used)) == {("one", "GPU-0"), ("two", "GPU-0"), ("two", "GPU-1")}
    kernel.run("%%train --gpus 2 --background --name large\nimport time; time.sleep(600)")
    assert kernel.run(f"%%train --gpus 1\n{WHERE}\nwhere").result == "'one'"
    assert "are free" in kernel.refusal("%%train --gpus 2\n1")
    boxes["two"].stop()
    assert "two is left out of the pool" in kernel.run(f"%%train\n{WHERE}").warnings


@with_machines
@pytest.mark.parametrize("most", [2, pytest.param(1, marks=pytest.mark.thorough)])
@pytest.mark.timeout(240)
def test_trials_of_a_lost_host_move_once_a_kernel_is_watching(new_kernel, boxes, most):
    kernel = new_kernel()
    cell = f"{WHERE}\nif where == 'one':\n    print('up'); time.sleep(600)"
    kernel.run(f"%%train --name grid --as sweep --background --sweep n=range(4) --max-parallel {most}\n{cell}")
    eventually(lambda: ["up"] in kernel.value("[job.logs() for job in sweep.jobs]"))
    kernel.kill()
    boxes["one"].stop()
    kernel = new_kernel()
    kernel.run("%train attach grid --as sweep")
    assert kernel.value("[[row['n'], row['where']] for row in sweep.table()]") == [[n, "two"] for n in range(4)]


@with_machines
@pytest.mark.thorough
def test_trials_move_from_a_host_whose_gpus_have_been_taken(new_kernel, boxes):
    kernel = new_kernel()
    cell = f"{WHERE}\nif where == 'two':\n    print(os.getppid()); time.sleep(600)"
    kernel.run(f"%%train --as sweep --background --gpus 1 --sweep n=range(3) --max-parallel 1\n{cell}")
    (lane,) = eventually(lambda: kernel.value("sweep.jobs[0].logs()"))
    (boxes["two"].folder / "bin/nvidia-smi").write_text("#!/bin/sh\nexit 1")
    subprocess.run(boxes["two"].ssh("box", f"kill -9 {int(lane)}"), check=True)
    assert kernel.value("sweep.wait() or [row.get('where') for row in sweep.table()]") == [None, "one", "one"]


@pytest.mark.backends("ssh")
@pytest.mark.thorough
@pytest.mark.skipif(len(BOXES) < 2, reason="needs two hosts")
def test_session_and_trials_of_two_nodes_on_real_hosts(new_kernel):
    kernel, both = new_kernel(), f"--host {BOXES[0]} --host {BOXES[1]}"
    name = "import socket; host = socket.gethostname()"
    kernel.run(f"%%train {both} --nodes 1 --as sweep --sweep n=range(4) --max-parallel 2\n{name}")
    assert len({row["host"] for row in kernel.value("sweep.table()")}) == 2
    kernel.run(f"%%train {both} --as sweep --sweep n=range(2) --max-parallel 1\n{name}; print(host)")
    assert len({line.split()[-1] for line in kernel.value("sweep.jobs[1].logs(instance='all')")}) == 2
    hosts = [kernel.run(f"%%train {both} --nodes 1 --session s\n{name}; host").result for _ in range(2)]
    assert hosts[0] == hosts[1]
