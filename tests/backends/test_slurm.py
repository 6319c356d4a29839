"""What is particular to Slurm. The tests of all backends run there too."""

import json
import os
import shlex
import subprocess
import time
from pathlib import Path

import pytest

from jupyter_trainer.backends.slurm import capacity
from tests.backends.test_ssh import on_test_bed
from tests.faults.test_retries import MODEL, TRAINING
from tests.libraries.test_distributed import train_with_ddp
from tests.support.backends import HOST_PYTHON, LOGIN, leftovers, selector, ssh
from tests.support.hosts import folder_on, own_home, whole_cluster
from tests.support.kernel import eventually

cluster = pytest.mark.backends("slurm")
needs_python = pytest.mark.skipif(not HOST_PYTHON, reason="needs TEST_HOST_PYTHON")
ADMIN = shlex.split(os.environ.get("TEST_SLURM_ADMIN", ""))
APPTAINER, IMAGE = os.environ.get("TEST_APPTAINER_PATH"), os.environ.get("TEST_APPTAINER_IMAGE")
GPUS = "--gpus 2 --no-gpu-check --sbatch --nodelist=node2"
SLEEP = "\nimport time; print('up'); time.sleep(600)"


@pytest.fixture
def alone(tmp_path_factory):
    with whole_cluster(tmp_path_factory):
        yield


def rows_of(home, job, fields):
    job_id = selector(home, job).partition("=")[2]
    lines = ssh(LOGIN, f"squeue -a -h -r -t all -o '%k {fields}'").splitlines()
    return [line.split()[1:] for line in lines if job_id in line]


@cluster
@needs_python
@pytest.mark.usefixtures("libraries")
def test_two_nodes_train_one_model(kernel, home):
    train_with_ddp(kernel, "--nodes 2 --name two" + " --host login-strict" * (LOGIN == "login"), 2)
    # Slurm lists a job for a moment after its script has ended.
    eventually(lambda: not leftovers("slurm", selector(home, "two")))
    eventually(lambda: rows_of(home, "two", "%T") == [["COMPLETED"]])


@cluster
@on_test_bed
@pytest.mark.usefixtures("alone")
def test_options_reach_slurm_and_a_waiting_job_says_why(kernel, home):
    options = f"{GPUS} --gpu-type a100 --cpu 2 --memory 1.5Gi --timeout 10m --partition grace"
    assert "#SBATCH --gres=gpu:a100:2\n" in kernel.run(f"%%train {options} --dry-run\n1").said()
    kernel.run(f"%%train {options} --name holder --background{SLEEP}")
    eventually(
        lambda: rows_of(home, "holder", "%T %P %l %C %m %N") == [["RUNNING", "grace", "10:00", "2", "1.50G", "node2"]]
    )
    nodes = {node["name"]: node for node in kernel.command("top node")["nodes"]}
    assert [nodes["node2"][key] for key in ("gpu_model", "gpus_total", "gpus_free")] == ["a100", 2, 0]
    assert set(nodes["node2"]["role"].split(",")) == {"main", "preempt", "grace"}
    kernel.start(f"%%train {GPUS} --partition grace\nimport os; os.environ['CUDA_VISIBLE_DEVICES']")
    kernel.until(lambda cell: "is pending (Resources): its nodes or GPUs are busy" in cell.said("status"))
    subprocess.run(["jupyter", "trainer", "delete", "holder"], check=True)
    assert kernel.finish().result == "'0,1'"


@cluster
@on_test_bed
def test_what_slurm_refuses_gets_its_cause_and_the_next_step(kernel):
    for options, advice in {
        "--partition nope": "Choose a --partition from: ",
        "--gpus 1 --gpu-type A100": "There is no --gpu-type A100. Choose from: a100.",
        "--timeout 3h": "Lower --timeout. The partitions allow: ",
        "--gpus 3": "No node has that much.",
        "--constraint nope": "Check --constraint.",
        "--sbatch --nonsense": "Check --sbatch.",
        "--host a --host b": "takes one --host",
    }.items():
        assert advice in kernel.refusal(f"%%train {options}\n1")
    assert "needs one line of text" in kernel.refusal("text = 'a\\nb'\n%train submit --account {text} true")
    assert kernel.command("list") == []


