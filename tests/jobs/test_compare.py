"""`compare`, `diff`, `save` and `load`."""

import json
import zipfile

import pytest

SETUP = (
    "from jupyter_trainer import this_job\ndef scale(x):\n    return x * 2\nconfig, rate = {'depth': 2, 'seed': 0}, 0.1"
)
CELL = "\nfor step in range(3): this_job.report(step, loss=rate / (step + 1))\nscore = scale(config['depth'])"


@pytest.mark.parametrize("session", ["", "--session s"])
@pytest.mark.slow
def test_runs_are_compared_by_what_differs_with_no_pickle(kernel, cli, home, session):
    kernel.run(SETUP)
    kernel.run(f"%%train --name a {session}{CELL}")
    kernel.run("rate, config['depth'] = float('nan'), 3\ndef scale(x):\n    return x * 5")
    kernel.run(f"%%train --name b --timeout 1h {session}{CELL}\nextra = [1, 2]")
    for path in [*home.glob("jobs/*/inputs"), *home.glob("jobs/*/results")]:
        path.write_bytes(path.read_bytes().partition(b"\n")[0] + b"\nno pickle")
    b, a = json.loads(cli("compare", "b", "a", "--json"))
    assert (a["name"], a["status"], a["params"]) == ("a", "Complete", {"rate": 0.1, "config.depth": 2})
    assert (a["metrics"], a["results"]) == ({"loss": 0.1 / 3}, {"step": 2, "score": 4})
    assert (b["params"]["rate"], b["metrics"], b["results"]["extra"]) == ("nan", {"loss": "nan"}, "[1, 2]")
    assert (a["code_differences"], b["code_differences"]) == (["the cell", "scale"], [])
    _, row, _, note = cli("compare").splitlines()
    assert row.split()[:6] == ["a", "0.1", "2", a["code"], "Complete", "0.033333"]
    assert note == "The code differs between these runs: the cell, scale. `jupyter trainer diff a b` shows how."
    assert "loss 0.033333" in cli("list")
    assert "loss 0.033333" in cli("get", "a")
    lines = cli("diff", "a", "b").splitlines()
    wanted = {"  --timeout: (none) -> 3600.0", "  config.depth: 2 -> 3", "+extra = [1, 2]", "+    return x * 5"}
    assert wanted <= set(lines)
    assert "have the same cell" in cli("diff", "a", "a")
    (chart,) = kernel.facts(kernel.run("%train compare"))["charts"]
    assert [(line["name"], len(line["points"])) for line in chart["lines"]] == [("a", 3), ("b", 0)]


@pytest.mark.parametrize("session", ["", "--session s"])
@pytest.mark.slow
def test_same_code_gets_no_note_and_unrecorded_code_a_doubt(kernel, cli, home, session):
    kernel.run(SETUP)
    for name, rate in (("a", 1), ("b", 2)):
        kernel.run(f"rate = {rate}")
        kernel.run(f"%%train --name {name} {session}{CELL}" + "\n" * rate)
    assert "code" not in cli("compare") + kernel.run("%train compare").said()
    (home / "jobs/a/sketch.json").unlink()
    assert "may differ between these runs, as not all of it was recorded for a." in kernel.run("%train compare").said()
    (home / "jobs/a/cell.py").write_text("score = 0")
    assert "The code differs between these runs: the cell. `%train diff b a`" in kernel.run("%train compare").said()


@pytest.mark.slow
def test_code_is_that_of_the_modules_that_the_job_ran(kernel, folder):
    (folder / "nets").mkdir()
    (folder / "fit.py").write_text("from nets.small import WIDTH")
    (folder / "nets/small.py").write_text("WIDTH = 1")
    cell = "\nimport fit; width = fit.WIDTH"
    kernel.run(f"%%train --name a --no-return{cell}")
    (folder / "nets/small.py").write_text("WIDTH = 20")
    kernel.run(f"%%train --name b --no-return{cell}")
    kernel.run("import fit")
    (folder / "nets/small.py").write_text("WIDTH = 300")
    kernel.run(f"%%train --name c{cell}")
    differences = [row["code_differences"] for row in kernel.command("compare b a c")]
    assert (differences, kernel.value("width")) == ([[], ["module nets.small"], []], 20)


