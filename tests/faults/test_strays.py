"""A job's processes and shared memory go with it, and nobody else's do."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from jupyter_trainer.client.registry import find_job
from tests.faults.test_lifecycle import AWAIT_GO, SLEEP
from tests.parity.test_errors import is_gone
from tests.support.kernel import eventually


@pytest.mark.parametrize("options", ["", "--keep-warm 0"])
def test_killed_agent_leaves_no_process_and_no_shared_memory(kernel, options):
    kernel.start(
        f"%%train {options}\nimport ctypes, os, time\nfrom multiprocessing.shared_memory import SharedMemory\n"
        "started = int(os.popen('setsid sleep 600 >/dev/null & echo $!').read())\n"
        "if not (forked := os.fork()): os.setsid(); time.sleep(600)\n"
        "block = SharedMemory(create=True, size=1)\n"
        "print(block.name, os.environ['JUPYTER_TRAINER_AGENT'], started, forked, os.getpid(), flush=True)\n"
        "ctypes.PyDLL(None).sleep(600)"
    )
    block, socket, *pids = kernel.until(lambda cell: cell.stdout.endswith("\n")).stdout.split()
    psutil.Process(int(pids[-1])).parent().kill()
    assert "worker ended before the job did" in kernel.finish().error[1]
    eventually(lambda: all(is_gone(int(pid)) for pid in pids))
    assert not [path for path in (Path("/dev/shm", block), Path(socket).parent) if path.exists()]


@pytest.mark.backends("local", "folders")
def test_process_that_only_looks_at_a_killed_jobs_folders_is_left_alone(kernel, tmp_path):
    """As a second process that tidies up does, which may be the user's kernel."""
    kernel.start(f"%%train\nimport os; print(os.environ['JUPYTER_TRAINER_AGENT'], os.getppid(), end=' ')\n{SLEEP}")
    socket, agent, _ = kernel.until(lambda cell: cell.stdout.endswith("in\n")).stdout.split()
    paths = [Path(socket).parent, *Path(socket).parent.iterdir(), *tmp_path.glob("scratch/folders-*/*")]
    descriptors = [os.open(path, os.O_PATH) for path in paths]
    with subprocess.Popen(["cat"], pass_fds=descriptors, stdin=subprocess.PIPE) as onlooker:
        for descriptor in descriptors:
            os.close(descriptor)
        os.kill(int(agent), signal.SIGKILL)
        assert kernel.finish().error
        eventually(lambda: not paths[0].exists())
    assert onlooker.returncode == 0


def test_deleting_a_copy_of_a_jobs_folder_leaves_the_job_alone(kernel, home):
    kernel.start(f"%%train --name real\nimport os, time; print('in')\n{AWAIT_GO.format('go')}\n42")
    kernel.until(lambda cell: cell.stdout)
    shutil.copytree(home / "jobs/real", home / "jobs/copy", symlinks=True)
    find_job("copy", {}).delete()
    Path("go").touch()
    assert kernel.finish().result == "42"


def test_only_the_shared_memory_that_a_job_has_made_goes_with_it(kernel):
    """The worker is held up as the rank ends, so that Python's resource tracker would have time to act."""
    kernel.run("from multiprocessing.shared_memory import SharedMemory\nmine = SharedMemory(create=True, size=1).name")
    cell = kernel.run(
        "%%train --out its\nimport atexit, os, signal, subprocess\n"
        "SharedMemory(mine); its = SharedMemory(create=True, size=1).name\n"
        "def hold_up():\n"
        "    subprocess.Popen(f'sleep 1; kill -CONT {os.getppid()}', shell=True)\n"
        "    os.kill(os.getppid(), signal.SIGSTOP)\n"
        "atexit.register(hold_up);"
    )
    eventually(lambda: not Path("/dev/shm", kernel.value("its")).exists())
    assert Path("/dev/shm", kernel.value("mine")).exists()
    assert not cell.stderr
    kernel.run("SharedMemory(mine).unlink()")
