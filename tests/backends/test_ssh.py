"""What is particular to hosts that are reached by SSH. The tests of all backends run there too."""

import os
import signal
import subprocess
import tempfile

import psutil
import pytest

from tests.faults.test_retries import MODEL, TRAINING
from tests.libraries.test_distributed import train_with_ddp
from tests.support.backends import BOXES, HOST_PYTHON, LOGIN, configure, leftovers, selector, ssh
from tests.support.hosts import config_with, folder_on, own_home
from tests.support.kernel import eventually

pytestmark = pytest.mark.backends("ssh")
on_test_bed = pytest.mark.skipif("TESTBED_SSH_CONFIG" not in os.environ, reason="needs the test bed's hosts")
two_boxes = pytest.mark.skipif(len(BOXES) < 2, reason="needs two TEST_SSH_HOSTS")
BOTH = " ".join(f"--host {box}" for box in BOXES[:2])
NVIDIA_SMI = """#!/bin/sh
case $1 in
  --query-gpu=index,uuid,name*) printf '%s, GPU-%s, Stand-in, 1024, 16384, 5\\n' 0 0 1 1 2 2 ;;
  --query-compute-apps*) echo "GPU-1, 4242" ;;
esac
"""
SLICED_NVIDIA_SMI = """#!/bin/sh
case $1 in
  --query-gpu=index,uuid,name*) echo '7, GPU-7, NVIDIA A100, [N/A], [N/A], [N/A]' ;;
  -L) echo 'GPU 7: NVIDIA A100 (UUID: GPU-7)'; printf '  MIG 3g.20gb     Device  %s: (UUID: MIG-%s)\\n' 0 a 1 b ;;
esac
"""


@two_boxes
@pytest.mark.skipif(not HOST_PYTHON, reason="needs TEST_HOST_PYTHON")
@pytest.mark.usefixtures("libraries")
@pytest.mark.thorough
def test_two_hosts_train_one_model(kernel, home):
    train_with_ddp(kernel, f"{BOTH} --name two", 2)
    assert [each["node"] for each in kernel.command("get two")["instances"]] == BOXES[:2]
    assert not leftovers("ssh", selector(home, "two"))


@pytest.mark.backends("ssh", "slurm")
@pytest.mark.ci_on("ssh")
def test_one_connection_caches_and_nothing_left_after_clean(new_kernel, backend, tmp_path):
    host = BOXES[0] if backend == "ssh" else LOGIN
    with own_home(host, tmp_path) as (home, env):
        kernel = new_kernel(TOKEN="s3cr3t-value", **env)
        kernel.run("import os, six; data = os.urandom(3_000_000)")
        code = "print(len(data), six.__version__, os.environ['TOKEN'][::-1], os.path.getmtime(six.__file__))"
        first, again = (kernel.run(f"%%train --secret-env TOKEN --name {name}\n{code}") for name in "ab")
        assert first.stdout == again.stdout
        assert "Without a --python, the job installs" in first.said()
        assert kernel.command("get b")["bytes_sent"] < 100_000 < 3_000_000 < kernel.command("get a")["bytes_sent"]
        kernel.run("%%train --secret-env TOKEN --background --as job\nimport time; print('up'); time.sleep(600)")
        eventually(lambda: kernel.value("job.logs()") == ["up"])
        assert not ssh(host, f"grep -rls 's3cr3[t]' {home} /proc/*/cmdline", check=False).split()
        assert ssh(host, f"stat -c %a {home}/.jupyter-trainer").split()[-1] == "700"
        kernel.run("job.delete()\n%train clean --all")
        assert ".jupyter-trainer" not in ssh(host, f"ls -A {home}")
        assert len((tmp_path / "logins").read_text().splitlines()) == 1


@pytest.mark.backends("ssh", "slurm")
@pytest.mark.ci_on("ssh")
def test_job_outlives_its_connection_and_its_kernel_and_its_results_wait_on_disk(new_kernel, backend, home):
    host, kernel = BOXES[0] if backend == "ssh" else LOGIN, new_kernel()
    with folder_on(host) as there:
        wait = "while not os.path.exists({!r}): time.sleep(0.05)\n".format
        kernel.start(
            f"%%train --name long\nimport os, time; print('one')\n{wait(f'{there}/a')}"
            f"print('two')\n{wait(f'{there}/b')}answer = 42"
        )
        kernel.until(lambda cell: "one" in cell.stdout)
        for child in psutil.Process(kernel.manager.provisioner.pid).children():
            child.send_signal(signal.SIGKILL)
        ssh(host, f"touch {there}/a")
        assert kernel.until(lambda cell: "two" in cell.stdout).stdout == "one\ntwo\n"
        kernel.kill()
        ssh(host, f"touch {there}/b")
        label = selector(home, "long")
        eventually(lambda: len(leftovers(backend, label)) == 1)
    assert new_kernel().run("%train attach long\nanswer").result == "42"
    eventually(lambda: not leftovers(backend, label))


