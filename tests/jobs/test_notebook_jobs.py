"""`submit FILE.ipynb`: a whole notebook as one job."""

import json

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from tests.support.kernel import eventually


def write(path, *sources):
    """The first of the sources is tagged `parameters`."""
    cells = [new_markdown_cell("# Fit"), *map(new_code_cell, sources)]
    cells[1].metadata.tags = ["parameters"]
    path.parent.mkdir(exist_ok=True)
    nbformat.write(new_notebook(cells=cells), path)
    return path.read_bytes()


def outputs(path):
    """Give the text that each cell of code has shown."""
    nbformat.validate(notebook := nbformat.read(path, 4))

    def text(output):
        return output.get("text") or output.get("ename") or output["data"]["text/plain"]

    return ["".join(map(text, cell.outputs)) for cell in notebook.cells if cell.cell_type == "code"]


@pytest.mark.backends("local", "folders", "docker", "kubernetes", "ssh", "slurm", on_hosts=False)
@pytest.mark.slow
@pytest.mark.ci_on("ssh")
def test_notebook_runs_with_its_parameters_and_files_and_comes_back(kernel, folder):
    before = write(
        folder / "work/fit.ipynb",
        "lr, depth = 0.5, 1\nlabel = 'x'",
        "%load_ext jupyter_trainer\nimport helper\nrows = open('rows' + '.txt').read()\nprint(rows, helper.SCALE * lr)",
        "%%train\nopen('model.txt', 'w').write(label)\nthis_result = (depth, label)",
        "from jupyter_trainer import this_job\nthis_job.report(loss=lr)\n!echo shell\nthis_result",
    )
    (folder / "work/helper.py").write_text("SCALE = 10")
    (folder / "work/rows.txt").write_text("rows")
    kernel.run("%train submit work/fit.ipynb --name fit --param lr=0.25 --param label=007 -o done.ipynb")
    kernel.run("%train attach fit")
    shown = outputs(folder / "done.ipynb")
    assert (shown[2], shown[4]) == ("rows 2.5\n", "shell\r\n(1, '007')")
    assert ((folder / "work/model.txt").read_text(), (folder / "work/fit.ipynb").read_bytes()) == ("007", before)
    assert kernel.command("compare fit")[0]["metrics"] == {"loss": 0.25}


@pytest.mark.backends("local", "folders")
@pytest.mark.slow
@pytest.mark.ci_on("folders")
def test_failed_or_stopped_notebook_comes_back_with_its_outputs_so_far(kernel, folder):
    write(folder / "a.ipynb", "n = 0", "print('first')", "print('second'); 1 / n", "print('never')")
    write(folder / "b.ipynb", "print('first')", "import time; print('second'); time.sleep(600)", "print('never')")
    kernel.run("%train submit a.ipynb --name a\n%train submit b.ipynb --name b --as b -o b.ipynb")
    assert "Cell 3 has raised ZeroDivisionError" in kernel.refusal("%train wait a")
    assert outputs(folder / "a.a.ipynb") == ["", "first\n", "second\nZeroDivisionError", ""]
    eventually(lambda: "second" in kernel.value("b.logs()"))
    (folder / "b.ipynb").write_text("edited meanwhile")
    kernel.run("%train stop b")
    (beside,) = folder.glob("b.*.ipynb")
    assert (outputs(beside), (folder / "b.ipynb").read_text()) == (["first\n", "second\n", ""], "edited meanwhile")


@pytest.mark.thorough
def test_notebook_from_a_shell_needs_nobody_to_watch_it(cli, folder, monkeypatch):
    monkeypatch.chdir(folder)
    write(folder / "my notes.ipynb", "n = 1", "n + 1")
    cli("submit", "my notes.ipynb", "--param", "n=[2]", "--param", "n=4", "-o", "out.ipynb")
    eventually((folder / "out.ipynb").exists)
    assert outputs(folder / "out.ipynb")[-1] == "5"
    cli("submit", "my notes.ipynb", "--param", "n=5")
    assert [row["params"] for row in json.loads(cli("compare", "--json"))] == [{"n": 4}, {"n": 5}]


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ("fit.ipynb --param lrr=1", 'fit.ipynb has no variable "lrr". Did you mean'),
        ("fit.ipynb --param lr", "needs the form NAME=VALUE"),
        ("fit.ipynb -o no/out.ipynb", "in a folder that exists"),
        ("gone.ipynb", "gone.ipynb"),
        ("half.ipynb", "is no notebook that can be read"),
        ("true --param lr=1", "--param and -o are for a FILE.ipynb"),
    ],
)
def test_mistakes_are_refused_before_a_job_is_stored(kernel, folder, words, problem):
    (folder / "half.ipynb").write_bytes(write(folder / "fit.ipynb", "lr = 1")[:50])
    assert problem in kernel.refusal(f"%train submit {words}")
    assert kernel.command("list") == []
