"""`--scatter` and `--gather` give the plain cell's result, or say why they cannot."""

import random
import re

import pytest

from jupyter_trainer.jobs import home
from tests.support import tiers
from tests.support.backends import BOXES, REMOTE
from tests.support.kernel import eventually

CASES = tiers.read_cases("spread.toml")
PURE = [name for name, case in CASES.items() if "needs" not in case]
DESCRIBE = """
def describe(value):
    library = type(value).__module__.partition(".")[0]
    if library == "pandas":
        return type(value).__name__, value.to_csv(), str(value.dtypes), repr(value.index.dtype)
    if library == "polars":
        return type(value).__name__, repr(value), repr(value.to_numpy().tolist())
    if library in ("numpy", "torch"):
        return type(value).__name__, str(value.dtype), value.shape, hash(repr(value.tolist()))
    return repr(value)
"""
THREE = "%%train --nproc 3 "


def two_nodes(backend):
    return "--nodes 2" + "".join(f" --host {box}" for box in BOXES[:2] if backend == "ssh")


def compare(kernel, case, line, count, *, is_pulled=False):
    """Run a case plainly and then with that first line."""
    before, look = f"N = {count}\n{case['before']}", f"[describe(each) for each in ({case['look']},)]"
    kernel.run(DESCRIBE + before)
    kernel.run(case["cell"])
    plain = kernel.value(look)
    kernel.run(before)
    cell = kernel.run(f"{line} {case['options']}{' --background --as job' * is_pulled}\n{case['cell']}")
    if is_pulled:
        cell = kernel.run("job.wait(); job.pull()")
    assert not cell.warnings
    assert kernel.value(look) == plain, (line, count, case)
    assert is_pulled or kernel.value(f"bool({case.get('in_place', True)})"), (line, count, case)


def test_plain_python_agrees_on_three_processes(kernel):
    for name in PURE:
        compare(kernel, CASES[name], THREE, 7)


@pytest.mark.slow
@pytest.mark.parametrize("is_pulled", [False, True])
def test_plain_python_agrees_with_fewer_items_than_ranks_and_when_pulled(kernel, is_pulled):
    for name in PURE:
        compare(kernel, CASES[name], THREE, 7 if is_pulled else 2, is_pulled=is_pulled)


@pytest.mark.parametrize("name", [pytest.param(n, marks=tiers.marks_of(CASES[n])) for n in CASES if n not in PURE])
@pytest.mark.thorough
def test_libraries_agree_in_a_session(kernel, name):
    for count in (7, 2):
        compare(kernel, CASES[name], THREE + "--session s", count)


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.backends("local", "folders", "docker")
@pytest.mark.parametrize("name", [pytest.param(n, marks=tiers.marks_of(CASES[n])) for n in CASES if n not in PURE])
def test_libraries_agree_in_jobs_on_two_nodes(kernel, libraries, backend, name):
    if backend == "docker" and name in ("polars", "hugging_face_datasets"):
        pytest.skip("the tests' image lacks that library")
    # Where pandas finds Arrow, it keeps its texts in that.
    line = "%%train --nodes 2" + " --packages pyarrow" * (backend == "docker" and name == "pandas")
    compare(kernel, CASES[name], line, 7)
    compare(kernel, CASES[name], line, 7, is_pulled=True)


@pytest.mark.slow
@pytest.mark.backends("folders", *REMOTE)
@pytest.mark.ci_on("folders")
def test_two_nodes_agree_as_a_job_and_in_a_session(kernel, backend):
    line = f"%%train {two_nodes(backend)} --nproc 2"
    compare(kernel, CASES["objects_keep_their_classes_and_identity"], line, 7)
    for name, count in zip(PURE, (7, 3, 9, 7, 1, 7), strict=True):
        compare(kernel, CASES[name], f"{line} --session s", count)


