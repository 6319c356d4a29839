"""Each file that a remote job writes comes back or is named, whatever becomes of the others."""

import json
import os
import time
import zipfile
from contextlib import ExitStack

import pytest

from tests.support.faults import DISK_MB, fill, small_disk

slow, on_folders = pytest.mark.slow, pytest.mark.backends("folders")


@pytest.fixture
def stack():
    with ExitStack() as opened:
        yield opened


@slow
@pytest.mark.backends("folders", "docker", "kubernetes")
@pytest.mark.ci_on("folders")
def test_large_checkpoint_is_sent_to_the_next_run(kernel, folder):
    kernel.run("import os; output = 'out'")
    kernel.run("%%train\nos.mkdir(output); open(output + '/weights', 'wb').write(b'w' * 120_000_000);")
    cell = kernel.run("%%train\nwith open(output + '/weights', 'ab') as _file: _file.write(b'more')")
    assert ((folder / "out/weights").stat().st_size, cell.said("warning", "note")) == (120_000_004, "")


@slow
@on_folders
@pytest.mark.parametrize("name", ["'ckpt.bin'", "'CKPT.BIN'.lower()"], ids=["sent", "not sent"])
@pytest.mark.parametrize("has_home", [False, True], ids=["home apart", "home on that disk"])
def test_file_for_which_there_was_no_room_comes_with_pull(stack, new_kernel, tmp_path, name, has_home):
    small_disk(disk := tmp_path / "disk", stack)
    (folder := disk / "notebooks").mkdir()
    (folder / "ckpt.bin").write_text("old")
    kernel = new_kernel(folder, **{"JUPYTER_TRAINER_HOME": str(disk / "home")} if has_home else {})
    kernel.run(f"%%train --background --as job --keep-warm 0\nopen({name}, 'w').write('new' * 10**6);")
    kernel.run("job.wait();")
    filler = fill(disk)
    os.truncate(filler, filler.stat().st_size - 500_000)
    assert "ckpt.bin cannot be written (No space left on device)" in kernel.run("%train pull").warnings
    assert (folder / "ckpt.bin").read_text() == "old"
    filler.unlink()
    assert "has changed here" not in kernel.run("%train pull").warnings
    assert (os.listdir(folder), (folder / "ckpt.bin").read_text() == "new" * 10**6) == (["ckpt.bin"], True)


@pytest.mark.backends("folders", "docker")
@pytest.mark.parametrize("hours", [2, -2])
@pytest.mark.ci_on("folders")
def test_file_comes_back_whatever_its_date(kernel, folder, hours):
    for name in ("out.txt", "kept.txt"):
        (folder / name).write_text("old")
        os.utime(folder / name, (time.time() + 3600 * hours,) * 2)
    cell = kernel.run(
        "%%train\nimport os; before = os.stat('kept.txt').st_mtime_ns\n"
        "for name in ('out.txt', 'kept.txt'): open(name, 'w').write('new')\nos.utime('kept.txt', ns=(before, before))"
    )
    assert ({path.name: path.read_text() for path in folder.iterdir()}, cell.warnings) == (
        {"out.txt": "new", "kept.txt": "new"},
        "",
    )


@on_folders
@pytest.mark.parametrize("session", ["", pytest.param("--session s", marks=slow)])
def test_excluded_files_that_the_job_writes_are_named(kernel, folder, session):
    line = f"%%train {session} --exclude ckpt --exclude '*.tmp'\nimport os\n"
    for _ in range(2):
        cell = kernel.run(
            f"{line}os.makedirs('ckpt/1', exist_ok=True)\nfor n in ('ckpt/1/w', 'a.tmp'): open(n, 'w').close()"
        )
        assert "The job wrote a.tmp, ckpt/1/w, which --exclude leaves behind" in cell.said("note")
    assert not os.listdir(folder)
    assert "--exclude" not in kernel.run(f"{line}1").said()


