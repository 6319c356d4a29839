"""Hugging Face's Trainer, on a model so small that it needs no download."""

from importlib.util import find_spec

import pytest
from test_cards import last_values

pytestmark = [
    pytest.mark.outside,
    pytest.mark.thorough,
    pytest.mark.skipif(not find_spec("transformers"), reason="transformers is not installed"),
]
EARLIER = """
import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments
torch.manual_seed(0)
config = BertConfig(vocab_size=8, hidden_size=16, num_hidden_layers=1, num_attention_heads=1, intermediate_size=16)
model = BertForSequenceClassification(config)
rows = [{"input_ids": [1 + n % 2] * 3, "labels": n % 2} for n in range(16)]
def accuracy():
    guesses = model.eval()(torch.tensor([row["input_ids"] for row in rows])).logits.argmax(1).tolist()
    return sum(guess == row["labels"] for guess, row in zip(guesses, rows)) / len(rows)
"""
CELL = """
args = TrainingArguments("out", max_steps=40, learning_rate=0.01, logging_steps=5, use_cpu=True,
                         report_to="tensorboard")
trainer = Trainer(model=model, args=args, train_dataset=rows)
trainer.train();
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_trainer_fine_tunes_the_notebooks_model_and_its_curve_is_on_the_card(kernel, ranks):
    kernel.run(EARLIER)
    assert kernel.value("accuracy()") < 1
    cell = kernel.run(f"%%train --nproc {ranks}{CELL}")
    assert kernel.value("[accuracy(), trainer.model is model]") == [1, True]
    (loss,) = last_values(kernel.facts(cell)["job"])["train/loss"].values()
    assert float(loss) < 0.1
    assert ("args, trainer came back as rank 0 of 2" in cell.warnings) == (ranks == 2)
