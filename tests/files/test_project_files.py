"""A remote job's files go by the project's root, and travel with the values that stand on them."""

import os
import signal
import zipfile
from importlib.util import find_spec

import pytest

from jupyter_trainer.capture.files import in_place
from jupyter_trainer.runtime.folder.members import Archive

slow, on_folders = pytest.mark.slow, pytest.mark.backends("folders")
needs_datasets = pytest.mark.skipif(not find_spec("datasets"), reason="datasets is not installed")
LOWER_LIMIT = "import jupyter_trainer.capture.files.sent_files as sent; sent.MOST_BYTES = 1000\n"
MEMMAP = "import numpy as np\nrows = np.memmap({!r}, 'int64', 'w+', shape=500); rows[:] = 1; rows.flush()"


@pytest.fixture
def folder(home, tmp_path, monkeypatch):
    """The notebook's, in a project that does not hold the jobs' home."""
    (notebooks := tmp_path / "project/notebooks").mkdir(parents=True)
    monkeypatch.chdir(notebooks)
    return notebooks


@pytest.fixture
def root(folder):
    return folder.parent


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.backends("folders", "docker", "kubernetes")
@pytest.mark.ci_on("folders", "kubernetes")
def test_usual_layout_of_a_project(new_kernel, root):
    package = (
        "from pathlib import Path\ndef config(name): return (Path(__file__).parents[2] / 'configs' / name).read_text()"
    )
    write(root, {"pyproject.toml": "", "data/train.csv": "1,2", "data/other.csv": "", "configs/base.yaml": "lr: 1"})
    write(root, {"src/layout/__init__.py": package})
    (kernel := new_kernel()).run(
        "import os, sys; from pathlib import Path\n"
        "sys.path.append('../src'); import layout; MODELS = Path.cwd().parent / 'models'"
    )
    cell = kernel.run(
        "%%train\nprint(open('../data/train.csv').read(), layout.config('base.yaml'), "
        "os.path.exists('../data/OTHER.csv'.lower()))\n"
        "MODELS.mkdir(); (saved := MODELS / 'best.pt').write_text('w'); os.symlink('best.pt', '../models/last.pt')"
    )
    assert (cell.stdout, cell.warnings) == ("1,2 lr: 1 True\n", "")
    assert (os.readlink(root / "models/last.pt"), (root / "models/last.pt").read_text()) == ("best.pt", "w")
    assert kernel.value("str(saved)") == str(root / "models/best.pt")


@slow
@on_folders
def test_root_is_as_far_up_as_the_paths_reach_if_nothing_marks_it(kernel, root):
    write(root, {"data/a.csv": "a", "data/b.csv": "b"})
    kernel.run("from pathlib import Path; import os; DATA = Path('..').resolve() / 'data'")
    assert kernel.run("%%train\nprint(sorted(os.listdir(DATA)))").stdout == "['a.csv', 'b.csv']\n"
    cell = kernel.run("%%train\nos.makedirs('../models'); name = 'w'; Path(f'../models/{name}.pt').write_text('w')")
    assert ((root / "models/w.pt").read_text(), cell.warnings) == ("w", "")


@slow
@on_folders
def test_paths_outside_the_root_are_named_and_the_advice_works(kernel, folder, root):
    write(root, {"data/a.csv": "a", "notebooks/pyproject.toml": ""})
    code = "print(open('../data/a.csv').read())"
    cell = kernel.attempt(f"%%train\n{code}")
    assert f"{folder}, travel neither way: ../data/a.csv. Give --root .., or" in cell.warnings
    assert cell.error[0] == "FileNotFoundError"
    assert "was not sent. Give --root .., or" in cell.traceback
    assert "Give --root .., link" in kernel.refusal(f"%%train --include ../data\n{code}")
    cell = kernel.run(f"%%train --root ..\n{code}")
    assert (cell.stdout, cell.warnings) == ("a\n", "")


