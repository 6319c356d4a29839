"""What the benchmark's workloads share: real kernels, a stopwatch, and a gauge of memory."""

import statistics
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tests.support.kernel import Kernel


class Bench:
    def __init__(self, folder, rounds):
        self.folder, self.rounds = folder, rounds
        self.rows = {}

    @contextmanager
    def kernel(self, *cells):
        """A new one that has run those cells, and has not loaded the extension."""
        kernel = Kernel(self.folder, first_cell="pass")
        try:
            for cell in cells:
                kernel.run(cell)
            yield kernel
        finally:
            kernel.close()

    def row(self, work, against, target=None, unit="s"):
        return self.rows.setdefault((work, against), Row(work, against, target, unit))

    def in_turn(self, row, ours, theirs, rounds=None):
        """Each gives one figure. Both have a run first that does not count, as the work is to be done again."""
        ours()
        theirs()
        for _ in range(rounds or self.rounds):
            row.theirs.append(theirs())
            row.ours.append(ours())


@dataclass
class Row:
    work: str
    against: str
    target: float | None
    unit: str
    ours: list = field(default_factory=list)
    theirs: list = field(default_factory=list)

    def __str__(self):
        ours, theirs = statistics.median(self.ours), statistics.median(self.theirs)
        verdict = (
            "" if self.target is None else f"{self.target:g}" + ("" if ours / theirs <= self.target else ", missed")
        )
        figures = [f"{float(f'{each:.3g}'):g} {self.unit}" for each in (ours, theirs)]
        return f"| {self.work} | {figures[0]} | {self.against} | {figures[1]} | {ours / theirs:.2f} | {verdict} |"


def seconds(action, *arguments):
    began = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - began


def cell_s(kernel, code, check="True"):
    """From sending the cell until the kernel is idle. `check` must hold of its results."""
    took = seconds(kernel.run, code)
    assert kernel.value(f"bool({check})"), f"{check} does not hold after {code}"
    return took


def peak_mb(action, processes):
    """The most that `processes()` have together while `action` runs, above what they have before."""

    def now():
        total = 0
        for process in processes():
            with suppress(psutil.Error, OSError, IndexError):
                total += int(Path(f"/proc/{process.pid}/smaps_rollup").read_text().partition("\nPss:")[2].split()[0])
        return total * 1024 / 1e6

    def watch():
        while not is_over.wait(0.01):
            samples.append(now())

    samples, is_over, watcher = [now()], threading.Event(), threading.Thread(target=watch)
    watcher.start()
    try:
        action()
    finally:
        is_over.set()
        watcher.join()
    return max(*samples, now()) - samples[0]
