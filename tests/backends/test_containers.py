"""Docker and Podman."""

import getpass
import hashlib
import json
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from jupyter_trainer import TrainerError
from jupyter_trainer.backends.container import engines, requests
from jupyter_trainer.backends.container.podman import takes_gpu_requests
from jupyter_trainer.options.spec import JobSpec
from tests.support import devices
from tests.support.backends import IS_REQUIRED, cdi_lock, engine, leftovers, package_volumes, selector
from tests.support.faults import Containers
from tests.support.kernel import eventually

on_both = pytest.mark.backends("docker", "podman")


@pytest.fixture
def bare_machine(monkeypatch, tmp_path):
    """No variable and no config names an engine."""

    def forget():
        for name in ("DOCKER_HOST", "DOCKER_CONTEXT", "CONTAINER_HOST", "CONTAINER_CONNECTION"):
            monkeypatch.delenv(name, raising=False)
        for name in ("HOME", "DOCKER_CONFIG", "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR"):
            monkeypatch.setenv(name, str(tmp_path))

    return forget


@pytest.mark.backends("docker")
def test_docker_context_is_followed(bare_machine, tmp_path, cli):
    url = engines.find("docker", None).address.url
    bare_machine()
    meta = tmp_path / "contexts/meta" / hashlib.sha256(b"lab").hexdigest()
    meta.mkdir(parents=True)
    (meta / "meta.json").write_text(json.dumps({"Name": "lab", "Metadata": {}, "Endpoints": {"docker": {"Host": url}}}))
    (tmp_path / "config.json").write_text('{"currentContext": "lab"}')
    assert f"at {url} (Docker context lab)" in cli("doctor", "-b", "container")


@pytest.mark.backends("podman")
def test_rootless_socket_and_default_connection_of_podman_are_found(
    bare_machine, tmp_path_factory, monkeypatch, tmp_path
):
    url = engines.find("podman", None).address.url
    bare_machine()
    runtime = tmp_path_factory.mktemp("r")
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(runtime))
    (runtime / "podman").mkdir()
    (runtime / "podman/podman.sock").symlink_to(url.removeprefix("unix://"))
    assert engines.find("podman", None).address.url == f"unix://{runtime}/podman/podman.sock"
    (tmp_path / "containers").mkdir()
    table = {"Connection": {"Default": "lab", "Connections": {"lab": {"URI": url}}}}
    (tmp_path / "containers/podman-connections.json").write_text(json.dumps(table))
    found = engines.find("podman", None)
    assert (found.address.origin, found.is_podman) == ("Podman connection lab", True)


