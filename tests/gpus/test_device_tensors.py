"""Where a device's tensors go, what that costs, and what the user is told."""

import shutil

import pytest

from tests.support import devices
from tests.support.devices import events

MB = 10**6
FROZEN = """
import torch
model = torch.nn.Sequential(*(torch.nn.Linear(1500, 1500, bias=False) for _ in range(4))).cuda().requires_grad_(False)
"""
TRAINING = """
import torch, torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, fully_shard
from jupyter_trainer import this_job
def fresh():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))
def fit(model, optimizer, X, steps=5):
    for _ in range(steps):
        optimizer.zero_grad(); model(X).pow(2).mean().backward(); optimizer.step()
def agrees(model):
    pairs = zip(model.state_dict().items(), alone.state_dict().items(), strict=True)
    return all(a == b and torch.allclose(ours.cpu(), theirs, atol=1e-5) for (a, ours), (b, theirs) in pairs)
alone, model, X = fresh(), fresh(), torch.randn(8, 3)
lone_optimizer = torch.optim.Adam(alone.parameters(), 0.05)
fit(alone, lone_optimizer, X)
"""
JOIN = "dist.init_process_group('nccl'); share = X[this_job.rank :: 2].cuda()\n"


@pytest.fixture
def log(tmp_path):
    return tmp_path / "gpus.log"


@pytest.fixture
def with_gpus(new_kernel, log):
    """Starts a kernel that has two simulated GPUs, as have its jobs."""
    simulated = {"PYTHONPATH": str(devices.simulated()), "SIMULATED_GPU_LOG": str(log), "CUDA_VISIBLE_DEVICES": "0,1"}
    return lambda **env: new_kernel(**simulated | env)


def megabytes_that_leave(kernel, log, code):
    """The kernel's GPU, and the job's."""
    log.unlink(missing_ok=True)
    kernel.run(code)
    left = events(log, "left")
    return [round(sum(size for each, size in left if each == who) / MB) for who in ("kernel", "0")]


@pytest.mark.slow
def test_changed_chunk_leaves_the_gpu_once_and_an_unchanged_one_never(with_gpus, log):
    """The store has room for less than the model, so the last job's folder has to serve."""
    kernel = with_gpus()
    kernel.run(FROZEN + "%train config --store-size 10M")
    cell = "%%train\nmodel[3].weight.data += 1"
    assert megabytes_that_leave(kernel, log, cell) == [36, 9]
    assert megabytes_that_leave(kernel, log, cell) == [0, 9]
    kernel.run("model[0].weight.data[0, :2] = model[0].weight.data[0, :2].flip(0)")
    copies = "%%train\nimport copy; best = copy.deepcopy(model); corner = model[0].weight[0, :2].tolist()"
    assert megabytes_that_leave(kernel, log, copies) == [4, 0]
    assert kernel.value("corner == model[0].weight[0, :2].tolist()")
    assert kernel.value("[round(each[3].weight.mean().item()) for each in (model, best)]") == [2, 2]
    kernel.run("%train clean --all")
    assert megabytes_that_leave(kernel, log, cell) == [36, 9]


@pytest.mark.slow
def test_gpu_too_full_for_hashing_still_gives_its_changes(with_gpus):
    kernel = with_gpus(SIMULATED_GPU_BYTES=str(400 * MB))
    kernel.run("import torch; weights = torch.zeros(2 * 10**6, device='cuda')")
    cell = kernel.run(
        "%%train --out weights\nweights[-1] = 3\n"
        "filler = torch.empty(torch.cuda.mem_get_info()[0] - 1000, dtype=torch.uint8, device='cuda')"
    )
    assert (kernel.value("weights.sum().item()"), cell.warnings) == (3, "")


@pytest.mark.thorough
def test_job_that_cannot_fit_beside_the_kernels_copy_is_refused_and_the_advice_works(with_gpus):
    kernel = with_gpus(SIMULATED_GPU_BYTES=str(350 * MB))
    kernel.run(FROZEN)
    message = kernel.refusal("%%train\nmodel[0].weight.data.fill_(1);")
    assert "needs 336.0 MB on cuda:0 for its copy of the inputs, and only 314.0 MB is free" in message
    assert kernel.command("list") == []
    kernel.run("model.cpu();")
    kernel.run("%%train\nmodel.cuda()[0].weight.data.fill_(1); model.cpu();")
    assert kernel.value("model[0].weight.mean().item()") == 1


