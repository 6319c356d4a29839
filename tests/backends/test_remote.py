"""What every backend must do whose instances have folders of their own."""

import json
import os
import re

import pytest
import yaml

from tests.support.backends import KUBECONFIG, REMOTE, cdi_lock, leftovers, selector
from tests.support.kernel import eventually

pytestmark = pytest.mark.backends(*REMOTE)
on_one = pytest.mark.backends("folders")
"""For what happens above the backend."""
on_an_engine = pytest.mark.backends("docker")
on_all = pytest.mark.backends("folders", *REMOTE)

UNTIL_INTERRUPTED = "import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [2]); print('one'); signal.sigwait([2])"
CLASSES = """
import abc, collections, dataclasses, enum, functools, typing
class Mode(enum.Enum):
    FAST = 1
@dataclasses.dataclass(frozen=True)
class Base:
    mode: Mode = Mode.FAST
@dataclasses.dataclass(frozen=True, order=True)
class Config(Base):
    layers: list = dataclasses.field(default_factory=list, repr=False)
    limit: typing.ClassVar[int] = 3
@dataclasses.dataclass(slots=True)
class Score:
    value: float = 0
@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: int
    y: int
    unit: "typing.ClassVar[str]" = "m"
class Planet(enum.Enum):
    EARTH = (1, 2)
    def __init__(self, mass, radius):
        self.mass = mass
@typing.runtime_checkable
class Sized(typing.Protocol):
    def area(self): ...
origin = Point(0, 1)
class Pair(typing.NamedTuple):
    left: int
    right: int = 2
    def total(self):
        return sum(self)
class Shape(abc.ABC):
    @abc.abstractmethod
    def area(self): ...
class Square(Shape):
    def area(self):
        return [side * scale for side in (super().area() or 2,)]
def counted(function):
    @functools.wraps(function)
    def wrapper(*args):
        calls.append(args)
        return function(*args)
    return wrapper
@counted
def double(x):
    return 2 * x
scale, calls, score, ops = 5, [], Score(), [lambda x: x + 1, lambda x: x - 1]
"""


def assert_nothing_is_left(backend, home, job):
    eventually(lambda: not leftovers(backend, selector(home, job)))


