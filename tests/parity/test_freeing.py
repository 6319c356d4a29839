"""An input that a cell drops is freed as in a plain cell, in the job and in the notebook."""

import pytest

from tests.support import devices

pytestmark = pytest.mark.slow

SETUP = """
import gc, weakref, numpy as np, torch
from torch.multiprocessing.reductions import StorageWeakRef
def trained():
    model = torch.nn.Sequential(torch.nn.Linear(600, 600), torch.nn.Linear(600, 1))
    optimizer = torch.optim.Adam(model.parameters())
    step(model, optimizer)
    return model, optimizer
def step(model, optimizer):
    model(torch.ones(600)).sum().backward()
    optimizer.step()
def watch(tensor):
    return StorageWeakRef(tensor.untyped_storage()).expired
class Big:
    pass
"""
DROPS = {
    "del": "gone = watch(model[0].weight); del model, optimizer; print(gone())",
    "rebinding after training": (
        "gone = [watch(model[0].weight), watch(optimizer.state[model[0].weight]['exp_avg'])]; step(model, optimizer)\n"
        "model = None; print(gone[0]()); optimizer = 1; print([each() for each in gone])"
    ),
    "zero_grad in a function": (
        "def run():\n    gone = watch(model[0].weight.grad); optimizer.zero_grad(); print(gone())\nrun()"
    ),
    "another type in a function": ("def run():\n    gone = watch(model[0].weight); model.half(); print(gone())\nrun()"),
    "a cycle in a function": (
        "def run():\n    global model, optimizer\n    gone = watch(model[0].weight); model.own = [model]\n"
        "    del model, optimizer; gc.collect(); print(gone())\nrun()"
    ),
    "items in a loop": (
        "for name in list(table):\n    gone = weakref.ref(table[name]); del table[name]; print(gone() is None)"
    ),
}


@pytest.mark.parametrize("options", ["", pytest.param("--session s", marks=pytest.mark.thorough), "--no-return"])
def test_job_frees_what_its_cell_drops(options, kernel):
    kernel.run(SETUP)
    for name, code in DROPS.items():
        shown = []
        for first_line in ("", f"%%train {options}\n"):
            kernel.run("model, optimizer = trained(); table = {'a': np.ones(200_000), 'b': Big()}")
            shown.append(kernel.run(f"{first_line}{code}\ngone = None").stdout)
        assert shown[1] == shown[0], name
        assert shown[0].rstrip("]\n").endswith("True"), name


@pytest.mark.parametrize("device", ["cuda", pytest.param("real", marks=pytest.mark.gpu)])
def test_each_rank_frees_the_memory_of_its_device(device, new_kernel):
    kernel = new_kernel(**devices.environment(device))
    kernel.run(f"{SETUP}\nmodel, teacher = (torch.nn.Linear(600, 600).cuda() for _ in range(2))")
    code = "gone = watch(model.weight), watch(teacher.weight); model.cpu(); del teacher"
    code += "\nprint(gone[0](), gone[1]()); del gone"
    assert kernel.run(f"%%train --nproc 2\n{code}").stdout.count("True True") == 2
    assert kernel.value("model.weight.is_cpu")


def test_sharding_frees_the_whole_weights(kernel):
    kernel.run(f"{SETUP}\nmodel = torch.nn.Linear(600, 600); before = model.weight.sum().item()")
    cell = kernel.run(
        "%%train --nproc 2\nimport torch.distributed as dist; from torch.distributed.fsdp import fully_shard\n"
        "dist.init_process_group('gloo'); gone = watch(model.weight); fully_shard(model); print(gone()); del gone"
    )
    assert cell.stdout.count("True") == 2
    assert kernel.value("model.weight.sum().item() == before")


@pytest.mark.parametrize("options", ["", "--session s"])
def test_what_the_notebook_still_holds_gets_the_changes_made_before_the_drop(options, kernel):
    kernel.run(
        f"{SETUP}\nmodel, optimizer = trained(); layer = model[1]; weights = model[0].weight.data\n"
        "whole = np.zeros(400_000); half = whole[:300_000]; rows = [{'n': n} for n in range(2000)]; first = rows[0]"
    )
    kernel.run(
        f"%%train {options}\nmodel.eval(); model[0].weight.data.fill_(2); half += 1; rows[0]['n'] = -1\n"
        "del model, half, rows; gc.collect(); done = True"
    )
    assert kernel.value("[layer.training, weights.mean().item(), whole.sum(), first]") == [False, 2, 300_000, {"n": -1}]
    assert kernel.run(f"%%train {options}\nprint(weights.mean().item(), whole.sum(), first['n'])").stdout == (
        "2.0 300000.0 -1\n"
    )


def test_job_frees_many_small_records_and_returns_those_that_it_keeps(kernel):
    kernel.run("import sys; rows = [{'n': n, 'tags': [n]} for n in range(100_000)]")
    cell = kernel.run(
        "%%train\nrows[0]['n'] = 'first'; before = sys.getallocatedblocks()\nrows = rows[:2]\n"
        "print(before - sys.getallocatedblocks() > 250_000)"
    )
    assert cell.stdout == "True\n"
    assert kernel.value("rows") == [{"n": "first", "tags": [0]}, {"n": 1, "tags": [1]}]


def test_session_frees_a_kept_value_within_the_cell(kernel):
    kernel.run("import weakref, numpy as np")
    kernel.run("%%train --session s --keep-above 1Ki\nkept = np.ones(1000)")
    cell = kernel.run("%%train --session s\ngone = weakref.ref(kept); kept = np.zeros(1000); print(gone()); del gone")
    assert cell.stdout == "None\n"


@pytest.mark.parametrize("options", ["", "--background", "--session s"])
@pytest.mark.parametrize("ending", ["", "1 / 0"])
def test_plain_cell_frees_what_a_job_has_had(options, ending, kernel):
    kernel.run("import weakref, numpy as np; array, table = np.ones(300_000), {'a': np.ones(300_000)}")
    kernel.attempt(f"%%train {options}\nprint(len(array), len(table)); {ending}")
    code = "gone = weakref.ref(array), weakref.ref(table['a'])\ndel array\ntable = 0\nprint(gone[0](), gone[1]())"
    assert kernel.run(code).stdout == "None None\n"