@pytest.mark.thorough
def test_result_too_large_for_the_notebooks_gpu_waits_on_the_cpu(with_gpus):
    kernel = with_gpus(SIMULATED_GPU_BYTES=str(20 * MB))
    larger = f"%%train --no-gpu-check --env SIMULATED_GPU_BYTES={500 * MB}\n"
    cell = kernel.run(larger + FROZEN)
    assert "model: tensors that were on cuda:0 are on the CPU, as it has no room here" in cell.said("note")
    assert kernel.run(larger + "print(model[0].weight.device)").stdout == "cuda:0\n"


@pytest.mark.thorough
def test_old_gradients_that_fill_the_jobs_gpu_are_named_and_the_advice_works(with_gpus):
    kernel = with_gpus(CUDA_VISIBLE_DEVICES="", SIMULATED_GPU_BYTES=str(100 * MB))
    kernel.run("import torch\n%train config --env CUDA_VISIBLE_DEVICES=0")
    kernel.run("%%train\nmodel = torch.nn.Linear(3000, 3000, bias=False).cuda(); model.weight.sum().backward()")
    again = "%%train\nmodel.zero_grad(); model.weight.sum().backward()"
    more = "%%train\nmodel.weight; torch.ones(3000, 3000, device='cuda')"
    assert "inputs took 72.0 MB of GPU memory" in kernel.attempt(more).traceback
    kernel.run(again)


@pytest.mark.slow
def test_tensors_of_the_second_gpu_go_to_a_job_with_one_and_back(with_gpus):
    kernel = with_gpus()
    kernel.run("import torch; device = torch.device('cuda:1'); weights = torch.ones(2, device=device)")
    cell = kernel.run("%%train --env CUDA_VISIBLE_DEVICES=1\nweights += torch.ones(2, device=device); more = -weights")
    assert "weights: tensors that were on cuda:1 are on cuda:0, as the job has no cuda:1" in cell.said("note")
    assert kernel.run("print(weights + more, weights)").stdout.count("device='cuda:1'") == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "visible", [pytest.param("0,1", marks=pytest.mark.thorough), ""], ids=["notebook with GPUs", "notebook without"]
)
def test_each_rank_gets_its_own_gpu_and_opens_no_other(with_gpus, log, visible):
    kernel = with_gpus(CUDA_VISIBLE_DEVICES=visible)
    kernel.run(TRAINING + "%train config --env CUDA_VISIBLE_DEVICES=0,1")
    kernel.run(
        "%%train\ndevice = torch.device('cuda:0'); model.to(device); X = X.to(device)\n"
        "optimizer = torch.optim.Adam(model.parameters(), 0.05); fit(model, optimizer, X, 2)"
    )
    log.unlink()
    cell = kernel.run(
        f"%%train --nproc 2\n{JOIN}mean = optimizer.state[model[0].bias]['exp_avg']\n"
        "print(device, X.device, share.device, mean.device)\n"
        "fit(torch.nn.parallel.DistributedDataParallel(model), optimizer, share, 3); dist.destroy_process_group()"
    )
    assert sorted(cell.stdout.splitlines()) == [f"[rank {rank}]" + f" cuda:{rank}" * 4 for rank in (0, 1)]
    assert sorted(events(log, "opened")) == [("0", 0), ("1", 1)]
    assert (kernel.value("agrees(model)"), cell.warnings) == (True, "")
    kernel.run("named = 'cuda:0'")
    assert 'named is the text "cuda:0", so every rank' in kernel.run("%%train --nproc 2\nnamed").warnings


@pytest.mark.backends("local", "docker")
@pytest.mark.usefixtures("libraries")
@pytest.mark.thorough
def test_sharded_model_and_its_optimizer_come_back_whole_from_two_nodes(kernel, folder, home):
    """To a notebook without GPUs, after the process group has been destroyed."""
    shutil.copytree(devices.simulated(), folder / "gpus", ignore=shutil.ignore_patterns("__pycache__"))
    on_gpus = "%%train --include gpus --env PYTHONPATH=gpus --env CUDA_VISIBLE_DEVICES=0"
    kernel.run(TRAINING)
    cell = kernel.run(
        f"{on_gpus} --nodes 2\n{JOIN}fully_shard(model[0]); fully_shard(model)\n"
        "optimizer = torch.optim.Adam(model.parameters(), 0.05); fit(model, optimizer, share)\n"
        "with torch.no_grad(): model(share)\ndist.destroy_process_group()"
    )
    assert (kernel.value("[agrees(model), type(model).__name__]"), cell.warnings) == ([True, "Sequential"], "")
    assert "what was sharded came back whole" in cell.said("note")
    kernel.run("fit(alone, lone_optimizer, X, 2)")
    kernel.run(f"{on_gpus}\nfit(model, optimizer, X.cuda(), 2)")
    assert kernel.value("agrees(model)")
    assert not list(home.glob("jobs/*/shards"))


