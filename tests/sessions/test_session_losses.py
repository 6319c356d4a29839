"""A session never destroys the only copy of a value, and never gives one value for another."""

import os
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from tests.sessions.test_sessions import IN, SMALL, kept, labels, status
from tests.support import devices, faults
from tests.support.backends import HOSTS, LOGIN, REMOTE, configure, leftovers, ssh
from tests.support.kernel import eventually

pytestmark = pytest.mark.slow
on_slurm = pytest.mark.backends("slurm")


@pytest.mark.backends("local", *REMOTE)
@pytest.mark.parametrize("ending", ["end", "idle"])
@pytest.mark.ci_on("local")
def test_what_only_a_dead_kernel_had_is_listed_and_saved(new_kernel, backend, ending):
    if backend == "kubernetes":
        configure(storage="training-data")
    first = new_kernel()
    first.run(SMALL + "w = [7] * 900; loss = 0.5")
    first.run("print(w[0])")
    assert kept(first) == set()
    first.run(f"%%train --session s --keep-warm {'3s' if ending == 'idle' else '5m'}\nw[1] = 8")
    first.kill()
    second = new_kernel()
    assert kept(second) == {"w", "loss"}
    if ending == "end":
        assert "has saved" in second.run("%train end s").said()
    eventually(lambda: status(second) == ["Saved"])
    assert second.run("%train fetch w\nprint(w[:2], loss)").stdout == "[7, 8] 0.5\n"
    assert status(second) == []
    second.kill()
    assert new_kernel().run(IN + "print(w[:2], loss)").stdout == "[7, 8] 0.5\n"


@pytest.mark.parametrize("nodes", [1, 2])
def test_session_that_cannot_save_says_why_and_goes_on(kernel, nodes):
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, ({}, -1));"
    kernel.run(f"%%train --session s --nodes {nodes} --keep-above 1k\nimport resource; big = bytes(10**6)")
    kernel.run(IN + limit.format(10**5))
    assert "could not save what it keeps (OSError: [Errno 27] File too large)" in kernel.refusal("%train end s")
    kernel.run(IN + limit.format(-1))
    kernel.run("%train end s")
    assert kernel.value("len(big)") == 10**6


@pytest.mark.parametrize("nodes", [1, 2])
def test_rank_that_dies_while_it_saves_is_named(kernel, new_kernel, nodes):
    kernel.run(
        f"%%train --session s --nodes {nodes} --keep-above 1k\nimport os, pathlib\nclass Fatal(bytearray):\n"
        "    def __reduce_ex__(self, protocol):\n"
        "        return os._exit(3) if pathlib.Path('now').exists() else super().__reduce_ex__(protocol)\n"
        "big = Fatal(10**5)"
    )
    Path("now").touch()
    assert "the process of rank 0 exited with code 3" in new_kernel().refusal("%train end s")


def test_fetching_one_saved_value_in_a_new_kernel_costs_no_other(kernel, new_kernel):
    kernel.run(SMALL + "a, b = [1] * 900, [2] * 900")
    kernel.run("%train end s")
    assert (other := new_kernel()).run("%train fetch a\na[0]").result == "1"
    assert other.run(IN + "b[0]").result == "2"


def test_value_of_a_background_cell_whose_job_was_deleted_is_saved(new_kernel, cli):
    (first := new_kernel()).run(SMALL + "pass")
    first.run("%%train --session s --background --name maker --as job\nw = [7] * 900\n")
    first.run("job.wait()")
    first.kill()
    cli("delete", "maker")
    assert "has saved w" in cli("end", "s")
    assert new_kernel().run("%train fetch w\nw[0]").result == "7"


@pytest.mark.backends("folders", "kubernetes", on_hosts=False)
@pytest.mark.ci_on("folders")
def test_without_a_place_to_save_fetched_values_hold_it_only_once_their_kernel_is_gone(new_kernel, backend, home):
    (first := new_kernel()).run(SMALL + "w = [7] * 900")
    first.run("%%train --session t --keep-above 1k\nv = [8] * 900")
    first.run("w[0], v[0]")
    before = labels(home)
    first.run("%%train --session t --keep-warm 1s\npass")
    eventually(lambda: sum(bool(leftovers(backend, label)) for label in before) == 1)
    first.run("%%train --session s --keep-warm 3s\npass")
    first.kill()
    second = new_kernel()
    eventually(lambda: [row["idle_s"] > 6 for row in second.command("sessions")] == [True])
    assert second.run("%train fetch w\nw[0]").result == "7"


