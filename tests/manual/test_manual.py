"""Runs the manual's examples as they stand, but for the names of images and repositories."""

import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import nbformat
import pytest

from jupyter_trainer.backends.remote import DEFAULT_IMAGE
from tests.support import devices, tiers
from tests.support.backends import BOXES, HOST_PYTHON, IMAGE
from tests.support.cluster import on_test_bed
from tests.support.kernel import eventually
from tests.support.server import served

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCKS_OF = {page.name: re.findall(r"```\w*\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES}
TUTORIAL = BLOCKS_OF.pop("tutorial.md")
BLOCKS = [block for blocks in BLOCKS_OF.values() for block in blocks]
RUN_ELSEWHERE = {
    "%load_ext jupyter_trainer": "every test",
    "scripts/": ".ci/run, and by hand",
    "kind create": "never, as the page says",
    "server      Jupyter's": "a drawing",
    "the job's instances": "a drawing",
    "Queued ─▶": "a drawing",
    "class FoldersBackend": "the tests of the backend `folders`",
    "project.entry-points": "the same",
    "load_large_model": "test_session_of_the_readme",
    "fit(model, rows)": "the same",
    "trainer.train()": "test_trainers.py",
    "--host gpu-box": "test_ssh.py, with its own hosts",
    "--host login.example.edu": "test_slurm.py, likewise",
    "[profiles.box]": "never on that cloud, as the page says; test_power.py has the options",
    "kind: Role": "test_kubernetes.py",
    "readOnlyRootFilesystem": "test_kubernetes.py",
    "debug --pod": "test_debug.py, with its own pod's name",
}
EARLIER_CELLS = """
import torch, torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from jupyter_trainer import this_job
data = loader = [(torch.tensor([x]), torch.tensor([3 * x])) for x in (0.5, 1.0, 1.5, 2.0)]
build = lambda depth: torch.nn.Linear(1, 1, bias=False)
shard = lambda data, rank, size: data[rank::size]
evaluate = lambda model: abs(next(model.parameters()).item() - 3)
model, epochs = build(1), 30
def train_one(model, loader, lr=0.1):
    for x, y in loader:
        ((model(x) - y) ** 2).sum().backward()
        with torch.no_grad():
            for weight in model.parameters(): weight -= lr * weight.grad; weight.grad = None
    return abs(weight.item() - 3)
def fit(model, given):
    return [train_one(model, *((data, given) if type(given) is float else (given,))) for _ in range(epochs)][-1]
"""


def example(words):
    (found,) = (block for block in BLOCKS if words in block)
    return found


def test_every_example_is_run_and_every_link_leads_somewhere():
    known = [*RUN_ELSEWHERE, *re.findall(r'example\("(.*?)"\)', Path(__file__).read_text())]
    assert not [block for block in BLOCKS if not any(words in block for words in known)]
    for page in PAGES:
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE) if anchor else ()
            assert not anchor or anchor in [each.replace(",", "").replace(" ", "-") for each in headings], (
                page,
                anchor,
            )


@pytest.mark.timeout(600)
@pytest.mark.backends("ssh")
@pytest.mark.skipif(not HOST_PYTHON, reason="needs TEST_HOST_PYTHON")
def test_tutorial(new_kernel, folder):
    there = f"--host {BOXES[0]} --python {HOST_PYTHON}"
    notebook, *cells = (re.sub("--host gpu-box( --gpus 1)?", there, cell) for cell in TUTORIAL)
    local, doctor, remote, defaults, background, attach, *session, end = cells
    (folder / "jupyter_trainer.toml").write_text('backend = "local"\nenv = ["OMP_NUM_THREADS=1"]')
    seeded = f"import torch; torch.manual_seed(0)\n{notebook}"
    plain, kernel = (new_kernel(OMP_NUM_THREADS="1") for _ in range(2))
    plain.run(f"{seeded}for epochs in (2, 10, 30): train(model, epochs)")
    for cell in (seeded, local, doctor, remote, defaults, background):
        assert not kernel.run(cell).warnings
    assert [job["backend"] for job in kernel.command("list")].count("ssh") == 2
    kernel.close()

    kernel = new_kernel()
    assert "epoch 29" in kernel.run(attach).stdout
    assert kernel.value("model[2].bias.tolist()") == plain.value("model[2].bias.tolist()")
    for cell in (notebook, defaults, *session):
        assert not kernel.run(cell).warnings
    assert "kept in session wide (ssh)" in kernel.run("wide").result
    assert kernel.value("score") > 0.3
    kernel.run(end)
    assert not kernel.command("sessions")


@pytest.mark.slow
def test_training_on_this_machine(kernel):
    first = (example("loss = fit(model, loader)"), example("this_job.report(epoch"))
    for cell in (*first, example("--nodes 2 --nproc 2"), example("--retries 3")):
        kernel.run(EARLIER_CELLS)
        kernel.run(cell)
        assert kernel.value("evaluate(model)") < 0.01
    kernel.run(example("--sweep lr="))
    assert kernel.value("[row['lr'] for row in sweep.table() if row['loss'] < 1e-4]") == [0.1, 0.1]
    kernel.run("del sweep")
    assert kernel.run(example("%train rerun grid")).said("answer") == "Sweep grid: 4 Complete."
    assert kernel.value("len(sweep.jobs)") == 4


@pytest.mark.slow
def test_whole_notebook(kernel, folder):
    cells = [
        nbformat.v4.new_code_cell("lr = 1", metadata={"tags": ["parameters"]}),
        nbformat.v4.new_code_cell("2 * lr"),
    ]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), folder / "study.ipynb")
    kernel.run(example("%train submit study.ipynb"))
    assert nbformat.read(folder / "night.ipynb", 4).cells[-1].outputs[0].data["text/plain"] == "0.02"


