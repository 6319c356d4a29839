"""The libraries' own recipes give the same with and without `%%train`, here and in a container."""

import shutil
import tomllib
from pathlib import Path

import pytest

from tests.libraries.test_libraries import IMAGE, OFFLINE, marks_for, play

RECIPES = tomllib.loads(Path(__file__).parent.with_name("cases").joinpath("recipes.toml").read_text(encoding="utf-8"))
IN_CI = {
    *("transformers_with_lora_on_a_dataset", "lightning_in_15_minutes", "optuna_study_in_memory"),
    "flax_train_state_with_fields_of_its_own",
}
in_a_container = [
    pytest.mark.docker,
    pytest.mark.thorough,
    pytest.mark.skipif(not IMAGE, reason="needs TEST_LIBRARIES_IMAGE"),
]
_plain = {}


@pytest.mark.timeout(400)
@pytest.mark.parametrize("backend", ["local", pytest.param("docker", marks=in_a_container)], indirect=True)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=marks_for(case["needs"], in_ci=name in IN_CI)) for name, case in RECIPES.items()]
)
def test_recipe(name, backend, new_kernel, folder, tmp_path):
    env = OFFLINE | {"HF_HOME": str(tmp_path / "cache")}
    if name not in _plain:
        (where := tmp_path / "plain/notebooks").mkdir(parents=True)
        cell, _plain[name] = play(kernel := new_kernel(where, **env), RECIPES[name], "")
        kernel.close()
        shutil.rmtree(where.parent)
        assert not cell.error, cell.traceback
        assert not kernel.cell.error, kernel.cell.traceback
    first_line = "%%train\n" if backend == "local" else f"%%train --image {IMAGE}\n"
    cell, job = play(kernel := new_kernel(**env), RECIPES[name], first_line)
    assert job == _plain[name], cell.traceback + cell.said() + kernel.cell.traceback
    assert not cell.warnings
    assert "could not be carried" not in cell.stderr
    assert "stay behind" not in cell.said()
