"""What a plain notebook has no counterpart for: other GPUs than the notebook's, stuck collectives, and lost models.

Most run on the simulated GPU, and with `scripts/gpu` on a real one.
"""

import pytest

from tests.gpus.test_real_gpu import JOIN, TWO_NODES
from tests.sessions.test_sessions import IN, status
from tests.support import devices
from tests.support.kernel import Kernel
from tests.support.tiers import needs

SIMULATED = pytest.param("cuda", marks=pytest.mark.slow)
on_both = pytest.mark.parametrize("device", [SIMULATED, devices.REAL])


def status_of(kernel, name):
    return next(job["status"] for job in kernel.command("list") if job["name"] == name)


@on_both
def test_macs_device_stands_for_the_jobs_gpu(new_kernel, device):
    kernel = new_kernel(**devices.environment(device) | {"CUDA_VISIBLE_DEVICES": ""})
    kernel.run("import torch; device, model = torch.device('mps'), torch.nn.Linear(1, 1)")
    step = "print(device, model.weight.device, torch.rand(1, device=device).item())"
    first = kernel.run(f"%%train --env CUDA_VISIBLE_DEVICES=0\nmodel.to(device); again = torch.device('cuda'); {step}")
    second = kernel.run(f"%%train --env CUDA_VISIBLE_DEVICES=0\n{step}")
    assert first.stdout.split()[:2] == second.stdout.split()[:2] == ["cuda", "cuda:0"]
    assert first.stdout != second.stdout
    assert kernel.value("[str(device), str(again)]") == ["mps", "mps"]


@pytest.mark.slow
def test_tensors_of_another_kind_of_device_go_to_the_jobs_gpu_and_back(new_kernel):
    kernel = new_kernel(**devices.environment("lazy"))
    kernel.run("import torch; weights = torch.ones(3, device='lazy')")
    cell = kernel.run(f"%%train --env PYTHONPATH={devices.simulated()}\nweights += 1; made = weights * 2; made.is_cuda")
    assert cell.result == "True"
    assert kernel.value("[weights.device.type, made.device.type, (weights + made).tolist()]") == [
        "lazy",
        "lazy",
        [6] * 3,
    ]


@needs("accelerate", "thorough")
@pytest.mark.parametrize("layout", ["{'0': 1, '1': 0}", "{'0': 'cuda:1', '1': 'cpu'}"], ids=["two GPUs", "offload"])
def test_hooks_of_a_device_map_follow_the_weights(new_kernel, layout):
    kernel = new_kernel(**devices.environment("cuda"), CUDA_VISIBLE_DEVICES="0,1")
    kernel.run(
        "import accelerate, torch\nmodel = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))\n"
        f"model = accelerate.dispatch_model(model, {layout}); x = torch.ones(2)"
    )
    step = "model[0].bias.data += 1; print(model(x).item())"
    cell = kernel.run(f"%%train --env CUDA_VISIBLE_DEVICES=0\n{step}; print(model.hf_device_map)")
    assert (cell.stdout.splitlines()[1], cell.warnings) == (layout.replace(": 1", ": 0").replace(":1", ":0"), "")
    assert kernel.value("[model(x).item(), str(model.hf_device_map)]") == [float(cell.stdout.split()[0]), layout]


@on_both
@pytest.mark.parametrize(
    "marking",
    ["access_error_msg(each, TEXT)", "data_ptr_access_error_msg(each.untyped_storage()._cdata, TEXT)"],
    ids=["tensor", "storage"],
)
@pytest.mark.thorough
def test_tensors_that_a_cuda_graph_has_overwritten_do_not_cost_the_model(new_kernel, device, marking):
    """These are the two ways in which torch marks them."""
    kernel = new_kernel(**devices.environment(device))
    kernel.run("import torch; TEXT = 'accessing tensor output of CUDAGraphs that has been overwritten'")
    cell = kernel.run(
        "%%train\nmodel = torch.nn.Linear(2, 1).cuda()\n"
        "model.last = model(torch.ones(2).cuda()); model.last.backward()\n"
        f"def overwrite(each): torch._C._set_storage_{marking}\n"
        "overwrite(model.weight.grad); overwrite(model.last); total = model.weight.sum().item()"
    )
    assert not cell.warnings
    assert "a later run of its CUDA graph has overwritten has no data" in cell.said("note")
    facts = "[model.weight.sum().item() == total, model.weight.grad, model.bias.grad.item(), model.last.is_meta]"
    assert kernel.value(facts) == [True, None, 1, True]


