"""Cells that run in the same processes, and the values that stay there."""

import json
import os
import signal
import time

import pytest

from jupyter_trainer.client.registry import stored_jobs
from tests.support.backends import REMOTE, configure, engine, host_of, kubectl, leftovers, ssh
from tests.support.editor import Editor
from tests.support.events import WRITE, scalar
from tests.support.kernel import eventually
from tests.support.server import served
from tests.watching.test_debug import offered

IN = "%%train --session s\n"
SMALL = "%%train --session s --keep-above 1k\n"
EVERYWHERE = ("local", "folders", *REMOTE)


def labels(home):
    records = (json.loads(path.read_text()) for path in home.glob("sessions/*/job.json"))
    return [f"jupyter-trainer/id={record['id']}" for record in records]


def kept(kernel):
    return {each["name"] for session in kernel.command("sessions") for each in session["kept"]}


def status(kernel):
    return [session["status"] for session in kernel.command("sessions")]


@pytest.mark.backends(*EVERYWHERE)
@pytest.mark.ci_on("local", "folders", "docker", "kubernetes", "ssh", "slurm")
@pytest.mark.plain_on("local")
def test_values_stay_and_changes_cross_both_ways(kernel, backend, home, folder):
    kernel.run("history = []; rate = 1\ndef step(model): model.weights[0] += rate; model.log.append(rate)")
    cell = kernel.run(
        SMALL + "import os\nclass Model: pass\nmodel = Model(); model.weights = [0] * 5000; model.log = history\n"
        "counter = (i for i in range(9)); process = os.getpid(); open('first.txt', 'w').write('a')"
    )
    assert "Kept model, counter." in cell.said("status")
    assert not cell.warnings
    assert kernel.run("model").result.startswith("<Model, 10.")
    assert kernel.run("counter").result == f"<generator, kept in session s ({backend})>"
    kernel.run("rate = 5; history.append('plain')")
    cell = kernel.run(IN + "step(model); print(next(counter), os.getpid() == process, model.log); model.weights[0]")
    assert (cell.stdout, cell.result, kernel.value("history")) == ("0 True ['plain', 5]\n", "5", ["plain", 5])
    assert (folder / "first.txt").read_text() == "a"

    (session,) = kernel.command("sessions")
    assert [session[key] for key in ("name", "backend", "status", "gpus")] == ["s", backend, "Idle", 0]
    assert {each["name"]: each["bytes"] > 1000 for each in session["kept"]} == {"model": True, "counter": False}
    assert "counter is a generator" in kernel.refusal("next(counter)")
    cell = kernel.run("print(model.weights[0], model.log is history, isinstance(model, Model))")
    assert (cell.stdout, kept(kernel)) == ("5 True True\n", {"counter"})
    assert "Fetched model" in cell.said()
    kernel.run(IN + "step(model)")
    assert kernel.value("model.weights[0]") == 10
    assert len([job for job in stored_jobs() if not job.folder.record.is_adopted]) == 3

    assert "cannot save all that it keeps: counter is a generator" in kernel.refusal("%train end s")
    (label,) = labels(home)
    kernel.run("del counter\n%train end s")
    assert (kernel.command("sessions"), labels(home)) == ([], [])
    eventually(lambda: backend == "local" or not leftovers(backend, label))


@pytest.mark.slow
def test_plain_cells_assign_redefine_and_delete(kernel):
    kernel.run("scale, gone = 1, 0\ndef act(x): return x * scale")
    kernel.run(SMALL + "big = [lambda x: act(x)] * 900; print(gone)")
    kernel.run("scale = 10; del gone\ndef act(x): return x + scale")
    assert kernel.run(IN + "print(big[0](1))").stdout == "11\n"
    assert kernel.attempt(IN + "gone").error[0] == "NameError"
    assert not kernel.run("def later(): return len(big)").said()
    assert (kernel.run(IN + "later()").result, kept(kernel)) == ("900", {"big"})
    kernel.run(IN + "del scale")
    assert kernel.value("['scale' in globals(), later()]") == [False, 900]
    kernel.run(IN + "big = list(range(900))")
    kernel.run("big = 3")
    assert (kernel.run(IN + "big").result, kept(kernel)) == ("3", set())


def test_magic_fetches_only_what_its_own_code_reaches(new_kernel):
    """The shell, which every magic goes through, holds all results that were shown and all other magics."""
    kernel = new_kernel()
    kernel.run("class Report:\n    def size(self): return len(model)\nReport()")
    kernel.run("get_ipython().register_magic_function(lambda line: print(len(table)), magic_name='rows')")
    kernel.run(SMALL + "model, table = list(range(900)), list(range(800))")
    for code in (IN + "pass", "%pwd", "!true"):
        kernel.run(code)
        assert kept(kernel) == {"model", "table"}
    assert kernel.run("%rows").stdout == "800\n"
    assert kept(kernel) == {"model"}
    assert kernel.run("Report().size()").result == "900"


