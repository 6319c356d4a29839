"""Several ranks, with real PyTorch."""

import json
import re

import pytest

from tests.support import devices
from tests.support.backends import REMOTE

MODEL = """
import torch, torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from jupyter_trainer import this_job
torch.manual_seed(0)
X = torch.randn(16, 3); y = X @ torch.tensor([[1.0], [2.0], [3.0]])
def fresh():
    torch.manual_seed(1)
    return torch.nn.Linear(3, 1)
def fit(model, optimizer, X, y):
    for _ in range(20):
        optimizer.zero_grad(); torch.nn.functional.mse_loss(model(X), y).backward(); optimizer.step()
alone, model = fresh(), fresh()
fit(alone, torch.optim.SGD(alone.parameters(), 0.1), X, y)
original, optimizer = model, torch.optim.SGD(model.parameters(), 0.1)
"""
JOINED = "import os, time, torch, torch.distributed as dist\ndist.init_process_group('gloo'); rank = dist.get_rank()\n"


@pytest.mark.backends(*REMOTE)
@pytest.mark.usefixtures("libraries")
@pytest.mark.ci_on("kubernetes")
def test_ddp_trains_the_notebooks_model_across_nodes(kernel):
    train_with_ddp(kernel, "--nodes 2", 2)


@pytest.mark.parametrize(
    ("options", "world"), [("--nproc 2", 2), pytest.param("--nodes 2 --nproc 2", 4, marks=pytest.mark.slow)]
)
def test_ddp_trains_the_notebooks_model(kernel, options, world):
    train_with_ddp(kernel, options, world)


@pytest.mark.thorough
def test_ddp_trains_the_notebooks_model_on_a_gpu(new_kernel):
    kernel = new_kernel(PYTHONPATH=str(devices.simulated()))
    kernel.run("import torch; torch.set_default_device('cuda')")
    train_with_ddp(kernel, "--nodes 2 --nproc 2", 4)
    assert kernel.value("str(model.weight.device)") == "cuda:0"


@pytest.mark.thorough
def test_ranks_get_tensors_on_their_own_lazy_device_and_rank_0s_come_back(new_kernel):
    kernel = new_kernel(PYTHONPATH=str(devices.LAZY))
    kernel.run("import torch; weights = torch.ones(2, device='lazy')")
    cell = kernel.run(
        f"%%train --nproc 2\n{JOINED}total = weights.cpu(); dist.all_reduce(total)\n"
        "weights.copy_(total + rank); print(weights.device)"
    )
    assert sorted(cell.stdout.splitlines()) == ["[rank 0] lazy:0", "[rank 1] lazy:1"]
    assert kernel.value("[weights.tolist(), str(weights.device)]") == [[2, 2], "lazy:0"]


def train_with_ddp(kernel, options, world):
    kernel.run(MODEL)
    cell = kernel.run(
        f"%%train {options}\ndist.init_process_group('gloo')\nmodel = DDP(model)\n"
        "share = slice(dist.get_rank(), None, dist.get_world_size())\nfit(model, optimizer, X[share], y[share])\n"
        "print('rank', this_job.rank, 'of', this_job.world_size)\ndist.destroy_process_group()"
    )
    assert {f"[rank {r}] rank {r} of {world}" for r in range(world)} <= set(cell.stdout.splitlines())
    assert "model: the model came back without its DistributedDataParallel wrapper" in cell.said("note")
    assert not cell.warnings
    assert kernel.value("[model is original, torch.allclose(model.weight, alone.weight, atol=1e-5)]") == [True, True]


@pytest.mark.slow
def test_ranks_get_torchruns_environment(kernel, folder):
    (folder / "show.py").write_text(
        "import json, os\njson.dump(dict(os.environ), open(os.environ['RANK'] + '.json', 'w'))"
    )
    kernel.run("import os; json = __import__('json'); json.dump(dict(os.environ), open('base.json', 'w'))")
    kernel.run("!torchrun --nproc-per-node 2 --standalone --local-addr 127.0.0.1 show.py")
    torchruns = json.loads((folder / "1.json").read_text())
    added = torchruns.keys() - json.loads((folder / "base.json").read_text()).keys()
    kernel.run("%%train --nodes 2 --nproc 2\nimport show")
    ours = json.loads((folder / "3.json").read_text())
    assert {"RANK", "MASTER_PORT"} <= added
    assert {name for name in added if re.match("TORCH|ROLE|GROUP|LOCAL|MASTER|OMP|WORLD", name)} <= ours.keys()
    numbers = ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE")
    assert [ours[name] for name in numbers] == ["3", "1", "1", "4", "2", "2"]
    assert not {"JPY_PARENT_PID", "JPY_SESSION_NAME"} & ours.keys()


@pytest.mark.slow
def test_all_ranks_start_from_the_notebooks_generators(kernel):
    draw = "print(random.random(), np.random.rand(), torch.rand(1).item())"
    seed = "import random, numpy as np, torch; random.seed(1); np.random.seed(2); torch.manual_seed(3);"
    first, second = kernel.run(f"{seed}{draw};{draw}").stdout.splitlines()
    kernel.run(seed)
    assert sorted(kernel.run(f"%%train --nproc 2\n{draw}").stdout.splitlines()) == [
        f"[rank {r}] {first}" for r in (0, 1)
    ]
    assert kernel.run(draw).stdout.strip() == second


