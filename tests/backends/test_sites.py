"""Hosts and clusters that are set up otherwise than the plainest: other folders, Pythons, defaults and shared homes."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.backends.test_slurm import ADMIN, alone, cluster, needs_python, rows_of  # noqa: F401
from tests.backends.test_ssh import NVIDIA_SMI, on_test_bed
from tests.support.backends import HOST_PYTHON, LOGIN, configure, host_of, selector, ssh
from tests.support.hosts import folder_on, own_home, with_ssh
from tests.support.kernel import eventually

both = pytest.mark.backends("ssh", "slurm")


def put_program(host, path, text):
    ssh(host, f"mkdir -p $(dirname {path}); cat >{path} <<'END'\n{text}\nEND\nchmod +x {path}")


@both
@pytest.mark.ci_on("ssh", "slurm")
def test_host_dir_has_all_our_files_and_clean_spares_the_users(new_kernel, backend, folder, tmp_path):
    host = host_of(backend)
    with own_home(host, tmp_path) as (there, env):
        scratch = f"{there}/my 100% scratch"
        theirs = [f"{name}/mine" for name in ("data", "environments", "jobs", "runtimes")]
        ssh(host, "".join(f"install -D /dev/null '{scratch}/{name}'\n" for name in theirs))
        configure(host_dir="~/my 100% scratch")
        kernel = new_kernel(**env)
        assert "/home/USER/my 100" in kernel.run("%%train --dry-run\n1").said()
        cell = kernel.run("%%train --leave 'big.*'\nimport os; print(os.getcwd()); open('big.bin', 'w').write('1');")
        assert cell.stdout.startswith(f"{scratch}/.jupyter-trainer/jobs/")
        assert ".jupyter-trainer" not in ssh(host, f"ls -A {there}")
        kernel.run("%train clean --all")
        files = ssh(host, f"cd '{scratch}'; find . -type f").splitlines()
        ours = [name for name in files if name.startswith("./.jupyter-trainer/")]
        assert sorted(set(files) - set(ours)) == [f"./{name}" for name in theirs]
        assert f"./.jupyter-trainer/left{folder}/big.bin" in ours
        assert all(name.startswith("./.jupyter-trainer/left/") for name in ours)


@pytest.mark.backends("ssh")
def test_host_dir_that_cannot_be_used_is_named(kernel):
    for path, words in {
        "scratch": "begins with / or ~/",
        "/scratch/$$USER": "variables are not expanded",
        "/a:b": "without a colon",
        "/etc/passwd/mine": "Cannot write in /etc/passwd: Not a directory. Give --host-dir",
    }.items():
        assert words in kernel.refusal(f"%%train --host-dir {path}\n1")
    assert kernel.command("list") == []


@both
def test_python3_that_is_too_old_gives_way(new_kernel, backend, tmp_path):
    host, wanted = host_of(backend), f"python3.{sys.version_info.minor}"
    if not ssh(host, f"command -v {wanted}", check=False):
        pytest.skip(f"needs {wanted} on the host")
    with folder_on(host) as there:
        put_program(host, f"{there}/bin/python3", "#!/bin/sh\necho 9; exit 1")
        ssh(host, f"echo 'PATH={there}/bin:$PATH' >{there}/.profile")
        env = with_ssh(tmp_path, f"""exec $ssh "${{@:1:$#-1}}" env HOME={there} 'PATH={there}/bin:$PATH' sh""")
        kernel = new_kernel(**env)
        assert kernel.run("%%train\nimport sys; print(sys.executable)").stdout.endswith(f"/{wanted}\n")
        assert any(wanted in str(each) for each in kernel.command(f"doctor -b {backend}"))
        kernel.run("%train clean --all")


@cluster
@on_test_bed
def test_ssh_hosts_that_share_a_home_keep_their_gpus_and_processes_apart(new_kernel, home, tmp_path):
    """The second host is a compute node, which has the login node's home and is reached by `srun`."""
    with folder_on(LOGIN) as there:
        put_program(LOGIN, f"{there}/nvidia-smi", NVIDIA_SMI)
        env = with_ssh(
            tmp_path,
            f'[[ ${{@: -2:1}} == other ]] && exec $ssh "${{@:1:$#-2}}" {LOGIN} srun --unbuffered --time=3 sh\n'
            'exec $ssh "$@"',
        )
        kernel = new_kernel(**env)
        options = f"-b ssh --host-dir {there} --setup PATH={there}:$$PATH --gpus 2 --background"
        code = "import os, time; print(os.environ['CUDA_VISIBLE_DEVICES']); time.sleep(600)"
        for host in (LOGIN, "other"):
            kernel.run(f"%%train {options} --host {host} --name on-{host} --as job\n{code}")
            eventually(lambda: kernel.value("job.logs()") == ["GPU-0,GPU-2"])
        # The other host's worker has the id of a process of the user's on this one.
        job_id = selector(home, "on-other").partition("=")[2]
        lock = f"{there}/.jupyter-trainer/jobs/{job_id}/0/lock"
        bystander, worker = ssh(
            LOGIN, f"sleep 60 &>/dev/null </dev/null & echo $!; cat {lock}; echo $! >{lock}"
        ).split()
        kernel.run(
            "from jupyter_trainer.backends import backend_of\n"
            "from jupyter_trainer.jobs.home import find\n"
            f"backend_of(find('on-{LOGIN}')).remove_labelled({job_id!r})"
        )
        ssh(LOGIN, f"kill {bystander} && test -e {lock} && echo {worker} >{lock}")
        kernel.run(f"%train delete on-other\n%train delete on-{LOGIN}")
        assert not ssh(LOGIN, f"ls {there}/.jupyter-trainer/jobs")
        kernel.run("%train clean --all")
        kernel.close()


