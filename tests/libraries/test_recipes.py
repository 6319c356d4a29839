"""The libraries' own recipes give the same with and without `%%train`, here and in a container."""

import shutil

import pytest

from tests.libraries.test_libraries import IMAGE, OFFLINE, play
from tests.support.tiers import marks_of, read_cases

RECIPES = read_cases("recipes.toml")
in_a_container = [
    pytest.mark.docker,
    pytest.mark.thorough,
    pytest.mark.skipif(not IMAGE, reason="needs TEST_LIBRARIES_IMAGE"),
]
_plain = {}


@pytest.mark.timeout(400)
@pytest.mark.parametrize("backend", ["local", pytest.param("docker", marks=in_a_container)], indirect=True)
@pytest.mark.parametrize("name", [pytest.param(name, marks=marks_of(case)) for name, case in RECIPES.items()])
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
