"""A job on Slurm that cannot be reached, or that a listing lacks, is neither ended nor deleted."""

import os
import signal
import subprocess
from contextlib import contextmanager

import psutil
import pytest

from tests.backends.test_slurm import ADMIN, cluster, rows_of
from tests.support.backends import LOGIN, ssh
from tests.support.hosts import folder_on, with_ssh
from tests.support.kernel import eventually

WAIT = "import os, time; print('up', flush=True)\nwhile not os.path.exists({!r}): time.sleep(0.05)\n42"


@cluster
def test_queued_job_outlasts_a_refused_login(new_kernel, home, tmp_path):
    refusal = f"[[ -e {tmp_path}/asleep && $1 != -V ]] && echo 'Permission denied (publickey).' >&2 && exit 255"
    kernel = new_kernel(**with_ssh(tmp_path, f'{refusal}\nexec $ssh "$@"'))
    kernel.start("%%train --name held --sbatch --hold\n42")
    kernel.until(lambda cell: "JobHeldUser" in cell.said("status"))
    (tmp_path / "asleep").touch()
    for child in psutil.Process(kernel.manager.provisioner.pid).children():
        child.send_signal(signal.SIGKILL)
    assert "has not ended, but cannot be followed from here" in kernel.finish().error[1]
    assert kernel.value("__import__('jupyter_trainer').TrainerClient().get_job('held').status") == "Created"
    (tmp_path / "asleep").unlink()
    kernel.run("%train clean --all")
    ((number, state),) = rows_of(home, "held", "%i %T")
    assert state == "PENDING"
    ssh(LOGIN, f"scontrol release {number}")
    eventually(lambda: kernel.attempt("%train attach held").result == "42")


@contextmanager
def site(tmp_path, **commands):
    """A home on the login node, and the variables of a kernel for which Slurm's commands there are those scripts."""
    with folder_on(LOGIN) as there:
        for name, text in commands.items():
            script = f"#!/bin/bash\nreal=$(PATH=${{PATH#*:}} command -v {name}); cd {there}\n{text}"
            ssh(LOGIN, f"cd {there}; mkdir -p bin; cat >bin/{name} <<'END'\n{script}\nEND\nchmod +x bin/{name}")
        yield there, with_ssh(tmp_path, f"""exec $ssh "${{@:1:$#-1}}" env HOME={there} 'PATH={there}/bin:$PATH' sh""")


def wait_run_and_cancel(kernel, home, there, options):
    """One job waits in the queue and then runs to its end. Another is stopped there, and must really be cancelled."""
    kernel.run(f"%%train --name other --background --sbatch --hold {options}\n1")
    kernel.start(f"%%train --name long --sbatch --hold {options}\n{WAIT.format(f'{there}/go')}")
    kernel.until(lambda cell: "JobHeldUser" in cell.said("status"))
    ssh(LOGIN, f"scontrol release {rows_of(home, 'long', '%i')[0][0]}")
    kernel.until(lambda cell: "up" in cell.stdout)
    ssh(LOGIN, f"touch {there}/go")
    assert (kernel.finish().error, kernel.cell.result) == (None, "42")
    assert rows_of(home, "other", "%T") == [["PENDING"]]
    kernel.run("%train stop other")
    assert rows_of(home, "other", "%T") == [["CANCELLED"]]
    kernel.run("%train clean --all")


@cluster
@pytest.mark.skipif(not ADMIN, reason="needs TEST_SLURM_ADMIN")
def test_job_in_a_hidden_partition_runs(kernel, home):
    name = f"hidden{os.urandom(3).hex()}"
    settings = [f"PartitionName={name}", "Nodes=ALL", "Hidden=YES", "DefaultTime=10"]
    subprocess.run([*ADMIN, "scontrol", "create", *settings], check=True)
    try:
        with folder_on(LOGIN) as there:
            wait_run_and_cancel(kernel, home, there, f"--partition {name}")
    finally:
        ssh(LOGIN, f"scancel --partition {name}")
        removal = [*ADMIN, "scontrol", "delete", f"PartitionName={name}"]
        eventually(lambda: not subprocess.run(removal, capture_output=True, check=False).returncode)


@cluster
def test_job_that_squeue_never_lists_runs(new_kernel, home, tmp_path):
    with site(tmp_path, squeue="true") as (there, env):
        wait_run_and_cancel(new_kernel(**env), home, there, "")


ON_ANOTHER_CLUSTER = """
if [[ " $* " != *" --clusters=far "* ]]; then
  echo "$0 $*" >>misdirected
  [[ $0 == *squeue ]] || { echo 'Invalid job id specified' >&2; exit 1; }
  exit
fi
[[ $0 != *squeue ]] || echo 'CLUSTER: far'
for word; do shift; [[ $word == --clusters=* ]] || set -- "$@" "$word"; done
exec $real "$@"
"""


@cluster
@pytest.mark.thorough
def test_job_on_another_cluster_is_asked_for_and_cancelled_there(new_kernel, home, tmp_path):
    """`--clusters` needs an accounting database, so the real cluster plays the other, and the local one is empty."""
    sbatch = (
        """sed -i '/^#SBATCH --clusters/d' "${@: -1}"\n"""
        """for word; do shift; [[ $word == --clusters=* ]] || set -- "$@" "$word"; done; echo "$($real "$@");far" """
    )
    commands = dict.fromkeys(("squeue", "scancel", "scontrol"), ON_ANOTHER_CLUSTER)
    with site(tmp_path, sbatch=sbatch, **commands) as (there, env):
        wait_run_and_cancel(new_kernel(**env), home, there, "--sbatch --clusters=far")
        assert "scancel" not in ssh(LOGIN, f"cat {there}/misdirected", check=False)