@pytest.mark.slow
def test_wide_sweep_drops_nothing_and_a_smaller_rerun_leaves_no_stale_trial(kernel):
    body = "\nthis_job.report(**{f'm{i}': i for i in range(14)}); this_job.report(val_acc=n / 10, m0=1 / n)"
    kernel.run("from jupyter_trainer import this_job")
    cell = kernel.run(f"%%train --name grid --as sweep --sweep n=range(10){body}")
    facts = kernel.facts(cell)
    assert (len(facts["charts"][0]["lines"]), len(facts["columns"])) == (10, 16)
    assert facts["runs"][0]["reason"].startswith("ZeroDivisionError")
    assert {"val_acc", "reason"} <= set(cell.said("sweep").splitlines()[0].split())
    assert '`sweep.best("val_acc", mode="max").pull()`' in cell.said("note")
    assert kernel.value("sweep.best('val_acc').name") == "grid-t10"
    assert "The lowest m0 is taken" in kernel.run("sweep.best('m0').name").said("note")
    assert "`%train pull grid-t2-2`" in kernel.run(f"%%train --name grid --sweep n=[0, 1]{body}").said("note")
    assert 'An earlier one\'s is "grid-t3-1"' in kernel.refusal("%train pull grid-t3")
    kernel.run("%train pull grid-t3-1")
    assert kernel.value("n") == 2


@pytest.mark.backends("local", "folders", "docker", "kubernetes")
@pytest.mark.ci_on("local", "folders")
@pytest.mark.slow
def test_saved_job_has_no_secret_and_is_pulled_in_another_home(new_kernel, backend, tmp_path, home):
    kernel = new_kernel(API_LOGIN="first-secret")
    kernel.run(SETUP)
    line = "%%train --name gift --secret-env API_LOGIN --env HF_TOKEN=second-secret"
    kernel.run(f"{line}{CELL}\nimport os; print(os.environ['API_LOGIN'], os.environ['HF_TOKEN'])")
    kernel.run(f"%train save gift -o {tmp_path}/gift.job")
    with zipfile.ZipFile(tmp_path / "gift.job") as archive:
        everything = b"".join(map(archive.read, archive.namelist()))
    assert not [each for each in (b"-secret", (home / "jobs/gift/secret").read_bytes()) if each in everything]

    other = new_kernel(tmp_path, JUPYTER_TRAINER_HOME=str(tmp_path / "other"), JUPYTER_CONFIG_DIR=str(tmp_path))
    assert "runs its code" in other.run("%train load gift.job").said()
    assert "Job gift-2 is loaded" in other.run("%train load gift.job").said()
    assert other.command("compare gift-1")[0]["metrics"] == {"loss": 0.1 / 3}
    other.run("%train pull")
    assert other.value("[score, scale(1)]") == [4, 2]
    assert not other.run("%train delete gift-2\n%train clean --all").warnings
    assert other.command("list") == []


@pytest.mark.parametrize("name", ["../out", "/tmp/out", "data/../../out", "data\\..\\..\\out"])
def test_path_that_leads_out_is_refused(cli, home, tmp_path, name):
    with zipfile.ZipFile(tmp_path / "bad.job", "w") as archive:
        archive.writestr(zipfile.ZipInfo(name), "x")
    assert "leads out of the job's folder" in cli("load", str(tmp_path / "bad.job"), code=1)
    assert not list(home.glob("jobs/*"))


def test_what_cannot_be_saved_or_loaded_is_explained(kernel, folder):
    (folder / "notes.txt").write_text("no job")
    assert "damaged, or not a saved job" in kernel.refusal("%train load notes.txt")
    assert "No such file" in kernel.refusal("%train load absent.job")
    assert "No job was started from here" in kernel.refusal("%train compare")
    kernel.run("%%train --session s\nx = 1")
    assert "Cannot write" in kernel.refusal("%train save -o absent/x.job")
    assert "its variables stay with its session" in kernel.run("%train save -o x.job").said()
    loaded = kernel.run("%train load x.job").said().split()[1]
    assert "its file has no variables" in kernel.refusal(f"%train pull {loaded}")
    kernel.run("%%train --background --name slow\nimport time; time.sleep(600)")
    assert "has not ended" in kernel.refusal("%train save slow -o y.job")


def test_cell_of_a_deleted_job_does_not_point_to_its_log(kernel, cli):
    kernel.start("%%train --name gone\nimport time; print('up'); time.sleep(600)")
    kernel.until(lambda cell: cell.stdout)
    cli("delete", "gone")
    assert kernel.finish().error[1] == "Job gone has been deleted."