@on_folders
def test_root_must_hold_the_notebook_and_lie_below_the_home_folder(kernel, folder, root, tmp_path):
    (folder / "inner").mkdir()
    assert "does not hold the notebook's folder" in kernel.refusal("%%train --root inner\n1")
    kernel.run(f"import os; own = os.environ['HOME']; os.environ['HOME'] = {str(tmp_path)!r}")
    try:
        assert f"The widest root is {root};" in kernel.refusal("%%train --root ../..\n1")
        (tmp_path / ".git").mkdir()
        assert "cannot be the home folder" in kernel.run("%%train --dry-run\nopen('../../notes.txt')").warnings
    finally:
        kernel.run("os.environ['HOME'] = own")


@pytest.mark.backends("docker")
def test_file_written_outside_the_root_is_kept_in_the_jobs_folder(kernel, root, home, tmp_path):
    write(root, {"pyproject.toml": ""})
    cell = kernel.run(
        f"%%train --name stray\nimport os\nos.makedirs(out := '{tmp_path}/elsewhere')\n"
        "open(os.path.join(out, 'w.pt'), 'w').write('w'); open('../../above.pt', 'w').write('a')"
    )
    assert f"The job wrote {tmp_path}/above.pt, {tmp_path}/elsewhere/w.pt outside the project's folder" in cell.warnings
    kept = home / "jobs/stray/outside" / tmp_path.relative_to("/")
    assert ((kept / "elsewhere/w.pt").read_text(), (kept / "above.pt").read_text()) == ("w", "a")
    assert not [path for path in (tmp_path / "elsewhere", tmp_path / "above.pt") if path.exists()]


@slow
@on_folders
def test_links_inside_the_root_stay_links_and_others_are_named(kernel, folder, root, tmp_path):
    write(tmp_path, {"project/.git/HEAD": "", "project/data/v2/a.csv": "a", "disk/b.csv": "b"})
    (root / "data/current").symlink_to("v2")
    (folder / "mounted").symlink_to(tmp_path / "disk")
    cell = kernel.run(
        "%%train\nimport os\nprint(open('../data/current/a.csv').read(), open('mounted/b.csv').read())\n"
        "print(os.readlink('../data/current'))\nopen('../data/current/new.csv', 'w').write('n')\n"
        "open('mounted/c.csv', 'w').write('c')\n"
        "os.symlink(os.path.abspath('../data/v2'), 'absolute'); os.symlink(os.sep + 'usr', 'system')"
    )
    assert cell.stdout == "a b\nv2\n"
    assert ((root / "data/current").is_symlink(), (root / "data/v2/new.csv").read_text()) == (True, "n")
    assert os.readlink(folder / "absolute") == str(root / "data/v2")
    assert "system is a link to /usr, which is outside the project's folder" in cell.warnings
    assert "mounted/c.csv would land outside the project's folder" in cell.warnings
    assert not os.path.lexists(folder / "system")
    assert not (tmp_path / "disk/c.csv").exists()


@slow
@on_folders
@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_open_database_sees_what_the_job_wrote(kernel, mode):
    kernel.run(
        f"import sqlite3\ndb = sqlite3.connect('../trials.db'); db.execute('pragma journal_mode = {mode}')\n"
        "db.execute('create table t (x)'); db.execute('insert into t values (0)'); db.commit()"
    )
    job = "with sqlite3.connect('../trials.db') as own: own.execute('insert into t values ({})')\n"
    for number in (1, 2):
        assert not kernel.run(f"%%train --no-return\n{job.format(number)}").warnings
    assert kernel.value("db.execute('select * from t').fetchall()") == [[0], [1], [2]]
    kernel.run("db.execute('insert into t values (3)'); db.commit()\n%train pull")
    assert kernel.value("db.execute('select count(*) from t').fetchone()") == [4]
    kernel.run("db.close()")


