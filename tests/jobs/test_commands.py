"""The commands, from a shell and from a notebook."""

import json
import stat

import pytest
import yaml

from tests.support.kernel import eventually

WAIT = "until [ -e go ]; do sleep 0.05; done"


def status(cli, name):
    return json.loads(cli("get", name, "--json"))["status"]


@pytest.mark.slow
def test_submit_and_read_back(cli, folder):
    (folder / "train.py").write_text(
        "import sys\nfrom jupyter_trainer import this_job\nfor i in range(3): print(this_job.rank, i, *sys.argv[1:])"
    )
    cli("submit", "--name", "demo", "--nodes", "2", "-e", "WORD=$(id)", 'python train.py "$WORD"')
    assert cli("logs", "demo", "-f") == "0 0 $(id)\n0 1 $(id)\n0 2 $(id)\n"
    assert cli("logs", "-t", "1", "-i", "demo-worker-1") == "1 2 $(id)\n"
    assert sorted(cli("logs", "-i", "all").splitlines())[2:4] == ["[rank 0] 0 2 $(id)", "[rank 1] 1 0 $(id)"]
    facts = json.loads(cli("get", "--json"))
    assert (facts["name"], facts["status"], facts["reason"], facts["bytes_sent"]) == ("demo", "Complete", "", 0)
    assert [(each["name"], each["role"], each["status"]) for each in facts["instances"]] == [
        ("demo-worker-0", "worker", "Complete"),
        ("demo-worker-1", "worker", "Complete"),
    ]
    assert "demo-worker-1" in cli("get")
    assert cli("list").splitlines()[1].split()[:4] == ["demo", "Complete", "local", "2"]
    assert 'no instance "9"' in cli("logs", "-i", "9", code=2)


def test_submit_in_a_notebook_leaves_the_command_to_the_shell(kernel):
    kernel.run("word = 'mine'")
    kernel.run("""%train submit --as job -e A=$word "echo $A {x} $$ | cut -d' ' -f1,2; exit 3" """)
    assert kernel.value("[job.wait(), job.logs()]") == ["Failed", ["mine {x}"]]
    assert "exited with code 3" in kernel.refusal("%train attach")
    assert kernel.cell.stdout == "mine {x}\n"


@pytest.mark.slow
def test_taken_name_gets_a_suffix_and_means_the_latest(cli):
    for word in ("first", "second"):
        cli("submit", "--name", "run", "--", "echo", word)
    assert [job["name"] for job in json.loads(cli("list", "--json"))] == ["run", "run-2"]
    assert [cli("logs", name, "-f") for name in ("run", "run-2", "run-1")] == ["second\n", "second\n", "first\n"]


@pytest.mark.slow
def test_stop_delete_and_clean(cli, home):
    for name in ("stopped", "deleted", "running"):
        cli("submit", "--name", name, f"echo $$ > {name}; {WAIT}")
    eventually(lambda: status(cli, "stopped") == "Running")
    cli("stop", "stopped")
    cli("delete", "deleted")
    assert "Removed 0 jobs" in cli("clean")
    assert "Removed 1 job " in cli("clean", "--all")
    assert [path.name for path in (home / "jobs").iterdir()] == ["running"]
    assert status(cli, "running") == "Running"
    assert len(list((home / "runtimes").iterdir())) == 1


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["lsit"], 2, "Did you mean list?"),
        (["get"], 1, "There are no jobs yet"),
        (["delete", "../.."], 1, 'There is no job "../.."'),
        (["submit"], 2, "required: COMMAND"),
        (["config", "--nodes", "2"], 2, "jupyter_trainer.toml"),
        (["clean", "--older-than", "x"], 2, "--older-than needs a duration"),
    ],
)
def test_bad_command(cli, words, code, message):
    assert message in cli(*words, code=code)


@pytest.mark.slow
def test_damaged_job_does_not_hide_the_others_and_can_be_deleted(cli, home):
    for name in ("good", "bad"):
        cli("submit", "--name", name, "true")
        cli("attach", name)
    (home / "jobs/bad/job.json").write_text("{")
    assert [job["name"] for job in json.loads(cli("list", "--json"))] == ["good"]
    assert "is damaged" in cli("get", "bad", code=1)
    cli("delete", "bad")
    assert not (home / "jobs/bad").exists()


def test_doctor(cli, home, monkeypatch):
    assert all(row["ok"] for row in json.loads(cli("doctor", "-b", "local", "--json")))
    monkeypatch.setenv("JUPYTER_TRAINER_HOME", "/dev/null/home")
    assert "has a fault" in cli("doctor", "-b", "local", code=1)


def test_secret_reaches_the_job_and_no_file(kernel, home):
    kernel.run("import os; os.environ['TOKEN'] = 'hunter' + '2'")
    cell = kernel.run("%%train --name safe --secret-env TOKEN\nprint(len(os.environ['TOKEN']))")
    assert cell.stdout == "7\n"
    assert not [
        path for path in home.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes() and "jobs" in path.parts
    ]
    assert stat.S_IMODE((home / "jobs/safe").stat().st_mode) == 0o700


def test_dry_run_shows_what_would_travel_and_starts_nothing(kernel, folder, home):
    (folder / "steps.py").write_text("import inner")
    (folder / "inner.py").write_text("")
    for name in ("rows.csv", "unused.csv", ".env"):
        (folder / name).write_text("1,2")
    kernel.run(
        "import os, numpy as np; os.environ['TOKEN'] = 'hunter2'; X, other, path = np.ones(10**6), 1, 'rows.csv'"
    )
    text = kernel.run("%%train --dry-run --nodes 2 --secret-env TOKEN\nimport steps; X, path, '.env'").said()
    rows = [line.split() for line in text.splitlines()]
    assert ["X", "ndarray", "8.0", "MB"] in rows
    assert {"steps.py", "inner.py", "rows.csv"} <= {row[0] for row in rows if row}
    for absent in ("other", "unused.csv", ".env", "hunter2"):
        assert absent not in text
    assert [node["env"] for node in yaml.safe_load_all(text[text.index("---") :])] == [{"TOKEN": "********"}] * 2
    assert not home.exists()


def test_dry_run_finds_what_shell_lines_and_patterns_name(kernel, folder):
    for name, text in {"tool.py": "import inner", "inner.py": "", "shards/a": "", "other/b": ""}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    text = kernel.run("%%train --dry-run\n!python tool.py --in=shards/*\n'.*'").said()
    assert [name in text for name in ("tool.py", "inner.py", "shards/a", "other/b")] == [True, True, True, False]
