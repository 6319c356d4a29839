"""What travels, what cannot, and what the user is told."""

import zipfile

import pytest

from jupyter_trainer.capture.files.returned import bring_files
from jupyter_trainer.jobs import home as homes
from jupyter_trainer.jobs.folder import Record

LOCKED = """
import threading, types
cfg = types.SimpleNamespace(db=types.SimpleNamespace(lock=threading.Lock()))
unused = threading.Lock()
"""


@pytest.mark.parametrize(
    ("before", "cell", "message"),
    [
        (LOCKED, "print(cfg)", 'Cannot send "cfg": cfg.db.lock is a threading.Lock. Create it inside the cell.'),
        (LOCKED + "def helper(): return cfg", "helper()", 'Cannot send "cfg": cfg.db.lock is a threading.Lock.'),
        (LOCKED, "cfg = [cfg]", 'Cannot send "cfg"'),
        ("parts = {'rows': [1, (x for x in [])]}", "parts", "parts['rows'][1] is a generator"),
        ("log = open('log.txt', 'w+')", "log.write('x')", "log is a file object"),
        ("import threading\nclass A: lock = threading.Lock()\na = A()", "a", "a.__class__.lock is a threading.Lock"),
        ("deep = []\nfor _ in range(100_000): deep = [deep]", "len(deep)", "deep is nested too deeply"),
    ],
)
def test_input_that_cannot_travel_is_named_before_submitting(kernel, before, cell, message):
    kernel.run(before)
    refusal = kernel.refusal(f"%%train\n{cell}")
    assert message in refusal
    assert "unused" not in refusal
    assert kernel.command("list") == []


def test_long_chain_is_named_and_crashes_nothing_under_a_high_recursion_limit(new_kernel):
    kernel = new_kernel()
    chain = "sys.setrecursionlimit(10**6); head = None\nfor _ in range(30_000): head = Node(head)"
    kernel.run(f"import sys\nclass Node:\n    def __init__(self, next): self.next = next\n{chain}")
    assert "head is nested too deeply" in kernel.refusal("%%train\nhead.next")
    assert "head is nested too deeply" in kernel.run(f"%%train\n{chain}").warnings
    assert kernel.value("sys.getrecursionlimit()") == 10**6


@pytest.mark.backends
@pytest.mark.ci_on("local")
def test_one_bad_result_costs_no_other(kernel):
    kernel.run("class Model: pass\nmodel, table = Model(), {'stream': 'old'}")
    cell = kernel.attempt(
        "%%train\nscore = 0.5\nrows = (x for x in [1])\n"
        "model.rows, model.loss = rows, 2\ntable.update(stream=rows, best=3)"
    )
    assert '"rows" did not come back: rows is a generator' in cell.warnings
    assert "model.rows is a generator" in cell.error[1]
    assert "table['stream'] is a generator" in cell.error[1]
    assert kernel.value("[score, vars(model), table]") == [0.5, {}, {"stream": "old", "best": 3}]
    assert kernel.command("get")["status"] == "Failed"


def test_name_whose_new_value_cannot_come_back_does_not_keep_its_old_one(kernel, folder):
    (folder / "elsewhere").mkdir()
    (folder / "elsewhere/foreign.py").write_text("class Thing: pass")
    kernel.run("import sys; rows, thing = [1], 2")
    code = "rows = (x for x in [3]); sys.path.append('elsewhere'); import foreign; thing = foreign.Thing(); del foreign"
    assert '_before_pull["rows"]' in kernel.run(f"%%train\n{code}").warnings
    assert [kernel.attempt(f"print({name})").error[0] for name in ("rows", "thing")] == ["NameError"] * 2
    assert kernel.value("_before_pull") == {"rows": [1], "thing": 2}
    assert kernel.command("get")["status"] == "Complete"


