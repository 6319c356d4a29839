"""How time and memory grow when a workload has ten times the size."""

from contextlib import suppress

import psutil
from bench import cell_s, peak_mb
from on_this_machine import LOAD, everyone

from jupyter_trainer.backends.remote import IN_CONTAINER

ARRAY = "x = y = None; import numpy as np; x = np.random.default_rng().random({})"


def _with_warm_instances(kernel):
    """The kernel's processes, and those of the containers and pods that it has on this machine."""
    hosts = [each for each in psutil.process_iter(["cmdline"]) if IN_CONTAINER.boot in str(each.info["cmdline"])]

    def processes():
        found = set(everyone(kernel)())
        for host in hosts:
            with suppress(psutil.NoSuchProcess):  # It was an earlier job's, and has ended.
                found |= {host, *host.children(recursive=True)}
        return found

    return processes


def tenfold(bench, kernel, work, make, size, cell, check, *, load=LOAD, imports=None, rounds=None):
    """Each run has an input that no job has had, and warm workers that have its `imports`."""
    time, memory = bench.row(f"Ten times the {work}", "those", 10), bench.row("Peak memory for that", work, 10, "MB")
    sizes = ((size, "theirs"), (10 * size, "ours"))
    warm_up = f"%%train\nimport {imports}" if imports else "%%train\npass"
    for count, side in sizes * (rounds or bench.rounds):
        kernel.run(f"%train clean --all\n{make.format(count)}")
        kernel.run(warm_up)
        getattr(time, side).append(cell_s(kernel, cell, check))
    for count, side in sizes * min(bench.rounds, 2):
        with bench.kernel(load, "%train clean --all", make.format(count), warm_up) as fresh:
            getattr(memory, side).append(peak_mb(lambda: fresh.run(cell), _with_warm_instances(fresh)))
