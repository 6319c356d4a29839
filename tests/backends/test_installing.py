"""What a host installs is chosen for it, from the indexes that the notebook knows, and is never left half done.

The drivers are stand-ins for `nvidia-smi`, and the builds of torch are tiny wheels with its name.
"""

import io
import os
import re
import subprocess
import sys
import tarfile

import pytest

from jupyter_trainer.runtime.worker.packages import builds
from tests.support.backends import SSH_CONFIG, configure, host_of, ssh
from tests.support.hosts import folder_on, with_ssh
from tests.support.kernel import eventually
from tests.support.packages import install, serving, wheel

MAC, LINUX = "cp311-abi3-macosx_14_0_arm64", f"cp310-abi3-manylinux_2_17_{os.uname().machine}"
TORCH = "2.13.99"
STUB_OF_LIBCUDA = "int cuDeviceGetCount() { return 0; }"
on_ssh = pytest.mark.backends("ssh")


@pytest.fixture
def there(backend):
    """A folder on the host that has our files, and whose programs a job finds first."""
    with folder_on(host_of(backend)) as folder:
        configure(host_dir=folder)
        yield folder


def put(backend, path, text):
    ssh(host_of(backend), f"cat >{path} <<'END'\n{text}\nEND\nchmod +x {path}")


def give_driver(backend, there, driver, condition="true"):
    answers = f"*driver_version*) echo {driver}.54.03;; *compute_cap*) echo 8.0;; *) exit 1;;"
    put(backend, f"{there}/nvidia-smi", f'#!/bin/sh\n{condition} || exit 6\ncase "$1" in {answers} esac')
    return f"--env PATH={there}:/usr/bin:/bin"


@pytest.fixture
def mac_with_torch(kernel_with_site, site, tmp_path):
    """A kernel whose torch is a Mac's, and that reaches the others where PyTorch and PyPI have them."""

    def files(flavour, cuda):
        return {"jt_torch.py": f"FLAVOUR = {flavour!r}", "torch/version.py": f"cuda: str | None = {cuda!r}"}

    install(site, "torch", None, version=TORCH, tag=MAC, more=files("mac", None))
    for flavour, cuda in {"": "13.0", "cu126": "12.6", "cpu": None}.items():
        folder, local = tmp_path / (f"whl/{flavour}/torch" if flavour else "pypi"), flavour and f"+{flavour}"
        needs = [f"nvidia-jt-{cuda[:2]}; sys_platform == 'linux'"] if cuda else []
        wheel(folder, "torch", TORCH + local, None, tag=LINUX, requires=needs, more=files(flavour, cuda))
        wheel(tmp_path / "pypi", f"nvidia_jt_{(cuda or '00')[:2]}", "1")
    with serving(tmp_path) as server:
        yield kernel_with_site(PIP_FIND_LINKS=str(tmp_path / "pypi"), **{builds.INDEX_VARIABLE: f"http://{server}/whl"})


SHOW_BUILD = (
    "import jt_torch, pkgutil\n"
    "print(jt_torch.FLAVOUR or 'PyPI', *(each.name for each in pkgutil.iter_modules() if 'nvidia' in each.name))"
)


@on_ssh
def test_build_of_torch_suits_the_hosts_driver(mac_with_torch, there):
    kernel = mac_with_torch
    assert kernel.run(f"%%train\n{SHOW_BUILD}").stdout == "cpu\n"
    path = give_driver("ssh", there, 580)
    assert kernel.run(f"%%train {path}\n{SHOW_BUILD}").stdout == "PyPI nvidia_jt_13\n"
    assert kernel.run(f"%%train {path} --gpus 0\n{SHOW_BUILD}").stdout == "cpu\n"
    give_driver("ssh", there, 535)
    assert kernel.run(f"%%train {path}\n{SHOW_BUILD}").stdout == "cu126 nvidia_jt_12\n"
    assert kernel.run(f"%%train {path} --packages six --name more\n{SHOW_BUILD}").stdout == "cu126 nvidia_jt_12\n"
    assert "torch-" not in kernel.run("%train logs more").stdout, "it was not installed again"
    give_driver("ssh", there, 470)
    message = kernel.refusal(f"%%train {path}\n{SHOW_BUILD}")
    assert "its CUDA 13 needs a driver of 580 or later, and the job has 470" in message