@tiers.needs("optuna")
def test_work_split_among_ranks(kernel):
    kernel.run("texts = ['one', 'and two', 'and then three']")
    kernel.run(example("--scatter texts"))
    kernel.run(
        "import optuna; study = optuna.create_study()\ndef objective(trial): return trial.suggest_int('n', 0, 9)"
    )
    kernel.run(example("study.optimize("))
    assert kernel.value("[lengths, len(study.trials)]") == [[1, 2, 3], 40]


@pytest.mark.slow
def test_training_on_a_gpu_from_a_notebook_without_one(new_kernel):
    kernel = new_kernel(PYTHONPATH=str(devices.simulated()), CUDA_VISIBLE_DEVICES="")
    kernel.run(
        "import torch; model = torch.nn.Linear(1, 1); bias = model.bias.item()\n"
        "def fit(model, optimizer, device): model(torch.ones(1, device=device)).backward(); optimizer.step()"
    )
    here = "--no-gpu-check --env CUDA_VISIBLE_DEVICES=0"
    assert not kernel.run(example("fit(model, optimizer, device)").replace("--backend kubernetes", here)).warnings
    assert kernel.value("[model.bias.item() < bias, model.bias.is_cpu]") == [True, True]


@pytest.mark.slow
def test_session_of_the_readme(kernel):
    kernel.run(
        EARLIER_CELLS
        + "rows = data\ndef load_large_model():\n    made = build(1); made.ballast = torch.ones(2**25); return made"
    )
    first, second = (next(block for block in BLOCKS if words in block) for words in ("load_large", "fit(model, rows)"))
    kernel.run(first.replace("--backend kubernetes --gpus 4 --nproc gpu", "--nproc 2"))
    kernel.run(second)
    assert kernel.value("loss") < 0.01
    assert kernel.run("model").result == "<Linear, 134.2 MB, kept in session llm (local)>"


@pytest.mark.thorough
@pytest.mark.backends("kubernetes")
@pytest.mark.skipif(not IMAGE, reason="needs TEST_IMAGE")
def test_readme(kernel):
    kernel.run(EARLIER_CELLS)
    kernel.run(example("model, loader, train_one: from earlier").replace("my/torch:2.13", IMAGE))
    assert kernel.value("evaluate(model)") < 0.01


@pytest.mark.outside
@pytest.mark.thorough
@pytest.mark.skipif(not find_spec("tensorflow"), reason="tensorflow is not installed")
def test_parameter_servers(kernel):
    kernel.run("from jupyter_trainer import this_job")
    head, _, body = example("--chief --workers 2").partition("\n")
    assert (
        "2\n"
        in kernel.run(
            f"{head} --no-return\nimport tensorflow as tf\n{body}print(strategy._extended._num_workers)"
        ).stdout
    )


def test_commands_and_the_client(kernel, folder):
    (folder / "jupyter_trainer.toml").write_text(example("[profiles.four]"))
    assert "processes: 4" in kernel.run("%%train --profile four --dry-run\n1").said()
    kernel.run("def train_model(epochs): print('training'); return epochs / 4")
    assert (kernel.run(example("TrainerClient(backend_config")).stdout, kernel.value("accuracy")) == (
        "training\n",
        0.75,
    )

    kernel.run("gamma = 0.5; get_ipython().run_line_magic('train', 'config --name digits')")
    kernel.run(example("--background --as job") + "import time; time.sleep(600 * gamma)")
    kernel.run(example("%train export"))
    assert "gamma: float = 0.5" in (folder / "digits_component.py").read_text()
    kernel.run("%%train --background --workers 2\nimport time; time.sleep(600)")
    assert ":16006" in kernel.run(example("%train forward")).said()
    kernel.run("%train stop")