def test_result_that_cannot_be_loaded_here_costs_no_other(kernel, folder):
    (folder / "elsewhere").mkdir()
    (folder / "elsewhere/foreign.py").write_text("class Thing: pass\nclass Oops(ValueError): pass")
    kernel.run("history, holder = [], {}")
    cell = kernel.attempt(
        "%%train\nimport sys; sys.path.append('elsewhere'); import foreign\n"
        "mixed = {'thing': foreign.Thing(), 'shared': [1, 2]}\nshared = mixed['shared']\n"
        "class Net:\n    def build(self): return foreign.Thing()\nnet = Net()\n"
        "history.append(shared); holder['thing'] = mixed['thing']\nraise foreign.Oops('bad')"
    )
    assert '"mixed" cannot be loaded here: ModuleNotFoundError' in cell.warnings
    assert "A change to holder cannot be loaded here" in cell.warnings
    assert kernel.value("[shared, history[0] is shared, holder, type(net) is Net]") == [[1, 2], True, {}, True]
    assert cell.error == ("Oops", "bad")
    assert kernel.value("isinstance(sys.last_value, ValueError)")


def test_input_that_the_job_cannot_load_is_named(kernel):
    kernel.run("class Picky:\n    def __reduce__(self): return int, ('no',)\npicky = Picky()")
    assert 'The job cannot load "picky": ValueError' in kernel.refusal("%%train\nprint(picky)")


@pytest.mark.backends
@pytest.mark.ci_on("local")
def test_name_error_suggests_in_which_mends_it(kernel):
    kernel.run("hidden = 7")
    code = "\nprint(eval('hid' + 'den'.lower()))"
    cell = kernel.attempt("%%train" + code)
    assert cell.error[0] == "NameError"
    assert "--in hidden" in cell.traceback
    assert kernel.run("%%train --in hidden" + code).stdout == "7\n"
    assert "Did you mean hidden?" in kernel.refusal("%%train --in hiden" + code)


def test_out_brings_only_those_names_and_their_changes(kernel):
    kernel.run("import numpy as np\nkept, dropped, weights, other = [], [], [np.zeros(2)], np.zeros(2)")
    cell = kernel.run(
        "%%train --out kept,score --out weights,missing\n"
        "kept.append(1); dropped.append(1); weights[0] += 1; other += 1; score = extra = 3\n{score}"
    )
    assert kernel.value("[kept, dropped, score, 'extra' in globals()]") == [[1], [], 3, False]
    assert kernel.value("[weights[0].sum(), other.sum()]") == [2, 0]
    assert '"missing"' in cell.warnings
    assert cell.result == "{3}"


@pytest.mark.backends
@pytest.mark.ci_on("local")
def test_no_return_changes_nothing_but_still_shows_and_raises(kernel):
    kernel.run("items = []\nclass Mine(Exception): pass")
    assert kernel.run("%%train --no-return\nitems.append(1); new = 1; items").result == "[1]"
    kernel.attempt("%%train --no-return\nraise Mine")
    assert kernel.value("[items, 'new' in globals(), __import__('sys').last_type is Mine]") == [[], False, True]


@pytest.mark.backends
@pytest.mark.usefixtures("libraries")
@pytest.mark.parametrize(
    "size", [200_000, 2_000_000, pytest.param(200_000_000, marks=[pytest.mark.slow, pytest.mark.ci_on("local")])]
)
def test_large_arrays_go_and_come_back_intact(kernel, size):
    kernel.run(f"import numpy as np; sent = np.random.default_rng(0).integers(256, size={size}, dtype='u1')")
    kernel.run("%%train\nback = sent[::-1].copy()")
    assert kernel.value("bool((back[::-1] == sent).all())")
    assert size < kernel.command("get")["bytes_sent"] < size + 10_000
    kernel.run("%train delete")