STEPS = [
    ("--scatter rows", "for row in rows: row['n'] += step"),
    ("--scatter rows", "rows = [{'n': row['n'] * 2} for row in rows]"),
    ("--scatter rows", "rows[:] = [row for row in rows if row['n'] % 5]"),
    ("--scatter rows --gather log", "log += [row['n'] for row in rows]"),
    ("--scatter rows --gather log", "log = [(row['n'], step) for row in rows]; step += 1"),
    ("--scatter log --gather sizes", "sizes = {repr(entry): len(repr(entry)) for entry in log}"),
    ("--scatter rows --gather log", "log.extend(row['n'] + len(sizes) for row in rows)"),
    ("", "rows.append({'n': len(log) + step}); log.append(len(rows))"),
    ("", "for row in rows: row['n'] -= 1"),
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(1, 6))])
def test_random_notebook_agrees_wherever_its_cells_run(kernel, seed):
    choose = random.Random(seed)
    start = f"rows = [{{'n': n}} for n in range({choose.randrange(12)})]; log = []; sizes = {{}}; step = 1"
    steps, states = choose.choices(STEPS, k=25), []
    kernel.run(start)
    for _, code in steps:
        kernel.run(code)
        states.append(kernel.value("repr((rows, log, sizes, step))"))
    kernel.run(start)
    for (options, code), state in zip(steps, states, strict=True):
        in_session = f"{THREE}--session s {options}\n"
        kernel.run(choose.choice(["", f"{THREE}{options}\n", in_session, in_session, in_session]) + code)
        assert kernel.value("repr((rows, log, sizes, step))") == state, code


@pytest.mark.slow
def test_gathered_value_replaces_one_that_the_session_has(kernel):
    kernel.run("xs = [1, 2, 3]; out = []")
    kernel.run(THREE + "--session s\nout.append(len(xs))")
    cell = kernel.run(THREE + "--session s --scatter xs --gather out\nout = [-x for x in xs]")
    assert kernel.value("out") == [-1, -2, -3]
    assert cell.said().endswith("Brought back out.")


def test_later_cells_of_a_session_see_whole_values_in_every_rank(kernel):
    line = "%%train --nproc 2 --session s --keep-above 1k "
    kernel.run(line + "\nxs = list(range(2000))")
    assert "kept in session" in kernel.run("xs").result
    cell = kernel.run(line + "--scatter xs --gather out\nxs[0] = -1\nout = [len(xs)]\nown = xs[:1]\nout")
    assert cell.result == "[1000, 1000]"
    cell = kernel.run(line + "--gather seen,own\nseen = [(len(xs), xs.count(-1), out)]")
    assert kernel.value("[seen, own]") == [[[2000, 2, [1000, 1000]]] * 2, [-1, -1]]
    kernel.run(line + "\nholder = (i for i in xs)")
    assert "holder holds all of xs" in kernel.attempt(line + "--scatter xs --gather out\nout = list(holder)").error[1]


@pytest.mark.slow
def test_large_parts_are_changed_in_place_and_outlast_their_job(kernel):
    line = "%%train --nproc 2 --session s "
    kernel.run("import numpy as np; rows = np.arange(5_000_000.0); expected = rows.copy(); expected[::2_500_000] = -1")
    kernel.run(line + "--name cut --scatter rows --gather out\nrows[0] = -1\nout = rows * 2\nown = rows")
    assert kernel.value("[np.array_equal(rows, expected), np.array_equal(out, expected * 2)]") == [True, True]
    kernel.run("%train delete cut")
    kernel.run(line + "--gather totals\ntotals = [float(own.sum())]")
    assert kernel.value("totals[0] == float(expected[:2_500_000].sum())")


@tiers.needs("transformers", "thorough")
@pytest.mark.backends("local", "ssh")
@pytest.mark.timeout(600)
def test_pretrained_model_embeds_texts_as_the_plain_cell_does(kernel, backend):
    kernel.run("""
import torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").requires_grad_(False)
texts = [f"The cat has sat on {count} mats." for count in range(7)]
""")
    code = "vectors = torch.cat([model(**tokenizer(text, return_tensors='pt')).pooler_output for text in texts])"
    kernel.run(f"{code}\nplain = vectors\ndel vectors")
    kernel.run(f"%%train {two_nodes(backend)} --scatter texts --gather vectors\n{code}")
    kernel.run("torch.testing.assert_close(vectors, plain)")
    assert kernel.value("list(vectors.shape)") == [7, 384]


@pytest.mark.thorough
def test_new_kernel_gets_what_a_job_and_a_session_have_gathered(new_kernel):
    first = new_kernel()
    first.run("xs = list(range(5)); log = ['first']")
    for options in ("--name alone", "--name inside --session s"):
        first.run(f"{THREE}{options} --background --scatter xs --gather log\nlog += xs; xs[:] = [-x for x in xs]")
    first.run(
        "import jupyter_trainer; [jupyter_trainer.TrainerClient().get_job(n).wait() for n in ('alone', 'inside')]"
    )
    first.close()
    for name in ("alone", "inside"):
        (kernel := new_kernel()).run(f"%train attach {name}")
        assert kernel.value("[xs, log]") == [[0, -1, -2, -3, -4], ["first", 0, 1, 2, 3, 4]]