def test_cell_that_comes_while_an_idle_session_saves_gets_its_values(kernel, folder):
    kernel.run(
        "import os, time\narmed, saving, go = map(os.path.abspath, ['armed', 'saving', 'go'])\n"
        "class Slow(list):\n    def __reduce__(self):\n"
        "        if os.path.exists(armed):\n            os.rename(armed, saving)\n"
        "            while not os.path.exists(go): time.sleep(0.02)\n"
        "        return Slow, (list(self),)"
    )
    kernel.run("%%train --session s --keep-above 1k --keep-warm 2s\nw = Slow([7] * 900)")
    (folder / "armed").touch()
    eventually((folder / "saving").exists)
    kernel.start(IN + "w[0]")
    kernel.until(lambda cell: "is saving its values" in cell.said())
    (folder / "go").touch()
    assert (kernel.finish().error, kernel.cell.result) == (None, "7")


def test_fetch_takes_the_value_of_the_session_that_it_names(new_kernel):
    kernel = new_kernel()
    for title in "ab":
        kernel.run(f"%%train --session {title} --keep-above 1k\nmodel = ['{title}'] * 900")
    assert not kernel.run("%train fetch model --session a").warnings
    assert kernel.value("model[0]") == "a"
    assert "has saved model" in kernel.run("%train end b").said()
    assert "_before_pull keeps what was there" in kernel.run("%train fetch model --session b").warnings
    assert kernel.value("[model[0], _before_pull['model'][0]]") == ["b", "a"]
    kernel.kill()
    kernel = new_kernel()
    assert 'Sessions a and b both keep a "model"' in kernel.refusal("%train fetch model")
    assert 'Session a keeps no "other"' in kernel.refusal("%train fetch other --session a")
    assert kernel.run("%train fetch --session a\nmodel[0]").result == "'a'"


@pytest.mark.backends("local", "folders", "docker", *HOSTS)
@pytest.mark.parametrize("room", [2_000_000, 0])
@pytest.mark.ci_on("folders")
def test_full_disk_is_named_and_the_value_comes_once_there_is_room(new_kernel, cli, home, room):
    with ExitStack() as stack:
        faults.small_disk(home, stack)
        kernel = new_kernel()
        kernel.run(SMALL + "import random; w = random.Random(1).randbytes(30_000_000)")
        stack.callback(cli, "end", "s", "--discard")
        filler = faults.fill(home)
        stack.callback(filler.unlink, missing_ok=True)
        os.truncate(filler, filler.stat().st_size - room)
        for _ in range(2):
            message = kernel.refusal("len(w)")
            assert f"disk of {home}" in message
        filler.unlink()
        assert kernel.value("w == random.Random(1).randbytes(30_000_000)")


@pytest.mark.backends("folders", "docker", *HOSTS)
@pytest.mark.ci_on("folders")
def test_file_that_the_notebook_deletes_is_gone_in_the_session(kernel, folder):
    (folder / "notes.txt").write_text("sent")
    look = IN + "print([os.path.exists(name) for name in ('notes.txt', 'ckpt', 'ckpt/1/last.bin')])"
    kernel.run(IN + "import os, shutil; os.makedirs('ckpt/1'); shutil.copy('notes.txt', 'ckpt/1/last.bin');")
    kernel.run("shutil.rmtree('ckpt')")
    assert kernel.run(look).stdout == "[True, False, False]\n"
    kernel.run(IN + "os.mkdir('ckpt')")
    kernel.run("os.remove('notes.txt')")
    cell = kernel.run(look)
    assert (cell.stdout, cell.said("note", "warning")) == ("[False, True, False]\n", "")


