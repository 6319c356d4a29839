"""What only lasting processes can have: process groups, shards, graphs, and models larger than the kernel."""

import pytest

from tests.libraries.test_distributed import MODEL
from tests.sessions.test_sessions import IN, kept, status
from tests.support import devices

pytestmark = pytest.mark.slow
JOIN = "dist.init_process_group('gloo'); share = slice(dist.get_rank(), None, dist.get_world_size())\n"
SAME = "torch.allclose(model.weight, alone.weight, atol=1e-5)"


@pytest.mark.usefixtures("libraries")
@pytest.mark.backends("local", "docker", "podman", "kubernetes")
@pytest.mark.ci_on("local")
def test_group_and_ddp_model_last_and_each_rank_has_its_own_variables(kernel, backend):
    kernel.run(MODEL)
    size = "--nproc 2" if backend == "local" else "--nodes 2"
    kernel.run(f"%%train --session s {size}\n{JOIN}wrapped = DDP(model); rank = dist.get_rank(); seen = [rank]")
    kernel.run(IN + "fit(wrapped, optimizer, X[share], y[share])")
    assert kernel.value(f"[{SAME}, rank, seen]") == [True, 0, [0]]
    kernel.run("model.weight.data.zero_()")
    cell = kernel.run(IN + "print(rank, seen, wrapped.module.weight.sum().item())")
    assert sorted(cell.stdout.splitlines()) == ["[rank 0] 0 [0] 0.0", "[rank 1] 1 [1] 0.0"]
    kernel.run("rank = 0; seen.append(5)")
    assert sorted(kernel.run(IN + "print(rank, seen)").stdout.splitlines()) == [
        "[rank 0] 0 [0, 5]",
        "[rank 1] 0 [0, 5]",
    ]


@pytest.mark.parametrize("limit", ["100", "64Mi"])
def test_ddp_model_that_the_session_has_made_is_changed_by_a_plain_cell(kernel, limit):
    kernel.run(MODEL)
    kernel.run(
        f"%%train --session s --nproc 2 --keep-above {limit}\n{JOIN}"
        "net = DDP(fresh()); descent = torch.optim.SGD(net.parameters(), 0.1)"
    )
    kernel.run(IN + "fit(net, descent, X[share], y[share])")
    assert kernel.value("torch.allclose(next(net.parameters()), alone.weight, atol=1e-5)")
    kernel.run("next(net.parameters()).data.fill_(2)")
    cell = kernel.run(IN + "print(type(net).__name__, net.module.weight.sum().item()); fit(net, descent, X, y)")
    assert sorted(cell.stdout.splitlines()) == [f"[rank {rank}] DistributedDataParallel 6.0" for rank in (0, 1)]


@pytest.mark.parametrize("ranks", [pytest.param("--nproc 2", marks=pytest.mark.thorough), "--nodes 2"])
def test_sharded_model_stays_and_is_fetched_whole(new_kernel, ranks):
    kernel = new_kernel()
    kernel.run(MODEL + "from torch.nn import Linear, Sequential")
    kernel.run("def wide(): torch.manual_seed(2); return Sequential(Linear(3, 4), Linear(4, 1))")
    kernel.run("twin = wide(); plain = torch.optim.SGD(twin.parameters(), 0.01)")
    kernel.run(
        f"%%train --session s {ranks}\n{JOIN}from torch.distributed.fsdp import fully_shard\n"
        "net = wide(); fully_shard(net); descent = torch.optim.SGD(net.parameters(), 0.01)"
    )
    assert kernel.run("net").result.startswith("<sharded")
    for _ in range(2):
        kernel.run(IN + "fit(net, descent, X[share], y[share])")
        kernel.run("fit(twin, plain, X, y)")
        assert kernel.value("torch.allclose(net(X), twin(X), atol=1e-4)")
    kernel.run("net[0].weight.data.zero_();")
    assert "has changed its whole copy of net" in kernel.refusal(IN + "pass")
    assert kernel.value("_before_pull['net'][0].weight.sum().item()") == 0
    kernel.run(IN + "fit(net, descent, X[share], y[share])")
    kernel.run("fit(twin, plain, X, y)\n%train end s")
    assert kernel.value("torch.allclose(net(X), twin(X), atol=1e-4)")