@on_ssh
@pytest.mark.thorough
def test_host_without_pip_is_lent_one_to_get_torch_from_its_own_index(mac_with_torch, there, tmp_path):
    host = host_of("ssh")
    wheels = [*tmp_path.glob("whl/*/torch/*.whl"), *tmp_path.glob("pypi/*.whl")]
    subprocess.run(["scp", "-qF", SSH_CONFIG, *wheels, f"{host}:{there}"], check=True)
    hiding = "import sys; sys.modules['ensurepip'] = None"
    ssh(host, f'python3 -m venv --without-pip {there}/v; cd {there}/v/lib/*/site-*; echo "{hiding}" >no.pth')
    line = (
        f"%%train {give_driver('ssh', there, 535)} --setup 'PATH={there}/v/bin:{there}:$PATH' -e PIP_FIND_LINKS={there}"
    )
    assert mac_with_torch.run(f"{line}\n{SHOW_BUILD}").stdout == "cu126 nvidia_jt_12\n"
    log = mac_with_torch.run("%train logs").stdout
    assert re.search(r"From the notebook: pip-\S+\n", log)
    assert f"Successfully installed nvidia-jt-12-1 torch-{TORCH}+cu126" in log.replace("_", "-")


@pytest.mark.backends("slurm")
@pytest.mark.thorough
def test_login_node_takes_the_most_compatible_build_and_the_node_checks_it(mac_with_torch, there):
    kernel, on_a_node = mac_with_torch, '[ "$SLURM_JOB_ID" ]'
    path = give_driver("slurm", there, 580, on_a_node)
    # The test bed's GPUs have no driver to load.
    ssh(host_of("slurm"), f"echo '{STUB_OF_LIBCUDA}' | gcc -shared -xc - -o {there}/libcuda.so.1")
    line = f"%%train {path} --env LD_LIBRARY_PATH={there} --gpus 1"
    assert kernel.run(f"{line}\n{SHOW_BUILD}").stdout == "cu126 nvidia_jt_12\n"
    ssh(host_of("slurm"), f"sed -i s/8.0/10.0/ {there}/nvidia-smi")
    assert kernel.run(f"{line}\n{SHOW_BUILD}").stdout == "PyPI nvidia_jt_13\n"


@pytest.mark.backends("docker", "ssh")
@pytest.mark.ci_on("ssh")
def test_notebook_of_another_platform_serves_a_machine_without_index(kernel_with_site, site, tmp_path):
    needs = ["jt-pure", "jt-linux; sys_platform == 'linux' and python_version != '3'"]
    install(site, "jt_fast", "BUILD = 'mac'", tag=MAC, requires=["jt-pure"])
    install(
        site,
        "jt_pure",
        "def main(): print('command')",
        more={"INFO/entry_points.txt": "[console_scripts]\njt=jt_pure:main"},
    )
    for version in ("1.0", "2.0"):
        wheel(tmp_path / "wheels", "jt_fast", version, "BUILD = 'linux'; import jt_linux", tag=LINUX, requires=needs)
    wheel(tmp_path / "wheels", "jt_linux", "1")
    kernel = kernel_with_site(PIP_FIND_LINKS=str(tmp_path / "wheels"))
    code = "import jt_fast, os; print(jt_fast.BUILD, jt_fast.__version__, flush=True); os.system('jt');"
    plan = kernel.run(f"%%train --dry-run\n{code}").said()
    assert "would install 3 packages" in plan
    assert [line.split()[-1] for line in plan.splitlines() if line.startswith("jt-")] == [
        *[str(tmp_path / "wheels")] * 2,
        "notebook",
    ]
    assert kernel.run(f"%%train\n{code}").stdout == "linux 1.0\ncommand\n"


