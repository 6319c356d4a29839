"""What only a real GPU can show: NVIDIA's driver, its memory, and NCCL. `scripts/gpu` runs these, with one GPU."""

import pytest

from tests.gpus.test_device_tensors import TRAINING
from tests.sessions.test_sessions import IN, status
from tests.support import devices

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]
# NCCL refuses two ranks on one GPU, unless it takes them for two machines. They then talk through sockets.
TWO_NODES = "--nodes 2 --env NCCL_SOCKET_IFNAME=lo --env NCCL_IB_DISABLE=1"
JOIN = """
import os; os.environ['NCCL_HOSTID'] = f'node-{this_job.rank}'
dist.init_process_group('nccl'); share = X[this_job.rank :: 2].cuda()
"""


@pytest.fixture
def with_a_gpu(new_kernel):
    return new_kernel(**devices.environment("real"))


@pytest.fixture
def laptop(new_kernel):
    """Only its jobs have the GPU."""
    kernel = new_kernel(**devices.environment("real") | {"CUDA_VISIBLE_DEVICES": ""})
    kernel.run("%train config --env CUDA_VISIBLE_DEVICES=0")
    return kernel


def test_ddp_over_nccl_trains_a_laptops_model_in_two_jobs(laptop):
    laptop.run(TRAINING + "optimizer = torch.optim.Adam(model.parameters(), 0.05)")
    for steps in (2, 3):
        cell = laptop.run(
            f"%%train {TWO_NODES}{JOIN}wrapped = torch.nn.parallel.DistributedDataParallel(model.cuda())\n"
            f"fit(wrapped, optimizer, share, {steps}); dist.destroy_process_group()"
        )
        assert not cell.warnings
    assert laptop.value("agrees(model)")


@pytest.mark.parametrize("ending", ["", "dist.destroy_process_group()"], ids=["group left", "group destroyed"])
def test_model_sharded_over_nccl_comes_back_whole_with_its_optimizer(laptop, ending):
    laptop.run(TRAINING)
    cell = laptop.run(
        f"%%train {TWO_NODES}{JOIN}fully_shard(model[0]); fully_shard(model)\n"
        f"optimizer = torch.optim.Adam(model.parameters(), 0.05); fit(model, optimizer, share)\n{ending}"
    )
    assert (laptop.value("[agrees(model), type(model).__name__]"), cell.warnings) == ([True, "Sequential"], "")
    laptop.run("fit(alone, lone_optimizer, X, 2)")
    laptop.run("%%train\nfit(model, optimizer, X.cuda(), 2)")
    assert laptop.value("agrees(model)")


def test_model_of_the_older_fsdp_comes_back_over_nccl(laptop):
    laptop.run(TRAINING)
    laptop.run(
        f"%%train {TWO_NODES} --out model{JOIN}wrapped = FSDP(model.cuda())\n"
        "fit(wrapped, torch.optim.Adam(wrapped.parameters(), 0.05), share)"
    )
    assert laptop.value("agrees(model)")


def test_session_keeps_a_model_sharded_over_nccl(laptop):
    laptop.run(TRAINING)
    laptop.run(
        f"%%train --session s {TWO_NODES}{JOIN}net = fresh(); fully_shard(net)\n"
        "descent = torch.optim.Adam(net.parameters(), 0.05); fit(net, descent, share, 2)"
    )
    laptop.run(IN + "fit(net, descent, share, 3)")
    assert laptop.value("agrees(net)")


LONE_COLLECTIVE = """
import time; dist.all_reduce(weights); weights[0].item(); time.sleep(2 * this_job.rank)
1 / (1 - this_job.rank); dist.all_reduce(share); share.sum().item()
"""


def test_job_whose_rank_is_stuck_in_nccl_ends_with_the_others_error(laptop):
    laptop.run(TRAINING)
    cell = laptop.attempt(f"%%train {TWO_NODES}{JOIN}weights = torch.ones(900, device='cuda'){LONE_COLLECTIVE}")
    assert cell.error[0] == "ZeroDivisionError"


def test_session_whose_rank_is_stuck_in_nccl_is_freed_and_keeps_its_variables(laptop):
    laptop.run(TRAINING)
    laptop.run(f"%%train --session s --keep-above 1k {TWO_NODES}{JOIN}weights = torch.ones(900, device='cuda')")
    cell = laptop.attempt(IN + LONE_COLLECTIVE)
    assert cell.error[0] == "ZeroDivisionError"
    assert "Rank 0 was stuck" in cell.warnings
    cell = laptop.run(IN + f"dist.destroy_process_group(){JOIN}dist.all_reduce(weights); weights[0].item()")
    assert (cell.result, status(laptop)) == ("4.0", ["Idle"])


def test_interrupt_brings_back_what_the_gpu_has_done(with_a_gpu):
    with_a_gpu.run("import torch; counts = torch.zeros(2**22, device='cuda')")
    with_a_gpu.start("%%train\ncounts += 1; print('counting')\nwhile True: counts += 1; torch.cuda._sleep(10**6)")
    with_a_gpu.until(lambda cell: cell.stdout)
    with_a_gpu.interrupt()
    assert with_a_gpu.finish().error[0] == "KeyboardInterrupt"
    assert with_a_gpu.value("counts.min().item() == counts.max().item() > 0")


def test_gpu_that_has_failed_costs_only_what_was_on_it(with_a_gpu):
    with_a_gpu.run("import torch; losses, table = [], torch.nn.Embedding(4, 2).cuda()")
    cell = with_a_gpu.attempt("%%train\nlosses.append(1); table(torch.tensor([9], device='cuda')).sum().item()")
    assert "device-side assert" in cell.error[1]
    assert "so the tensors of table on it are as they were before the job" in cell.said("note")
    with_a_gpu.run("%%train\nlosses.append(table(torch.tensor([3], device='cuda')).numel())")
    assert with_a_gpu.value("losses") == [1, 2]


def test_job_says_when_it_has_left_its_gpu_unused(laptop):
    laptop.run("import torch\n%train config --gpus 1 --no-gpu-check")
    assert "never used" not in laptop.run("%%train\ntorch.ones(1).cuda().item();").said()
    assert "held GPUs, and never used them" in laptop.run("%%train\ntorch.cuda.is_available();").said("note")