@on_folders
def test_files_that_cannot_be_packed_or_written_cost_no_other(kernel, folder):
    (folder / "taken").write_text("")
    cell = kernel.run(
        "%%train --no-send taken\nimport os\nos.mkdir('TAKEN'.lower()); top = os.getcwd()\n"
        "for name in ('a', b'\\xff', 'TAKEN/b'.lower(), 'z'): open(name, 'w').write('w')\n"
        "for _ in range(25): os.mkdir('d' * 200); os.chdir('d' * 200)\n"
        "open('deep', 'w').close(); os.chdir(top); del top"
    )
    assert [(folder / name).read_text() for name in "az"] == ["w", "w"]
    assert "cannot be read or named, and stay behind" in cell.warnings
    assert "taken/b cannot be written" in cell.warnings


@on_folders
def test_damaged_file_costs_no_other(kernel, folder, home):
    kernel.run("%%train --background --as job --name run\nfor n in 'abc': open(n, 'w').write(n * 100)")
    kernel.run("job.wait();")
    archive = home / "jobs/run/returned.zip"
    archive.write_bytes(archive.read_bytes().replace(b"b" * 100, b"x" * 100))
    assert zipfile.is_zipfile(archive)
    assert "b is damaged" in kernel.run("%train pull run").warnings
    assert sorted(os.listdir(folder)) == ["a", "c"]


@slow
@on_folders
def test_file_too_large_for_the_jobs_disk_costs_no_other(stack, kernel, folder, tmp_path):
    small_disk(tmp_path / "scratch", stack)
    cell = kernel.attempt(
        f"%%train\nfor name, size in (('a', 1), ('huge', {DISK_MB * 700_000}), ('z', 1)):\n"
        "    with open(name, 'wb') as file: file.write(__import__('os').urandom(size))\ndel file"
    )
    assert "no room for a copy of huge, so only the others come back" in cell.error[1]
    assert sorted(os.listdir(folder)) == ["a", "z"]


@pytest.mark.slow
@pytest.mark.backends("folders", "kubernetes")
@pytest.mark.parametrize("session", ["", pytest.param("--session s", marks=pytest.mark.thorough)])
@pytest.mark.ci_on("folders")
def test_files_are_listed_and_pulled_while_the_job_runs_and_its_last_version_wins(kernel, folder, cli, session):
    def listed():
        return {row["path"]: (row["bytes"], row["is_here"]) for row in json.loads(cli("files", "long", "--json"))}

    (folder / "out").mkdir()
    (folder / "out/last.pt").write_text("0")
    kernel.start(
        f"%%train --name long {session}\nfrom pathlib import Path\nfor step in '123':\n"
        "    Path('out/last.pt').write_text(step); Path('other.txt').write_text('xx')\n"
        "    with open('out/log', 'a', 1) as log: print(step, file=log); input(step)\ndel log"
    )
    assert kernel.asked()["prompt"] == "1"
    assert listed() == {"other.txt": (2, False), "out/last.pt": (1, False), "out/log": (2, False)}
    assert 'has written no "out/lost.pt". Did you mean' in cli("pull", "long", "--file", "out/lost.pt", code=2)
    cli("pull", "long", "--file", "out/last.pt")
    assert [(folder / "out/last.pt").read_text(), os.listdir(folder / "out")] == ["1", ["last.pt"]]
    kernel.answer("")
    assert kernel.asked()["prompt"] == "2"
    cli("pull", "long", "--file", "out")
    assert listed() == {"other.txt": (2, False), "out/last.pt": (1, True), "out/log": (4, True)}
    kernel.answer("")
    kernel.asked()
    kernel.answer("")
    assert (kernel.finish().error, kernel.cell.warnings) == (None, "")
    assert {path.name: path.read_text() for path in folder.glob("out/*")} == {"last.pt": "3", "log": "1\n2\n3\n"}
    (folder / "other.txt").unlink()
    (folder / "out/log").unlink()
    kernel.run("%train pull long --file other.txt")
    assert listed() == {"other.txt": (2, True), "out/last.pt": (1, True), "out/log": (6, False)}
    assert "out/log" in kernel.run("%train files long").said()


def test_local_job_has_no_files_to_bring(kernel):
    kernel.run("%%train\nopen('w.pt', 'w').close()")
    assert (kernel.command("files"), "all that it writes is here" in kernel.run("%train files").said()) == ([], True)