@pytest.mark.ci_on("docker", "podman", "kubernetes")
def test_files_go_in_and_come_back(kernel, folder, backend, home):
    for name in ("data/a.csv", "data/.hidden", "unnamed.txt", "extra/b.bin", "lib/deep.py", "parts/p1.txt", ".env"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("1")
    (folder / "steps.py").write_text("from lib import deep")
    (folder / "out").mkdir()
    kernel.run("import pathlib, types; cfg = types.SimpleNamespace(data=pathlib.Path('data').absolute())")
    cell = kernel.run(
        "%%train --name files --nodes 2 --include extra --exclude '*.tmp'\nimport glob, os, steps\n"
        "seen = sorted(name[2:] for name in os.popen('find . -type f ! -name *.pyc').read().split())\n"
        "assert cfg.data.is_dir() and glob.glob('parts/p*.txt') and os.path.exists('.env')\n"
        "for name in ('out/$(id) 学.pt', 'data/a.csv', 'scratch.tmp'): "
        "pathlib.Path(name).write_text(os.environ['RANK'])"
    )
    assert kernel.value("seen") == [
        "data/.hidden",
        "data/a.csv",
        "extra/b.bin",
        "lib/deep.py",
        "parts/p1.txt",
        "steps.py",
    ]
    assert [(folder / name).read_text() for name in ("out/$(id) 学.pt", "data/a.csv")] == ["0", "0"]
    assert not (folder / "scratch.tmp").exists()
    assert "Node 1 wrote" in cell.warnings
    assert (home / "jobs/files/nodes/1/data/a.csv").read_text() == "1"
    assert_nothing_is_left(backend, home, "files")


@on_one
def test_file_that_changed_here_is_never_overwritten(kernel, folder, cli):
    (folder / "notes.txt").write_text("old")
    kernel.run(
        "%%train --background --as job --name run\nfor name in ('notes.txt', 'new.txt'): open(name, 'w').write('job')"
    )
    (folder / "notes.txt").write_text("mine")
    kernel.run("job.wait()")
    assert not (folder / "new.txt").exists()
    cli("pull", "run")
    assert [(folder / name).read_text() for name in ("notes.txt", "notes.run.txt", "new.txt")] == ["mine", "job", "job"]


@on_one
def test_output_folder_that_is_not_sent_stays_here_and_gets_what_the_job_writes(kernel, folder):
    (folder / "out").mkdir()
    (folder / "out/b").write_text("old")
    body = "from os import listdir; seen = listdir('out')\nfor _name in 'ab': open('out/' + _name, 'w').write('new')"
    cell = kernel.run(f"%%train --no-send out\n{body}")
    assert (kernel.value("seen"), (folder / "out/b").read_text(), cell.warnings) == ([], "new", "")
    assert cell.said("status").endswith("Brought back seen, out/ (2 files).")


# On loopback, a transfer could be over before the cell has looked at it.
METERED_LINK = """
import os, time, zlib
from jupyter_trainer.runtime.protocol import wire
sent, sizes, send, receive = os.urandom(200_000_000), [], wire.Channel.send, wire.Channel.receive
def slow_send(self, head, body=b""):
    sizes.append(len(body)); time.sleep(len(body) / 1e8); send(self, head, body)
def slow_receive(self):
    head, body = receive(self); time.sleep(len(body) / 1e8); return head, body
wire.Channel.send, wire.Channel.receive = slow_send, slow_receive
"""


@on_all
@pytest.mark.thorough
def test_large_payload_shows_progress_and_crosses_the_link_once(kernel):
    kernel.run(METERED_LINK)
    try:
        cell = kernel.run("%%train --nodes 2\nprint(zlib.crc32(sent)); back = sent[::-1]")
    finally:
        kernel.run("wire.Channel.send, wire.Channel.receive = send, receive")
    assert cell.stdout.count(f"] {kernel.value('zlib.crc32(sent)')}\n") == 2
    assert kernel.value("back[::-1] == sent")
    assert 200e6 < kernel.value("sum(sizes)") < 201e6
    # Some of the results may have come ahead, while the rest was stored.
    for verb, total in (("Sending", "200.0"), ("Fetching", "[0-9.]+")):
        assert any(re.search(f"{verb} ▕█+░+▏ [0-9.]+ MB of {total} MB", text) for text in cell.statuses)


@on_all
@pytest.mark.slow
@pytest.mark.ci_on("folders")
def test_quiet_job_is_asked_for_news_only_now_and_then(new_kernel):
    kernel = new_kernel()
    kernel.run(
        "import time; from jupyter_trainer.workers.mirror import Mirror; asked, sync = [], Mirror.sync\n"
        "Mirror.sync = lambda *given, **named: asked.append(time.monotonic()) or sync(*given, **named)"
    )
    kernel.run("%%train\ntime.sleep(2)")
    count, seconds = kernel.value("[len(asked), asked[-1] - asked[0]]")
    assert count < 15 + 3 * seconds


def test_default_image_installs_what_the_cell_needs(kernel, folder):
    (folder / "steps.py").write_text("import six")
    kernel.run("import numpy as np, six, os; ones = np.ones(2); os.environ['MY_SETTING'] = '1'")
    cell = kernel.run("%%train\nimport steps; print(ones.sum(), np.__version__, 'MY_SETTING' in os.environ)")
    versions = kernel.value("[np.__version__, six.__version__, os.environ.pop('MY_SETTING')]")
    assert "numpy=={}, six=={}.".format(*versions) in cell.said("note")
    assert re.search("stay behind: [^.]*MY_SETTING.*--env", cell.said("note"))
    assert cell.stdout == f"2.0 {versions[0]} False\n"


@on_an_engine
@pytest.mark.thorough
def test_own_image_gets_only_what_is_asked_and_names_what_is_missing(kernel):
    kernel.run("import numpy as np; ones = np.ones(2)")
    line = "%%train --image python:3.11-slim"
    assert re.search("cannot load \"ones\".*'numpy'.*--packages numpy==", kernel.refusal(f"{line}\nones"))
    assert "--packages tqdm==" in kernel.attempt(f"{line}\nimport tqdm").traceback
    bar = kernel.run(f"{line} --packages tqdm\nimport time, tqdm\nfor _ in tqdm.trange(3): time.sleep(0.3)").stderr
    assert (bar.count("\n"), "\r 33%" in bar) == (1, True)


@pytest.mark.parametrize("release", ["3.10", "3.12"])
def test_notebook_code_runs_on_another_python(kernel, release):
    kernel.run(CLASSES)
    code = (
        "config = dataclasses.replace(Config(), layers=[1]); score.value = 0.5\n"
        "print(config, Config.limit, score, Pair(1), Pair(1).total(), Square().area(), double(2), "
        "[op(0) for op in ops])\n"
        "@dataclasses.dataclass\nclass Made:\n    size: int = 1\n    def grown(self): "
        "return (lambda: self.size * scale)()\n"
        "made, point = Made(), Point(2, 3)\n"
        "print(origin, Point.unit, Planet.EARTH.mass, isinstance(1, Sized), isinstance(Square(), Sized))"
    )
    after = "print(config == Config(Mode.FAST, [1]), score, point, calls, made, made.grown())"
    in_job = kernel.run(f"%%train --image python:{release}-slim\nimport sys; there = sys.version\n{code}")
    after_job = kernel.run(after)
    assert kernel.value("there").startswith(release)
    kernel.run(CLASSES)
    assert (in_job.stdout, after_job.stdout, in_job.warnings) == (kernel.run(code).stdout, kernel.run(after).stdout, "")


@on_an_engine
def test_function_without_source_cannot_cross_pythons(kernel):
    kernel.run("exec('def hidden(): return 1')")
    message = kernel.refusal("%%train --image python:3.10-slim\nhidden()")
    assert re.search(r"hidden\(\) was compiled by Python 3.1\d.*Python 3.10.*--image", message)


@pytest.mark.ci_on("kubernetes")
def test_gpu_without_a_device_fails_before_the_cell(kernel, backend, tmp_path_factory):
    line = "%%train --gpus 1" + " --runtime-class none" * (backend == "kubernetes")
    with cdi_lock(tmp_path_factory):
        assert "--no-gpu-check" in kernel.refusal(f"{line}\nprint('ran')")
    assert not kernel.cell.stdout
    assert kernel.run(f"{line} --no-gpu-check\nprint('ran')").stdout == "ran\n"


@pytest.mark.ci_on("kubernetes")
def test_limits_and_shared_memory(kernel):
    code = "\nimport shutil; print(shutil.disk_usage('/dev/shm').total)"
    assert int(kernel.run("%%train" + code).stdout) > 1 << 30
    quota = (
        "\nimport os; print(next(open(path).read().split()[0] for path in "
        "('/sys/fs/cgroup/cpu.max', '/sys/fs/cgroup/cpu/cpu.cfs_quota_us') if os.path.exists(path)))"
    )
    assert kernel.run("%%train --shm 96Mi --cpu 0.5" + code + quota).stdout.split() == [str(96 << 20), "50000"]


@pytest.mark.ci_on("docker", "kubernetes")
def test_out_of_memory_is_reported_with_the_limit(kernel):
    hog = "b'x' * 10**9"
    assert "ran out of memory at its limit of 200Mi" in kernel.refusal(f"%%train --memory 200Mi\nbig = {hog}")
    cell = kernel.attempt(
        f"%%train --memory 200Mi\nimport subprocess; subprocess.check_call(['python3', '-c', {hog!r}])"
    )
    assert "ran out of memory at its limit of 200Mi" in cell.said() + cell.traceback


@pytest.mark.ci_on("docker", "podman", "kubernetes")
def test_image_that_does_not_exist_fails_at_once(kernel):
    assert re.search(
        "image no-such-image:1 .*Check --image", kernel.refusal("%%train --image no-such-image:1\n1"), re.DOTALL
    )


@on_all
@pytest.mark.ci_on("folders", "docker", "kubernetes")
def test_secrets_and_users_text(kernel, home):
    kernel.run("import os; os.environ['TOKEN'] = 'hunter' + '2'")
    line = "%%train --name safe --secret-env TOKEN -e 'TEXT=$(TOKEN) $$ `id`'"
    planned = kernel.run(f"{line} --dry-run\n1").said("answer")
    assert list(yaml.safe_load_all(planned[planned.index("---") :]))
    assert "hunter2" not in planned
    assert kernel.run(f"{line}\nprint(len(os.environ['TOKEN']), os.environ['TEXT'])").stdout == "7 $(TOKEN) $$ `id`\n"
    assert not [path for path in (home / "jobs").rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


@on_all
@pytest.mark.plain_on("docker", "kubernetes")
@pytest.mark.ci_on("folders", "docker", "kubernetes")
def test_job_outlives_its_kernel(new_kernel, backend, home):
    first = new_kernel()
    first.run("class Model: weight = 0\nmodel = Model()")
    first.start(f"%%train --name night\n{UNTIL_INTERRUPTED}\nprint('two'); model.weight = 4; open('done', 'w')\n5")
    first.until(lambda cell: cell.stdout)
    first.kill()
    second = new_kernel()
    second.start("%train attach night")
    second.until(lambda cell: cell.stdout)
    second.interrupt()
    cell = second.finish()
    assert (cell.stdout, cell.result, cell.error) == ("one\ntwo\n", "5", None)
    assert second.value("[model.weight, type(model) is Model, __import__('os').path.exists('done')]") == [4, True, True]
    assert_nothing_is_left(backend, home, "night")


@on_all
def test_second_interrupt_kills_and_delete_leaves_nothing(kernel, backend, home):
    kernel.start(f"%%train --name deaf\n{UNTIL_INTERRUPTED}; print('two'); __import__('time').sleep(600)")
    for word in ("one", "two"):
        kernel.until(lambda cell, word=word: word in cell.stdout)
        kernel.interrupt()
    assert "was stopped. Killed" in kernel.finish().error[1]
    assert_nothing_is_left(backend, home, "deaf")
    kernel.run(f"%%train --name doomed --nodes 2 --background\n{UNTIL_INTERRUPTED}")
    label = selector(home, "doomed")
    assert leftovers(backend, label)
    kernel.run("%train delete doomed")
    eventually(lambda: not leftovers(backend, label))


@on_all
@pytest.mark.slow
@pytest.mark.ci_on("ssh")
def test_command_from_a_shell_runs_and_waits_for_its_reader(cli, folder, backend, home):
    (folder / "train.py").write_text(
        "import steps\nfrom jupyter_trainer import this_job\nopen('out', 'w').write(steps.WORD)"
    )
    (folder / "steps.py").write_text(f"WORD = 'done'\nprint('step')\n# {os.urandom(500_000).hex()}")
    cli("submit", "--name", "shell", "python train.py")
    assert cli("attach", "shell") == "step\n"
    assert (folder / "out").read_text() == "done"
    facts = json.loads(cli("get", "--json"))
    assert (facts["backend"], facts["status"], facts["bytes_sent"] > 1e6) == (backend, "Complete", True)
    assert all(row["ok"] for row in json.loads(cli("doctor", "-b", backend, "--json")))
    assert_nothing_is_left(backend, home, "shell")


def test_sdk(kernel, backend):
    config = f"ContainerBackendConfig(container_runtime={backend!r})"
    if backend == "kubernetes":
        config = f"KubernetesBackendConfig(config_file={KUBECONFIG!r})"
    cell = kernel.run(
        "from jupyter_trainer import *\ndef train(base):\n    import os, "
        "six\n    print(os.environ['MODE'], os.environ['RANK'])\n"
        "    open('trained', 'w').close()\n    return base + int(os.environ['WORLD_SIZE'])\nclient = "
        f"TrainerClient(backend_config={config})\n"
        "name = client.train(trainer=CustomTrainer(train, {'base': 40}, image='python:3.11-slim', "
        "num_nodes=2, env={'MODE': 'x'},\n"
        "    packages_to_install=['six'], resources_per_node={'cpu': '400m', 'memory': '512Mi'}))\n"
        "print(client.wait_for_job_status(name).result(), list(client.get_job_logs(name, step='node-1'))[-1])\n"
        "print(name in [job.name for job in client.list_jobs()]); client.delete_job(name)"
    )
    assert (cell.stdout, os.path.exists("trained")) == ("42 x 1\nTrue\n", True)


@on_one
def test_module_from_another_folder_travels_too(new_kernel, tmp_path):
    (tmp_path / "src/lab").mkdir(parents=True)
    (tmp_path / "src/lab/__init__.py").write_text("from .nets import Net")
    (tmp_path / "src/lab/size").write_text("3")
    (tmp_path / "src/lab/nets.py").write_text("class Net: size = int(open(__file__[:-7] + 'size').read())")
    kernel = new_kernel()
    kernel.run("import sys; sys.path.append('../src'); from lab import Net")
    kernel.run("%%train\nnet = Net()")
    assert kernel.value("[type(net) is Net, net.size]") == [True, 3]


@on_one
def test_files_keep_their_order_and_none_is_lost_in_silence(kernel, folder, home, tmp_path):
    for name in ("../cats/c", "images/dogs/d", "shard_1", "log_a", "log_b", "old/b", "old/a"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("before")
    os.utime(folder / "old/b", (1000, 1000.5))
    (folder / "images/cats").symlink_to(tmp_path / "cats")
    (folder / "images/dogs/loop").symlink_to(folder / "images")
    cell = kernel.run(
        "%%train --name odd --root .\nimport glob, os; run, above = 'a', '../models'\n"
        "print(sorted(glob.glob('images/*/?')), os.path.isdir('images'), glob.glob('shard_*'), "
        "os.path.getmtime('old/b'))\n"
        "for name in ('_'.join(['log', run]), b'caf\\xe9', 'key'): open(name, 'a').write('job')\n"
        "os.chmod('key', 0o600); os.utime('key', (5, 5)); os.remove('old/a')\n"
        "os.system('END=B; ECHO -N JOB >> LOG_$END'.lower());"
    )
    assert cell.stdout == "['images/cats/c', 'images/dogs/d'] True ['shard_1'] 1000.5\n"
    key = (folder / "key").stat()
    assert (key.st_mtime, key.st_mode & 0o777) == (5, 0o600)
    logs = (folder / "log_a", folder / "log_b", home / "jobs/odd/replaced/log_b")
    assert [path.read_text() for path in logs] == ["beforejob", "job", "before"]
    for text in ("has replaced log_b", "stay behind: caf?", "has deleted old/a", "neither way: ../models"):
        assert text in cell.said()
