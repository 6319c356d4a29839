"""Trainers on several ranks and on a job's GPU, with models so small that they need no download."""

import pytest

from tests.libraries.test_libraries import OFFLINE
from tests.support import devices
from tests.support.tiers import marks_for, needs
from tests.watching.test_cards import last_values

pytestmark = pytest.mark.timeout(400)
TRANSFORMERS = """
import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainerCallback, TrainingArguments
torch.manual_seed(0)
config = BertConfig(vocab_size=8, hidden_size=16, num_hidden_layers=1, num_attention_heads=1, intermediate_size=16,
                    hidden_dropout_prob=0, attention_probs_dropout_prob=0, attn_implementation="eager")
model = BertForSequenceClassification(config)
rows = [{"input_ids": [1 + n % 2, 1 + n % 7, 3], "labels": n % 2} for n in range(16)]
def loss_of(model):
    return model.eval()(**{name: torch.tensor([row[name] for row in rows]) for name in rows[0]}).loss.item()
class Witness(TrainerCallback):
    def on_step_end(self, args, state, control, model, **others):
        with open(f"rank-{args.process_index}.txt", "w") as file:
            print(state.global_step, model.device.type, model.classifier.bias.tolist(), file=file)
def make():
    args = TrainingArguments("out", num_train_epochs=10, per_device_train_batch_size=4, learning_rate=0.01,
                             logging_steps=5, report_to="tensorboard", dataloader_pin_memory=False)
    return Trainer(model, args, train_dataset=rows, eval_dataset=rows, callbacks=[Witness()])
"""
LIGHTNING = """
import lightning as L, torch
torch.manual_seed(0)
class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def training_step(self, batch, _):
        return (self.layer(batch) - 3 * batch).pow(2).mean()
    def validation_step(self, batch, _):
        self.log("loss", self.training_step(batch, 0))
    def on_train_end(self):
        with open(f"rank-{self.global_rank}.txt", "w") as file:
            print(self.global_step, self.device.type, self.layer.bias.tolist(), file=file)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
model, rows = Net(), torch.linspace(-1, 1, 16)[:, None]
loader = torch.utils.data.DataLoader(rows, 4)
loss_of = lambda model: model.training_step(rows, 0).item()
make = lambda **options: L.Trainer(max_epochs=10, limit_val_batches=1.0, enable_progress_bar=False, **options)
"""
ACCELERATE = """
import torch
from accelerate import Accelerator
torch.manual_seed(0)
model, rows = torch.nn.Linear(1, 1), torch.linspace(-1, 1, 16)[:, None]
loss_of = lambda model, batch=rows: (model(batch) - 3 * batch).pow(2).mean()
def prepare():
    accelerator, optimizer = Accelerator(), torch.optim.SGD(model.parameters(), 0.1)
    return accelerator, *accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(rows, 4))
def train():
    for step, batch in enumerate((batch for _ in range(10) for batch in loader), 1):
        accelerator.backward(loss_of(prepared, batch))
        optimizer.step()
        optimizer.zero_grad()
    with open(f"rank-{accelerator.process_index}.txt", "w") as file:
        print(step, model.bias.device.type, model.bias.tolist(), file=file)
"""
PREPARE = "accelerator, prepared, optimizer, loader = prepare()\n"


def shapes(packages, in_ci):
    """The job's options and where the trainer is made."""
    both = [(shape, place) for shape in ("--nproc 2", "--nodes 2") for place in ("earlier", "in the cell")]
    params = [pytest.param(*each, marks=marks_for(packages, "ci" if each == in_ci else "thorough")) for each in both]
    return pytest.mark.parametrize(("shape", "place"), params)


def train(kernel, shape, place, making, training):
    if place == "earlier":
        kernel.run(making)
    cell = kernel.run(f"%%train {shape}\n{making * (place != 'earlier')}{training}")
    assert not cell.warnings
    return cell


def witnessed(folder):
    """Each rank's steps, device and weights."""
    return [path.read_text().strip() for path in sorted(folder.glob("rank-*.txt"))]


@pytest.fixture(params=["cuda", devices.REAL])
def laptop(new_kernel, request):
    return new_kernel(**devices.environment(request.param) | {"CUDA_VISIBLE_DEVICES": ""}, **OFFLINE)


ON_A_GPU = "--gpus 1 --no-gpu-check --env CUDA_VISIBLE_DEVICES=0"


@shapes("transformers accelerate", in_ci=("--nproc 2", "earlier"))
def test_hugging_face_trainer_trains_one_model_and_goes_on_here(new_kernel, folder, shape, place):
    (kernel := new_kernel(**OFFLINE)).run(TRANSFORMERS)
    cell = train(kernel, shape, place, "trainer = make()\n", "trainer.train();")
    assert witnessed(folder) == [f"20 cpu {kernel.value('model.classifier.bias.tolist()')}"] * 2
    kernel.run("score = trainer.evaluate()['eval_loss']; predicted = len(trainer.predict(rows).predictions)")
    assert kernel.value("score") == pytest.approx(kernel.value("loss_of(model)"), rel=1e-4)
    assert kernel.value("[score < 0.5, predicted, trainer.model is model]") == [True, 16, True]
    assert "train/loss" in last_values(kernel.facts(cell)["job"])
    kernel.run("trainer.train(); trainer.save_model('saved')")
    assert (kernel.value("trainer.state.global_step"), (folder / "saved/config.json").exists()) == (40, True)


