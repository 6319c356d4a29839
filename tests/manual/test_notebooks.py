"""The example notebooks, run headless."""

import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import nbformat
import pytest

from tests.support.backends import configure

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


def needs(module):
    return [pytest.mark.outside, pytest.mark.skipif(not find_spec(module), reason=f"{module} is not installed")]


def accuracy(name):
    subprocess.run(["jupyter", "execute", "--inplace", name], check=True)
    cells = nbformat.read(name, 4).cells
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    assert not [
        each for each in outputs if each.get("metadata", {}).get("jupyter_trainer", {}).get("kind") == "warning"
    ]
    printed = "".join(output.get("text", "") for output in outputs)
    return float(printed.partition("Test accuracy: ")[2].partition("%")[0])


@pytest.mark.parametrize(
    ("name", "least"),
    [
        pytest.param("quickstart", 95, marks=pytest.mark.slow),
        pytest.param("pytorch_nodes", 85, marks=pytest.mark.thorough),
        pytest.param("sweep", 95, marks=needs("optuna")),
        pytest.param("lora_session", 85, marks=needs("peft")),
        pytest.param("fine_tune", 75, marks=[*needs("trl"), pytest.mark.thorough, pytest.mark.timeout(400)]),
        pytest.param("pipeline", 95, marks=needs("kfp")),
        pytest.param("tensorflow_parameter_servers", 80, marks=needs("tensorflow")),
    ],
)
def test_notebook_trains_and_evaluates(name, least, folder):
    assert accuracy(shutil.copy(NOTEBOOKS / f"{name}.ipynb", folder)) > least


@pytest.mark.backends("docker", "kubernetes", "ssh", "slurm", on_hosts=False)
@pytest.mark.outside
@pytest.mark.thorough
@pytest.mark.skipif(not find_spec("trl"), reason="trl is not installed")
@pytest.mark.timeout(900)
def test_fine_tune_runs_on_a_machine_that_has_only_python(backend, folder):
    configure(env=["PIP_NO_INDEX=1"], **{"memory": "4G"} if backend == "slurm" else {})
    assert accuracy(shutil.copy(NOTEBOOKS / "fine_tune.ipynb", folder)) > 75