@on_ssh
@pytest.mark.parametrize("told", ["pip", "uv", "requirements"])
def test_private_index_wins_and_its_password_stays_here(new_kernel, folder, tmp_path, there, told):
    wheel(tmp_path / "simple/jt-acme", "jt_acme", "1", "WHOSE = 'ours'")
    strangers = wheel(tmp_path, "jt_acme", "1", "WHOSE = 'a stranger'")
    subprocess.run(["scp", "-qF", SSH_CONFIG, strangers, f"{host_of('ssh')}:{there}"], check=True)
    with serving(tmp_path, "me:hunter2") as server:
        url = f"http://me:hunter2@{server}/simple"
        (tmp_path / "pip.conf").write_text(f"[global]\nindex_url = {url}" if told == "pip" else "")
        (folder / "uv.toml").write_text(f"[[index]]\nurl = '{url}'" if told == "uv" else "")
        (folder / "needs.txt").write_text(f"--extra-index-url {url}\n" * (told == "requirements") + "jt-acme")
        kernel = new_kernel(PIP_CONFIG_FILE=str(tmp_path / "pip.conf"))
        cell = f"%%train -r needs.txt -e PIP_FIND_LINKS={there} --name acme\nimport jt_acme, os; print(jt_acme.WHOSE)"
        # The job looks while its own files are there.
        cell += f"\nos.system('grep -rl hunter' + str(1 + 1) + ' {there}');"
        assert kernel.run(cell).stdout == "ours\n"
    message = kernel.refusal(cell.replace("--name", "--packages jt-other --name"))
    assert "Failed to fetch" in message
    assert "hunter2" not in message + kernel.run("%train logs").stdout


@pytest.mark.backends("folders", "docker", "kubernetes", "ssh", on_hosts=False)
@pytest.mark.parametrize("session", ["none", "s"])
@pytest.mark.slow
@pytest.mark.ci_on("ssh")
def test_large_inputs_stay_here_if_a_package_cannot_be_installed(new_kernel, session):
    kernel = new_kernel()
    kernel.run("""
import os
from jupyter_trainer.runtime.protocol import sync
data, offered, send = os.urandom(40_000_000), [], sync.send
def noting(channel, folder, files, *others, **named):
    offered.extend(files)
    return send(channel, folder, files, *others, **named)
sync.send = noting
""")
    line, chunks = f"%%train --session {session} -e PIP_RETRIES=0", "sum(name.startswith('data/') for name in offered)"
    assert "could not be installed" in kernel.refusal(f"{line} --packages jt-no-such\nn = len(data)")
    assert kernel.value(chunks) == 0
    kernel.run(f"{line} --packages six\nn = len(data)")
    assert kernel.value(f"[n, {chunks} > 0]") == [40_000_000, True]


@on_ssh
def test_each_job_says_which_dependency_it_has_at_another_version(kernel_with_site, site, tmp_path):
    install(site, "jt_top", "import jt_low", requires=["jt-low"])
    install(site, "jt_low", version="2.0", tag=MAC)
    wheel(tmp_path / "wheels", "jt_low", "1.0", tag=LINUX)
    kernel = kernel_with_site(PIP_FIND_LINKS=str(tmp_path / "wheels"))
    for _ in range(2):
        assert "other versions than the notebook: jt-low 1.0 for 2.0." in kernel.run("%%train\nimport jt_top").said()


@on_ssh
def test_doctor_lists_what_a_host_would_install(kernel_with_site, site, there):
    install(site, "jt_used", "#" * 5000)
    kernel = kernel_with_site()
    said = kernel.run("import jt_used\n%train doctor -b ssh -e PIP_NO_INDEX=1 --packages humanize").said()
    assert "box1 would install, once, 2 packages" in said.replace(host_of("ssh"), "box1")
    assert "through the notebook, as it has no index" in said
    assert re.search(r"jt-used +1.0 +5\.\d kB +the notebook", said)
    assert re.search(r"humanize +[\d.]+ +[\d.]+ kB +\S+", said)
    cell = kernel.attempt("%train doctor -b ssh -e PIP_NO_INDEX=1 --packages jt-no-such")
    assert cell.error
    assert "has no index, and the notebook cannot get its packages" in cell.said()
    assert not ssh(host_of("ssh"), f"ls -A {there}")


