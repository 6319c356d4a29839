"""A notebook on Windows. `test_under_wine.py` runs these from Linux. Kernels start slowly there, so each does much."""

import os
import re

import pytest

from jupyter_trainer import TrainerClient
from jupyter_trainer.frontend import prompts
from tests.support.kernel import eventually

pytestmark = [pytest.mark.skipif(os.name != "nt", reason="needs Windows"), pytest.mark.slow, pytest.mark.timeout(400)]
everywhere = pytest.mark.backends("local", "ssh", "slurm", "kubernetes", on_hosts=False)
WAITS = "import time; print('up'); time.sleep(600)"


def interrupted(kernel, code):
    kernel.start(code)
    kernel.until(lambda cell: "up" in cell.stdout)
    kernel.interrupt()
    return kernel.finish().error[0]


@everywhere
@pytest.mark.ci_on("local", "ssh")
def test_jobs_sessions_sweeps_interrupts_and_attach(new_kernel, folder):
    kernel = new_kernel()
    kernel.run("rows = [1]")
    assert kernel.run("%%train\nrows.append(2); print('héllo')").stdout == "héllo\n"
    assert interrupted(kernel, f"%%train\nrows.append(3)\n{WAITS}") == "KeyboardInterrupt"
    kernel.run("%%train --session s --keep-above 1k\nlarge = bytes(5000)")
    assert interrupted(kernel, f"%%train --session s\nrows.append(len(large))\n{WAITS}") == "KeyboardInterrupt"
    assert kernel.value("[rows, len(large)]") == [[1, 2, 3, 5000], 5000]
    kernel.run("%train end s")
    kernel.run("%%train --name grid --as grid --sweep n=range(3) --max-parallel 1\ndouble = 2 * n")
    assert kernel.value("[row['double'] for row in grid.table()]") == [0, 2, 4]
    kernel.run("%%train --name later --background --nodes 2\nimport time; time.sleep(2); total = sum(rows)")
    kernel.kill()
    kernel = new_kernel()
    kernel.run("%train attach later")
    assert kernel.value("total") == 5006
    kernel.run("%train delete grid\n%train clean --all")
    assert kernel.command("list") == []


BEFORE = r"""
import glob, os, pathlib
from pathlib import Path
for name in ("cat", "dog"):
    os.makedirs(rf"data\{name}", exist_ok=True)
    Path(rf"data\{name}\1.txt").write_text(f"{name} é")
names, whole = sorted(glob.glob(r"data\*\*.txt")), os.path.abspath(r"data\cat\1.txt")
table, folder, absolute = "|".join(map(os.path.abspath, names)), Path("data/dog"), Path.cwd() / "data"
"""
CELL = r"""
from jupyter_trainer import this_job
print([open(name).read() for name in [*names, whole, *table.split("|"), r"DATA\Cat\1.txt"]], names)
print([(os.path.basename(os.path.dirname(name)), Path(name).parent.name, Path(name).stem) for name in names])
print((folder / "1.txt").read_text(), sorted(os.listdir(absolute)), len(glob.glob(r"data\*\*.txt")))
print(os.path.exists(r"data\cow"), Path(table.split("|")[0]).resolve().relative_to(Path.cwd()).as_posix())
os.makedirs(r"out\deep")
open(r"out\deep\é.txt", "w").write("é")
made, where, text = Path("out/deep"), Path("out").absolute(), os.path.abspath("out")
(this_job.checkpoint_dir / "inner").mkdir(exist_ok=True)
(saved := this_job.checkpoint_dir / "inner/last.txt").write_text("weights");
"""
AFTER = r"""
print(ascii([made, (made / "é.txt").read_text(), where == Path.cwd() / "out", text == str(where), saved.read_text()]))
import shutil; shutil.rmtree("out")
"""


@pytest.mark.backends("ssh", "slurm", "kubernetes", on_hosts=False)
@pytest.mark.ci_on("ssh")
def test_paths_work_both_ways_and_unfit_names_are_changed(kernel, folder):
    kernel.run(BEFORE)
    job = [kernel.run(f"%%train{CELL}"), kernel.run(AFTER)]
    assert [cell.stdout for cell in job] == [kernel.run(CELL).stdout, kernel.run(AFTER).stdout]
    assert not job[0].warnings

    names = ["a.txt", "A.txt", "A.TXT", "12:30.txt", "12_30.txt", "nul.txt", "why?"]
    cell = kernel.run(f"%%train\nos.mkdir('odd')\nfor name in {names}: open(f'odd/{{name}}', 'w').write(name)")
    assert sorted(path.read_text() for path in (folder / "odd").iterdir()) == sorted(names)
    old, new = re.search(r"odd/(\S+) is (odd/[^,]+),", cell.warnings).groups()
    assert (folder / new).read_text() == old


@pytest.mark.thorough
def test_shell_lines_and_a_prompt_that_is_answered_elsewhere(kernel):
    assert kernel.run("%%train\n!echo shown\nlines = !echo kept").stdout.split() == ["shown"]
    assert kernel.value("list(lines)") == ["kept"]
    kernel.start("%%train --name asks\nword = input('Word? ')")
    kernel.asked()
    job = TrainerClient().get_job("asks")
    prompts.answer(job, job.state().question["ticket"], "given")
    assert (kernel.finish().error, kernel.value("word")) == (None, "given")


@pytest.mark.thorough
def test_log_file_has_the_lines_of_both_sides(kernel, folder):
    kernel.run("import logging; log = logging.getLogger('mine'); log.addHandler(logging.FileHandler('a.log', 'w'))")
    for cell in ("log.warning('1')", "%%train\nlog.warning('2')", "log.warning('3'); log.handlers.pop().close()"):
        kernel.run(cell)
    assert (folder / "a.log").read_text().split() == ["1", "2", "3"]


@pytest.mark.thorough
def test_local_job_has_its_packages_and_leaves_no_process(kernel):
    import psutil

    starts = (
        "import subprocess, sys; child = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(600)']).pid"
    )
    kernel.run(f"%%train --packages six --retries 1\n{starts}; prefix = sys.prefix")
    assert "environments" in kernel.value("prefix")
    eventually(lambda: not psutil.pid_exists(kernel.value("child")))
    kernel.run('%train submit --name shell "python -c print(6*7)"\n%train wait shell')
    assert kernel.run("%train logs shell").stdout.strip() == "42"
