"""Work and memory grow no faster than what the user asks for. These tests count them, and time nothing."""

import json
import time

import pytest

from jupyter_trainer.client import comparison
from jupyter_trainer.client.job import Job
from jupyter_trainer.jobs import home as jobs
from jupyter_trainer.runtime.folder.members import Archive
from jupyter_trainer.runtime.variables import inputs
from jupyter_trainer.runtime.variables.packing import Packer

IN_SESSION = "%%train --session s\n"
METERS = """
import gc, sys, tracemalloc
OURS = ("capture", "variables", "libraries", "session")
def count_lines():
    def trace(frame, event, argument):
        count_lines.count += 1
        return trace if set(OURS) & set(frame.f_globals["__name__"].split(".")) else None
    count_lines.count = 0
    sys.settrace(lambda frame, *rest: trace(frame, *rest) if "jupyter_trainer" in frame.f_code.co_filename else None)
def lines():
    sys.settrace(None)
    return count_lines.count
def held_bytes():
    gc.collect()
    traces = tracemalloc.take_snapshot().statistics("filename")
    return sum(each.size for each in traces if any(word in str(each.traceback) for word in (*OURS, "/ast.py")))
"""


@pytest.fixture
def metered(new_kernel, folder):
    (folder / "meters.py").write_text(METERS)
    return new_kernel()


def on_both_sides(kernel, call):
    code = f"print(__import__('meters').{call})"
    return [json.loads(kernel.run(start + code).stdout.replace("None", "0")) for start in (IN_SESSION, "")]


def test_names_are_not_compared_each_with_each():
    class Name(str):
        comparisons, __hash__ = 0, str.__hash__

        def __eq__(self, other):
            Name.comparisons += 1
            return str.__eq__(self, other)

    names = [Name(f"v{number}") for number in range(1000)]
    sent, _ = inputs.pack(Packer({name: [] for name in names}), inputs.Needs(certain=list(names)))
    assert (len(sent), Name.comparisons < 10_000) == (1000, True)


@pytest.mark.slow
def test_fetching_ten_times_the_values_runs_ten_times_the_lines(metered):
    counts = []
    for count in (100, 1000):
        metered.run(f"%%train --session s --keep-above 1\nglobals().update({{f'v{{n}}': [n] for n in range({count})}})")
        on_both_sides(metered, "count_lines()")
        metered.run("%train fetch")
        counts.append(on_both_sides(metered, "lines()"))
        assert metered.value(f"v{count - 1}") == [count - 1]
    assert [many < 11 * few for few, many in zip(*counts, strict=True)] == [True, True], counts


@pytest.mark.thorough
def test_cells_leave_little_memory_behind_on_either_side(metered):
    on_both_sides(metered, "tracemalloc.start()")
    sizes = []
    for first in (0, 40):
        for number in range(first, first + 40):
            metered.run(f"{IN_SESSION}answer = {number} + len(str(3))")
        sizes.append(on_both_sides(metered, "held_bytes()"))
    assert [(after - before) / 40 < 3000 for before, after in zip(*sizes, strict=True)] == [True, True], sizes


@pytest.mark.slow
@pytest.mark.backends("docker")
def test_remote_session_is_sent_only_the_files_that_have_changed(new_kernel, folder):
    def sent_by_next_cell(*expected):
        time.sleep(0.1)  # A file that has only just been written is sent once more.
        code = "print(*(open(f'data/{name}').read() for name in sorted(__import__('os').listdir('data'))))"
        assert kernel.run(IN_SESSION + code).stdout.split() == list(expected)
        sent = Archive((job := jobs.find(None)).sent_files, job.packs)
        return sorted(name for name, member in sent.members.items() if not member.is_folder)

    (folder / "data").mkdir()
    for name in "abc":
        (folder / "data" / name).write_text(name)
    kernel = new_kernel()
    assert len(sent_by_next_cell("a", "b", "c")) == 3
    assert sent_by_next_cell("a", "b", "c") == []

    kernel.run("import os; old = os.stat('data/a'); open('data/a', 'w').write('A')")
    kernel.run("os.utime('data/a', ns=(old.st_atime_ns, old.st_mtime_ns))")
    assert sent_by_next_cell("A", "b", "c") == ["data/a"]

    kernel.run("import mmap; file = open('data/c', 'r+b'); mapped = mmap.mmap(file.fileno(), 0)")
    for letter in "xy":
        kernel.run(f"mapped[:] = b'{letter}'")
        assert sent_by_next_cell("A", "b", letter) == ["data/c"]

    assert not kernel.run(f"{IN_SESSION}open('data/b', 'a').write('!');").warnings
    assert sent_by_next_cell("A", "b!", "y") == ["data/b", "data/c"]

    kernel.run("os.rename('data', 'aside')")
    kernel.run(f"{IN_SESSION}pass")
    kernel.run("os.rename('aside', 'data')")
    assert len(sent_by_next_cell("A", "b!", "y")) == 3


@pytest.mark.slow
def test_compare_reads_a_long_journal_once(kernel, monkeypatch):
    kernel.run(
        "%%train\nfrom jupyter_trainer import this_job\n"
        "for step in range(15_000): this_job.report(step, loss=99 if step == 777 else step % 7)"
    )
    folder = jobs.find(None)
    first = comparison.Run(Job(folder))
    assert first.metrics() == {"loss": 14_999 % 7}
    with folder.journal.open("a") as journal:
        print(json.dumps({"kind": "metrics", "rank": 0, "step": 15_000, "values": {"loss": -1}}), file=journal)
    added, add = [], comparison.Curve.add
    monkeypatch.setattr(comparison.Curve, "add", lambda curve, x, y: (added.append(x), add(curve, x, y)))
    second = comparison.Run(Job(folder))
    assert (second.metrics(), added) == ({"loss": -1}, [15_000])
    first.metrics()
    assert second.curves() == first.curves()
    assert (777, 99) in second.curves()["loss"]
