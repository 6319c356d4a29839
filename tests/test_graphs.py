"""Seeded property test: random changes to random object graphs end the same in a job as in a plain cell."""

from pathlib import Path

import pytest

GRAPHS = Path(__file__).with_name("graphs.py").read_text()
CELL = "made = [shake(seed + 0.5, roots, 15) for seed, roots in enumerate(graphs, first)]"


def outcome(kernel, first, cell, observed):
    kernel.run(f"first = {first}; graphs, aliases = zip(*map(grow, range(first, first + 40)))")
    before = kernel.value("[describe(roots) for roots in graphs]")
    for code in cell:
        assert not kernel.run(code).warnings
    assert kernel.value("[describe(roots) for roots in graphs]") != before
    return kernel.value(f"[describe(parts) for parts in zip({observed})]")


@pytest.mark.parametrize("first", range(0, 200, 40))
def test_waiting_cell_changes_the_graph_in_place(kernel, first):
    kernel.run(GRAPHS)
    plain = outcome(kernel, first, [CELL], "graphs, aliases, made")
    assert outcome(kernel, first, ["%%train\n" + CELL], "graphs, aliases, made") == plain


@pytest.mark.parametrize("first", [1000, 2000])
def test_pull_gives_a_complete_copy_and_leaves_the_old_graph_alone(kernel, first):
    kernel.run(GRAPHS)
    plain = outcome(kernel, first, [CELL], "graphs, made")
    steps = [
        "old = graphs; described = [describe(roots) for roots in old]",
        "%%train --background --as job\n" + CELL,
        "del made; job.wait(); job.pull()",
    ]
    assert outcome(kernel, first, steps, "graphs, made") == plain
    assert kernel.value("described == [describe(roots) for roots in old]")
