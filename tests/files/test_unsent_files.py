"""A remote job sees the project's files as the plain cell does, though it is sent only those that it names."""

import os
import random
from pathlib import Path

import pytest

from jupyter_trainer.capture.files import written
from jupyter_trainer.capture.files.listing import ProjectFiles
from jupyter_trainer.jobs.folder import JobFolder
from tests.faults.test_cut_links import CUTTING, MOST, SIZE
from tests.files.test_project_files import write
from tests.parity.test_silent import compare
from tests.support.backends import REMOTE
from tests.support.kernel import eventually
from tests.support.tiers import marks_of, read_cases

CASES = read_cases("files.toml")
AT = "from pathlib import Path\ndef at(name): return Path(name.lower())\n"
slow, on_folders = pytest.mark.slow, pytest.mark.backends("folders")


def runs():
    for name, case in CASES.items():
        yield pytest.param(name, "", marks=marks_of(case), id=name)
        if "cell" in case:
            yield pytest.param(name, "--session s", marks=pytest.mark.thorough, id=f"{name}-session")


@pytest.mark.backends("folders", "docker", "kubernetes")
@pytest.mark.ci_on("folders")
@pytest.mark.parametrize(("name", "options"), list(runs()))
def test_notebook_agrees_with_its_plain_run(name, options, new_kernel, tmp_path, backend):
    if "needs" in CASES[name] and backend != "folders":
        pytest.skip("its job would have to install large libraries")
    compare(CASES[name], options, new_kernel, tmp_path)


STEPS = """
import os, random, shutil
from pathlib import Path
def tree():
    return sorted((str(each), each.is_file() and each.read_text()) for each in Path().rglob("*"))
def steps(seed):
    rng = random.Random(seed)
    def path(): return os.path.join(*(rng.choice("ABC").lower() for _ in range(rng.randint(1, 3))))
    def write(mode):
        with open(path(), mode) as file: return file.write(str(rng.random())[:5])
    actions = [
        lambda: Path(path()).read_text(), lambda: sorted(os.listdir(path())), lambda: os.path.isfile(path()),
        lambda: write("w"), lambda: write("w"), lambda: write("a"), lambda: write("x"), lambda: write("r+"),
        lambda: os.makedirs(path()), lambda: os.makedirs(path()), lambda: os.remove(path()), lambda: os.rmdir(path()),
        lambda: os.rename(path(), path()), lambda: shutil.copy(path(), path()),
        lambda: os.path.isdir(doomed := path() + "/" + path()) and shutil.rmtree(doomed),
    ]
    for _ in range(25):
        try: print(rng.choice(actions)())
        except OSError as error: print(type(error).__name__, error.errno)
"""


@slow
@pytest.mark.backends("folders", *REMOTE)
@pytest.mark.parametrize("seed", range(int(os.environ.get("TEST_ROUNDS", 1))))
@pytest.mark.ci_on("kubernetes")
def test_random_steps_in_plain_cells_jobs_and_a_session(backend, seed, new_kernel, tmp_path):
    rng = random.Random(f"{backend} {seed}")
    lines = ["", "", "%%train --keep-warm 1m\n", "%%train --session s\n"]
    cells = [STEPS, *(f"steps({rng.random()})" for _ in range(3))]
    cells += [f"{rng.choice(lines)}steps({rng.random()})" for _ in range(16)]
    compare({"cells": [*cells, "print(tree())"]}, "", new_kernel, tmp_path)


@slow
@pytest.mark.backends("folders", *REMOTE)
@pytest.mark.ci_on("docker", "slurm")
def test_each_rank_of_several_nodes_gets_the_file_as_the_notebook_has_it(kernel, folder):
    write(folder, {"data/a.txt": "a", "log.txt": "old"})
    cell = kernel.run(
        f"%%train --nodes 2\n{AT}import os\nif os.environ['RANK'] == '0': at('LOG.TXT').open('a').write(' new')\n"
        "else: __import__('time').sleep(1)\nprint(at('DATA/A.TXT').read_text(), at('LOG.TXT').read_text())"
    )
    assert (sorted(cell.stdout.splitlines()), cell.warnings) == (["[rank 0] a old new", "[rank 1] a old"], "")
    assert (folder / "log.txt").read_text() == "old new"


