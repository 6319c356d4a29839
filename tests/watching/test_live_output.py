"""Bars, widgets and magics inside a job, and the curves of training libraries."""

import json

import pytest

from tests.support.backends import REMOTE
from tests.support.kernel import WIDGET
from tests.support.tiers import needs

WAIT = "while not os.path.exists('go'): time.sleep(0.02)"
ALSO_IN_A_SESSION = pytest.mark.parametrize("session", ["", pytest.param("--session s", marks=pytest.mark.slow)])


def shown(kernel, cell):
    """The states of the widgets that the cell itself has displayed."""
    return [kernel.widgets[data[WIDGET]["model_id"]] for _, data in cell.displays if WIDGET in (data or {})]


def children(kernel, state):
    return [kernel.widgets[child.removeprefix("IPY_MODEL_")] for child in state["children"]]


@ALSO_IN_A_SESSION
def test_bar_is_a_live_widget_and_a_line_of_the_log(kernel, folder, cli, session):
    cell = kernel.start(
        f"%%train {session}\nimport os, time\nfrom tqdm.auto import tqdm\n"
        f"for i in (bar := tqdm((n for n in range(3)), 'fit', 3, mininterval=0)):\n  if i == 2:\n    {WAIT}"
    )
    kernel.until(lambda cell: shown(kernel, cell) and children(kernel, shown(kernel, cell)[0])[1]["value"] == 2)
    (folder / "go").touch()
    assert (kernel.finish().error, cell.stderr, cell.warnings) == (None, "", "")
    (box,) = shown(kernel, cell)
    left, progress, right = children(kernel, box)
    assert (left["value"], progress["bar_style"], right["value"][:4]) == ("fit:\u2007100%", "success", "\u20073/3")
    assert kernel.value("[bar.n, type(bar) is tqdm, tqdm.__module__]") == [3, True, "tqdm.auto"]
    assert "| 3/3 [" in cli("logs")


@pytest.mark.parametrize("updates", [20_000, pytest.param(1_000_000, marks=pytest.mark.thorough)])
@pytest.mark.slow
def test_many_updates_make_a_small_journal(kernel, home, updates):
    cell = kernel.run(
        "%%train --name many\nfrom tqdm.notebook import trange\nimport ipywidgets\n"
        f"display(meter := ipywidgets.IntProgress(max={updates}))\n"
        f"for i in trange({updates}, mininterval=0, miniters=1): meter.value = i + 1"
    )
    meter, box = shown(kernel, cell)
    assert (meter["value"], children(kernel, box)[1]["value"]) == (updates, updates)
    assert (home / "jobs/many/journal.jsonl").read_bytes().count(b"\n") < 2000


@ALSO_IN_A_SESSION
def test_widgets_of_earlier_cells_are_read_and_changed(kernel, folder, session):
    earlier = kernel.run(
        "import os, time, ipywidgets as w\nfrom tqdm.auto import tqdm\nheard = []\n"
        "display(rate := w.FloatSlider(0.5), choice := w.Dropdown(options=[('one', 1), ('two', 2)]))\n"
        "bar = tqdm(total=3); rate.observe(lambda change: heard.append(change.new), 'value')"
    )
    cell = kernel.start(f"%%train {session}\nrate.value *= 4; choice.value += 1; bar.update(2); bar.refresh()\n{WAIT}")
    slider, dropdown, box = shown(kernel, earlier)
    kernel.until(lambda _: (slider["value"], dropdown["index"], children(kernel, box)[1]["value"]) == (2, 1, 2))
    (folder / "go").touch()
    assert (kernel.finish().error, cell.warnings, shown(kernel, cell)) == (None, "", [])
    assert kernel.value("[rate.value, choice.value, choice.label, bar.n, heard]") == [2, 2, "two", 2, [2]]
    kernel.run("rate.value = 7; bar.update(); bar.close()")
    assert (slider["value"], children(kernel, box)[1]["bar_style"]) == (7, "success")
    assert kernel.run(f"%%train {session}\nprint(rate.value, bar.n)").stdout == "7.0 3\n"


@pytest.mark.slow
def test_output_with_a_plot_and_a_button_outlive_their_job(kernel):
    cell = kernel.run(
        "%%train\nimport ipywidgets as w, matplotlib.pyplot as plt\nclicks = []\n"
        "out, button = w.Output(), w.Button(); button.on_click(lambda _: clicks.append(1))\n"
        "display(w.VBox([out, button]))\nfor i in range(3):\n  with out:\n"
        "    out.clear_output(wait=True); print('round', i); plt.plot([i]); plt.show()"
    )
    output, button = children(kernel, shown(kernel, cell)[0])
    text, picture = output["outputs"]
    assert (text["text"], "image/png" in picture["data"], cell.stdout, cell.warnings) == ("round 2\n", True, "", "")
    kernel.run("button.description = 'Again'; button._handle_custom_msg({'event': 'click'}, [])")
    assert (button["description"], kernel.value("clicks")) == ("Again", [1])


