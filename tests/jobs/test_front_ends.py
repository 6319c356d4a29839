"""Headless notebooks and terminal IPython."""

import subprocess
import sys

import nbformat
import pexpect
import pytest


@pytest.mark.slow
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