@shapes("lightning", in_ci=("--nodes 2", "in the cell"))
def test_lightning_trainer_trains_one_model_and_goes_on_here(new_kernel, folder, shape, place):
    (kernel := new_kernel(**OFFLINE)).run(LIGHTNING)
    train(kernel, shape, place, "trainer = make()\n", "trainer.fit(model, loader)")
    assert witnessed(folder) == [f"20 cpu {kernel.value('model.layer.bias.tolist()')}"] * 2
    kernel.run("(scores,) = trainer.validate(model, loader); trainer.save_checkpoint('last.ckpt')")
    assert kernel.value("scores['loss']") == pytest.approx(kernel.value("loss_of(model)"), rel=1e-4)
    kernel.run("trainer.fit_loop.max_epochs = 11; trainer.fit(model, loader)")
    assert kernel.value("[trainer.global_step, trainer.world_size]") == [24, 1]


@needs("lightning", "thorough")
def test_lightning_trainer_for_one_device_on_each_rank_is_named(new_kernel):
    (kernel := new_kernel(**OFFLINE)).run(LIGHTNING)
    cell = kernel.run("%%train --nproc 2\nmake(devices=1).fit(model, loader)")
    assert "would train alone. Leave out `devices`" in cell.said()


@needs("accelerate", "thorough")
def test_accelerates_prepared_objects_are_refused_and_the_advice_works(new_kernel, folder):
    (kernel := new_kernel(**OFFLINE)).run(ACCELERATE + PREPARE)
    refusal = kernel.refusal("%%train --nproc 2\ntrain()")
    assert "accelerator" in refusal
    assert "each would train alone. Make the Accelerator, the optimizer and the loaders inside the cell" in refusal
    for code in (f"train()\n{PREPARE}", f"if 'loader' not in dir(): {PREPARE}train()"):
        assert "each would train alone" in kernel.refusal(f"%%train --nproc 2\n{code}")
    assert kernel.command("list") == []
    train(kernel, "--nproc 2", "in the cell", PREPARE, "train()")
    assert witnessed(folder) == [f"20 cpu {kernel.value('model.bias.tolist()')}"] * 2
    kernel.run("train()")
    assert witnessed(folder)[0] == f"40 cpu {kernel.value('model.bias.tolist()')}"


@pytest.mark.slow
def test_ranks_that_each_train_alone_are_named_and_the_advice_works(kernel):
    kernel.run(
        "import torch, torch.distributed as dist; model = torch.nn.Linear(1, 1)\n"
        "def fit(net): net(torch.ones(1)).backward(); torch.optim.SGD(net.parameters(), 0.1).step()"
    )
    assert "Each of the 2 ranks changed model alone" in kernel.run("%%train --nproc 2\nfit(model)").warnings
    joined = "dist.init_process_group('gloo'); fit(torch.nn.parallel.DistributedDataParallel(model))"
    assert not kernel.run(f"%%train --nproc 2\n{joined}; dist.destroy_process_group()").warnings


@needs("transformers accelerate", "thorough")
@pytest.mark.parametrize("place", ["earlier", "in the cell"])
def test_hugging_face_trainer_from_a_laptop_uses_the_jobs_gpu(laptop, folder, place):
    laptop.run(TRANSFORMERS)
    train(laptop, ON_A_GPU, place, "trainer = make()\n", "trainer.train();")
    assert witnessed(folder) == [f"40 cuda {laptop.value('model.classifier.bias.tolist()')}"]
    laptop.run("score = trainer.evaluate()['eval_loss']")
    assert laptop.value("score") == pytest.approx(laptop.value("loss_of(model)"), rel=1e-4)


@needs("lightning", "thorough")
@pytest.mark.parametrize("place", ["earlier", "in the cell"])
def test_lightning_trainer_from_a_laptop_uses_the_jobs_gpu(laptop, folder, place):
    laptop.run(LIGHTNING)
    train(laptop, ON_A_GPU, place, "trainer = make()\n", "trainer.fit(model, loader)")
    assert witnessed(folder) == [f"40 cuda {laptop.value('model.layer.bias.tolist()')}"]
    laptop.run("(scores,) = trainer.validate(model, loader)")
    assert laptop.value("scores['loss']") == pytest.approx(laptop.value("loss_of(model)"), rel=1e-4)


@needs("accelerate", "thorough")
@pytest.mark.parametrize("place", ["earlier", "in the cell"])
def test_accelerator_from_a_laptop_uses_the_jobs_gpu(laptop, folder, place):
    laptop.run(ACCELERATE)
    train(laptop, ON_A_GPU, place, PREPARE, "train()")
    assert witnessed(folder) == [f"40 cuda {laptop.value('model.bias.tolist()')}"]
    laptop.run("train()")
    assert witnessed(folder) == [f"40 cpu {laptop.value('model.bias.tolist()')}"]