@needs("bitsandbytes", "thorough")
def test_state_of_a_paged_optimizer_is_in_managed_memory_wherever_its_weights_are_on_a_gpu(new_kernel):
    """Only NVIDIA's runtime has such memory, so the notebook replaces the function that hands it out."""
    kernel = new_kernel(**devices.environment("cuda") | {"CUDA_VISIBLE_DEVICES": ""})
    kernel.run(
        "import bitsandbytes as bnb, torch\ndef get_paged(*shape, dtype, device):\n"
        "    out = torch.frombuffer(bytearray(torch.Size(shape).numel() * dtype.itemsize), dtype=dtype).view(shape)\n"
        "    out.is_paged, out.page_deviceid = True, device.index; bnb.managed = out.data_ptr(); return out\n"
        "bnb.functional.get_paged, bnb.functional.fill = get_paged, lambda tensor, value: tensor.fill_(value)"
    )
    show = "print(state.is_paged, state.is_cpu, state.data_ptr() == getattr(bnb, 'managed', 0), state.max().item())"
    kernel.run(
        "%%train --env CUDA_VISIBLE_DEVICES=0\nweight = torch.nn.Parameter(torch.zeros(400, 400, device='cuda'))\n"
        "optimizer = bnb.optim.PagedAdamW([weight])\n"
        "state = optimizer.state[weight]['state1'] = optimizer.get_state_buffer(weight); state += 1"
    )
    for count in (1, 2):
        assert kernel.run(show).stdout == f"False True False {count}.0\n"
        cell = kernel.run(f"%%train --env CUDA_VISIBLE_DEVICES=0\noptimizer.state; state += 1; {show}")
        assert (cell.stdout, cell.warnings) == (f"True True True {count + 1}.0\n", "")


LONE_STEP = """
def step():
    weight.grad = torch.ones_like(weight); dist.all_reduce(weight.grad); optimizer.step()
step(); torch.cuda.synchronize()
if this_job.rank:
    import time; time.sleep(1); 1 / 0
step()
"""
WEIGHT = "weight = torch.nn.Parameter(torch.zeros(900, device='cuda')); optimizer = torch.optim.SGD([weight], 1)"
WAITS = pytest.mark.parametrize(
    "waiting",
    [
        pytest.param("torch.cuda.synchronize()", id="for the GPU"),
        pytest.param("import time; time.sleep(60)", id="in Python", marks=pytest.mark.thorough),
        pytest.param("", id="no more", marks=pytest.mark.thorough),
    ],
)


@pytest.fixture
def with_queues(new_kernel, device):
    kernel = new_kernel(**devices.environment(device), SIMULATED_GPU_QUEUE="1")
    kernel.run("import torch, torch.distributed as dist; from jupyter_trainer import this_job; X = torch.ones(2)")
    return kernel


@on_both
@WAITS
def test_weights_come_back_as_they_were_before_an_unmatched_collective(with_queues, waiting):
    cell = with_queues.attempt(f"%%train {TWO_NODES}{JOIN}{WEIGHT}{LONE_STEP}{waiting}")
    assert cell.error[0] == "ZeroDivisionError"
    assert "Weights and optimizer state are as they were before that collective" in cell.warnings
    assert with_queues.value("[weight.unique().tolist(), weight.grad]") == [[-2], None]


@on_both
@WAITS
@pytest.mark.thorough
def test_session_keeps_its_weights_as_they_were_before_an_unmatched_collective(with_queues, waiting):
    with_queues.run(f"%%train --session s --keep-above 1k {TWO_NODES}{JOIN}{WEIGHT}")
    cell = with_queues.attempt(f"{IN}{LONE_STEP}{waiting}")
    assert cell.error[0] == "ZeroDivisionError"
    assert "Weights and optimizer state are as they were before that collective" in cell.warnings
    cell = with_queues.run(
        f"{IN}dist.destroy_process_group(){JOIN}step(); torch.cuda.synchronize()\n"
        "weight.unique().item(), os.environ['TORCH_NCCL_ASYNC_ERROR_HANDLING']"
    )
    assert (cell.result, status(with_queues)) == ("(-4.0, '0')", ["Idle"])


