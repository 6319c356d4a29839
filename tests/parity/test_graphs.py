"""Seeded property test: random changes to random object graphs end the same in a job as in a plain cell."""

from pathlib import Path

import pytest

from tests.support import devices

GRAPHS = (Path(__file__).parents[1] / "support/graphs.py").read_text()
CELL = "made = [shake(seed + 0.5, roots, 15) for seed, roots in enumerate(graphs, first)]"


def outcome(kernel, first, cell, observed):
    kernel.run(f"first = {first}; graphs, aliases = zip(*map(grow, range(first, first + 40)))")
    before = kernel.value("[describe(roots) for roots in graphs]")
    for code in cell:
        assert not kernel.run(code).warnings
    assert kernel.value("[describe(roots) for roots in graphs]") != before
    return kernel.value(f"[describe(parts) for parts in zip({observed})]")


@pytest.mark.parametrize("first", [0, 40, *(pytest.param(first, marks=pytest.mark.slow) for first in (80, 120, 160))])
def test_waiting_cell_changes_the_graph_in_place(kernel, first):
    kernel.run(GRAPHS)
    plain = outcome(kernel, first, [CELL], "graphs, aliases, made")
    assert outcome(kernel, first, ["%%train\n" + CELL], "graphs, aliases, made") == plain


@pytest.mark.parametrize("device", [pytest.param("lazy", marks=pytest.mark.thorough), "cuda", devices.REAL])
@pytest.mark.thorough
def test_graph_of_a_devices_tensors_is_changed_in_place_and_pulled(new_kernel, device):
    kernel = new_kernel(**devices.environment(device))
    kernel.run(f"{GRAPHS}\nimport torch; DEVICE = {devices.torch_name(device)!r}")
    for first in (3000, 3040):
        plain = outcome(kernel, first, [CELL, CELL], "graphs, aliases, made")
        assert f"type='{devices.torch_name(device)}'" in str(plain)
        assert outcome(kernel, first, ["%%train\n" + CELL] * 2, "graphs, aliases, made") == plain
    plain = outcome(kernel, 4000, [CELL], "graphs, made")
    assert (
        outcome(kernel, 4000, ["%%train --background --as job\n" + CELL, "job.wait(); job.pull()"], "graphs, made")
        == plain
    )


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


TABLE = """
rows = [{"id": n, "tags": [n, "a"], "seen": {n}, "pair": (n, [])} for n in range(2000)]
aliases = [rows[n] for n in (7, 700, 1400)]
grown = __import__("numpy").zeros(2)
rows[1900]["grown"] = grown
"""
EDITS = (
    "rows[700]['id'] = -1",
    "rows[900]['tags'].append(rows[901]['tags'].pop())",
    "rows[1100]['pair'] = rows[1100].pop('pair'); rows[1100]['id'] = rows[1100].pop('id')",
    "rows[1400]['seen'] ^= {1400, 3}; rows[1500]['pair'][1].append(rows[7])",
    "rows[300]['other'] = rows[300].pop('pair')",
    "grown.resize(3, refcheck=False)",
)


@pytest.mark.parametrize("options", ["", "--session s"])
@pytest.mark.slow
def test_one_change_among_thousands_of_containers_is_found(kernel, options):
    described = "repr([rows, aliases, rows[1500]['pair'][1][0] is aliases[0], rows[1900]['grown'] is grown])"
    outcomes = []
    for line in ("", f"%%train {options}\n"):
        kernel.run(TABLE)
        for number, edit in enumerate(EDITS):
            kernel.run(f"rows[{number} * 333]['tags'].append('by the notebook')")
            kernel.run(f"{line}{edit}\nrows[0]['tags'].append(len(repr(rows)))")
        outcomes.append(kernel.value(described))
    assert outcomes[0] == outcomes[1]