@cluster
@on_test_bed
def test_running_out_of_memory_and_a_cancel_are_named(kernel, home):
    message = kernel.refusal("%%train --memory 200Mi\nbig = b'x' * 10**9")
    assert "ran out of memory at its limit of 200Mi. Raise --memory" in message
    assert "memory" in kernel.refusal("%%train --session s --memory 200Mi\nbig = b'x' * 10**9")
    kernel.start(f"%%train --name long --retries 1{SLEEP}")
    kernel.until(lambda cell: "up" in cell.stdout)
    ssh(LOGIN, f"scancel {rows_of(home, 'long', '%i')[0][0]}")
    assert "was cancelled, by you or by an administrator" in kernel.finish().error[1]


def pre_empt():
    ssh(LOGIN, "sbatch --nodelist=node2 --gres=gpu:1 --output=/dev/null --wrap true")


def fail_a_node():
    if not ADMIN:
        pytest.skip("needs TEST_SLURM_ADMIN")
    for state in (["state=down", "reason=test"], ["state=resume"]):
        subprocess.run([*ADMIN, "scontrol", "update", "nodename=node2", *state], check=True)


LOSSES = {
    "requeue": ("--partition preempt", pre_empt, "Slurm pre-empted it for another job."),
    "grace": ("--partition grace", pre_empt, "Slurm pre-empted it for another job."),
    "time": ("--sbatch --time=1", lambda: None, "It reached Slurm's time limit of 1:00. Raise --timeout"),
    "node": ("", fail_a_node, "A node that it ran on has failed."),
}


def losses(*in_ci):
    return [pytest.param(name, marks=() if name in in_ci else pytest.mark.thorough) for name in LOSSES]


@cluster
@on_test_bed
@pytest.mark.timeout(600)
@pytest.mark.usefixtures("alone")
@pytest.mark.parametrize("loss", losses("requeue"))
def test_loss_is_named(kernel, loss):
    options, cause_it, words = LOSSES[loss]
    kernel.start(f"%%train {GPUS} {options}{SLEEP}")
    kernel.until(lambda cell: "up" in cell.stdout)
    cause_it()
    assert words in kernel.until(lambda cell: cell.is_done, 200).error[1]


@cluster
@on_test_bed
@pytest.mark.usefixtures("alone")
@pytest.mark.thorough
def test_pre_emption_is_named_although_the_job_ends_within_its_grace(new_kernel, home):
    """Slurm then says only that it has failed. With no notebook to collect, the job leaves at once."""
    (kernel := new_kernel()).start(f"%%train --name long {GPUS} --partition grace{SLEEP}")
    kernel.until(lambda cell: "up" in cell.stdout)
    kernel.kill()
    pre_empt()
    eventually(lambda: rows_of(home, "long", "%T") in ([["FAILED"]], [["PREEMPTED"]]) or time.sleep(0.5))
    assert "Slurm pre-empted it for another job." in new_kernel().attempt("%train attach long").error[1]


@cluster
@on_test_bed
@pytest.mark.timeout(600)
@pytest.mark.usefixtures("alone")
@pytest.mark.parametrize("loss", losses("grace"))
def test_job_resumes_from_its_checkpoint_without_a_notebook(new_kernel, home, loss):
    (kernel := new_kernel()).run(MODEL)
    options, cause_it, _ = LOSSES[loss]
    kernel.start(
        f"%%train --name long --retries 1 {GPUS} {options.replace('--sbatch --time=1', '--timeout 1m')}{TRAINING}"
    )
    kernel.until(lambda cell: "waiting" in cell.stdout)
    kernel.kill()
    cause_it()
    eventually(lambda: rows_of(home, "long", "%T") == [["COMPLETED"]] or time.sleep(2), 300)
    cell = (kernel := new_kernel()).run("%train attach long")
    assert "from 0 0" in cell.stdout
    assert kernel.value("[resumed[0], resumed[1] >= 10, model.steps]") == [1, True, 30]


