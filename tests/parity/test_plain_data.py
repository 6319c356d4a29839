"""Large lists and dicts of built-in data travel in bundles, and behave as small ones do."""

import io
import pickle
import random
import tracemalloc

import pytest

from jupyter_trainer.runtime.variables import plain_data
from jupyter_trainer.runtime.variables.ledger import Ledger
from jupyter_trainer.runtime.variables.packing import Packer, UnsendableError
from jupyter_trainer.runtime.variables.reducers import Pickler
from jupyter_trainer.runtime.variables.store import Store
from jupyter_trainer.runtime.variables.unpacking import Unpacker

ROWS = """
class Holder:
    def __init__(self, **parts): vars(self).update(parts)
    def __repr__(self): return repr(vars(self))
rows = [{"id": n, "tags": [n, "a"], "pair": (n, ()), "text": "long " * 300 + str(n)} for n in range(1200)]
"""
CASES = {
    "an item before its list": (
        "best = rows[3]",
        "best['id'] = -1; same = best is rows[3]",
        "same, rows[3] is best, best['id']",
    ),
    "an item after its list": ("best = rows[3]", "same = rows[3] is best; rows[3]['id'] = -1", "same, best['id']"),
    "both in one object": (
        "one, other = Holder(best=rows[3], rows=rows), Holder(rows=[[n] for n in range(1200)])\n"
        "other.last = other.rows[-1]",
        "same = one.best is one.rows[3], other.last is other.rows[-1]; one.best['id'] = -1; other.last.append(0)",
        "same, rows[3]['id'], other.rows[-1]",
    ),
    "two lists of the same items": (
        "backwards = rows[::-1]",
        "rows[0]['id'] = -1; backwards[0]['tags'].clear(); same = rows[0] is backwards[-1]",
        "same, backwards[-1]['id'], rows[-1]['tags']",
    ),
    "cycles and repeats": (
        "rows[5]['all'] = rows; rows[6] = rows[7]; both = (rows, []); rows[8]['both'] = both",
        "both[0][6]['id'] = -1; same = rows[5]['all'] is rows, rows[8]['both'] is both",
        "same, rows[7]['id'], rows[5]['all'] is rows",
    ),
    "an object deep inside": (
        "rows[1100]['tags'].append(held := Holder(n=0))",
        "rows[1100]['tags'][2].n += 1; rows[2]['id'] = -1",
        "held, rows[2]['id']",
    ),
    "an object as a key": (
        "table = dict.fromkeys(range(1200)) | {(key := Holder(n=0)): 1}",
        "list(table)[-1].n += 1",
        "key, table[key]",
    ),
    "the namespace inside": ("rows[9]['space'] = globals()", "same = rows[9]['space'] is globals()", "same"),
    "nested deeply": (
        "inner = deep = []\nfor _ in range(80): inner.append(inner := [])\nrows.append(deep)",
        "at = rows[-1]\nwhile at: at = at[0]\nat.append(1)",
        "inner, at is inner",
    ),
    "a result that holds inputs": (
        "",
        "picked = [(n, row) for n, row in enumerate(rows)]; first = picked[0]",
        "picked[4][1] is rows[4], first is picked[0]",
    ),
    "every item changed": (
        "seen = [{n} for n in range(1200)]; held = rows[50]['held'] = Holder(n=0); tags = rows[4]['tags']",
        "for row, each in zip(rows, seen): row['id'] += 1; row['tags'].append(row.pop('pair')); each.add(0)\n"
        "held.n = 1",
        "hash(repr(rows)), seen[5], tags, held",
    ),
    "a copy that pickling makes": (
        "class Copying(Holder):\n    def __getstate__(self): return {'rows': [dict(row) for row in self.rows]}\n"
        "copying = Copying(rows=[{'id': n} for n in range(1200)])",
        "copying.rows[3]['id'] = -1",
        "copying.rows[2:5]",
    ),
    "an item that a result is": (
        "",
        "for row in rows: pass\ntags = [rows[3]['tags']]; taken = rows[9].pop('tags')",
        "row is rows[-1], tags[0] is rows[3]['tags'], taken, list(rows[9])",
    ),
    "many lists, and an item of each": (
        "tables = [[[n] for n in range(1000 + size)] for size in (5, 1, 7, 0, 3, 9)]; ends = [t[-1] for t in tables]",
        "firsts = [table[0] for table in tables]\nfor end in ends: end.append(0)",
        "[(first is table[0], table[-1]) for first, table in zip(firsts, tables)]",
    ),
    "an item in the state of an object": (
        "class Stateful(Holder):\n    def __getstate__(self): return dict(vars(self))\n"
        "one, other = Stateful(row=rows[1]), Stateful(row=rows[2]); rows[3] = dict(rows[2])",
        "len(rows); one.row['id'] = -1; other.row = rows[3]",
        "one.row is rows[1], rows[1]['id'], other.row is rows[3]",
    ),
    "a key that only equals a text": (
        "class Name(str): pass\nrecords = [{'id': n} for n in range(1200)]; records[700] = {(name := Name('id')): 0}",
        "[*records[700]][0].seen = True",
        "vars(name), [*records[700]][0] is name",
    ),
    "keys that differ from one run of records to the next": (
        "records = [{key: 0} for key in ('id', 'id', 'no', 1, 1.0, True) for _ in range(500)]",
        "for at in (700, 1200): records[at]['id'] = records[at].pop(*records[at])\n"
        "records[800]['no'] = records[800].pop('id'); records[2200].clear(); records[2200][1] = 0",
        "[(at, each) for at, each in enumerate(records) if repr(each) != repr(records[at - 1])]",
    ),
    "the attributes of objects": (
        "holders = [Holder(n=n) for n in range(1200)]; records = list(map(vars, holders))",
        "records[3]['n'] = -1; holders[4].n = -2; seen = holders[3].n, records[4]['n']",
        "seen, holders[3:5], records[3:5]",
    ),
}


