"""`rerun` and `wait`."""

import subprocess
import sys

import pytest

RERUN = "from jupyter_trainer import TrainerClient\nprint(TrainerClient().get_job('first').rerun(env={'K': '3'}).name)"


@pytest.mark.backends("local", "folders", "docker")
def test_process_without_a_kernel_runs_the_stored_inputs_again(kernel, folder, home, backend):
    (folder / "word.txt").write_text("old")
    kernel.run("import os; data = [1, 2]")
    cell = "data.append(int(os.environ['K'])); word = open('word.txt').read(); noise = os.urandom(200_000)"
    cell += "\nopen('out.txt', 'w').write(os.environ['K'])"
    kernel.run(f"%%train --name first --env K=9\n{cell}")
    done = subprocess.run([sys.executable, "-c", RERUN], cwd="/", capture_output=True, text=True, check=False)
    assert done.stdout.splitlines()[-1:] == ["first-2"], done
    kernel.run("del word\n%train attach first-2")
    assert kernel.value("[data, word]") == [[1, 2, 3], "old"]
    assert (folder / "out.txt").read_text() == "3"
    first, second = ({path.name for path in (home / "jobs" / name).glob("data/*")} for name in ("first", "first-2"))
    assert first.isdisjoint(second)


def test_commands_run_a_failed_job_again_and_wait_for_several(kernel, cli):
    cli("submit", "--name", "check", 'test "$READY" = yes')
    assert "Job check failed" in cli("wait", "check", code=1)
    assert "Job check-2 is submitted" in cli("rerun", "check", "--env", "READY=yes")
    kernel.run("%train rerun check --name other --as job")
    assert cli("wait", "check-2", "other") == "Job check-2 is Complete.\nJob other is Complete.\n"
    assert kernel.value("job.name") == "other"


def test_rerun_refuses_what_would_not_be_the_same_work(kernel):
    kernel.run("import os; os.environ['SET_HERE'] = '1'")
    kernel.run("%%train --name first --as job\nx = 1")
    assert "were packed for the local backend" in kernel.refusal("%train rerun first --backend docker")
    assert "packed for its own nodes and processes" in kernel.refusal("job.rerun(nproc=2)")
    assert "cannot be given --include" in kernel.refusal("job.rerun(include='.')")
    assert "Did you mean gpus?" in kernel.refusal("job.rerun(gpu=1)")
    assert "had set the environment variable SET_HERE" in kernel.refusal("del os.environ['SET_HERE']; job.rerun()")
    assert [job["name"] for job in kernel.command("list")] == ["first"]


@pytest.mark.backends("local", "folders", "slurm")
@pytest.mark.plain_on("local")
@pytest.mark.ci_on("local")
def test_rerun_has_the_code_that_its_job_had(kernel, folder):
    (folder / "tools").mkdir()
    (folder / "tools/__init__.py").touch()
    (folder / "tools/words.py").write_text("def word(): return 'früh'", encoding="utf-8")
    kernel.run("import tools.words")
    kernel.run("%%train --name first --as job\nsaid = [tools.words.word(), hasattr(tools, 'added')]")
    (folder / "tools/__init__.py").write_text("added = 1")
    (folder / "tools/words.py").write_text("def word(): return 'late'")
    for _ in range(2):
        kernel.run("del said; job = job.rerun(); job.wait(); job.pull()")
        assert kernel.value("said") == ["früh", False]


@pytest.mark.slow
def test_rerun_refuses_a_changed_module_that_it_cannot_replace(kernel, folder):
    (module := folder / "late.py").write_text("word = 'old'")
    kernel.run("%%train --name first --as job\nfrom late import word")
    module.write_text("word = 'newer'")
    assert "Module late has changed since job first" in kernel.refusal("job.rerun()")
    module.unlink()
    assert "Module late has been removed" in kernel.refusal("job.rerun()")
    module.write_text("word = 'old'")
    kernel.run("del word; again = job.rerun(); again.wait(); again.pull()")
    assert kernel.value("[word, again.name]") == ["old", "first-2"]
    kernel.run("import late, subprocess, sys")
    kernel.run("%%train --as job\nlate.word; subprocess.run([sys.executable, '-c', 'import late'])")
    module.write_text("word = 'newer'")
    assert "Module late has changed" in kernel.refusal("job.rerun()")


@pytest.mark.slow
def test_waiting_trial_has_the_code_that_its_sweep_was_sent_with(kernel, folder):
    (module := folder / "words.py").write_text("def word(): return 'old'")
    kernel.run("import os, time, words")
    cell = "while not os.path.exists('go'): time.sleep(0.01)\nsaid = words.word() * n"
    kernel.run(f"%%train --background --as sweep --sweep n=[1, 2] --max-parallel 1\n{cell}")
    module.write_text("def word(): return 'newer'")
    (folder / "go").touch()
    kernel.run("sweep.wait()")
    assert kernel.value("[row['said'] for row in sweep.table()]") == ["old", "oldold"]