def test_files_of_the_users_are_never_replaced(kernel, folder):
    (folder / "notes.txt").write_text("the laptop's")
    with folder_on(BOXES[0]) as there:
        ssh(BOXES[0], f"echo -n theirs >{there}/notes.txt")
        cell = kernel.run(f"%%train --working-dir {there}\nprint(open('notes.txt').read())")
        assert (cell.stdout, "uses its own copies of notes.txt" in cell.said()) == ("theirs\n", True)
        cell = kernel.run(f"%%train --data {there}:{there}\nopen('{there}/weights', 'w').write('w');")
        kernel.run("%train clean --all")
        assert (cell.warnings, ssh(BOXES[0], f"cat {there}/*").split()[-1]) == ("", "theirsw")
    assert "declare it as --data /that/path:/that/path" in kernel.refusal("%%train --data ./here:/data\n1")


def test_mig_slices_are_picked_in_place_of_their_gpu(kernel):
    with folder_on(BOXES[0]) as there:
        ssh(BOXES[0], f"cat >{there}/nvidia-smi <<'END'\n{SLICED_NVIDIA_SMI}END\nchmod +x {there}/nvidia-smi")
        # A folder of its own, or it would see the next test's claims on GPUs.
        configure(setup=f"PATH={there}:$PATH", host_dir=there)
        assert "only one MIG slice" in kernel.refusal("%%train --gpus 2\n1")
        assert kernel.run("%%train --gpus 1\nimport os; os.environ['CUDA_VISIBLE_DEVICES']").result == "'MIG-a'"


def test_free_gpus_are_picked_and_shown(kernel):
    with folder_on(BOXES[0]) as there:
        ssh(BOXES[0], f"cat >{there}/nvidia-smi <<'END'\n{NVIDIA_SMI}END\nchmod +x {there}/nvidia-smi")
        configure(setup=f"PATH={there}:$PATH")
        show = "\nimport os, time; print(os.environ['CUDA_VISIBLE_DEVICES'])"
        assert kernel.run(f"%%train --gpus 2{show}").stdout == "GPU-0,GPU-2\n"
        kernel.run(f"%%train --gpus 1 --background --name holder{show}; time.sleep(600)")
        assert kernel.run(f"%%train --gpus 1{show}").stdout == "GPU-2\n"
        message = kernel.refusal(f"%%train --gpus 2{show}")
        assert "1 of 3 are free; GPU 0 is used by job holder; GPU 1 is used by process 4242" in message
        (node,) = kernel.command("top node")["nodes"]
        assert [node[key] for key in ("name", "gpu_model", "gpus_total", "gpus_free")] == [BOXES[0], "Stand-in", 3, 1]


@pytest.mark.backends("ssh", "slurm")
@pytest.mark.ci_on("ssh", "slurm")
def test_setup_and_python_are_the_jobs_and_their_faults_are_named(kernel, backend):
    cell = kernel.run(
        "%%train --setup 'export WORD=\"a b\"; cd /' -e 'OTHER=$x \"y'\n"
        "import os; os.environ['WORD'], os.environ['OTHER']"
    )
    assert cell.result == "('a b', '$x \"y')"
    assert "--setup has failed" in kernel.refusal("%%train --setup 'module load nothing'\n1")
    assert "/nowhere/python" in kernel.refusal("%%train --python /nowhere/python\n1")
    assert "could not be installed" in kernel.refusal("%%train --packages no-such-package-here\n1")
    assert "needs a name as you would give it to ssh" in kernel.refusal("%%train --host=-oProxyCommand=x\n1")
    assert all(each["ok"] for each in kernel.command(f"doctor -b {backend}"))


@two_boxes
@pytest.mark.parametrize("node", [0, pytest.param(1, marks=pytest.mark.thorough)])
def test_model_resumes_after_a_host_has_lost_its_agent(kernel, home, node):
    kernel.run(MODEL)
    kernel.start(f"%%train --name long --retries 1 {BOTH}{TRAINING}")
    kernel.until(lambda cell: cell.stdout.count("waiting") == 2)
    ssh(BOXES[node], f"kill -9 $(cat .jupyter-trainer/jobs/{selector(home, 'long').partition('=')[2]}/{node}/lock)")
    assert not kernel.finish().error
    assert kernel.value("[resumed, model.slope == whole.slope]") == [[1, 15 if node else 10], True]


@on_test_bed
def test_unknown_host_key_is_never_accepted(kernel, tmp_path):
    config = config_with(tmp_path / "config-ssh", f"UserKnownHostsFile {tmp_path}/known", "StrictHostKeyChecking ask")
    message = kernel.refusal(f"%%train --ssh-config {config}\n1")
    assert f"is not known here. Run `ssh -F {config} box1` once in a terminal" in message
    assert not (tmp_path / "known").exists()


@on_test_bed
def test_users_master_connection_spares_the_question_and_stays_open(kernel, tmp_path):
    with tempfile.TemporaryDirectory() as short:
        config = config_with(tmp_path / "config-ssh", f"ControlPath {short}/%C")
        cell = f"%%train -b slurm --host login-mfa --ssh-config {config}\n6 * 7"
        (answer := tmp_path / "answer").write_text("#!/bin/sh\necho 123456")
        answer.chmod(0o755)
        subprocess.run(
            ["ssh", "-F", config, "-fNM", "login-mfa"],
            env=os.environ | {"SSH_ASKPASS": str(answer), "SSH_ASKPASS_REQUIRE": "force"},
            check=True,
        )
        try:
            assert kernel.run(cell).result == "42"
            kernel.run("%train clean --all")
        finally:
            subprocess.run(["ssh", "-F", config, "-O", "exit", "login-mfa"], check=True)