def test_magics_give_what_they_give_in_a_plain_cell(kernel):
    kernel.run("import os; level, x = 3, 5")
    cell = kernel.run(
        "%%train\n%matplotlib inline\n%env JOB_LEVEL=$level\nseen = %env JOB_LEVEL\n"
        "took = %timeit -o -n 2 -r 3 x + 1\n%timeit -q -n1 -r1 x = 1\nprint(x)"
    )
    first, timing, last = cell.stdout.splitlines()
    assert (first, last) == ("env: JOB_LEVEL=3", "5")
    assert timing.endswith("per loop (mean ± std. dev. of 3 runs, 2 loops each)")
    assert kernel.value("[seen, os.environ.pop('JOB_LEVEL'), took.loops, len(took.timings)]") == ["3", "3", 2, 3]
    cell = kernel.run("%%train\n%%capture said\ny = x + 1\nprint(y)\n!echo shell\ny * 2")
    assert (cell.stdout, cell.displays, cell.warnings) == ("", [], "")
    assert kernel.value("[y, said.stdout.split(), said.outputs[0].data]") == [6, ["6", "shell"], {"text/plain": "12"}]


@pytest.mark.thorough
@pytest.mark.backends("folders", "docker", "podman", "kubernetes")
@ALSO_IN_A_SESSION
@pytest.mark.usefixtures("libraries")
def test_widgets_and_magics_work_on_another_machine(kernel, backend, session):
    train = f"%%train {session}" + (" --packages ipywidgets" if backend in REMOTE else "")
    earlier = kernel.run(
        "import os, ipywidgets as w\nfrom tqdm.auto import tqdm\n"
        "display(rate := w.FloatSlider(0.5)); bar = tqdm(total=3)"
    )
    cell = kernel.start(
        f"{train}\n%matplotlib inline\nimport matplotlib.pyplot as plt\ndisplay(out := w.Output())\n"
        "with out:\n  print('round'); plt.plot([1]); plt.show()\nrate.value *= 4; bar.update(2); bar.refresh()\ninput()"
    )
    kernel.asked()
    slider, box = shown(kernel, earlier)
    kernel.until(lambda _: (slider["value"], children(kernel, box)[1]["value"]) == (2, 2))
    kernel.until(lambda cell: [len(each["outputs"]) for each in shown(kernel, cell)] == [2])
    kernel.answer("")
    assert (kernel.finish().error, cell.warnings) == (None, "")
    text, picture = shown(kernel, cell)[0]["outputs"]
    assert (text["text"], "image/png" in picture["data"]) == ("round\n", True)
    kernel.run("rate.value = 7")
    cell = kernel.run(f"{train}\n%%capture said\n%env JOB_LEVEL=3\ntook = %timeit -qo -n2 -r1 1\nprint(rate.value)")
    assert (cell.stdout, cell.warnings) == ("", "")
    found = kernel.value("[said.stdout, os.environ.pop('JOB_LEVEL'), took.loops, bar.n]")
    assert found == ["env: JOB_LEVEL=3\n7.0\n", "3", 2, 2]


def test_pip_installs_for_the_job_alone(kernel, folder):
    (folder / "more.txt").write_text("tqdm\n")
    kernel.run("name = 'six'")
    plan = kernel.run("%%train --dry-run\n%pip install -qU $name 'rich>=13' -r more.txt")
    assert all(package in plan.said() for package in ("six", "rich>=13", "tqdm"))
    assert "cannot take --target" in kernel.refusal("%%train\n%pip install --target x six")
    assert "other jobs share" in kernel.refusal("%%train\n%pip uninstall six")


@pytest.mark.backends("docker")
def test_pip_line_installs_what_the_image_lacks(kernel):
    cell = kernel.run("%%train --image python:3.11-slim\n%pip install -q six\nprint(__import__('six').PY3)")
    assert cell.stdout == "True\n"


@needs("rich")
def test_richs_bar_is_a_widget(kernel):
    cell = kernel.run("%%train\nfrom rich.progress import track\nfor _ in track(range(3), 'Fitting'): pass")
    assert ["100%" in json.dumps(each["outputs"]) for each in shown(kernel, cell)] == [True]


TRAINERS = {
    "transformers accelerate": """
import torch, transformers as tf
model = tf.GPT2LMHeadModel(tf.GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1))
rows = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 24
tf.Trainer(model, tf.TrainingArguments("out", logging_steps=1, num_train_epochs=1), train_dataset=rows).train();""",
    "lightning": """
import torch, lightning as L
class Model(L.LightningModule):
    def __init__(self): super().__init__(); self.layer = torch.nn.Linear(1, 1)
    def training_step(self, x): self.log("loss", loss := self.layer(x).square().sum()); return loss
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
loader = torch.utils.data.DataLoader(torch.ones(3, 1))
L.Trainer(max_epochs=1, log_every_n_steps=1, logger=False).fit(Model(), loader)""",
    "keras": """
%env KERAS_BACKEND=torch
import keras, numpy as np
model = keras.Sequential([keras.layers.Dense(1)]); model.compile("sgd", "mse")
model.fit(np.ones((4, 1)), np.ones(4), epochs=3, verbose=0);""",
}


@pytest.mark.parametrize("library", TRAINERS)
@needs("transformers lightning keras", "thorough")
def test_trainer_has_curves_and_its_own_progress_display(new_kernel, library):
    kernel = new_kernel()
    cell = kernel.run(f"%%train{TRAINERS[library]}")
    (loss,) = (chart for chart in kernel.facts(cell)["job"]["charts"] if chart["name"] == "loss")
    assert [len(line["points"]) for line in loss["lines"]] == [3]
    if library.startswith("transformers"):
        assert any("<th>Training Loss</th>" in (data or {}).get("text/html", "") for _, data in cell.displays)
    if library == "lightning":
        assert shown(kernel, cell)
