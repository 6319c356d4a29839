"""`--sweep`."""

import pytest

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


def test_interrupt_stops_the_trials_that_run_and_those_that_wait(kernel, home):
    kernel.start(f"%%train --name long --sweep n=[1, 2, 3] --max-parallel 1\n{SLEEP}")
    kernel.until(lambda cell: "Running" in cell.said("sweep"))
    kernel.interrupt()
    assert kernel.finish().error[0] == "KeyboardInterrupt"
    assert [job["status"] for job in kernel.command("list")] == ["Stopped"] * 3
    assert not (home / "jobs/long-t2/journal.jsonl").exists()


def test_name_stands_for_the_sweep_in_a_shell_and_another_kernel(kernel, cli, folder):
    cell = "import os; assert n != 2 or os.path.exists('mended'); score = n * 1.5"
    kernel.run(f"%%train --name grid --sweep n=[1, 2, 3]\n{cell}")
    assert "Job grid-t2 failed" in cli("wait", "grid", code=1)
    facts = kernel.command("get grid")
    assert (facts["status"], [row["params"]["n"] for row in facts["trials"]]) == ("Failed", [1, 2, 3])
    assert "Name one of its trials, such as grid-t1" in kernel.refusal("%train pull grid")
    (folder / "mended").touch()
    kernel.run("%train rerun grid\n%train wait grid")
    assert [row["name"] for row in kernel.command("compare grid")] == ["grid-t1", "grid-t2-2", "grid-t3"]
    assert "so none is run again" in kernel.run("%train rerun grid").said("note")
    kernel.run("%train attach grid --as found\n%train attach grid-t3 --as third\nfound.best('score', 'min').pull()")
    assert kernel.value("[[row['n'] for row in found.table()], score, third.name]") == [[1, 2, 3], 1.5, "grid-t3"]
    kernel.run("%%train --name grid --sweep n=[7] --as later\nn")
    assert kernel.value("[later.name, len(type(later).named('grid-1').jobs)]") == ["grid-2", 3]
    kernel.run("%train delete grid-1")
    assert [job["name"] for job in kernel.command("list")] == ["grid-t1-2"]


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


def test_sweep_that_cannot_start_leaves_nothing(kernel, home):
    assert "needs 99 GPUs" in kernel.refusal("%%train --sweep n=[1,2] --gpus 99\nn")
    assert not [*home.glob("sweeps/*"), *home.glob("dealers/*/")]


def test_variable_that_the_cell_never_reads_is_pointed_out(kernel):
    cell = kernel.run("%%train --sweep name=['a'] --sweep lr=[1] --as sweep\nlr = len(name)")
    assert ("never reads the lr that" in cell.warnings, kernel.value("sweep.table()[0]['name_']")) == (True, "a")


def test_sweep_without_a_complete_trial_fails_the_cell(kernel):
    assert "No trial of sweep" in kernel.refusal("%%train --sweep n=[0]\n1 / n")
