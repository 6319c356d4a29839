"""Jobs that outlive their cell, or their kernel."""

import json

import pytest

from tests.support.kernel import eventually

WAIT = "while not __import__('os').path.exists('go'): __import__('time').sleep(0.02)"
MODEL = """
import math
scale = 2
class Model:
    history = []
    def __init__(self): self.weights = [0]
    def predict(self): return math.floor(self.weights[0] * scale)
model = Model()
"""


def test_background_touches_nothing_until_pull(kernel, folder):
    kernel.run(MODEL + "old, data = model, [5]")
    kernel.run(f"%%train --background --as job\n{WAIT}\nmodel.weights[0] = data[0]; Model.history.append(1); score = 1")
    assert "has not ended" in kernel.refusal("%train pull")
    (folder / "go").touch()
    assert kernel.value("job.wait()") == "Complete"
    assert kernel.value("[sorted(job.result()), job.result()['model'].weights]") == [["model", "score"], [5]]
    assert kernel.value("[model.weights, Model.history, 'score' in globals()]") == [[0], [], False]
    kernel.run("mark = id(data)")
    assert not kernel.run("%train pull").warnings
    assert kernel.value("[model.predict(), old.weights, type(model) is Model, score]") == [10, [0], True, 1]
    assert kernel.value("[Model.history, id(data) == mark]") == [[1], True]


def test_pulling_one_trial_after_another_never_mixes_them(kernel):
    kernel.run("import numpy as np; weights = np.zeros(2); jobs = []")
    for index in (0, 1):
        kernel.run(f"%%train --background --as job\nweights[{index}] = 1; other = 1")
        kernel.run("jobs.append(job); job.wait()")
    kernel.run("jobs[0].pull('weights'); first = weights; jobs[1].pull('weights')")
    assert kernel.value("[first.tolist(), weights.tolist(), 'other' in globals()]") == [[1, 0], [0, 1], False]
    assert "Did you mean weights?" in kernel.refusal("%train pull {job.name} weight")


def test_pull_warns_about_what_was_rebound_and_keeps_it(kernel):
    kernel.run("history, steady = [], []")
    kernel.run("%%train --background --as job\nhistory.append(1); steady.append(1); score = 1")
    kernel.run("history = ['mine']; score = 2; job.wait()")
    assert "Replacing score, history, which the notebook has rebound" in kernel.run("%train pull").warnings
    assert kernel.value("[history, steady, _before_pull]") == [[1], [1], {"history": ["mine"], "score": 2}]
    assert not kernel.run("%train pull").warnings


def test_job_can_use_the_client_although_only_the_runtime_travels(kernel):
    kernel.run("%%train --name first --as first\nanswer = 42")
    kernel.run("%%train\nfrom jupyter_trainer import Job\nseen = isinstance(first, Job), first.result()['answer']")
    assert kernel.value("seen") == [True, 42]


def test_a_sent_job_keeps_no_variable_alive(kernel):
    kernel.run("import gc, weakref\nclass Big: pass\nbig = Big(); seen = weakref.ref(big)")
    kernel.run("%%train\nbig.x = 1")
    kernel.run("del big")
    assert kernel.value("gc.collect() >= 0 and seen() is None")


@pytest.mark.backends
@pytest.mark.ci_on("local")
def test_class_redefined_meanwhile_is_untouched(kernel):
    kernel.run(MODEL)
    kernel.run("%%train --background --as job\nmade = Model(); Model.trained = True")
    kernel.run("class Model:\n    def predict(self): return 'new'\nnew = Model; job.wait()")
    assert "Model was redefined after the job was sent" in kernel.run("%train pull").warnings
    assert kernel.value("[Model is new, Model().predict(), hasattr(Model, 'trained'), made.predict()]") == [
        True,
        "new",
        False,
        0,
    ]