@pytest.mark.parametrize("options", ["", pytest.param("--session s", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_they_behave_as_in_a_plain_cell(kernel, name, options):
    before, cell, after = CASES[name]
    outcomes = []
    for line in ("", f"%%train {options}\n"):
        kernel.run(ROWS + before)
        assert not kernel.run(line + cell).warnings
        outcomes.append(kernel.value(f"repr(({after}))"))
    assert outcomes[0] == outcomes[1]


def test_an_inner_tuple_is_replaced_with_the_array_that_it_holds(kernel):
    kernel.run("import numpy; array = numpy.zeros(1); rows = [[(n,)] for n in range(1200)]; rows[5][0] = (array,)")
    kernel.run("%%train\narray.resize(3, refcheck=False); size = len(rows)")
    assert kernel.value("[rows[5][0][0] is array, len(array)]") == [True, 3]


@pytest.mark.slow
def test_an_item_that_a_module_or_an_exception_holds_stays_that_item(kernel, folder):
    (folder / "chosen.py").write_text("BEST = {'id': 0}")
    kernel.run("import chosen; rows = [{'id': n} for n in range(1200)]; rows[7] = chosen.BEST")
    kernel.run("%%train\nrows[7]['id'] = -1; import chosen; seen = chosen.BEST['id']")
    assert kernel.value("[seen, chosen.BEST is rows[7], chosen.BEST['id']]") == [-1, True, -1]
    kernel.run(
        "try: get_ipython().run_cell_magic('train', '', 'raise ValueError(rows[8])')\n"
        "except ValueError as error: same = error.args[0] is rows[8]"
    )
    assert kernel.value("same")


def test_a_part_that_cannot_be_loaded_whole_keeps_its_bundle_for_others(kernel):
    cell = kernel.run(
        "%%train\nclass Broken:\n    def __reduce__(self): return int, ('no number',)\n"
        "both = [[[n] for n in range(1200)], Broken()]; whole = both[0]; last = whole[-1]"
    )
    assert '"both" cannot be loaded here' in cell.warnings
    assert kernel.value("[len(whole), last is whole[-1]]") == [1200, True]


@pytest.mark.backends("docker")
def test_paths_in_them_follow_the_project(kernel, folder):
    (folder / "0.txt").write_text("read")
    kernel.run("import os; paths = [os.path.abspath(f'{n}.txt') for n in range(1200)]; labels = dict.fromkeys(paths)")
    kernel.run(
        "%%train --working-dir /elsewhere/project\n"
        "texts = open(paths[0]).read(), open(next(iter(labels))).read(); made = [{'at': os.getcwd()} for _ in paths]"
    )
    assert kernel.value("[*texts, made[-1]['at']]") == ["read", "read", str(folder)]
    kernel.run("records = [{os.path.abspath('0.txt'): n} for n in range(1200)]")
    kernel.run("%%train --working-dir /elsewhere/project\ntext = open(*records[-1]).read()")
    assert kernel.value("text") == "read"


def test_the_pickler_runs_no_code_for_each_object(monkeypatch):
    calls, ask = [], Pickler.persistent_id
    monkeypatch.setattr(Pickler, "persistent_id", lambda self, obj: calls.append(obj) or ask(self, obj))
    Packer({}).add("data", {"rows": [{"id": n, "text": str(n)} for n in range(5000)]})
    assert len(calls) < 20


@pytest.mark.parametrize("keeps_batches", [False, True])
def test_what_is_not_sent_leaves_no_number(keeps_batches):
    packer, rows = Packer({}, Ledger(keeps_batches=keeps_batches)), [[n] for n in range(1200)]
    assert packer.measure(rows) > len(pickle.dumps(rows))
    with pytest.raises(UnsendableError):
        packer.add("both", [rows, io.TextIOWrapper(io.BytesIO())])
    assert not packer.ledger.objects
    assert not packer.ledger.numbers
    assert not packer.ledger.batches


def test_an_item_that_stands_twice_has_one_number():
    packer, rows = Packer({}, Ledger(keeps_batches=True)), [[n] for n in range(5000)]
    rows[4999] = rows[0]
    packer.add("rows", rows)
    (batch,) = packer.ledger.batches
    assert list(map(packer.ledger.number_of, rows)) == [*batch.numbers, batch.numbers[0]]
    assert packer.ledger.number_of([0]) is None


def _rows_that_share(rng):
    """Several runs of rows, of which a few, some or many have a text, a container or the whole in common."""
    texts = [rng.choice([str, str.encode])(f"text {n}") for n in range(rng.choice([3, 400, 900]))]
    rows = [rng.choice([{"in": [rng.choice(texts)], "own": f"{n}."}, (n, [], ()), f"row {n}", n]) for n in range(7000)]
    root = rows if rng.random() < 0.5 else {(n, rng.choice(texts)): row for n, row in enumerate(rows)}
    records = [row for row in rows if type(row) is dict]
    for _ in range(rng.choice([0, 0, 1, 20])):
        rng.choice(records)["other"] = rng.choice([root, rng.choice(records), rng.choice(records)["in"]])
    return root, records[:: rng.choice([1, 500])]


@pytest.mark.slow
def test_rows_arrive_with_all_that_they_share_whether_in_pieces_or_whole(monkeypatch):
    joined, join = [], plain_data._join
    monkeypatch.setattr(plain_data, "_join", lambda *given: joined.append(1) or join(*given))
    for seed in range(30):
        (root, chosen), packer = _rows_that_share(random.Random(seed)), Packer({}, Ledger(keeps_batches=True))
        packer.add("root", root)
        packer.add("chosen", chosen)
        unpacker = Unpacker(packer.finish(Store()), Store(), {})
        loaded = dict(unpacker.load())
        # A pickle shows which containers and texts are one object.
        assert pickle.dumps([loaded["root"], loaded["chosen"]]) == pickle.dumps([root, chosen]), seed
        numbers = [packer.ledger.number_of(row["in"]) for row in chosen]
        assert [unpacker.ledger.number_of(row["in"]) for row in loaded["chosen"]] == numbers, seed
        assert None not in numbers
    assert 5 < len(joined) < 25


def test_ordered_dict_takes_its_order_and_its_attributes_along(kernel):
    kernel.run(
        "import collections; table = collections.OrderedDict(a=1, b=2); table.old = table.kept = 0; same = table"
    )
    kernel.run("%%train\ntable.move_to_end('a')")
    assert kernel.value("list(same)") == ["b", "a"]
    kernel.run("%%train\ntable.new = table.old; del table.old")
    assert kernel.value("[vars(same), list(same)]") == [{"kept": 0, "new": 0}, ["b", "a"]]


def test_a_long_text_that_many_rows_share_is_never_copied():
    text = "long " * 20_000
    packer, data = Packer({}), {"text": text, "rows": [{"in": text} for _ in range(2000)]}
    _, peak, _ = _peak(lambda: packer.add("data", data))
    assert peak < 20 * len(text)
    ((_, loaded),) = Unpacker(packer.finish(Store()), Store(), {}).load()
    assert loaded["text"] is loaded["rows"][-1]["in"]


def _peak(action):
    """Its result, the most bytes that it has at one time, and those that it keeps."""
    tracemalloc.start()
    try:
        result = action()
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return result, peak, kept


def test_neither_side_copies_all_the_pieces_of_a_bundle(tmp_path):
    rows, size = [f"{n:500}" for n in range(80_000)], 80_000 * 500
    packer, store = Packer({}, Ledger(keeps_batches=True)), Store(tmp_path)
    _, peak, _ = _peak(lambda: packer.add("rows", rows))
    assert peak < 1.3 * size
    assert packer.sizes()["rows"] > size
    unpacker = Unpacker(packer.finish(store), store, {})
    loaded, peak, kept = _peak(lambda: dict(unpacker.load()))
    assert peak - kept < size / 2
    assert loaded == {"rows": rows}


def test_ordered_dict_whose_key_has_changed_costs_no_other_result(kernel):
    kernel.run(
        "import collections, dataclasses\n@dataclasses.dataclass(unsafe_hash=True)\nclass Key: n: int\n"
        "key = Key(1); table = collections.OrderedDict({key: 1, Key(5): 2})"
    )
    assert '"table" did not come back' in kernel.refusal("%%train\nkey.n = 2; size = len(table)")
    assert kernel.value("size") == 2
