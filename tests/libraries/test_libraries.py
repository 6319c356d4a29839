"""The promise with the libraries that people train with, and what is said where it cannot be kept."""

import json
import os
import shutil

import pytest

from tests.support.backends import why_absent
from tests.support.tiers import marks_of, read_cases

CASES = read_cases("libraries.toml")
OFFLINE = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
IMAGE = os.environ.get("TEST_LIBRARIES_IMAGE")
"""One that has the kernel's releases of the extra `libraries`."""
IN_A_SESSION = "--session s --keep-above 2k"


def play(kernel, case, first_line):
    for name, text in case.get("files", {}).items():
        (kernel.folder / name).parent.mkdir(exist_ok=True)
        (kernel.folder / name).write_text(text)
    kernel.run(case["before"])
    cell, after = kernel.attempt(first_line + case["cell"]), kernel.attempt(case["after"] or "pass")
    own = [None] if case.get("quiet") else [cell.stdout]
    return cell, json.dumps([*own, cell.error, after.stdout, after.error], indent=1)


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks_of(case)) for name, case in CASES.items()])
@pytest.mark.parametrize("session", ["", pytest.param(IN_A_SESSION, marks=pytest.mark.thorough, id="session")])
def test_case(name, session, new_kernel, tmp_path):
    case = CASES[name]
    options = case.get("options", "-b docker" if case.get("backend") == "remote" else "")
    if "docker" in options and (reason := why_absent("docker")):
        pytest.skip(reason)
    if "docker" in options and "needs" in case:
        options = f"{options} --image {IMAGE}" if IMAGE else "-b folders"
    (where := tmp_path / "plain/notebooks").mkdir(parents=True)
    _, plain = play(new_kernel(where, **OFFLINE), case, "")
    shutil.rmtree(where.parent)
    cell, job = play(new_kernel(**OFFLINE), case, f"%%train {options} {session}\n")
    assert job == plain, cell.traceback + cell.said()
    assert not cell.warnings


def test_state_of_own_modules_travels_both_ways_but_not_what_they_compute(kernel, folder):
    (folder / "config.py").write_text(
        "import os\nPROCESS = os.getpid()\nSEEN, LIMITS = [], {'a': 1}\nclass Run: steps = 1\n"
        "def act(x): return x\ndef note(x): SEEN.append(act(x) * Run.steps)"
    )
    (folder / "early.py").write_text("from config import act")
    kernel.run(
        "import os, config, early\nfrom config import SEEN\nscale = 3\n"
        "config.Run.steps = 2; config.LIMITS['b'] = 2; config.act = lambda x: x * scale"
    )
    cell = kernel.run(
        "%%train\nconfig.note(1); config.LIMITS['c'] = 3; config.Run.steps += 1; config.BEST = 0.5\n"
        "print(config.PROCESS == os.getpid(), early.act(1), config.LIMITS)"
    )
    assert (cell.stdout, cell.warnings) == ("True 1 {'a': 1, 'b': 2, 'c': 3}\n", "")
    assert kernel.value("[SEEN, len(config.LIMITS), config.Run.steps, config.BEST]") == [[6], 3, 3, 0.5]
    assert kernel.value("config.PROCESS == os.getpid()")
    assert kernel.run("%%train\nconfig.note(1); print(config.SEEN, config.BEST)").stdout == "[6, 9] 0.5\n"


def test_module_that_was_edited_or_holds_a_lock_is_named_and_the_advice_works(kernel, folder):
    (folder / "helper.py").write_text("rate = 1\nguard = None")
    kernel.run("import helper, importlib, threading; helper.guard = threading.Lock()")
    (folder / "helper.py").write_text("rate = 22\nguard = None")
    cell = kernel.run("%%train\nhelper.rate")
    assert (cell.result, "helper has been edited since this kernel imported it" in cell.said("note")) == ("1", True)
    assert not cell.warnings
    assert "helper.guard is a threading.Lock" in kernel.refusal("%%train\ngetattr(helper, 'gu' + 'ard')")
    assert not kernel.run("%%train\n1").warnings
    kernel.run("importlib.reload(helper);")
    cell = kernel.run("%%train\nhelper.rate")
    assert (cell.result, cell.said("note", "warning")) == ("22", "")