def test_failure_lists_what_was_tried(monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", "unix:///nowhere/docker.sock")
    monkeypatch.setenv("CONTAINER_HOST", "unix:///nowhere/podman.sock")
    with pytest.raises(TrainerError) as failure:
        engines.find("container", None)
    assert str(failure.value).endswith(
        "--container-host. Tried:\n  unix:///nowhere/docker.sock (DOCKER_HOST): No such file or directory"
        "\n  unix:///nowhere/podman.sock (CONTAINER_HOST): No such file or directory"
    )


@pytest.fixture
def sshd(tmp_path):
    """A server on loopback, and a folder with an `ssh` that has its key."""
    if not os.path.exists("/usr/sbin/sshd") or os.getuid():
        pytest.skip("needs sshd, and root to run it")
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    Path("/run/sshd").mkdir(exist_ok=True)
    settings = [
        f"ListenAddress=127.0.0.1:{port}",
        f"AuthorizedKeysFile={tmp_path}/user.pub",
        "StrictModes=no",
        "PidFile=none",
    ]
    server = subprocess.Popen(
        ["/usr/sbin/sshd", "-D", "-f", os.devnull, "-h", tmp_path / "host", *(f"-o{s}" for s in settings)]
    )
    (tmp_path / "known").write_text(f"[127.0.0.1]:{port} {(tmp_path / 'host.pub').read_text()}")
    wrapper = tmp_path / "ssh"
    wrapper.write_text(
        f'#!/bin/sh\nexec {shutil.which("ssh")} -i {tmp_path}/user -oUserKnownHostsFile={tmp_path}/known "$@"'
    )
    wrapper.chmod(0o755)
    eventually(lambda: not subprocess.run([wrapper, "-p", str(port), "127.0.0.1", "true"], check=False).returncode)
    yield port, tmp_path
    server.terminate()
    server.wait()


@on_both
def test_engine_behind_ssh(backend, sshd, new_kernel):
    port, programs = sshd
    path = engines.find(backend, None).address.url.removeprefix("unix://")
    kernel = new_kernel(PATH=f"{programs}:{os.environ['PATH']}")
    kernel.run("data = bytes(range(256)) * 20_000")
    line = f"%%train --container-host ssh://{getpass.getuser()}@127.0.0.1:{port}{path}"
    assert kernel.run(f"{line}\nprint(len(data)); back = data[::-1]").stdout == "5120000\n"
    assert kernel.value("back[::-1] == data")
    assert "Permission denied" in kernel.refusal(f"%%train --container-host ssh://nobody@127.0.0.1:{port}\n1")


@on_both
@pytest.mark.ci_on("docker", "podman")
def test_image_with_a_user_that_is_not_root(backend, kernel):
    api = engine(backend)
    base = api.create_container("python:3.11-slim")["Id"]
    image = api.commit(base, "trainer-test-user", "1", changes="USER 12345")["Id"]
    api.remove_container(base)
    try:
        cell = kernel.run(
            "%%train --image trainer-test-user:1 --packages six\nimport getpass, os, six\n"
            "getpass.getuser(); open(os.path.expanduser('~/x'), 'w').close(); open('out', 'w').write(str(os.getuid()))"
        )
    finally:
        api.remove_image(image, force=True)
    assert (Path("out").read_text(), cell.warnings) == ("12345", "")


@on_both
@pytest.mark.ci_on("docker", "podman")
def test_data_is_mounted_and_what_is_written_there_is_the_users(kernel, tmp_path):
    shared, fixed = tmp_path / "shared", tmp_path / "fixed"
    for each in (shared, fixed):
        each.mkdir()
    if not os.getuid():
        os.chown(shared, 1234, 1234)
    (fixed / "in").write_text("text")
    cell = kernel.attempt(
        f"%%train --data {shared}:/mnt --data ../fixed:/in:ro\nimport os, shutil\n"
        "os.mkdir('/mnt/run'); shutil.copy('/in/in', '/mnt/run/out'); open('/in/new', 'w')"
    )
    assert "Read-only file system" in cell.error[1]
    assert (shared / "run/out").read_text() == "text"
    assert (shared / "run").stat().st_uid == shared.stat().st_uid
    assert "no such folder" in kernel.refusal("%%train --data ./missing:/mnt\n1")
    assert "no volume of that name" in kernel.refusal("%%train --data missing:/mnt\n1")


@on_both
@pytest.mark.ci_on("docker")
def test_named_volume(backend, kernel):
    name = engine(backend).create_volume(f"trainer-test-{os.getpid()}")["Name"]
    try:
        kernel.run(f"%%train --data {name}:/mnt\nopen('/mnt/x', 'w').write('kept')")
        assert kernel.run(f"%%train --data {name}:/mnt:ro\nprint(open('/mnt/x').read())").stdout == "kept\n"
    finally:
        engine(backend).remove_volume(name)


@on_both
@pytest.mark.ci_on("docker")
def test_results_are_fetched_from_a_container_that_has_stopped_waiting(backend, cli, home, folder):
    cli("submit", "--name", "late", "--hold", "0", "sleep 2; echo done | tee out")
    eventually(lambda: leftovers(backend, selector(home, "late"))[0]["State"] == "exited")
    assert cli("attach", "late") == "done\n"
    assert (folder / "out").read_text() == "done\n"
    assert not leftovers(backend, selector(home, "late"))


@on_both
@pytest.mark.parametrize(
    ("node", "action", "message"), [(0, "kill", "was killed"), (1, "remove", "worker-1 (was|ended)")]
)
@pytest.mark.ci_on("docker")
def test_container_that_is_taken_away(backend, kernel, home, node, action, message):
    kernel.start("%%train --name lost --nodes 2\nimport time; print('in'); time.sleep(600)")
    kernel.until(lambda cell: cell.stdout.count("in") == 2)
    api, label = engine(backend), selector(home, "lost")
    (victim,) = (each["Id"] for each in leftovers(backend, label) if each.get("Names", [""])[0].endswith(f"-{node}"))
    assert api.logs(victim).endswith(b"in\n")
    api.kill(victim) if action == "kill" else api.remove_container(victim, force=True)
    assert re.search(message, kernel.finish().error[1])
    assert not leftovers(backend, label)


@on_both
def test_removal_that_is_refused_for_a_moment_leaves_nothing(backend, kernel, home, tmp_path):
    with Containers(home, tmp_path) as stage:
        stage.set_up(backend, is_cramped=False, has_tokens=False)
        stage.proxy.to_refuse += [rb"DELETE /\S*containers/", rb"DELETE /\S*networks/"]
        stage.proxy.to_refuse += [rb"GET /\S*containers/json", rb"GET /\S*networks/"]
        cell = kernel.run(f"%%train --name {stage.name} --nodes 2 {stage.options}\npass")
        eventually(lambda: not stage.leftovers())
        assert not stage.proxy.to_refuse
        assert "may still be there" not in cell.said("note")


@pytest.mark.backends("docker")
def test_pull_shows_progress_and_an_image_without_python_is_named(kernel):
    api = engine("docker")
    command = ["python3", "-c", (Path(__file__).parents[1] / "support/registry.py").read_text()]
    registry = api.create_container("python:3.11-slim", command, host_config={"NetworkMode": "host"})["Id"]
    api.start(registry)
    image = f"127.0.0.1:{int(eventually(lambda: api.logs(registry, stderr=False)))}/bare:1"
    try:
        assert f"The image {image} has no python3" in kernel.refusal(f"%%train --image {image}\n1")
        assert any(re.match(f"Pulling {image} ▕█+░+▏", text) for text in kernel.cell.statuses)
        api.remove_image(image)
    finally:
        api.remove_container(registry, force=True)


def test_each_engine_is_asked_for_gpus_in_its_own_way():
    spec = JobSpec(nodes=2, gpus=2)
    docker, podman = (
        requests.container(spec, "a", "1", 1, requests.Host(is_podman))["HostConfig"] for is_podman in (False, True)
    )
    assert docker["DeviceRequests"] == [{"DeviceIDs": ["2", "3"], "Capabilities": [["gpu"]]}]
    assert podman["DeviceRequests"] == [{"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=2", "nvidia.com/gpu=3"]}]
    assert [takes_gpu_requests(version) for version in ("4.9.4-rhel", "5.3.2", "5.4.0", "6.0.0")] == [0, 0, 1, 1]