@cluster
def test_sweep_is_one_array_and_all_jobs_share_one_squeue(new_kernel, home, tmp_path):
    with own_home(LOGIN, tmp_path) as (there, env):
        kernel = new_kernel(**env)
        kernel.run("%%train --sweep x=[1,2,3] --max-parallel 2 --name grid --as sweep\ny = 2 * x")
        assert kernel.value("[row['y'] for row in sweep.table()]") == [2, 4, 6]
        assert len({number for (number,) in rows_of(home, "grid-t1", "%F")}) == 1 < len(rows_of(home, "grid-t1", "%F"))
        kernel.run("%%train --sweep x=range(6) --background --sbatch --hold --as held\nx")
        eventually(lambda: kernel.value("sum('JobHeldUser' in job.state().reason for job in held.jobs)") == 6)
        watch = f"for _ in $(seq 100); do stat -c %y {there}/.jupyter-trainer/queue.json; sleep 0.1; done | uniq"
        assert len(ssh(LOGIN, watch).splitlines()) <= 6
        kernel.run("for job in held.jobs: job.delete()\n%train clean --all")
        assert ".jupyter-trainer" not in ssh(LOGIN, f"ls -A {there}")


ON_THE_LOGIN_NODE = """
import json, os, pathlib
from tests.support.kernel import Kernel
kernel = Kernel(pathlib.Path.cwd(), {"SLURM_MEM_PER_NODE": "999999", "PRIVATE": "1"})
kernel.run("import helper, os, socket\\n%train config -b slurm")
cell = kernel.run(
    "%%train\\nimport numpy; facts = os.stat('data.bin'); open('out.txt', 'w').write(helper.WORD)\\n"
    "seen = [facts.st_ino, socket.gethostname(), 'PRIVATE' in os.environ]"
)
kernel.run("%%train --session s --keep-above 1k\\nbig = [os.getcwd()] * 900")
facts = [kernel.value("seen"), kernel.command("get")["bytes_sent"], kernel.value("big[0]"), cell.warnings]
kernel.run("%train end s\\n%train clean --all")
kernel.close()
print(json.dumps([*facts, os.stat("data.bin").st_ino, open("out.txt").read()]))
"""


@cluster
@needs_python
def test_kernel_on_the_login_node_uses_its_folder_in_place():
    with folder_on(LOGIN) as there:
        printed = ssh(
            LOGIN,
            f"cd {there}; truncate -s 500M data.bin; echo 'WORD = \"mine\"' >helper.py\n"
            "export HOME=$PWD/home; mkdir home\n"
            f"PYTHONPATH={Path(__file__).parents[2]} {HOST_PYTHON} - <<'END'\n{ON_THE_LOGIN_NODE}END",
        )
    (inode, node, has_private), sent, folder, said, own_inode, written = json.loads(printed.splitlines()[-1])
    assert (inode, has_private, folder, said, written) == (own_inode, False, there, "", "mine")
    assert (node != LOGIN, sent < 100_000) == (True, True)


@cluster
@pytest.mark.skipif(not IMAGE, reason="needs TEST_APPTAINER_IMAGE")
def test_image_runs_through_apptainer(kernel):
    assert "needs Apptainer, Singularity or Pyxis" in kernel.refusal(
        f"%%train --image {IMAGE} --setup PATH=/usr/bin:/bin\n1"
    )
    with folder_on(LOGIN) as there:
        ssh(LOGIN, f"echo -n rows >{there}/data; pip download --quiet --dest {there} six")
        cell = kernel.run(
            f"%%train --image {IMAGE} --setup 'PATH=$PATH:{APPTAINER}' --data {there}:/mnt:ro --packages six "
            "--env PIP_NO_INDEX=1 --env PIP_FIND_LINKS=/mnt\n"
            "import os, six; print(os.environ['APPTAINER_CONTAINER'], open('/mnt/data').read())"
        )
    assert (cell.stdout, cell.stderr) == (f"{IMAGE} rows\n", "")


def test_gpus_are_counted_by_type_as_sinfo_spells_them():
    text = (
        "a |gpu* |mixed |1:00 |gpu:a100:2(S:0-1),gpu:v100:4 |gpu:a100:1(IDX:0),gpu:v100:0(IDX:N/A)\n"
        "b |gpu* |drained |1:00 |gpu:4,shard:8 |gpu:(null):2(IDX:0,3)\nc |cpu |idle |infinite |(null) |gpu:0\n"
    )
    a, b, c = capacity.capacity(text, "").machines
    assert [(pool.resource, pool.total, pool.free) for pool in a.pools] == [("a100", 2, 1), ("v100", 4, 4)]
    assert (b.status, [(pool.total, pool.allocated, pool.free) for pool in b.pools], c.pools) == (
        "Drained",
        [(4, 2, 0)],
        [],
    )