@pytest.fixture
def copying(new_kernel, tmp_path):
    """A kernel with a library whose objects pickle copies of their parts."""
    (site := tmp_path / "site-packages").mkdir()
    (site / "copying.py").write_text(
        "class Layer: weight = 0\nclass Model:\n"
        "    def __init__(self, weight, rates):\n"
        "        self.base, self.rates = Layer(), list(rates); self.base.weight = weight\n"
        "    def __reduce__(self): return Model, (self.base.weight, tuple(self.rates))"
    )
    kernel = new_kernel(PYTHONPATH=str(site))
    kernel.run("from copying import Model; model = Model(1, [1])")
    return kernel


def test_variable_that_was_a_part_of_a_copied_object_is_an_error(copying):
    copying.run("base = model.base")
    error = copying.refusal("%%train\nmodel.base.weight = 2")
    assert "base keeps its old state, and is no longer a part of model" in error
    assert copying.value("model.base.weight") == 2


def test_settings_travel_both_ways(new_kernel):
    kernel = new_kernel()
    kernel.run(
        "import sys, numpy as np, pandas as pd\nsys.argv = ['train.py', '--fast']\n"
        "pd.set_option('display.precision', 2); pd.options.display.float_format = lambda x: f'<{x:.1f}>'"
    )
    show = "print(sys.argv, pd.DataFrame(np.full((9, 30), 1 / 3)), np.geterr(), sys.getrecursionlimit())"
    assert kernel.run(f"%%train\n{show}").stdout == kernel.run(show).stdout
    change = "sys.argv.append('x'); pd.reset_option('display.precision'); np.seterr(all='raise')"
    change += "; sys.setrecursionlimit(4321)"
    assert kernel.run(f"%%train\n{change}\n{show}").stdout == kernel.run(show).stdout


def test_change_that_cannot_be_seen_is_an_error_and_the_advice_works(kernel):
    kernel.run(
        "class Run:\n    def __init__(self): self.pid = 0\n    def __reduce__(self): return Run, ()\nrun = Run()"
    )
    assert not kernel.run("%%train\nprint(run.pid)").warnings
    error = kernel.refusal("%%train\nrun.pid += 2; pid = run.pid")
    assert "What the cell did to run did not come back, as its class leaves out .pid" in error
    assert kernel.value("[run.pid, pid]") == [0, 2]


def test_part_that_the_cell_changes_apart_from_its_whole_is_an_error_and_the_advice_works(copying):
    copying.run("rates = model.rates")
    assert not copying.run("%%train\nprint(rates, model.rates)").warnings
    error = copying.refusal("%%train\nrates.append(2); print(model.rates)")
    assert "In the job, model had a copy of rates, and did not see the cell change it" in error
    assert copying.run("%%train\nprint(model.rates)").stdout == "[1, 2]\n"


def test_change_is_made_wholly_or_not_at_all(kernel):
    kernel.run("import threading\nclass Run: pass\nrun = Run(); run.step = 0; run.lock = None; log = []")
    error = kernel.refusal("%%train\nrun.step = 1; run.lock = threading.Lock(); log.append(1)")
    assert "A change to run did not come back: run.lock is a threading.Lock" in error
    assert kernel.value("[run.step, run.lock, log]") == [0, None, [1]]


@pytest.mark.slow
def test_backward_through_a_graph_that_stayed_behind_is_refused_and_the_advice_works(kernel):
    kernel.run("import torch; w = torch.ones(2, requires_grad=True); loss = (w * 2).sum()")
    assert "loss was computed in another process" in kernel.attempt("%%train\nloss.backward()").traceback
    assert not kernel.run("%%train\nloss = (w * 2).sum(); loss.backward()").warnings
    assert kernel.value("w.grad.tolist()") == [2, 2]
    kernel.run("%%train\nlater = (w * 3).sum()")
    assert "later was computed in another process" in kernel.refusal("(later + w.sum()).backward()")


def test_environment_comes_back(kernel):
    kernel.run("import os; os.environ['OLD_FLAG'] = '1'")
    assert not kernel.run("%%train\nos.environ['NEW_FLAG'] = '2'; del os.environ['OLD_FLAG']").warnings
    assert kernel.value("[os.environ.pop('NEW_FLAG'), 'OLD_FLAG' in os.environ]") == ["2", False]


@pytest.mark.backends("local", "folders")
def test_working_folder_comes_back(kernel, folder):
    assert not kernel.run("%%train\nimport os; os.mkdir('inner'); os.chdir('inner')").warnings
    assert kernel.value("os.getcwd()") == str(folder / "inner")