@cluster
@on_test_bed
def test_options_beat_the_sites_variables_and_text_stays_text(new_kernel, tmp_path):
    site = "SBATCH_PARTITION=preempt SBATCH_OUTPUT=/dev/null SBATCH_ARRAY_INX=0-1 SBATCH_WAIT=1 SBATCH_TIMELIMIT=7"
    kernel = new_kernel(**with_ssh(tmp_path, f'exec $ssh "${{@:1:$#-1}}" env {site} sh'))
    kernel.run(
        """%%train --partition main --sbatch "--job-name=Ada's exp#3 a\\b `id`" --sbatch '-c 2 --mem 900M'\n"""
        "import os, subprocess\n"
        "seen = subprocess.getoutput(f\"squeue -h -j {os.environ['SLURM_JOB_ID']} -o '%j|%P|%l|%C|%m|%K'\")"
    )
    assert kernel.value("seen").split("|") == ["Ada's exp#3 a\\b `id`", "main", "7:00", "2", "900M", "N/A"]


@cluster
@on_test_bed
@pytest.mark.usefixtures("alone")
@pytest.mark.parametrize(
    ("options", "cores"),
    [
        ("--gpus 2", 2),
        ("--gpus 2 --sbatch --cpus-per-gpu=3", 6),
        # It waits for a node that no other test uses.
        pytest.param("--gpus 2 --sbatch --exclusive", 8, marks=pytest.mark.thorough),
        pytest.param("--gpus 2 --sbatch --exclusive --cpu 3", 3, marks=pytest.mark.thorough),
    ],
)
def test_job_has_all_cores_of_its_allocation(kernel, options, cores):
    kernel.run(
        f"%%train {options} --no-gpu-check\nimport os\n"
        "seen = [os.environ[name] for name in ('SLURM_CPUS_ON_NODE', 'SLURM_CPUS_PER_TASK', 'JAX_LOCAL_DEVICE_IDS')]"
    )
    assert kernel.value("seen") == [str(cores), str(cores), "0,1"]


@cluster
@on_test_bed
@pytest.mark.thorough
@pytest.mark.usefixtures("alone")
@pytest.mark.skipif(not ADMIN, reason="needs TEST_SLURM_ADMIN")
def test_job_has_the_sites_share_of_cores_for_its_gpus(kernel):
    name = f"share{os.urandom(3).hex()}"
    settings = ["Nodes=ALL", "Hidden=YES", "DefaultTime=10", "JobDefaults=DefCpuPerGPU=3"]
    subprocess.run([*ADMIN, "scontrol", "create", f"PartitionName={name}", *settings], check=True)
    try:
        cell = kernel.run(f"%%train --partition {name} --gpus 2 --no-gpu-check\n!echo $$SLURM_CPUS_ON_NODE")
        assert cell.stdout.strip() == "6"
    finally:
        removal = [*ADMIN, "scontrol", "delete", f"PartitionName={name}"]
        eventually(lambda: not subprocess.run(removal, capture_output=True, check=False).returncode)