@pytest.mark.parametrize("keeps_parameters", [pytest.param(False, marks=pytest.mark.thorough), True])
@pytest.mark.thorough
def test_model_of_the_older_fsdp_comes_back_and_its_optimizer_is_named(with_gpus, keeps_parameters):
    kernel = with_gpus()
    kernel.run(TRAINING)
    cell = kernel.run(
        f"%%train --nproc 2\n{JOIN}policy = torch.distributed.fsdp.wrap.ModuleWrapPolicy({{torch.nn.Linear}})\n"
        f"wrapped = FSDP(model.cuda(), auto_wrap_policy=policy, use_orig_params={keeps_parameters})\n"
        "optimizer = torch.optim.Adam(wrapped.parameters(), 0.05); fit(wrapped, optimizer, share); del policy"
    )
    assert kernel.value("[agrees(model), wrapped is model, model(X.cuda()).requires_grad]") == [True] * 3
    assert cell.warnings.count("Warning") == 1
    assert '"optimizer" did not come back' in cell.warnings


@pytest.mark.thorough
def test_sharded_model_survives_an_interrupt_but_a_failed_rank_is_not_waited_for(new_kernel):
    kernel = new_kernel()
    kernel.run(TRAINING)
    sharded = (
        "%%train --nproc 2\ndist.init_process_group('gloo'); fully_shard(model)\n"
        "fit(model, torch.optim.Adam(model.parameters(), 0.05), X[this_job.rank :: 2])\nimport time\n"
    )
    cell = kernel.attempt(sharded + "if this_job.rank: time.sleep(1); 1 / 0")
    assert cell.error[0] == "ZeroDivisionError"
    assert "not all ranks had their part of it" in cell.warnings
    kernel.run("model = fresh()")
    kernel.start(sharded + "print('trained'); time.sleep(600)")
    kernel.until(lambda cell: cell.stdout.count("trained") == 2)
    kernel.interrupt()
    assert kernel.finish().error[0] == "KeyboardInterrupt"
    assert kernel.value("agrees(model)")


@pytest.mark.slow
def test_gpu_that_has_failed_costs_only_what_was_on_it(with_gpus):
    kernel = with_gpus()
    kernel.run("import torch; losses, table = [], torch.nn.Embedding(4, 2).cuda()")
    failing = "losses.append(1); fresh = torch.ones(1, device='cuda')\ntry: table(torch.tensor([9], device='cuda'))\n"
    cell = kernel.attempt(f"%%train\n{failing}finally: pass")
    assert "device-side assert" in cell.error[1]
    assert "so the tensors of table on it are as they were before the job" in cell.said("note")
    assert '"fresh" did not come back: fresh has data on cuda:0, which can no longer be read' in cell.warnings
    assert "cuda:0 could no longer be read" in kernel.refusal(f"%%train\n{failing}except RuntimeError: pass")
    assert kernel.value("losses") == [1, 1]


@pytest.mark.thorough
def test_tensor_computed_on_the_cpu_is_named_when_it_meets_the_gpus(with_gpus):
    kernel = with_gpus(CUDA_VISIBLE_DEVICES="")
    kernel.run("import torch\n%train config --env CUDA_VISIBLE_DEVICES=0")
    kernel.run("%%train\nweights = torch.ones(2, device='cuda')")
    assert kernel.run("doubled = torch.compile(lambda w: w.float() * 2, backend='eager')(weights)").stderr == ""
    assert "doubled went to the job on the CPU" in kernel.attempt("%%train\nweights + doubled").traceback