@pytest.mark.slow
def test_kept_value_is_fetched_for_a_function_that_looks_it_up_by_text(kernel):
    kernel.run("def sizes(): return len(globals()['a']), eval('len(b)')")
    kernel.run(SMALL + "a, b, c = (list(range(size)) for size in (900, 800, 700))")
    assert (kernel.run("sizes()").result, kept(kernel)) == ("(900, 800)", {"c"})


@pytest.mark.slow
def test_kept_value_is_fetched_for_magics_jobs_and_other_sessions_and_never_acts_as_itself(kernel):
    kernel.run(SMALL + "a, b, c, d, e, f = (list(range(n, 900)) for n in range(6))")
    assert kernel.run("%%train\nprint(len(a))").stdout == "900\n"
    assert kernel.run("%%train --session other\nprint(len(b))").stdout == "899\n"
    assert kernel.run("%time print(len(c))").stdout.startswith("898\n")
    assert kernel.run("!echo {len(d)}").stdout.strip() == "897"
    for use in ("len(it)", "it == 1", "it.copy()", "bool(it)", "f'{it}'", "1 + it", "[*it]"):
        assert "is kept in session s" in kernel.refusal(
            f"it = get_ipython().user_ns[chr(101)]\n{use}\n".replace("it", "_")
        )
    assert 'No session keeps a "g"' in kernel.refusal("%train fetch g")
    kernel.run("%train fetch e")
    assert kept(kernel) == {"f"}
    kernel.run("%train fetch")
    assert (kept(kernel), kernel.value("[len(e), len(f)]")) == (set(), [896, 895])


@pytest.mark.slow
def test_shape_is_fixed_and_a_default_session_is_only_for_cells(kernel):
    kernel.run("%%train --session s --nproc 2 --env MODE=a\nimport os; process = os.getpid()")
    assert "was started with --nproc 2" in kernel.refusal("%%train --session s --nproc 3\n1")
    assert "was started with --backend local" in kernel.refusal("%%train --session s -b docker\n1")
    assert "--retries cannot be used in a session" in kernel.refusal("%%train --session s --retries 1\n1")
    assert "needs up to" in kernel.refusal("%%train --session a/b\n1")
    assert 'There is no session "t"' in kernel.refusal("%train end t")
    kernel.run("%train config --session s")
    assert kernel.run("%%train --nproc 2\nos.getpid() == process, os.environ['MODE']").result == "(True, 'a')"
    assert kernel.run("%%train --session none\nos.getpid() == process").result == "False"
    kernel.run("%train submit true --as job\njob.wait()")
    assert "nothing was started" in kernel.run("%%train --session t --dry-run\nprocess").said()
    assert [each["name"] for each in kernel.command("sessions")] == ["s"]


@pytest.mark.backends("local", "folders", "docker", "kubernetes")
@pytest.mark.plain_on("local")
@pytest.mark.ci_on("local", "folders")
def test_exception_and_interrupt_leave_it_alive_and_a_lost_process_is_told(kernel):
    kernel.run("%%train --session s --keep-above 1k --name maker\nimport os, time; big = [0] * 900")
    assert kernel.attempt(IN + "big[0] = 1; step = 1; 1 / 0").error[0] == "ZeroDivisionError"
    kernel.start(IN + "big[1] = 2; print('asleep', flush=True); time.sleep(100)")
    kernel.until(lambda cell: "asleep" in cell.stdout)
    kernel.interrupt()
    assert kernel.finish().error[0] == "KeyboardInterrupt"
    assert kernel.run(IN + "big[:2], step").result == "([1, 2], 1)"
    for code in (IN + "os.kill(os.getpid(), 9)", "len(big)", IN + "1", "%%train\nbig"):
        message = kernel.refusal(code)
        assert all(part in message for part in ("big", "job maker", "Session s was lost")), message
    assert status(kernel) == ["Lost"]
    kernel.run("%train end s")
    assert "job maker" in kernel.refusal(IN + "big")
    assert kernel.run(IN + "step").result == "1"