@slow
@on_folders
def test_only_touched_files_and_their_neighbours_in_a_data_folder_leave(kernel, folder, home):
    names = ["a.txt", "b.txt", "c.txt", "set/1.png", "set/2.png", "set/3.png", "set/notes.txt", "other/1.png"]
    write(folder, dict.fromkeys([*names, "set/key.pem"], ""))
    kernel.run(
        f"%%train --name few\n{AT}for name in ('A.TXT', 'B.TXT', 'SET/1.PNG', 'SET/2.PNG'): at(name).read_text()"
    )
    fetched = written.by(JobFolder(home / "jobs/few")).changes.fetched
    assert sorted(fetched) == ["a.txt", "b.txt", "set", "set/1.png", "set/2.png", "set/3.png"]
    assert "asked the notebook for a.txt, b.txt, set/1.png and 2 more" in kernel.refusal("%train export few -o few.py")


@slow
@on_folders
def test_named_folder_takes_its_dotfiles_along_but_for_secrets(kernel, folder):
    write(folder, {"grid/.zarray": "z", "grid/.env": "KEY=1", ".env": "KEY=2"})
    assert kernel.run("%%train\n!ls -A grid").stdout.split() == [".zarray"]
    cell = kernel.run("%%train\ntry: open('.env')\nexcept Exception as error: print(type(error).__name__)")
    assert (cell.stdout, "The job cannot have .env" in cell.warnings) == ("TrainerError\n", True)
    assert kernel.run("%%train --include .env\nprint(open('.env').read())").stdout == "KEY=2\n"
    assert kernel.run("%%train --no-send .env\nimport os; print(os.path.exists('.env'))").stdout == "False\n"


def test_listing_is_short_but_whole_for_what_is_sent(folder):
    sent = [f"classes/{number}/a.png" for number in range(600)]
    write(folder, dict.fromkeys([*sent, *(f"images/{number}.png" for number in range(600)), "runs/1/log"], ""))
    listed = ProjectFiles(folder, folder, []).listing(str(folder / name) for name in sent).folders
    assert (len(listed["classes"]), listed["classes/599"], "images" in listed) == (600, {}, False)
    assert list(listed["runs/1"]) == ["log"]


def test_notebook_itself_refuses_what_a_job_must_not_have(tmp_path, monkeypatch):
    root = tmp_path / "project"
    monkeypatch.setenv("JUPYTER_TRAINER_HOME", str(root / "home"))
    refused = [".env", ".aws/config", ".git/config", "home/jobs/a/secret", "private/a.txt", "../beside.txt"]
    write(root, dict.fromkeys([*refused, "a.txt", ".env.example"], ""))
    (root / "innocent").symlink_to(".env")
    files = ProjectFiles(root, root, ["private"])
    asked = [*refused, "innocent", str(tmp_path / "beside.txt"), "a.txt", ".env.example"]
    assert [each.name for each in files.to_send(asked)] == ["a.txt", ".env.example"]
    assert [files.around(name)[name] for name in ("..", str(tmp_path), ".git", "home", "private")] == [{}] * 5


@slow
@on_folders
def test_without_a_notebook_it_writes_and_lists_but_stops_at_a_file_that_it_lacks(new_kernel, folder, home, tmp_path):
    write(folder, {"runs/old.txt": "old"})
    kernel = new_kernel()
    kernel.run(f"{AT}import jupyter_trainer.client.submitting.job_project as it; it.PATIENCE_S = 1")
    kernel.start(
        f"%%train --name alone\nimport os, time\nprint('begun')\nwhile not "
        f"os.path.exists('{tmp_path}/' + 'GO'.lower()): time.sleep(0.02)\n"
        "at('RUNS/NEW.TXT').write_text('new'); print(sorted(os.listdir(at('RUNS'))))\n"
        f"try: at('RUNS/OLD.TXT').read_text()\nexcept OSError: pass\nfinally: os.mkdir('{tmp_path}/' + 'OVER'.lower())"
    )
    kernel.until(lambda cell: "begun" in cell.stdout)
    kernel.kill()
    (tmp_path / "go").touch()
    eventually((tmp_path / "over").exists)
    cell = new_kernel().attempt("%train attach alone")
    assert "['new.txt', 'old.txt']" in cell.stdout
    assert "runs/old.txt: no notebook has answered for 1 s. Send it ahead with --include runs/old.txt" in cell.error[1]
    assert (folder / "runs/new.txt").read_text() == "new"


