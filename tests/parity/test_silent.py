"""Notebooks in which a job could differ from the plain cell without a word. Each must agree with its plain run.

A case of `cases/silent*.toml` has `cells`, or else `before`, a `cell` to run as a job, and `after`. It may also have:

- `files` to write first, `options` for the job, and the packages that it `needs`.
- `or_refuses`: words of a `TrainerError` that a `%%train` cell may raise instead.
- `refuses`: the same, where it must.
"""

import re
import shutil

import pytest

from tests.libraries.test_libraries import IN_A_SESSION
from tests.support.backends import IS_REQUIRED, why_absent
from tests.support.tiers import marks_of, read_cases

CASES = read_cases("silent*.toml")


def cells_of(case, options):
    if "cells" in case:
        return case["cells"]
    return [case["before"], f"%%train {case.get('options', '')} {options}\n{case['cell']}", case.get("after", "pass")]


def play(kernel, case, cells):
    for name, text in case.get("files", {}).items():
        (kernel.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (kernel.folder / name).write_text(text)
    for code in cells:
        yield code, kernel.attempt(code)


def runs():
    for name, case in CASES.items():
        marks = marks_of(case)
        yield pytest.param(name, "", marks=marks, id=name)
        if "cell" in case:
            yield pytest.param(name, IN_A_SESSION, marks=[*marks, pytest.mark.thorough], id=f"{name}-session")


@pytest.mark.parametrize(("name", "options"), list(runs()))
def test_notebook_agrees_with_its_plain_run(name, options, new_kernel, tmp_path):
    compare(CASES[name], options, new_kernel, tmp_path)


def compare(case, options, new_kernel, tmp_path):
    cells = cells_of(case, options)
    if "-b docker" in str(cells) and (reason := why_absent("docker")):
        (pytest.fail if IS_REQUIRED else pytest.skip)(reason)
    (where := tmp_path / "plain/notebooks").mkdir(parents=True)
    plain_cells = [re.sub(r"\A%%train.*\n", "", code) for code in cells]
    plain = [cell for _, cell in play(new_kernel(where), case, plain_cells)]
    assert not plain[-1].error, plain[-1].traceback
    shutil.rmtree(where.parent)
    words = case.get("refuses") or case.get("or_refuses")
    for (code, cell), expected in zip(play(new_kernel(), case, cells), plain, strict=True):
        if words and code.startswith("%%train") and cell.error and cell.error[0] == "TrainerError":
            assert words in cell.error[1]
            return
        assert (cell.stdout, cell.error) == (expected.stdout, expected.error), cell.traceback + cell.said()
        assert not cell.warnings
    assert "refuses" not in case, "no cell was refused"