@pytest.mark.backends("local", "docker")
@pytest.mark.usefixtures("libraries")
@pytest.mark.slow
@pytest.mark.ci_on("local")
def test_loader_workers_find_notebook_classes_without_running_the_cell_again(kernel):
    kernel.run(
        "import torch\noffset = 100\nclass Numbers(torch.utils.data.Dataset):\n"
        "    def __len__(self): return 2\n    def __getitem__(self, i): return i + offset"
    )
    cell = kernel.run(
        "%%train\nprint('once'); offset = 200\nclass Batch:\n    def __init__(self, items): self.total = sum(items)\n"
        "for method in ('fork', 'spawn', 'forkserver'):\n"
        "    options = dict(num_workers=1, collate_fn=Batch, multiprocessing_context=method)\n"
        "    (batch,) = torch.utils.data.DataLoader(Numbers(), 2, **options)\n"
        "    print(method, batch.total, type(batch) is Batch)"
    )
    assert cell.stdout == "once\nfork 401 True\nspawn 401 True\nforkserver 401 True\n"


def test_spawned_pool_finds_notebook_functions(kernel):
    kernel.run("import multiprocessing\nscale = 3\ndef times(x): return x * scale")
    kernel.run("%%train\nwith multiprocessing.get_context('spawn').Pool(1) as pool: found = pool.map(times, [1, 2])")
    assert kernel.value("found") == [3, 6]


@pytest.mark.backends
@pytest.mark.usefixtures("libraries")
@pytest.mark.parametrize("options", [pytest.param("--nproc 2", marks=pytest.mark.thorough), "--nodes 2"])
@pytest.mark.ci_on("local")
def test_rank_that_raises_is_the_one_shown(kernel, options):
    cell = kernel.attempt(
        f"%%train {options}\n{JOINED}before = 1\ntry:\n    if rank == 1: raise ValueError('bad batch')\n"
        "    dist.all_reduce(torch.ones(1))\nfinally:\n    dist.destroy_process_group(); time.sleep(0.1 * rank)"
    )
    assert cell.error == ("ValueError", "bad batch")
    assert "Raised in rank 1" in cell.traceback
    assert kernel.value("before") == 1
    assert kernel.command("get")["reason"] == "Rank 1: ValueError: bad batch"


@pytest.mark.backends
@pytest.mark.usefixtures("libraries")
@pytest.mark.slow
@pytest.mark.ci_on("local")
def test_rank_that_is_killed_is_named_with_its_signal(kernel):
    message = kernel.refusal(f"%%train --nodes 2\n{JOINED}if rank == 1: os.kill(os.getpid(), 9)\ndist.barrier()")
    assert "Rank 1 was killed by SIGKILL (signal 9)" in message
    assert [each["status"] for each in kernel.command("get")["instances"]] == ["Stopped", "Failed"]


def test_rank_that_ignores_the_interrupt_is_killed(kernel):
    cell = kernel.attempt(
        "%%train --nproc 2\nimport os, signal, time\nif os.environ['RANK'] == '0':\n"
        "    signal.signal(signal.SIGINT, signal.SIG_IGN); open('deaf', 'w'); time.sleep(600)\n"
        "while not os.path.exists('deaf'): time.sleep(0.01)\n1 / 0"
    )
    assert cell.error[0] == "ZeroDivisionError"
    assert "No variables came back" in cell.warnings


def test_lost_node_fails_the_job(kernel):
    code = "import os, time\nif os.environ['RANK'] == '1': os.kill(os.getppid(), 9)\ntime.sleep(600)"
    assert "Node 1 was lost" in kernel.refusal(f"%%train --nodes 2\n{code}")


@pytest.mark.slow
def test_ranks_wait_for_a_late_rank_0_and_say_so(kernel, folder):
    late = "import os, time\nwhile os.environ['RANK'] == '0' and not os.path.exists('go'): time.sleep(0.05)\n"
    kernel.start(f"%%train --nproc 2\n{late}{JOINED}dist.barrier()")
    kernel.until(lambda cell: "Rank 1 is waiting in init_process_group()" in cell.said("note"))
    (folder / "go").touch()
    assert not kernel.finish().error


def test_ranks_agree_on_the_order_of_a_set(kernel):
    lines = kernel.run("%%train --nproc 2\nprint(*set('abcdefghijklmnop'))").stdout.splitlines()
    assert lines[0].partition("] ")[2] == lines[1].partition("] ")[2]


def test_one_process_looks_distributed_only_if_the_cell_does(kernel):
    assert (
        kernel.run("%%train\nimport os; print([name for name in os.environ if name.startswith('LOCAL_R')])").stdout
        == "[]\n"
    )
    assert kernel.run("%%train\nprint(os.environ['LOCAL_RANK'], os.environ['WORLD_SIZE'])").stdout == "0 1\n"