def test_autograd_graph_and_compiled_function_last(kernel):
    kernel.run("import torch; w = torch.ones(2, requires_grad=True); compiled = []")
    kernel.run(
        IN + "loss = (w * 3).sum()\ndef backend(graph, inputs): compiled.append(1); return graph\n"
        "double = torch.compile(lambda x: x * 2, backend=backend); double(torch.ones(2));"
    )
    assert not kernel.run(IN + "loss.backward(); out = double(torch.ones(2))").warnings
    assert kernel.value("[w.grad.tolist(), out.tolist(), compiled]") == [[3, 3], [2, 2], [1]]


@pytest.mark.thorough
def test_ranks_that_are_stuck_after_one_has_failed_are_freed_and_keep_their_variables(kernel):
    kernel.run("import torch, torch.distributed as dist")
    kernel.run(f"%%train --session s --nproc 2 --keep-above 1k\n{JOIN}big = torch.ones(900)")
    # If rank 1 failed before rank 0 was inside the collective, an interrupt would be enough to free that.
    lag = "import time; dist.barrier(); time.sleep(2 * dist.get_rank())\n"
    cell = kernel.attempt(IN + lag + "1 / (1 - dist.get_rank()); dist.all_reduce(big)")
    assert cell.error[0] == "ZeroDivisionError"
    assert "Rank 0 was stuck" in cell.warnings
    assert "call destroy_process_group() and init_process_group()" in cell.warnings
    cell = kernel.run(IN + f"dist.destroy_process_group(); {JOIN}big.fill_(1); dist.all_reduce(big); big[0].item()")
    assert (cell.result, status(kernel)) == ("2.0", ["Idle"])


def test_model_stays_on_its_gpu_for_a_notebook_that_has_none(new_kernel, tmp_path):
    kernel = new_kernel()
    kernel.run("import torch; rows = torch.ones(8, 600)")
    log = tmp_path / "gpu.log"
    kernel.run(
        f"%%train --session s --keep-above 100k -e PYTHONPATH={devices.simulated()} -e SIMULATED_GPU_LOG={log}\n"
        "model = torch.nn.Linear(600, 600).cuda(); descent = torch.optim.SGD(model.parameters(), 0.001)"
    )
    for _ in range(2):
        cell = kernel.run(
            IN + "loss = model(rows.cuda()).square().mean(); loss.backward(); descent.step(); loss.is_cuda"
        )
        assert (cell.result, cell.warnings) == ("True", "")
    assert sum(count for _, count in devices.events(log, "left")) < 10_000
    assert kernel.value("str(model.weight.device)") == "cpu"
    assert kernel.run(IN + "model.weight.is_cuda").result == "True"


@pytest.mark.usefixtures("libraries")
@pytest.mark.backends("docker", "podman", "kubernetes")
@pytest.mark.thorough
def test_kernel_of_1500_mb_trains_a_model_of_4_gb(new_kernel, folder):
    kernel = new_kernel()
    kernel.run("import resource; resource.setrlimit(resource.RLIMIT_DATA, (1500 * 10**6,) * 2)")
    kernel.run("import torch; rows = torch.randn(2, 4000); losses = []")
    kernel.run(
        IN
        + "base = torch.nn.ParameterList(torch.full((4000, 4000), 1 / 4000) for _ in range(63)).requires_grad_(False)\n"
        "model = torch.nn.ModuleDict({'base': base, 'adapter': torch.nn.Linear(4000, 1)})\n"
        "def predict(x):\n    for weight in model.base: x = x + x @ weight * 0.01\n    return model.adapter(x)"
    )
    kernel.run(
        IN + "descent = torch.optim.SGD(model.adapter.parameters(), 1e-4)\nfor _ in range(2):\n"
        "    descent.zero_grad(); loss = (predict(rows) - 5).square().mean(); loss.backward(); descent.step()\n"
        "    losses.append(loss.item())"
    )
    kernel.run(IN + "losses.append((predict(rows) - 5).square().mean().item())")
    kernel.run(IN + "torch.save(model.adapter.state_dict(), 'adapter.pt')")
    assert kernel.value("[losses[2] < losses[0], list(torch.load('adapter.pt'))]") == [True, ["weight", "bias"]]
    assert "it has 4.03 GB, and this kernel has room for" in kernel.refusal("predict(rows)")
    assert kept(kernel) >= {"model", "base"}
    assert (
        sum(job["bytes_sent"] for job in map(kernel.command, (f"get {j['name']}" for j in kernel.command("list"))))
        < 10**6
    )
