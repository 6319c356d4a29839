"""A warm run gives what a cold one gives."""

import re
import sys

import psutil
import pytest

from jupyter_trainer.workers.pools import pools
from tests.support.backends import leftovers
from tests.support.kernel import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are kept warm only on Linux")
# It stands in for a library that is preloaded, and tells when and how it was imported.
LIBRARY = "import os\nimported_by, threads, release = os.getpid(), os.environ.get('THREADS'), 1\n"
PROBE = "import os, seaborn; facts = [seaborn.imported_by != os.getpid(), seaborn.threads, seaborn.release]"


@pytest.fixture
def library(tmp_path):
    (tmp_path / "site-packages").mkdir()
    (path := tmp_path / "site-packages/seaborn.py").write_text(LIBRARY)
    return path


@pytest.fixture
def probe(library, new_kernel):
    """Gives whether the library was preloaded, and the THREADS and release that it has."""
    kernel = new_kernel(PYTHONPATH=str(library.parent), PYTHONDONTWRITEBYTECODE="1")

    def run(before="", options=""):
        run.cell = kernel.run(f"%%train --out facts {options}\n{before}\n{PROBE}")
        return kernel.value("facts")

    run.kernel = kernel
    return run


@pytest.mark.slow
def test_each_run_has_a_new_process_and_sees_what_has_changed(probe, library, folder):
    assert probe("import seaborn, builtins; seaborn.release += 1; builtins.left = 1") == [True, None, 2]
    assert probe("import builtins; assert not hasattr(builtins, 'left')") == [True, None, 1]
    assert len(probe.kernel.command("top job")["warm"]) <= 1
    for number in (1, 2):
        (folder / "mine.py").write_text(f"number = {number}")
        probe.kernel.run(f"wanted = {number}")
        assert probe(f"import mine; assert mine.number == wanted == {number}")[0]
    library.with_name("newcomer.py").touch()
    assert probe("import newcomer")[0]
    library.write_text(LIBRARY + "release = 3")
    assert probe() == [True, None, 3]
    (folder / "seaborn.py").write_text(LIBRARY + "release = 'mine'")
    assert probe() == [False, None, "mine"]


@pytest.mark.slow
def test_only_a_module_further_up_the_path_is_a_shadow(probe, tmp_path):
    """The other is as in a virtual environment that lies over another."""
    (other := tmp_path / "other/site-packages").mkdir(parents=True)
    (other / "seaborn.py").write_text(LIBRARY + "release = 'other'")
    probe.kernel.run(f"import sys; sys.path.append({str(other)!r})")
    assert probe() == [True, None, 1]
    assert "cold" not in probe.kernel.run("%train get").said()
    probe.kernel.run("sys.path.insert(0, sys.path.pop())")
    assert probe() == [False, None, "other"]
    assert f"imported ahead, as {other}/seaborn.py has the name" in probe.kernel.run("%train get").said()


@pytest.mark.slow
def test_environment_is_set_before_imports(probe, folder):
    assert probe("import os; os.environ['RANK'], os.environ.get('A'), 'B' in os.environ") == [True, None, 1]
    assert probe("import os; os.environ['THREADS'] = '1'") == [False, "1", 1]
    (folder / "settings.py").write_text("import os\nos.environ.setdefault('THREADS', '2')")
    assert probe("import settings") == [False, "2", 1]
    assert "as settings.py may write os.environ" in probe.kernel.run("%train get").said()
    probe.kernel.run("from os import environ as env\ndef prepare(): env.update(THREADS='3')")
    assert probe("prepare()") == [False, "3", 1]
    assert probe(options="--env THREADS=4") == [True, "4", 1]
    probe.kernel.run("%env THREADS=5")
    assert probe() == [True, "5", 1]
    assert probe(options="--keep-warm 0") == [False, "5", 1]


@pytest.mark.slow
def test_warm_job_inherits_what_a_cold_one_does(new_kernel):
    kernel = new_kernel()
    show = "\nos.umask(mask := os.umask(0o22))"
    show += "\nprint(mask, resource.getrlimit(resource.RLIMIT_NOFILE)[0], os.nice(0), os.environ.get(name))"
    kernel.run("import os, resource; name = 'TORCHINDUCTOR_CACHE_DIR'")
    seen = set()
    for change, options in (
        ("pass", ""),
        ("os.umask(0o77)", ""),
        ("resource.setrlimit(resource.RLIMIT_NOFILE, (900, 900))", ""),
        ("os.nice(1)", ""),
        ("pass", "--env TORCHINDUCTOR_CACHE_DIR=/one"),
        ("os.environ[name] = '/other'", ""),
    ):
        kernel.run(change)
        seen.add(warm := kernel.run(f"%%train {options}{show}").stdout)
        assert warm == kernel.run(f"%%train {options} --keep-warm 0{show}").stdout
    assert len(seen) == 6


