"""The promise: a `%%train` cell prints, displays and raises what the plain cell does."""

import tomllib
from pathlib import Path

import pytest

PARITY, MORE = (
    tomllib.loads(Path(__file__).with_name("cases").joinpath(name).read_text(encoding="utf-8"))
    for name in ("parity.toml", "more.toml")
)
CASES = PARITY | MORE


def play(new_kernel, where, case, first_line):
    where.mkdir()
    for name, text in case.get("files", {}).items():
        (where / name).parent.mkdir(exist_ok=True)
        (where / name).write_text(text)
    kernel = new_kernel(where)
    kernel.run(case["before"])
    cells = kernel.attempt(first_line + case["cell"]), kernel.attempt(case["after"])
    kernel.close()
    return cells


def shown(cell):
    return {"stdout": cell.stdout, "stderr": cell.stderr, "displays": cell.displays, "error": cell.error}


@pytest.mark.backends
@pytest.mark.parametrize("name", CASES)
def test_job_gives_what_the_plain_cell_gives(name, new_kernel, folder, request):
    case = CASES[name]
    # The other cases run as a user's first cell would, in the default image.
    if "needs" in case or name in MORE:
        request.getfixturevalue("libraries")
    plain, plain_after = play(new_kernel, folder / "plain", case, "")
    job, job_after = play(new_kernel, folder / "job", case, "%%train\n")
    assert not plain.error or "raise " in case["cell"], plain.traceback
    assert not plain_after.error, plain_after.traceback
    assert shown(job) == shown(plain), job.traceback
    assert shown(job_after) == shown(plain_after), job.said()
    assert "Job train-" in job.said("status")
    if "warns" in case:
        assert case["warns"] in job.warnings
    else:
        assert not job.warnings