@on_ssh
def test_install_that_is_cut_off_or_runs_twice_leaves_a_whole_environment(new_kernel, folder, there):
    """The package's build waits for a word, and counts how often it has run."""
    host, built = host_of("ssh"), wheel(folder, "jt_slow", "1", "WORD = 'whole'")
    backend = f"""
import os, shutil, time
def build_wheel(folder, *rest, **others):
    with open("{there}/builds", "a") as file:
        print(os.getppid(), file=file)
    while not os.path.exists("{there}/go"):
        time.sleep(0.05)
    return os.path.basename(shutil.copy("{there}/{built.name}", folder))
"""
    subprocess.run(["scp", "-qF", SSH_CONFIG, built, f"{host}:{there}"], check=True)
    ssh(host, f"mkdir {there}/slow")
    put("ssh", f"{there}/slow/slow.py", backend)
    put("ssh", f"{there}/slow/pyproject.toml", "[build-system]\nrequires=[]\nbuild-backend='slow'\nbackend-path=['.']")
    cell = f"%%train --packages {there}/slow\nprint(__import__('jt_slow').WORD)"
    first, *others = (new_kernel() for _ in range(3))
    first.start(cell)
    pip = eventually(lambda: ssh(host, f"cat {there}/builds", check=False)).split()[0]
    ssh(host, f"kill -9 $(ps -o ppid= -p {pip})")
    assert first.finish().error
    for each in others:
        each.start(cell)
    ssh(host, f"touch {there}/go")
    assert [each.finish().stdout for each in others] == ["whole\n"] * 2
    assert len(set(ssh(host, f"cat {there}/builds").split())) == 2, "one of the two has waited for the other"


@on_ssh
@pytest.mark.thorough
def test_host_without_a_python_that_will_do_is_given_one(new_kernel, tmp_path, there):
    """The download is a stand-in with the host's own program, whose usual names fail as an old Python's do."""
    host, release = host_of("ssh"), f"3.{sys.version_info.minor}"
    real = ssh(host, f"command -v python{release}").strip()
    for name in ("python3", f"python{release}"):
        put("ssh", f"{there}/{name}", "#!/bin/sh\necho '/usr/bin/python3 is Python 3.9' >&2; exit 1")
    env = with_ssh(tmp_path, f'exec $ssh "${{@:1:$#-1}}" env PATH={there}:/usr/bin:/bin sh')
    with serving(tmp_path) as server:
        kernel = new_kernel(UV_PYTHON_INSTALL_MIRROR=f"http://{server}", **env)
        message = kernel.refusal("%%train\n1")
        assert "is Python 3.9" in message
        assert f"Python {release} could not be fetched" in message
        kernel.run("from jupyter_trainer.backends.hosts.python_download import _url_for")
        url = kernel.value(f"_url_for('linux', {os.uname().machine!r}, 'gnu')")
        (path := tmp_path / url.partition(server)[2][1:].replace("%2B", "+")).parent.mkdir()
        program = subprocess.check_output(["ssh", "-F", SSH_CONFIG, host, f"cat {real}"])
        with tarfile.open(path, "w:gz", compresslevel=1) as archive:
            member = tarfile.TarInfo("python/bin/python3")
            member.size, member.mode = len(program), 0o755
            archive.addfile(member, io.BytesIO(program))
        for _ in range(2):
            cell = kernel.run("%%train\nimport sys; print(sys.executable)")
            assert cell.stdout == f"{there}/.jupyter-trainer/python{release}/python/bin/python3\n"
            kernel.run("%train clean --all")
            assert ".jupyter-trainer" not in ssh(host, f"ls -A {there}")