@pytest.mark.parametrize("runs_class_cell_again", [False, True])
@pytest.mark.slow
def test_new_kernel_attaches_after_the_first_was_killed(new_kernel, folder, runs_class_cell_again):
    first = new_kernel()
    first.run(MODEL)
    first.start(f"%%train\nprint('one')\n{WAIT}\nprint('two'); model.weights[0] = 4; copy = Model()\n'value'")
    first.until(lambda cell: cell.stdout)
    first.kill()
    second = new_kernel()
    if runs_class_cell_again:
        second.run(MODEL + "del model")
    assert [job["status"] for job in second.command("list")] == ["Running"]
    second.start("%train attach")
    second.until(lambda cell: cell.stdout)
    (folder / "go").touch()
    cell = second.finish()
    assert (cell.stdout, cell.result, cell.error, cell.warnings) == ("one\ntwo\n", "'value'", None, "")
    assert second.value("[model.predict(), isinstance(model, Model), type(copy) is Model]") == [8, True, True]
    assert second.value("(scale := 10) and model.predict()") == 40


@pytest.mark.slow
def test_job_of_a_dead_kernel_can_be_stopped_from_a_shell(new_kernel, cli):
    first = new_kernel()
    first.start(f"%%train --name orphan\nepoch = 3; print('in')\n{WAIT}")
    first.until(lambda cell: cell.stdout)
    first.kill()
    assert cli("stop", "orphan") == "Job orphan is Stopped.\n"
    second = new_kernel()
    assert "did not finish" in second.run("%train pull orphan").warnings
    assert second.value("epoch") == 3


@pytest.mark.backends
def test_attach_raises_the_error_of_a_job_that_has_ended(kernel, cli):
    kernel.run("class Diverged(Exception): pass")
    kernel.run("%%train --background\nprint('before'); raise Diverged('nan')")
    eventually(lambda: json.loads(cli("get", "--json"))["status"] == "Failed")
    cell = kernel.attempt("%train attach")
    assert (cell.stdout, cell.error) == ("before\n", ("Diverged", "nan"))
    assert kernel.value("__import__('sys').last_type is Diverged")
    assert "raise Diverged('nan')" in cli("attach", code=1)


@pytest.mark.backends
@pytest.mark.usefixtures("libraries")
def test_this_job_in_a_job_and_in_a_plain_cell(kernel):
    code = (
        "import numpy as np\nfrom jupyter_trainer import this_job as job\n"
        "print(job.rank, job.world_size, job.local_rank, job.role, job.attempt, job.logdir.is_dir())\n"
        "(job.checkpoint_dir / 'last').write_text('x')\n"
        "job.report(step=np.int64(5), loss=np.float32(0.5)); job.report(loss=0.25, phase='test')"
    )
    assert kernel.run(code).stdout == kernel.run(f"%%train --as handle\n{code}").stdout == "0 1 0 worker 0 True\n"
    assert kernel.value("handle.metrics()") == [{"step": 5, "loss": 0.5}, {"step": 6, "loss": 0.25, "phase": "test"}]
    assert kernel.value(
        "[(handle.folder.checkpoints / 'last').read_text(), job is __import__('jupyter_trainer').this_job]"
    ) == ["x", True]
    assert "loss is a list" in kernel.attempt("job.report(loss=[1, 2])").error[1]


@pytest.mark.slow
def test_pull_warns_about_edits_in_place_and_an_optimizer_left_behind(kernel):
    kernel.run("import torch; cfg, net = {'lr': 1}, torch.nn.Linear(1, 1); opt = torch.optim.SGD(net.parameters())")
    kernel.run("%%train --background --as job\ncfg['done'] = True; net.bias.data += 1")
    kernel.run("cfg['lr'] = 2; job.wait()")
    warnings = kernel.run("%train pull").warnings
    assert "Replacing cfg, which" in warnings
    assert "opt still trains the net from before this pull" in warnings
    assert kernel.value("_before_pull") == {"cfg": {"lr": 2}}


@pytest.mark.slow
def test_job_of_a_waiting_cell_outlives_a_restart(new_kernel, cli):
    kernel = new_kernel()
    kernel.start("%%train\nimport time; print('up'); time.sleep(600)")
    kernel.until(lambda cell: cell.stdout)
    kernel.manager.shutdown_kernel(restart=True)
    assert '"status": "Running"' in cli("get", "--json").partition("instances")[0]