@pytest.mark.backends(*EVERYWHERE[:1], *REMOTE)
def test_instance_that_is_lost_between_cells_is_told(kernel, backend, home):
    kernel.run(
        "%%train --session s --keep-above 1k --name maker --nodes 2\nimport os; big = [0] * 900; host = os.getppid()"
    )
    (label,) = labels(home)
    if backend == "local":
        os.kill(kernel.value("host"), signal.SIGKILL)
    elif backend == "ssh":
        ssh(host_of(backend), f"kill -9 {kernel.value('host')}")
    elif backend == "slurm":
        ssh(host_of(backend), f"scancel $(cat .jupyter-trainer/jobs/{label.partition('=')[2]}/slurm-id)")
    elif backend == "kubernetes":
        kubectl("delete", "pods", "--selector", label, "--grace-period", "1")
    else:
        engine(backend).kill(leftovers(backend, label)[0]["Id"])
    for code in (IN + "big[0]", "big[0]"):
        message = kernel.refusal(code)
        assert all(part in message for part in ("big", "job maker", "Session s was lost")), message


@pytest.mark.backends("local", "folders", "docker", "kubernetes")
@pytest.mark.slow
@pytest.mark.ci_on("folders")
def test_it_outlives_the_kernel_and_cells_take_turns(new_kernel, folder):
    first = new_kernel()
    first.run(SMALL + "import time; big = [0] * 900; order = []")
    first.run("%%train --session s --background\ntime.sleep(1); order.append(1); big[0] += 1")
    first.run("%%train --session s --background\norder.append(2); big[0] *= 5")
    assert first.run(IN + "order.append(3); big[0]").result == "5"
    assert first.value("order") == [1, 2, 3]
    first.run("%%train --session s --background\ntime.sleep(1); order.append(4)")
    second = new_kernel()
    assert second.run(IN + "order.append(5); order, big[0]").result == "([1, 2, 3, 4, 5], 5)"
    assert first.run(IN + "order").result == "[1, 2, 3, 4, 5]"
    first.kill()
    assert new_kernel().run("%train fetch big\nprint(big[0], order[-1])").stdout == "5 5\n"


def test_background_cell_is_pulled_and_the_notebooks_later_changes_hold(kernel):
    kernel.run("log, other = [], []")
    kernel.run("%%train --session s --background --as job\nlog.append(1); x = y = 1; len(other)")
    kernel.run("x = 2; other.append(3); job.wait()")
    assert "has rebound x" in kernel.run("%train pull").warnings
    assert kernel.value("[log, x, y]") == [[1], 2, 1]
    assert kernel.run(IN + "x, other").result == "(2, [3])"
    assert "are part of session s" in kernel.refusal("job.result()")


@pytest.mark.backends("local", "docker", "podman", "kubernetes")
@pytest.mark.slow
@pytest.mark.ci_on("local")
def test_idle_session_saves_and_ends(kernel, backend, home):
    if backend == "kubernetes":
        configure(storage="training-data")
    kernel.run("history = []")
    kernel.run(
        "%%train --session s --keep-above 1k --keep-warm 2s --name maker\n"
        "a = {'log': history, 'data': [1] * 900}; b = {'log': history, 'data': [2] * 900}; g = (i for i in a)"
    )
    eventually(lambda: status(kernel) == ["Saved"])
    assert kernel.value("[a['data'][0], a['log'] is history]") == [1, True]
    assert "job maker had made, is lost. Session s could not save it" in kernel.refusal("next(g)")
    cell = kernel.run("%%train --session s --keep-warm 5m\nb['log'].append(b['data'][0])")
    assert "had ended, as it was idle. It begins again in new processes, with the saved b." in cell.said()
    assert (kernel.value("history"), status(kernel), kept(kernel)) == ([2], ["Idle"], {"b"})
    (label,) = labels(home)
    assert "has saved b" in kernel.run("%train end s").said()
    eventually(lambda: backend == "local" or not leftovers(backend, label))
    assert kernel.value("[b['data'][0], b['log'] is history]") == [2, True]
    kernel.run("%train clean --all")
    assert not labels(home)


def test_session_waits_for_a_cell_that_is_being_packed_when_the_job_ahead_ends(kernel):
    kernel.run("""
import time
class SlowToPack:
    def __reduce__(self):
        time.sleep(1)
        return int, (7,)
slow = SlowToPack()
""")
    kernel.run("%%train --session s --keep-warm 0 --background\nimport time; time.sleep(0.5)")
    kernel.run("%%train --session s --background --as job\nprint(slow)")
    assert kernel.value("[job.wait(), job.logs()]") == ["Complete", ["7"]]


@pytest.mark.backends("folders", "kubernetes", on_hosts=False)
@pytest.mark.slow
@pytest.mark.ci_on("folders")
def test_without_a_place_to_save_it_says_so_and_waits_out_its_hold(kernel):
    cell = kernel.run("%%train --session s --keep-above 1k --keep-warm 0 --hold 6s\nbig = [0] * 900")
    assert "has no place to save" in cell.said()
    assert "has no place to save" not in kernel.run(IN + "more = big + big").said()
    eventually(lambda: status(kernel) == ["Lost"])
    assert "idle for all of its --hold" in kernel.refusal("big[0]")