def test_selinux_host_gets_no_relabelling_and_no_privileges(folder):
    host = requests.Host(is_podman=True, is_rootless=True, has_selinux=True)
    plain, mounting = (requests.container(JobSpec(data=data), "a", "1", 0, host) for data in ((), (".:/mnt",)))
    assert plain["HostConfig"].keys() == {"ShmSize"}
    assert mounting["HostConfig"]["Mounts"] == [
        {"Type": "bind", "Source": str(folder), "Target": "/mnt", "ReadOnly": False}
    ]
    assert (mounting["HostConfig"]["SecurityOpt"], mounting["User"]) == (["label=disable"], "0:0")


@on_both
@pytest.mark.parametrize(
    "options", ["--data ../full/data:{folder}/data:ro", "--data ../full:/work --working-dir /work"]
)
def test_sent_files_never_replace_mounted_ones(kernel, folder, tmp_path, options):
    for place, text in ((folder, "sample"), (tmp_path / "full", "all")):
        (place / "data").mkdir(parents=True)
        (place / "data/rows").write_text(text)
    assert kernel.run(f"%%train {options.format(folder=folder)}\nprint(open('data/rows').read())").stdout == "all\n"
    assert (tmp_path / "full/data/rows").read_text() == "all"


def test_boot_archive_ends_at_its_end_mark():
    archive = requests.boot_archive({"file": b"x" * 512}, [])
    assert archive.endswith(b"x" + bytes(1024))


