"""What the kernel gives a card. `test_lab.py` has it in a browser."""

import json
import subprocess

import nbformat
import pytest

from tests.support.kernel import WIDGET

SLEEP = "import time; time.sleep(600)"


def last_values(job):
    return {chart["name"]: {line["name"]: line["last"] for line in chart["lines"]} for chart in job["charts"]}


@pytest.mark.backends("local", "kubernetes")
@pytest.mark.ci_on("local")
def test_card_is_live_while_its_cell_waits(kernel):
    cell = kernel.start(
        "%%train --nodes 2\nimport time\nfrom jupyter_trainer import this_job\nheld = b'x' * 100_000_000\n"
        "this_job.report(7, loss=this_job.rank + 0.5, odd=float('nan'), word='text'); print('from', this_job.rank)\n"
        "try:\n  while True: sum(range(10**6)); time.sleep(0.02)\nfinally: del held"
    )
    kernel.until(lambda cell: cell.stdout.count("\n") == 2)

    def is_busy(instance):
        return instance["usage"] and instance["usage"]["memory"] > 100e6 and 0 < instance["usage"]["cpu"] < 1.1

    kernel.eventually(lambda: all(map(is_busy, kernel.facts(cell)["job"]["instances"])))
    kernel.eventually(lambda: kernel.facts(cell)["log"]["total"] == 2)
    facts = kernel.facts(cell)
    assert facts["is_awaited"]
    assert sorted(line[1:] for line in facts["log"]["lines"]) == [[0, "from 0"], [1, "from 1"]]
    assert last_values(facts["job"]) == {
        "loss": {"rank 0": "0.5", "rank 1": "1.5"},
        "odd": {"rank 0": "nan", "rank 1": "nan"},
    }
    kernel.interrupt()
    kernel.finish()
    assert (kernel.facts(cell)["job"]["status"], kernel.facts(cell)["is_awaited"]) == ("Stopped", False)


def test_background_card_stays_live_and_its_buttons_work_without_a_server(kernel):
    cell = kernel.run(f"%%train --background --name late --as job\nanswer = 42; print('up')\n{SLEEP}")
    kernel.eventually(lambda: kernel.facts(cell)["log"]["lines"] == [[1, 0, "up"]])
    assert "has not ended" in kernel.press(cell, "pull")["error"]
    assert "error" not in kernel.press(cell, "stop")
    kernel.eventually(lambda: "Stopped after" in cell.said("status"))
    assert "Pulled from job late: answer." in kernel.press(cell, "pull")["said"]
    assert kernel.value("answer") == 42
    shown = kernel.run("job")
    assert (kernel.facts(shown)["job"]["name"], shown.said()) == ("late", cell.said("status"))
    assert kernel.run("job.delete(); job").said() == "<Job late: deleted>"


def test_card_returns_after_the_job_has_cleared_the_cell(kernel):
    cell = kernel.run("%%train\nfrom IPython.display import clear_output\nclear_output()")
    assert sum(WIDGET in bundle for bundle in cell.bundles.values()) == 2


@pytest.mark.slow
def test_headless_run_saves_only_a_small_summary(folder):
    job = "%%train --name saved\nfrom jupyter_trainer import this_job\nthis_job.report(**{'<i>loss': 0.25})"
    cells = list(map(nbformat.v4.new_code_cell, ["%load_ext jupyter_trainer", job, "%train top"]))
    nbformat.write(nbformat.v4.new_notebook(cells=cells), "saved.ipynb")
    subprocess.run(["jupyter", "execute", "--inplace", "saved.ipynb"], check=True)
    notebook = nbformat.read("saved.ipynb", 4)
    (summary,) = notebook.cells[1].outputs
    assert summary.data["text/plain"].startswith("Job saved (local): Complete after ")
    assert "&lt;i&gt;loss 0.25" in summary.data["text/html"]
    assert "This machine" in notebook.cells[2].outputs[0].data["text/plain"]
    assert len(json.dumps(notebook)) < 5000