@slow
@on_folders
def test_open_handle_and_map_see_a_file_that_the_job_wrote_by_its_name(kernel):
    kernel.run(MEMMAP.format("rows.bin") + "\nhandle = open('rows.bin', 'rb')")
    cell = kernel.run("%%train\nwith open('rows.bin', 'r+b') as file: file.write(b'\\7')")
    assert (kernel.value("[int(rows[0]), handle.read(1)[0]]"), cell.warnings) == ([7, 7], "")


def test_interrupt_waits_until_a_file_is_whole(tmp_path):
    (target := tmp_path / "weights").write_bytes(b"old")
    with zipfile.ZipFile(tmp_path / "returned.zip", "w") as archive:
        archive.writestr("weights", b"new" * 1_000_000)

    def interrupt_at_the_start(is_whole):
        if not is_whole:
            signal.raise_signal(signal.SIGINT)

    member = Archive(tmp_path / "returned.zip", tmp_path).members["weights"]
    with pytest.raises(KeyboardInterrupt):
        in_place.rewrite(member, target, tmp_path, interrupt_at_the_start)
    assert target.read_bytes() == b"new" * 1_000_000


@slow
@pytest.mark.backends("folders", "docker")
@pytest.mark.parametrize("place", ["project/data", "elsewhere"])
@pytest.mark.ci_on("folders")
def test_memmap_travels_with_its_file_both_ways(kernel, root, tmp_path, home, place, backend, libraries):
    write(tmp_path, {"project/pyproject.toml": "", f"{place}/unused": ""})
    kernel.run(MEMMAP.format(str(path := tmp_path / place / "rows.bin")))
    cell = kernel.run(
        "%%train --name mapped\nimport tempfile\nrows[0] += rows.sum()\n"
        "made = np.memmap(tempfile.mkdtemp() + '/made.bin', 'int64', 'w+', shape=2); made[:] = 5\n"
        "beside = np.memmap('beside.bin', 'int64', 'w+', shape=2); beside[:] = 6"
    )
    assert not cell.warnings
    assert (kernel.value("int(rows[0])"), path.read_bytes()[:2]) == (501, (501).to_bytes(2, "little"))
    assert kernel.value("str(beside.filename)") == str(root / "notebooks/beside.bin")
    assert backend == "folders" or kernel.value("str(made.filename)").startswith(str(home / "files"))
    kernel.run("%train delete mapped")
    assert kernel.run("%%train\nprint(made.sum(), beside.sum(), rows[0])").stdout == "10 12 501\n"


@pytest.mark.backends("docker")
def test_large_file_of_a_value_is_refused_and_the_advice_works(new_kernel, tmp_path, libraries):
    (disk := tmp_path / "disk").mkdir()
    kernel = new_kernel()
    kernel.run(LOWER_LIMIT + MEMMAP.format(str(disk / "rows.bin")))
    refusal = kernel.refusal("%%train\nprint(rows.sum())")
    assert f'"rows" stands on {disk}/rows.bin (4.0 kB). Mount its folder with --data SOURCE:{disk}' in refusal
    assert refusal.endswith(f"--include {disk}/rows.bin.")
    for total, option in enumerate([f"--data {disk}:{disk}", f"--include {disk}/rows.bin"], 501):
        assert not kernel.run(f"%%train {option}\nrows[0] += 1").warnings
        assert kernel.value("int(rows.sum())") == total


@pytest.mark.outside
@needs_datasets
@on_folders
def test_dataset_travels_with_its_cache_both_ways(new_kernel, folder, tmp_path):
    write(folder, {"rows.txt": "a\nbb\n" * 200})
    kernel = new_kernel(HF_HOME=str(tmp_path / "cache"))
    kernel.run("import datasets; datasets.disable_progress_bars(); rows = datasets.Dataset.from_text('rows.txt')")
    cell = kernel.run("%%train --name mapped\nsized = rows.map(lambda row: {'size': len(row['text'])})")
    assert not cell.warnings
    kernel.run("%train delete mapped")
    assert os.path.exists(kernel.value("sized.cache_files[0]['filename']"))
    assert kernel.value("len(sized.filter(lambda row: row['size'] == 2))") == 200
    assert kernel.run("%%train\nprint(sum(sized['size']))").stdout == "600\n"
    assert "--data SOURCE:" in (kernel.run(LOWER_LIMIT) and kernel.refusal("%%train\nlen(rows)"))


