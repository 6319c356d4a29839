"""The workloads of SSH hosts and Slurm. Run as a script on a login node, it times jobs from there."""

import json
import os
import random
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

from bench import Bench, cell_s, seconds
from elsewhere import SIZE
from on_this_machine import ANSWERED, LOAD, SUBMITIT

from tests.support.backends import HOST_PYTHON, LOGIN, SSH_CONFIG, configure, host_of, ssh, where
from tests.support.hosts import folder_on


def _new_connection(*command, data=b""):
    options = ["-oControlPath=none", *(["-F", SSH_CONFIG] if SSH_CONFIG else [])]
    assert subprocess.check_output(["ssh", *options, host_of("ssh"), *command], input=data) == data


def ssh_host(bench):
    def there_and_back():
        kernel.run(f"import numpy as np; x = np.random.default_rng().random({SIZE // 8})")
        return cell_s(kernel, "%%train\ny = x + 1", "(y == x + 1).all()")

    configure(backend="ssh", **where("ssh"))
    with bench.kernel(LOAD) as kernel:
        bench.in_turn(
            bench.row("SSH, again", "`ssh HOST python3 -c pass`", 1.5),
            lambda: cell_s(kernel, "%%train\nanswer = 42", ANSWERED),
            lambda: seconds(_new_connection, "python3", "-c", "pass"),
        )
        bench.in_turn(
            bench.row("SSH with `--keep-warm`", "`ssh HOST python3 -c pass`", 0.15),
            lambda: cell_s(kernel, "%%train --keep-warm 1m\nanswer = 42", ANSWERED),
            lambda: seconds(_new_connection, "python3", "-c", "pass"),
            3 * bench.rounds,
        )
        bench.in_turn(
            bench.row("200 MB to an SSH host, and back", "`ssh HOST cat`", 1.25),
            there_and_back,
            lambda: seconds(lambda data: _new_connection("cat", data=data), os.urandom(SIZE)),
        )


def bare_host(bench):
    """The host has no index. The peer is given the wheels of the same versions, on the host's own disk."""
    host, names = host_of("ssh"), ("numpy", "pandas", "scikit-learn")
    cell = "import numpy, pandas, sklearn.linear_model; answer = 42"
    pins, wheels = [f"{name}=={version(name)}" for name in names], bench.folder.with_name("wheels")
    subprocess.check_call([sys.executable, "-m", "pip", "download", "--quiet", "--dest", wheels, *pins])

    def first_job():
        kernel.run("%train clean --all")
        return cell_s(kernel, f"%%train --env PIP_NO_INDEX=1 --env ROUND={random.random()}\n{cell}", ANSWERED)

    def with_pip():
        ssh(host, f"rm -rf {there}/env")
        installing = f"python3 -m venv env && env/bin/pip install --quiet --no-index --find-links . {' '.join(pins)}"
        return seconds(ssh, host, f"cd {there} && {installing}")

    configure(backend="ssh", **where("ssh"))
    with bench.kernel(LOAD) as kernel, folder_on(host) as there:
        subprocess.check_call(
            ["scp", "-q", *(["-F", SSH_CONFIG] if SSH_CONFIG else []), *wheels.iterdir(), f"{host}:{there}"]
        )
        row = bench.row(
            "A first job with NumPy, pandas and scikit-learn on a bare host", "`venv` and `pip install`", 0.5
        )
        bench.in_turn(row, first_job, with_pip)
        bench.in_turn(
            bench.row("The same, again", "with a ready `--python`", 1.2),
            lambda: cell_s(kernel, f"%%train --env PIP_NO_INDEX=1\n{cell}", ANSWERED),
            lambda: cell_s(kernel, f"%%train --python {there}/env/bin/python\n{cell}", ANSWERED),
        )
        kernel.run("%train clean --all")


def slurm(bench):
    row, script = bench.row("Slurm, cold, from the login node", "submitit", 1), Path(__file__).resolve()
    with folder_on(LOGIN) as there:
        command = f"PYTHONPATH={script.parents[2]} {HOST_PYTHON} {script} {bench.rounds}"
        printed = ssh(LOGIN, f"cd {there}; export HOME=$PWD/home; mkdir home; {command}")
    row.ours, row.theirs = json.loads(printed.splitlines()[-1])


def _at_any_moment(kernel, cell):
    """Slurm starts jobs once a second. Taken in strict turn, one side would always just miss that."""
    time.sleep(1 + random.random())
    return cell_s(kernel, cell, ANSWERED)


def _from_the_login_node(bench):
    row = bench.row("", "")
    with bench.kernel(LOAD) as kernel, bench.kernel(SUBMITIT.replace("LocalExecutor", "AutoExecutor")) as peer:
        bench.in_turn(
            row,
            lambda: _at_any_moment(kernel, "%%train -b slurm\nanswer = 42"),
            lambda: _at_any_moment(peer, "answer = submit(lambda: 42)"),
            bench.rounds * 6,
        )
        kernel.run("%train clean --all")
    print(json.dumps([row.ours, row.theirs]))


if __name__ == "__main__":
    _from_the_login_node(Bench(Path.cwd(), int(sys.argv[1])))
