"""`--power-on` and `--power-off`, on a machine of the test's own."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from jupyter_trainer.runtime.hosts import activity
from tests.support import machine
from tests.support.backends import configure
from tests.support.kernel import eventually

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not machine.is_possible(), reason="needs sshd, unshare and root")]
IDLE_S = 3
NVIDIA_SMI = """#!/bin/sh
case $1 in
  --query-gpu=*) echo '0, GPU-0, Stand-in, 1024, 16384, 0' ;;
  --query-compute-apps*) [ ! -e {busy} ] || echo 'GPU-0, 4242' ;;
esac
"""


@pytest.fixture
def box(tmp_path, home):
    made = machine.Machine(tmp_path / "box")
    configure(backend="ssh", host="box", ssh_config=str(made.config), power_on=made.power_on)
    yield made
    made.stop()
    shutil.rmtree(home, ignore_errors=True)  # Its jobs have gone with the machine.


def goes_off(box):
    configure(power_off=box.power_off, power_off_after=f"{IDLE_S}s")


def stays_on(box):
    time.sleep(IDLE_S + 2)
    return box.is_on


def test_job_starts_the_host_which_goes_off_alone_and_hands_the_results_over_at_its_next_start(new_kernel, box):
    goes_off(box)
    wait = f"import os, time\nwhile not os.path.exists('{box.folder}/go'): time.sleep(0.05)"
    (kernel := new_kernel()).run(f"%%train --name long --background\n{wait}\nanswer = 42")
    kernel.kill()
    assert stays_on(box)
    (box.folder / "go").touch()
    eventually(lambda: not box.is_on)
    kernel = new_kernel()
    for look in ("list", "get long", "logs long", "doctor -b ssh", "clean"):
        kernel.attempt(f"%train {look}")
    kernel.run("%%train --dry-run\n1")
    assert box.starts == 1
    assert kernel.run("%train pull long\nanswer").result == "42"
    assert box.starts == 2


def test_session_saves_before_its_host_goes_off(new_kernel, box):
    goes_off(box)
    (kernel := new_kernel()).run("%%train --session s --keep-warm 3s --keep-above 1k\nbig = list(range(10**4))")
    eventually(lambda: not box.is_on)
    kernel.run("%train sessions")
    assert box.starts == 1
    assert kernel.run("%%train --session s\nlen(big)").result == "10000"
    assert box.starts > 1


@pytest.mark.thorough
def test_fetch_attach_and_left_files_start_the_host(new_kernel, box, folder):
    goes_off(box)
    kernel = new_kernel()
    kernel.run("%%train --name left --leave big.bin\nopen('big.bin', 'w').write('kept');")
    kernel.run("%%train --session s --keep-warm 3s --keep-above 1k\nbig = list(range(10**4))")
    kernel.run("%%train --name long --background\nimport time; time.sleep(2); 6 * 7")
    kernel.kill()
    kernel = new_kernel()
    for starts, (code, result) in enumerate(
        [
            ("%train attach long", "42"),
            ("%train fetch big\nlen(big)", "10000"),
            ("%train pull left --file big.bin\nopen('big.bin').read()", "'kept'"),
        ]
    ):
        eventually(lambda: not box.is_on)
        assert (kernel.run(code).result, box.starts) == (result, starts + 2)


@pytest.mark.thorough
def test_terminals_transfers_and_gpu_processes_keep_the_host_on(new_kernel, box):
    goes_off(box)
    (program := box.folder / "bin/nvidia-smi").write_text(NVIDIA_SMI.format(busy=(busy := box.folder / "busy")))
    program.chmod(0o755)
    busy.touch()
    new_kernel().run("%%train\n1\n")
    assert stays_on(box)
    for words in (["-tt", "box", "echo up; exec cat"], ["box", "echo up; exec scp -t /dev/null"]):
        with subprocess.Popen(box.ssh(*words), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as user:
            assert b"up" in user.stdout.readline()
            busy.unlink()
            assert stays_on(box)
            busy.touch()
            user.kill()
    busy.unlink()
    eventually(lambda: not box.is_on)


def test_helper_counts_as_use_only_during_a_transfer():
    code = (
        "from jupyter_trainer.runtime.hosts.helper import activity\n"
        "with activity.transferring(): input('during\\n')\ninput('after\\n')"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", code], bufsize=0, start_new_session=True, **pipes) as helper:
        for moment in (b"during\n", b"after\n"):
            assert helper.stdout.readline() == moment
            assert activity._counts_as_use(Path(f"/proc/{helper.pid}"), 0) == (moment == b"during\n")
            helper.stdin.write(b"\n")


def test_commands_that_fail_are_named(kernel, box):
    failing = "echo no such instance >&2; exit 1"
    assert "its --power-on has failed: no such instance." in kernel.refusal(f"%%train --power-on '{failing}'\n1")
    assert "within the --start-timeout of 1 s" in kernel.refusal("%%train --power-on true --start-timeout 1s\n1")
    assert "needs --power-off" in kernel.refusal("%%train --power-off-after 1m\n1")
    kernel.start("%%train --power-on true\n1")
    kernel.until(lambda cell: "Waiting for box to start" in cell.said("status"))
    kernel.interrupt()
    assert kernel.finish().error[0] == "KeyboardInterrupt"
    cell = "%%train --power-off 'echo a password is required; exit 1' --power-off-after 1s\n1"
    kernel.run(cell)
    eventually(lambda: any(box.folder.glob("home/.jupyter-trainer/power/*/failure")))
    assert "its --power-off failed: a password is required." in kernel.run(cell).warnings


@pytest.mark.thorough
def test_job_that_comes_while_the_host_goes_off_waits_and_starts_it_again(new_kernel, box):
    configure(power_off=f"touch {box.folder}/going", power_off_after="1s")
    (kernel := new_kernel()).run("%%train\n1")
    eventually((box.folder / "going").exists)
    kernel.start("%%train --power-off-after 1h --sweep x=[1,2] --as sweep\ny = 2 * x")
    time.sleep(2)
    box.stop()
    assert not kernel.finish().error
    assert (kernel.value("[row['y'] for row in sweep.table()]"), box.starts) == ([2, 4], 2)
