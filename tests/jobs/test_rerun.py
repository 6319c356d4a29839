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
    kernel.run(f"%%train --name first --env K=9\n{cell}")
    done = subprocess.run([sys.executable, "-c", RERUN], cwd="/", capture_output=True, text=True, check=False)
    assert done.stdout.splitlines()[-1:] == ["first-2"], done
    kernel.run("del word\n%train attach first-2")
    assert kernel.value("[data, word]") == [[1, 2, 3], "old"]
    first, second = ({path.name for path in (home / "jobs" / name).glob("data/*")} for name in ("first", "first-2"))
    assert first.isdisjoint(second)
