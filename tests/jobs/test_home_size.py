"""`--home-size`, and a job's cost beside many earlier ones."""

import shutil

import pytest

from tests.releases.test_formats import FORMATS

MB = 10**6


def stored_bytes(home):
    files = [*home.glob("jobs/*/data/*"), *home.glob("data/*")]
    return sum({path.stat().st_ino: path.stat().st_size for path in files}.values())


@pytest.mark.slow
def test_old_jobs_lose_their_data_and_keep_the_rest(kernel, home):
    shutil.unpack_archive(FORMATS / "1.zip", home / "jobs")
    kernel.run("%train pull trained")
    kernel.run(f"import numpy as np; model = np.zeros({MB}, 'u1')\n%train config --home-size 16M")
    step = "model[:] = np.random.default_rng().integers(256, size=len(model)); print('trained')"
    kernel.run(f"%%train --name named\n{step}")
    kernel.run(f"%%train --background --as unpulled\n{step}")
    kernel.run("unpulled.wait()")
    cells = [kernel.run(f"%%train --as job{number}\n{step}") for number in range(25)]
    assert sum("lost their inputs and results" in cell.said("note") for cell in cells) == 1
    assert not any(cell.warnings for cell in cells)
    assert 8 * MB < stored_bytes(home) <= 16 * MB
    for action in ("job0.pull()", "job0.result()", "%train export {job0.name} -o script.py"):
        assert "removed to keep within --home-size 16.0 MB" in kernel.refusal(action)
    assert kernel.value("[job0.logs(), str(job0.status)]") == [["trained"], "Complete"]
    for action in ("%train pull trained", "%train pull named", "unpulled.pull()", "job20.pull()"):
        kernel.run(action)


def test_jobs_that_cannot_be_trimmed_are_said_to_fill_it(kernel):
    kernel.run(f"import numpy as np; model = np.zeros({MB}, 'u1')\n%train config --home-size 2500k")
    assert not kernel.run("%%train --name first\nmodel += 1").warnings
    assert "3.0 MB of data, more than --home-size 2.5 MB" in kernel.run("%%train --name second\nmodel += 1").warnings
    assert not kernel.run("%%train\npass").warnings


@pytest.mark.parametrize("earlier", ["data", "jobs"])
@pytest.mark.slow
def test_job_does_not_look_at_what_earlier_ones_have_stored(new_kernel, home, earlier):
    kernel = new_kernel()
    kernel.run(f"import sys, numpy as np; model = np.zeros({MB}, 'u1')")
    kernel.run("%%train\nmodel += 1")
    kernel.run(
        "listed = []\nsys.addaudithook("
        "lambda event, details: event in ('os.listdir', 'os.scandir') and listed.append(str(details[0]).rstrip('/')))"
    )
    kernel.run("%%train --out model\nmodel += 1")
    assert str(home / earlier) not in kernel.value("listed")
    kernel.run("%%train --out model --store-size 1G --home-size 1G\nmodel += 1")
    assert str(home / earlier) in kernel.value("listed")