@pytest.mark.slow
@pytest.mark.backends("folders", "docker", "kubernetes", on_hosts=False)
@pytest.mark.ci_on("folders")
@pytest.mark.parametrize("options", ["--nodes 2 --session s", "--nodes 4"])
def test_other_nodes_get_only_their_own_parts(kernel, options):
    kernel.run("import os; blobs = [os.urandom(3_000_000) for _ in range(4)]")
    kernel.run(
        f"%%train {options} --scatter blobs --gather sizes\nimport pathlib\nblobs = [blob[::-1] for blob in blobs]\n"
        "data = pathlib.Path(os.environ['JUPYTER_TRAINER_FOLDER'], 'data')\n"
        "sizes = [round(sum(path.stat().st_size for path in data.iterdir()) / 3e6)]"
    )
    assert kernel.value("sizes[1:]") == ([2] if "session" in options else [1, 1, 1])
    assert kernel.value("list(map(len, blobs))") == [3_000_000] * 4


@tiers.needs("polars datasets", "thorough")
def test_part_takes_none_of_the_other_items_along(kernel):
    kernel.run("""
import datasets, numpy as np, pandas as pd, polars as pl, torch
from jupyter_trainer.capture.spread import cutting
from jupyter_trainer.runtime.variables.packing import Packer
columns = {"n": np.arange(40_000), "text": [f"a text of some length, {i}" for i in range(40_000)]}
table, tensor = np.ones((40_000, 4)), torch.ones(40_000, 4)
wholes = [table, np.asfortranarray(table), np.array(columns["text"], object)]
wholes += [tensor, torch.utils.data.TensorDataset(tensor)]
wholes += [pd.DataFrame(columns), pd.DataFrame(columns).set_index("text")]
wholes += [pl.DataFrame(columns), datasets.Dataset.from_dict(columns)]
shares = [Packer({}).measure(cutting.cut(whole, 4)[1]) / Packer({}).measure(whole) for whole in wholes]
""")
    assert [round(share * 4) for share in kernel.value("shares")] == [1] * 9


@pytest.mark.slow
@pytest.mark.backends("local", "folders", "kubernetes")
@pytest.mark.ci_on("local")
def test_trials_and_reruns_gather_from_their_own_ranks(kernel, backend):
    kernel.run("import os; xs = list(range(5)); log = ['first']")
    line = f"%%train {two_nodes(backend)} --scatter xs --gather log --env K=0 "
    cell = "\nlog += [x * k // int(os.environ['K']) for x in xs]; xs[:] = [-x for x in xs]"
    kernel.run(f"{line}--background --as sweep --sweep k=[2, 4]{cell}")
    kernel.attempt("sweep.wait()")
    kernel.run("sweep.rerun(env={'K': '2'}).wait()")
    assert kernel.value("[xs, log]") == [[0, 1, 2, 3, 4], ["first"]]
    for trial in (1, 0):
        kernel.run(f"sweep.jobs[{trial}].pull()")
        assert kernel.value("[xs, log]") == [[0, -1, -2, -3, -4], ["first", *(x * (trial + 1) for x in range(5))]]
    assert kernel.attempt(f"{line}--as job{cell}").error[0] == "ZeroDivisionError"
    kernel.run("again = job.rerun(env={'K': '1'}); again.wait(); again.pull()")
    assert kernel.value("[xs, log]") == [[0, 1, 2, 3, 4], ["first", 0, 1, 2, 3, 4, 0, -2, -4, -6, -8]]


def test_dry_run_lists_the_parts_and_starts_nothing(kernel):
    kernel.run("xs = [bytes([n]) * 1_000_000 for n in range(4)]; log = []")
    said = kernel.run("%%train --nproc 2 --dry-run --scatter xs --gather log\nlog += map(len, xs)").said()
    assert re.search(r"xs +list +4.0 MB\n", said)
    assert not home.folders()


def test_options_change_nothing_with_one_rank(kernel):
    kernel.run("xs = [1, 2]")
    cell = kernel.run("%%train --scatter xs --gather total\ntotal = sum(xs)")
    assert (kernel.value("total"), cell.warnings) == (3, "")