@pytest.fixture
def harmless_gpus(tmp_path_factory):
    """A CDI file that gives Podman two GPUs, each of which is /dev/null under another name."""
    if not (folder := os.environ.get("TEST_CDI_FOLDER")):
        (pytest.fail if IS_REQUIRED else pytest.skip)("needs TEST_CDI_FOLDER")
    nodes = [{"path": f"/dev/nvidia{number}", "type": "c", "major": 1, "minor": 3} for number in range(2)]
    listed = [{"name": str(number), "containerEdits": {"deviceNodes": [node]}} for number, node in enumerate(nodes)]
    (path := Path(folder, "jupyter-trainer-test.json")).parent.mkdir(exist_ok=True)
    with cdi_lock(tmp_path_factory):
        path.write_text(json.dumps({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": listed}))
        yield
        path.unlink()


@pytest.mark.backends("podman")
@pytest.mark.usefixtures("harmless_gpus")
@pytest.mark.thorough
def test_podman_gives_gpus_by_cdi_and_a_driver_is_found_where_gke_mounts_it(kernel, tmp_path, home, cli):
    assert "its driver cannot be loaded: libcuda.so.1: cannot open" in kernel.refusal("%%train --gpus 1\n1")
    driver = devices.stub_driver(tmp_path / "nvidia/lib64").parents[1]
    (driver / "bin").mkdir()
    mount = f"{driver}:/usr/local/nvidia:ro"
    cell = kernel.run(
        f"%%train --gpus 1 --nodes 2 --data {mount} --memory 300Mi --cpu 0.5 --name two --keep-instances -e A=b=c\n"
        "import ctypes, glob, os; ctypes.CDLL('libcuda.so.1')\n"
        "print(*glob.glob('/dev/nvidia*'), os.environ['PATH'].split(':')[-1], os.environ['A'],"
        " os.access('/usr/local/nvidia', os.W_OK))"
    )
    assert sorted(cell.stdout.splitlines()) == [
        f"[rank {n}] /dev/nvidia{n} /usr/local/nvidia/bin b=c False" for n in "01"
    ]
    made = engine("podman").containers(all=True, filters={"label": selector(home, "two")})[0]
    limits = engine("podman").inspect_container(made["Id"])["HostConfig"]
    assert (limits["Memory"], limits["CpuQuota"]) == (300 << 20, 50_000)
    assert "CUDA sees 1 GPU" in cli("doctor", "-b", "podman", "--gpus", "1", "--data", mount)


@pytest.mark.backends("docker")
def test_proxies_of_dockers_config_reach_the_job_beneath_its_own(new_kernel, tmp_path):
    proxies = {"httpProxy": "http://proxy.invalid:1", "httpsProxy": "http://proxy.invalid:2", "noProxy": "inside"}
    (tmp_path / "config.json").write_text(json.dumps({"proxies": {"default": proxies}}))
    cell = new_kernel(DOCKER_CONFIG=str(tmp_path)).run(
        "%%train --env HTTPS_PROXY=http://own.invalid\nimport urllib.request; urllib.request.getproxies()"
    )
    assert eval(cell.result) == {"http": "http://proxy.invalid:1", "https": "http://own.invalid", "no": "inside"}


@on_both
@pytest.mark.thorough
def test_packages_are_installed_once_for_an_image_until_clean(backend, kernel):
    def installs(options=""):
        kernel.run(f"%%train --packages six {options}\nimport six")
        return "Successfully installed" in kernel.run("%train logs").stdout

    assert [installs(), installs("--nodes 2"), installs("--keep-warm 1m")] == [True, False, False]
    assert installs("--image python:3.12-slim")
    kernel.run("%train clean")
    assert package_volumes(backend)
    assert "packages" not in kernel.run("%train data list").said()
    kernel.run("%train clean --all")
    assert not package_volumes(backend)


@pytest.mark.backends("docker")
def test_no_node_sends_a_large_payload_more_than_twice(kernel):
    kernel.run("import hashlib, os; data = os.urandom(20_000_000)")
    kernel.run(
        "%%train --nodes 5 --as job\nsent = int(open('/sys/class/net/eth0/statistics/tx_bytes').read())\n"
        "print(hashlib.md5(data).hexdigest(), sent // len(data))"
    )
    digests, copies = zip(*(line.split()[-2:] for line in kernel.value("job.logs(instance='all')")), strict=True)
    assert set(digests) == {kernel.value("hashlib.md5(data).hexdigest()")}
    assert sorted(copies) == ["0", "0", "0", "2", "2"]