@pytest.mark.backends("folders", "kubernetes", on_hosts=False)
@pytest.mark.ci_on("folders")
@pytest.mark.slow
def test_without_a_place_to_save_small_values_wait_only_if_their_kernel_is_gone(new_kernel, backend, home):
    first = new_kernel()
    first.run("%%train --session s --keep-warm 2s\nsmall = [1]")
    first.kill()
    time.sleep(4)
    second = new_kernel()
    assert (status(second), kept(second)) == (["Idle"], {"small"})
    assert second.run(IN + "small + [2]").result == "[1, 2]"
    (label,) = labels(home)
    eventually(lambda: not leftovers(backend, label))
    assert second.value("small") == [1]


@pytest.mark.slow
def test_session_whose_first_cell_cannot_start_is_gone_and_unsent_changes_are_sent_again(kernel, folder):
    assert "could not be installed" in kernel.refusal("%%train --session s --nproc 2 --packages ./nothing-here\n1")
    assert kernel.command("sessions") == []
    kernel.run("log = []")
    kernel.run(SMALL + "big = [log] * 900")
    kernel.run("log.append(1)")
    assert "could not be installed" in kernel.refusal("%%train --session s --packages ./nothing-here\n1")
    assert kernel.run(IN + "big[0]").result == "[1]"


@pytest.mark.slow
def test_own_modules_and_settings_follow_the_notebook(new_kernel, folder):
    (folder / "settings.py").write_text("RATE = 1\nSEEN = []\ndef note(): SEEN.append(RATE)")
    kernel = new_kernel()
    kernel.run(
        "import settings, random, os; random.seed(1); expected = [random.random() for _ in 'abc']; random.seed(1)"
    )
    kernel.run(SMALL + "big = [settings.note] * 900; big[0](); drawn = [random.random()]")
    kernel.run("settings.RATE = 2; drawn.append(random.random()); os.environ['MODE'] = 'b'")
    assert kernel.run(IN + "big[0](); drawn.append(random.random()); os.environ['MODE']").result == "'b'"
    kernel.run("settings.RATE = 1; settings.SEEN.append(0)")
    kernel.run(IN + "big[0]()")
    assert kernel.value("[settings.SEEN, drawn == expected]") == [[1, 2, 0, 1], True]


def test_del_frees_a_fetched_array_and_what_was_written_to_it_still_arrives(kernel):
    kernel.run("import numpy as np, weakref; a, b = np.zeros(10**7), np.zeros(10**7); gone = weakref.ref(a)")
    kernel.run(IN + "holder = (a, b, (i for i in ()))")
    kernel.run("del a")
    assert kernel.value("gone() is None")
    kernel.run("b[5] = 7; del b")
    assert kernel.run(IN + "float(holder[1][5])").result == "7.0"


@pytest.mark.backends("local", "docker", "kubernetes")
@pytest.mark.slow
@pytest.mark.ci_on("docker")
def test_cell_is_a_job_with_a_debugger_tensorboard_and_files(kernel, folder):
    (folder / "rate.txt").write_text("1")
    kernel.run(f"data = {scalar('loss', 1, 0.5)}")
    kernel.run(SMALL + "big = [3] * 900; held = open('rate.txt')")
    for value in (4, 5):
        cell = kernel.start(f"%%train --session s --debug\nbig[0] = {value}\nprint(big[0])")
        config, source = offered(kernel)
        editor = Editor(config, {source: [3]})
        assert (editor.stopped(), editor.evaluate("big[0]")) == ([(source, 3)], str(value))
        editor.go()
        assert (kernel.finish().error, cell.stdout) == (None, f"{value}\n")
    (folder / "rate.txt").write_text("2")
    kernel.run(
        f"%%train --session s --as job\n{WRITE}write(data)\n"
        "open('out.txt', 'w').write(held.read() + open('rate.txt').read())"
    )
    assert (folder / "out.txt").read_text() == "22"
    url = kernel.value("job.tensorboard().url")
    eventually(lambda: "loss" in str(served(f"{url}data/plugin/scalars/tags")))


@pytest.mark.slow
def test_listing_says_how_much_of_an_optimizer_is_its_model(kernel):
    kernel.run(f"{SMALL}import torch\nmodel = torch.nn.Linear(1000, 1000)")
    kernel.run(f"{IN}opt = torch.optim.SGD(model.parameters(), 0.1)")
    kernel.run(f"{IN}opt.zero_grad()")
    assert "model (4.0 MB), opt (4.0 MB, 4.0 MB of it in model)" in kernel.run("%train sessions").said()
    kernel.run(f"{IN}del model")
    assert "opt (4.0 MB)" in kernel.run("%train sessions").said()
