"""Headless notebooks and terminal IPython."""

import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pexpect

ROOT = Path(__file__).parents[1]


def test_quickstart_notebook_trains_and_evaluates(folder):
    shutil.copy(ROOT / "notebooks/quickstart.ipynb", folder)
    subprocess.run(["jupyter", "execute", "--inplace", "quickstart.ipynb"], check=True)
    cells = nbformat.read(folder / "quickstart.ipynb", 4).cells
    printed = "".join(output.get("text", "") for cell in cells for output in cell.get("outputs", []))
    assert float(printed.partition("Test accuracy: ")[2].partition("%")[0]) > 95


def test_failed_job_stops_a_headless_run(folder):
    sources = ["%load_ext jupyter_trainer", "%%train\n1 / 0", "open('later', 'w')"]
    nbformat.write(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources))), "failing.ipynb")
    run = subprocess.run(["jupyter", "execute", "failing.ipynb"], capture_output=True, text=True, check=False)
    assert run.returncode
    assert "ZeroDivisionError" in run.stderr
    assert not (folder / "later").exists()


def test_terminal_ipython():
    terminal = pexpect.spawn(sys.executable, ["-m", "IPython", "--simple-prompt", "--colors=nocolor"], encoding="utf-8")

    def enter(code, *expected):
        terminal.expect(r"In \[\d+\]: ")
        terminal.sendline(code)
        for text in expected:
            terminal.expect_exact(text)

    enter("%load_ext jupyter_trainer")
    enter("items = [20]")
    enter("%%train\nitems.append(22); print('sum', sum(items))\nlen(items)\n\n", "sum 42", "Complete", "]: 2")
    enter("%%train\nimport time; items.pop(); print('n' + 'ap'); time.sleep(600)\n\n", "nap")
    terminal.sendintr()
    terminal.expect_exact("KeyboardInterrupt")
    enter("print('left', items)", "left [20]")
    terminal.close(force=True)