def test_unchanged_data_is_not_sent_back_nor_a_replaced_one_sent(kernel, home):
    kernel.run("import numpy as np; data, stale = np.arange(2e6), np.ones(10**6)")
    kernel.run("%%train --name sizes\nstale = data[:5]; data[0] = 9")
    assert kernel.command("get")["bytes_sent"] < 16_010_000
    assert sum(path.stat().st_size for path in (home / "jobs/sizes/data").iterdir()) == 16_000_000 + (4 << 20)
    assert kernel.value("[stale.tolist(), np.shares_memory(stale, data)]") == [[9, 1, 2, 3, 4], True]


def test_mapped_file_is_mapped_again(kernel):
    kernel.run("import numpy as np; np.save('a.npy', np.zeros(10**6)); part = np.load('a.npy', 'r+')[10:]")
    kernel.run("%%train\npart[0] = 5; part.flush()")
    assert kernel.value("[part[0], np.load('a.npy')[10]]") == [5, 5]
    assert kernel.command("get")["bytes_sent"] < 1000


@pytest.mark.backends
@pytest.mark.usefixtures("libraries")
def test_figures_show_with_the_notebooks_settings(kernel):
    kernel.run("import matplotlib.pyplot as plt\nplt.rcParams['figure.figsize'] = 2, 1\nfig, ax = plt.subplots()")
    cell = kernel.run(
        "%%train\nax.plot([1, 2]); plt.plot([1]); plt.show()\n"
        "new, axes = plt.subplots(); print(plt.get_backend()); axes.get_title()"
    )
    assert [kind for kind, _ in cell.displays] == ["display_data", "execute_result", "display_data"]
    assert cell.displays[0][1]["text/plain"] == "<Figure size 200x100 with 1 Axes>"
    assert cell.displays[2][1]["image/png"].startswith("iVBOR")
    assert (cell.stdout, cell.warnings) == ("agg\n", "")
    after = kernel.run("print(len(ax.lines), axes.figure is new); fig")
    assert after.stdout == "1 True\n"
    assert ["image/png" in data for _, data in after.displays] == [True]


def test_object_that_can_no_longer_travel_is_left_whole(kernel):
    kernel.run(
        "class Moody:\n    def __init__(self): self.parts = {'a': 1}\n    def __getstate__(self):\n"
        "        if not self.parts: raise RuntimeError('not now')\n        return dict(vars(self))\nmoody = Moody()"
    )
    assert '"moody" did not come back' in kernel.refusal("%%train\nmoody.a = moody.parts.pop('a')")
    assert kernel.value("vars(moody)") == {"parts": {"a": 1}}


def test_log_file_of_the_notebook_is_written_by_a_local_job(new_kernel, folder):
    kernel = new_kernel()
    kernel.run("import logging; logging.basicConfig(filename='run.log', format='%(message)s'); logging.error('one')")
    kernel.run("%%train\nlogging.error('two')")
    assert (folder / "run.log").read_text() == "one\ntwo\n"


def test_returned_file_cannot_land_outside_the_working_folder(folder, home):
    job = homes.create("crafted")
    job.write_record(Record("crafted", "crafted", "command", 0, str(folder)))
    (folder / "link").symlink_to(home)
    with zipfile.ZipFile(job.returned_files, "w") as archive:
        for name in ("work/../escaped", f"work/{home}/escaped", "work/link/escaped", "elsewhere/escaped", "work/fine"):
            archive.writestr(name, "x")
    outcome = bring_files(job)
    assert (outcome.written, len(outcome.warnings)) == (["fine"], 4)
    assert not list(folder.parent.rglob("escaped"))


def test_class_that_the_cell_defines_again_replaces_the_old_one(kernel):
    kernel.run("class Config: shape = {1}\nold = Config")
    kernel.run("%%train\nclass Config: shape = {2}")
    assert kernel.value("[*Config.shape, *old.shape]") == [2, 1]


