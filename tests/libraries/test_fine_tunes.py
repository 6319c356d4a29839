"""Pretrained models are fine-tuned on every backend as in a plain cell, with only the training line under `%%train`."""

import json
import os
import shutil
from dataclasses import dataclass

import pytest
from filelock import FileLock

from tests.libraries.test_libraries import IMAGE, OFFLINE
from tests.support.backends import HOST_PYTHON, HOSTS
from tests.support.tiers import marks_for

COMMON = """
import hashlib, json, pathlib, torch, transformers
from datasets import Dataset, load_dataset
transformers.set_seed(0)
torch.set_num_threads(1)  # The rounding of sums depends on it, and by default it goes by each machine's cores.
settings = dict(output_dir="out", max_steps=3, save_steps=2, logging_steps=1, per_device_train_batch_size=2,
                learning_rate=1e-3, dataloader_pin_memory=False)
pairs = [("The cat sleeps.", "Die Katze schläft."), ("See //usr/data", "Siehe ../data"), ("It rains.", "Es regnet."),
         ("Good morning!", "Guten Morgen!"), ("I read a book.", "Ich lese ein Buch."), ("Thank you.", "Danke.")]
def outcome():
    weights = hashlib.sha256()
    for tensor in model.state_dict().values():
        weights.update(tensor.contiguous().numpy().tobytes())
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    files = {str(path): summary(path) for path in pathlib.Path().rglob("*") if path.is_file()}
    return {"weights": weights.hexdigest(), "losses": losses, "step": trainer.state.global_step} | files
def summary(path):
    if path.name == "README.md":  # A model card tells of the machine, and of how long the training took.
        return True
    if path.name == "training_args.bin":  # A pickle's bytes also show which equal texts are one object.
        return torch.load(path, weights_only=False).to_dict()
    return hashlib.sha256(path.read_bytes()).hexdigest()
"""
LORA = """
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer
tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
tokenizer.pad_token = tokenizer.eos_token
trainer = SFTTrainer(
    transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), SFTConfig(**settings, bf16=False),
    train_dataset=Dataset.from_dict({"text": [" ".join(pair) for pair in pairs]}), processing_class=tokenizer,
    peft_config=LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True),
)
model = trainer.model
"""
TRANSLATION = """
tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
rows = Dataset.from_list([{"en": en, "de": de} for en, de in pairs])
rows = rows.map(lambda row: tokenizer(row["en"], text_target=row["de"]), remove_columns=["en", "de"])
trainer = transformers.Seq2SeqTrainer(
    model, transformers.Seq2SeqTrainingArguments(**settings, optim="adafactor"), train_dataset=rows,
    data_collator=transformers.DataCollatorForSeq2Seq(tokenizer, model), processing_class=tokenizer,
)
"""
EMBEDDINGS = """
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
trainer = SentenceTransformerTrainer(
    model, SentenceTransformerTrainingArguments(**settings), loss=MultipleNegativesRankingLoss(model),
    train_dataset=Dataset.from_list([{"anchor": en, "positive": de} for en, de in pairs]),
)
"""
IMAGES = """
from PIL import Image
for number in range(6):
    path = pathlib.Path("photos", ["red", "blue"][number % 2], f"{number}.png")
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (40, 40), (250 * (1 - number % 2), 30 * number, 250 * (number % 2))).save(path)
processor = transformers.AutoImageProcessor.from_pretrained("microsoft/resnet-50", size={"shortest_edge": 64})
model = transformers.AutoModelForImageClassification.from_pretrained(
    "microsoft/resnet-50", num_labels=2, ignore_mismatched_sizes=True
)
def prepare(batch):
    return {"pixel_values": processor(batch["image"], return_tensors="pt")["pixel_values"], "labels": batch["label"]}
trainer = transformers.Trainer(
    model, transformers.TrainingArguments(**settings, remove_unused_columns=False), processing_class=processor,
    train_dataset=load_dataset("imagefolder", data_dir="photos", split="train").with_transform(prepare),
)
"""


@dataclass
class FineTune:
    needs: str
    code: str


FINE_TUNES = {
    "lora": FineTune("trl peft", LORA),
    "translation": FineTune("transformers accelerate", TRANSLATION),
    "embeddings": FineTune("sentence_transformers accelerate", EMBEDDINGS),
    "images": FineTune("transformers accelerate PIL", IMAGES),
}
IN_CI = ("lora", "ssh")
RUNS = ["trainer.train();", "trainer.train();", "trainer.train(resume_from_checkpoint='out/checkpoint-2');"]


def play(kernel, name, first_line):
    """Yield the weights, losses and files after each run."""
    kernel.run(COMMON + FINE_TUNES[name].code)
    for line in RUNS:
        kernel.start(first_line + line)
        cell = kernel.until(lambda cell: cell.is_done, seconds=600)
        assert not cell.error, cell.traceback
        assert not cell.said("warning", "note")
        yield kernel.value("outcome()")


@pytest.fixture
def start(new_kernel, tmp_path):
    return lambda place: new_kernel(place, **OFFLINE, HF_DATASETS_CACHE=str(tmp_path / "cache"))


@pytest.fixture
def plain(name, start, tmp_path, tmp_path_factory):
    """What the plain cells give, worked out once for all backends and workers."""
    own = tmp_path_factory.getbasetemp()
    shared = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / f"fine-tune-{name}.json"
    with FileLock(shared.with_suffix(".lock")):
        if not shared.exists():
            (place := tmp_path / "plain").mkdir()
            shared.write_text(json.dumps(list(play(kernel := start(place), name, ""))))
            kernel.close()
            shutil.rmtree(place)
    return json.loads(shared.read_text())


def cases():
    for backend in ("local", "docker", "kubernetes", "ssh", "slurm"):
        for name, case in FINE_TUNES.items():
            marks = [
                getattr(pytest.mark, backend),
                *marks_for(f"datasets {case.needs}", "ci" if (name, backend) == IN_CI else "thorough"),
            ]
            yield pytest.param(name, backend, marks=marks)


@pytest.mark.timeout(1500)
@pytest.mark.parametrize(("name", "backend"), list(cases()), indirect=["backend"])
def test_fine_tune_runs_twice_and_from_its_checkpoint(name, backend, start, folder, request):
    options = ""
    if backend != "local":
        if not (prepared := HOST_PYTHON if backend in HOSTS else IMAGE):
            pytest.skip(f"needs {'TEST_HOST_PYTHON' if backend in HOSTS else 'TEST_LIBRARIES_IMAGE'}")
        options = f"--{'python' if backend in HOSTS else 'image'} {prepared}"
    options += " --session tune" if backend == "slurm" else ""
    expected = request.getfixturevalue("plain")
    for run, outcome in enumerate(play(start(folder), name, f"%%train {options}\n")):
        both = {key: (outcome.get(key), expected[run].get(key)) for key in outcome | expected[run]}
        assert not {key: pair for key, pair in both.items() if pair[0] != pair[1]}, f"run {run + 1}"
    shutil.rmtree(folder / "out")
