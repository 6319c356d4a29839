"""`--sweep`."""

import json

import pytest

from tests.support.backends import leftovers, selector
from tests.support.kernel import eventually

SLEEP = "import time; print('up'); time.sleep(600)"
TRIAL = """
import time
from jupyter_trainer import this_job
began = time.time()
for step in range(3): this_job.report(step, loss=abs(rate - 0.01) + shape(step))
weights.append(rate); score = 1 / rate
time.sleep(0.3); ended = time.time()
"""


def test_every_combination_runs_in_turn_and_only_the_best_is_pulled(kernel):
    kernel.run("weights, rate = [], 'mine'\ndef falling(step): return 2 - step\ndef flat(step): return 5")
    line = "%%train --name grid --as sweep --sweep rate=[0.1, 0, 0.01] --sweep shape=[flat, falling] --max-parallel 2"
    cell = kernel.run(line + TRIAL)
    assert kernel.value("[weights, rate, 'score' in globals()]") == [[], "mine", False]
    assert "Trial grid-t3 failed: ZeroDivisionError" in cell.warnings
    rows = kernel.value("[row | {'shape': row['shape'].__name__} for row in sweep.table()]")
    assert [(row["rate"], row["shape"], row["status"]) for row in rows] == [
        (rate, shape, "Complete" if rate else "Failed") for rate in (0.1, 0, 0.01) for shape in ("flat", "falling")
    ]
    assert (rows[5]["loss"], rows[5]["score"]) == (0, 100)
    spans = [(row["began"], row["ended"]) for row in rows if "ended" in row]
    assert max(sum(began <= moment < ended for began, ended in spans) for moment, _ in spans) <= 2
    (chart,) = kernel.facts(cell)["charts"]
    assert [line["name"] for line in chart["lines"]] == [f"grid-t{number}" for number in range(1, 7)]
    assert cell.said("sweep").splitlines()[6].split()[:5] == ["grid-t6", "0.01", "falling", "Complete", "0"]
    assert "Did you mean loss?" in kernel.refusal("sweep.best('los')")
    assert kernel.value("sweep.best('loss', mode='max').name") == "grid-t1"
    kernel.run("sweep.best('loss').pull()")
    assert kernel.value("[weights, rate, score, shape is falling]") == [[0.01], 0.01, 100, True]


def label_of_input_server(home):
    (record,) = home.glob("lenders/*/job.json")
    return f"jupyter-trainer/id={json.loads(record.read_text())['id']}"


@pytest.mark.backends("folders", "docker", "podman", "kubernetes", on_hosts=False)
@pytest.mark.parametrize("nodes", [1, pytest.param(2, marks=pytest.mark.thorough)])
@pytest.mark.slow
@pytest.mark.ci_on("folders")
def test_shared_data_crosses_the_link_once(kernel, backend, home, nodes):
    kernel.run("import os; data = os.urandom(20_000_000)")
    line = f"%%train --name big --as sweep --background --sweep at=range(2) --max-parallel 1 --nodes {nodes}"
    kernel.run(f"{line}\nbyte = data[at]")
    server = label_of_input_server(home)
    assert not [job for job in kernel.command("list") if job["name"].startswith("big-data")]
    assert kernel.value("sweep.wait() or [row['byte'] for row in sweep.table()] == list(data[:2])")
    assert [kernel.command(f"get big-t{number}")["bytes_sent"] for number in (1, 2)] == [0, 0]
    eventually(lambda: not leftovers(backend, server) and not any(home.glob("lenders/*")))
    eventually(lambda: not leftovers(backend, selector(home, "big-t1")))


@pytest.mark.backends("folders", "docker", on_hosts=False)
@pytest.mark.slow
@pytest.mark.ci_on("folders")
def test_clean_removes_an_input_server_only_once_its_kernel_has_ended(new_kernel, backend, home, cli):
    kernel = new_kernel()
    kernel.run("import os; data = os.urandom(2_000_000)")
    kernel.run(f"%%train --name big --background --sweep at=range(2) --max-parallel 1\ndata[at]\n{SLEEP}")
    eventually(lambda: cli("logs", "big-t1") == "up\n")
    server = label_of_input_server(home)
    cli("clean")
    assert leftovers(backend, server)
    kernel.kill()
    cli("clean")
    eventually(lambda: not leftovers(backend, server))
    assert not any(home.glob("lenders/*"))


@pytest.mark.backends("kubernetes")
@pytest.mark.thorough
def test_trials_are_sent_their_inputs_if_the_input_server_cannot_start(kernel, tenant):
    limit = {"spec": {"limits": [{"type": "Container", "max": {"cpu": "200m"}}]}, "metadata": {"name": "small"}}
    tenant.admin("create", "--filename", "-", manifest={"apiVersion": "v1", "kind": "LimitRange", **limit})
    kernel.run("import os; data = os.urandom(2_000_000)")
    kernel.run(f"%%train --name big --as sweep --kubeconfig {tenant.path} --sweep at=range(2)\nbyte = data[at]")
    assert kernel.value("[row['byte'] for row in sweep.table()] == list(data[:2])")
    assert kernel.command("get big-t2")["bytes_sent"] > 2_000_000


def test_interrupt_stops_the_trials_that_run_and_those_that_wait(kernel, home):
    kernel.start(f"%%train --name long --sweep n=[1, 2, 3] --max-parallel 1\n{SLEEP}")
    kernel.until(lambda cell: "Running" in cell.said("sweep"))
    kernel.interrupt()
    assert kernel.finish().error[0] == "KeyboardInterrupt"
    assert [job["status"] for job in kernel.command("list")] == ["Stopped"] * 3
    assert not (home / "jobs/long-t2/journal.jsonl").exists()


@pytest.mark.slow
def test_trial_whose_kernel_has_died_says_so(new_kernel, cli):
    kernel = new_kernel()
    kernel.run(f"%%train --name left --background --sweep n=[1, 2] --max-parallel 1\n{SLEEP}")
    assert "Waiting for its turn" in cli("get", "left-t2")
    kernel.kill()
    assert "The kernel that ran its sweep ended before its turn" in cli("get", "left-t2")
    eventually(lambda: cli("logs", "left-t1") == "up\n")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--sweep n=3", "needs a list"),
        ("--sweep n=[]", "at least one value"),
        ("--sweep n=[missing]", "'missing' is not defined"),
        ("--sweep a-b=[1]", "name of a Python variable"),
        ("--sweep a=range(10**9)", "at most 1000 trials"),
        ("--sweep a=[1,2] --gpus 99", "The job needs 99 GPUs"),
    ],
)
def test_wrong_sweep_starts_nothing(kernel, line, message):
    assert message in kernel.refusal(f"%%train {line}\n1")
    assert kernel.command("list") == []


def test_sweep_that_cannot_start_leaves_no_lock(kernel, home):
    assert "needs 99 GPUs" in kernel.refusal("%%train --sweep n=[1,2] --gpus 99\nn")
    assert not list((home / "sweeps").iterdir())


def test_variable_that_the_cell_never_reads_is_pointed_out(kernel):
    cell = kernel.run("%%train --sweep name=['a'] --sweep lr=[1] --as sweep\nlr = len(name)")
    assert ("never reads the lr that" in cell.warnings, kernel.value("sweep.table()[0]['name_']")) == (True, "a")


def test_sweep_without_a_complete_trial_fails_the_cell(kernel):
    assert "No trial of sweep" in kernel.refusal("%%train --sweep n=[0]\n1 / n")