def test_environ_is_the_jobs_own_and_is_not_stored(kernel, home):
    kernel.run("from os import environ; environ['ONLY_HERE'] = 'hunter' + '2'")
    assert kernel.run("%%train --name own -e MODE=fast\nprint(environ['MODE'])").stdout == "fast\n"
    kernel.run("del environ['ONLY_HERE']")
    assert b"hunter2" not in (home / "jobs/own/inputs").read_bytes()


def test_attributes_of_texts_numbers_and_enum_members_come_back(kernel):
    kernel.run(
        "import enum\nclass Token(str): __slots__ = ('tag',)\nclass Step(int): pass\nclass Score(float): pass\n"
        "Split = enum.Enum('Split', 'TRAIN TEST'); Mode = enum.Flag('Mode', 'READ WRITE'); mode = Mode.READ\n"
        "values = [Token('a'), Step(1), Score(0.5), Split.TRAIN]; values[1].old = 0"
    )
    kernel.run("%%train\nfor n, value in enumerate(values): value.tag = n\ndel values[1].old; other = ~mode")
    assert kernel.value("[value.tag for value in values]") == [0, 1, 2, 3]
    assert kernel.value("[vars(values[1]), Split.TRAIN.tag, other is Mode.WRITE]") == [{"tag": 1}, 3, True]


def test_attributes_that_a_standard_class_does_not_pickle_travel_both_ways(kernel):
    kernel.run(
        "import collections as c, datetime as d, decimal, fractions\n"
        "bases = {c.Counter: ['aab'], c.defaultdict: [list, {1: [2]}], decimal.Decimal: [3], fractions.Fraction: [3],"
        " d.date: [2020, 1, 2], d.datetime: [2020, 1, 2], d.time: [4], d.timedelta: [5]}\n"
        "values = [c.Counter('ab'), *(type('Own', (base,), {})(*given) for base, given in bases.items())]\n"
        "for value in values: value.sent = 1; value.gone = 2\n"
        "before, same = list(map(repr, values[1:])), list(values)"
    )
    cell = kernel.run("%%train\nfor value in values: value.back = value.sent + 1; del value.gone\nvalues[0]['a'] += 1")
    assert not cell.warnings
    assert kernel.value("list(map(vars, same))") == [{"sent": 1, "back": 2}] * 9
    assert kernel.value("[same[0]['a'], list(map(repr, same[1:])) == before]") == [2, True]


def test_attributes_of_paths_and_random_generators_travel_both_ways(kernel):
    kernel.run(
        "import pathlib, random\nclass Place(type(pathlib.Path())): pass\nclass Dice(random.Random): pass\n"
        "values = [Place('a/b'), Place('/a/b'), Dice(1), random.Random(1)]\n"
        "same, twin = list(values), random.Random(1)\n"
        "for value in values: value.sent = 1; value.gone = 2\n"
        "bare = Dice(1); bare.only = 0"
    )
    cell = kernel.run(
        "%%train\nfor value in values: value.back = value.sent + 1; del value.gone\n"
        "drawn = [each.random() for each in (*values[2:], bare)]; del bare.only; made = Place('c'); made.tag = 3"
    )
    assert not cell.warnings
    assert kernel.value("[[value.sent, value.back, hasattr(value, 'gone')] for value in same]") == [[1, 2, False]] * 4
    assert kernel.value("[*map(str, same[:2]), made.tag, hasattr(bare, 'only')]") == ["a/b", "/a/b", 3, False]
    assert kernel.value("drawn == [twin.random()] * 3")
    assert kernel.value("[each.random() for each in (*same[2:], bare)] == [twin.random()] * 3")


def test_attributes_of_a_data_frame_travel_both_ways(kernel):
    kernel.run("import pandas; same = frame = pandas.DataFrame({'word': ['a']}); frame.split = 'train'; frame.old = 0")
    kernel.run("words = frame['word']; words.str.upper()")
    kernel.run("%%train\nframe.title = frame.split + words.str.upper()[0]; del frame.old")
    assert kernel.value("[same.title, hasattr(same, 'old'), list(same)]") == ["trainA", False, ["word"]]