@pytest.mark.parametrize(
    ("chosen", "used", "named"),
    [
        ("device = torch.device('cuda' if torch.cuda.is_available() else 'cpu')", "device", 'device is "cpu"'),
        ("import argparse; args = argparse.Namespace(device='cpu')", "args.device", 'args.device is "cpu"'),
        ("config = {'run': {'use_cuda': False}}", "config", "config['run']['use_cuda'] is False"),
    ],
)
def test_device_chosen_on_the_laptop_is_named_before_the_job_starts(kernel, chosen, used, named):
    kernel.run(f"import torch; {chosen}")
    cell = kernel.run(f"%%train --gpus 1 --no-gpu-check --dry-run\nprint({used})")
    assert f"would hold GPUs and not use them: {named}, as chosen in the notebook" in cell.warnings
    assert not kernel.run(f"%%train --dry-run\nprint({used})").warnings


@pytest.mark.thorough
def test_job_says_when_it_leaves_its_gpus_idle(with_gpus, folder):
    kernel = with_gpus()
    kernel.run("import os, time, torch; host = torch.device('cpu')\n%train config --gpus 1 --no-gpu-check")
    assert not kernel.run("%%train\ntorch.ones(1).cuda().to(host);").said("note", "warning")
    assert "held GPUs, and never used them. Move the model" in kernel.run("%%train\ntorch.ones(1);").said("note")
    kernel.start("%%train\ntorch.cuda.is_available(), host\nwhile not os.path.exists('go'): time.sleep(0.1)")
    kernel.until(lambda cell: 'without using its GPUs. host is "cpu"' in cell.said("note"))
    (folder / "go").touch()
    assert kernel.finish().said("note").count("its GPUs") == 1


def test_change_that_cannot_be_applied_raises_and_pull_brings_it_later(kernel):
    kernel.run(
        "import os\nclass Model:\n    weight = 0\n    def __getstate__(self): return {'weight': self.weight}\n"
        "    def __setstate__(self, state):\n"
        "        if state['weight'] and os.path.exists('fault'): raise OSError('no')\n"
        "        vars(self).update(state)\nmodel = Model(); open('fault', 'w').close()"
    )
    message = kernel.refusal("%%train --name trained\nmodel.weight = score = 7")
    assert "A change to model could not be made: OSError: no." in message
    assert "`%train pull trained` brings them" in message
    assert kernel.value("[model.weight, score]") == [0, 7]
    assert "could not be made" in kernel.refusal("%train pull trained")
    kernel.run("os.remove('fault')\n%train pull trained")
    assert kernel.value("model.weight") == 7


@pytest.mark.slow
def test_lost_model_is_an_error_but_a_lost_holder_of_one_is_not(kernel, folder):
    kernel.run("import sys, threading, torch")
    made = "%%train --name made\nmodel = torch.nn.Linear(1, 1)\n"
    assert '"model" did not come back: model.lock is a' in kernel.refusal(made + "model.lock = threading.Lock()")
    assert '"runner" did not come back' in kernel.run(made + "runner = [model, threading.Lock()]").warnings

    (folder / "elsewhere").mkdir()
    (folder / "elsewhere/layers.py").write_text("import torch\nclass Layer(torch.nn.Linear): pass\nclass Log: pass")
    foreign = made + "sys.path.append('elsewhere'); import layers\n"
    assert '"log" cannot be loaded here' in kernel.run(foreign + "log = [layers.Log(), model]; del layers").warnings
    assert '"net" cannot be loaded here' in kernel.refusal(foreign + "net = layers.Layer(1, 3); del layers")
    kernel.run("sys.path.append('elsewhere')\n%train pull made\nsys.path.pop()")
    assert kernel.value("len(net.weight)") == 3


@pytest.mark.timeout(600)
@pytest.mark.thorough
def test_compilers_names_are_no_results_and_its_cache_outlasts_the_jobs_disk(kernel, tmp_path):
    """A product of matrices needs no C++, which would take a minute to compile."""
    kernel.run("import torch\n@torch.compile\ndef square(x): return x @ x")
    code = "value = square(torch.ones(8, 8)); hits = torch._dynamo.utils.counters['inductor']['fxgraph_cache_hit']"
    for hits in (0, 1):
        cell = kernel.run(f"%%train --env TORCHINDUCTOR_CACHE_DIR={tmp_path}/disk-{hits}\n{code}")
        assert (kernel.value("[hits, value.sum().item()]"), cell.warnings) == ([hits, 512], "")
    assert kernel.value("[name for name in globals() if name.startswith(('__comp', '__imp', '__builtins_d'))]") == []