def test_placeholder_that_a_cell_meets_unannounced_answers_nothing(kernel):
    kernel.run(SMALL + "w = [7] * 900")
    questions = (
        "isinstance(it, list)",
        "isinstance(it, __import__('collections.abc').abc.Sized)",
        "it.__class__",
        "hasattr(it, '_fields')",
        "[it] == [[7] * 900]",
        "{it}",
        "str([it])",
        "f'{it!r}'",
        "'%s' % (it,)",
        "dir(it)",
        "__import__('sys').getsizeof(it)",
        "__import__('copy').copy(it)",
        "__import__('dataclasses').is_dataclass(it) or sorted(it)",
    )
    for question in questions:
        code = f"(lambda it: {question})(get_ipython().user_ns[chr(119)])"
        assert "is kept in session s" in kernel.refusal(code), question
    assert kernel.run("'v' in globals(), globals().get('v'), '{__name__}'.format(**locals())").result
    assert kept(kernel) == {"w"}
    kernel.run("held = {'inner': [get_ipython().user_ns[chr(119)]]}")
    assert kernel.value("[type(held['inner'][0]).__name__, held['inner'][0] is w]") == ["list", True]
    kernel.run(IN + "g = (i for i in ())")
    assert "g is a generator" in kernel.refusal("type(globals()[chr(103)])")


@on_slurm
@pytest.mark.timeout(400)
def test_session_shows_its_time_limit_and_saves_before_it(new_kernel):
    kernel, limited = new_kernel(), "--keep-above 1k --sbatch --time=1:00"
    kernel.run(f"%%train --session idle {limited}\nw = [7] * 900")
    assert 0 < kernel.command("sessions")[0]["ends_in_s"] < 60
    (asleep := new_kernel()).run("log = []")
    asleep.start(
        f"%%train --session alone {limited}\nu = [9] * 900; print('up')\n"
        "try:\n    while u: __import__('time').sleep(1)\nfinally: log.append(1); print('over')"
    )
    asleep.until(lambda cell: "up" in cell.stdout)
    (process := psutil.Process(asleep.manager.provisioner.pid)).suspend()
    message = message = kernel.refusal(f"%%train --session busy {limited}\nimport time; v = [8] * 900; time.sleep(600)")
    assert "is near its time limit" in message
    cell = kernel.run("%%train --session busy\nv[0]")
    assert (cell.result, "had ended, as its time limit was near" in cell.said()) == ("8", True)
    assert kernel.value("w[0]") == 7
    eventually(lambda: not ssh(LOGIN, "squeue -h -o %j | grep ^alone-", check=False))
    process.resume()
    assert ("is near its time limit" in asleep.finish().error[1], asleep.cell.stdout) == (True, "up\nover\n")
    assert asleep.value("[log, u[0]]") == [[1], 9]


@pytest.mark.parametrize("device", ["cuda", devices.REAL])
@pytest.mark.parametrize("handling", ["finally: pass", "except RuntimeError: pass"], ids=["raised", "caught"])
def test_failed_gpu_ends_the_session_and_costs_only_what_was_on_it(new_kernel, device, handling):
    kernel = new_kernel(**devices.environment(device))
    kernel.run("import os, torch; losses, table = [], torch.nn.Embedding(4, 2).cuda(); mine = torch.nn.Linear(2, 2)")
    kernel.run(SMALL + "process, history, weights = os.getpid(), [losses] * 900, torch.ones(900, device='cuda')")
    cell = kernel.attempt(
        IN + f"history[0].append(1); mine.cuda()\ntry: table(torch.tensor([9], device='cuda')).sum().item()\n{handling}"
    )
    said = f"{cell.error[1]}\n{cell.said()}"
    assert "Session s has ended, as cuda:0 has failed (CUDA error: device-side assert" in said
    assert "It has saved history. It could not save weights." in said
    assert "is lost" in kernel.refusal("weights.sum()")
    cell = kernel.run(
        IN + "history[0].append(table(torch.tensor([3], device='cuda')).numel()); mine(torch.ones(2))\n"
        "os.getpid() == process"
    )
    assert (cell.result, kernel.value("losses")) == ("False", [1, 2])


@pytest.mark.thorough
def test_failed_gpu_of_another_rank_takes_no_queued_cell(new_kernel):
    kernel = new_kernel(**devices.environment("cuda"))
    kernel.run(
        "%%train --session s --keep-above 1k --nproc 2\nimport os, torch; rank = int(os.environ['RANK'])\n"
        "history, table = [0] * 900, torch.nn.Embedding(4, 2).to(f'cuda:{rank}')"
    )
    kernel.run(
        "%%train --session s --background\nhistory[0] = 1; table(torch.tensor([9 * rank], device=f'cuda:{rank}'))"
    )
    cell = kernel.run(IN + "print(history[0], torch.ones(1, device='cuda').item())")
    assert "cuda:1 has failed" in cell.warnings
    assert sorted(cell.stdout.splitlines()) == ["[rank 0] 1 1.0", "[rank 1] 1 1.0"]