@pytest.mark.parametrize(
    ("habit", "output"),
    [
        ("import sys, types; sys.modules['torch.cuda'] = types.SimpleNamespace(is_initialized=lambda: True)", ""),
        ("import threading, time; threading.Thread(target=time.sleep, args=(60,), daemon=True).start()", ""),
        ("print('hello')", "hello\n"),
    ],
    ids=["starts CUDA", "starts a thread", "prints"],
)
@pytest.mark.slow
def test_library_that_a_fork_would_harm_is_imported_by_the_job(probe, library, habit, output):
    library.write_text(LIBRARY + habit)
    assert [probe()[0], probe()[0], probe.cell.stdout] == [False, False, output]
    assert "as importing seaborn fails, prints" in probe.kernel.run("%train get").said()


@pytest.mark.slow
def test_unseeded_generators_differ_between_runs_and_files_are_flushed(new_kernel, folder):
    kernel, draws = new_kernel(), []
    for _ in range(2):
        cell = "import numpy.random, atexit; print(numpy.random.rand()); file = open('log', 'a'); file.write('x')"
        draws.append(kernel.run(f"%%train --no-return\n{cell}; atexit.register(print, 'bye')").stdout.split())
    assert draws[0][0] != draws[1][0]
    assert (draws[0][1], (folder / "log").read_text()) == ("bye", "xx")


def test_local_workers_are_shown_and_end_when_idle_or_cleaned(kernel):
    for option, ending in (("--keep-warm 1s", "pass"), ("", "%train clean")):
        cell = kernel.run(f"%%train {option}\nimport numpy, psutil\nserver = psutil.Process().ppid()")
        server = psutil.Process(kernel.value("server"))
        if not option:
            (warm,) = eventually(lambda: kernel.command("top job")["warm"])
            assert (warm["backend"], warm["has"], 200 < warm["ends_in_s"] <= 300) == ("local", "numpy", True)
            assert warm["name"] in kernel.run("%train top job").said()
        cell = kernel.run(ending)
        eventually(lambda server=server: not server.is_running())
        assert not kernel.command("top job")["warm"]
    assert "Ended 1 warm instance." in cell.said()


def test_large_array_is_stored_once_and_its_changes_come_back(kernel, home):
    kernel.run("import numpy as np; big = np.arange(10_000_000.0); view = big[-5:]")
    kernel.run("%%train --nproc 2 --name first\nbig[[0, -1]] = -1; part = big[:2]")
    assert kernel.value("[list(big[:2]), view[-1], np.shares_memory(part, big), big[1:-1].min()]") == [
        [-1, 1],
        -1,
        True,
        1,
    ]
    kernel.run("%%train\ntotal = big.sum()")
    assert kernel.command("get")["bytes_sent"] < 10_000
    assert kernel.value("bool(total == big.sum())")
    kernel.run("big[5_000_000] = 0\nget_ipython().run_cell_magic('train', '--store-size 20M', 'total = big.sum()')")
    assert kernel.value("bool(total == big.sum())")
    assert 4 << 20 < kernel.command("get")["bytes_sent"] < 5 << 20
    assert 15e6 < sum(path.stat().st_size for path in (home / "data").iterdir()) <= 20e6
    kernel.run("%train pull first")
    assert kernel.value("[big[0], big[5_000_000]]") == [-1, 5_000_000]
    kernel.run("%train clean --all")
    assert not list((home / "data").iterdir())


@pytest.mark.backends("local", "folders", "docker")
@pytest.mark.usefixtures("libraries")
@pytest.mark.ci_on("local", "folders")
def test_inputs_and_results_are_freed_without_a_collection(kernel):
    kernel.run("import gc, weakref, numpy as np; gc.disable(); x = np.ones(100_000)")
    kernel.run("%%train --dry-run\ny = x + 1")
    kernel.run("%%train\ny = x + 1")
    kernel.run("both = weakref.ref(x), weakref.ref(y); del x, y")
    assert kernel.value("[[each() is None for each in both], gc.enable()]") == [[True, True], None]


def instances(backend, pool):
    return leftovers(backend, f"jupyter-trainer/id={pool.record.id}")