@pytest.mark.slow
def test_prompt_comparison_and_handover(kernel):
    kernel.run(EARLIER_CELLS)
    for name, rounds in (("first", "1"), ("second", "30")):
        kernel.start(example("How many epochs?").replace("%%train", f"%%train --name {name} --env N={rounds}"))
        kernel.asked()
        kernel.answer(rounds)
        assert kernel.finish().error is None
    assert kernel.value("loss") < 0.01
    said = kernel.run(example("%train diff first second")).said()
    assert re.search(r"first +Complete +0 .*second +Complete +29 .*--env N: '1' -> '30'", said, re.DOTALL)
    assert "Job first-2 is loaded" in kernel.run(example("%train load first.job")).said()

    kernel.start(example("breakpoint()"))
    kernel.reply_to_pdb("!loss = 7", "continue")
    assert (kernel.finish().error, kernel.value("loss")) == (None, 7)


@pytest.mark.slow
def test_tensorboard(kernel):
    kernel.run("from torch.utils.tensorboard import SummaryWriter")
    cell = kernel.run(example("SummaryWriter(") + "writer.add_scalar('loss', 1, 1); writer.close()")
    url = cell.said("tensorboard").split()[-1]
    eventually(lambda: "loss" in (served(f"{url}data/plugin/scalars/tags") or ""))


@pytest.mark.backends("docker")
def test_containers(kernel, folder):
    (folder / "datasets").mkdir()
    (folder / "datasets/train.csv").touch()
    line = example("--backend docker --image").replace("my/torch:2.13", f"{DEFAULT_IMAGE} --no-gpu-check")
    assert kernel.run(f"{line}!ls /data").stdout.strip() == "train.csv"

    (folder / "data").mkdir()
    (folder / "data/train.csv").write_text("1,2\n3,6\n")
    kernel.run(example("np.savetxt"))
    assert [float(line) for line in (folder / "mean.txt").read_text().split()] == [2, 4]


@on_test_bed
@pytest.mark.backends("kubernetes")
def test_trainjob(kernel, crds):
    with crds:
        assert "on every node" in kernel.run(example("--kind trainjob")).stdout


@on_test_bed
@pytest.mark.backends("kubernetes")
@pytest.mark.usefixtures("usual_runtime_class")
def test_cluster(kernel, cli, tmp_path):
    line = example("--nodes 2 --gpus 1").replace("my/torch:2.13", f"{DEFAULT_IMAGE} --no-gpu-check")
    assert kernel.run(f"{line}__import__('os').path.ismount('/mnt')").result == "True"
    kernel.run(example("--keep-warm 10m") + "answer = 42")
    assert re.search(
        r"held in this namespace.*warm-\w+ +kubernetes", kernel.run(example("%train top node")).said(), re.DOTALL
    )

    (repository := tmp_path / "mnist.git").mkdir()
    (repository / "main.py").write_text("print('trained')")
    git = "git init -qb main && git add . && git -c user.name=test -c user.email=test@example.org commit -qm first"
    subprocess.run(git, shell=True, cwd=repository, check=True)
    places = {
        "https://example.org/team/mnist.git": str(repository),
        "my/tensorflow:2": f"{DEFAULT_IMAGE} --no-gpu-check",
    }

    def here(text):
        return re.sub("|".join(places), lambda match: places[match[0]], text)

    options = here(example("--sync-ref main"))
    assert kernel.run(f"%%train {options}!python code/mnist/main.py").stdout.strip() == "trained"
    subprocess.run(here(example("submit tf --name=mnist")), shell=True, check=True)
    assert cli("logs", "mnist", "-f") == "trained\n"


def test_patch_pipeline(folder):
    step = "{name: train, container: {image: a, resources: {limits: {nvidia.com/gpu: 1}}}}"
    (folder / "pipeline.yaml").write_text(
        f"apiVersion: argoproj.io/v1alpha1\nkind: Workflow\nspec:\n  templates:\n  - {step}\n"
    )
    subprocess.run(example("patch-pipeline pipeline.yaml"), shell=True, check=True)
    assert "runtimeClassName" in (folder / "patched.yaml").read_text()