@pytest.mark.outside
@needs_datasets
@on_folders
@pytest.mark.parametrize("session", ["", pytest.param("--session s", marks=pytest.mark.thorough)])
def test_images_that_a_dataset_has_by_path_go_with_it(new_kernel, tmp_path, session):
    kernel = new_kernel(HF_HOME=str(tmp_path / "cache"))
    kernel.run(
        "import datasets, os, PIL.Image; datasets.disable_progress_bars(); os.makedirs('photos/cats')\n"
        "files = [os.path.abspath(f'photos/cats/{n}.png') for n in (1, 2)]\n"
        "for n, file in enumerate(files, 1): PIL.Image.new('L', (n, n)).save(file)\n"
        "mapped = datasets.load_dataset('imagefolder', data_dir='photos', split='train')\n"
        "nested = datasets.Dataset.from_dict({'all': [files]}).cast_column('all', datasets.List(datasets.Image()))"
    )
    for _ in range(2):
        cell = kernel.run(
            f"%%train {session}\nprint([each.width for each in (*mapped['image'], *nested[0]['all'])])\n"
            "wide = mapped.map(lambda row: {'image': row['image'], 'width': row['image'].width}); last = mapped.skip(1)"
        )
        assert (cell.stdout, cell.warnings) == ("[1, 2, 1, 2]\n", "")
        assert kernel.value("[each.width for rows in (mapped, wide, last) for each in rows['image']]") == [
            1,
            2,
            1,
            2,
            2,
        ]


@slow
@pytest.mark.backends("folders", "docker")
def test_warm_instance_has_only_this_jobs_files_in_the_root(kernel, root):
    write(root, {"pyproject.toml": "", "data/a.csv": "1", "data/b.csv": "b"})
    look = "print(os.popen('cd ..; CD DATA; LS'.lower()).read().split(), open('../data/a.csv').read())"
    first = kernel.run(f"%%train --keep-warm 1m\nimport os\n{look}\nopen('../data/b.csv', 'a').write('x')")
    write(root, {"data/a.csv": "2"})
    second = kernel.run(f"%%train --keep-warm 1m\nimport os\n{look}\nopen('../w.pt', 'w').write('w')")
    assert [first.stdout, second.stdout] == ["['a.csv', 'b.csv'] 1\n", "['a.csv'] 2\n"]
    assert [(root / name).read_text() for name in ("data/b.csv", "w.pt")] == ["bx", "w"]
    assert first.warnings + second.warnings == ""


@pytest.mark.backends("folders")
def test_patterns_in_a_value_send_their_files_but_data_does_not(kernel, folder):
    sent = ["[x.txt", "]1.txt", "part-1.csv", "shard7.bin", "take[2].wav", "yes.dat"]
    for name in (*sent, "other.txt"):
        (folder / name).touch()
    patterns = ["[x.tx?", "[]]1.txt", "part-[0-9].csv", "sh*d[!a].bin", "take[2].wav", "?es.dat"]
    kernel.run("texts = [f'[CLS] is {n} other? [SEP]' for n in range(1000)] + ['oth?r.txt']")
    kernel.run(f"patterns = {patterns}")
    assert sorted(kernel.run("%%train\nimport os; len(texts + patterns); os.system('ls');").stdout.split()) == sent


@pytest.mark.backends("folders")
def test_files_that_only_the_keys_of_a_dict_name_are_sent(kernel, folder):
    for name in ("cat.txt", "images/dog", "label"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    kernel.run("import os; labels = {'cat.txt': 0, 'images/dog': 1, 'label': 2}")
    listing = "%%train\nlen(labels); print(os.popen('find . -type f').read())"
    assert sorted(kernel.run(listing).stdout.split()) == ["./cat.txt", "./images/dog"]