REFUSED_AHEAD = {
    "--scatter xz\nxs": "no such variable",
    "--scatter number\nnumber": 'cannot cut "number", which is an int',
    "--scatter xs\nfor x in alias: pass": "Name both in --scatter",
    "--scatter xs\nprint(config)": "uses config['items']",
    "--gather xs\nxs.append(config)": "uses config['items']",
    "--scatter xs\nlist(zip(xs, ys))": "Give --scatter xs,ys",
    "--scatter xs\n[ys[i] for i, x in enumerate(xs)]": "Give --scatter xs,ys",
    "--scatter xs\nfor i in range(0, len(xs), 2): ys[i : i + 2]": "Give --scatter xs,ys",
    "--scatter xs --gather out\nout = [(i, x) for i, x in enumerate(xs)]": "would count its part from 0",
    "--scatter xs\nfor i, x in enumerate(xs): open(f'{i}.txt', 'w')": "use zip(numbers, xs)",
    "--scatter xs,short\nlist(zip(xs, short))": "Give them the same length",
    "--scatter xs --gather number\nfor x in xs: number += x": "an int that every rank begins with",
    "--gather out --out other\nout = []": "Add it to --out",
    "--scatter locks\nlocks": "locks[0] is a threading.Lock",
}
REFUSED_AFTERWARDS = {
    "--gather out\nout = sum(xs)": "it is an int",
    "--gather out\nout = {x % 2: x for x in xs}": "several ranks have the key 0",
    "--gather out\nout = {}\nfor x in xs: out[x % 2] = out.get(x % 2, 0) + 1": "several ranks have the key",
    "--gather ys\nys.insert(0, xs[0])": "changed the items that it had before the cell",
    "--gather missing\npass": "no rank has such a variable",
    "--scatter boxes\nfor box in boxes: box.stats.count += 1": "].stats did not come back",
}
VALUES = """
import threading; from types import SimpleNamespace
xs = alias = [0, 1, 2, 3]; ys = list('abcd'); short = [1, 2]; number = 0; config = {'items': xs}
locks = [threading.Lock()]; stats = SimpleNamespace(count=0); boxes = [SimpleNamespace(stats=stats) for _ in xs]
"""


def test_what_cannot_be_right_is_refused_before_the_start(kernel):
    kernel.run(VALUES)
    for cell, reason in REFUSED_AHEAD.items():
        assert reason in kernel.refusal("%%train --nproc 2 " + cell)
    assert not home.folders()


@pytest.mark.slow
def test_what_cannot_be_joined_is_an_error_that_loses_nothing(kernel):
    kernel.run(VALUES + "out = 'earlier'")
    for cell, reason in REFUSED_AFTERWARDS.items():
        assert reason in kernel.refusal("%%train --nproc 2 " + ("--scatter xs " * ("--gather" in cell)) + cell)
    assert kernel.value("[out, ys, stats.count]") == ["earlier", list("abcd"), 0]
    assert kernel.value("_by_rank") == {"ys": {"0": [0, *"abcd"], "1": [2, *"abcd"]}}
    cell = kernel.run("%%train --nproc 2 --scatter xs\nout = [x * 2 for x in xs]; best = max(xs); other = 1")
    assert "Only rank 0's out, best came back" in cell.warnings


@pytest.mark.slow
@pytest.mark.backends("local", "folders")
@pytest.mark.ci_on("local")
@pytest.mark.parametrize("session", ["none", "s"])
def test_failure_or_interrupt_leaves_no_value_with_holes(kernel, session, tmp_path):
    line = f"%%train --nodes 2 --session {session} --scatter rows --gather out\n"
    kernel.run("rows = [{'n': n} for n in range(4)]; out = ['first']")
    loop = "import time\nfor row in rows:\n    if row['n'] % 2: {}\n    row['done'] = True; out.append(row['n'])"
    kernel.start(line + loop.format(f"open(f'{tmp_path}/at-{{row[\"n\"]}}', 'w'); time.sleep(60)"))
    eventually(lambda: len(list(tmp_path.glob("at-*"))) == 2)
    kernel.interrupt()
    assert kernel.finish().error[0] == "KeyboardInterrupt"
    assert kernel.value("['done' in row for row in rows]") == [True, False, True, False]
    assert kernel.value("[out, _by_rank]") == [["first"], {"out": {"0": ["first", 0], "1": ["first", 2]}}]
    assert kernel.attempt(line + "out = [1 / (row['n'] - 3) for row in rows]").error[0] == "ZeroDivisionError"
    assert kernel.attempt(line + "out = [1]\nif rows[0]['n']: __import__('os')._exit(3)").error[0] == "TrainerError"
    assert kernel.value("out") == ["first"]