@pytest.mark.backends("folders", "docker", "podman", "kubernetes")
@pytest.mark.slow
@pytest.mark.ci_on("folders", "kubernetes")
def test_remote_instances_are_used_again_with_an_empty_folder_and_the_data_that_they_have(kernel, backend, folder):
    cell = (
        "%%train --keep-warm 5m --nodes 2\nimport os, socket, mine\n"
        "facts = [socket.gethostname(), os.popen('ls').read(), mine.number, len(data), os.getpid()]\n"
        "print(not os.system('END=FT; TEST -E LE$END'.lower())); open('LEFT'.lower(), 'w').close()"
    )
    kernel.run("import os; data = os.urandom(3_000_000)")
    runs = []
    for number in (1, 2):
        (folder / "mine.py").write_text(f"number = {number}")
        kernel.run("import sys; sys.modules.pop('mine', None);")
        assert kernel.run(cell).stdout.count("False") == 2
        runs.append([*kernel.value("facts"), kernel.command("get")["bytes_sent"]])
    (first, second), (pool,) = runs, pools()
    assert (second[:2], second[2:4], second[4] != first[4]) == (first[:2], [2, 3_000_000], True)
    assert first[5] > 3_000_000 > 100_000 > second[5]
    assert kernel.attempt("%%train --keep-warm 5m --nodes 2\n1 / 0").error[0] == "ZeroDivisionError"
    assert [(each["name"], each["nodes"]) for each in kernel.command("top job")["warm"]] == [(pool.name, 2)]
    assert pool.name not in kernel.run("%train list").said()
    assert instances(backend, pool)
    kernel.run("%train clean")
    eventually(lambda: not instances(backend, pool))


@pytest.mark.backends("docker")
@pytest.mark.thorough
def test_pool_fits_one_shape_is_replaced_if_it_has_died_and_ends_from_the_inside(kernel, backend):
    def run(options):
        kernel.run(f"%%train {options}\nimport os, socket; facts = socket.gethostname(), os.environ.get('KEY')")
        return kernel.value("facts")

    kernel.run("%env KEY=one")
    first = run("--keep-warm 5m --secret-env KEY")
    (pool,) = pools()
    pool.backend.remove(pool)
    second = run("--keep-warm 5m --secret-env KEY")
    (pool,) = pools()
    kernel.run("%env KEY=two")
    third = run("--keep-warm 1s --secret-env KEY")
    kernel.run("del os.environ['KEY']")
    assert ([first[1], second[1], third[1]], len({first[0], second[0], third[0]})) == (["one", "one", "two"], 3)
    (brief,) = (each for each in pools() if each.name != pool.name)
    eventually(lambda: instances(backend, brief)[0]["State"] == "exited")
    assert [each["name"] for each in kernel.command("top job")["warm"]] == [pool.name]
    assert not instances(backend, brief)
    assert "Give --keep-warm 0" in kernel.refusal("%%train --keep-warm 1m --keep-instances\n1")


def test_clean_counts_shared_data_once(kernel):
    kernel.run("import os; data = os.urandom(20_000_000)")
    for _ in range(3):
        kernel.run("%%train\nlen(data)")
    assert re.search(r"Removed 3 jobs and freed 2\d\.\d MB", kernel.run("%train clean --all").said())


NOTE_REQUESTS = """
import threading
from jupyter_trainer.runtime.protocol.connection import SharedChannel
from jupyter_trainer.runtime.protocol.wire import Channel
requests = []
def noting(method):
    def note(channel, message, *more, **options):
        if threading.current_thread().name.startswith("job "):
            requests.append(message.get("kind", "more") if type(message) is dict else "handshake")
        return method(channel, message, *more, **options)
    return note
SharedChannel.send, Channel.authenticate = noting(SharedChannel.send), noting(Channel.authenticate)
"""


@pytest.mark.backends("folders", "docker", "kubernetes", on_hosts=False)
@pytest.mark.parametrize("options", ["--keep-warm 1m", pytest.param("--session s", marks=pytest.mark.slow)])
@pytest.mark.ci_on("folders")
@pytest.mark.slow
def test_warm_job_asks_only_for_its_news_and_its_release(new_kernel, backend, options):
    kernel = new_kernel()
    kernel.run(NOTE_REQUESTS + "count = 0")
    kernel.run(f"%%train {options} --as first\ncount += 1")

    def requests_of_a_job():
        kernel.run("requests.clear(); before = count")
        assert kernel.run(f"%%train {options} --as job\ncount += 1; print('counted')").stdout == "counted\n"
        assert kernel.value("count - before") == 1
        return set(kernel.value("requests"))

    assert requests_of_a_job() == {"enter", "sync", "release"}
    assert kernel.value("job.instances[0].node") == kernel.value("first.instances[0].node")
    assert kernel.attempt(f"%%train {options}\ncount = -1; raise KeyError('back')").error == ("KeyError", "'back'")
    kernel.run(f"%%train {options}\nimport os; open('made', 'w').write('file'); large = os.urandom(300_000)")
    assert kernel.value("[count, open('made').read(), len(large)]") == [-1, "file", 300_000]
