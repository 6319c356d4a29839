"""A kernel that is killed between any two of its steps leaves a true status, and nothing in the way of the next."""

import itertools
import subprocess
import sys

import pytest

from jupyter_trainer import cleaning
from jupyter_trainer.client import warm
from jupyter_trainer.client.registry import stored_jobs
from jupyter_trainer.jobs import sessions
from jupyter_trainer.sessions import upkeep
from tests.support import dying_shell, plugins
from tests.support.kernel import eventually

THOROUGH = pytest.mark.thorough


def end_all():
    for job in stored_jobs():
        job.delete()
    for session in sessions.all_sessions():
        upkeep.remove(session)
    warm.end_idle()


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.backends("local", "folders")
@pytest.mark.ci_on("local")
@pytest.mark.parametrize(
    "options", ["--keep-warm 1m", *(pytest.param(each, marks=THOROUGH) for each in ("--keep-warm 0", "--session s"))]
)
def test_kill_before_each_step(backend, options, tmp_path):
    command = [sys.executable, dying_shell.__file__, f"%%train {options}\nback = data[::-1]"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as shells:

        def run(fatal_step):
            print(fatal_step, file=shells.stdin, flush=True)
            return shells.stdout.readline().strip()

        assert run(0) == "done"
        for number in itertools.count(1):
            end_all()
            if (step := run(number)) == "done":
                break
            print(number, step)
            for job in stored_jobs():
                if job.wait(20) == "Complete":
                    assert job.result()["back"][0] == 999, step
                else:
                    assert "The process that was starting it ended first" in job.state().reason, step
            assert run(0) == "done", step
    assert number > 20
    end_all()
    cleaning.clean(0)
    eventually(lambda: not plugins.processes_under(tmp_path), 10)
    places = ("home/jobs", "home/pools", "home/sessions", "scratch")
    assert not [path for place in places for path in (tmp_path / place).glob("*/")]