@slow
@on_folders
def test_file_goes_on_from_where_its_link_was_cut(new_kernel, folder):
    (folder / "big.bin").write_bytes(data := random.Random(1).randbytes(SIZE))
    (kernel := new_kernel()).run(f"{CUTTING}{AT}cuts.append(lambda said: passed['up'] > {SIZE * 2 // 3})")
    cell = kernel.run("%%train\nprint(sum(at('BIG.BIN').read_bytes()[::999]))")
    assert (cell.stdout, kernel.value("cuts")) == (f"{sum(data[::999])}\n", [])
    assert SIZE < kernel.value("passed['up']") < MOST


@slow
@on_folders
def test_deleted_files_are_kept_and_named_and_an_edit_wins(kernel, folder, home):
    write(folder, {"old/a.txt": "a", "edited.txt": "1"})
    kernel.run(f"{AT}import shutil")
    kernel.run("%%train --name tidy --background --as job\nshutil.rmtree(at('OLD')); at('EDITED.TXT').unlink()")
    kernel.run("job.wait()")
    write(folder, {"edited.txt": "2"})
    assert (folder / "old/a.txt").exists()
    cell = kernel.run("%train pull tidy")
    assert f"The job has deleted old/a.txt. {home}/jobs/tidy/deleted keeps that" in cell.said()
    assert "deleted edited.txt, but that has changed here since the job was sent, so it stays" in cell.warnings
    assert (os.listdir(folder), (home / "jobs/tidy/deleted/old/a.txt").read_text()) == (["edited.txt"], "a")
    write(folder, {"old/a.txt": "a"})
    kernel.run("%train pull tidy")
    assert (folder / "old/a.txt").exists()
    assert "the last copies of what it had deleted: old/a.txt" in kernel.run("%train clean --all").said()


@slow
@on_folders
def test_cell_that_is_queued_in_a_session_does_not_see_what_the_one_ahead_deletes(kernel, tmp_path):
    Path("a.txt").touch()
    kernel.run(f"{AT}import os, time")
    wait = f"while not os.path.exists('{tmp_path}/' + 'GO'.lower()): time.sleep(0.02)"
    kernel.run(f"%%train --session s --background\n{wait}\nat('A.TXT').unlink()")
    kernel.run("%%train --session s --background --as job\nprint(os.listdir())")
    (tmp_path / "go").touch()
    assert kernel.value("[job.wait(), job.logs()]") == ["Complete", ["[]"]]


@on_folders
def test_command_that_looks_at_the_whole_folder_is_told_what_it_does_not_see(kernel, folder):
    write(folder, {"data/a.csv": "", "notes.txt": "", ".env": ""})
    assert "does not see data, notes.txt, as the job has not been sent" in kernel.run("%%train\n!ls").warnings
    cell = kernel.run("%%train --include notes.txt\nimport os; os.path.isdir('DATA'.lower())\n!find . -type f")
    assert "does not see data/a.csv" in cell.warnings
    for cell in ("%%train\n!ls data; ls -l /; cd / && ls", "%%train\n!ls -l /", "%%train --include .\n!ls"):
        assert not kernel.run(cell).warnings


@slow
@on_folders
def test_session_follows_the_files_of_a_cell_whose_results_were_never_taken(new_kernel, folder, home):
    write(folder, {"fetched.txt": "old", "sent.txt": "old"})
    kernel = new_kernel()
    kernel.run("%%train --session s --background --name first\nopen('FETCHED.TXT'.lower()), open('sent.txt');")
    eventually(lambda: JobFolder(home / "jobs/first").state().status.is_final)
    kernel.kill()
    write(folder, {"fetched.txt": "newer", "sent.txt": "newer"})
    cell = new_kernel().run(
        "%%train --session s\nprint(*(open(name.lower()).read() for name in ('FETCHED.TXT', 'SENT.TXT')))"
    )
    assert cell.stdout == "newer newer\n"