@cluster
@on_test_bed
@pytest.mark.thorough
@pytest.mark.timeout(400)
def test_last_trial_of_an_array_is_requeued_alone(kernel):
    with folder_on(LOGIN) as there:
        kernel.run(
            "%%train --sweep x=[0,1] --retries 1 --as sweep\nimport os, time\n"
            "restarts = os.environ.get('SLURM_RESTART_COUNT', '0')\n"
            f"if x == 0: open('{there}/first', 'w').close()\n"
            f"while not os.path.exists('{there}/first'): time.sleep(0.1)\n"
            "if x == 1 and restarts == '0': os.kill(os.getppid(), 9); time.sleep(60)\n"
            f"if x == 1: open('{there}/last', 'w').close()\n"
            f"while not os.path.exists('{there}/last'): time.sleep(0.1)\n"
            "restarts = int(restarts)"
        )
    assert kernel.value("[row['restarts'] for row in sweep.table()]") == [0, 1]


APPTAINER = """#!/bin/bash
if [[ $2 == pull ]]; then
  [[ $SLURM_JOB_ID || $5 == *missing* ]] && echo 'FATAL: no route to the registry' >&2 && exit 1
  echo "$5" | tee -a ~/pulls >"$4"; exit
fi
while [[ $1 != --bind ]]; do shift; done; while [[ $1 == --bind ]]; do shift 2; done
IMAGE=$(cat "$1") || exit; export IMAGE; shift; exec "$@"
"""


@cluster
def test_registrys_image_is_pulled_once_on_the_login_node_and_a_path_may_be_in_the_home(new_kernel, tmp_path):
    with own_home(LOGIN, tmp_path) as (there, env):
        put_program(LOGIN, f"{there}/bin/apptainer", APPTAINER)
        ssh(LOGIN, f"echo mine >'{there}/my image.sif'")
        configure(setup=f"PATH={there}/bin:$PATH")
        kernel, show = new_kernel(**env), "\nimport os; print(os.environ['IMAGE'])"
        for _ in range(2):
            assert kernel.run(f"%%train --image python:3.11{show}").stdout == "docker://python:3.11\n"
        assert ssh(LOGIN, f"cat {there}/pulls") == "docker://python:3.11\n"
        assert kernel.run(f"%%train --image '~/my image.sif'{show}").stdout == "mine\n"
        assert "no route to the registry" in kernel.refusal("%%train --image missing --image-pull-policy Always\n1")
        assert "begins with / or ~/" in kernel.refusal("%%train --image x.sif\n1")
        kernel.run("%train clean --all")
        assert ".jupyter-trainer" not in ssh(LOGIN, f"ls -A {there}")


@cluster
@needs_python
@pytest.mark.skipif(not find_spec("jax"), reason="needs JAX")
@pytest.mark.parametrize("nproc", [1, pytest.param(2, marks=pytest.mark.thorough)])
def test_jax_joins_the_ranks_of_two_nodes(kernel, nproc):

    cell = kernel.run(
        f"%%train --nodes 2 --nproc {nproc} --python {HOST_PYTHON} --no-return\nimport jax, os\n"
        "jax.distributed.initialize()\n"
        "print([os.environ['RANK'], jax.process_index(), jax.process_count()])"
    )
    for rank in range(2 * nproc):
        assert f"['{rank}', {rank}, {2 * nproc}]" in cell.stdout


@cluster
@on_test_bed
@pytest.mark.thorough
def test_session_that_runs_out_of_memory_between_cells_says_so(kernel):
    with folder_on(LOGIN) as there:
        kernel.run(
            "%%train --session s --memory 200Mi --keep-above 1k --out kept\nimport os\nkept = bytes(10**5)\n"
            "import threading, time\n"
            "def grow():\n"
            f"    while not os.path.exists('{there}/go'): time.sleep(0.05)\n"
            "    return b'x' * int(1e9)\n"
            "threading.Thread(target=grow, daemon=True).start()"
        )
        ssh(LOGIN, f"touch {there}/go")
        eventually(lambda: kernel.command("sessions")[0]["status"] == "Lost")
    assert "memory" in kernel.command("sessions")[0]["reason"]
