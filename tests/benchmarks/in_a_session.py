"""The workloads of sessions."""

import psutil
from bench import cell_s
from on_this_machine import ANSWERED, IPYPARALLEL, LOAD

from jupyter_trainer.jobs import home
from tests.support.backends import configure, where

TRIVIAL = "%%train --session s\nanswer = 42"
KEEP = "%%train --session s\nbig = __import__('numpy').ones(250_000_000)"
ROUNDS = 4
"""These cells are so short that they are timed that many times as often."""


def session(bench):
    with bench.kernel(LOAD, TRIVIAL) as kernel, bench.kernel(IPYPARALLEL, "client[:].activate()") as peer:
        process = psutil.Process(kernel.manager.provisioner.pid)

        def compare(work):
            row = bench.row(work, "ipyparallel's `%%px`", 1.5)
            ours, theirs = lambda: cell_s(kernel, TRIVIAL, ANSWERED), lambda: cell_s(peer, "%%px\nanswer = 42")
            bench.in_turn(row, ours, theirs, bench.rounds * ROUNDS)
            job = home.find(None)
            return process.memory_info().rss / 1e6, (job.inputs.stat().st_size + job.results.stat().st_size) / 1e3

        before = compare("A trivial cell in a session")
        kernel.run(KEEP)
        after = compare("The same, with 2 GB kept")
        for work, unit, index in (("The kernel's memory then", "MB", 0), ("What that cell sends and gets", "kB", 1)):
            row = bench.row(work, "with nothing kept", 1.1, unit)
            row.ours, row.theirs = [after[index]], [before[index]]
        peer.run("client.cluster.stop_cluster_sync()")


def _beside_px(bench, work, cell, target):
    with bench.kernel(LOAD, cell) as kernel, bench.kernel(IPYPARALLEL, "client[:].activate()") as peer:
        bench.in_turn(
            bench.row(work, "ipyparallel's `%%px`", target),
            lambda: cell_s(kernel, cell, ANSWERED),
            lambda: cell_s(peer, "%%px\nanswer = 42"),
            bench.rounds * ROUNDS,
        )
        peer.run("client.cluster.stop_cluster_sync()")


def new_process(bench):
    _beside_px(bench, "A trivial local job, again", "%%train\nanswer = 42", 2.5)


def ssh_session(bench):
    configure(backend="ssh", **where("ssh"))
    _beside_px(bench, "A trivial cell in a session over SSH", TRIVIAL, 2)


def cluster_session(bench):
    configure(backend="kubernetes")
    _beside_px(bench, "A trivial cell in a session in a pod", TRIVIAL, 2)


ARRAYS = "import numpy as np\ngenerator = np.random.default_rng()"
NEW_ROWS = "rows = generator.random((250_000, 100)); out = None"
"""200 MB that differ in each round, so that no store has them."""


def scatter(bench):
    ours = "%%train --session s --nproc 4 --scatter rows --gather out\nout = rows * 2"
    theirs = (
        "view.scatter('rows', rows, block=True); view.execute('out = rows * 2', block=True)\n"
        "out = view.gather('out', block=True)"
    )
    engines = IPYPARALLEL.replace("n=1", "n=4")

    def timed(kernel, cell):
        kernel.run(NEW_ROWS)
        return cell_s(kernel, cell, "np.array_equal(out, rows * 2)")

    with bench.kernel(LOAD, ARRAYS) as kernel, bench.kernel(engines, ARRAYS, "view = client[:]") as peer:
        row = bench.row("Scattering and gathering 200 MB over four ranks in a session", "ipyparallel", 0.5)
        bench.in_turn(row, lambda: timed(kernel, ours), lambda: timed(peer, theirs))
        peer.run("client.cluster.stop_cluster_sync()")
