"""Many runs of a pretrained model give the losses that plain cells do."""

import pytest

from tests.spread.test_scatter_and_gather import two_nodes
from tests.support import tiers

pytestmark = [
    *tiers.marks_for("transformers optuna", "thorough"),
    pytest.mark.backends("local", "ssh"),
    pytest.mark.timeout(600),
]

MODEL = """
import copy, torch, transformers
name = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
def tune(model, lr):
    batch = tokenizer(["A fine film.", "What a waste of an evening."], padding=True, return_tensors="pt")
    optimizer = torch.optim.SGD(model.parameters(), lr)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := model(**batch, labels=torch.tensor([1, 0])).loss).backward()
        optimizer.step()
    return loss.item()
plain = {lr: tune(copy.deepcopy(model), lr) for lr in (0.01, 0.1, 0.3)}
"""


def test_each_trial_of_a_sweep_tunes_the_model_as_the_notebook_has_it(kernel):
    kernel.run(MODEL)
    kernel.run(
        "%%train --sweep lr=[0.01, 0.1, 0.3] --max-parallel 1 --as sweep\n"
        "from jupyter_trainer import this_job\nthis_job.report(loss=tune(model, lr))"
    )
    losses = kernel.value("[row['loss'] for row in sweep.table()]")
    assert losses == pytest.approx(kernel.value("list(plain.values())"), abs=1e-4)
    kernel.run("sweep.jobs[1].pull()")
    assert kernel.value("tune(model, 0)") < losses[1]


def test_study_of_two_nodes_has_the_plain_losses(kernel, backend):
    kernel.run(
        f"{MODEL}\nimport optuna\nstudy = optuna.create_study()\nfor lr in plain: study.enqueue_trial({{'lr': lr}})"
    )
    kernel.run(
        f"%%train {two_nodes(backend)}\n"
        "study.optimize(lambda trial: tune(copy.deepcopy(model), trial.suggest_float('lr', 0, 1)), n_trials=3)"
    )
    assert kernel.value("{trial.params['lr']: trial.value for trial in study.trials}") == pytest.approx(
        kernel.value("plain"), abs=1e-4
    )