@pytest.mark.slow
def test_job_that_has_lost_a_model_is_failed_also_in_the_background(kernel):
    kernel.run("import threading, torch")
    kernel.run(
        "%%train --background --as job --name lost\n"
        "model = torch.nn.Linear(1, 1); model.lock = threading.Lock(); score = 1"
    )
    kernel.attempt("job.wait()")
    assert status_of(kernel, "lost") == "Failed"
    assert '"model" did not come back: model.lock is a' in kernel.refusal("%train pull lost")
    assert kernel.value("score") == 1


@pytest.mark.slow
def test_job_whose_model_cannot_be_loaded_is_failed_until_it_has_been(kernel, folder):
    (folder / "aside").mkdir()
    (folder / "aside/nets.py").write_text("import torch\nclass Net(torch.nn.Linear): pass")
    kernel.run("import sys, torch")
    kernel.refusal("%%train --name late\nsys.path.append('aside'); import nets\nnet = nets.Net(1, 3); del nets")
    assert status_of(kernel, "late") == "Failed"
    assert not kernel.run("sys.path.append('aside')\n%train attach late\nsys.path.pop()").warnings
    assert (kernel.value("len(net.weight)"), status_of(kernel, "late")) == (3, "Complete")


@pytest.mark.slow
def test_scaler_from_before_the_extension_is_refused_and_the_advice_works(folder, request):
    made = "import torch; scaler = torch.amp.GradScaler(init_scale=8)"
    kernel = Kernel(folder, devices.environment("cuda") | {"CUDA_VISIBLE_DEVICES": ""}, first_cell=made)
    request.addfinalizer(kernel.close)
    kernel.run("%load_ext jupyter_trainer")
    cell = "%%train --env CUDA_VISIBLE_DEVICES=0\nscaler.get_scale()"
    assert "Run the cell that makes it again" in kernel.refusal(cell)
    kernel.run(made)
    assert kernel.run(cell).result == "8"


@needs("jax", "thorough")
@pytest.mark.parametrize("device", ["cpu", devices.REAL])
def test_jax_leaves_room_on_the_gpu_for_the_other_side(new_kernel, device):
    kernel = new_kernel(**devices.environment(device) if device == "real" else {})
    kernel.run("import os, jax, torch; x = jax.numpy.ones(3)")
    look = (
        "free, total = torch.cuda.mem_get_info() if torch.cuda.is_available() else (1, 1)\n"
        "print(os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'], free / total > 0.3, float((x + 1).sum()))"
    )
    assert kernel.run(f"%%train\n{look}").stdout == kernel.run(look).stdout == "false True 6.0\n"
    kernel.run("os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'] = 'true'")
    assert kernel.run("%%train\nos.environ['XLA_PYTHON_CLIENT_PREALLOCATE']").result == "'true'"


@needs("bitsandbytes peft transformers", "thorough")
@pytest.mark.timeout(600)
def test_pretrained_model_of_four_bits_is_tuned_as_in_plain_cells(new_kernel):
    """bitsandbytes has kernels for the CPU, so these are its real layers."""
    before = """
import peft, torch, transformers
name, bits = 'distilbert/distilgpt2', dict(load_in_4bit=True, bnb_4bit_quant_type='nf4', bnb_4bit_use_double_quant=True)
base = transformers.AutoModelForCausalLM.from_pretrained(
    name, quantization_config=transformers.BitsAndBytesConfig(**bits), device_map='cpu'
)
batch = transformers.AutoTokenizer.from_pretrained(name)('A job behaves as its cell does.', return_tensors='pt')
torch.manual_seed(0)
def step():
    optimizer.zero_grad(); loss = model.train()(**batch, labels=batch.input_ids).loss; loss.backward(); optimizer.step()
    weight = base.transformer.h[0].mlp.c_fc.weight
    print(loss.item(), type(weight).__name__, weight.dtype, weight.quant_state.shape)
"""
    adapt = (
        "peft.prepare_model_for_kbit_training(base)\n"
        "model = peft.get_peft_model(base, peft.LoraConfig(task_type='CAUSAL_LM'))\n"
        "optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.01); step()"
    )
    outputs = []
    for first_line in ("", "%%train\n"):
        kernel = new_kernel()
        kernel.run(before)
        cells = [kernel.run(code) for code in (first_line + adapt, "step()", f"{first_line}step()", "step()")]
        assert not any(cell.warnings for cell in cells)
        outputs.append([cell.stdout for cell in cells])
        kernel.close()
    assert outputs[1] == outputs[0]
    assert "Params4bit torch.uint8" in outputs[0][0]
    assert float(outputs[0][-1].split()[0]) < float(outputs[0][0].split()[0])
